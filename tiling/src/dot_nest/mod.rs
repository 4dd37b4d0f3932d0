//! A loop nest with dots in it, as a schedule has it: the one place that knows what is legal, how each operand is copied,
//! and what that takes of shared memory and registers. The cost model prices it, and the emitter records it.
//!
//! A GEMM is one dot in a loop, attention two, and the gradient of its keys and values four. A convolution is a dot
//! whose M and K are several axes. All dots of a nest share their rows, so each warp keeps its own from dot to dot.

mod resources;
mod steps;
mod tma;

use hlofuse_stream_executor::mma::{Mma, WARPGROUP_WARPS, WGMMA_COLUMNS, WGMMA_ROWS, WarpSpecialization, tile_bytes};
use hlofuse_stream_executor::{ComputeCapability, DeviceDescription};
use smallvec::SmallVec;

use steps::Outline;
pub(crate) use steps::Outlines;
pub use tma::{TmaDimension, TmaStart, TmaTile};

use crate::graph::{Chain, Dot, Multiplier, Node, NodeId, Skipping, TileGraph};
use crate::indexing::{AxisId, AxisSet};
use crate::{Constraint, ProductSchedule, Schedule, Step, Tile, TiledComputation};

/// The smallest M and N of `mma.sync`, and its depth in bits.
const LEAST_SIDES: [i64; 2] = [16, 8];
const LEAST_DEPTH_BITS: u32 = 256;
/// A size that is no power of two is a multiple of this.
pub(crate) const SIZE_STEP: i64 = 16;

/// How often a nest goes over a chain's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passes {
    /// Once, by online softmax, and only over the tiles that its mask leaves. A repair kernel may have to follow.
    Fewest,
    /// Once for each reduction that needs another, and over all keys, just as the graph has it.
    Plain,
}

/// A dot with its left factor first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TiledDot {
    /// The dot.
    pub dot: Dot,
    /// The axes of M, N and K whose tiles are longer than 1.
    pub axes: [AxisSet; 3],
    /// M, N and K.
    pub sizes: [i64; 3],
    /// Whether its sums go into another reduction, and so last for only one step of that.
    pub is_intermediate: bool,
    /// Whether `wgmma` takes the left factor from registers.
    pub has_left_in_registers: bool,
}

/// How a tile gets to shared memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Copy {
    /// The tensor memory accelerator brings it.
    Tma(TmaTile),
    /// Threads copy it, with `cp.async` where its rows are aligned, and through their registers elsewhere.
    Threads,
}

/// A load that goes through shared memory. Any other goes straight to registers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagedLoad {
    /// The [`Node::Load`].
    pub load: NodeId,
    /// How it is copied.
    pub copy: Copy,
    /// The shared memory of one stage of it.
    pub bytes: u32,
    /// Whether a loop makes it.
    pub is_looped: bool,
}

/// The program of a block that multiplies a tile at a time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DotNest<'a> {
    /// The instructions.
    pub mma: Mma,
    /// The dots, each after those that it needs.
    pub dots: Vec<TiledDot>,
    /// The part's chain, if the nest takes the [fewest passes](Passes::Fewest).
    pub chain: Option<&'a Chain>,
    /// The axis of each dimension of the tensors. In this order few operands need a transpose.
    pub dimensions: Vec<AxisId>,
    /// The steps.
    pub steps: Vec<Step>,
    /// The loads that go through shared memory.
    pub staged: Vec<StagedLoad>,
    /// The shared memory of all their stages.
    pub ring_bytes: u32,
    /// About how many registers a thread needs.
    pub registers: u32,
    /// For `wgmma`, the roles of the warps.
    pub roles: Option<WarpSpecialization>,
    /// The elements of the matrices that a loop sums without being a dot, such as scaled blocks or a bias's gradient.
    summed_elements: i64,
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Constraint> {
    if holds { Ok(()) } else { Err(Constraint::Product(otherwise)) }
}

impl<'a> DotNest<'a> {
    /// The nest of a schedule that has a [`ProductSchedule`] and a size for each axis, or the constraint that it breaks.
    pub fn of(
        tiled: &'a TiledComputation,
        schedule: &Schedule,
        passes: Passes,
        device: &DeviceDescription,
    ) -> Result<Self, Constraint> {
        let mut nest = Self::of_tile(tiled, schedule, passes, device, &mut Outlines::default())?;
        nest.allocate(tiled, schedule, device)?;
        Ok(nest)
    }

