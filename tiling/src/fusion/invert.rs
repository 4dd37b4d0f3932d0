//! Turns most of a large scatter of rows into a gather.
//!
//! Combining rows into an array atomically moves each of them three times once the array outgrows L2. Instead, each row
//! of the result gets a few *slots*. Every update is hashed to one of its row's slots, and the first there wins it. One
//! kernel writes each row as the combination of its winners, and a second scatters the losers. However the indices
//! collide, that is little slower than scattering all of them.

use std::ops::Range;

use hlofuse_hlo_ir::passes::ReducerKind;
use hlofuse_hlo_ir::{
    ArrayLiteral, ArrayShape, Axes, BinaryOp, Builder, Computation, Dims, Direction, ElementType, Gather, InstrId,
    Instruction, Module, Op, PadDim, Scatter, Shape, SliceDim,
};
use hlofuse_stream_executor::DeviceDescription;
use rustc_hash::FxHashMap;

use super::split::binary_reducer;
use super::{FusionOptions, rebuilt};

/// A row has at least this many slots for each update that it gets on average, so that about one update in eight loses.
/// On an H100, twice the slots gain up to 5% on rows of 3 KiB or more, and lose up to 9% on shorter ones.
const SLOTS_PER_UPDATE: i64 = 3;
/// Beside shorter rows the slots are not small.
const MIN_ROW_BYTES: u64 = 512;
/// A gather reads and writes every row of an operand that is no fill. From this many updates a row, atomics move more.
const UPDATES_PER_READ_ROW: i64 = 2;
/// `2^32` over the golden ratio: the top bits of its multiples are evenly spread.
const HASH_FACTOR: i32 = 0x9e37_79b9_u32 as i32;

/// The rewritten computation, if there is anything to rewrite.
pub(super) fn invert_scatters(
    module: &mut Module,
    computation: &Computation,
    device: &DeviceDescription,
    options: &FusionOptions,
) -> Option<Computation> {
    let plan = |(id, instruction): (InstrId, &Instruction)| {
        Some((id, Plan::of(module, computation, instruction, device.l2_bytes, options.numerics.deterministic)?))
    };
    let plans: FxHashMap<InstrId, Plan> = computation.iter().filter_map(plan).collect();
    (!plans.is_empty()).then(|| {
        rebuilt(computation, |builder, id, instruction| match (&instruction.op, plans.get(&id)) {
            (Op::Scatter(scatter), Some(plan)) => {
                Inverter { builder, original: &instruction, scatter, plan }.invert(module)
            }
            _ => builder.push(instruction),
        })
    })
}

/// A scatter whose indices address some neighbouring dimensions, and whose windows span all the others.
struct Plan {
    addressed: Range<usize>,
    /// The sizes of the result, with the addressed dimensions as one, that of the *rows*.
    dims: Dims,
    count: i64,
    slots: i64,
    op: BinaryOp,
    identity: ArrayLiteral,
    is_filled: bool,
}

