//! What the model needs to know about the two sides of a part's products, and about its epilogue.

use hlofuse_hlo_ir::ElementType;

use super::instructions;
use crate::TiledComputation;
use crate::graph::{Node, NodeId, Products, TileGraph};
use crate::indexing::{Atom, AxisId, AxisSet, Expr};

/// TMA and wide copies need addresses and strides that are multiples of this.
const ALIGNED_BYTES: i64 = 16;
/// The most dimensions of a tensor map.
const MAX_MAP_RANK: usize = 5;
/// What a factor's element costs when it is loaded alone rather than as part of an aligned box.
const GATHER_SLOTS: f64 = 6.0;
/// What it costs beyond that if its address is not a step from its neighbour's.
const IRREGULAR_SLOTS: f64 = 18.0;

/// All the factors that vary along one side.
pub(super) struct Side {
    /// The axis that is tiled.
    pub axis: AxisId,
    /// How many distinct factors there are.
    pub factors: f64,
    /// The bytes loaded for each element of a factor's tile, for all factors together.
    pub bytes: f64,
    /// The issue slots of the prologue, likewise.
    pub slots: f64,
    /// The fewest bytes of an element whose neighbour along the side, or along the depth, is next to it in memory.
    pub run_along_side: Option<f64>,
    pub run_along_depth: Option<f64>,
    /// Whether every load is a box with aligned rows.
    pub is_aligned: bool,
    /// Whether TMA can deliver every factor just as `wgmma` takes it.
    pub is_direct: bool,
}

/// The work after the products, for each element of the result.
pub(super) struct Epilogue {
    pub slots: f64,
    pub bytes: f64,
    /// The bytes of the widest access that is no aligned box, and whose whole tile may so pass through shared memory.
    pub staged_bytes: f64,
    /// How many accesses are no aligned boxes.
    pub unaligned: f64,
    /// The axis along which the first result is contiguous.
    pub stored_along: Option<AxisId>,
}

/// The axis among `axes` that makes the best tile: a long one, and of those one that memory runs along.
pub(super) fn tiled_axis(part: &TileGraph, axes: AxisSet, long: i64) -> Option<AxisId> {
    let indexer = part.indexer();
    let is_contiguous = |axis| part.loads().any(|load| indexer.stride(load.1, axis) == 1);
    axes.iter().max_by_key(|&axis| (indexer.extent(axis).min(long), is_contiguous(axis), indexer.extent(axis)))
}

fn element_bytes(part: &TileGraph, id: NodeId) -> f64 {
    f64::from(part.element_type(id).bits()) / 8.0
}

/// The one of `axes` along which an access at `offset` is contiguous, if it is a box with aligned rows.
fn aligned_along(part: &TileGraph, offset: Expr, bits: u32, axes: [AxisId; 2]) -> Option<AxisId> {
    let indexer = part.indexer();
    let unit = axes.into_iter().find(|&axis| indexer.stride(offset, axis) == 1)?;
    let others = indexer.terms(offset).iter().filter(|term| term.0 != Atom::Axis(unit)).map(|term| term.1);
    let is_aligned = |n: i64| n >= 0 && n.wrapping_mul(bits.into()) % (8 * ALIGNED_BYTES) == 0;
    let is_box = !indexer.irregular_axes(offset).intersects(axes.into_iter().collect());
    (is_box && others.chain([indexer.offset(offset)]).all(is_aligned)).then_some(unit)
}

