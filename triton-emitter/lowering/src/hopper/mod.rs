//! Plans the kernels that multiply with Hopper's `wgmma`, fed by its tensor memory accelerator (TMA).
//!
//! Any nest of loops and dots is taken. Blocks are persistent: block `b` of `g` does the tiles of program ids `b`,
//! `b + g`, `b + 2g` and so on. Its warps have two roles, which meet only at the mbarriers of rings of stages:
//!
//! ```text
//!   producers (one thread for each ring)   consumers (teams of one or two warpgroups)
//!     run the loops and the addresses        run everything else
//!     wait until a stage is empty
//!     TMA each of its tiles into it ------->   wait until the stage is full, and start the dots
//!                                 <---------   release the stage when they are done
//!                                              stmatrix the results to staging, and TMA from there
//! ```
//!
//! The rings run on across tiles, so the next tile's operands arrive during an epilogue. A *team* is the `num_warps`
//! warps that hold one tile's sums. In a cluster of two, each block loads half of every right operand and TMA delivers
//! it to both.
//!
//! Shared memory holds the rings, each warpgroup's staging buffers, the mbarriers, and each team's scratch, in that order.

mod dot;
mod overlap;
mod rings;
mod rounds;
mod steps;
mod stores;
mod team;
mod tile;

use hlofuse_stream_executor::DeviceDescription;
use hlofuse_stream_executor::mma::{EQUAL_REGISTERS, TILE_ALIGNMENT, WARPGROUP_WARPS};
use hlofuse_stream_executor::program::TensorMap;
use rustc_hash::FxHashMap;

pub(crate) use dot::{Dot, Fragment, SharedOperand, columns_of};
pub(crate) use rings::{Ring, Slot};
pub(crate) use rounds::Rounds;
pub(crate) use steps::{Issue, Loop, Step};
pub(crate) use stores::StagedStore;
pub(crate) use team::{Team, Tile};
pub(crate) use tile::{Image, Tensor};

use crate::tt::Value;
use crate::tt::ir::Op;
use crate::{Options, Refusal};

pub(crate) const WARP_THREADS: u32 = 32;
pub(crate) const GROUP_THREADS: u32 = WARPGROUP_WARPS * WARP_THREADS;
pub(crate) const MBARRIER_BYTES: u32 = 8;
/// Each thread's registers at the launch of two blocks of two warpgroups for each SM.
const HALF_SM_REGISTERS: u32 = 128;

/// The operation that gives each value.
pub(crate) type Definitions<'f> = FxHashMap<Value, &'f Op>;

