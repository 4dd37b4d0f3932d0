//! Opening a device, and deciding whether it can run a program.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

#[cfg(feature = "simulator")]
use crate::ComputeCapability;
use crate::pool::Pool;
use crate::program::{Code, CudaModule, Kernel, ThunkKind};
use crate::ranks::Team;
use crate::sync::get_or_try_init;
use crate::{DeviceDescription, Error, MemoryStatistics, Placement, Program, RankOptions, Stream, cuda};

/// Each takes memory for the whole program, and some take a thread.
pub(crate) const MAX_LOCAL_RANKS: u32 = 256;

impl DeviceDescription {
    /// Reads the description of the GPU with this index. It keeps neither a context nor any memory there.
    pub fn of_gpu(ordinal: usize) -> Result<Self, Error> {
        cuda::describe(ordinal)
    }
}

/// An open GPU, or the host platform. It stands for one rank until it is given more. Clones share a memory pool.
#[derive(Clone, Debug)]
pub struct Device {
    description: DeviceDescription,
    pool: Arc<Pool>,
    loading_stream: Arc<OnceLock<Stream>>,
    team: Team,
}

impl Device {
    /// Opens the GPU with this index. Without a driver or such a GPU the error is [`Error::CudaUnavailable`].
    ///
    /// The runner uses the GPU's primary context, which it keeps until the process ends.
    pub fn cuda(ordinal: usize) -> Result<Self, Error> {
        let (gpu, description) = cuda::Gpu::open(ordinal)?;
        Ok(Self::new(description, Some(gpu)))
    }

    /// How many GPUs the driver sees.
    pub fn gpu_count() -> Result<usize, Error> {
        Ok(cuda::gpu_count()?)
    }

    /// The host platform, modelling an H100.
    #[cfg(feature = "simulator")]
    pub fn host() -> Self {
        Self::host_modelling(ComputeCapability::SM_90)
    }

    /// The host platform, with the limits of a GPU of `capability`.
    #[cfg(feature = "simulator")]
    pub fn host_modelling(capability: ComputeCapability) -> Self {
        Self::new(DeviceDescription::host_modelling(capability), None)
    }

    fn new(description: DeviceDescription, gpu: Option<Arc<cuda::Gpu>>) -> Self {
        let pool = Pool::new(gpu, description.memory_bytes);
        Self { description, pool, loading_stream: Arc::default(), team: Team::of_one() }
    }

    /// Stands for `ranks` ranks in this process. If there are that many GPUs from this one on, each rank gets its own.
    /// Otherwise they all share this device.
    pub fn with_ranks(self, ranks: u32, options: RankOptions) -> Result<Self, Error> {
        if !(1..=MAX_LOCAL_RANKS).contains(&ranks) {
            return Err(Error::BadRanks(format!("one process runs from 1 to {MAX_LOCAL_RANKS}, not {ranks}")));
        }
        let team = match self.ordinal() {
            Some(first) if ranks > 1 && !options.share_gpu && first + ranks as usize <= cuda::gpu_count()? => {
                Team::on_gpus(&Vec::from_iter(first..first + ranks as usize), options)?
            }
            _ => Team { size: ranks, options, ..Team::of_one() },
        };
        Ok(Self { team, ..self })
    }

    /// Stands for rank `rank` of `ranks`, each of which is a process with a GPU. They meet through NCCL.
    ///
    /// Loading a program that has collectives waits for all of them to load it. Until then rank 0 listens at
    /// the port of `rendezvous`, a `host:port`, and admits only those with its program and [`RankOptions::secret`].
    pub fn as_rank(self, rank: u32, ranks: u32, rendezvous: &str, options: RankOptions) -> Result<Self, Error> {
        if self.pool.gpu().is_none() {
            return Err(Error::BadRanks("ranks in several processes need CUDA".into()));
        }
        if rank >= ranks {
            return Err(Error::BadRanks(format!("there is no rank {rank} among {ranks}")));
        }
        let placement = Placement::OwnProcesses { rank, rendezvous: rendezvous.into() };
        Ok(Self { team: Team { size: ranks, placement, options, ..Team::of_one() }, ..self })
    }

    /// The same device, standing for one rank.
    pub(crate) fn alone(&self) -> Self {
        Self { team: Team::of_one(), ..self.clone() }
    }

    /// The same device, as one of a team whose other members are other devices.
    pub(crate) fn in_team(&self, team: &Team) -> Self {
        Self { team: team.clone(), ..self.clone() }
    }

