//! Making a scatter that overwrites give the same result however its updates are scheduled.
//!
//! The updates are numbered, and an integer scatter that keeps the maximum elects the last for each target.

use super::ops::index_type;
use crate::numerics::Numerics;
use crate::passes::graph::Graph;
use crate::passes::rewrite::Draft;
use crate::{
    ArrayShape, Axes, BinaryOp, Computation, Dims, Direction, ElementType, Gather, InstrId, Literal, Op, Scatter, Shape,
};

/// A kernel applies this many updates one after another in less time than it takes to arrange for them not to meet.
pub(super) const FEW_WINDOWS: i64 = 64;

/// Whether kernels combine by `op` into an array of `ty` with atomic instructions.
pub fn has_atomic(op: BinaryOp, ty: ElementType, numerics: Numerics) -> bool {
    use ElementType::{BF16, C64, C128, F16, F32, F64};
    match (op, ty) {
        // This one flushes subnormals. A strict module adds its real numbers in `f64` instead.
        (BinaryOp::Add, F32 | C64) if numerics.strict => false,
        (BinaryOp::Add, F16 | BF16 | F32 | F64 | C64 | C128) => !numerics.deterministic,
        (BinaryOp::Maximum | BinaryOp::Minimum, F32 | F64) => true,
        _ => ty.is_integer() && ty.bits() >= 32 && op != BinaryOp::Multiply,
    }
}

/// Whether the scatter overwrites, and two of its windows may meet.
pub(super) fn may_race(scatter: &Scatter, combiner: &Computation, indices: &ArrayShape) -> bool {
    let root = &combiner[combiner.root()];
    let results = if root.op == Op::Tuple { &root.operands[..] } else { &[combiner.root()] };
    !scatter.unique_indices
        && combiner.parameters()[combiner.parameters().len() / 2..] == *results
        && windows_in_batch(scatter, indices) > 1
}

/// How many windows go into each batch of the operand.
pub(super) fn windows_in_batch(scatter: &Scatter, indices: &ArrayShape) -> i64 {
    let is_shared =
        |&axis: &usize| axis != scatter.index_vector_dim && !scatter.scatter_indices_batching_dims.contains(&axis);
    (0..indices.rank()).filter(is_shared).fold(1, |count, axis| count.saturating_mul(indices.dims()[axis]))
}

/// The size of a window in each of the operand's `rank` dimensions.
pub(super) fn window_of(scatter: &Scatter, rank: usize, update_dims: &[i64]) -> Dims {
    let mut window = Dims::from_elem(1, rank);
    let is_in_window =
        |axis: &usize| !scatter.inserted_window_dims.contains(axis) && !scatter.input_batching_dims.contains(axis);
    for (axis, &of_updates) in (0..rank).filter(is_in_window).zip(&scatter.update_window_dims) {
        window[axis] = update_dims[of_updates];
    }
    window
}

/// Whether indices place the windows, and any two windows coincide or are disjoint.
pub(super) fn windows_are_aligned(scatter: &Scatter, dims: &[i64], window: &[i64]) -> bool {
    let indexed = &scatter.scatter_dims_to_operand_dims;
    !indexed.is_empty() && indexed.iter().all(|&axis| window[axis] == 1 || window[axis] == dims[axis])
}

pub(super) fn last_update_wins(
    graph: &mut Graph,
    draft: &mut Draft,
    scatter: &Scatter,
    operands: &[InstrId],
) -> Option<Vec<InstrId>> {
    let count = operands.len() / 2;
    let (arrays, indices, updates) = (&operands[..count], operands[count], &operands[count + 1..]);
    if !may_race(scatter, &draft[scatter.combiner], graph.array(indices)) {
        return None;
    }
    if [arrays[0], updates[0]].iter().any(|&array| graph.array(array).element_count() == 0) {
        return Some(arrays.to_vec());
    }
    let dims = Dims::from(graph.dims(arrays[0]));
    let window = window_of(scatter, dims.len(), graph.dims(updates[0]));
    let mut operands = operands.to_vec();
    if !are_known_apart(graph, scatter, &window, indices) {
        if !windows_are_aligned(scatter, &dims, &window) {
            return Some(elect_elements(graph, draft, scatter, arrays, indices, updates));
        }
        let election = Election::hold(graph, draft, scatter, &dims, &window, indices);
        operands[count] = election.indices_of_winners(graph, scatter, &dims, indices);
    }
    let shapes: Vec<_> = arrays.iter().map(|&array| graph[array].shape.clone()).collect();
    let op = Op::Scatter(Scatter { unique_indices: true, indices_are_sorted: false, ..scatter.clone() }.into());
    if count == 1 {
        return Some(vec![graph.add(op, shapes[0].clone(), operands)]);
    }
    let results = graph.add(op, Shape::tuple(shapes), operands);
    Some((0..count).map(|index| graph.element(results, index)).collect())
}

/// Whether the indices are constants, few enough to try every pair, whose windows do not meet.
fn are_known_apart(graph: &Graph, scatter: &Scatter, window: &[i64], indices: InstrId) -> bool {
    let Op::Constant(Literal::Array(literal)) = &graph[indices].op else { return false };
    let indexed = &scatter.scatter_dims_to_operand_dims;
    let stride = literal.shape().strides().get(scatter.index_vector_dim).map_or(1, |&stride| stride as usize);
    if literal.is_empty() || literal.len() > 1024 {
        return false;
    }
    let vectors: Vec<_> = (0..literal.len()).filter(|first| (first / stride).is_multiple_of(indexed.len())).collect();
    let are_apart = |a: usize, b: usize| {
        indexed.iter().enumerate().any(|(component, &axis)| {
            let [a, b] = [a, b].map(|first| literal.get_i64(first + component * stride));
            a.abs_diff(b) >= window[axis] as u64
        })
    };
    vectors.iter().enumerate().all(|(number, &a)| vectors[..number].iter().all(|&b| are_apart(a, b)))
}

