//! The time of products that are multiplied a tile at a time, and the few tiles worth asking about.
//!
//! A tile's steps are paced by the slowest of the matrix units, shared memory, the way from L2 and the prologue. Tiles
//! run in waves over the SMs, so a tile that fills the last wave can beat one that is quicker by itself.

use hlofuse_stream_executor::program::{ComputeType, ElementType, GemmConfig};
use hlofuse_stream_executor::{ComputeCapability, DeviceDescription};

use super::factors::{Epilogue, Side, least_bytes, tiled_axis};
use super::time::{ISSUES_PER_CYCLE, MEMORY_CYCLES, cycles_per_us, memory_cycles, smooth_max};
use super::{Estimate, LAUNCH_US};
use crate::graph::{Multiplier, Products, TileGraph};
use crate::indexing::AxisId;
use crate::schedule::padded;
use crate::{ProductSchedule, Schedule, Tile, TiledComputation};

/// The 16-bit multiply-adds that one SM sustains in a cycle, under its power limit, with `wgmma` and with `mma.sync`.
pub(super) const WGMMA_RATE: f64 = 1580.0;
pub(super) const HOPPER_MMA_RATE: f64 = 1000.0;
pub(super) const AMPERE_MMA_RATE: f64 = 900.0;
/// That rate needs the reuse of a 128x256 tile, whose operands have this many elements for each product of a step.
const BEST_OPERAND_SHARE: f64 = 1.0 / 128.0 + 1.0 / 256.0;
/// What twice as many operand elements cost in power, and the most that they can cost.
const OPERAND_TRAFFIC_COST: f64 = 0.5;
const MAX_TRAFFIC_COST: f64 = 0.22;
/// The share of an overlapped epilogue that the other block of a cluster ends up waiting for.
const CLUSTER_WAIT: f64 = 0.25;
/// The bytes that shared memory delivers in a cycle, and that reach it from L2.
pub(super) const SHARED_BYTES_PER_CYCLE: f64 = 118.0;
pub(super) const FILL_BYTES_PER_CYCLE: f64 = 50.0;
/// The bytes in flight that keep the memory busy, and what twice as many were measured to lose.
const ENOUGH_IN_FLIGHT: f64 = 7e6;
const CROWDING_COST: f64 = 0.07;
/// The pace of one warp through a prologue or an epilogue, with few others to hide its waits for operands and code.
const LONE_CYCLES_PER_SLOT: f64 = 3.0;
/// What an element costs `wgmma`'s epilogue where it is loaded or stored alone, in the accumulators' layout.
const UNALIGNED_SLOTS: f64 = 60.0;
/// The shared memory that the epilogue needs beside the stages.
const STAGING_BYTES: f64 = 35.0 * 1024.0;
/// The most accumulator words that a thread can hold.
const MAX_ACCUMULATORS: f64 = 128.0;
const MAX_SIDE: i64 = 256;
/// The width of the widest swizzle, and so the natural depth of a step.
const ROW_BYTES: u32 = 128;
const MAX_STAGES: u32 = 5;
/// The rows that one `wgmma` computes, and the warps that issue it together.
pub(super) const WGMMA_ROWS: i64 = 64;
pub(super) const WARPGROUP: u32 = 4;
/// What a step costs in barriers, and what a kernel with tensor maps costs to start.
const STEP_CYCLES: f64 = 60.0;
const WGMMA_START_CYCLES: f64 = 200.0;

pub(super) struct ProductModel<'a> {
    part: &'a TileGraph,
    device: &'a DeviceDescription,
    products: Products,
    sides: [Side; 2],
    depth: AxisId,
    epilogue: Epilogue,
    memory_bytes: f64,
}

/// One choice, with the left side first.
#[derive(Clone, Copy)]
struct Shape<'a> {
    sides: [&'a Side; 2],
    sizes: [i64; 2],
    depth: i64,
    warps: u32,
    stages: u32,
    cluster: u32,
}

impl<'a> ProductModel<'a> {
    pub fn new(tiled: &'a TiledComputation, device: &'a DeviceDescription) -> Option<Self> {
        let [part] = tiled.parts() else { return None };
        let products = part.products()?;
        let depth = tiled_axis(part, products.contracted, 64)?;
        let axes = [tiled_axis(part, products.sides[0], 128)?, tiled_axis(part, products.sides[1], 128)?];
        let sides = [0, 1].map(|side| Side::new(part, &products, side, axes[side], depth));
        let (epilogue, memory_bytes) = (Epilogue::new(part, tiled, axes), least_bytes(part, tiled));
        Some(Self { part, device, products, sides, depth, epilogue, memory_bytes })
    }