impl Plan {
    /// If the scatter has that form, and touches more rows than L2 holds.
    fn of(
        module: &Module,
        computation: &Computation,
        instruction: &Instruction,
        l2_bytes: u64,
        deterministic: bool,
    ) -> Option<Self> {
        let (Op::Scatter(scatter), &[base, _, updates]) = (&instruction.op, &instruction.operands[..]) else {
            return None;
        };
        let (result, updates) = (instruction.shape.as_array()?, computation[updates].shape.as_array()?);
        let (kind, ty) = (ReducerKind::of(&module[scatter.combiner]), result.element_type());
        let mut axes = [&scatter.input_batching_dims[..], &scatter.scatter_dims_to_operand_dims].concat();
        axes.sort_unstable();
        let addressed = *axes.first()?..axes.last()? + 1;
        let (outer, inner) = (&result.dims()[..addressed.start], &result.dims()[addressed.end..]);
        let window = scatter.update_window_dims.iter().map(|&dim| &updates.dims()[dim]);
        let is_of_rows = addressed.len() == axes.len()
            && scatter.inserted_window_dims.iter().all(|axis| addressed.contains(axis))
            && window.eq(outer.iter().chain(inner))
            && scatter.inserted_window_dims.len() == scatter.scatter_dims_to_operand_dims.len()
            && (inner.is_empty() || scatter.update_window_dims.last() == Some(&(updates.rank() - 1)))
            && [result, updates].iter().all(|array| array.layout().is_row_major() && !array.is_dynamic());
        let may_regroup = scatter.unique_indices || !(deterministic && kind == ReducerKind::Add && !ty.is_integer());
        if !is_of_rows || !may_regroup || updates.element_type() != ty || result.element_count() == 0 {
            return None;
        }

        let rows: i64 = result.dims()[addressed.clone()].iter().product();
        let count = updates.element_count() / (result.element_count() / rows);
        let wanted = (SLOTS_PER_UPDATE as u64 * count as u64).div_ceil(rows as u64).max(2).next_power_of_two();
        let slots = if scatter.unique_indices { 1 } else { wanted as i64 };
        let is_filled = matches!(&computation[base].op, Op::Broadcast { dims } if dims.is_empty());
        let pays = ArrayShape::new(ty, inner).byte_size() >= MIN_ROW_BYTES
            && rows.min(count) as u64 * (result.byte_size() / rows as u64) >= l2_bytes
            && (is_filled || count >= UPDATES_PER_READ_ROW * rows)
            && count.max(rows.saturating_mul(slots)) < i32::MAX.into();
        let (dims, op, identity) = ([outer, &[rows], inner].concat().into(), kind.binary_op()?, kind.identity(ty)?);
        pays.then_some(Self { addressed, dims, count, slots, op, identity, is_filled })
    }
}

struct Inverter<'a> {
    builder: &'a mut Builder,
    original: &'a Instruction,
    scatter: &'a Scatter,
    plan: &'a Plan,
}

