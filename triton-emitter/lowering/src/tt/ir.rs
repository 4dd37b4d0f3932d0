//! A kernel as plain Rust data: what the builder records, the verifier checks and the lowering reads.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::{
    AtomicOp, BinaryOp, CastOp, Error, FastMath, FloatPredicate, InputPrecision, IntPredicate, Parameter, Type,
    UnaryOp, View,
};

/// A value of one [`Builder`](super::Builder); meaningless in any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

pub(crate) type Values = SmallVec<[Value; 3]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OpKind {
    /// The bits of every element.
    Constant(u64),
    ProgramId,
    /// Counts up from this number.
    Range(i32),
    Splat,
    Broadcast,
    ExpandDims(usize),
    Reshape,
    /// Result dimension `d` is operand dimension `order[d]`.
    Trans(Vec<usize>),
    AddPtr,
    Unary(UnaryOp, FastMath),
    Binary(BinaryOp, FastMath),
    Fma,
    CmpI(IntPredicate),
    CmpF(FloatPredicate),
    Select,
    Cast(CastOp),
    Extern(String),
    /// Pointer, then perhaps a mask, then perhaps the value of masked elements.
    Load,
    /// Pointer, value, then perhaps a mask.
    Store,
    /// Pointer, value, then perhaps a mask.
    Atomic(AtomicOp),
    /// Base pointer, then offsets.
    Extract(View),
    /// Base pointer, value, then offsets.
    Insert(View),
    Barrier,
    /// The count, the status words, the own flags, then a flag and a rank for each peer.
    Rendezvous,
    /// Takes a constant number of bytes.
    SharedMemory,
    /// Without operands, of a cluster. Otherwise of the grid: a counter, then the number of blocks.
    BlocksBarrier,
    /// Ends the innermost loop unless its operand holds.
    Continue,
    /// The left operand, the right one, then the accumulator.
    Dot(InputPrecision),
    /// The region takes all left operands, then all right ones.
    Reduce(usize),
    /// The region takes all earlier operands, then all later ones.
    Scan {
        axis: usize,
        reverse: bool,
    },
    /// The region takes all left operands, then all right ones.
    Sort(usize),
    /// Pointers, then a mask.
    Await,
    /// With the number of bins. Base pointer, offsets, then values.
    AtomicBins(AtomicOp, u32),
    /// Lower bound, upper bound, step, then initial values. The region takes the counter first.
    For,
    /// Always has both regions.
    If,
}

impl OpKind {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Constant(_) => "arith.constant",
            Self::ProgramId => "tt.get_program_id",
            Self::Range(_) => "tt.make_range",
            Self::Splat => "tt.splat",
            Self::Broadcast => "tt.broadcast",
            Self::ExpandDims(_) => "tt.expand_dims",
            Self::Reshape => "tt.reshape",
            Self::Trans(_) => "tt.trans",
            Self::AddPtr => "tt.addptr",
            Self::Unary(op, _) => op.name(),
            Self::Binary(op, _) => op.name(),
            Self::Fma => "math.fma",
            Self::CmpI(_) => "arith.cmpi",
            Self::CmpF(_) => "arith.cmpf",
            Self::Select => "arith.select",
            Self::Cast(op) => op.name(),
            Self::Extern(_) => "tt.extern_elementwise",
            Self::Load => "tt.load",
            Self::Store => "tt.store",
            Self::Atomic(_) => "tt.atomic_rmw",
            Self::Extract(_) => "hlofuse.extract",
            Self::Insert(_) => "hlofuse.insert",
            Self::Barrier => "gpu.barrier",
            Self::Rendezvous => "hlofuse.rendezvous",
            Self::SharedMemory => "hlofuse.shared_memory",
            Self::BlocksBarrier => "hlofuse.blocks_barrier",
            Self::Continue => "hlofuse.continue_if",
            Self::Dot(_) => "tt.dot",
            Self::Reduce(_) => "tt.reduce",
            Self::Scan { .. } => "tt.scan",
            Self::Sort(_) => "hlofuse.sort",
            Self::Await => "tt.elementwise_inline_asm",
            Self::AtomicBins(..) => "hlofuse.atomic_bins",
            Self::For => "scf.for",
            Self::If => "scf.if",
        }
    }

    /// Each result element depends only on the operand elements at its position.
    pub(crate) fn is_elementwise(&self) -> bool {
        use OpKind::*;
        matches!(self, AddPtr | Unary(..) | Binary(..) | Fma | CmpI(_) | CmpF(_) | Select | Cast(_) | Extern(_))
    }

    /// Roughly what an elementwise operation takes for each element. Functions and divisions take several.
    pub(crate) fn instructions(&self) -> f64 {
        if matches!(self, Self::Unary(..) | Self::Binary(BinaryOp::DivF, _) | Self::Extern(_)) { 8.0 } else { 1.0 }
    }

    /// Only moves or repeats the elements of its one operand.
    pub(crate) fn is_rearrangement(&self) -> bool {
        matches!(self, Self::Splat | Self::Broadcast | Self::ExpandDims(_) | Self::Reshape | Self::Trans(_))
    }

    /// Has no region and touches no memory.
    pub(crate) fn is_pure(&self) -> bool {
        self.is_elementwise()
            || self.is_rearrangement()
            || matches!(self, Self::Constant(_) | Self::ProgramId | Self::Range(_))
    }

    pub(crate) fn is_load(&self) -> bool {
        matches!(self, Self::Load | Self::Extract(_))
    }

    pub(crate) fn is_access(&self) -> bool {
        self.is_load() || matches!(self, Self::Store | Self::Insert(_) | Self::Atomic(_))
    }

    pub(crate) fn has_effect(&self) -> bool {
        matches!(self, Self::Store | Self::Atomic(_) | Self::Insert(_) | Self::Barrier | Self::Rendezvous)
            || matches!(self, Self::BlocksBarrier | Self::Continue | Self::Await | Self::AtomicBins(..))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    /// Unique in the function, and below its `op_count`.
    pub id: usize,
    pub kind: OpKind,
    pub operands: Values,
    pub results: Values,
    pub regions: Vec<Block>,
    pub location: Option<Arc<str>>,
}

