//! The slack of sums of floats, and of sums of their products, which may be taken in any order.

use hlofuse_hlo_ir::{DotAlgorithm, ElementType, Op, Precision};

use super::elementwise::precision;
use super::{Analysis, EXACT, Known, OPEN, SAME_NUMBER, Step, is_address, numbers};

/// Tensor cores align their terms with a few bits fewer than `f32` has.
const SPARE_BITS: f64 = 4.0;
/// Hopper sums products of 8-bit floats with 14 significant bits.
const FP8_SUM_EPSILON: f64 = 1.0 / 8192.0;

impl Known {
    /// The finite real and imaginary parts other than zero.
    fn parts(&self) -> impl Iterator<Item = f64> {
        let parts = (0..self.value.len()).flat_map(|i| <[f64; 2]>::from(self.value.get_complex(i)));
        parts.filter(|part| part.is_finite() && *part != 0.0).map(f64::abs)
    }

    /// The greatest power of two, up to 1, that divides every part; and the most significant bits that a part has.
    fn grain(&self) -> (f64, u32) {
        self.parts().fold((1.0, 0), |(grain, most), part| {
            let digits = 53 - (part.to_bits() | 1 << 52).trailing_zeros();
            let leading = f64::from_bits(part.to_bits() >> 52 << 52);
            (grain.min(leading * 0.5f64.powi(digits as i32 - 1)), most.max(digits))
        })
    }

    /// The size of each element, with 0 for one that is not finite.
    fn sizes(&self) -> Vec<f64> {
        let size = |(real, imaginary): (f64, f64)| real.abs() + imaginary.abs();
        (0..self.value.len())
            .map(|i| size(self.value.get_complex(i)))
            .map(|it| if it.is_finite() { it } else { 0.0 })
            .collect()
    }

    fn has_distance(&self) -> bool {
        self.slack.iter().any(|&slack| slack > SAME_NUMBER)
    }
}

