//! Sums up a loop nest into the few figures that the model needs, for any tile sizes.

use hlofuse_hlo_ir::{ElementType, Module};
use smallvec::SmallVec;

use super::instructions;
use super::lines::Network;
use crate::graph::{Node, NodeId, TileGraph, Write};
use crate::indexing::{AxisId, AxisSet, Expr, Guard};
use crate::nest::Loops;
use crate::{Constraint, Step, TiledComputation, Window};

/// The bytes of the widest access of one thread.
const VECTOR_BYTES: f64 = 16.0;
/// How many earlier loads a load is compared with, to find what it shares with them.
const NEIGHBOURS: usize = 8;
/// The share of its updates that a scatter is taken to make, if it only loads those that it makes.
const PICKED_SHARE: f64 = 1.0 / 8.0;

/// A chained scan waits for its ticket, and for totals that wait for others: as long as for memory so many times.
const CHAIN_WAITS: usize = 6;

/// How far apart two accesses are along each axis.
type Shift = SmallVec<[(AxisId, i64); 4]>;

/// An amount for each element of a tile that spans `axes`, in each iteration of `loops`.
#[derive(Clone, Copy)]
pub(super) struct PerElement {
    pub axes: AxisSet,
    pub loops: Loops,
    pub amount: f64,
}

type Amounts = SmallVec<[PerElement; 4]>;

pub(super) struct Access {
    pub offset: Expr,
    pub axes: AxisSet,
    pub loops: Loops,
    pub element_bytes: f64,
    /// The bytes that no earlier access of the kernel has brought in.
    pub fresh_bytes: f64,
    /// Whether an earlier loop of the same block made the same access.
    pub repeats: bool,
    /// The axes with a stride, the smallest first.
    pub by_stride: SmallVec<[(AxisId, i64); 4]>,
    /// The elements that alignment lets one instruction move.
    pub width: i64,
    /// The same, if rows started at aligned addresses.
    pub aligned_width: i64,
    /// The axes along which addresses are computed element by element.
    pub gathered: AxisSet,
    pub is_store: bool,
    pub is_atomic: bool,
    /// The bytes of the whole array.
    pub array_bytes: f64,
    /// The share of its positions at which its guards are expected to hold.
    pub taken: f64,
    /// From earlier loads that walk the same array in step, as those of a stencil do.
    pub shifts: Vec<Shift>,
}

/// The combining across threads that ends a reduction.
pub(super) struct Exchange {
    pub kept: AxisSet,
    pub reduced: AxisSet,
    pub loops: Loops,
    pub slots: f64,
    /// The words of a scan's values. Each run of a thread's neighbouring elements then crosses the lanes on its own, and
    /// keeps a value for each step.
    pub scanned_words: f64,
}

#[derive(Default)]
pub(super) struct Work {
    pub slots: Amounts,
    pub accesses: Vec<Access>,
    pub exchanges: Vec<Exchange>,
    pub networks: Vec<Network>,
    /// How many tickets a block draws.
    pub tickets: f64,
    /// The loops round each wait for memory that nothing else in the block overlaps.
    pub waits: SmallVec<[Loops; 4]>,
    /// The 32-bit words that are live together, at each point that may be the peak.
    pub pressures: Vec<Amounts>,
}

struct Tally<'a> {
    module: &'a Module,
    tiled: &'a TiledComputation,
    part: &'a TileGraph,
    work: Work,
    unread_bytes: Vec<f64>,
    loaded: Vec<bool>,
    /// The input, offset and loops of each load so far.
    earlier: Vec<(usize, Expr, Loops)>,
    /// Whether a load so far has a guard that depends on data.
    picks: bool,
    /// Each computed node, with the times at which it was made and last used.
    lives: Vec<(NodeId, usize, usize)>,
    life_of: Vec<Option<usize>>,
    peaks: Vec<(usize, Amounts)>,
    clock: usize,
}

impl Work {
    pub fn of(
        module: &Module,
        tiled: &TiledComputation,
        part: &TileGraph,
        looped: AxisSet,
    ) -> Result<Self, Constraint> {
        let nodes = part.ids().len();
        let unread_bytes =
            tiled.inputs().iter().map(|input| input.as_ref().map_or(0.0, |array| array.byte_size() as f64));
        let mut tally = Tally {
            module,
            tiled,
            part,
            work: Work::default(),
            unread_bytes: unread_bytes.collect(),
            loaded: vec![false; nodes],
            earlier: Vec::new(),
            picks: false,
            lives: Vec::new(),
            life_of: vec![None; nodes],
            peaks: Vec::new(),
            clock: 0,
        };
        tally.steps(&part.steps(looped)?, Loops::default(), &[]);
        let Tally { mut work, lives, peaks, .. } = tally;
        for (time, mut words) in peaks {
            for &(id, ..) in lives.iter().filter(|&&(_, made, used)| made < time && time < used) {
                add(&mut words, part.axes(id), Loops::default(), word_count(part, id));
            }
            work.pressures.push(words);
        }
        Ok(work)
    }
}

