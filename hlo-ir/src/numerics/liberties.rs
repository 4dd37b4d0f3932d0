//! The liberties of each instruction of a kernel or a reducer.

use super::{Mark, StepInputs, rearranges, rounds};
use crate::passes::ReducerKind;
use crate::{BinaryOp, Computation, ComputationId, ElementType, InstrId, Module, Op, UnaryOp};

/// How close to the true result a function or a quotient must be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Accuracy {
    /// As under strict numerics, and correctly rounded if it is a root.
    Exact,
    /// Within a few ulp of `f32`.
    #[default]
    Fast,
    /// An exponential that is only summed, or ends as a 16-bit float, may lose further bits.
    Coarse,
}

/// How one instruction may depart from HLO's rounding. No schedule has a say in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Liberties {
    /// How accurate it must be.
    pub accuracy: Accuracy,
    /// One user sees the result and nothing else does, so that user may take it unrounded.
    pub is_private: bool,
}

/// How many bits of an `f32` its users need.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// Plain arithmetic takes it to a 16-bit float.
    Half,
    /// It is a term of a sum.
    Term,
    All,
}

impl Liberties {
    /// Those of a value that one user takes, such as a term of a dot.
    pub const PRIVATE: Self = Self { accuracy: Accuracy::Fast, is_private: true };

    /// For each instruction of a fusion's body.
    pub fn of_kernel(module: &Module, body: ComputationId) -> Vec<Self> {
        let (computation, users) = (&module[body], module[body].users());
        let mut is_private = vec![false; computation.len()];
        for id in computation.ids().rev().filter(|&id| id != computation.root()) {
            let &[user] = &users[id] else { continue };
            let operands = &computation[user].operands;
            is_private[id.index()] = match computation[user].op {
                Op::Unary(_) | Op::Binary(_) | Op::Clamp => true,
                Op::Reduce { .. } => !operands[operands.len() / 2..].contains(&id),
                Op::Reshape | Op::Transpose { .. } => is_private[user.index()],
                _ => false,
            };
        }
        let mut all = Self::of(module, body, |id| is_private[id.index()]);
        for ((id, instruction), need) in computation.iter().zip(needs(module, computation)) {
            let is_coarse = instruction.op == Op::Unary(UnaryOp::Exp)
                && match instruction.shape.leaves()[0].element_type() {
                    ElementType::F16 | ElementType::BF16 => true,
                    ElementType::F32 => Mark::of(instruction).map_or(need != Need::All, |mark| mark == Mark::Weight),
                    _ => false,
                };
            if is_coarse && all[id.index()].accuracy == Accuracy::Fast {
                all[id.index()].accuracy = Accuracy::Coarse;
            }
        }
        all
    }

    /// For each instruction of a computation on scalars. Its results may stay unrounded, as a sum's do.
    pub fn of_reducer(module: &Module, reducer: ComputationId) -> Vec<Self> {
        let (computation, users) = (&module[reducer], module[reducer].users());
        let takes_unrounded = |user: InstrId| match computation[user].op {
            Op::Tuple => user == computation.root(),
            Op::Unary(_) | Op::Binary(_) | Op::Clamp | Op::Select => true,
            _ => false,
        };
        Self::of(module, reducer, |id| users[id].len() <= 1 && users[id].iter().all(|&user| takes_unrounded(user)))
    }

    fn of(module: &Module, id: ComputationId, has_one_user: impl Fn(InstrId) -> bool) -> Vec<Self> {
        let steps = StepInputs::within(module, id);
        let each = module[id].iter().map(|(at, instruction)| {
            let mark = Mark::of(instruction);
            let is_float = instruction.shape.as_array().is_some_and(|array| array.element_type().is_float());
            let computes = matches!(instruction.op, Op::Unary(_) | Op::Binary(_) | Op::Clamp | Op::Reduce { .. });
            if rounds(instruction) && (mark == Some(Mark::Exact) || steps.is_exact(id, at, instruction)) {
                return Self { accuracy: Accuracy::Exact, is_private: false };
            }
            Self {
                accuracy: Accuracy::Fast,
                is_private: is_float && computes && mark.is_none_or(|mark| mark == Mark::Weight) && has_one_user(at),
            }
        });
        each.collect()
    }
}

fn needs(module: &Module, computation: &Computation) -> Vec<Need> {
    use BinaryOp::{Add, Divide, Multiply, Subtract};
    let mut needs = vec![Need::Half; computation.len()];
    needs[computation.root().index()] = Need::All;
    for (id, instruction) in computation.iter().rev() {
        let own = match instruction.shape.as_array().map(|array| array.element_type()) {
            Some(ElementType::F16 | ElementType::BF16) => Need::Half,
            Some(ElementType::F32) => needs[id.index()],
            _ => Need::All,
        };
        let passed = match &instruction.op {
            op if rearranges(op) && *op != Op::Bitcast => own,
            Op::Slice { .. } | Op::Pad { .. } | Op::Concatenate { .. } => own,
            Op::Convert | Op::Select | Op::Binary(Add | Subtract | Multiply | Divide) if own == Need::Half => own,
            // Nothing cancels among exponentials, so their sum is as good as its worst term.
            Op::Reduce { reducer, .. } if ReducerKind::of(&module[*reducer]) == ReducerKind::Add => Need::Term,
            _ => Need::All,
        };
        for operand in &instruction.operands {
            needs[operand.index()] = needs[operand.index()].max(passed);
        }
    }
    needs
}