impl Analysis<'_> {
    /// For each element of a product, whether one of its terms is NaN whatever the slack of the factors.
    fn sure_nans(&mut self, step: &Step) -> Vec<bool> {
        let stand_in = |(number, &slack): (f64, &f64)| match number {
            _ if slack > SAME_NUMBER => 1.0,
            0.0 => 0.0,
            _ if number.is_finite() => 1.0,
            _ => number.abs(),
        };
        let stand_ins =
            |operand: &Known| numbers(&operand.value).into_iter().zip(&*operand.slack).map(stand_in).collect();
        self.shadow(step, self.add, stand_ins).into_iter().map(f64::is_nan).collect()
    }

    /// How many significant bits of a factor are sure to be kept.
    fn factor_digits(&self, step: &Step) -> u32 {
        use DotAlgorithm::*;
        match &step.instruction.op {
            Op::ScaledDot(_) => 4,
            Op::Dot(dot) if step.operands[0].value.element_type() == ElementType::F32 => match dot.algorithm {
                None if self.strict || dot.precision != [Precision::Default; 2] => u32::MAX,
                None | Some(Tf32Tf32F32) => 11,
                Some(F32F32F32) => u32::MAX,
                Some(_) => 8,
            },
            Op::Convolution(convolution) if step.operands[0].value.element_type() == ElementType::F32 => {
                let is_tf32 = !self.strict && convolution.suits_tf32(step.operands[1].value.dims(), step.value.dims());
                if is_tf32 { 11 } else { u32::MAX }
            }
            _ => u32::MAX,
        }
    }

    /// Whether it is a product of 8-bit floats that docs/numerics.md lets tensor cores sum coarsely.
    fn may_sum_coarsely(&self, step: &Step) -> bool {
        let precision = match &step.instruction.op {
            Op::Dot(dot) => dot.precision,
            Op::Convolution(convolution) => convolution.precision,
            _ => return false,
        };
        let is_fp8 = |it: &Known| matches!(it.value.element_type(), ElementType::F8E4M3FN | ElementType::F8E5M2);
        !self.strict && precision == [Precision::Default; 2] && step.operands.iter().all(is_fp8)
    }

    pub(super) fn sum(&mut self, step: &Step) -> Vec<f64> {
        let (op, ty) = (&step.instruction.op, step.value.element_type());
        let is_product = op.called_computations().is_empty();
        let data: Vec<_> = (0..).zip(step.operands).filter(|&(i, _)| !is_address(op, i)).map(|it| it.1).collect();

        // The sum of the terms' sizes, that with their slack, and the true sum.
        let sizes = self.shadow(step, self.add, Known::sizes);
        let has_distance = data.iter().any(|operand| operand.has_distance());
        let widened = |operand: &Known| operand.sizes().iter().zip(&*operand.slack).map(|(a, b)| a + b).collect();
        let reaches = if has_distance { self.shadow(step, self.add, widened) } else { sizes.clone() };
        let values = numbers(step.value);
        let sums = if ty.bits() > 16 { values.clone() } else { self.shadow(step, self.add, |it| numbers(&it.value)) };

        // But for a scatter's, sums of floats of 8 bits round at every step.
        let format = ty.component().float_format().expect("the sum is of floats");
        let is_scatter = matches!(op, Op::Scatter(_) | Op::SelectAndScatter { .. });
        let is_narrow = ty.bits() <= 8 && !is_scatter;
        let ((epsilon, least), greatest) = match is_narrow {
            true => (
                (0.5f64.powi(format.mantissa_bits as i32), format.decode(1 << format.mantissa_bits)),
                format.max_finite(),
            ),
            false => (precision(ty), if ty.component() == ElementType::F64 { f64::MAX } else { f32::MAX.into() }),
        };
        // An atomic may flush both its update and its result to zero, unless strict.
        let underflow = match (is_scatter, self.strict) {
            (true, true) => least * epsilon,
            (true, false) => 2.0 * least,
            (false, _) => least,
        };
        let epsilon = if self.may_sum_coarsely(step) { epsilon.max(FP8_SUM_EPSILON) } else { epsilon };
        let grains = data.iter().map(|operand| operand.grain().0);
        let grain = if is_product { grains.product() } else { grains.fold(1.0, f64::min) };
        let kept = self.factor_digits(step);
        let are_factors_whole = data.iter().all(|operand| operand.grain().1 <= kept);
        let has_extremes = data.iter().any(|operand| operand.parts().any(|part| !(1e-30..1e30).contains(&part)));
        if format.sign_mask() == 0 || (kept != u32::MAX && has_extremes) {
            return vec![OPEN; values.len()];
        }
        let factor_error = if kept == u32::MAX { 0.0 } else { 0.5f64.powi(kept as i32 - 3) };
        let terms =
            match op {
                Op::Reduce { .. } => data[0].value.len() / values.len().max(1),
                Op::ReduceWindow { window, .. } => window.iter().map(|dim| dim.size as usize).product(),
                Op::Dot(dot) | Op::ScaledDot(dot) => {
                    dot.lhs_contracting.iter().map(|&axis| data[0].value.dims()[axis] as usize).product()
                }
                _ => data.iter().map(|operand| operand.value.len()).min().filter(|_| is_product).unwrap_or(
                    self.shadow(step, self.add, |it| vec![1.0; it.value.len()]).into_iter().fold(0.0, f64::max)
                        as usize,
                ),
            } as f64
                + 4.0;

        let may_be_nan = is_product && has_distance && sums.iter().any(|sum| sum.is_nan());
        let sure_nans = if may_be_nan { self.sure_nans(step) } else { vec![false; values.len()] };
        let slack = |i: usize| {
            let (size, reach, value) = (sizes[i], reaches[i], step.value.get_complex(i));
            let is_finite = value.0.is_finite() && value.1.is_finite();
            let is_exact = !has_distance && are_factors_whole && grain >= underflow;
            let room = grain / epsilon / if is_product { SPARE_BITS } else { 1.0 };
            let rounding = (terms * epsilon).exp_m1() + factor_error;
            let error =
                if is_exact && size <= room { 0.0 } else { reach - size + reach * rounding + terms * underflow };
            if (reach + error).is_nan() || reach + error > greatest {
                OPEN
            } else if !sums[i].is_finite() || (ty.is_complex() && !is_finite) {
                // An infinite factor makes much of the sign of a factor near zero.
                if ty.is_complex() || (is_product && has_distance && !sure_nans[i]) { OPEN } else { SAME_NUMBER }
            } else if ty.is_complex() {
                error.max(SAME_NUMBER)
            } else {
                let ends = [sums[i] - error, sums[i] + error].map(|end| self.rounding(ty, value.0, end, true));
                ends[0].max(ends[1]).max(if value.0 == 0.0 { SAME_NUMBER } else { EXACT })
            }
        };
        (0..values.len()).map(slack).collect()
    }
}