    /// What does not depend on the stages, the cluster or the band.
    pub(crate) fn of_tile(
        tiled: &'a TiledComputation,
        schedule: &Schedule,
        passes: Passes,
        device: &DeviceDescription,
        outlines: &mut Outlines,
    ) -> Result<Self, Constraint> {
        let (found, product) = (tiled.dots()?, schedule.product.ok_or(Constraint::Product("it multiplies no tiles"))?);
        let (graph, tile) = (&tiled.parts()[0], &schedule.tiles[0]);
        product.verify_counts(graph, device)?;
        let mma = product.mma.ok_or(Constraint::Product("it does not say which instructions multiply"))?;
        let chain = found.chain.as_ref().filter(|_| passes == Passes::Fewest);
        let Outline { dots, are_intermediate, steps } = outlines.get(graph, found, chain, product.rows, tile)?;
        let has_instructions = match mma {
            Mma::Wgmma => device.platform.compute_capability() == Some(ComputeCapability::SM_90),
            _ => mma == Self::warp_instructions(dots),
        };
        require(has_instructions, "the device or the factors' format lacks its instructions")?;

        let (steps, each) = (steps.clone()?, dots.iter().zip(are_intermediate));
        let dots = Vec::from_iter(each.map(|(&dot, &is_intermediate)| TiledDot::new(dot, is_intermediate, tile)));
        let summed = Step::walk(&steps).into_iter().filter_map(|step| match *step {
            Step::Accumulate(id) => {
                // A loop combines whole tiles, and reduces them only at its end.
                let held = if found.chain.is_some() { graph.axes(id) } else { graph.span(id) };
                (dots[0].axes[0] | dots[0].axes[1]).is_subset(held).then(|| tile.elements(held))
            }
            _ => None,
        });
        let summed_elements = summed.fold(0, i64::saturating_add);
        let (dimensions, staged) = Default::default();
        let mut nest = Self {
            mma,
            dots,
            chain,
            dimensions,
            steps,
            staged,
            ring_bytes: 0,
            registers: 0,
            roles: None,
            summed_elements,
        };
        nest.order_dimensions(graph, tile)?;
        nest.check_sizes(graph, tile, &product, found.chain.as_ref())?;
        match mma {
            Mma::Wgmma => nest.stage_for_wgmma(tiled, tile, schedule.num_warps)?,
            _ => nest.stage_for_warps(graph, tile),
        }
        Ok(nest)
    }

    /// The instructions of single warps that multiply these dots.
    pub(crate) fn warp_instructions(dots: &[Dot]) -> Mma {
        if dots.iter().all(|dot| dot.multiplier == Multiplier::F32) { Mma::Fma } else { Mma::MmaSync }
    }

    /// The dot whose [`Node::Reduce`] is `reduce`.
    pub fn dot(&self, reduce: NodeId) -> Option<&TiledDot> {
        self.dots.iter().find(|own| own.dot.reduce == reduce)
    }

    /// How `load` goes through shared memory, if it does.
    pub fn staged(&self, load: NodeId) -> Option<&StagedLoad> {
        self.staged.iter().find(|own| own.load == load)
    }

    /// The axes that only the left factors vary along, and those that only the right ones do.
    pub fn sides(&self) -> [AxisSet; 2] {
        [0, 1].map(|side| self.dots.iter().fold(self.dots[0].dot.sides[side], |all, own| all & own.dot.sides[side]))
    }

