//! What can be known about a kernel's values before it runs.

mod facts;
mod interval;
mod pattern;

pub(crate) use interval::{Interval, picks_first, sign_extend};
pub(crate) use pattern::{Pattern, Widening};

use crate::layout::{BitMap, bits_of};
use crate::tt::ir::{Block, Function, Op, OpKind};
use crate::tt::{Access, CastOp, Parameter, Type, Value};
use facts::Facts;

/// The width of the integer that holds an element; a pointer is its address.
pub(crate) fn width(ty: &Type) -> u32 {
    if ty.is_pointer() { 64 } else { ty.element().bits() }
}

/// A kernel with this many XORs spends its time on a hash.
const HASH_XORS: u32 = 16;

/// Side tables, indexed by value.
pub(crate) struct Analysis<'f> {
    function: &'f Function,
    pub block_ids: Interval,
    facts: Vec<Facts>,
    read_only: Vec<bool>,
    shared: Vec<bool>,
    /// How many operands and yields name the value.
    uses: Vec<u32>,
    is_summand: Vec<bool>,
    /// How many additions in a row lead to an integer, and whether a shift or an XOR takes it.
    additions: Vec<u8>,
    is_scrambled: Vec<bool>,
    xors: u32,
    /// What an `f32` is known not to be less than.
    floors: Vec<Option<f32>>,
}

impl<'f> Analysis<'f> {
    pub fn new(function: &'f Function, grid_size: Option<u32>) -> Self {
        let count = function.types.len();
        let unknown = |value: Value| Facts::unknown(function.index_bits(value), width(function.ty(value)));
        let mut analysis = Self {
            function,
            block_ids: Interval::new(0, i64::from(grid_size.unwrap_or(u32::MAX).clamp(1, i32::MAX as u32)) - 1),
            facts: (0..count as u32).map(Value).map(unknown).collect(),
            read_only: vec![false; count],
            shared: vec![false; count],
            uses: vec![0; count],
            is_summand: vec![false; count],
            additions: vec![0; count],
            is_scrambled: vec![false; count],
            xors: 0,
            floors: vec![None; count],
        };
        for (argument, parameter) in function.body.arguments.iter().zip(&function.parameters) {
            if let &Parameter::Pointer(_, access) = parameter {
                analysis.facts[argument.index()].alignment = 4;
                analysis.read_only[argument.index()] = access == Access::ReadOnly;
            }
        }
        analysis.block(&function.body);
        analysis
    }

    pub fn range(&self, value: Value) -> Interval {
        self.facts(value).range
    }

    /// The index bits that a value does not depend on.
    pub fn uniform(&self, value: Value) -> u32 {
        self.facts(value).uniform()
    }

    /// What an element's index adds to `a - b`, modulo its width, if that is known for all of these index bits.
    pub fn growth_of_difference(&self, a: Value, b: Value, bits: u32) -> Option<impl Fn(u32) -> i64> {
        let facts = Facts::binary(crate::tt::BinaryOp::SubI, self.facts(a), self.facts(b));
        (bits & !facts.exact == 0)
            .then_some(move |element| bits_of(element).map(|bit| facts.stride(bit)).fold(0, i64::wrapping_add))
    }

    /// How many low bits of a scalar are surely 0.
    pub fn alignment(&self, value: Value) -> u32 {
        self.facts(value).alignment
    }

    /// Whether these pointers all lead into memory that does not change while the kernel runs.
    pub fn is_read_only(&self, pointer: Value) -> bool {
        self.read_only[pointer.index()]
    }

    /// Whether these pointers are offsets into shared memory.
    pub fn is_shared(&self, pointer: Value) -> bool {
        self.shared[pointer.index()]
    }

    /// How many operands and yields name the value.
    pub fn uses(&self, value: Value) -> u32 {
        self.uses[value.index()]
    }

    /// What each index bit adds to an integer, if that alone settles it, as it does for a position modulo a small
    /// power of two.
    pub fn weights(&self, value: Value) -> Option<impl Fn(u32) -> i64> {
        let facts = self.facts(value);
        let is_settled = facts.range.is_natural() && facts.range.max.checked_shr(facts.alignment).unwrap_or(0) == 0;
        is_settled.then_some(move |element| {
            bits_of(element & facts.exact).map(|bit| facts.stride(bit)).fold(0, i64::wrapping_add)
        })
    }

    pub fn is_used(&self, value: Value) -> bool {
        self.uses[value.index()] > 0
    }

    /// Whether the value's only use is to be added, so that no one sees it if it is never rounded.
    pub fn is_only_added(&self, value: Value) -> bool {
        self.uses[value.index()] == 1 && self.is_summand[value.index()]
    }

