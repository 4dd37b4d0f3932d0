//! Arithmetic notation for the expanders that write out whole algorithms.
//!
//! As in NumPy, operands of one rank are broadcast along their dimensions of size 1, and a scalar goes with any array.
//! Reductions keep their dimension. Whoever uses this has verified the shapes, so a mismatch is a bug, and panics.

use std::cell::RefCell;
use std::mem;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Range, Rem, Shl, Shr, Sub};

use crate::passes::graph::Graph;
use crate::passes::rewrite::Draft;
use crate::verify::infer_shape;
use crate::{
    ArrayLiteral, ArrayShape, Axes, BinaryOp, Computation, ComputationId, Dims, Direction, ElementType, Gather,
    InstrId, Instruction, Module, Op, PadDim, Shape, SliceDim, UnaryOp,
};

/// Where tensors are made.
pub(super) struct Sheet {
    /// That of the innermost loop body or condition that is being written.
    graph: RefCell<Graph>,
    /// The computations for the draft, in which the first will have the position `first_callee`.
    callees: RefCell<Vec<Computation>>,
    first_callee: usize,
    no_module: Module,
}

/// A value on a [`Sheet`]. Only one that a loop's state carries may be used in its body.
#[derive(Clone, Copy)]
pub(super) struct Tensor<'s> {
    pub sheet: &'s Sheet,
    id: InstrId,
}

