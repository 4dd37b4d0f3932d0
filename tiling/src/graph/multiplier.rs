//! In which format a dot or a convolution multiplies.

use hlofuse_hlo_ir::{DotAlgorithm, ElementType, Op, Precision};

use super::{Node, NodeId, TileGraph};

/// The format of a product's factors, which decides the matrix instructions that can multiply them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Multiplier {
    /// `s8`, summed in `s32`.
    S8,
    /// `f8e4m3fn` or `f8e5m2`, each factor as it is.
    Fp8,
    /// `f16`.
    F16,
    /// `bf16`.
    Bf16,
    /// `f32` rounded to TF32.
    Tf32,
    /// `f32` in full.
    F32,
    /// `f64`.
    F64,
    /// `f32` as a sum of `bf16` pieces, with this many products of pieces: 3, 6 or 9.
    Bf16Pieces(u8),
    /// `f32` as two TF32 pieces, with three products of pieces.
    Tf32Pieces,
}

impl Multiplier {
    /// How `op` multiplies factors that hold values of `types` into sums of type `sum`, if as matrices at all.
    pub(super) fn of(
        op: &Op,
        types: [ElementType; 2],
        sum: ElementType,
        is_strict: bool,
        may_round: bool,
    ) -> Option<Self> {
        use DotAlgorithm::*;
        use ElementType as T;
        let fit = |wide: ElementType| types.iter().all(|&ty| holds(wide, ty));
        let algorithm = if let Op::Dot(dot) = op { dot.algorithm } else { None };
        let precision = match op {
            Op::Dot(dot) | Op::ScaledDot(dot) => dot.precision,
            Op::Convolution(convolution) => convolution.precision,
            _ => [Precision::Default; 2],
        };
        // Hopper sums 8-bit floats with about 14 bits. As `bf16` they lose nothing.
        let may_sum_coarsely = match algorithm {
            None => !is_strict && precision == [Precision::Default; 2],
            Some(algorithm) => matches!(algorithm, AnyF8AnyF8F32 | AnyF8AnyF8F32FastAccum),
        };
        Some(match (sum, algorithm) {
            (T::S32, _) if fit(T::S8) => Self::S8,
            (T::F64, _) => Self::F64,
            (T::F32, Some(F16F16F16 | F16F16F32)) => Self::F16,
            (T::F32, Some(Bf16Bf16Bf16 | Bf16Bf16F32)) => Self::Bf16,
            (T::F32, _) if may_sum_coarsely && types.iter().all(|ty| matches!(ty, T::F8E4M3FN | T::F8E5M2)) => {
                Self::Fp8
            }
            (T::F32, _) if fit(T::BF16) => Self::Bf16,
            (T::F32, _) if fit(T::F16) => Self::F16,
            (T::F32, Some(Bf16Bf16F32X3)) => Self::Bf16Pieces(3),
            (T::F32, Some(Bf16Bf16F32X6)) => Self::Bf16Pieces(6),
            (T::F32, Some(Bf16Bf16F32X9)) => Self::Bf16Pieces(9),
            (T::F32, Some(Tf32Tf32F32X3)) => Self::Tf32Pieces,
            (T::F32, Some(Tf32Tf32F32)) => Self::Tf32,
            (T::F32, None) if may_round => Self::Tf32,
            (T::F32, _) => Self::F32,
            _ => return None,
        })
    }

    /// The type that factors are converted to, unless they stay as they are.
    pub(super) fn input_type(self) -> Option<ElementType> {
        match self {
            Self::S8 => Some(ElementType::S8),
            Self::Fp8 => None,
            Self::F16 => Some(ElementType::F16),
            Self::Bf16 => Some(ElementType::BF16),
            Self::Tf32 | Self::F32 | Self::Bf16Pieces(_) | Self::Tf32Pieces => Some(ElementType::F32),
            Self::F64 => Some(ElementType::F64),
        }
    }

    /// The bits of what the matrix instructions take.
    pub(crate) fn bits(self) -> u32 {
        if let Self::Bf16Pieces(_) = self { 16 } else { self.input_type().map_or(8, ElementType::bits) }
    }

    /// How many matrix products one product of factors takes.
    pub(crate) fn passes(self) -> u8 {
        match self {
            Self::Bf16Pieces(passes) => passes,
            Self::Tf32Pieces => 3,
            _ => 1,
        }
    }
}

/// Whether `wide` has every value of `narrow`.
fn holds(wide: ElementType, narrow: ElementType) -> bool {
    match (wide.float_format(), narrow.float_format(), wide.integer_range(), narrow.integer_range()) {
        _ if wide == narrow => true,
        _ if wide.is_complex() || narrow.is_complex() || wide == ElementType::Pred => false,
        (Some(to), Some(from), ..) => {
            let least = from.decode(1);
            wide.bits() >= 16
                && to.mantissa_bits >= from.mantissa_bits
                && to.max_finite() >= from.max_finite()
                && to.round(least) == least
        }
        (Some(to), _, _, Some((low, high))) => wide.bits() >= 16 && high.max(-low) <= 2 << to.mantissa_bits,
        (.., Some(to), Some(from)) => to.0 <= from.0 && from.1 <= to.1,
        _ => false,
    }
}

/// Floats are summed in at least `f32`, and in `f64` if anything is that wide.
pub(super) fn accumulator_type(result: ElementType, operands: [ElementType; 2]) -> ElementType {
    let any = |test: fn(ElementType) -> bool| test(result) || operands.into_iter().any(test);
    if result.is_complex() || !any(ElementType::is_float) {
        result
    } else if any(|ty| ty == ElementType::F64) {
        ElementType::F64
    } else {
        ElementType::F32
    }
}

impl TileGraph {
    /// The node with the value of `id`, from before any conversions that lost nothing.
    pub(super) fn before_widening(&self, mut id: NodeId) -> NodeId {
        while let Node::Map { op: Op::Convert, operands } = self.node(id)
            && holds(self.element_type(id), self.element_type(operands[0]))
        {
            id = operands[0];
        }
        id
    }
}
