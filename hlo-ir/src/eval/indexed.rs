//! Gather and scatter.

use rustc_hash::FxHashMap;

use super::Outcome;
use super::array::{Array, Buffer, Positions};
use super::function::Function;
use super::interpreter::Interpreter;
use super::number::{Bits, Number};
use super::reduce::simple_operations;
use crate::{ArrayShape, Axes, BinaryOp, Dims, ElementType, Gather, Scatter};

/// How an index of a gather's result, or of a scatter's updates, addresses the operand.
struct Addressing<'a> {
    operand: &'a Array,
    indices: &'a Array,
    /// The size of a window in each dimension of the operand.
    window: Dims,
    /// Pairs of a dimension within a window, and the operand's.
    within: Vec<(usize, usize)>,
    /// Pairs of a dimension that picks a window, and the indices'.
    across: Vec<(usize, usize)>,
    /// Pairs of a dimension that picks a window, and the operand's batch dimension.
    batch: Vec<(usize, usize)>,
    /// The operand's dimension for each component of an index vector.
    components: &'a [usize],
    component_stride: usize,
}

struct Roles<'a> {
    window_dims: &'a [usize],
    dropped: &'a [usize],
    components: &'a [usize],
    operand_batch: &'a [usize],
    indices_batch: &'a [usize],
    index_vector_dim: usize,
}

impl<'a> Addressing<'a> {
    fn new(operand: &'a Array, indices: &'a Array, dims: &[i64], roles: Roles<'a>) -> Self {
        let others = |rank: usize, without: &[&[usize]]| -> Axes {
            (0..rank).filter(|axis| !without.iter().any(|list| list.contains(axis))).collect()
        };
        let kept = others(operand.dims.len(), &[roles.dropped, roles.operand_batch]);
        let within: Vec<_> = roles.window_dims.iter().copied().zip(kept).collect();
        let picking = others(dims.len(), &[roles.window_dims]);
        let across: Vec<_> =
            picking.into_iter().zip(others(indices.dims.len(), &[&[roles.index_vector_dim]])).collect();
        let batch = across.iter().filter_map(|&(axis, of_indices)| {
            Some((axis, roles.operand_batch[roles.indices_batch.iter().position(|&it| it == of_indices)?]))
        });
        let mut window = Dims::from_elem(1, operand.dims.len());
        within.iter().for_each(|&(axis, of_operand)| window[of_operand] = dims[axis]);
        let component_stride = indices.strides.get(roles.index_vector_dim).map_or(0, |&stride| stride as usize);
        Self {
            operand,
            indices,
            window,
            within,
            batch: batch.collect(),
            across,
            components: roles.components,
            component_stride,
        }
    }

    /// The operand's position with the window moved inside, and whether it was inside already.
    fn locate(&self, index: &[i64]) -> (usize, bool) {
        let offset = |pairs: &[(usize, usize)], array: &Array| {
            pairs.iter().map(|&(axis, of_array)| index[axis] * array.strides[of_array]).sum::<i64>() as usize
        };
        let vector = offset(&self.across, self.indices);
        let mut position = offset(&self.within, self.operand) + offset(&self.batch, self.operand);
        let mut is_inside = true;
        for (component, &axis) in self.components.iter().enumerate() {
            let start = self.indices.index_at(vector + component * self.component_stride);
            let clamped = start.min(self.operand.dims[axis] - self.window[axis]).max(0);
            is_inside &= start == clamped;
            position += (clamped * self.operand.strides[axis]) as usize;
        }
        (position, is_inside)
    }
}

pub(super) fn gather(
    gather: &Gather,
    operand: &Array,
    indices: &Array,
    shape: &ArrayShape,
    wanted: &Positions,
) -> Outcome<Array> {
    let roles = Roles {
        window_dims: &gather.offset_dims,
        dropped: &gather.collapsed_slice_dims,
        components: &gather.start_index_map,
        operand_batch: &gather.operand_batching_dims,
        indices_batch: &gather.start_indices_batching_dims,
        index_vector_dim: gather.index_vector_dim,
    };
    let addressing = Addressing::new(operand, indices, shape.dims(), roles);
    Array::tabulate(shape, wanted, |_, index| Ok(operand.get(addressing.locate(index).0)))
}

/// The unrounded totals of a scatter that adds floats of up to 16 bits, by position.
pub(super) struct NarrowSums {
    ty: ElementType,
    totals: FxHashMap<usize, f64>,
}

impl NarrowSums {
    /// `None` for any other operation or type.
    pub(super) fn of(op: Option<BinaryOp>, ty: ElementType) -> Option<Self> {
        let is_narrow_sum = op == Some(BinaryOp::Add) && ty.is_float() && ty.bits() <= 16;
        is_narrow_sum.then(|| Self { ty, totals: FxHashMap::default() })
    }

    /// Adds to the element at `position`, which now holds `current`, and gives what it should hold next.
    pub(super) fn add(&mut self, position: usize, current: Bits, update: Number) -> Bits {
        let total = self.totals.entry(position).or_insert_with(|| Number::decode(self.ty, current).real());
        *total += update.real();
        Number::Float(*total).encode(self.ty)
    }
}

impl Interpreter<'_> {
    pub(super) fn scatter(self, scatter: &Scatter, operands: &[&Array]) -> Outcome<Vec<Array>> {
        let count = operands.len() / 2;
        let (arrays, indices, updates) = (&operands[..count], operands[count], &operands[count + 1..]);
        let roles = Roles {
            window_dims: &scatter.update_window_dims,
            dropped: &scatter.inserted_window_dims,
            components: &scatter.scatter_dims_to_operand_dims,
            operand_batch: &scatter.input_batching_dims,
            indices_batch: &scatter.scatter_indices_batching_dims,
            index_vector_dim: scatter.index_vector_dim,
        };
        let addressing = Addressing::new(arrays[0], indices, &updates[0].dims, roles);
        let mut combiner = Function::new(self, scatter.combiner);
        let mut results = arrays.iter().map(|array| Buffer::copy_of(array)).collect::<Outcome<Vec<_>>>()?;
        let operations = simple_operations(&self.module[scatter.combiner]).unwrap_or_default();
        let sums_of = |number: usize| NarrowSums::of(operations.get(number).copied(), arrays[number].ty);
        let mut sums: Vec<_> = (0..count).map(sums_of).collect();
        let is_empty = arrays[0].len() == 0;
        // Window after window, whichever dimensions of the updates come first.
        let (dims, order) = (&updates[0].dims, scatter.update_dims_by_window(updates[0].dims.len()));
        let mut index = dims.clone();
        Positions::All.for_each(&order.iter().map(|&dim| dims[dim]).collect::<Dims>(), |_, ordered| {
            order.iter().zip(ordered).for_each(|(&dim, &coordinate)| index[dim] = coordinate);
            let position = index.iter().zip(dims).fold(0, |major, (at, size)| major * size + at) as usize;
            let (target, is_inside) = addressing.locate(&index);
            if is_inside && !is_empty {
                let current = results.iter().map(|result| result.get(target));
                let combined = combiner.call(current.chain(updates.iter().map(|update| update.get(position))))?;
                for (number, result) in results.iter_mut().enumerate() {
                    let bits = match &mut sums[number] {
                        Some(sums) => sums.add(target, result.get(target), updates[number].number(position)),
                        None => combined[number],
                    };
                    result.set(target, bits);
                }
            }
            Ok(())
        })?;
        Ok(results.into_iter().map(Buffer::finish).collect())
    }
}