/// Adds to `graph` what `write` makes of `operands`, and gives its results.
pub(super) fn write(
    graph: &mut Graph,
    draft: &mut Draft,
    operands: &[InstrId],
    write: impl for<'s> FnOnce(&'s Sheet, &[Tensor<'s>]) -> Vec<Tensor<'s>>,
) -> Vec<InstrId> {
    let (own, first_callee) = (mem::take(graph).into(), draft.computation_count());
    let sheet = Sheet { graph: own, callees: RefCell::default(), first_callee, no_module: Module::new("") };
    let operands = Vec::from_iter(operands.iter().map(|&id| Tensor { sheet: &sheet, id }));
    let results = write(&sheet, &operands).into_iter().map(|result| result.id).collect();
    *graph = sheet.graph.into_inner();
    sheet.callees.into_inner().into_iter().for_each(|callee| _ = draft.add(callee));
    results
}

impl Sheet {
    pub(super) fn add<'s>(&'s self, op: Op, shape: impl Into<Shape>, operands: &[Tensor<'s>]) -> Tensor<'s> {
        Tensor { sheet: self, id: self.graph.borrow_mut().add(op, shape, operands.iter().map(|it| it.id)) }
    }

    /// An operation that calls nothing, with the shape that its operands imply.
    pub(super) fn apply<'s>(&'s self, op: Op, operands: &[Tensor<'s>]) -> Tensor<'s> {
        let shape = {
            let graph = self.graph.borrow();
            let inputs: Vec<&Instruction> = operands.iter().map(|it| &graph[it.id]).collect();
            infer_shape(&self.no_module, &op, &inputs, None).expect("an expander's shapes agree")
        };
        self.add(op, shape, operands)
    }

    pub(super) fn constant(&self, literal: ArrayLiteral) -> Tensor<'_> {
        Tensor { sheet: self, id: self.graph.borrow_mut().constant(literal) }
    }

    pub(super) fn filled(&self, ty: ElementType, dims: &[i64], value: f64) -> Tensor<'_> {
        self.constant(ArrayLiteral::scalar_f64(ty, value)).broadcast(dims)
    }

    /// Memory of which every element will be overwritten.
    pub(super) fn unwritten(&self, shape: Shape) -> Tensor<'_> {
        let (memory, mut graph) = (Instruction::unwritten(shape), self.graph.borrow_mut());
        let named = graph.derive(memory.op, memory.shape, []);
        Tensor { sheet: self, id: graph.push(Instruction { backend_config: memory.backend_config, ..named }) }
    }

    /// The numbers below `size`, along one axis of an array of `rank`.
    pub(super) fn iota(&self, ty: ElementType, rank: usize, axis: usize, size: i64) -> Tensor<'_> {
        let dims = Dims::from_iter((0..rank).map(|other| if other == axis { size } else { 1 }));
        self.add(Op::Iota { dim: axis }, Shape::array(ty, dims), &[])
    }

    pub(super) fn concatenate<'s>(&'s self, axis: usize, parts: &[Tensor<'s>]) -> Tensor<'s> {
        self.apply(Op::Concatenate { dim: axis }, parts)
    }

    fn callee<'s>(
        &'s self,
        name: &str,
        shapes: &[Shape],
        body: impl FnOnce(&[Tensor<'s>]) -> Tensor<'s>,
    ) -> ComputationId {
        let inner = self.graph.borrow().callee();
        let outer = self.graph.replace(inner);
        let parameter = |(number, shape): (usize, &Shape)| self.add(Op::Parameter { number }, shape.clone(), &[]);
        let root = body(&Vec::from_iter(shapes.iter().enumerate().map(parameter)));
        let mut callees = self.callees.borrow_mut();
        callees.push(self.graph.replace(outer).finish(name, root.id, |_| false));
        ComputationId::new(self.first_callee + callees.len() - 1)
    }

    pub(super) fn reducer(&self, op: BinaryOp, ty: ElementType) -> ComputationId {
        self.callee(&format!("{op}_{ty}"), &[Shape::scalar(ty), Shape::scalar(ty)], |x| x[0].binary(op, x[1]))
    }

    /// The combiner of a scatter that overwrites.
    pub(super) fn overwriter(&self, ty: ElementType) -> ComputationId {
        self.callee("overwrite", &[Shape::scalar(ty), Shape::scalar(ty)], |x| x[1])
    }

    /// A `while`.
    pub(super) fn repeat_while<'s>(
        &'s self,
        state: &[Tensor<'s>],
        goes_on: impl FnOnce(&[Tensor<'s>]) -> Tensor<'s>,
        step: impl FnOnce(&[Tensor<'s>]) -> Vec<Tensor<'s>>,
    ) -> Vec<Tensor<'s>> {
        // A reshape gives each array the default layout.
        let pack =
            |all: &[Tensor<'s>]| self.apply(Op::Tuple, &Vec::from_iter(all.iter().map(|it| it.reshape(&it.dims()))));
        let start = pack(state);
        let shape = [start.shape()];
        let condition = self.callee("condition", &shape, |state| goes_on(&state[0].elements()));
        let body = self.callee("step", &shape, |state| pack(&step(&state[0].elements())));
        self.add(Op::While { condition, body }, start.shape(), &[start]).elements()
    }

    /// Applies `step` to the state with each `s32` below `count`: written out if they are at most `max_unrolled`.
    pub(super) fn repeat<'s, const N: usize>(
        &'s self,
        count: i64,
        max_unrolled: i64,
        state: [Tensor<'s>; N],
        step: impl Fn(Tensor<'s>, [Tensor<'s>; N]) -> [Tensor<'s>; N],
    ) -> [Tensor<'s>; N] {
        let number = |number: i64| self.filled(ElementType::S32, &[], number as f64);
        if count <= max_unrolled {
            return (0..count).fold(state, |state, index| step(number(index), state));
        }
        let own = |all: &[Tensor<'s>]| std::array::from_fn(|i| all[i + 1]);
        let next = |all: &[Tensor<'s>]| [&[all[0] + 1], &step(all[0], own(all))[..]].concat();
        own(&self.repeat_while(&[&[number(0)], &state[..]].concat(), |all| all[0].lt(count), next))
    }
}

/// A tensor, or a number that takes the type of the tensor that it meets.
pub(super) trait Operand<'s> {
    fn beside(self, other: Tensor<'s>) -> Tensor<'s>;
}

impl<'s> Operand<'s> for Tensor<'s> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'s> Operand<'s> for f64 {
    fn beside(self, other: Tensor<'s>) -> Tensor<'s> {
        other.sheet.constant(ArrayLiteral::scalar_f64(other.ty(), self))
    }
}

impl<'s> Operand<'s> for i64 {
    fn beside(self, other: Tensor<'s>) -> Tensor<'s> {
        other.sheet.constant(ArrayLiteral::scalar_i64(other.ty(), self))
    }
}

fn common_dims(tensors: &[Tensor]) -> Dims {
    let wider = |a: Dims, b: Dims| match (a.is_empty(), b.is_empty()) {
        (true, _) => b,
        (_, true) => a,
        _ => a.iter().zip(b).map(|(&a, b)| if a == 1 { b } else { a }).collect(),
    };
    tensors.iter().map(|tensor| tensor.dims()).fold(Dims::new(), wider)
}

macro_rules! comparisons {
    ($($method:ident $direction:ident)*) => {$(
        pub(super) fn $method(self, other: impl Operand<'s>) -> Self {
            let op = Op::Compare { direction: Direction::$direction, total_order: false };
            self.elementwise(op, &[self, other.beside(self)])
        }
    )*};
}

impl<'s> Tensor<'s> {
    fn shape(self) -> Shape {
        self.sheet.graph.borrow()[self.id].shape.clone()
    }

    pub(super) fn dims(self) -> Dims {
        self.sheet.graph.borrow().dims(self.id).into()
    }

    pub(super) fn size(self, axis: usize) -> i64 {
        self.dims()[axis]
    }

    pub(super) fn ty(self) -> ElementType {
        self.sheet.graph.borrow().element_type(self.id)
    }

    /// Those of a tuple.
    pub(super) fn elements(self) -> Vec<Self> {
        let count = self.shape().as_tuple().map_or(0, <[_]>::len);
        (0..count).map(|index| Self { id: self.sheet.graph.borrow_mut().element(self.id, index), ..self }).collect()
    }

    /// A scalar of its type.
    pub(super) fn like(self, value: impl Operand<'s>) -> Self {
        value.beside(self)
    }

    fn elementwise(self, op: Op, operands: &[Self]) -> Self {
        let dims = common_dims(operands);
        self.sheet.apply(op, &Vec::from_iter(operands.iter().map(|operand| operand.broadcast(&dims))))
    }

    pub(super) fn unary(self, op: UnaryOp) -> Self {
        self.elementwise(Op::Unary(op), &[self])
    }

    pub(super) fn binary(self, op: BinaryOp, other: impl Operand<'s>) -> Self {
        self.elementwise(Op::Binary(op), &[self, other.beside(self)])
    }

    comparisons!(eq Eq ne Ne lt Lt le Le gt Gt ge Ge);

    pub(super) fn min(self, other: impl Operand<'s>) -> Self {
        self.binary(BinaryOp::Minimum, other)
    }

    pub(super) fn max(self, other: impl Operand<'s>) -> Self {
        self.binary(BinaryOp::Maximum, other)
    }

    /// `self`, except where `test` holds.
    pub(super) fn unless(self, test: Self, other: impl Operand<'s>) -> Self {
        self.elementwise(Op::Select, &[test, other.beside(self), self])
    }

    /// `self` where `test` holds, and elsewhere zero.
    pub(super) fn only(self, test: Self) -> Self {
        self.like(0).unless(test, self)
    }

    pub(super) fn cast(self, ty: ElementType) -> Self {
        if ty == self.ty() { self } else { self.sheet.add(Op::Convert, Shape::array(ty, self.dims()), &[self]) }
    }

    pub(super) fn bitcast(self, ty: ElementType) -> Self {
        self.sheet.add(Op::BitcastConvert, Shape::array(ty, self.dims()), &[self])
    }

    pub(super) fn broadcast(self, dims: &[i64]) -> Self {
        let own = self.dims();
        if *own == *dims {
            return self;
        }
        let kept: Axes = (0..own.len()).filter(|&axis| own[axis] != 1).collect();
        let source =
            if own.is_empty() { self } else { self.reshape(&Dims::from_iter(kept.iter().map(|&axis| own[axis]))) };
        self.sheet.add(Op::Broadcast { dims: kept }, Shape::array(self.ty(), dims), &[source])
    }

    pub(super) fn reshape(self, dims: &[i64]) -> Self {
        self.sheet.add(Op::Reshape, Shape::array(self.ty(), dims), &[self])
    }

    pub(super) fn transpose(self, permutation: &[usize]) -> Self {
        self.sheet.apply(Op::Transpose { permutation: permutation.into() }, &[self])
    }

    /// The same values in the layout of `shape`.
    pub(super) fn laid_out(self, shape: &ArrayShape) -> Self {
        self.sheet.add(Op::Copy, shape.clone(), &[self])
    }

    pub(super) fn slice(self, axis: usize, range: Range<i64>) -> Self {
        let mut dims = Vec::from_iter(self.dims().iter().map(|&limit| SliceDim { start: 0, limit, stride: 1 }));
        (dims[axis].start, dims[axis].limit) = (range.start, range.end);
        self.sheet.apply(Op::Slice { dims }, &[self])
    }

    /// With `value` after its end, up to `size`.
    pub(super) fn extended(self, axis: usize, size: i64, value: f64) -> Self {
        let mut dims = vec![PadDim::default(); self.dims().len()];
        dims[axis].high = size - self.size(axis);
        self.sheet.apply(Op::Pad { dims }, &[self, self.like(value)])
    }

    /// The slice of size 1 at a scalar `index`.
    pub(super) fn at(self, axis: usize, index: Self) -> Self {
        let mut sizes = self.dims();
        sizes[axis] = 1;
        let starts = (0..sizes.len()).map(|other| if other == axis { index } else { index.like(0) });
        let operands = Vec::from_iter([self].into_iter().chain(starts));
        self.sheet.apply(Op::DynamicSlice { sizes }, &operands)
    }

    /// NumPy's `take_along_axis`.
    pub(super) fn take(self, axis: usize, indices: Self) -> Self {
        let mut dims = self.dims();
        dims[axis] = indices.size(axis);
        let others: Axes = (0..dims.len()).filter(|&other| other != axis).collect();
        let gather = Gather {
            collapsed_slice_dims: [axis][..].into(),
            start_index_map: [axis][..].into(),
            operand_batching_dims: others.clone(),
            start_indices_batching_dims: others,
            index_vector_dim: dims.len(),
            slice_sizes: dims.iter().map(|&size| size.min(1)).collect(),
            ..Gather::default()
        };
        let indices = indices.broadcast(&dims);
        self.sheet.add(Op::Gather(gather.into()), Shape::array(self.ty(), dims), &[self, indices])
    }

    pub(super) fn reduce(self, op: BinaryOp, axes: &[usize], start: impl Operand<'s>) -> Self {
        let dims = self.dims().into_iter().enumerate();
        let rest = Dims::from_iter(dims.clone().filter(|(axis, _)| !axes.contains(axis)).map(|(_, size)| size));
        let op = Op::Reduce { dims: axes.into(), reducer: self.sheet.reducer(op, self.ty()) };
        let reduced = self.sheet.add(op, Shape::array(self.ty(), rest), &[self, self.like(start)]);
        reduced.reshape(&Dims::from_iter(dims.map(|(axis, size)| if axes.contains(&axis) { 1 } else { size })))
    }

    pub(super) fn sum(self, axis: usize) -> Self {
        self.reduce(BinaryOp::Add, &[axis], 0)
    }
}

/// For complex numbers, and for real ones, which cost nothing more for it.
impl<'s> Tensor<'s> {
    pub(super) fn real(self) -> Self {
        if self.ty().is_complex() { self.unary(UnaryOp::Real) } else { self }
    }

    pub(super) fn imaginary(self) -> Self {
        if self.ty().is_complex() { self.unary(UnaryOp::Imag) } else { self.like(0) }
    }

    /// Applies a real function to each part.
    pub(super) fn map_parts(self, function: impl Fn(Self) -> Self) -> Self {
        match self.ty().is_complex() {
            true => function(self.real()).binary(BinaryOp::Complex, function(self.imaginary())),
            false => function(self),
        }
    }

    /// Joins what a real function gives for each part.
    pub(super) fn fold_parts(self, function: impl Fn(Self) -> Self, join: impl Fn(Self, Self) -> Self) -> Self {
        if self.ty().is_complex() { join(function(self.real()), function(self.imaginary())) } else { function(self) }
    }

    pub(super) fn conjugate(self) -> Self {
        if self.ty().is_complex() { self.real().binary(BinaryOp::Complex, -self.imaginary()) } else { self }
    }

    pub(super) fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    pub(super) fn abs_squared(self) -> Self {
        self.fold_parts(|part| part * part, Add::add)
    }

    pub(super) fn sqrt(self) -> Self {
        self.unary(UnaryOp::Sqrt)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident)*) => {$(
        impl<'s, T: Operand<'s>> $name<T> for Tensor<'s> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators! {
    Add add Add  Sub sub Subtract  Mul mul Multiply  Div div Divide  Rem rem Remainder
    BitAnd bitand And  BitOr bitor Or  BitXor bitxor Xor  Shl shl ShiftLeft  Shr shr ShiftRightLogical
}

impl Neg for Tensor<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Negate)
    }
}

impl Not for Tensor<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
