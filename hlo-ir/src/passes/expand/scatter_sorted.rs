//! Scatters whose updates may collide and that have no atomic: the updates are sorted by where they go.
//!
//! If the combiner is associative, a segmented scan combines the updates of each place, and the last of them is
//! scattered. Otherwise round `r` scatters the `r`th update of every place. Either way the bits are the same on every run.

use super::lines::{resized, rounded_up};
use super::ops::index_type;
use super::scatter::{FEW_WINDOWS, has_atomic, window_of, windows_in_batch};
use super::sort::Order;
use crate::eval::reduce::simple_operations;
use crate::passes::graph::Graph;
use crate::passes::rewrite::Draft;
use crate::passes::{Options, ReducerKind};
use crate::{
    ArrayLiteral, Axes, BinaryOp, Computation, Dims, Direction, ElementType, Gather, InstrId, Instruction, Module, Op,
    Scatter, Shape, UnaryOp,
};

/// A round takes as long as this many updates take one after another, and one more for each of this many bytes.
const ROUND_UPDATES: u64 = 24;
const BYTES_PER_UPDATE: u64 = 1 << 19;

/// Whether this is a scatter that a kernel could only do one index at a time, with too many indices for that.
pub(super) fn needs_sorting(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
    options: &Options,
) -> bool {
    let Op::Scatter(scatter) = &instruction.op else { return false };
    let arrays: Vec<_> = instruction.operands.iter().flat_map(|&id| computation[id].shape.leaves()).collect();
    let operation = ReducerKind::of(&module[scatter.combiner]).binary_op();
    !scatter.unique_indices
        && !scatter.scatter_dims_to_operand_dims.is_empty()
        && arrays.iter().all(|array| !array.is_dynamic() && array.element_count() > 0)
        && windows_in_batch(scatter, arrays[arrays.len() / 2]) > FEW_WINDOWS
        && !operation.is_some_and(|op| has_atomic(op, arrays[0].element_type(), options.numerics))
}

pub(super) fn expand(graph: &mut Graph, draft: &mut Draft, scatter: &Scatter, operands: &[InstrId]) -> Vec<InstrId> {
    let (arrays, rest) = operands.split_at(operands.len() / 2);
    let (list, places, mut updates) = List::of(graph, scatter, arrays[0], rest[0], &rest[1..]);
    let count = graph.dims(places)[0];

    let bits = list.nowhere.ilog2() + 1;
    let keys = graph.convert(places, if bits > 32 { ElementType::U64 } else { ElementType::U32 });
    let keys = graph.reshape(keys, &[1, count]);
    let (order, records) = Order::of_keys(graph, keys, bits, true);
    let sorted = order.first(graph, draft, (&records, count), |_, all| all.to_vec());
    let [keys, sources] = [order.keys(graph, &sorted), order.positions(graph, &sorted)];
    let [keys, sources] = [keys, sources].map(|row| graph.reshape(row, &[count]));
    let places = graph.convert(keys, graph.element_type(places));
    updates.iter_mut().for_each(|update| *update = take_rows(graph, *update, sources));

    let combiner = &draft[scatter.combiner];
    let root = &combiner[combiner.root()];
    let subtracts = root.op == Op::Binary(BinaryOp::Subtract) && root.operands[..] == *combiner.parameters();
    let is_wide = graph.element_type(updates[0]).bits() >= 32;
    match simple_operations(combiner).or((subtracts && is_wide).then(|| vec![BinaryOp::Add])) {
        Some(operations) => {
            let totals = segment_totals(graph, draft, &operations, places, &updates);
            let is_last = differs_from_neighbour(graph, places, [-1, 1]);
            list.scatter(graph, arrays, (places, is_last), &totals, true)
        }
        None => list.scatter_in_rounds(graph, draft, arrays, places, &updates),
    }
}

