//! Making a scatter accumulate in a wider type, which sums of floats need, and which gives other narrow types atomics.
//!
//! A scatter adds in memory, so each addition rounds to the array's type: a thousand `bf16` ones would give 256. A GPU's
//! `f32` atomics also flush subnormals, which its `f64` atomics keep. So the updates are added to a wider array, which
//! is rounded once. That is a copy of the whole operand, or, if that is much larger, only of the windows that are updated.

use super::scatter::{Election, FEW_WINDOWS, has_atomic, window_of, windows_are_aligned, windows_in_batch};
use crate::eval::reduce::simple_operations;
use crate::passes::Options;
use crate::passes::graph::Graph;
use crate::passes::rewrite::Draft;
use crate::{
    Axes, BinaryOp, Computation, ComputationId, Dims, Direction, ElementType, Gather, InstrId, Instruction, Module, Op,
    Scatter, Shape, SliceDim,
};

/// Converting a smaller operand takes less time than the further launches that would avoid it.
const LARGE_ELEMENTS: i64 = 1 << 18;

/// Whether this is a scatter that may add to one element twice, in a type that is too narrow for that.
pub(super) fn needs_widening(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
    options: &Options,
) -> bool {
    let Op::Scatter(scatter) = &instruction.op else { return false };
    let arrays: Vec<_> = instruction.operands.iter().flat_map(|&id| computation[id].shape.leaves()).collect();
    if arrays.iter().any(|array| array.is_dynamic() || array.element_count() == 0) {
        return false;
    }
    let count = arrays.len() / 2;
    let window = window_of(scatter, arrays[0].rank(), arrays[count + 1].dims());
    let may_overlap = scatter.scatter_dims_to_operand_dims.iter().any(|&axis| window[axis] > 1);
    let operations = simple_operations(&module[scatter.combiner]).unwrap_or_default();
    let windows = windows_in_batch(scatter, arrays[count]);
    let is_too_narrow = |(op, ty): (BinaryOp, ElementType)| {
        let has_reason = (op == BinaryOp::Add && ty.is_float()) || (windows > FEW_WINDOWS && !scatter.unique_indices);
        has_reason && wide_type(op, ty, options).is_some()
    };
    (!scatter.unique_indices || may_overlap)
        && windows > 1
        && operations.into_iter().zip(arrays.iter().map(|array| array.element_type())).any(is_too_narrow)
}

/// The type to accumulate in, if it is not `ty`.
fn wide_type(op: BinaryOp, ty: ElementType, options: &Options) -> Option<ElementType> {
    let atomics_must_be_exact = options.numerics.strict && !options.numerics.deterministic;
    let wide = match op {
        BinaryOp::Add if ty.is_float() && atomics_must_be_exact => ElementType::F64,
        _ if ty.is_float() => ElementType::F32,
        BinaryOp::Add if ty == ElementType::Pred => return None,
        _ if ty.is_signed() => ElementType::S32,
        _ => ElementType::U32,
    };
    let is_float_sum = op == BinaryOp::Add && ty.is_float();
    (ty.bits() < wide.bits() && (is_float_sum || has_atomic(op, wide, options.numerics))).then_some(wide)
}

/// Each result as a scatter of its own.
pub(super) fn widen(
    graph: &mut Graph,
    draft: &mut Draft,
    scatter: &Scatter,
    operands: &[InstrId],
    options: &Options,
) -> Vec<InstrId> {
    let operations = simple_operations(&draft[scatter.combiner]).expect("only such a scatter needs widening");
    let count = operations.len();
    let result = |(number, op): (usize, BinaryOp)| {
        let own = [operands[number], operands[count], operands[count + 1 + number]];
        let ty = graph.element_type(own[0]);
        let wide = wide_type(op, ty, options);
        let scatter = Scatter { combiner: graph.reducer(draft, op, wide.unwrap_or(ty)), ..scatter.clone() };
        match wide {
            Some(wide) if is_sparse(graph, &scatter, own) => sum_windows(graph, draft, scatter, own, wide),
            _ => graph.scatter_in(wide.unwrap_or(ty), scatter, own),
        }
    };
    operations.into_iter().enumerate().map(result).collect()
}

/// Whether [`sum_windows`] applies, and moves fewer bytes than widening the whole of a large array.
fn is_sparse(graph: &Graph, scatter: &Scatter, [array, _, updates]: [InstrId; 3]) -> bool {
    let (array, updates) = (graph.array(array), graph.array(updates));
    let window = window_of(scatter, array.rank(), updates.dims());
    let [whole, updated] = [array, updates].map(|it| it.element_count() as f64);
    // The election fills a table of all places, and each update visits it twice, a sector at a time.
    let election_bytes = (4.0 * whole + 64.0 * updated) / window.iter().product::<i64>() as f64;
    array.element_count() >= LARGE_ELEMENTS
        && election_bytes + 16.0 * updated < 8.0 * whole
        && windows_are_aligned(scatter, array.dims(), &window)
}

