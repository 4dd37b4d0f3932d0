//! Schedules a whole loop as one *persistent kernel*, whose blocks go through all its steps and iterations.
//!
//! Each part of each of the loop's fusions is a *stage*, whose tiles are dealt to the blocks. What would have been the
//! boundary between two launches becomes a barrier, of as few threads as will do:
//!
//! - If the stages share a batch dimension and each block keeps to its own rows, blocks never wait for each other, and
//!   those rows stay in shared memory. This is the case of small RNNs, vmapped solvers and binary searches.
//! - Otherwise the blocks meet where one reads what another wrote: as a cluster, or as a cooperative grid.
//!
//! Every block computes scalars, such as the counter and the predicate, for itself, and keeps them in shared memory.

mod barriers;
mod cost;
mod homes;
mod tiles;

use hlofuse_hlo_ir::Module;
use hlofuse_stream_executor::DeviceDescription;

use crate::{Schedule, TiledComputation};
use tiles::Division;

/// One of the arrays that a persistent kernel reaches. No two overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// What a loop does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Work {
    /// The bytes of each buffer.
    pub sizes: Vec<u64>,
    /// Each has one part, and a buffer for each input and then each output.
    pub stages: Vec<(TiledComputation, Vec<BufferId>)>,
    /// The steps, in order.
    pub tasks: Vec<Task>,
    /// The written buffers whose values count when it starts.
    pub initial: Vec<BufferId>,
    /// Those whose values count when it ends.
    pub results: Vec<BufferId>,
}

impl Work {
    /// No work yet, on buffers of these sizes.
    pub fn new(sizes: Vec<u64>) -> Self {
        Self { sizes, stages: Vec::new(), tasks: Vec::new(), initial: Vec::new(), results: Vec::new() }
    }
}

/// One step of a persistent kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// Computes one of [`Work::stages`].
    Stage(usize),
    /// Copies a buffer.
    Copy(Transfer),
    /// Runs a loop.
    Loop {
        /// How often.
        repeat: Repeat,
        /// One iteration.
        body: Vec<Task>,
        /// Copies that would end the body, of a source that is dead afterwards. The two exchange their roles instead.
        swaps: Vec<Transfer>,
        /// Runs at the loop's end if the roles are exchanged then. Scheduling fills it in.
        restore: Vec<Task>,
    },
    /// Runs the branch that a `pred` or an `s32` picks.
    Case {
        /// Its buffer.
        selector: BufferId,
        /// The choices.
        branches: Vec<Vec<Task>>,
    },
    /// Waits. Only scheduling makes these.
    Barrier(Reach),
}

/// The two ends of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    /// What is read.
    pub from: BufferId,
    /// What is written.
    pub to: BufferId,
}

/// How often a loop runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Repeat {
    /// A known number of times.
    Times(u64),
    /// While the byte that these tasks leave in this buffer is not zero.
    While(Vec<Task>, BufferId),
}

/// Whom a barrier waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reach {
    /// The threads of the block.
    Block,
    /// All blocks.
    Blocks,
}

/// How the blocks of a persistent kernel wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Teamwork {
    /// They never do.
    Independent,
    /// They are one cluster.
    Cluster,
    /// They are a cooperative grid, of a size that only the runner knows.
    Grid,
}

/// Where a buffer is while the kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In global memory, as the kernel's argument.
    Global,
    /// Each block has all of it at this offset in its shared memory.
    Replicated(u32),
    /// Each block has its [share](Persistent::shares) of it there.
    Divided(u32),
}

/// Which block computes which tiles of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deal {
    /// Every block computes the one tile.
    Replicated,
    /// Block `b` computes this many, from `b` times as many on.
    Runs(i64),
    /// Block `b` computes every tile that is `b` modulo the number of blocks.
    InTurn,
}

/// A schedule for some [`Work`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Persistent {
    /// The blocks; for a cooperative grid, the most that are of use.
    pub blocks: u32,
    /// The warps of each.
    pub warps: u32,
    /// How they wait for each other.
    pub teamwork: Teamwork,
    /// By stage.
    pub stages: Vec<(Schedule, Deal)>,
    /// By buffer: first those of the work, and then one for each of [`originals`](Self::originals).
    pub homes: Vec<Home>,
    /// The buffers in shared memory whose global memory is read or written too.
    pub originals: Vec<BufferId>,
    /// Likewise by buffer, its bytes.
    pub sizes: Vec<u64>,
    /// Likewise, how many of its bytes each block copies, unless the size of the grid decides that.
    pub shares: Vec<Option<u64>>,
    /// Likewise, the block that has the first of those shares.
    pub first_blocks: Vec<u32>,
    /// The bytes of the buffers in shared memory.
    pub shared_bytes: u32,
    /// The work's tasks with their barriers, between those that fill and empty shared memory.
    pub tasks: Vec<Task>,
    /// The prediction, in which a loop on data runs [`ASSUMED_TRIPS`] times.
    pub time_us: f64,
}

/// How often a loop is taken to run if that depends on data.
pub const ASSUMED_TRIPS: u64 = 16;

const WARPS: [u32; 5] = [1, 2, 4, 8, 16];

/// The schedule that is predicted to be fastest, of those whose teamwork is `allowed`. `module` has the reducers.
pub fn schedule(module: &Module, work: &Work, device: &DeviceDescription, allowed: &[Teamwork]) -> Option<Persistent> {
    let divisions = Division::candidates(work, device, allowed);
    let all = divisions.into_iter().flat_map(|division| WARPS.map(|warps| (division, warps)));
    let candidates = all.filter_map(|(division, warps)| candidate(module, work, device, division, warps));
    candidates.filter(|it| allowed.contains(&it.teamwork)).min_by(|a, b| a.time_us.total_cmp(&b.time_us))
}