    /// Whether the value is a sum of three integers inside a hash, such as Threefry.
    pub fn is_hashed_sum(&self, value: Value) -> bool {
        self.xors >= HASH_XORS && self.additions[value.index()] > 1 && self.is_scrambled[value.index()]
    }

    /// Whether every element is an `f32` of at least 1, or NaN.
    pub fn is_at_least_one(&self, value: Value) -> bool {
        self.floors[value.index()] >= Some(1.0)
    }

    fn floor(&self, op: &Op) -> Option<f32> {
        use crate::tt::{BinaryOp, ScalarType, UnaryOp};
        let operand = |i: usize| self.floors[op.operands[i].index()];
        match op.kind {
            _ if self.function.ty(op.results[0]).element() != ScalarType::F32 => None,
            OpKind::Constant(bits) => Some(f32::from_bits(bits as u32)),
            OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2, _) => Some(0.0),
            OpKind::Binary(BinaryOp::MulF, _) if op.operands[0] == op.operands[1] => Some(0.0),
            OpKind::Fma if op.operands[0] == op.operands[1] => operand(2),
            OpKind::Binary(BinaryOp::AddF, _) => Some(operand(0)? + operand(1)?),
            _ if op.kind.is_rearrangement() => operand(0),
            _ => None,
        }
    }

    fn facts(&self, value: Value) -> &Facts {
        &self.facts[value.index()]
    }

    fn block(&mut self, block: &Block) {
        use crate::tt::BinaryOp::{AddF, AddI, ShlI, SubF, XorI};
        for op in &block.ops {
            for operand in &op.operands {
                self.uses[operand.index()] += 1;
                self.is_summand[operand.index()] =
                    matches!(op.kind, OpKind::Binary(AddF | SubF, _) | OpKind::Reduce(_));
                self.is_scrambled[operand.index()] |= matches!(op.kind, OpKind::Binary(ShlI | XorI, _));
            }
            match op.kind {
                OpKind::Binary(XorI, _) => self.xors += 1,
                OpKind::Binary(AddI, _) => {
                    let before = op.operands.iter().map(|operand| self.additions[operand.index()]).max();
                    self.additions[op.results[0].index()] = before.unwrap_or(0).saturating_add(1);
                }
                _ => {}
            }
            if op.kind == OpKind::For {
                let [lower, upper, step] = [0, 1, 2].map(|i| self.facts(op.operands[i]));
                self.facts[op.regions[0].arguments[0].index()] = Facts::counter(lower, upper, step);
            }
            op.regions.iter().for_each(|region| self.block(region));
            if let Some(facts) = self.result(op) {
                self.facts[op.results[0].index()] = facts;
                self.floors[op.results[0].index()] = self.floor(op);
                let mut pointers = op.operands.iter().filter(|&&operand| self.function.ty(operand).is_pointer());
                let is_shared = op.kind == OpKind::SharedMemory || pointers.clone().any(|&it| self.is_shared(it));
                self.read_only[op.results[0].index()] = !is_shared && pointers.all(|&it| self.is_read_only(it));
                self.shared[op.results[0].index()] = is_shared;
            }
        }
        block.yields.iter().for_each(|value| self.uses[value.index()] += 1);
    }

    fn result(&self, op: &Op) -> Option<Facts> {
        let &result = op.results.first()?;
        let ty = self.function.ty(result);
        let (index_bits, width) = (self.function.index_bits(result), width(ty));
        let operand = |i: usize| self.facts(op.operands[i]);
        let operands = || op.operands.iter().map(|&operand| self.facts(operand));
        Some(match op.kind {
            OpKind::Constant(bits) => Facts::constant(index_bits, width, sign_extend(bits, width)),
            OpKind::ProgramId => Facts::unknown(0, width).within(self.block_ids),
            OpKind::SharedMemory => Facts::unknown(0, width).times(16),
            OpKind::Range(start) => Facts::counting(index_bits, start.into()),
            _ if op.kind.is_rearrangement() => operand(0).rearranged(&BitMap::of(self.function, op)),
            OpKind::AddPtr => {
                operand(0).plus(&operand(1).resized(CastOp::ExtSI, 64).times(ty.element().bytes().into()))
            }
            OpKind::Binary(kind, _) if !kind.is_float() => Facts::binary(kind, operand(0), operand(1)),
            OpKind::CmpI(predicate) => Facts::compare(predicate, operand(0), operand(1)),
            OpKind::Select => Facts::select(operand(0), operand(1), operand(2)),
            OpKind::Cast(kind @ (CastOp::ExtSI | CastOp::ExtUI | CastOp::TruncI)) => operand(0).resized(kind, width),
            OpKind::Cast(CastOp::Bitcast) => operand(0).clone(),
            _ if op.kind.is_elementwise() || op.kind == OpKind::Load => {
                Facts::function_of(index_bits, width, operands())
            }
            _ => return None,
        })
    }
}
