//! The types of array elements.

use crate::keyword::keywords;
use crate::{FloatFormat, Specials};

keywords! {
    /// The type of an array's elements.
    #[non_exhaustive]
    pub enum ElementType {
        Pred = "pred",
        S2 = "s2",
        S4 = "s4",
        S8 = "s8",
        S16 = "s16",
        S32 = "s32",
        S64 = "s64",
        U2 = "u2",
        U4 = "u4",
        U8 = "u8",
        U16 = "u16",
        U32 = "u32",
        U64 = "u64",
        F16 = "f16",
        BF16 = "bf16",
        F32 = "f32",
        F64 = "f64",
        F8E5M2 = "f8e5m2",
        F8E4M3FN = "f8e4m3fn",
        F8E4M3 = "f8e4m3",
        F8E3M4 = "f8e3m4",
        F8E5M2FNUZ = "f8e5m2fnuz",
        F8E4M3FNUZ = "f8e4m3fnuz",
        F8E4M3B11FNUZ = "f8e4m3b11fnuz",
        F8E8M0FNU = "f8e8m0fnu",
        F4E2M1FN = "f4e2m1fn",
        C64 = "c64",
        C128 = "c128",
    }
}

use ElementType::*;

impl ElementType {
    /// The width of one element in memory. `pred` takes 8 bits.
    pub const fn bits(self) -> u32 {
        match self {
            S2 | U2 => 2,
            S4 | U4 | F4E2M1FN => 4,
            Pred | S8 | U8 => 8,
            F8E5M2 | F8E4M3FN | F8E4M3 | F8E3M4 | F8E5M2FNUZ | F8E4M3FNUZ | F8E4M3B11FNUZ | F8E8M0FNU => 8,
            S16 | U16 | F16 | BF16 => 16,
            S32 | U32 | F32 => 32,
            S64 | U64 | F64 | C64 => 64,
            C128 => 128,
        }
    }

    /// The bytes one element takes in a literal, where types under 8 bits are widened to a byte.
    pub const fn widened_bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        self.float_format().is_some()
    }

    /// Whether this is a signed or unsigned integer type. `pred` is not.
    pub const fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed(self) -> bool {
        matches!(self, S2 | S4 | S8 | S16 | S32 | S64)
    }

    /// Whether this is an unsigned integer type. `pred` is not.
    pub const fn is_unsigned(self) -> bool {
        matches!(self, U2 | U4 | U8 | U16 | U32 | U64)
    }

    /// Whether this is a complex type.
    pub const fn is_complex(self) -> bool {
        matches!(self, C64 | C128)
    }

    /// The type of a complex number's parts; any other type is its own component.
    pub const fn component(self) -> Self {
        match self {
            C64 => F32,
            C128 => F64,
            other => other,
        }
    }

    /// The complex type whose parts have this type.
    pub const fn complex(self) -> Option<Self> {
        match self {
            F32 => Some(C64),
            F64 => Some(C128),
            _ => None,
        }
    }

    /// The integer type of the given signedness and width.
    pub fn integer(signed: bool, bits: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|ty| ty.is_integer() && ty.is_signed() == signed && ty.bits() == bits)
    }

    /// The least and greatest value of an integer type or `pred`.
    pub const fn integer_range(self) -> Option<(i128, i128)> {
        match self {
            Pred => Some((0, 1)),
            _ if self.is_signed() => Some((-(1 << (self.bits() - 1)), (1 << (self.bits() - 1)) - 1)),
            _ if self.is_unsigned() => Some((0, (1 << self.bits()) - 1)),
            _ => None,
        }
    }

    /// Whether zero is among its values. Only `f8e8m0fnu`, whose values are powers of two, has none.
    pub const fn has_zero(self) -> bool {
        !matches!(self, F8E8M0FNU)
    }

    /// How a real floating-point type is encoded.
    pub const fn float_format(self) -> Option<FloatFormat> {
        let (exponent_bits, mantissa_bits, bias, specials) = match self {
            F16 => (5, 10, 15, Specials::Ieee),
            BF16 => (8, 7, 127, Specials::Ieee),
            F32 => (8, 23, 127, Specials::Ieee),
            F64 => (11, 52, 1023, Specials::Ieee),
            F8E5M2 => (5, 2, 15, Specials::Ieee),
            F8E4M3 => (4, 3, 7, Specials::Ieee),
            F8E3M4 => (3, 4, 3, Specials::Ieee),
            F8E4M3FN => (4, 3, 7, Specials::NanIsAllOnes),
            F8E5M2FNUZ => (5, 2, 16, Specials::NanIsNegativeZero),
            F8E4M3FNUZ => (4, 3, 8, Specials::NanIsNegativeZero),
            F8E4M3B11FNUZ => (4, 3, 11, Specials::NanIsNegativeZero),
            F8E8M0FNU => (8, 0, 127, Specials::UnsignedPowerOfTwo),
            F4E2M1FN => (2, 1, 1, Specials::FiniteOnly),
            _ => return None,
        };
        Some(FloatFormat { exponent_bits, mantissa_bits, bias, specials })
    }
}