impl Side {
    pub fn new(part: &TileGraph, products: &Products, side: usize, axis: AxisId, depth: AxisId) -> Self {
        let mut factors: Vec<NodeId> = products.each.iter().map(|product| product.factors[side]).collect();
        factors.sort_unstable();
        factors.dedup();
        let is_direct = products.each.iter().all(|product| product.multiplier.passes() == 1);
        let (run_along_side, run_along_depth) = (None, None);
        let mut summary = Self {
            axis,
            factors: factors.len() as f64,
            bytes: 0.0,
            slots: 0.0,
            run_along_side,
            run_along_depth,
            is_aligned: true,
            is_direct,
        };
        let tile: AxisSet = [axis, depth].into_iter().collect();
        for id in part.behind(factors.iter().copied()) {
            let spans_tile = tile.is_subset(part.axes(id));
            summary.is_direct &= matches!(part.node(id), Node::Load { .. }) && spans_tile || !factors.contains(&id);
            if !spans_tile {
                continue;
            }
            summary.slots += instructions::of_node(part, id);
            let Node::Load { offset, guards, .. } = part.node(id) else { continue };
            let (bits, bytes) = (part.element_type(id).bits(), element_bytes(part, id));
            let along = aligned_along(part, *offset, bits, [axis, depth]);
            summary.bytes += bytes;
            summary.is_aligned &= along.is_some();
            summary.slots += if along.is_none() { GATHER_SLOTS } else { 0.0 };
            summary.slots +=
                if part.indexer().irregular_axes(*offset).intersects(tile) { IRREGULAR_SLOTS } else { 0.0 };
            let fits_map = guards.is_empty() && part.indexer().terms(*offset).len() <= MAX_MAP_RANK;
            summary.is_direct &= fits_map && along.is_some_and(|along| (along == depth && bits >= 8) || bits == 16);
            let is_along_side = part.indexer().stride(*offset, axis) == 1;
            let run = if is_along_side { &mut summary.run_along_side } else { &mut summary.run_along_depth };
            *run = Some(run.map_or(bytes, |run: f64| run.min(bytes)));
        }
        summary
    }
}

impl Epilogue {
    pub fn new(part: &TileGraph, tiled: &TiledComputation, tile: [AxisId; 2]) -> Self {
        let first = part.stores()[0].targets[0].offset;
        let stored_along = tile.into_iter().find(|&axis| part.indexer().stride(first, axis) == 1);
        let mut epilogue = Self { slots: 0.0, bytes: 0.0, staged_bytes: 0.0, unaligned: 0.0, stored_along };
        let mut access = |offset, ty: ElementType| {
            let (bytes, is_aligned) =
                (f64::from(ty.bits()) / 8.0, aligned_along(part, offset, ty.bits(), tile).is_some());
            epilogue.bytes += bytes;
            epilogue.unaligned += f64::from(!is_aligned);
            epilogue.slots += if is_aligned { 1.0 } else { 3.0 };
            epilogue.staged_bytes = epilogue.staged_bytes.max(if is_aligned { 0.0 } else { bytes });
        };
        for target in part.stores().iter().flat_map(|store| &store.targets) {
            access(target.offset, tiled.outputs()[target.output].element_type());
        }
        let mut nodes = part.behind(part.stores().iter().flat_map(|store| part.store_operands(store)));
        nodes.retain(|&id| tile.iter().all(|&axis| part.axes(id).contains(axis)));
        for &id in &nodes {
            if let Node::Load { offset, .. } = part.node(id) {
                access(*offset, part.element_type(id));
            }
        }
        epilogue.slots += nodes.iter().map(|&id| instructions::of_node(part, id)).sum::<f64>();
        epilogue
    }
}

/// The bytes that the part must move to and from memory.
pub(super) fn least_bytes(part: &TileGraph, tiled: &TiledComputation) -> f64 {
    let mut read = vec![0.0; tiled.inputs().len()];
    for id in part.ids() {
        if let Node::Load { input, .. } = part.node(id) {
            read[*input] += part.indexer().volume(part.axes(id)) as f64 * element_bytes(part, id);
        }
    }
    let inputs =
        tiled.inputs().iter().zip(read).filter_map(|(input, read)| Some(read.min(input.as_ref()?.byte_size() as f64)));
    let stored =
        part.stores().iter().flat_map(|store| store.targets.iter().map(move |target| (store.axes, target.output)));
    let written = stored.map(|(axes, output)| {
        part.indexer().volume(axes) as f64 * f64::from(tiled.outputs()[output].element_type().bits()) / 8.0
    });
    inputs.chain(written).sum()
}