/// A scatter restated for a list of updates, any two of which go to one place or do not meet at all.
struct List {
    scatter: Scatter,
    /// How many values each component of an index has. A place is the row-major number of an index.
    extents: Dims,
    /// The place after the last, which is out of range.
    nowhere: i64,
}

impl List {
    /// With the place of each update, and the updates with the list's dimension first.
    fn of(
        graph: &mut Graph,
        scatter: &Scatter,
        array: InstrId,
        indices: InstrId,
        updates: &[InstrId],
    ) -> (Self, InstrId, Vec<InstrId>) {
        let (dims, update_dims) = (Dims::from(graph.dims(array)), Dims::from(graph.dims(updates[0])));
        let (indexed, batching) = (&scatter.scatter_dims_to_operand_dims, &scatter.input_batching_dims);
        let window = window_of(scatter, dims.len(), &update_dims);
        let spanned = (0..dims.len()).filter(|it| !scatter.inserted_window_dims.contains(it) && !batching.contains(it));
        let spanned: Vec<(usize, usize)> = spanned.zip(scatter.update_window_dims.iter().copied()).collect();
        // Along an axis on which windows may overlap in part, each element is an update of its own.
        let (spread, kept): (Vec<(usize, usize)>, Vec<_>) =
            spanned.iter().partition(|(axis, _)| indexed.contains(axis) && window[*axis] < dims[*axis]);
        let by_window = scatter.update_dims_by_window(update_dims.len());
        let listed: Axes = by_window.iter().copied().filter(|dim| kept.iter().all(|it| it.1 != *dim)).collect();
        let listed_dims: Dims = listed.iter().map(|&dim| update_dims[dim]).collect();
        let picking: Axes = (0..listed.len()).filter(|&at| !scatter.update_window_dims.contains(&listed[at])).collect();

        let is_kept = |axis: usize| kept.iter().any(|it| it.0 == axis);
        let components: Axes = batching.iter().chain(indexed).copied().collect();
        let extents: Dims = components.iter().map(|&axis| if is_kept(axis) { 1 } else { dims[axis] }).collect();
        let nowhere = extents.iter().product();
        let mut places = graph.filled(ElementType::S64, &listed_dims, 0);
        let mut fits = graph.filled(ElementType::Pred, &listed_dims, 1);
        for (component, (&axis, &extent)) in components.iter().zip(&extents).enumerate() {
            let mut at = if let Some(&dim) = scatter.scatter_indices_batching_dims.get(component) {
                let dim = picking[dim - usize::from(dim > scatter.index_vector_dim)];
                graph.counting(ElementType::S64, &listed_dims, dim)
            } else {
                let start = graph.index_component(indices, scatter.index_vector_dim, component - batching.len());
                graph.broadcast(start, &listed_dims, picking.iter().copied())
            };
            for (direction, bound) in [(Direction::Ge, 0), (Direction::Le, dims[axis] - window[axis])] {
                let is_inside = graph.compare_with(direction, at, bound);
                fits = graph.binary(BinaryOp::And, fits, is_inside);
            }
            if let Some(dim) = listed.iter().position(|&dim| spread.contains(&(axis, dim))) {
                let within = graph.counting(ElementType::S64, &listed_dims, dim);
                at = graph.binary(BinaryOp::Add, at, within);
            }
            places = graph.with(BinaryOp::Multiply, places, extent);
            places = graph.binary(BinaryOp::Add, places, at);
        }
        let outside = graph.filled_like(places, nowhere);
        let places = graph.select(fits, places, outside);
        let places = graph.convert(places, index_type(nowhere + 1));

        let count = listed_dims.iter().product();
        let permutation: Axes = listed.iter().copied().chain(kept.iter().map(|it| it.1)).collect();
        let rows: Dims = [count].into_iter().chain(kept.iter().map(|it| update_dims[it.1])).collect();
        let as_rows = |&update: &InstrId| {
            let moved = graph.permuted(update, permutation.clone());
            graph.reshape(moved, &rows)
        };
        let updates = updates.iter().map(as_rows).collect();
        let scatter = Scatter {
            update_window_dims: (1..rows.len()).collect(),
            inserted_window_dims: (0..dims.len()).filter(|&axis| !is_kept(axis)).collect(),
            scatter_dims_to_operand_dims: components,
            input_batching_dims: Axes::new(),
            scatter_indices_batching_dims: Axes::new(),
            index_vector_dim: 1,
            indices_are_sorted: false,
            ..scatter.clone()
        };
        (Self { scatter, extents, nowhere }, graph.reshape(places, &[count]), updates)
    }