impl Op {
    pub(crate) fn invalid(&self, reason: impl Into<String>) -> Error {
        Error::Invalid {
            op: self.kind.name().into(),
            location: self.location.as_deref().map(Into::into),
            reason: reason.into(),
        }
    }

    pub(crate) fn is_dot(&self) -> bool {
        matches!(self.kind, OpKind::Dot(_))
    }

    /// Whether it is an extract that the tensor memory accelerator makes.
    pub(crate) fn is_tma_load(&self) -> bool {
        matches!(&self.kind, OpKind::Extract(view) if view.tma.is_some())
    }

    /// The operation and those inside it.
    pub(crate) fn walk(&self) -> impl Iterator<Item = &Op> {
        std::iter::once(self).chain(self.regions.iter().flat_map(Block::walk))
    }

    /// What it and the operations inside it use.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = Value> {
        self.walk()
            .flat_map(|op| op.operands.iter().chain(op.regions.iter().flat_map(|region| &region.yields)))
            .copied()
    }

    /// The value that a memory access reads or writes.
    pub(crate) fn accessed(&self) -> Value {
        if self.kind.is_load() { self.results[0] } else { self.operands[1] }
    }

    /// The mask of an access through a tensor of pointers.
    pub(crate) fn mask(&self) -> Option<Value> {
        self.operands.get(if self.kind.is_load() { 1 } else { 2 }).copied()
    }

    /// The view and the offsets of a structured access.
    pub(crate) fn view(&self) -> Option<(&View, &[Value])> {
        match &self.kind {
            OpKind::Extract(view) => Some((view, &self.operands[1..])),
            OpKind::Insert(view) => Some((view, &self.operands[2..])),
            _ => None,
        }
    }

    /// Whether this operation, or one inside it, writes memory or synchronises.
    pub(crate) fn has_effect(&self) -> bool {
        self.kind.has_effect() || self.regions.iter().any(|region| region.ops.iter().any(Op::has_effect))
    }
}

/// A region of one block; `yields` are the operands of its terminator.
#[derive(Clone, Debug, Default)]
pub(crate) struct Block {
    pub arguments: Values,
    pub ops: Vec<Op>,
    pub yields: Values,
}

impl Block {
    /// Its operations at any depth, each before those inside it.
    pub(crate) fn walk(&self) -> Vec<&Op> {
        self.ops.iter().flat_map(|op| std::iter::once(op).chain(op.regions.iter().flat_map(Block::walk))).collect()
    }
}

/// Those of `ops` that the `needed` values come from, in order. Their inputs become needed too.
pub(crate) fn backward_slice<'f>(
    ops: impl DoubleEndedIterator<Item = &'f Op>,
    needed: &mut FxHashSet<Value>,
) -> Vec<&'f Op> {
    let mut found = Vec::new();
    for op in ops.rev() {
        if op.results.iter().any(|result| needed.contains(result)) {
            needed.extend(op.inputs());
            found.push(op);
        }
    }
    found.reverse();
    found
}

#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: String,
    pub parameters: Vec<Parameter>,
    /// Indexed by value.
    pub types: Vec<Type>,
    pub op_count: usize,
    pub body: Block,
}

impl Function {
    pub(crate) fn ty(&self, value: Value) -> &Type {
        &self.types[value.index()]
    }

    /// How many bits the index of an element of `value` has: none for a scalar.
    pub(crate) fn index_bits(&self, value: Value) -> u32 {
        super::verify::element_bits(self.ty(value).shape())
    }
}
