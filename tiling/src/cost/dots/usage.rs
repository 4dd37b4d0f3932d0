//! What the steps of a nest take of an SM's units.

use hlofuse_hlo_ir::{ElementType, Op, UnaryOp};
use hlofuse_stream_executor::mma::{Mma, TMA_MAX_RANK, TMA_UNIT_BYTES, WGMMA_ROWS};

use super::DotModel;
use super::rates::{rate, traffic_factor};
use crate::cost::instructions;
use crate::graph::{Multiplier, Node, NodeId};
use crate::indexing::{Atom, AxisId, AxisSet, Expr};
use crate::{Copy, DotNest, Schedule, Step, Tile, TiledDot};

/// The rows of one `mma.sync`, and the threads that share a row of its sums.
const WARP_ROWS: f64 = 16.0;
const ROW_THREADS: f64 = 4.0;
/// Whole rows at places that the data pick still move in vectors, for this many more slots an element.
const PICKED_ROW_SLOTS: f64 = 5.0;

/// What one run of some steps takes, in one block.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub tensor_cycles: f64,
    /// Bytes that go in and out of shared memory.
    pub shared_bytes: f64,
    /// Bytes that are copied there from L2, and how many of them a cluster could share.
    pub staged_bytes: f64,
    pub right_bytes: f64,
    /// The rows that TMA copies which end before their tile does.
    pub short_rows: f64,
    /// Bytes that threads load or store themselves, or store through TMA.
    pub direct_bytes: f64,
    /// Those that they load, which wait in registers all at once.
    pub loaded_bytes: f64,
    /// Instructions of all threads together, and those among them that the special function units do.
    pub slots: f64,
    pub special: f64,
    /// Those of the slots that are arithmetic on elements.
    pub computed: f64,
    /// Elements that wait in registers on their way to shared memory.
    pub gathered: f64,
    /// The largest tile that may pass through shared memory to change its layout.
    pub exchanged_bytes: f64,
    /// Whether arithmetic must wait for a dot, or a dot for arithmetic.
    pub is_dependent: bool,
}

/// The body of a loop, or what lies outside all loops.
pub(super) struct Scope {
    pub usage: Usage,
    /// How often a tile runs it, if no mask shortens a loop round it.
    pub trips: f64,
    pub is_bounded: bool,
}

struct Tally<'a> {
    model: &'a DotModel<'a>,
    nest: &'a DotNest<'a>,
    tile: &'a Tile,
    warps: f64,
    is_multiplied: Vec<bool>,
    scopes: Vec<Scope>,
}

impl DotModel<'_> {
    /// The first scope is the outermost.
    pub(super) fn usage(&self, nest: &DotNest<'_>, schedule: &Schedule) -> Vec<Scope> {
        let is_multiplied = self.part.dependents(nest.dots.iter().map(|own| own.dot.reduce));
        let (tile, warps) = (&schedule.tiles[0], f64::from(schedule.num_warps));
        let mut tally = Tally { model: self, nest, tile, warps, is_multiplied, scopes: Vec::new() };
        tally.scope(&nest.steps, 1.0, false);
        tally.scopes
    }
}