    /// The chain, if its mask compares positions along `axis`.
    pub fn masking(&self, axis: AxisId) -> Option<&'a Chain> {
        self.chain.filter(|chain| chain.keys == axis && !chain.mask.limits.is_empty())
    }

    /// The chain, if its mask gives the loop over `axis` its bounds.
    pub fn bounding(&self, axis: AxisId) -> Option<&'a Chain> {
        self.chain.filter(|chain| chain.keys == axis && chain.mask.skipping != Skipping::Never)
    }

    /// The axes of the tiles that threads hold.
    pub(crate) fn spans(&self) -> SmallVec<[AxisSet; 2]> {
        self.dots.iter().map(|dot| dot.axes[0] | dot.axes[1]).collect()
    }

    /// The nodes that the nest computes, each with whether a loop does.
    fn computed(&self) -> Vec<(NodeId, bool)> {
        let each = self.steps.iter().flat_map(|outer| {
            let inner = Step::walk(std::slice::from_ref(outer)).into_iter();
            inner.filter_map(move |step| if let Step::Compute(id) = step { Some((*id, step != outer)) } else { None })
        });
        each.collect()
    }

    fn order_dimensions(&mut self, graph: &TileGraph, tile: &Tile) -> Result<(), Constraint> {
        let rows = self.dots[0].axes[0];
        require(self.dots.iter().all(|dot| dot.axes[0] == rows), "its dots' tiles have different rows")?;
        let mut groups = vec![rows];
        for group in self.dots.iter().flat_map(|dot| [dot.axes[2], dot.axes[1]]) {
            if !groups[1..].contains(&group) {
                require(groups.iter().all(|known| !known.intersects(group)), "its dots' tiles share only some axes")?;
                groups.push(group);
            }
        }
        let all: AxisSet = groups.iter().copied().collect();
        let is_whole = |dot: &TiledDot| graph.axes(dot.dot.reduce) & all == dot.axes[0] | dot.axes[1];
        let is_flat = tile.elements(graph.indexer().all_axes() - all) == 1 && self.dots.iter().all(is_whole);
        require(is_flat, "a batch axis has a tile longer than 1")?;
        // A tensor over three groups would be as large as a dot's terms.
        let is_matrix =
            |&(id, _): &(NodeId, bool)| groups.iter().filter(|group| group.intersects(graph.axes(id))).count() <= 2;
        require(self.computed().iter().all(is_matrix), "a value varies along more than a matrix's axes")?;
        self.dimensions = groups.into_iter().flat_map(AxisSet::iter).collect();
        Ok(())
    }

    fn check_sizes(
        &self,
        graph: &TileGraph,
        tile: &Tile,
        product: &ProductSchedule,
        chain: Option<&Chain>,
    ) -> Result<(), Constraint> {
        for TiledDot { dot, axes, sizes, .. } in &self.dots {
            let least = [LEAST_SIDES[0], LEAST_SIDES[1], i64::from(LEAST_DEPTH_BITS / dot.multiplier.bits()).max(8)];
            let is_large = sizes.iter().zip(least).all(|(&size, least)| (least..=1 << 16).contains(&size));
            require(is_large, "its tile is not one that the matrix instructions take")?;
            for (group, &axes) in axes.iter().enumerate() {
                for axis in axes.iter().filter(|&axis| tile.size(axis) != tile.padded(axis)) {
                    let (size, extent) = (tile.size(axis), graph.indexer().extent(axis));
                    let covers =
                        size >= extent || (extent % size == 0 && chain.is_none() && !graph.local_axes().contains(axis));
                    let is_lone = self.mma == Mma::Wgmma && group > 0 && axes == axis.into();
                    if !(covers && is_lone && size % SIZE_STEP == 0 && size <= WGMMA_COLUMNS.into()) {
                        return Err(Constraint::Size { size, extent });
                    }
                }
            }
        }
        if let Some(Chain { rows, keys, .. }) = chain {
            let has_scores = self.dots[0].axes[..2] == [(*rows).into(), (*keys).into()];
            require(has_scores, "the tiles of a chain's scores run along its rows and keys alone")?;
            require(product.cluster == 1, "a chain of dots has no clusters")?;
            // A factor that was known only after the last key would be needed in a second loop.
            let is_split = |dot: &TiledDot| {
                dot.axes[1]
                    .iter()
                    .any(|axis| axis != *keys && graph.local_axes().contains(axis) && tile.count(graph, axis) > 1)
            };
            require(!self.dots.iter().any(is_split), "an axis that is both summed over and stored must fit one tile")?;
        }
        Ok(())
    }

    /// Every load behind a factor that spans a tile of it goes through shared memory.
    fn stage_for_warps(&mut self, graph: &TileGraph, tile: &Tile) {
        let is_multiplied = graph.dependents(self.dots.iter().map(|own| own.dot.reduce));
        let factors = self.dots.iter().flat_map(|own| own.dot.factors).filter(|factor| !is_multiplied[factor.index()]);
        let prologues = graph.behind(factors);
        for (load, is_looped) in self.computed() {
            let is_tile = graph.axes(load).intersects(self.dots.iter().map(|dot| dot.axes[2]).collect());
            if matches!(graph.node(load), Node::Load { .. }) && is_tile && prologues.contains(&load) {
                let bytes = tile.elements(graph.axes(load)).saturating_mul(graph.element_type(load).bits().into()) / 8;
                self.staged.push(StagedLoad { load, copy: Copy::Threads, bytes: bytes.min(1 << 30) as u32, is_looped });
            }
        }
    }

    fn stage_for_wgmma(&mut self, tiled: &TiledComputation, tile: &Tile, warps: u32) -> Result<(), Constraint> {
        let (graph, computed) = (&tiled.parts()[0], self.computed());
        let rows = i64::from(warps / WARPGROUP_WARPS * WGMMA_ROWS);
        require(
            matches!(warps, 4 | 8) && self.dots[0].sizes[0] % rows == 0,
            "each of 1 or 2 warpgroups needs a multiple of 64 rows",
        )?;
        let contracted: AxisSet = self.dots.iter().map(|dot| dot.axes[2]).collect();
        let copy_of = |load: NodeId| TmaTile::of(tiled, load, tile, contracted);
        let mut copies: Vec<(NodeId, TmaTile)> = Vec::new();
        for TiledDot { dot, axes, has_left_in_registers, .. } in &mut self.dots {
            let has_format =
                dot.multiplier.passes() == 1 && !matches!(dot.multiplier, Multiplier::F32 | Multiplier::F64);
            require(has_format, "`wgmma` lacks the factors' format")?;
            for side in 0..2 {
                let load = graph
                    .plain_load(dot.factors[side])
                    .filter(|&load| (axes[side] | axes[2]).is_subset(graph.axes(load)));
                // Only 16-bit operands can be transposed on their way into the tensor cores.
                let suits = |copy: &TmaTile| {
                    axes[2] == copy.contiguous.into()
                        || (axes[side] == copy.contiguous.into() && dot.multiplier.bits() == 16)
                };
                match load.and_then(|load| Some((load, copy_of(load).filter(suits)?))) {
                    Some(copy) => copies.push(copy),
                    None if side == 0 && dot.multiplier.bits() == 16 => *has_left_in_registers = true,
                    None => return Err(Constraint::Product("TMA cannot bring a factor as `wgmma` takes it")),
                }
            }
        }

        // What threads read. TMA trims and rounds tiles only for the tensor cores.
        let is_factor =
            |id: NodeId| self.dots.iter().any(|own| own.dot.factors.contains(&id) && graph.plain_load(id).is_some());
        let readers = computed.iter().map(|step| step.0).filter(|&id| !is_factor(id) && self.dot(id).is_none());
        let stored = graph.stores().iter().flat_map(|store| graph.store_operands(store));
        let read: Vec<NodeId> = readers
            .flat_map(|id| graph.operands(id))
            .chain(stored)
            .map(|id| graph.plain_load(id).unwrap_or(id))
            .collect();
        let is_whole = |load: NodeId| graph.axes(load).iter().all(|axis| tile.size(axis) == tile.padded(axis));
        let is_shared = |&(load, _): &(NodeId, TmaTile)| {
            read.contains(&load) && (!is_whole(load) || graph.element_type(load).bits() == 32)
        };
        require(!copies.iter().any(is_shared), "threads would read a factor that TMA trims or rounds")?;

        // Nothing in a loop has time to wait for global memory.
        for &(load, _) in computed.iter().filter(|&&(load, is_looped)| is_looped && is_whole(load)) {
            let across = |copy: &TmaTile| tile.elements(graph.axes(load) - copy.contiguous.into());
            let copy = copy_of(load).filter(|copy| across(copy) == 1 || across(copy) % 8 == 0);
            copies.extend(copy.filter(|_| copies.iter().all(|known| known.0 != load)).map(|copy| (load, copy)));
        }
        for &(load, is_looped) in &computed {
            let Some((_, copy)) = copies.iter().find(|copy| copy.0 == load) else { continue };
            let [length, rows] = [tile.size(copy.contiguous), tile.elements(graph.axes(load) - copy.contiguous.into())];
            let bytes = tile_bytes(rows.min(1 << 16) as u32, length as u32 * graph.element_type(load).bits() / 8);
            self.staged.push(StagedLoad { load, copy: Copy::Tma(copy.clone()), bytes, is_looped });
        }
        Ok(())
    }
}

impl TiledDot {
    fn new(dot: Dot, is_intermediate: bool, tile: &Tile) -> Self {
        let axes = [dot.sides[0], dot.sides[1], dot.contracted]
            .map(|axes| axes.iter().filter(|&axis| tile.size(axis) > 1).collect());
        Self { dot, axes, sizes: axes.map(|axes| tile.elements(axes)), is_intermediate, has_left_in_registers: false }
    }
}