impl Tally<'_> {
    fn steps(&mut self, steps: &[Step], loops: Loops, carried: &[NodeId]) {
        let part = self.part;
        let (start, first_life) = (self.clock, self.lives.len());
        let mut burst = Amounts::new();
        for step in steps {
            self.clock += 1;
            match step {
                Step::Compute(id) => {
                    if matches!(part.node(*id), Node::Load { .. }) {
                        add(&mut burst, part.axes(*id), Loops::default(), word_count(part, *id));
                    }
                    self.compute(*id, loops);
                }
                Step::Begin(_) => {}
                Step::Dot(_) | Step::Softmax(_) | Step::Masked { .. } => unreachable!("only a `DotNest` has these"),
                Step::Accumulate(id) => self.combine_inputs(*id, loops),
                Step::Store(position) => self.store(*position, loops),
                Step::Loop { axis, carried: own, body } => {
                    self.steps(body, loops.and(*axis), &[carried, own].concat());
                }
            }
        }
        if !burst.is_empty() {
            self.work.waits.push(loops);
        }
        for &reduce in carried {
            let Node::Reduce { inputs, axes, .. } = part.node(reduce) else { continue };
            add(&mut burst, part.axes(reduce) | *axes, Loops::default(), inputs.len() as f64);
        }
        self.peaks.push((start + 1, burst));
        // What a loop uses from outside lives through all of it.
        self.clock += 1;
        self.lives[..first_life].iter_mut().filter(|life| life.2 > start).for_each(|life| life.2 = self.clock);
    }

    fn mark_used(&mut self, nodes: &[NodeId]) {
        for life in nodes.iter().filter_map(|id| self.life_of[id.index()]) {
            self.lives[life].2 = self.clock;
        }
    }

    fn compute(&mut self, id: NodeId, loops: Loops) {
        let (part, axes) = (self.part, self.part.axes(id));
        let slots = match part.node(id) {
            Node::Load { input, offset, guards } => {
                let mut access = self.access(*offset, guards, axes, part.element_type(id), loops);
                access.repeats = std::mem::replace(&mut self.loaded[id.index()], true);
                access.shifts = self.shifts(*input, &access);
                self.earlier.push((*input, *offset, loops));
                if guards.iter().any(|guard| !part.indexer().symbols(guard.expr).is_empty()) {
                    let elements = self.tiled.inputs()[*input].as_ref().map_or(0, |array| array.element_count());
                    let is_scatter = part.stores().iter().any(|store| matches!(store.write, Write::Atomic(_)));
                    let once = (elements as f64 / part.indexer().volume(axes) as f64).min(1.0);
                    (access.taken, self.picks) = (if is_scatter { PICKED_SHARE } else { once }, true);
                }
                let touched = if access.repeats { 0.0 } else { self.touched_bytes(&access) };
                access.fresh_bytes = touched.min(self.unread_bytes[*input]);
                self.unread_bytes[*input] -= access.fresh_bytes;
                self.work.accesses.push(access);
                0.0
            }
            Node::Reduce { combiner, axes: reduced, inputs, .. } => {
                let entered = |inner: &Loops| (inner.axes - loops.axes) | (inner.twice - loops.twice);
                if !self.work.waits.iter().any(|inner| entered(inner).intersects(*reduced)) {
                    self.combine_inputs(id, loops);
                    self.peaks.push((self.clock, Amounts::new()));
                }
                let slots = instructions::of_combiner(self.module, *combiner) + 2.0 * inputs.len() as f64;
                self.work.exchanges.push(Exchange { kept: axes, reduced: *reduced, loops, slots, scanned_words: 0.0 });
                0.0
            }
            Node::Scan(scan) => {
                let (line, fields) = (AxisSet::from(scan.axis), scan.inputs.len() as f64);
                let slots = instructions::of_combiner(self.module, scan.combiner) + fields;
                // Totals go up through the threads, prefixes come down, and the tile's total is picked out.
                let (kept, crossing) = (axes - line, slots + 2.0 * fields);
                let exchange = |scanned_words| Exchange { kept, reduced: line, loops, slots: crossing, scanned_words };
                self.work.exchanges.extend([fields, 0.0, 0.0].map(exchange));
                if part.chained_axes().contains(scan.axis) {
                    self.work.waits.extend([loops; CHAIN_WAITS]);
                    self.work.tickets = 1.0;
                }
                self.peak_with(axes, 2.0 * fields);
                4.0 * slots
            }
            Node::Sort(sort) => {
                let network = Network::of(self.module, part, id, sort, loops);
                self.peak_with(part.span(id), 1.5 * network.words);
                self.work.networks.push(network);
                0.0
            }
            _ => instructions::of_node(part, id),
        };
        if !matches!(part.node(id), Node::Reduce { .. }) {
            self.mark_used(&part.operands(id));
        }
        add(&mut self.work.slots, axes, loops, slots);
        self.life_of[id.index()] = Some(self.lives.len());
        self.lives.push((id, self.clock, self.clock));
    }

    /// Notes that `words` more are live just now, for each element along `axes`.
    fn peak_with(&mut self, axes: AxisSet, words: f64) {
        self.peaks
            .push((self.clock, [PerElement { axes, loops: Loops::default(), amount: words }].into_iter().collect()));
    }

    fn combine_inputs(&mut self, id: NodeId, loops: Loops) {
        let Node::Reduce { combiner, axes, inputs, .. } = self.part.node(id) else { return };
        let slots = instructions::of_combiner(self.module, *combiner);
        add(&mut self.work.slots, self.part.axes(id) | *axes, loops, slots);
        self.mark_used(inputs);
    }

    fn store(&mut self, position: usize, loops: Loops) {
        let store = &self.part.stores()[position];
        self.mark_used(&self.part.store_operands(store));
        for target in &store.targets {
            let array = &self.tiled.outputs()[target.output];
            let mut access = self.access(target.offset, &store.guards, store.axes, array.element_type(), loops);
            if self.picks && matches!(store.write, Write::Atomic(_)) {
                access.taken = PICKED_SHARE;
            }
            let directions = if store.write == Write::Replace { 1.0 } else { 2.0 };
            access.fresh_bytes = directions * self.touched_bytes(&access).min(array.byte_size() as f64);
            (access.is_store, access.array_bytes) = (true, array.byte_size() as f64);
            // Types under 8 bits take atomics unless neighbours are stored together.
            let splits_bytes = array.element_type().bits() < 8 && access.by_stride.first().is_none_or(|by| by.1 != 1);
            access.is_atomic = matches!(store.write, Write::Atomic(_)) || splits_bytes;
            self.work.accesses.push(access);
        }
        if matches!(store.write, Write::Combine(_) | Write::InTurn { .. }) {
            self.work.waits.push(loops);
        }
    }

    fn touched_bytes(&self, access: &Access) -> f64 {
        self.part.indexer().volume(access.axes) as f64 * access.element_bytes * access.taken
    }

    fn shifts(&self, input: usize, access: &Access) -> Vec<Shift> {
        let indexer = self.part.indexer();
        let in_step = self.earlier.iter().rev().take(NEIGHBOURS).filter(|&&(other, offset, loops)| {
            let is_beside = !access.repeats && (other, loops) == (input, access.loops);
            is_beside && indexer.terms(offset) == indexer.terms(access.offset)
        });
        let shift = |&(_, offset, _): &(usize, Expr, Loops)| {
            let mut left = indexer.offset(access.offset).saturating_sub(indexer.offset(offset)).saturating_abs();
            let steps = access.by_stride.iter().rev().map(|&(axis, stride)| {
                let steps = left.saturating_add(stride / 2) / stride;
                left = (left - steps * stride).abs();
                (axis, steps)
            });
            Some(steps.collect()).filter(|_| left == 0)
        };
        in_step.filter_map(shift).collect()
    }

    fn access(&self, offset: Expr, guards: &[Guard], axes: AxisSet, ty: ElementType, loops: Loops) -> Access {
        let indexer = self.part.indexer();
        let element_bytes = f64::from(ty.bits()) / 8.0;
        let strided = axes.iter().map(|axis| (axis, indexer.stride(offset, axis).abs())).filter(|axis| axis.1 != 0);
        let mut by_stride: SmallVec<[_; 4]> = strided.collect();
        by_stride.sort_unstable_by_key(|axis| axis.1);
        let gathered = indexer.irregular_axes(offset);
        let widest = if Window::suits(ty) { (VECTOR_BYTES / element_bytes) as i64 } else { 1 };
        let width = match by_stride.first() {
            Some(&(axis, 1)) if !gathered.contains(axis) => {
                let others = indexer.terms(offset).iter().filter(|term| term.0 != crate::indexing::Atom::Axis(axis));
                let bounds = guards.iter().filter(|guard| indexer.axes(guard.expr).contains(axis));
                let multiples = (others.map(|term| term.1).chain([indexer.offset(offset)]))
                    .chain(bounds.flat_map(|guard| [guard.extent, indexer.offset(guard.expr)]));
                1 << multiples.fold(widest, |all, n| all | n).trailing_zeros()
            }
            _ => 1,
        };
        let (fresh_bytes, repeats, is_store, is_atomic) = (0.0, false, false, false);
        Access {
            offset,
            aligned_width: widest,
            array_bytes: 0.0,
            taken: 1.0,
            shifts: Vec::new(),
            axes,
            loops,
            element_bytes,
            fresh_bytes,
            repeats,
            by_stride,
            width,
            gathered,
            is_store,
            is_atomic,
        }
    }
}

/// Loaded elements are still packed; others take whole registers.
fn word_count(part: &TileGraph, id: NodeId) -> f64 {
    let words = f64::from(part.element_type(id).bits()) / 32.0;
    if matches!(part.node(id), Node::Load { .. }) { words } else { words.max(1.0) }
}

fn add(amounts: &mut Amounts, axes: AxisSet, loops: Loops, amount: f64) {
    match amounts.iter_mut().find(|known| (known.axes, known.loops) == (axes, loops)) {
        Some(known) => known.amount += amount,
        None => amounts.push(PerElement { axes, loops, amount }),
    }
}