    /// Applies the updates that are `chosen`.
    fn scatter(
        &self,
        graph: &mut Graph,
        arrays: &[InstrId],
        (places, chosen): (InstrId, InstrId),
        updates: &[InstrId],
        unique_indices: bool,
    ) -> Vec<InstrId> {
        let (count, ty) = (graph.dims(places)[0], graph.element_type(places));
        let outside = graph.filled_like(places, self.nowhere);
        let places = graph.select(chosen, places, outside);
        let mut rest = graph.reshape(places, &[count, 1]);
        let mut components = Vec::new();
        for &extent in self.extents[1..].iter().rev() {
            components.insert(0, graph.with(BinaryOp::Remainder, rest, extent));
            rest = graph.with(BinaryOp::Divide, rest, extent);
        }
        components.insert(0, rest);
        let shape = Shape::array(ty, [count, components.len() as i64]);
        let indices = graph.add(Op::Concatenate { dim: 1 }, shape, components);
        let scatter = Op::Scatter(Scatter { unique_indices, ..self.scatter.clone() }.into());
        let shape = graph.shape_like(arrays, graph.dims(arrays[0]));
        let results = graph.add(scatter, shape, [arrays, &[indices], updates].concat());
        graph.arrays_of(results)
    }

    /// Rounds stop once they have taken as long as all updates would one after another. The rest then go that way.
    fn scatter_in_rounds(
        &self,
        graph: &mut Graph,
        draft: &mut Draft,
        arrays: &[InstrId],
        places: InstrId,
        updates: &[InstrId],
    ) -> Vec<InstrId> {
        let count = graph.dims(places)[0];
        let bytes: u64 = updates.iter().map(|&update| graph.array(update).byte_size()).sum();
        let most_rounds = (count as u64 / (ROUND_UPDATES + bytes / BYTES_PER_UPDATE)) as i64;
        let numbers = graph.counting(index_type(count + FEW_WINDOWS), &[count], 0);
        let (is_first, none) = (differs_from_neighbour(graph, places, [1, -1]), graph.filled_like(numbers, -1));
        let firsts = graph.select(is_first, numbers, none);
        let firsts = graph.cumulative(draft, BinaryOp::Maximum, firsts, 0);
        let ranks = graph.binary(BinaryOp::Subtract, numbers, firsts);
        let is_inside = graph.compare_with(Direction::Lt, places, self.nowhere);
        let ranks = graph.select(is_inside, ranks, none);
        let rounds = past_greatest(graph, draft, ranks);
        let rounds = graph.with(BinaryOp::Minimum, rounds, most_rounds);
        let is_left = graph.compare_with(Direction::Ge, ranks, most_rounds);
        let batches = graph.with(BinaryOp::Divide, numbers, FEW_WINDOWS);
        let batches = graph.select(is_left, batches, none);
        let batches = past_greatest(graph, draft, batches);

        let mut padded = |x: InstrId| {
            let zero = graph.constant(ArrayLiteral::zeros(graph.element_type(x), []));
            graph.pad_along(x, 0, [0, rounded_up(count, FEW_WINDOWS) - count], zero)
        };
        let remainder: Vec<_> = [places, is_left].iter().chain(updates).map(|&x| padded(x)).collect();
        let (first, results) = (graph.filled_like(rounds, 0), arrays.len());
        let limit = |_: &mut Graph, state: &[InstrId]| state[results];
        let round = |graph: &mut Graph, round: InstrId, state: &[InstrId]| {
            let (arrays, &[_, places, ranks, ref updates @ ..]) = state.split_at(results) else { unreachable!() };
            let round = graph.broadcast(round, &[count], []);
            let chosen = graph.compare(Direction::Eq, ranks, round);
            self.scatter(graph, arrays, (places, chosen), updates, true)
        };
        let state = graph.repeat(draft, (first, &[arrays, &[rounds, places, ranks], updates].concat()), limit, round);
        let in_turn = |graph: &mut Graph, batch: InstrId, state: &[InstrId]| {
            let start = graph.with(BinaryOp::Multiply, batch, FEW_WINDOWS);
            let parts = state[results + 1..].iter().map(|&x| graph.dynamic_slice_along(x, 0, start, FEW_WINDOWS));
            let parts: Vec<_> = parts.collect();
            self.scatter(graph, &state[..results], (parts[0], parts[1]), &parts[2..], false)
        };
        let state = [&state[..results], &[batches], &remainder].concat();
        graph.repeat(draft, (first, &state), limit, in_turn)[..results].to_vec()
    }
}