impl Tally<'_> {
    fn scope(&mut self, steps: &[Step], trips: f64, is_bounded: bool) {
        let (own, mut usage) = (self.scopes.len(), Usage::default());
        self.scopes.push(Scope { usage, trips, is_bounded });
        let mut operands = Operands::default();
        for step in steps {
            match step {
                Step::Loop { axis, .. } => {
                    let (axes, body) = self.nest.loop_axes(step);
                    let count: f64 = axes.iter().map(|&axis| self.tile.count(self.model.part, axis) as f64).product();
                    self.scope(body, trips * count, is_bounded || self.nest.bounding(*axis).is_some());
                }
                _ => self.step(step, own > 0, &mut usage, &mut operands),
            }
        }
        if self.nest.mma == Mma::Wgmma && operands.multiply_adds > 0.0 {
            usage.tensor_cycles *= traffic_factor(self.model.calibration, operands.elements / operands.multiply_adds);
        }
        self.scopes[own].usage = usage;
    }

    fn step(&self, step: &Step, is_looped: bool, usage: &mut Usage, operands: &mut Operands) {
        let part = self.model.part;
        match *step {
            Step::Compute(id) => match part.node(id) {
                Node::Load { offset, .. } => self.load(id, *offset, is_looped, usage, operands),
                Node::Reduce { axes, .. } if !axes.intersects(self.tile.axes(part, crate::Coverage::Looped)) => {
                    self.reduce(id, usage)
                }
                _ => self.compute(id, usage),
            },
            Step::Accumulate(id) => self.reduce(id, usage),
            Step::Dot(id) => self.dot(self.nest.dot(id).expect("the step is of a dot"), usage, operands),
            Step::Softmax(_) => {
                let softmax =
                    self.nest.chain.and_then(|chain| chain.softmax.as_ref()).expect("the step is of a softmax");
                let (scores, weighing) = (self.held(part.axes(softmax.score)), softmax.weighing.reduce);
                usage.slots += scores * self.model.calibration.softmax_slots + self.held(part.axes(weighing));
                usage.special += scores;
                self.dot(self.nest.dot(weighing).expect("the softmax has a dot"), usage, operands);
            }
            // Few tiles lie on a mask's edge, and in the others its comparisons and selections fold away.
            Step::Masked { ref body, .. } => {
                let is_arithmetic = |step: &&Step| {
                    matches!(**step, Step::Compute(id) if part.element_type(id).is_float()
                        && !matches!(part.node(id), Node::Map { op: Op::Select, .. }))
                };
                body.iter().filter(is_arithmetic).for_each(|step| self.step(step, is_looped, usage, operands));
            }
            Step::Store(position) => {
                let store = &part.stores()[position];
                for target in &store.targets {
                    self.access(
                        target.offset,
                        self.model.tiled.outputs()[target.output].element_type(),
                        store.axes,
                        usage,
                    );
                }
            }
            _ => {}
        }
    }

    fn tiled(&self, axes: AxisSet) -> AxisSet {
        axes.iter().filter(|&axis| self.tile.size(axis) > 1).collect()
    }

    /// How many elements of a tensor all threads hold together, those that several hold counted for each.
    fn held(&self, axes: AxisSet) -> f64 {
        let (axes, rows, elements) = (self.tiled(axes), self.nest.dots[0].axes[0], self.tile.elements(axes) as f64);
        let height = self.nest.dots[0].sizes[0] as f64;
        let keeps_rows = self.nest.mma == Mma::Wgmma || self.model.dots.chain.is_some();
        match (axes.intersects(rows), (axes - rows).is_empty()) {
            (true, false) if keeps_rows => elements * (WARP_ROWS * self.warps / height).max(1.0),
            (true, false) => elements,
            (true, true) => elements * ROW_THREADS,
            (false, false) if (axes - rows).iter().count() > 1 => elements,
            (false, false) => elements * 32.0 * self.warps / ROW_THREADS / if keeps_rows { 1.0 } else { 2.0 },
            (false, true) => 0.0,
        }
    }

    /// How many warps or threads compute each element of a prologue that is not `wgmma`'s: all that need it.
    fn repeats(&self, id: NodeId) -> f64 {
        let (axes, last) = (self.tiled(self.model.part.axes(id)), self.nest.dots.last().expect("a nest has a dot"));
        let is_factor = |side: usize| self.nest.dots.iter().any(|dot| axes == dot.axes[side] | dot.axes[2]);
        // Without tensor cores, each thread multiplies for itself.
        let workers = self.warps * if self.nest.mma == Mma::Fma { 32.0 } else { 1.0 };
        let across = match self.model.dots.chain {
            Some(_) => 1.0,
            None => (workers * last.sizes[1] as f64 / last.sizes[0] as f64).sqrt().clamp(1.0, workers),
        };
        match self.nest.mma {
            Mma::Wgmma => 1.0,
            _ if self.is_multiplied[id.index()] => 1.0,
            _ if is_factor(0) => across,
            _ if is_factor(1) => workers / across,
            _ => 1.0,
        }
    }

    fn compute(&self, id: NodeId, usage: &mut Usage) {
        let part = self.model.part;
        if part.plain_load(id).is_some() {
            return;
        }
        let elements = self.held(part.axes(id)) * self.repeats(id);
        let pace = if self.model.dots.chain.is_some() { self.model.calibration.chain_slot_factor } else { 1.0 };
        let slots = elements * instructions::of_node(part, id) * pace;
        (usage.slots, usage.computed) = (usage.slots + slots, usage.computed + slots);
        let is_special = matches!(
            part.node(id),
            Node::Map { op: Op::Unary(UnaryOp::Exp | UnaryOp::Exp2 | UnaryOp::Tanh | UnaryOp::Logistic), .. }
        );
        usage.special += if is_special { elements } else { 0.0 };
    }

    fn reduce(&self, id: NodeId, usage: &mut Usage) {
        let (part, is_tiled) = (self.model.part, |id| self.nest.dot(id).is_some());
        let is_online = self.nest.chain.and_then(|chain| chain.softmax.as_ref()).is_some();
        if let (Node::Reduce { combiner, axes, inputs, .. }, false) = (part.node(id), is_tiled(id) || is_online) {
            // Two rounds of shuffles bring a row's values together.
            let shuffled = if self.tiled(*axes).is_empty() { 0.0 } else { 2.0 * self.held(part.axes(id)) };
            let slots = instructions::of_combiner(self.model.module, *combiner);
            usage.slots += self.held(part.axes(id) | *axes) * slots + shuffled * (slots + 2.0 * inputs.len() as f64);
            usage.is_dependent = true;
        }
    }

    fn dot(&self, tiled: &TiledDot, usage: &mut Usage, operands: &mut Operands) {
        let calibration = self.model.calibration;
        let ([mut m, n, k], multiplier) = (tiled.sizes.map(|size| size as f64), tiled.dot.multiplier);
        let (bytes, passes) = (f64::from(multiplier.bits()) / 8.0, f64::from(multiplier.passes()));
        // Each warp, or each `wgmma`, reads the operands of its own share of the tile.
        let lines = match self.nest.mma {
            Mma::Wgmma => n * m / f64::from(WGMMA_ROWS) + if tiled.has_left_in_registers { 0.0 } else { m },
            _ if self.model.dots.chain.is_some() => {
                m = m.max(WARP_ROWS * self.warps);
                usage.slots += m * n * k * bytes / 2.0 * calibration.mma_slots;
                n * self.warps
            }
            _ => 2.0 * (m * n * self.warps).sqrt(),
        };
        // A thread that multiplies for itself also loads a row and a column of its share, which is 8 by 8 at the full rate.
        let loading = match multiplier {
            Multiplier::F32 => (1.0 + 4.0 * (32.0 * self.warps / (m * n)).sqrt()) / 1.5,
            _ => 1.0,
        };
        usage.tensor_cycles +=
            loading * passes * m * n * k / rate(self.model.device, calibration, self.nest.mma, multiplier);
        usage.shared_bytes += passes * lines * k * bytes;
        usage.is_dependent |= tiled.is_intermediate || tiled.has_left_in_registers;
        operands.multiply_adds += m * n * k;
    }

    fn load(&self, id: NodeId, offset: Expr, is_looped: bool, usage: &mut Usage, operands: &mut Operands) {
        let calibration = self.model.calibration;
        let (part, axes) = (self.model.part, self.model.part.axes(id));
        let Some(staged) = self.nest.staged(id) else {
            self.access(offset, part.element_type(id), axes, usage);
            usage.loaded_bytes += self.held(axes) * f64::from(part.element_type(id).bits()) / 8.0;
            return usage.is_dependent |= is_looped && !self.tiled(axes).is_empty();
        };
        let (elements, is_plain) = (self.tile.elements(axes) as f64, |side: usize| {
            self.nest.dots.iter().any(|own| {
                part.plain_load(own.dot.factors[side]) == Some(id) && (side == 1 || !own.has_left_in_registers)
            })
        });
        let bytes = elements * f64::from(part.element_type(id).bits()) / 8.0;
        usage.staged_bytes += bytes;
        usage.right_bytes += if is_plain(1) { bytes } else { 0.0 };
        operands.elements += bytes * 8.0 / f64::from(self.nest.dots[0].dot.multiplier.bits());
        let along =
            self.aligned_along(offset, part.element_type(id), axes).filter(|_| matches!(staged.copy, Copy::Tma(_)));
        if let Some(axis) = along.filter(|&axis| part.indexer().extent(axis) % self.tile.size(axis) != 0) {
            usage.short_rows += elements / (self.tile.size(axis) * self.tile.count(part, axis)) as f64;
        }
        match staged.copy {
            Copy::Tma(_) if is_plain(0) || is_plain(1) => {}
            Copy::Tma(_) => {
                usage.shared_bytes += bytes;
                usage.slots += self.held(axes)
                    * if self
                        .aligned_along(offset, part.element_type(id), axes)
                        .is_some_and(|axis| !self.nest.dots[0].axes[0].contains(axis))
                    {
                        0.5
                    } else {
                        1.0
                    };
            }
            Copy::Threads => {
                usage.shared_bytes += bytes;
                usage.slots += bytes / 4.0;
                if self.aligned_along(offset, part.element_type(id), axes).is_none() {
                    let is_irregular = part.indexer().irregular_axes(offset).intersects(self.tiled(axes));
                    usage.slots += elements
                        * self.repeats(id)
                        * (calibration.gather_slots + if is_irregular { calibration.irregular_slots } else { 0.0 });
                    usage.gathered += elements;
                }
            }
        }
    }

    /// A load or a store that threads make themselves.
    fn access(&self, offset: Expr, ty: ElementType, axes: AxisSet, usage: &mut Usage) {
        let calibration = self.model.calibration;
        let (rows, bytes) = (self.nest.dots[0].axes[0], self.tile.elements(axes) as f64 * f64::from(ty.bits()) / 8.0);
        let is_matrix = axes.intersects(rows) && !(self.tiled(axes) - rows).is_empty();
        usage.direct_bytes += bytes;
        usage.slots += self.held(axes)
            * match self.aligned_along(offset, ty, axes).filter(|_| axes.iter().count() <= TMA_MAX_RANK) {
                _ if !is_matrix => 0.5,
                // Threads hold neighbouring columns, so what is contiguous along the rows must be turned.
                Some(axis) => 1.0 + if rows.contains(axis) { 0.5 } else { 0.0 },
                None => {
                    usage.exchanged_bytes = usage.exchanged_bytes.max(bytes);
                    let is_irregular = self.model.part.indexer().irregular_axes(offset).intersects(self.tiled(axes));
                    let indexer = self.model.part.indexer();
                    let regular = axes - indexer.irregular_axes(offset);
                    3.0 + match self.nest.mma {
                        Mma::Wgmma if self.aligned_along(offset, ty, regular).is_some() && is_irregular => {
                            PICKED_ROW_SLOTS
                        }
                        Mma::Wgmma => calibration.unaligned_slots,
                        _ if is_irregular => calibration.irregular_slots,
                        _ => 0.0,
                    }
                }
            };
    }

    /// The tiled axis along which an access at `offset` is contiguous, if it is a box with aligned rows.
    fn aligned_along(&self, offset: Expr, ty: ElementType, axes: AxisSet) -> Option<AxisId> {
        let (indexer, axes) = (self.model.part.indexer(), self.tiled(axes));
        let unit = axes.iter().find(|&axis| indexer.stride(offset, axis) == 1)?;
        let others = indexer.terms(offset).iter().filter(|term| term.0 != Atom::Axis(unit)).map(|term| term.1);
        let is_aligned = |n: i64| n.wrapping_mul(ty.bits().into()) % i64::from(8 * TMA_UNIT_BYTES) == 0;
        let is_box = !indexer.irregular_axes(offset).intersects(axes);
        (is_box && others.chain([indexer.offset(offset)]).all(is_aligned)).then_some(unit)
    }
}

/// The elements that a scope copies for its dots, and the work that they do.
#[derive(Default)]
struct Operands {
    elements: f64,
    multiply_adds: f64,
}
