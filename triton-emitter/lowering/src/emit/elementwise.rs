//! Elementwise operations, one register at a time.

use std::cell::RefCell;

use inkwell::values::InstructionOpcode as Opcode;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Registers;
use super::narrow::Origin;
use super::quantised::Quantised;
use crate::analysis::{Analysis, Interval};
use crate::code::{Code, Ty, Val};
use crate::target::{Approximation, Target};
use crate::tt::ir::{Function, Op, OpKind};
use crate::tt::{BinaryOp, CastOp, FastMath, IntPredicate, ScalarType, UnaryOp, libdevice_symbol};

/// Arithmetic on single values, with a memory of where some of them came from.
pub(super) struct Scalars<'a, 'c> {
    pub code: &'a Code<'c>,
    pub target: &'a dyn Target<'c>,
    pub origins: RefCell<FxHashMap<Val<'c>, Origin<'c>>>,
    pub quantised: RefCell<FxHashMap<Val<'c>, Quantised<'c>>>,
    /// The 16-bit floats that some `f32` were widened from, with their types.
    pub widened: RefCell<FxHashMap<Val<'c>, (Val<'c>, ScalarType)>>,
    /// The factors of the products that an addition may fuse with.
    products: RefCell<FxHashMap<Val<'c>, [Val<'c>; 2]>>,
}

impl<'a, 'c> Scalars<'a, 'c> {
    pub fn new(code: &'a Code<'c>, target: &'a dyn Target<'c>) -> Self {
        Self {
            code,
            target,
            origins: RefCell::default(),
            quantised: RefCell::default(),
            widened: RefCell::default(),
            products: RefCell::default(),
        }
    }

    /// Applies `op` to each register, and only once to operands that a broadcast has repeated.
    pub fn map(
        &self,
        function: &Function,
        analysis: &Analysis<'_>,
        op: &Op,
        operands: &[Registers<'c>],
    ) -> Registers<'c> {
        let (from, to) = (function.ty(op.operands[0]), function.ty(op.results[0]));
        if let (OpKind::Binary(BinaryOp::DivF, flags), ScalarType::F32) = (&op.kind, to.element())
            && flags.contains(FastMath::ARCP)
        {
            return match op.operands.iter().all(|&operand| analysis.is_at_least_one(operand)) {
                true => self.divide_from_one_up(&operands[0], &operands[1]),
                false => self.divide(&operands[0], &operands[1]),
            };
        }
        let may_fuse = analysis.is_only_added(op.results[0])
            && matches!(op.kind, OpKind::Binary(BinaryOp::MulF, f) if f.contains(FastMath::CONTRACT));
        let mut done = FxHashMap::default();
        let each = (0..operands[0].len()).map(|register| {
            let values: SmallVec<[_; 3]> = operands.iter().map(|operand| operand[register]).collect();
            *done.entry(values).or_insert_with_key(|values| match op.kind {
                OpKind::Cast(_) if from.is_pointer() => values[0],
                _ if to.element() == ScalarType::I32 && analysis.is_hashed_sum(op.results[0]) => {
                    self.target.add_by_multiplying(self.code, values[0], values[1])
                }
                _ => {
                    let result = self.apply(&op.kind, from.element(), to.element(), values);
                    if may_fuse && result.is_float_value() && !self.code.is_constant(result) {
                        self.products.borrow_mut().insert(result, [values[0], values[1]]);
                    }
                    result
                }
            })
        });
        each.collect()
    }

    pub fn binary(&self, op: BinaryOp, ty: ScalarType, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        self.apply(&OpKind::Binary(op, FastMath::NONE), ty, ty, &[a, b])
    }

    pub fn forget_product(&self, value: Val<'c>) {
        self.products.borrow_mut().remove(&value);
    }