/// Each update fetches its window of the array. Those that go to one place are added to the copy of the last of them,
/// which alone is written back.
fn sum_windows(
    graph: &mut Graph,
    draft: &mut Draft,
    scatter: Scatter,
    [array, indices, updates]: [InstrId; 3],
    wide: ElementType,
) -> InstrId {
    let ty = graph.element_type(array);
    let dims = Dims::from(graph.dims(array));
    let update_dims = Dims::from(graph.dims(updates));
    let window = window_of(&scatter, dims.len(), &update_dims);
    let election = Election::hold(graph, draft, &scatter, &dims, &window, indices);

    // The dimensions that pick a window go first, and then become one.
    let permutation = scatter.update_dims_by_window(update_dims.len());
    let ordered: Dims = permutation.iter().map(|&axis| update_dims[axis]).collect();
    let picking_rank = ordered.len() - scatter.update_window_dims.len();
    let window_axes: Axes = (picking_rank..ordered.len()).collect();
    let count = ordered[..picking_rank].iter().product();
    let listed = [&[count], &ordered[picking_rank..]].concat();

    let gather = Gather {
        offset_dims: window_axes.clone(),
        collapsed_slice_dims: scatter.inserted_window_dims.clone(),
        start_index_map: scatter.scatter_dims_to_operand_dims.clone(),
        operand_batching_dims: scatter.input_batching_dims.clone(),
        start_indices_batching_dims: scatter.scatter_indices_batching_dims.clone(),
        index_vector_dim: scatter.index_vector_dim,
        slice_sizes: window.clone(),
        indices_are_sorted: false,
    };
    let fetched = graph.add(Op::Gather(gather.into()), Shape::array(ty, &ordered), [array, indices]);
    let updates = graph.permuted(updates, permutation);
    let mut places = election.winners;
    let nowhere = graph.filled_like(places, -1);
    for (component, &axis) in scatter.scatter_dims_to_operand_dims.iter().enumerate() {
        let start = graph.index_component(indices, scatter.index_vector_dim, component);
        for (direction, bound) in [(Direction::Ge, 0), (Direction::Le, dims[axis] - window[axis])] {
            let bound = graph.filled_like(start, bound);
            let is_inside = graph.compare(direction, start, bound);
            places = graph.select(is_inside, places, nowhere);
        }
    }
    let into_list = Scatter {
        update_window_dims: (1..listed.len()).collect(),
        inserted_window_dims: [0][..].into(),
        scatter_dims_to_operand_dims: [0][..].into(),
        input_batching_dims: Axes::new(),
        scatter_indices_batching_dims: Axes::new(),
        index_vector_dim: 1,
        indices_are_sorted: false,
        unique_indices: false,
        combiner: scatter.combiner,
    };
    let operands = [graph.reshape(fetched, &listed), graph.reshape(places, &[count]), graph.reshape(updates, &listed)];
    let sums = graph.scatter_in(wide, into_list, operands);
    let sums = graph.reshape(sums, &ordered);

    let targets = election.indices_of_winners(graph, &scatter, &dims, indices);
    let write_back = Scatter {
        update_window_dims: window_axes,
        indices_are_sorted: false,
        unique_indices: true,
        combiner: graph.overwriter(draft, &[ty]),
        ..scatter
    };
    graph.scatter_in(ty, write_back, [array, targets, sums])
}

impl Graph {
    /// A scatter whose combiner takes `ty`, with the array and the updates converted to that, and the result back.
    fn scatter_in(&mut self, ty: ElementType, scatter: Scatter, [array, indices, updates]: [InstrId; 3]) -> InstrId {
        let operands = [self.convert(array, ty), indices, self.convert(updates, ty)];
        let result = self.add(Op::Scatter(scatter.into()), self[operands[0]].shape.clone(), operands);
        self.convert(result, self.element_type(array))
    }

    /// One component of every index vector, as `s64`.
    pub(super) fn index_component(&mut self, mut indices: InstrId, vector_dim: usize, component: usize) -> InstrId {
        let mut dims = Dims::from(self.dims(indices));
        if vector_dim < dims.len() {
            let mut ranges: Vec<_> = dims.iter().map(|&limit| SliceDim { start: 0, limit, stride: 1 }).collect();
            ranges[vector_dim] = SliceDim { start: component as i64, limit: component as i64 + 1, stride: 1 };
            dims[vector_dim] = 1;
            indices = self.add(Op::Slice { dims: ranges }, Shape::array(self.element_type(indices), &dims), [indices]);
            dims.remove(vector_dim);
            indices = self.reshape(indices, &dims);
        }
        self.convert(indices, ElementType::S64)
    }

    /// The combiner that keeps the updates.
    pub(super) fn overwriter(&self, draft: &mut Draft, types: &[ElementType]) -> ComputationId {
        let mut combiner = self.callee();
        let parameters = types.iter().chain(types).enumerate();
        let mut parameters: Vec<_> =
            parameters.map(|(number, &ty)| combiner.parameter(number, Shape::scalar(ty))).collect();
        let updates = parameters.split_off(types.len());
        let root = if let [only] = updates[..] { only } else { combiner.tuple(updates) };
        combiner.into_computation(draft, &format!("overwrite_{}", types[0]), root)
    }
}