    fn extent(&self, axis: AxisId) -> i64 {
        self.part.indexer().extent(axis)
    }

    /// Whether element-by-element products are sure to lose, so that there is no need to search for them.
    pub fn is_large(&self) -> bool {
        let [a, b, depth] = [self.sides[0].axis, self.sides[1].axis, self.depth].map(|axis| self.extent(axis));
        a.min(b).min(depth) >= 32
    }

    /// The choices that fit the device and have the `fixed` sizes, by axis, and the given warps: the fastest first.
    ///
    /// Unless `thorough`, only the likeliest few are looked at.
    pub fn candidates(
        &self,
        fixed: &[Option<i64>],
        warps: Option<u32>,
        thorough: bool,
    ) -> impl Iterator<Item = Schedule> {
        let bits = self.products.factor_bits();
        let least = ProductSchedule::smallest_tile(bits);
        // From `most` down, since tiles far below the largest never win.
        let sizes = |axis: AxisId, least: i64, most: i64, count: usize| {
            let given = fixed.get(axis.index()).copied().flatten();
            let first = given.unwrap_or(most.min(padded(self.extent(axis)).max(least)));
            let halves = std::iter::successors(Some(first), |size| Some(size / 2));
            halves.take(if given.is_some() { 1 } else { count }).take_while(move |&size| size >= least)
        };
        let row = i64::from(8 * ROW_BYTES / bits);
        let (sides_tried, depths) = if thorough { (4, (2 * row, 3)) } else { (3, (row, 1)) };
        let mut found: Vec<(f64, Shape)> = Vec::new();
        for sides in [[&self.sides[0], &self.sides[1]], [&self.sides[1], &self.sides[0]]] {
            let is_short = self.extent(sides[0].axis) < self.extent(sides[1].axis).min(WGMMA_ROWS);
            for rows in sizes(sides[0].axis, least[0], MAX_SIDE, sides_tried).filter(|_| !is_short || warps.is_some()) {
                for columns in sizes(sides[1].axis, least[1], MAX_SIDE, sides_tried) {
                    let natural = if rows * columns >= WGMMA_ROWS * 16 { [4, 8] } else { [1, 2] };
                    for depth in sizes(self.depth, least[2], depths.0, depths.1) {
                        for &warps in warps.as_ref().map_or(&natural[..], std::slice::from_ref) {
                            let shape = Shape { sides, sizes: [rows, columns], depth, warps, stages: 0, cluster: 1 };
                            found
                                .extend(self.pipelined(shape, thorough).map(|shape| (self.time(shape).time_us, shape)));
                        }
                    }
                }
            }
        }
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        found.into_iter().map(|(_, shape)| self.schedule(shape))
    }

