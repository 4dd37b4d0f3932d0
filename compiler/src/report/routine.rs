//! How long cuFFT, cuSOLVER and cuBLAS take. Nothing is chosen by it, so it is rough.
//!
//! The figures are from an H100's transforms of 2,048 by 2,048, and its Cholesky and triangular solves of 4,096 rows.

use hlofuse_dense::Routine;
use hlofuse_hlo_ir::{ArrayShape, ElementType};
use hlofuse_stream_executor::DeviceDescription;

/// A transform takes a pass over its arrays for each dimension, at this share of the memory's bandwidth.
const FFT_BANDWIDTH_SHARE: f64 = 0.6;
/// The share of the arithmetic units' peak that a factorisation's updates reach.
const ARITHMETIC_SHARE: f64 = 0.6;
/// Each row waits for the one before: so long in a panel of a matrix, and in a solve for one vector.
const PANEL_ROW_US: f64 = 0.22;
const VECTOR_ROW_US: f64 = 0.055;

/// `first` is the routine's first operand, and `transfer_us` the time to move all its arrays once.
pub(super) fn routine_us(routine: Routine, first: &ArrayShape, transfer_us: f64, device: &DeviceDescription) -> f64 {
    let size = |dim: usize| first.dims().get(dim).map_or(1.0, |&size| size as f64);
    let (batch, short, long) = (size(0), size(1).min(size(2)), size(1).max(size(2)));
    // The rows that follow one another, and the multiply-adds for each element of the operand and each of those rows.
    let (rows, work) = match routine {
        Routine::Fft { rank, .. } => return rank as f64 * transfer_us / FFT_BANDWIDTH_SHARE,
        Routine::TriangularSolve(solve) => (size(if solve.left_side { 1 } else { 2 }), 0.5),
        Routine::Cholesky => (short, 1.0 / 6.0),
        Routine::Lu => (short, 1.0 / 3.0),
        Routine::Qr | Routine::Reflectors => (short, 1.0),
        Routine::Eigh | Routine::Svd { .. } => (short, 5.0),
    };
    let ty = first.element_type();
    let cost = if ty.is_complex() { 4.0 } else { 1.0 } * if ty.component() == ElementType::F64 { 2.0 } else { 1.0 };
    let rate = ARITHMETIC_SHARE * f64::from(device.fpus_per_sm * device.sm_count) * f64::from(device.clock_khz) / 1e3;
    let waiting = rows * if short == 1.0 { VECTOR_ROW_US } else { PANEL_ROW_US };
    waiting + (batch * short * long * rows * work * cost / rate).max(transfer_us)
}
