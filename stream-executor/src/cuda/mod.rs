//! The CUDA platform, on the driver that cudarc loads at run time.
//!
//! A [`Loaded`] program holds code and no address. A `Run` joins it to addresses and a stream, and queues `Step`s, either
//! one by one or through the program's [`Graphs`]. A [`Resident`] is a loaded program with memory and a stream of its own.
//!
//! It uses cudarc's thin layer. The safe layer tracks each buffer with events, and has no cluster launches.

mod alarm;
mod branches;
mod capture;
mod cluster;
mod collective;
mod combine;
mod communicator;
mod conditional;
mod cublaslt;
mod cupti;
mod driver;
mod function;
mod gate;
mod gemm;
mod gpu;
mod graph;
mod image;
mod loaded;
mod member;
mod nccl;
mod own_gpu;
mod plan;
mod pool;
mod resident;
mod routines;
mod run;
mod segments;
mod shared;
mod staging;
mod steering;
mod step;
mod stream;
mod tensor_map;
mod timing;

use std::sync::Arc;

pub(crate) use alarm::side_by_side;
pub(crate) use cublaslt::location as cublaslt_location;
pub(crate) use cupti::location as cupti_location;
pub(crate) use driver::{describe, driver_version, gpu_count};
pub(crate) use gpu::Gpu;
pub(crate) use loaded::Loaded;
pub(crate) use member::Member;
pub(crate) use nccl::location as nccl_location;
pub(crate) use own_gpu::{Connection, GpuPerRank, have_nvlink, join_as_peers};
pub(crate) use resident::Resident;
pub(crate) use routines::{ROUTINE_LIBRARIES, routine_handler};
pub(crate) use segments::Graphs;
pub(crate) use stream::{Marker, Stream};

use crate::program::Thunk;
use communicator::Communicators;
use plan::Order;
use steering::Steering;

/// Which ranks a GPU has.
enum LocalRanks {
    /// The program has one rank.
    Single,
    /// All the ranks share this GPU.
    Shared(shared::Sharing),
    /// This GPU has one rank of several.
    OwnGpu(own_gpu::OwnGpu),
}

impl LocalRanks {
    fn communicators(&self) -> Option<&Communicators> {
        if let Self::OwnGpu(own_gpu) = self { own_gpu.communicators.get().map(Arc::as_ref) } else { None }
    }

    /// The graphs of these ranks, on memory that stays where it is.
    fn graphs(&self, thunks: &Arc<[Thunk]>, order: Order, steering: Steering) -> Graphs {
        // With several ranks the host steers, so that no loop spins on what a lost peer never sent.
        let steered_by_host = |ranks| Graphs::in_one(thunks, ranks, order, Steering::Host);
        match self {
            Self::Single => Graphs::in_one(thunks, 0..1, order, steering),
            Self::Shared(sharing) => steered_by_host(0..sharing.ranks),
            Self::OwnGpu(own_gpu) => steered_by_host(own_gpu.rank..own_gpu.rank + 1),
        }
    }
}