/// One more than the greatest element of a list, and at least 0.
fn past_greatest(graph: &mut Graph, draft: &mut Draft, list: InstrId) -> InstrId {
    let ty = graph.element_type(list);
    let (reducer, none) = (graph.reducer(draft, BinaryOp::Maximum, ty), graph.filled(ty, &[], -1));
    let greatest = graph.add(Op::Reduce { dims: [0][..].into(), reducer }, Shape::scalar(ty), [list, none]);
    graph.with(BinaryOp::Add, greatest, 1)
}

/// Whether each place differs from the one that `shift`, a padding, brings to its position.
fn differs_from_neighbour(graph: &mut Graph, places: InstrId, shift: [i64; 2]) -> InstrId {
    let none = graph.filled(graph.element_type(places), &[], -1);
    let neighbours = graph.pad_along(places, 0, shift, none);
    graph.compare(Direction::Ne, places, neighbours)
}

fn take_rows(graph: &mut Graph, x: InstrId, rows: InstrId) -> InstrId {
    let shape = Shape::array(graph.element_type(x), graph.dims(x));
    let gather = Gather {
        offset_dims: (1..graph.dims(x).len()).collect(),
        collapsed_slice_dims: [0][..].into(),
        start_index_map: [0][..].into(),
        index_vector_dim: 1,
        slice_sizes: resized(graph.dims(x), 0, 1),
        ..Gather::default()
    };
    graph.add(Op::Gather(gather.into()), shape, [x, rows])
}

/// Each update combined with the earlier ones of its place. A flag that marks the first of each place makes that a scan.
fn segment_totals(
    graph: &mut Graph,
    draft: &mut Draft,
    operations: &[BinaryOp],
    places: InstrId,
    updates: &[InstrId],
) -> Vec<InstrId> {
    let dims = Dims::from(graph.dims(updates[0]));
    let is_first = differs_from_neighbour(graph, places, [1, -1]);
    let inputs = [updates, &[graph.broadcast(is_first, &dims, [0])]].concat();
    let inits: Vec<_> = inputs.iter().map(|&x| graph.zeros(&Shape::array(graph.element_type(x), &dims[1..]))).collect();
    let flag = updates.len();
    let combine = |graph: &mut Graph, earlier: &[InstrId], later: &[InstrId]| {
        let goes_on = graph.unary(UnaryOp::Not, later[flag]);
        let total = |(i, &op): (usize, &BinaryOp)| {
            let both = graph.binary(op, earlier[i], later[i]);
            graph.select(goes_on, both, later[i])
        };
        let mut totals: Vec<_> = operations.iter().enumerate().map(total).collect();
        totals.push(graph.binary(BinaryOp::Or, earlier[flag], later[flag]));
        totals
    };
    graph.prefix_scan(draft, (0, false), (&inputs, &inits), combine)[..flag].to_vec()
}