/// How a kernel is launched, what lies where in its shared memory, and what its consumers do.
pub(crate) struct Pipeline<'a> {
    pub team: &'a Team<'a>,
    pub tiles: u32,
    pub grid: u32,
    pub cluster_size: u32,
    pub rings: Vec<Ring>,
    /// By tile.
    pub slots: Vec<Slot>,
    pub ring_bytes: u32,
    pub stores: Vec<StagedStore<'a>>,
    /// Staging buffers for each warpgroup, and the size of one.
    pub buffers: u32,
    pub buffer_bytes: u32,
    /// For each team's ordinary code.
    pub scratch_bytes: u32,
    pub steps: Vec<Step<'a>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        team: &'a Team<'a>,
        device: &DeviceDescription,
        options: &Options,
        scratch_bytes: u32,
    ) -> Result<Self, Refusal> {
        let (tiles, cluster_size, roles) = (options.grid_size.unwrap_or(1), options.num_ctas, team.roles);
        let (rings, slots) = rings::assign(team, options)?;
        // Blocks and teams that share a ring must agree on where each tile's stages are.
        let is_regular = rings.iter().all(|ring| ring.fills.is_some());
        let fills_clusters = tiles.is_multiple_of(cluster_size) && device.sm_count >= cluster_size;
        if !fills_clusters || (!is_regular && cluster_size * roles.teams > 1) {
            return Err(Refusal::Irregular);
        }
        let ring_bytes =
            rings.iter().map(|ring| ring.stage_bytes.saturating_mul(ring.stages)).fold(0, u32::saturating_add);
        let grid = tiles.min(roles.blocks_per_sm * (device.sm_count - device.sm_count % cluster_size));
        let (stores, steps, [buffers, buffer_bytes]) = Default::default();
        let mut pipeline = Self {
            team,
            tiles,
            grid,
            cluster_size,
            rings,
            slots,
            ring_bytes,
            stores,
            buffers,
            buffer_bytes,
            scratch_bytes,
            steps,
        };

        let room = roles.shared_limit(device).saturating_sub(pipeline.shared_bytes()) / pipeline.groups();
        pipeline.stores = StagedStore::all(team, room);
        let largest = pipeline.stores.iter().map(|store| store.image.bytes()).max();
        pipeline.buffer_bytes = largest.unwrap_or(1).next_multiple_of(TILE_ALIGNMENT);
        let pieces: usize = pipeline.stores.iter().map(|store| store.pieces.len()).sum();
        pipeline.buffers = (room / pipeline.buffer_bytes).min(pieces as u32);
        let placed = (&pipeline.rings[..], &pipeline.slots[..]);
        pipeline.steps = steps::Planner::plan(team, placed, &pipeline.stores, options.num_stages);
        // The branches of the rounds must not pass anything through scratch.
        if scratch_bytes == 0 {
            rounds::roll_epilogue(team, &pipeline.stores, &mut pipeline.steps);
        }
        Ok(pipeline)
    }

    /// The consumers' warpgroups. The producers follow them.
    pub fn groups(&self) -> u32 {
        self.team.roles.teams * self.team.groups
    }

    /// Registers move only between whole warpgroups. Without that, two blocks on an SM have room for two warps each.
    pub fn producer_warps(&self) -> u32 {
        match self.team.roles {
            _ if self.moves_registers() => WARPGROUP_WARPS,
            roles => (self.rings.len() as u32).clamp(1, WARPGROUP_WARPS / roles.blocks_per_sm),
        }
    }

    /// A lone warpgroup has all the registers that a thread can address anyway.
    pub fn moves_registers(&self) -> bool {
        self.team.roles.moves_registers && self.groups() * self.team.roles.blocks_per_sm > 1
    }

    pub fn threads(&self) -> u32 {
        self.groups() * GROUP_THREADS + self.producer_warps() * WARP_THREADS
    }

    pub fn staging_start(&self) -> u32 {
        self.ring_bytes
    }

    /// Where a ring's mbarriers start: a full and an empty one for each stage. Those of the two turns follow the last.
    pub fn mbarriers_start(&self, ring: usize) -> u32 {
        let before: u32 = self.rings[..ring].iter().map(|ring| 2 * ring.stages * MBARRIER_BYTES).sum();
        self.staging_start().saturating_add(self.groups() * self.buffers * self.buffer_bytes + before)
    }

    /// It is aligned, so that the scratch keeps its banks.
    pub fn scratch_start(&self) -> u32 {
        (self.mbarriers_start(self.rings.len()).min(1 << 30) + 2 * MBARRIER_BYTES).next_multiple_of(128)
    }

    pub fn shared_bytes(&self) -> u32 {
        self.scratch_start().saturating_add(self.team.roles.teams * self.scratch_bytes)
    }

    /// Those of the tiles, then those of the staged stores.
    pub fn tensor_maps(&self) -> Vec<TensorMap> {
        let loads = self.team.tiles.iter().zip(&self.slots).enumerate().map(|(number, (tile, slot))| {
            let mut map = tile.tensor.map(&slot.image);
            let is_multiplied = self.team.dots.iter().flat_map(Dot::tiles).any(|own| own == number);
            map.rounds_to_tf32 = is_multiplied && slot.image.element_bytes == 4;
            map
        });
        loads.chain(self.stores.iter().map(|store| store.tensor.map(&store.image))).collect()
    }

    pub fn nvvm_annotations(&self) -> Vec<(String, u32)> {
        let blocks = self.team.roles.blocks_per_sm;
        let mut annotations = vec![("reqntid".into(), self.threads()), ("minctasm".into(), blocks)];
        let at_launch = if blocks == 1 { EQUAL_REGISTERS } else { HALF_SM_REGISTERS };
        annotations.extend(self.moves_registers().then(|| ("maxnreg".into(), at_launch)));
        annotations
    }
}
