//! The constants of the [cost model](crate::CostModel), and how they are fitted to measurements.
//!
//! `calibration/sm_90.json` has the constants. `cargo xtask calibrate` writes [`Timings`] beside it, and fits it to them.

mod fit;
mod timings;

use std::sync::LazyLock;

use hlofuse_stream_executor::{ComputeCapability, DeviceDescription};
use serde::{Deserialize, Serialize};

pub use timings::{Score, TimedKernel, Timings, TimingsError, Trial};

/// What the cost model knows of an architecture beyond a device's description. Times are cycles, and arithmetic is
/// counted in issue *slots*.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    // Kernels that work on single elements
    /// The share of the memory's peak bandwidth that a streaming kernel reaches.
    pub(crate) memory_efficiency: f64,
    /// The bandwidth of L2, in multiples of the memory's.
    pub(crate) l2_speed: f64,
    /// What a warp's access takes beyond that if it is misaligned and has less than a word for each thread.
    pub(crate) narrow_cycles: f64,
    /// What jumping to another run of addresses costs, in bytes.
    pub(crate) jump_bytes: f64,
    /// A shorter run takes L2 as long as one of this many bytes.
    pub(crate) least_request_bytes: f64,
    /// The most that one SM can take from L2 in a cycle.
    pub(crate) sm_bytes_per_cycle: f64,
    /// Warp instructions that an SM issues in a cycle, in practice.
    pub(crate) issues_per_cycle: f64,
    /// Cycles from one instruction of a warp to its next.
    pub(crate) cycles_per_slot: f64,
    /// The latencies of memory, of L2, of a shuffle and of a barrier.
    pub(crate) memory_cycles: f64,
    pub(crate) cache_cycles: f64,
    pub(crate) shuffle_cycles: f64,
    pub(crate) barrier_cycles: f64,
    /// What a block's start and end add to its life.
    pub(crate) block_cycles: f64,
    /// How often an SM can start a block.
    pub(crate) cycles_per_block_start: f64,
    /// The slots that every thread spends on its indices.
    pub(crate) base_slots: f64,
    /// With one resident block, nothing else hides its loads, so this share of its compute time adds to its memory time.
    pub(crate) unhidden_compute: f64,
    /// The same share when its loop prefetches, and so hides most of its own loads.
    pub(crate) unhidden_compute_with_prefetch: f64,
    /// Unrolled code of this length outgrows the instruction cache so far that it runs at half speed.
    pub(crate) slow_code_slots: f64,
    /// The share of time added for each doubling of the warps away from that. It only breaks ties.
    pub(crate) penalty_per_warp_doubling: f64,
    /// What an iteration, a load or store, and an address of its own for each element take of a thread's slots.
    pub(crate) loop_slots: f64,
    pub(crate) access_slots: f64,
    pub(crate) address_slots: f64,
    /// The share of a wave's time that is lost while the last blocks run on a device that is half empty.
    pub(crate) tail_cost: f64,
    /// What an update of a bin in shared memory takes, and what each thread spends on clearing and flushing the bins.
    pub(crate) bin_slots: f64,
    pub(crate) flush_slots: f64,
    /// Atomics of all blocks on one place take turns, each as long as L2 takes to move this many bytes.
    pub(crate) contended_bytes: f64,
    /// What a block loses by starting with its whole cluster, and by waiting for the slowest one's loads.
    pub(crate) cluster_cycles: f64,
    /// From sending a value to another block to its being read there.
    pub(crate) send_cycles: f64,
    /// Every block of a cluster receives every warp's partials, a word at a time.
    pub(crate) cycles_per_word_sent: f64,
    /// A barrier of the whole cluster, which waits for the stores before it.
    pub(crate) cluster_barrier_cycles: f64,
    /// The share of the SMs that each doubling of a cluster leaves empty.
    pub(crate) cluster_waste: f64,
    /// What masking a window's ends costs each thread, for each access.
    pub(crate) window_slots: f64,

    // The matrix instructions
    /// The 16-bit multiply-adds that one SM sustains in a cycle, under its power limit, with `wgmma` and with `mma.sync`.
    pub(crate) wgmma_rate: f64,
    pub(crate) mma_sync_rate: f64,
    /// The share of the `f32` and of the `f64` units' peak that a tile at a time reaches.
    pub(crate) f32_share: f64,
    pub(crate) f64_share: f64,
    /// What twice as many operand elements cost in power, and the most that they can cost.
    pub(crate) operand_traffic_cost: f64,
    pub(crate) max_traffic_cost: f64,

    // The steps around dots
    /// The issue slots of a score's maximum, shift, exponential, sum and rounding in an online softmax.
    pub(crate) softmax_slots: f64,
    /// Other arithmetic between the dots of a chain takes this many times its slots, with few warps to hide its waits.
    pub(crate) chain_slot_factor: f64,
    /// Those of `mma.sync` and its `ldmatrix` for each multiply-add, where a warp has only 16 rows.
    pub(crate) mma_slots: f64,
    /// What a factor's element costs when it is loaded alone rather than as part of an aligned box.
    pub(crate) gather_slots: f64,
    /// What it costs beyond that if its address is not a step from its neighbour's.
    pub(crate) irregular_slots: f64,
    /// What an element costs `wgmma`'s epilogue where it is loaded or stored alone, in the accumulators' layout.
    pub(crate) unaligned_slots: f64,

    // Loops with dots
    /// The bytes that shared memory delivers in a cycle, and that reach it from L2.
    pub(crate) shared_bytes_per_cycle: f64,
    pub(crate) fill_bytes_per_cycle: f64,
    /// What TMA takes to fill up a row that ends before its tile does.
    pub(crate) short_row_cycles: f64,
    /// The exponentials and the like that an SM computes in a cycle.
    pub(crate) special_per_cycle: f64,
    /// The share of an overlapped epilogue that the other block of a cluster ends up waiting for.
    pub(crate) cluster_wait: f64,
    /// The bytes in flight that keep the memory busy, and what twice as many were measured to lose.
    pub(crate) enough_in_flight: f64,
    pub(crate) crowding_cost: f64,
    /// The pace of one warp through a prologue or an epilogue, with few others to hide its waits for operands and code.
    pub(crate) lone_cycles_per_slot: f64,
    /// What a step costs in barriers, and what a kernel with tensor maps costs to start.
    pub(crate) step_barrier_cycles: f64,
    pub(crate) wgmma_start_cycles: f64,
    /// What a step spends in waits and shuffles if its arithmetic and its dots need one another, and what its tile then
    /// spends before the first dot and after the last.
    pub(crate) dependent_step_cycles: f64,
    pub(crate) dependent_tile_cycles: f64,
    /// A prologue was measured not to overlap its dot. With `wgmma` a step also waits this long for the operand's registers,
    /// and with `mma.sync`, where it lies between `ldmatrix` and the dot, it takes this many times its issue slots.
    pub(crate) wgmma_prologue_cycles: f64,
    pub(crate) warp_prologue_factor: f64,
    /// What a lone block loses to its barriers where it has only two stages.
    pub(crate) two_stage_factor: f64,
    /// What memory loses if all SMs are idle for a wave, and what a jump between a factor's rows costs it, in bytes.
    pub(crate) idle_cost: f64,
    pub(crate) row_jump_bytes: f64,
    /// The time of an epilogue's loads and stores, over that of filling shared memory with as much: staged there, and not.
    pub(crate) staged_store_factor: f64,
    pub(crate) direct_store_factor: f64,
    /// What a warp loses for each register of its epilogue that it must spill.
    pub(crate) spill_cycles: f64,
}

static HOPPER: LazyLock<Calibration> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../calibration/sm_90.json")).expect("the file has every constant")
});

/// Only an H100 has been measured, so this is an estimate.
static AMPERE: LazyLock<Calibration> =
    LazyLock::new(|| Calibration { wgmma_rate: 0.0, mma_sync_rate: 900.0, ..HOPPER.clone() });

impl Calibration {
    /// That of the device's architecture, or of the nearest.
    pub fn of(device: &DeviceDescription) -> &'static Self {
        if device.platform.compute_capability() >= Some(ComputeCapability::SM_90) { &HOPPER } else { &AMPERE }
    }
}