    /// The shape with each choice of stages and clusters, the likelier first.
    fn pipelined<'s>(&self, shape: Shape<'s>, thorough: bool) -> impl Iterator<Item = Shape<'s>> {
        let at_once = if self.uses_wgmma(shape) { f64::from(2 * WARPGROUP / shape.warps) } else { 1.0 };
        let staged = at_once * (shape.sizes[0] * shape.sizes[1]) as f64 * self.epilogue.staged_bytes + 1024.0;
        let room = f64::from(self.device.max_shared_bytes_per_block) - staged.max(STAGING_BYTES);
        let fitting = ((room / self.stage_bytes(shape)) as u32).min(MAX_STAGES);
        let choices = if self.accumulators(shape) > MAX_ACCUMULATORS || fitting < 2 {
            [None, None]
        } else if self.uses_wgmma(shape) {
            let is_one_row = shape.depth * i64::from(self.products.factor_bits()) <= i64::from(8 * ROW_BYTES);
            let pairs_up = self.tiles_along(shape, 0) % 2 == 0 && shape.sizes[1] >= 128;
            [(is_one_row && pairs_up).then_some((fitting, 2)), is_one_row.then_some((fitting, 1))]
        } else {
            let most = fitting.min(self.steps(shape) as u32 + 1);
            // What cannot be copied in vectors waits in registers, a stage at a time.
            let most = if shape.sides.iter().all(|side| side.is_aligned) { most } else { 2 };
            [Some((most.min(3), 1)), (most > 3).then_some((4, 1))]
        };
        let shapes = choices.into_iter().flatten().map(move |(stages, cluster)| Shape { stages, cluster, ..shape });
        shapes.take(if thorough { 2 } else { 1 })
    }

    fn schedule(&self, shape: Shape) -> Schedule {
        let [rows, columns] = shape.sides.map(|side| side.axis);
        let mut tile = Tile(self.part.indexer().all_axes().iter().map(|_| 1).collect());
        for (axis, size) in [(rows, shape.sizes[0]), (columns, shape.sizes[1]), (self.depth, shape.depth)] {
            tile.0[axis.index()] = size;
        }
        // A wave of tiles reads least when it covers a square of the result.
        let square = (f64::from(self.device.sm_count) * shape.sizes[1] as f64 / shape.sizes[0] as f64).sqrt();
        let band = padded((square * 0.75) as i64).max(2);
        let product =
            ProductSchedule { rows, columns, depth: self.depth, stages: shape.stages, cluster: shape.cluster, band };
        Schedule { product: Some(product), ..Schedule::new(vec![tile], shape.warps) }
    }

    /// `None` for a schedule that multiplies element by element.
    pub fn estimate(&self, schedule: &Schedule) -> Option<Estimate> {
        let (product, tile, warps) = (schedule.product?, schedule.tiles.first()?, schedule.num_warps);
        let left = usize::from(!self.products.sides[0].contains(product.rows));
        let sizes = [product.rows, product.columns].map(|axis| tile.size(axis));
        let (sides, depth) = ([&self.sides[left], &self.sides[1 - left]], tile.size(product.depth));
        Some(self.time(Shape { sides, sizes, depth, warps, stages: product.stages, cluster: product.cluster }))
    }

    fn uses_wgmma(&self, shape: Shape) -> bool {
        let has_matrix_format =
            |product: &crate::graph::Product| !matches!(product.multiplier, Multiplier::F32 | Multiplier::F64);
        self.device.platform.compute_capability() == Some(ComputeCapability::SM_90)
            && shape.sides.iter().all(|side| side.is_direct)
            && self.products.contracted == self.depth.into()
            && self.products.each.iter().all(has_matrix_format)
            && [WARPGROUP, 2 * WARPGROUP].contains(&shape.warps)
            && shape.sizes[0] % (WGMMA_ROWS * i64::from(shape.warps / WARPGROUP)) == 0
    }

    fn tiles_along(&self, shape: Shape, side: usize) -> i64 {
        (self.extent(shape.sides[side].axis) - 1) / shape.sizes[side] + 1
    }

    fn steps(&self, shape: Shape) -> f64 {
        let outer = self.part.indexer().volume(self.products.contracted - self.depth.into());
        outer as f64 * ((self.extent(self.depth) - 1) / shape.depth + 1) as f64
    }

    /// Sums `per_element` over a step's tiles of both sides.
    fn per_step(shape: Shape, per_element: impl Fn(&Side) -> f64) -> f64 {
        (0..2).map(|side| (shape.sizes[side] * shape.depth) as f64 * per_element(shape.sides[side])).sum()
    }

    /// The ring holds factors as they are stored; a prologue runs after it.
    fn stage_bytes(&self, shape: Shape) -> f64 {
        Self::per_step(shape, |side| side.bytes)
    }

    fn accumulators(&self, shape: Shape) -> f64 {
        // A sum of 8-bit floats is moved out of the matrix units now and then, which takes a second set.
        let words = |multiplier| {
            if matches!(multiplier, Multiplier::F64 | Multiplier::Fp8 | Multiplier::F32) { 2.0 } else { 1.0 }
        };
        let words: f64 = self.products.each.iter().map(|product| words(product.multiplier)).sum();
        words * (shape.sizes[0] * shape.sizes[1]) as f64 / f64::from(shape.warps * self.device.warp_size)
    }

    /// The cycles of the matrix units, and of shared memory, for one step.
    fn multiplying(&self, shape: Shape, is_wgmma: bool) -> [f64; 2] {
        let [rows, columns] = shape.sizes.map(|size| size as f64);
        let is_hopper = self.device.platform.compute_capability() >= Some(ComputeCapability::SM_90);
        let rate = if is_wgmma {
            WGMMA_RATE
        } else if is_hopper {
            HOPPER_MMA_RATE
        } else {
            AMPERE_MMA_RATE
        };
        let (mut multiplying, mut reading) = (0.0, 0.0);
        for multiplier in self.products.each.iter().map(|product| product.multiplier) {
            let (bits, passes) = (f64::from(multiplier.bits()), f64::from(multiplier.passes()));
            let rate = match multiplier {
                Multiplier::F32 => 0.6 * f64::from(self.device.fpus_per_sm),
                Multiplier::F64 => 0.4 * f64::from(self.device.fpus_per_sm),
                _ => rate * 16.0 / bits,
            };
            // Each warp, or each `wgmma`, reads the operands of its own share of the tile.
            let share = (rows * columns / f64::from(shape.warps)).sqrt();
            let read =
                if is_wgmma { rows + columns * rows / WGMMA_ROWS as f64 } else { 2.0 * share * f64::from(shape.warps) };
            multiplying += passes * rows * columns * shape.depth as f64 / rate;
            reading += passes * read * shape.depth as f64 * bits / 8.0 / SHARED_BYTES_PER_CYCLE;
        }
        if is_wgmma {
            let operands = rows * shape.sides[0].factors + columns * shape.sides[1].factors;
            let share = operands / (rows * columns * self.products.each.len() as f64);
            multiplying *=
                1.0 + (OPERAND_TRAFFIC_COST * (share / BEST_OPERAND_SHARE - 1.0)).clamp(0.0, MAX_TRAFFIC_COST);
        }
        [multiplying, reading + if is_wgmma { 0.0 } else { self.stage_bytes(shape) / SHARED_BYTES_PER_CYCLE }]
    }

    fn time(&self, shape: Shape) -> Estimate {
        let (device, indexer, is_wgmma) = (self.device, self.part.indexer(), self.uses_wgmma(shape));
        let tiled = [shape.sides[0].axis, shape.sides[1].axis].into_iter().collect();
        let batches = indexer.volume(indexer.all_axes() - self.products.contracted - tiled) as f64;
        let tiles = batches * (self.tiles_along(shape, 0) * self.tiles_along(shape, 1)) as f64;
        let (sms, threads) = (f64::from(device.sm_count), f64::from(shape.warps * device.warp_size));
        let per_sm = (tiles / sms).ceil();
        let waiting = Self::per_step(shape, |side| if side.is_aligned { 0.0 } else { side.factors }) / threads;
        let registers = 1.3 * self.accumulators(shape) + 50.0 + waiting;
        let spilling = (registers / f64::from(device.max_registers_per_thread)).max(1.0).powi(4);
        let shared = f64::from(shape.stages) * self.stage_bytes(shape) + 4096.0;
        let room = (f64::from(device.shared_bytes_per_sm) / shared)
            .min(f64::from(device.registers_per_sm) / (registers * threads));
        // The tiles that an SM works on at once. One warpgroup takes turns with a second.
        let together =
            if is_wgmma { f64::from(2 * WARPGROUP / shape.warps) } else { room.floor().max(1.0) }.min(per_sm);

        let issue = |slots: f64| {
            slots / f64::from(device.warp_size) / ISSUES_PER_CYCLE.min(together * f64::from(shape.warps) / 2.0)
        };
        let right = (shape.sizes[1] * shape.depth) as f64 * shape.sides[1].bytes;
        let filling = (Self::per_step(shape, |side| side.bytes) - right * (1.0 - 1.0 / f64::from(shape.cluster)))
            / FILL_BYTES_PER_CYCLE;
        // A prologue runs in every warp that needs its result.
        let repeats = (f64::from(shape.warps) * shape.sizes[1] as f64 / shape.sizes[0] as f64)
            .sqrt()
            .clamp(1.0, f64::from(shape.warps));
        let prologue =
            |side: usize, repeats: f64| (shape.sizes[side] * shape.depth) as f64 * shape.sides[side].slots * repeats;
        let copying = if is_wgmma { 0.0 } else { Self::per_step(shape, |side| side.bytes) / 4.0 };
        let step_slots = prologue(0, repeats) + prologue(1, f64::from(shape.warps) / repeats) + copying;
        let issuing = issue(step_slots);
        // `wgmma` gives a stage back only when the next one's products have been issued.
        let in_flight = if is_wgmma {
            (f64::from(shape.stages) - 2.0).max(0.5)
        } else {
            f64::from(shape.stages.max(2) - 1) * together
        };
        let [multiplying, reading] = self.multiplying(shape, is_wgmma);
        let syncing = if is_wgmma { STEP_CYCLES / 4.0 } else { 2.0 * STEP_CYCLES / together };
        let step = smooth_max(&[multiplying, reading, filling, issuing, MEMORY_CYCLES / in_flight]) + syncing;

        let elements = (shape.sizes[0] * shape.sizes[1]) as f64;
        let body = self.steps(shape) * step;
        // Threads hold neighbouring columns, so a result that is contiguous along the rows must be turned.
        let turning = if self.epilogue.stored_along == Some(shape.sides[0].axis) { 0.5 } else { 0.0 };
        let slots = self.epilogue.slots + if is_wgmma { UNALIGNED_SLOTS * self.epilogue.unaligned } else { 0.0 };
        let epilogue =
            issue(elements * (slots + turning)).max(elements * self.epilogue.bytes / FILL_BYTES_PER_CYCLE / 2.0);
        let start = if is_wgmma { WGMMA_START_CYCLES } else { 0.0 } + MEMORY_CYCLES;
        let waiting = if shape.cluster > 1 { CLUSTER_WAIT * epilogue } else { 0.0 };
        // Tiles overlap each other, but not their own prologues and epilogues.
        let own_slots = slots * elements + self.steps(shape) * step_slots;
        let unhidden_steps = if shape.sides.iter().all(|side| side.is_aligned) { 0.0 } else { self.steps(shape) };
        let filling_up = if is_wgmma { 0.0 } else { (2.0 + unhidden_steps) * MEMORY_CYCLES };
        let in_turns = (filling_up + body + LONE_CYCLES_PER_SLOT * own_slots / threads) / together;
        let busy = match together > 1.0 {
            true => per_sm * (smooth_max(&[body, epilogue]).max(in_turns) + waiting) + epilogue,
            false => per_sm * (body + epilogue + if is_wgmma { 0.0 } else { MEMORY_CYCLES }),
        };
        let run = |side: usize| {
            let along_side = shape.sides[side].run_along_side.map(|bytes| bytes * shape.sizes[side] as f64);
            along_side.or(shape.sides[side].run_along_depth.map(|bytes| bytes * shape.depth as f64)).unwrap_or(128.0)
        };
        let longer = usize::from(self.extent(shape.sides[1].axis) > self.extent(shape.sides[0].axis));
        let requested = in_flight * self.stage_bytes(shape) * tiles.min(sms);
        let crowding =
            if is_wgmma { 0.0 } else { CROWDING_COST * (requested / ENOUGH_IN_FLIGHT - 1.0).clamp(0.0, 1.0) };
        let idle = crowding + 1.0 + 0.3 * (1.0 - tiles / (per_sm * sms));
        let memory = memory_cycles(device, self.memory_bytes) * (1.0 + 8.0 / run(longer)) * idle;
        let time_us = (smooth_max(&[busy * spilling, memory]) + start) / cycles_per_us(device) + LAUNCH_US;
        Estimate { time_us, memory_bytes: self.memory_bytes, registers: registers as u32, ..Estimate::default() }
    }
}