    /// The index of its GPU. The host platform has none.
    pub fn ordinal(&self) -> Option<usize> {
        self.pool.gpu().map(|gpu| gpu.ordinal())
    }

    /// Whether all-reduces in kernels are the better choice for its ranks: on one device, or over NVLink.
    pub fn suits_joint_launches(&self) -> bool {
        self.team.suits_joint_launches()
    }

    /// Where its ranks are.
    pub fn placement(&self) -> &Placement {
        &self.team.placement
    }

    /// The ranks that run in this process.
    pub fn local_ranks(&self) -> Range<u32> {
        self.team.local()
    }

    /// What to compile for.
    pub fn description(&self) -> &DeviceDescription {
        &self.description
    }

    /// A new queue of work.
    pub fn new_stream(&self) -> Result<Stream, Error> {
        Stream::new(&self.pool)
    }

    /// Waits for all the work in the GPU's context, that of other libraries too. It does not wait for the simulator.
    /// After a second of unbroken captures, it gives [`Error::Capturing`].
    pub fn synchronize(&self) -> Result<(), Error> {
        self.pool.gpu().map_or(Ok(()), |gpu| gpu.synchronize())
    }

    /// How its memory pool is used.
    pub fn memory_statistics(&self) -> MemoryStatistics {
        self.pool.statistics()
    }

    /// Gives the driver what the pool holds and does not use, for other libraries and processes. It may wait for queued
    /// work. The pool does this by itself before it reports [`Error::OutOfMemory`].
    pub fn release_unused_memory(&self) -> Result<(), Error> {
        self.pool.gpu().map_or(Ok(()), |gpu| gpu.release_unused_memory())
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(crate) fn team(&self) -> &Team {
        &self.team
    }

    /// The stream that takes constants to the device, so that loading waits for no run.
    pub(crate) fn loading_stream(&self) -> Result<&Stream, Error> {
        get_or_try_init(&self.loading_stream, || self.new_stream())
    }

    /// The code of `program`, if that is valid and suits this device and its ranks.
    pub(crate) fn admit<'a>(&self, program: &'a Program) -> Result<Image<'a>, Error> {
        program.verify()?;
        self.check_ranks(program)?;
        let image = match (&program.code, self.pool.gpu()) {
            #[cfg(feature = "simulator")]
            (Code::Host(object), None) => Image::Host(object),
            (Code::Cuda(modules), Some(gpu)) => Image::Cuda(gpu.clone(), modules),
            _ => {
                let device = self.description.platform.clone();
                return Err(Error::WrongTarget { target: program.target.clone(), device });
            }
        };
        self.check_limits(program).map(|()| image)
    }

    fn check_ranks(&self, program: &Program) -> Result<(), Error> {
        let Team { size: given, ref placement, .. } = self.team;
        if let Some(expected) = program.ranks.filter(|&expected| expected != given) {
            return Err(Error::WrongRanks { expected, given });
        }
        match program.all_thunks().into_iter().find(|thunk| matches!(thunk.kind, ThunkKind::JointLaunch(_))) {
            Some(thunk) if !placement.allows_joint_launches() => {
                Err(Error::NoPeerAccess { thunk: thunk.name.clone(), placement: placement.clone() })
            }
            _ => Ok(()),
        }
    }

    fn check_limits(&self, program: &Program) -> Result<(), Error> {
        let device = &self.description;
        let within = |kernel: &Kernel, resource, needed, limit| match needed <= limit {
            true => Ok(()),
            false => Err(Error::ExceedsLimit { kernel: kernel.entry.clone(), resource, needed, limit }),
        };
        for kernel in &program.kernels {
            within(kernel, "threads in a block", kernel.threads_per_block, device.max_threads_per_block)?;
            within(kernel, "bytes of shared memory", kernel.shared_bytes, device.max_shared_bytes_per_block)?;
            within(kernel, "blocks in a cluster", kernel.cluster_size, device.max_non_portable_cluster_size())?;
        }
        for thunk in program.all_thunks() {
            let ThunkKind::Launch(launch) = &thunk.kind else { continue };
            within(&program.kernels[launch.kernel.0 as usize], "blocks", launch.grid, device.max_grid[0])?;
        }
        Ok(())
    }
}

/// A program's code, with what loads it.
pub(crate) enum Image<'a> {
    #[cfg(feature = "simulator")]
    Host(&'a [u8]),
    Cuda(Arc<cuda::Gpu>, &'a [CudaModule]),
}
