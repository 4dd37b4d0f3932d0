//! The time of one part under one tile.

use hlofuse_stream_executor::DeviceDescription;
use smallvec::SmallVec;

use super::Estimate;
use super::spread::Spread;
use super::work::{Access, PerElement, Work};
use crate::calibration::Calibration;
use crate::graph::{TileGraph, Write};
use crate::indexing::{AxisId, AxisSet};
use crate::nest::Loops;
use crate::{Tile, Traversal, Window};

/// Arrays up to this size are read from L1 after the first time.
const L1_BYTES: f64 = 64.0 * 1024.0;
/// The least that memory moves at a time.
const SECTOR_BYTES: f64 = 32.0;
/// What one access of L1 serves, in one cycle.
const LINE_BYTES: f64 = 128.0;
/// The registers that every thread spends on its indices.
const BASE_REGISTERS: f64 = 20.0;
/// The share of a thread's limit that can be counted on. The count of many registers is too rough for more.
const USABLE_REGISTERS: f64 = 0.8;
/// What the assembler gets by with when it is held to a limit.
const CAPPED_BASE_REGISTERS: f64 = 16.0;
/// Blocks of 4 to 8 warps measure best when all else is equal.
const USUAL_WARPS: f64 = 6.0;
/// Blocks that hand on a scan's totals measure best with 8, and lose this share for each doubling away from that.
const CHAINED_WARPS: (f64, f64) = (8.0, 0.08);
/// The first blocks start together, so their totals reach each other a warp's look back at a time, in this many cycles.
const LOOK_BACK_CYCLES: f64 = 150.0;
/// The registers that masking a window's ends takes.
const WINDOW_REGISTERS: f64 = 24.0;

pub(super) fn cycles_per_us(device: &DeviceDescription) -> f64 {
    f64::from(device.clock_khz) / 1e3
}

/// The cycles that streaming `bytes` to or from memory takes.
pub(super) fn memory_cycles(device: &DeviceDescription, calibration: &Calibration, bytes: f64) -> f64 {
    bytes / (device.memory_bandwidth as f64 / 1e6 * calibration.memory_efficiency) * cycles_per_us(device)
}

/// The largest of `limits`, and a little more for each that comes close to it.
pub(super) fn smooth_max(limits: &[f64]) -> f64 {
    limits.iter().map(|limit| limit.powi(8)).sum::<f64>().sqrt().sqrt().sqrt()
}

/// A part, with what is worth working out once.
pub(super) struct Part<'a> {
    pub graph: &'a TileGraph,
    pub device: &'a DeviceDescription,
    pub calibration: &'a Calibration,
    pub local: AxisSet,
    pub spans: SmallVec<[AxisSet; 2]>,
    pub window: Option<Window>,
}

/// What one block does.
#[derive(Default)]
struct Block {
    /// Issue slots of each thread.
    slots: f64,
    /// The length of its arithmetic, loops counted once.
    code: f64,
    /// Cycles spent waiting.
    stalls: f64,
    /// Cycles that early loads take, beside all else.
    hidden: f64,
    l1_cycles: f64,
    shared_bytes: f64,
    /// The registers that scans keep between their way up and their way down.
    scan_registers: f64,
}

struct Run<'a> {
    part: &'a Part<'a>,
    tile: &'a Tile,
    traversal: Traversal,
    spreads: SmallVec<[Spread; 2]>,
    /// The lanes of a warp, and the warps that share a tile.
    levels: [i64; 2],
}