fn candidate(
    module: &Module,
    work: &Work,
    device: &DeviceDescription,
    division: Division,
    warps: u32,
) -> Option<Persistent> {
    let tiled = work.stages.iter().map(|(tiled, _)| division.tile(tiled, warps, device));
    let tiled: Vec<_> = tiled.collect::<Option<_>>()?;
    let (mut plan, touches) = homes::place(work, &tiled, division, warps, device);
    let blocks_meet = barriers::insert(&mut plan, &touches);
    match division {
        Division::Grid(_) => plan.teamwork = Teamwork::Grid,
        _ if blocks_meet => (plan.teamwork, plan.blocks) = (Teamwork::Cluster, plan.blocks.next_power_of_two()),
        _ => {}
    }
    plan.time_us = cost::time_us(module, work, &plan, device);
    (plan.teamwork != Teamwork::Cluster || plan.blocks <= device.max_cluster_size).then_some(plan)
}

impl Task {
    /// Each of `tasks`, and all that lie in them.
    pub fn walk(tasks: &[Self]) -> Vec<&Self> {
        let mut all = Vec::new();
        for task in tasks {
            all.push(task);
            match task {
                Self::Loop { repeat, body, restore, .. } => {
                    if let Repeat::While(condition, _) = repeat {
                        all.extend(Self::walk(condition));
                    }
                    all.extend([body, restore].into_iter().flat_map(|tasks| Self::walk(tasks)));
                }
                Self::Case { branches, .. } => all.extend(branches.iter().flat_map(|branch| Self::walk(branch))),
                Self::Stage(_) | Self::Copy(_) | Self::Barrier(_) => {}
            }
        }
        all
    }
}

impl Persistent {
    /// Copies that wait for each other are made by one block, and so are no longer than this.
    pub const COPIED_BY_A_BLOCK: u64 = 16 << 10;

    /// The schedule of a kernel that only copies: `transfers` between buffers of these sizes. A buffer that one of them
    /// writes may be part of another only if one block does them all.
    pub fn of_copies(sizes: Vec<u64>, transfers: &[Transfer], device: &DeviceDescription) -> Self {
        let largest = sizes.iter().copied().max().unwrap_or(0);
        let warps = if largest > 512 { 8 } else { 1 };
        let bytes: u64 = transfers.iter().map(|transfer| 2 * sizes[transfer.to.0]).sum();
        let (mut tasks, mut under_way) = (Vec::new(), Vec::<Transfer>::new());
        for &transfer in transfers {
            if under_way.iter().any(|it| [it.from, it.to].contains(&transfer.to) || it.to == transfer.from) {
                tasks.push(Task::Barrier(Reach::Block));
                under_way.clear();
            }
            tasks.push(Task::Copy(transfer));
            under_way.push(transfer);
        }
        // Each copy has blocks of its own if it can, so that their waits for memory overlap.
        let (mut shares, mut first_blocks) = (vec![None; sizes.len()], vec![0; sizes.len()]);
        let (is_one_block, mut blocks) = (tasks.len() > transfers.len(), 0);
        for Transfer { to, .. } in transfers {
            let wanted = sizes[to.0].div_ceil(u64::from(warps * device.warp_size) * homes::ALIGNMENT);
            let own = if is_one_block { 1 } else { wanted.clamp(1, 8 * u64::from(device.sm_count)) };
            first_blocks[to.0] = if is_one_block { 0 } else { blocks };
            (shares[to.0], blocks) = (Some(homes::even_share(sizes[to.0], own)), first_blocks[to.0] + own as u32);
        }
        Self {
            blocks,
            warps,
            teamwork: Teamwork::Independent,
            stages: Vec::new(),
            homes: vec![Home::Global; sizes.len()],
            originals: Vec::new(),
            shares,
            first_blocks,
            sizes,
            shared_bytes: 0,
            tasks,
            time_us: crate::cost::LAUNCH_US + 1e6 * bytes as f64 / device.memory_bandwidth as f64,
        }
    }

    /// The buffer of the work whose global memory `buffer` is, if it is in global memory.
    pub fn argument(&self, buffer: BufferId) -> Option<BufferId> {
        let original = buffer.0.checked_sub(self.homes.len() - self.originals.len()).map(|at| self.originals[at]);
        (self.homes[buffer.0] == Home::Global).then_some(original.unwrap_or(buffer))
    }

    /// How many bytes of a copy each block makes, unless the size of the grid decides that.
    pub fn share_of(&self, Transfer { from, to }: Transfer) -> Option<u64> {
        match (self.homes[from.0], self.homes[to.0]) {
            (_, Home::Replicated(_)) | (Home::Replicated(_), Home::Global) => Some(self.sizes[to.0]),
            _ => self.shares[to.0],
        }
    }
}

impl std::fmt::Display for Persistent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { blocks, warps, .. } = self;
        match self.teamwork {
            Teamwork::Independent if *blocks == 1 => write!(f, "one block")?,
            Teamwork::Independent => write!(f, "{blocks} independent blocks")?,
            Teamwork::Cluster => write!(f, "a cluster of {blocks} blocks")?,
            Teamwork::Grid => write!(f, "a cooperative grid of up to {blocks} blocks")?,
        }
        let meetings = Task::walk(&self.tasks).into_iter().filter(|&it| *it == Task::Barrier(Reach::Blocks)).count();
        let on_chip = self.homes.iter().filter(|&&home| home != Home::Global).count();
        write!(f, " of {warps} warp{}; stages: {}", if *warps == 1 { "" } else { "s" }, self.stages.len())?;
        write!(f, ", barriers across blocks: {meetings}, arrays in shared memory: {on_chip}")
    }
}