/// The greatest of `numbers` that is scattered to each element of an array of `dims`, or -1.
fn greatest(
    graph: &mut Graph,
    draft: &mut Draft,
    mut scatter: Scatter,
    dims: &[i64],
    indices: InstrId,
    numbers: InstrId,
) -> InstrId {
    let ty = graph.element_type(numbers);
    scatter.combiner = graph.reducer(draft, BinaryOp::Maximum, ty);
    let none = graph.filled(ty, dims, -1);
    graph.add(Op::Scatter(scatter.into()), Shape::array(ty, dims), [none, indices, numbers])
}

/// The last of the updates that go to each place, for windows that [are aligned](windows_are_aligned).
pub(super) struct Election {
    /// The number of each index vector.
    numbers: InstrId,
    /// The number of the last vector that equals each. One that is out of range has some other's, or -1.
    pub winners: InstrId,
}

impl Election {
    pub(super) fn hold(
        graph: &mut Graph,
        draft: &mut Draft,
        scatter: &Scatter,
        dims: &[i64],
        window: &[i64],
        indices: InstrId,
    ) -> Self {
        // One element for each place where a window can start, so the same indices are in range as before.
        let is_addressed =
            |axis| scatter.scatter_dims_to_operand_dims.contains(&axis) || scatter.input_batching_dims.contains(&axis);
        let starts: Dims =
            (0..dims.len()).map(|axis| if is_addressed(axis) { dims[axis] - window[axis] + 1 } else { 1 }).collect();
        let dropped: Axes = (0..dims.len()).filter(|axis| !scatter.input_batching_dims.contains(axis)).collect();
        let index_dims = Dims::from(graph.dims(indices));
        let picking = (0..index_dims.len()).filter(|&axis| axis != scatter.index_vector_dim);
        let numbers = graph.positions(&picking.map(|axis| index_dims[axis]).collect::<Dims>());

        let election =
            Scatter { update_window_dims: Axes::new(), inserted_window_dims: dropped.clone(), ..scatter.clone() };
        let table = greatest(graph, draft, election, &starts, indices, numbers);
        let gather = Gather {
            collapsed_slice_dims: dropped,
            start_index_map: scatter.scatter_dims_to_operand_dims.clone(),
            operand_batching_dims: scatter.input_batching_dims.clone(),
            start_indices_batching_dims: scatter.scatter_indices_batching_dims.clone(),
            index_vector_dim: scatter.index_vector_dim,
            slice_sizes: Dims::from_elem(1, dims.len()),
            ..Gather::default()
        };
        let winners = graph.add(Op::Gather(gather.into()), graph[numbers].shape.clone(), [table, indices]);
        Self { numbers, winners }
    }

    /// The indices, with those that have lost put out of range.
    pub(super) fn indices_of_winners(
        &self,
        graph: &mut Graph,
        scatter: &Scatter,
        dims: &[i64],
        indices: InstrId,
    ) -> InstrId {
        let index_dims = Dims::from(graph.dims(indices));
        let picking = (0..index_dims.len()).filter(|&axis| axis != scatter.index_vector_dim);
        let has_won = graph.compare(Direction::Eq, self.winners, self.numbers);
        let has_won = graph.broadcast(has_won, &index_dims, picking);
        let indices = graph.convert(indices, index_type(dims.iter().copied().max().unwrap_or(0)));
        let outside = graph.filled_like(indices, -1);
        graph.select(has_won, indices, outside)
    }
}

/// For windows that may overlap in part: each element of the result fetches the last update that reaches it.
fn elect_elements(
    graph: &mut Graph,
    draft: &mut Draft,
    scatter: &Scatter,
    arrays: &[InstrId],
    indices: InstrId,
    updates: &[InstrId],
) -> Vec<InstrId> {
    // Numbered window after window, so that the last index wins.
    let rank = graph.dims(updates[0]).len();
    let order = scatter.update_dims_by_window(rank);
    let updates = Vec::from_iter(updates.iter().map(|&update| graph.permuted(update, order.clone())));
    let update_window_dims = (rank - scatter.update_window_dims.len()..rank).collect();
    let (dims, update_shape) = (Dims::from(graph.dims(arrays[0])), graph.array(updates[0]).clone());
    let numbers = graph.positions(update_shape.dims());
    let winners = greatest(graph, draft, Scatter { update_window_dims, ..scatter.clone() }, &dims, indices, numbers);
    let zero = graph.filled_like(winners, 0);
    let is_updated = graph.compare(Direction::Ge, winners, zero);
    let gather = Gather {
        collapsed_slice_dims: [0][..].into(),
        start_index_map: [0][..].into(),
        index_vector_dim: dims.len(),
        slice_sizes: [1][..].into(),
        ..Gather::default()
    };
    let results = arrays.iter().zip(updates).map(|(&array, update)| {
        let flat = graph.reshape(update, &[update_shape.element_count()]);
        let shape = Shape::array(graph.element_type(flat), &dims);
        let fetched = graph.add(Op::Gather(gather.clone().into()), shape, [flat, winners]);

        graph.select(is_updated, fetched, array)
    });
    results.collect()
}