impl Part<'_> {
    /// The elements that one instruction of the access can move.
    pub fn width(&self, access: &Access, windows: bool) -> i64 {
        let is_aligned = windows && self.window.is_some_and(|window| window.offset == access.offset);
        if is_aligned { access.aligned_width } else { access.width }
    }

    pub fn time(&self, work: &Work, tile: &Tile, warps: u32, traversal: Traversal) -> Estimate {
        let calibration = self.calibration;
        let (device, cluster) = (self.device, f64::from(traversal.cluster));
        let levels = [device.warp_size, warps * traversal.cluster].map(i64::from);
        let spread = |&axes| Spread::new(self, axes, (&work.accesses, traversal.windows), tile, levels);
        let threads = f64::from(warps * device.warp_size);
        let run = Run { part: self, tile, traversal, levels, spreads: self.spans.iter().map(spread).collect() };
        let grid = self.graph.indexer().all_axes() - self.local;
        let (blocks, sms) = (run.tiles(grid) * cluster, f64::from(device.sm_count));

        let mut block = run.block(work);
        let words = |live: &[_]| live.iter().map(|p: &PerElement| p.amount * run.held(p.axes)).sum();
        let early = work.accesses.iter().filter(|access| run.goes_ahead(access));
        let early: f64 = early.map(|access| run.held(access.axes) * access.element_bytes / 4.0).sum();
        let base = if cluster > 1.0 { CAPPED_BASE_REGISTERS } else { BASE_REGISTERS };
        let base = base + if traversal.windows { WINDOW_REGISTERS } else { 0.0 };
        let wanted =
            base + early + block.scan_registers + work.pressures.iter().map(|live| words(live)).fold(0.0, f64::max);
        let most = USABLE_REGISTERS * f64::from(device.max_registers_per_thread);
        let most = most.min(f64::from(device.registers_per_sm) / threads);
        let registers = (wanted.min(most) / 8.0).ceil() * 8.0;
        let spilling = 1.0 + 4.0 * (wanted / most - 1.0).max(0.0);
        block.slots *= spilling;
        let resident = [
            f64::from(device.max_blocks_per_sm),
            f64::from(device.max_threads_per_sm) / threads,
            f64::from(device.registers_per_sm) / (registers * threads),
            f64::from(device.shared_bytes_per_sm) / (block.shared_bytes + 1024.0),
        ];
        let resident = resident.into_iter().fold(f64::MAX, f64::min).floor().max(1.0);

        let (mut memory_bytes, mut cache_bytes) = (0.0, work.tickets * blocks * calibration.contended_bytes);
        for access in &work.accesses {
            let (memory, cache) = run.traffic(access, grid, blocks.min(sms * resident) / cluster);
            memory_bytes += memory;
            cache_bytes += cache;
        }
        let per_sm = (blocks / sms).ceil();
        let waves = (per_sm / resident).max(1.0);
        let memory = memory_cycles(device, calibration, f64::max(memory_bytes, cache_bytes / calibration.l2_speed));
        // A cluster's warps move in step: all wait for the block's bytes, and then all want the same issue slots.
        let busy = match cluster > 1.0 {
            true => {
                (block.slots * calibration.cycles_per_slot.max(f64::from(warps) / calibration.issues_per_cycle))
                    + cache_bytes / blocks / calibration.sm_bytes_per_cycle
            }
            false => block.slots * calibration.cycles_per_slot,
        };
        let limits = [
            memory
                * if waves > 1.0 {
                    1.0 + calibration.tail_cost / waves
                } else {
                    1.0 + calibration.tail_cost * (1.0 - blocks / (per_sm * sms)) + 0.02
                },
            per_sm * (cache_bytes / blocks / calibration.sm_bytes_per_cycle).max(block.l1_cycles),
            per_sm * block.slots * f64::from(warps) / calibration.issues_per_cycle,
            (waves + waves.ceil()) / 2.0 * (block.stalls + busy).max(block.hidden),
            per_sm * calibration.cycles_per_block_start,
        ];
        let overlapped = smooth_max(&limits);
        // A block loads, computes and stores in turn, so only other blocks keep the memory busy meanwhile.
        let exposed =
            if block.hidden > 0.0 { calibration.unhidden_compute_with_prefetch } else { calibration.unhidden_compute };
        let cycles = overlapped * (1.0 + calibration.cluster_waste * cluster.log2())
            + exposed * limits[2].min(memory) / resident.min(per_sm).powi(2)
            + work.tickets * blocks.min(sms * resident) / f64::from(device.warp_size) * LOOK_BACK_CYCLES;
        let code_misses = 1.0 + (block.code / calibration.slow_code_slots).powi(2);
        let usual = (USUAL_WARPS, calibration.penalty_per_warp_doubling);
        let (best_warps, penalty) = if work.tickets > 0.0 { CHAINED_WARPS } else { usual };
        let cycles = cycles * code_misses * (1.0 + penalty * (f64::from(warps) / best_warps).log2().abs());
        // A cluster is there to hold more than a block can.
        let room = if cluster > 1.0 { device.shared_bytes_per_sm / 3 } else { device.default_shared_bytes_per_block };
        let too_much_shared = (block.shared_bytes / f64::from(room)).max(1.0);
        let time_us = cycles * spilling * too_much_shared.powi(2) / cycles_per_us(device);
        let blocks_per_sm = (cluster > 1.0 || traversal.loads_ahead).then_some(resident.min(per_sm) as u32);
        Estimate { time_us, memory_bytes, registers: wanted as u32, blocks_per_sm }
    }
}