/// The multiply-adds that one SM does in a cycle at best, on tensor cores.
fn best_rate(device: &DeviceDescription, bits: u32) -> f64 {
    let is_hopper = device.platform.compute_capability() >= Some(ComputeCapability::SM_90);
    (if is_hopper { WGMMA_RATE } else { AMPERE_MMA_RATE }) * 16.0 / f64::from(bits)
}

/// The microseconds of large products whose depth is cut into `chunks`, going by how their tiles fill the waves.
pub(crate) fn chunked_product_us(sizes: [i64; 4], bits: u32, chunks: i64, device: &DeviceDescription) -> f64 {
    let [batches, rows, columns, depth] = sizes.map(|size| size as f64);
    let multiplying = [[128.0, 256.0], [256.0, 128.0], [128.0, 128.0], [64.0, 128.0]].map(|[high, wide]: [f64; 2]| {
        let tiles = batches * chunks as f64 * (rows / high).ceil() * (columns / wide).ceil();
        let traffic = 1.0 + OPERAND_TRAFFIC_COST * ((1.0 / high + 1.0 / wide) / BEST_OPERAND_SHARE - 1.0);
        let tile = high * wide * depth / chunks as f64 * traffic / best_rate(device, bits);
        (tiles / f64::from(device.sm_count)).ceil() * (tile + MEMORY_CYCLES)
    });
    let multiplying_us = multiplying.into_iter().fold(f64::MAX, f64::min) / cycles_per_us(device);
    // Each partial sum is written and read as an `f32`.
    let adding = memory_cycles(device, 8.0 * chunks as f64 * batches * rows * columns);
    multiplying_us + if chunks > 1 { adding / cycles_per_us(device) + 2.0 * LAUNCH_US } else { 0.0 }
}

/// The microseconds that a library's product keeps the multipliers busy, at the best rate of a generated one.
pub fn library_product_us(gemm: &GemmConfig, device: &DeviceDescription) -> f64 {
    let rate = match (gemm.input, gemm.compute) {
        (ElementType::F32 | ElementType::F64, ComputeType::F32 | ComputeType::F64) => f64::from(device.fpus_per_sm),
        (input, _) => best_rate(device, input.bits()),
    };
    let multiply_adds: f64 = [gemm.batch, gemm.m, gemm.n, gemm.k].map(|size| size as f64).iter().product();
    1e3 * multiply_adds / (rate * f64::from(device.sm_count) * f64::from(device.clock_khz))
}