impl Inverter<'_> {
    fn push(&mut self, suffix: &str, op: Op, shape: impl Into<Shape>, operands: &[InstrId]) -> InstrId {
        let instruction = Instruction::new(op, shape, operands.iter().copied());
        self.builder.push(instruction.named(format!("{}.{suffix}", self.original.name)).derived_from(self.original))
    }

    fn array(&self, id: InstrId) -> ArrayShape {
        self.builder[id].shape.as_array().expect("a verified scatter has arrays for operands").clone()
    }

    fn reshaped(&mut self, x: InstrId, shape: ArrayShape) -> InstrId {
        if self.array(x) == shape { x } else { self.push("reshaped", Op::Reshape, shape, &[x]) }
    }

    fn constant(&mut self, value: ArrayLiteral) -> InstrId {
        let shape = value.shape().clone();
        self.push("constant", Op::Constant(value.into()), shape, &[])
    }

    fn filled(&mut self, shape: &ArrayShape, value: i64) -> InstrId {
        let scalar = self.constant(ArrayLiteral::scalar_i64(shape.element_type(), value));
        self.push("filled", Op::Broadcast { dims: Default::default() }, shape.clone(), &[scalar])
    }

    fn with(&mut self, suffix: &str, op: BinaryOp, x: InstrId, value: i64) -> InstrId {
        let shape = self.array(x);
        let value = self.filled(&shape, value);
        self.push(suffix, Op::Binary(op), shape, &[x, value])
    }

    fn invert(&mut self, module: &mut Module) -> InstrId {
        let Plan { ref addressed, count, slots, .. } = *self.plan;
        let (base, axis, rows) = (self.original.operands[0], addressed.start, self.plan.dims[addressed.start]);
        let (indices, updates) = (self.row_numbers(), self.listed_updates());
        let list = self.array(indices);
        let numbers = self.push("numbers", Op::Iota { dim: 0 }, list.clone(), &[]);
        let mixed = self.with("mixed", BinaryOp::Multiply, numbers, HASH_FACTOR.into());
        let slot = self.with("slot", BinaryOp::ShiftRightLogical, mixed, 32 - i64::from(slots.ilog2()));
        let columns = [indices, slot].map(|it| self.reshaped(it, ArrayShape::new(ElementType::S32, [count, 1])));
        let places =
            self.push("places", Op::Concatenate { dim: 1 }, Shape::array(ElementType::S32, [count, 2]), &columns);

        // The number after the last update's stands for none.
        let table = ArrayShape::new(ElementType::S32, [rows, slots]);
        let election = Scatter {
            update_window_dims: Axes::new(),
            inserted_window_dims: [0, 1][..].into(),
            scatter_dims_to_operand_dims: [0, 1][..].into(),
            input_batching_dims: Axes::new(),
            scatter_indices_batching_dims: Axes::new(),
            index_vector_dim: 1,
            indices_are_sorted: false,
            unique_indices: self.scatter.unique_indices,
            combiner: module.add_computation(binary_reducer(BinaryOp::Minimum, ElementType::S32)),
        };
        let empty = self.filled(&table, count);
        let winners = self.push("winners", Op::Scatter(election.clone().into()), table, &[empty, places, numbers]);
        let won = self.fetched(updates, winners);
        let start = match self.plan.is_filled {
            true => self.builder[base].operands[0],
            false => self.constant(self.plan.identity.clone()),
        };
        let combine = Op::Reduce { dims: [axis + 1][..].into(), reducer: self.scatter.combiner };
        let mut totals = self.push("sums", combine, self.rows_shape(&[rows]), &[won, start]);
        if !self.plan.is_filled {
            let old = self.reshaped(base, self.rows_shape(&[rows]));
            totals = self.push("combined", Op::Binary(self.plan.op), self.rows_shape(&[rows]), &[old, totals]);
        }

        if !self.scatter.unique_indices {
            let lookup = Gather {
                collapsed_slice_dims: [0, 1][..].into(),
                start_index_map: [0, 1][..].into(),
                index_vector_dim: 1,
                slice_sizes: [1, 1][..].into(),
                ..Gather::default()
            };
            // An update that is out of range loses here, and the scatter skips it.
            let winner = self.push("winner", Op::Gather(lookup.into()), list.clone(), &[winners, places]);
            let equal = Op::Compare { direction: Direction::Eq, total_order: false };
            let has_won = self.push("has_won", equal, list.with_element_type(ElementType::Pred), &[winner, numbers]);
            let [none, outside] = [count, -1].map(|number| self.filled(&list, number));
            let losers = self.push("losers", Op::Select, list.clone(), &[has_won, none, numbers]);
            let targets = self.push("targets", Op::Select, list, &[has_won, outside, indices]);
            let rest = Scatter {
                update_window_dims: (0..self.plan.dims.len()).filter(|&dim| dim != axis).collect(),
                inserted_window_dims: [axis][..].into(),
                scatter_dims_to_operand_dims: [axis][..].into(),
                combiner: self.scatter.combiner,
                ..election
            };
            let mut last = self.original.clone();
            (last.op, last.shape) = (Op::Scatter(rest.into()), self.rows_shape(&[rows]).into());
            last.operands = [totals, targets, self.fetched(updates, losers)][..].into();
            totals = self.builder.push(last);
        }
        self.reshaped(totals, self.array(base))
    }

    /// The row of each update as a list of `s32`, with -1 for one that is out of range.
    fn row_numbers(&mut self) -> InstrId {
        let (scatter, indices) = (self.scatter, self.original.operands[1]);
        let (all, result, vector) =
            (self.array(indices), self.array(self.original.operands[0]), scatter.index_vector_dim);
        let list = ArrayShape::new(ElementType::S32, [self.plan.count]);
        if self.plan.addressed.len() == 1
            && scatter.input_batching_dims.is_empty()
            && all.element_type() == list.element_type()
        {
            return self.reshaped(indices, list);
        }
        let sizes: Dims = (0..).zip(all.dims()).map(|(dim, &size)| if dim == vector { 1 } else { size }).collect();
        let (wide, flags) =
            (ArrayShape::new(ElementType::S64, &sizes[..]), ArrayShape::new(ElementType::Pred, &sizes[..]));
        let (mut row, outside) = (self.filled(&wide, 0), self.filled(&wide, -1));
        let mut fits = self.filled(&flags, 1);
        for axis in self.plan.addressed.clone() {
            let at = if let Some(batch) = scatter.input_batching_dims.iter().position(|&it| it == axis) {
                self.push("batch", Op::Iota { dim: scatter.scatter_indices_batching_dims[batch] }, wide.clone(), &[])
            } else {
                let component =
                    scatter.scatter_dims_to_operand_dims.iter().take_while(|&&it| it != axis).count() as i64;
                let along = |(dim, &size): (usize, &i64)| {
                    let start = if dim == vector { component } else { 0 };
                    SliceDim { start, limit: start + size, stride: 1 }
                };
                let slice = Op::Slice { dims: sizes.iter().enumerate().map(along).collect() };
                let at = self.push("component", slice, wide.with_element_type(all.element_type()), &[indices]);
                self.push("component", Op::Convert, wide.clone(), &[at])
            };
            for (direction, bound) in [(Direction::Ge, 0), (Direction::Lt, result.dims()[axis])] {
                let (compare, bound) = (Op::Compare { direction, total_order: false }, self.filled(&wide, bound));
                let holds = self.push("holds", compare, flags.clone(), &[at, bound]);
                fits = self.push("fits", Op::Binary(BinaryOp::And), flags.clone(), &[fits, holds]);
            }
            let major = self.with("row", BinaryOp::Multiply, row, result.dims()[axis]);
            row = self.push("row", Op::Binary(BinaryOp::Add), wide.clone(), &[major, at]);
        }
        let row = self.push("row", Op::Select, wide.clone(), &[fits, row, outside]);
        let row = self.push("row", Op::Convert, wide.with_element_type(ElementType::S32), &[row]);
        self.reshaped(row, list)
    }

    /// The updates, with the dimensions of the indices as one, where the result has its rows.
    fn listed_updates(&mut self) -> InstrId {
        let mut updates = self.original.operands[2];
        let (all, window) = (self.array(updates), &self.scatter.update_window_dims);
        let (outer, inner) = window.split_at(self.plan.addressed.start);
        let listed = (0..all.rank()).filter(|dim| !window.contains(dim));
        let permutation: Axes = outer.iter().copied().chain(listed).chain(inner.iter().copied()).collect();
        if !permutation.is_sorted() {
            let shape =
                Shape::array(all.element_type(), permutation.iter().map(|&dim| all.dims()[dim]).collect::<Dims>());
            updates = self.push("turned", Op::Transpose { permutation }, shape, &[updates]);
        }
        self.reshaped(updates, self.rows_shape(&[self.plan.count]))
    }

    /// The result, with `dims` in place of its rows.
    fn rows_shape(&self, dims: &[i64]) -> ArrayShape {
        let (outer, rest) = self.plan.dims.split_at(self.plan.addressed.start);
        ArrayShape::new(self.plan.identity.element_type(), [outer, dims, &rest[1..]].concat())
    }

    /// The row of `updates` for each of `numbers`. The one after the last is padding, which takes no load.
    fn fetched(&mut self, updates: InstrId, numbers: InstrId) -> InstrId {
        let (axis, picks) = (self.plan.addressed.start, self.array(numbers));
        let nothing = self.constant(self.plan.identity.clone());
        let mut padding = vec![PadDim::default(); self.plan.dims.len()];
        padding[axis].high = 1;
        let shape = self.rows_shape(&[self.plan.count + 1]);
        let padded = self.push("padded", Op::Pad { dims: padding }, shape, &[updates, nothing]);
        let shape = self.rows_shape(picks.dims());
        let gather = Gather {
            offset_dims: (0..axis).chain(axis + picks.rank()..shape.rank()).collect(),
            collapsed_slice_dims: [axis][..].into(),
            start_index_map: [axis][..].into(),
            index_vector_dim: picks.rank(),
            slice_sizes: self.rows_shape(&[1]).dims().into(),
            ..Gather::default()
        };
        self.push("fetched", Op::Gather(gather.into()), shape, &[padded, numbers])
    }
}