impl Run<'_> {
    fn tiles(&self, axes: AxisSet) -> f64 {
        axes.iter().map(|axis| self.tile.count(self.part.graph, axis) as f64).product()
    }

    fn trips(&self, loops: Loops) -> f64 {
        self.tiles(loops.axes) * self.tiles(loops.twice)
    }

    fn spread(&self, axes: AxisSet) -> &Spread {
        self.spreads.iter().find(|spread| axes.is_subset(spread.axes)).unwrap_or(&self.spreads[0])
    }

    /// How many elements of a tile each thread holds.
    fn held(&self, axes: AxisSet) -> f64 {
        self.spread(axes).along(axes, |share| share.registers)
    }

    fn streams(&self, access: &Access) -> bool {
        self.part.graph.indexer().volume(access.axes) as f64 * access.element_bytes > L1_BYTES
    }

    fn goes_ahead(&self, access: &Access) -> bool {
        self.traversal.loads_ahead
            && !access.is_store
            && access.axes.intersects(access.loops.axes)
            && self.streams(access)
    }

    fn block(&self, work: &Work) -> Block {
        let calibration = self.part.calibration;
        let is_cluster = self.traversal.cluster > 1;
        let stalls = calibration.block_cycles + if is_cluster { calibration.cluster_cycles } else { 0.0 };
        let mut block = Block { slots: calibration.base_slots, stalls, ..Block::default() };
        for op in &work.slots {
            let slots = op.amount * self.held(op.axes);
            block.code += slots;
            block.slots += slots * self.trips(op.loops);
        }
        for &loops in &work.waits {
            let streams = |access: &Access| access.loops == loops && access.fresh_bytes > 64.0 * L1_BYTES;
            let wait =
                if work.accesses.iter().any(streams) { calibration.memory_cycles } else { calibration.cache_cycles };
            if work.accesses.iter().any(|access| access.loops == loops && self.goes_ahead(access)) {
                block.hidden += self.trips(loops) * wait;
                block.stalls += wait;
            } else {
                block.stalls += self.trips(loops) * wait;
            }
            block.slots += self.trips(loops) * calibration.loop_slots;
        }
        for exchange in &work.exchanges {
            let (spread, times) = (self.spread(exchange.kept | exchange.reduced), self.trips(exchange.loops));
            let warps = spread.along(exchange.reduced, |share| share.warps);
            let shuffles = spread.along(exchange.reduced, |share| share.lanes).log2();
            block.slots += times * self.held(exchange.kept) * exchange.slots * (shuffles + 1.5 * warps.log2());
            if exchange.scanned_words > 0.0 {
                let run =
                    spread.vector.filter(|vector| exchange.reduced.contains(vector.0)).map_or(1, |vector| vector.1);
                let steps = self.held(exchange.kept | exchange.reduced) / run as f64 * shuffles;
                block.slots += times * steps * exchange.slots;
                block.scan_registers = block.scan_registers.max(steps * exchange.scanned_words);
            }
            block.stalls += times * (shuffles + warps.log2()) * calibration.shuffle_cycles;
            if warps > 1.0 {
                block.stalls += times
                    * match is_cluster {
                        true if exchange.loops.axes.is_empty() => calibration.send_cycles,
                        true => calibration.send_cycles + calibration.cluster_barrier_cycles,
                        false => calibration.barrier_cycles,
                    };
                let partials = warps * self.tile.elements(exchange.kept) as f64;
                block.shared_bytes = block.shared_bytes.max(4.0 * partials);
                block.l1_cycles += if is_cluster { times * partials * calibration.cycles_per_word_sent } else { 0.0 };
            }
        }
        for network in &work.networks {
            let (cost, times) = (network.cost(self.tile, self.levels), self.trips(network.loops));
            (block.slots, block.code) = (block.slots + times * cost.slots, block.code + cost.code);
            block.stalls +=
                times * (cost.shuffles * calibration.shuffle_cycles + cost.barriers * calibration.barrier_cycles);
            block.shared_bytes = block.shared_bytes.max(cost.shared_bytes);
        }
        for access in &work.accesses {
            self.issue(access, &mut block);
        }
        block
    }

    /// How many bins an atomic access has in shared memory, if any.
    fn bins(&self, access: &Access) -> Option<f64> {
        let mut stores = self.part.graph.stores().iter().filter(|_| access.is_atomic);
        let store = stores.find(|store| store.targets[0].offset == access.offset)?;
        Some(self.part.graph.bins(store, self.tile)?.count as f64)
    }

    fn issue(&self, access: &Access, block: &mut Block) {
        let calibration = self.part.calibration;
        let (times, held) = (self.trips(access.loops), self.held(access.axes));
        if let Some(bins) = self.bins(access) {
            block.slots += times * (held * calibration.bin_slots + calibration.flush_slots);
            block.stalls += times * 2.0 * calibration.barrier_cycles;
            block.shared_bytes += bins * access.element_bytes;
            return;
        }
        let elements = self.tile.elements(access.axes) as f64 / f64::from(self.traversal.cluster);
        let (spread, widest) = (self.spread(access.axes), self.part.width(access, self.traversal.windows));
        let fastest = access.by_stride.iter().find(|by| self.tile.size(by.0) > 1);
        let (width, turned) = match (fastest, spread.vector) {
            (Some(&(axis, _)), Some((along, width))) if axis == along => (
                widest.min(width),
                spread.holds_runs && access.is_store && self.tile.elements(access.axes) > self.tile.size(axis),
            ),
            (Some(&(axis, 1)), Some((along, _))) if access.axes.contains(along) => {
                (widest.min(self.tile.size(axis)), true)
            }
            _ => (1, false),
        };
        let addressing = if self.tile.elements(access.gathered) > 1 { calibration.address_slots } else { 0.0 };
        let per_instruction = if access.is_atomic { 8.0 } else { calibration.access_slots } + addressing;
        block.slots += times * (held / width as f64).max(1.0) * per_instruction;
        if widest > access.width {
            block.slots += times * calibration.window_slots;
        }
        let bytes = elements * access.element_bytes * access.taken;
        block.l1_cycles += times
            * (bytes / self.run_bytes(access).min(LINE_BYTES))
                .max(bytes / 32.0 / (width as f64 * access.element_bytes));
        if (width as f64 * access.element_bytes) < 4.0 && access.width < access.aligned_width && self.streams(access) {
            block.l1_cycles +=
                times * elements / f64::from(self.part.device.warp_size) / width as f64 * calibration.narrow_cycles;
        }
        if turned {
            block.slots += times * held * 1.5;
            block.stalls += times * calibration.barrier_cycles;
            block.shared_bytes += bytes;
        }
    }

    /// The bytes that a tile of the access touches in a row.
    fn run_bytes(&self, access: &Access) -> f64 {
        let mut run = 1;
        for &(axis, stride) in &access.by_stride {
            let extent = self.part.graph.indexer().extent(axis);
            if stride != run {
                break;
            }
            run *= self.tile.size(axis).min(extent);
            if self.tile.size(axis) < extent {
                break;
            }
        }
        run as f64 * access.element_bytes
    }

    /// The bytes that atomic updates move again, because L2 has lost them since the last update of the same place.
    fn revisited(&self, access: &Access, volume: f64) -> f64 {
        let slices = self.tiles(access.axes - access.gathered);
        let held = self.part.device.l2_bytes as f64 / 2.0;
        // Between two updates of a place, all other places pass through L2, and as many bytes of updates.
        let lost = (1.0 - held / (2.0 * access.array_bytes.min(volume) / slices)).max(0.0);
        (2.0 * volume - access.fresh_bytes) * lost
    }

    /// Whether atomic updates go through all their indices for some columns before the next, long after.
    fn is_sliced(&self) -> bool {
        let mut atomic = self.part.graph.stores().iter().filter(|store| matches!(store.write, Write::Atomic(_)));
        atomic.any(|store| {
            self.tiles(store.axes - self.part.graph.indexer().irregular_axes(store.targets[0].offset)) > 1.0
        })
    }

    /// The share of a tile of the access that an earlier load of the block has brought into L1.
    fn overlap(&self, access: &Access) -> f64 {
        let common = |&(axis, steps): &(AxisId, i64)| {
            (1.0 - steps as f64 / self.tile.size(axis).min(self.part.graph.indexer().extent(axis)) as f64).max(0.0)
        };
        access.shifts.iter().map(|shift| shift.iter().map(common).product()).fold(0.0, f64::max)
    }

    /// The bytes that the access moves in all blocks: to or from memory, and through L2.
    fn traffic(&self, access: &Access, grid: AxisSet, running: f64) -> (f64, f64) {
        let calibration = self.part.calibration;
        let volume = self.part.graph.indexer().volume(access.axes) as f64 * access.element_bytes * access.taken;
        if let Some(bins) = self.bins(access) {
            return (
                access.fresh_bytes,
                self.tiles(access.axes) * calibration.contended_bytes.max(2.0 * bins * access.element_bytes),
            );
        }
        let times = self.tiles((grid | access.loops.axes) - access.axes) * self.tiles(access.loops.twice);
        let requested = volume * times * (1.0 - self.overlap(access));
        let run = self.run_bytes(access);
        // What a small tile leaves of a sector is mostly used by its neighbours, while it is still in L2.
        let is_dense = access.by_stride.first().is_none_or(|by| by.1 == 1);
        let memory_waste = if is_dense && !access.is_store && self.is_sliced() {
            (LINE_BYTES / run).max(1.0)
        } else if is_dense {
            1.0 + calibration.jump_bytes / run.max(calibration.jump_bytes)
        } else {
            SECTOR_BYTES / run.min(SECTOR_BYTES)
        };
        let least_request = if is_dense { calibration.least_request_bytes } else { SECTOR_BYTES };
        let cache_waste = if access.by_stride.is_empty() { 2.0 } else { (least_request / run).max(1.0) };
        // Runs that end inside a sector share it. Both sides move all of it, and writing a part fetches the rest.
        let whole_bytes = f64::from(1 << (run as u64).trailing_zeros().min(5));
        let is_short_and_odd = run < 2.0 * LINE_BYTES && !(run as u64).is_power_of_two();
        let shared = if is_short_and_odd && run < volume { (SECTOR_BYTES - whole_bytes) / run } else { 0.0 };
        let (memory_waste, cache_waste) =
            (memory_waste + if access.is_store { shared } else { 0.0 }, cache_waste + shared);
        if volume <= L1_BYTES && !access.is_store {
            return (access.fresh_bytes, requested.min(volume * f64::from(self.part.device.sm_count)));
        }
        // A later pass finds its data in L2 only if that holds what all running blocks have touched.
        let touched = volume / self.tiles(grid & access.axes) * running;
        let evicted = (touched / (self.part.device.l2_bytes as f64 / 4.0) - 1.0).clamp(0.0, 1.0);
        let again = match access.is_atomic && !access.gathered.is_empty() {
            true => self.revisited(access, volume),
            false if access.repeats => volume * evicted,
            false => 0.0,
        };
        (
            (access.fresh_bytes + again) * memory_waste,
            requested * cache_waste * if access.is_atomic { 2.0 } else { 1.0 },
        )
    }
}
