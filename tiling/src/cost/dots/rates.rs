//! How fast the matrix instructions are.

use hlofuse_stream_executor::DeviceDescription;
use hlofuse_stream_executor::mma::Mma;
use hlofuse_stream_executor::program::{ComputeType, ElementType, GemmConfig};

use crate::calibration::Calibration;
use crate::cost::LAUNCH_US;
use crate::cost::time::{cycles_per_us, memory_cycles, smooth_max};
use crate::graph::Multiplier;

/// `wgmma`'s rate needs the reuse of a 128x256 tile, which copies this many operand elements for each multiply-add.
const BEST_OPERAND_SHARE: f64 = 1.0 / 128.0 + 1.0 / 256.0;
/// How far along the depth the usual ring of stages loads ahead.
const DEPTH_IN_FLIGHT: f64 = 256.0;

/// The multiply-adds that one SM does in a cycle.
pub(super) fn rate(device: &DeviceDescription, calibration: &Calibration, mma: Mma, multiplier: Multiplier) -> f64 {
    let bits = f64::from(multiplier.bits());
    match (multiplier, mma) {
        (Multiplier::F32, _) => calibration.f32_share * f64::from(device.fpus_per_sm),
        (Multiplier::F64, _) => calibration.f64_share * f64::from(device.fpus_per_sm),
        (_, Mma::Wgmma) => calibration.wgmma_rate * 16.0 / bits,
        // `mma.sync` multiplies 8-bit floats as `f16`.
        _ => {
            let bits = if multiplier == Multiplier::Fp8 { 16.0 } else { bits };
            calibration.mma_sync_rate * 16.0 / bits
        }
    }
}

/// How much slower `wgmma` runs under the power limit when it copies so many elements for each multiply-add.
pub(super) fn traffic_factor(calibration: &Calibration, operand_share: f64) -> f64 {
    1.0 + (calibration.operand_traffic_cost * (operand_share / BEST_OPERAND_SHARE - 1.0))
        .clamp(0.0, calibration.max_traffic_cost)
}

/// The multiply-adds that one SM does in a cycle at best, on tensor cores.
fn best_rate(calibration: &Calibration, bits: u32) -> f64 {
    calibration.wgmma_rate.max(calibration.mma_sync_rate) * 16.0 / f64::from(bits)
}

/// The microseconds of large products whose depth is cut into `chunks`, going by how their tiles fill the waves.
pub(crate) fn chunked_product_us(sizes: [i64; 4], bits: u32, chunks: i64, device: &DeviceDescription) -> f64 {
    let calibration = Calibration::of(device);
    let [batches, rows, columns, depth] = sizes.map(|size| size as f64);
    let tiles = [[128.0, 256.0], [256.0, 128.0], [128.0, 192.0], [128.0, 128.0], [64.0, 128.0], [64.0, 64.0]];
    let multiplying = tiles.map(|[high, wide]: [f64; 2]| {
        let tiles = batches * chunks as f64 * (rows / high).ceil() * (columns / wide).ceil();
        let traffic = 1.0 + calibration.operand_traffic_cost * ((1.0 / high + 1.0 / wide) / BEST_OPERAND_SHARE - 1.0);
        // Each operand is written to shared memory and read from it. A cluster of two fetches one of them once.
        let bytes = f64::from(bits / 8);
        let staging = 2.0 * (high + wide) * bytes / calibration.shared_bytes_per_cycle;
        let filling = (high.max(wide) / 2.0 + high.min(wide)) * bytes / calibration.fill_bytes_per_cycle;
        let multiplying = high * wide * traffic / best_rate(calibration, bits);
        let tile = depth / chunks as f64
            * smooth_max(&[multiplying, staging, filling, calibration.memory_cycles / DEPTH_IN_FLIGHT]);
        (tiles / f64::from(device.sm_count)).ceil() * (tile + calibration.memory_cycles)
    });
    let multiplying_us = multiplying.into_iter().fold(f64::MAX, f64::min) / cycles_per_us(device);
    // Each partial sum is written and read as an `f32`.
    let adding = memory_cycles(device, calibration, 8.0 * chunks as f64 * batches * rows * columns);
    multiplying_us + if chunks > 1 { adding / cycles_per_us(device) + 2.0 * LAUNCH_US } else { 0.0 }
}

/// The microseconds that a library's product keeps the multipliers busy, at the best rate of a generated one.
pub fn library_product_us(gemm: &GemmConfig, device: &DeviceDescription) -> f64 {
    let rate = match (gemm.input, gemm.compute) {
        (ElementType::F32 | ElementType::F64, ComputeType::F32 | ComputeType::F64) => f64::from(device.fpus_per_sm),
        (input, _) => best_rate(Calibration::of(device), input.bits()),
    };
    let multiply_adds: f64 = [gemm.batch, gemm.m, gemm.n, gemm.k].map(|size| size as f64).iter().product();
    1e3 * multiply_adds / (rate * f64::from(device.sm_count) * f64::from(device.clock_khz))
}