    /// Emits `body` here, or calls a function that holds it. `name` and the types tell it from all other bodies.
    pub fn sequence(
        &self,
        name: &str,
        result: Ty<'c>,
        arguments: &[Val<'c>],
        body: impl FnOnce(&[Val<'c>]) -> Val<'c>,
    ) -> Val<'c> {
        let code = self.code;
        if !self.target.prefers_calls() || arguments.iter().all(|&argument| code.is_constant(argument)) {
            return body(arguments);
        }
        let name = format!("hlofuse.{name}.{}.{}", code.width(arguments[0]), code.width_of(result));
        let call = code.call_helper(&name, result, arguments, body);
        code.mark_pure(call);
        call.try_as_basic_value().unwrap_basic()
    }

    pub fn intrinsic(&self, stem: &str, arguments: &[Val<'c>]) -> Val<'c> {
        self.sequence(stem, arguments[0].get_type(), arguments, |arguments| self.code.intrinsic(stem, arguments))
    }

    fn apply(&self, kind: &OpKind, from: ScalarType, to: ScalarType, values: &[Val<'c>]) -> Val<'c> {
        let code = self.code;
        match *kind {
            OpKind::AddPtr => {
                code.add(values[0], code.with(BinaryOp::MulI, code.signed(values[1], 64), from.bytes().into()))
            }
            OpKind::Select => code.select(values[0], values[1], values[2]),
            OpKind::CmpI(predicate) => code.compare(predicate, values[0], values[1]),
            OpKind::Binary(op, _) if !op.is_float() => code.integer(op, values[0], values[1]),
            OpKind::Unary(UnaryOp::AbsI, _) => {
                let negated = code.integer(BinaryOp::SubI, values[0].get_type().const_zero(), values[0]);
                code.select(code.compare_with(IntPredicate::Slt, values[0], 0), negated, values[0])
            }
            OpKind::Unary(UnaryOp::Ctpop, _) => code.intrinsic("ctpop", values),
            OpKind::Unary(UnaryOp::Ctlz, _) => code.intrinsic("ctlz", &[values[0], code.boolean(false)]),
            OpKind::Cast(op) => self.cast(op, from, to, values[0]),
            OpKind::Extern(ref symbol) => self.target.library(code, symbol, to, values),
            _ if from.bits() < 32 => {
                let wide: SmallVec<[_; 3]> = values.iter().map(|&value| self.widen(from, value)).collect();
                let result = self.float(kind, ScalarType::F32, &wide);
                if to.is_float() { self.narrow(to, result) } else { result }
            }
            _ => self.float(kind, from, values),
        }
    }

    /// Arithmetic on `f32` or `f64`.
    fn float(&self, kind: &OpKind, ty: ScalarType, values: &[Val<'c>]) -> Val<'c> {
        use {BinaryOp as B, UnaryOp as U};
        let (code, a) = (self.code, values[0]);
        let library = || self.target.library(code, &libdevice_symbol(kind.name(), ty), ty, values);
        match *kind {
            OpKind::CmpF(predicate) => code.compare_floats(predicate, a, values[1]),
            OpKind::Binary(op, flags) => match op {
                B::AddF | B::SubF => self.sum(a, values[1], op == B::SubF, flags),
                B::MulF => {
                    let product = code.fmul(a, values[1]);
                    self.keep_scaled([a, values[1]], product);
                    product
                }
                B::DivF | B::PreciseDivF => code.fdiv(a, values[1]),
                B::MaximumF => self.intrinsic("maximum", values),
                B::MinimumF => self.intrinsic("minimum", values),
                B::MaxNumF => self.intrinsic("maxnum", values),
                B::MinNumF => self.intrinsic("minnum", values),
                B::CopySign => self.intrinsic("copysign", values),
                _ => library(),
            },
            OpKind::Unary(op, flags) => {
                let is_fast = ty == ScalarType::F32 && flags.contains(FastMath::AFN);
                let fast =
                    |body: &dyn Fn(Val<'c>) -> Val<'c>| self.sequence(op.name(), a.get_type(), values, |x| body(x[0]));
                let instruction = |approximation| fast(&|x| self.target.approximate(code, approximation, x));
                match op {
                    U::Exp if is_fast => fast(&|x| self.exp(x)),
                    U::Log if is_fast => fast(&|x| self.log(x)),
                    U::Tanh if is_fast => fast(&|x| self.tanh(x)),
                    U::Exp2 if is_fast => instruction(Approximation::Exp2Flushing),
                    U::Rsqrt if is_fast => instruction(Approximation::Rsqrt),
                    U::Sqrt if is_fast => instruction(Approximation::Sqrt),
                    U::Sqrt | U::PreciseSqrt => self.intrinsic("sqrt", values),
                    U::Rsqrt => code.fdiv(code.constant(a.get_type(), ty.encode(1.0)), self.intrinsic("sqrt", values)),
                    U::NegF => code.fneg(a),
                    U::AbsF => self.intrinsic("fabs", values),
                    U::Floor => self.intrinsic("floor", values),
                    U::Ceil => self.intrinsic("ceil", values),
                    U::Trunc => self.intrinsic("trunc", values),
                    U::Round => self.intrinsic("round", values),
                    U::RoundEven => self.intrinsic("rint", values),
                    _ => library(),
                }
            }
            _ => self.intrinsic("fma", values),
        }
    }

    /// Fusing here, rather than in LLVM or the assembler, gives the host the GPU's bits, and never lets one user of a
    /// product see it rounded and another not.
    fn sum(&self, a: Val<'c>, b: Val<'c>, subtract: bool, flags: FastMath) -> Val<'c> {
        let code = self.code;
        let factors =
            |value| self.products.borrow().get(&value).copied().filter(|_| flags.contains(FastMath::CONTRACT));
        let signed = |value| if subtract { code.fneg(value) } else { value };
        match (factors(a), factors(b)) {
            (_, Some([x, y])) => self.intrinsic("fma", &[signed(x), y, a]),
            (Some([x, y]), _) => self.intrinsic("fma", &[x, y, signed(b)]),
            _ if subtract => code.fsub(a, b),
            _ => code.fadd(a, b),
        }
    }

    fn cast(&self, op: CastOp, from: ScalarType, to: ScalarType, value: Val<'c>) -> Val<'c> {
        let (code, ty) = (self.code, self.code.scalar_type(to));
        let wide = || if from.bits() < 32 { self.widen(from, value) } else { value };
        let rounded = |value: Val<'c>| match to.bits() {
            64 => code.cast(Opcode::FPExt, value, ty),
            32 => code.cast(Opcode::FPTrunc, value, ty),
            _ => {
                let narrow = self.narrow(to, value);
                self.keep_rounded(value, narrow, to);
                narrow
            }
        };
        match op {
            CastOp::ExtSI => code.signed(value, to.bits()),
            CastOp::ExtUI | CastOp::TruncI => code.unsigned(value, to.bits()),
            CastOp::Bitcast => code.bitcast(value, ty),
            CastOp::ExtF if to == ScalarType::F32 => {
                let single = wide();
                self.widened.borrow_mut().insert(single, (value, from));
                single
            }
            CastOp::FpToFp if to == ScalarType::F16 => self.as_half(from, value).unwrap_or_else(|| rounded(wide())),
            CastOp::ExtF | CastOp::TruncF | CastOp::FpToFp => rounded(wide()),
            CastOp::FPToSI => code.cast(Opcode::FPToSI, wide(), ty),
            CastOp::FPToUI => code.cast(Opcode::FPToUI, wide(), ty),
            // A predicate as a number: one choice, rather than a choice and a conversion.
            CastOp::SIToFP | CastOp::UIToFP if to == ScalarType::F32 && code.range(value) == Interval::new(0, 1) => {
                code.select(code.compare_with(IntPredicate::Ne, value, 0), code.f32(1.0), code.f32(0.0))
            }
            CastOp::SIToFP | CastOp::UIToFP => {
                let (opcode, width) =
                    (if op == CastOp::SIToFP { Opcode::SIToFP } else { Opcode::UIToFP }, from.bits().max(32));
                let value = if op == CastOp::SIToFP { code.signed(value, width) } else { code.unsigned(value, width) };
                if let Some(float) =
                    (width == 32 && to.bits() <= 32).then(|| self.small_to_float(value, op == CastOp::SIToFP)).flatten()
                {
                    return rounded(float);
                }
                let exact = if from.bits() < 32 { ScalarType::F32 } else { ScalarType::F64 };
                let through = if to.bits() < 32 { code.scalar_type(exact) } else { ty };
                rounded(self.sequence(op.name(), through, &[value], |value| code.cast(opcode, value[0], through)))
            }
        }
    }
}
