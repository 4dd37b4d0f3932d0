//! What can go wrong in opening a device and in loading or running a program.

use std::time::Duration;

#[cfg(feature = "simulator")]
use crate::host::Fault;
use crate::program::VerifyError;
use crate::{ComputeCapability, CudaVersion, HandlerError, Placement, Platform};

const COMPILE_AGAIN: &str = "compile for this device, as `--target native` does";

/// Why CUDA cannot be used on this machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaUnavailable {
    /// The driver's library is not installed, or not on the loader's path.
    #[error("the NVIDIA driver (libcuda.so.1) was not found")]
    NoDriver,
    /// The driver lacks functions that the runner calls.
    #[error("the NVIDIA driver supports CUDA {version}, and {} or later is needed", CudaVersion::OLDEST.least_driver())]
    OldDriver {
        /// The newest CUDA that it supports.
        version: CudaVersion,
    },
    /// The driver is installed, but failed to start.
    #[error("the NVIDIA driver did not start: {0}")]
    DriverFailed(String),
    /// The driver sees fewer GPUs than were asked for.
    #[error("there is no GPU {ordinal}: the NVIDIA driver sees {count}")]
    NoGpu {
        /// The GPU asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },
    /// No kernel runs on this GPU.
    #[error("{name} is {capability}, and kernels need sm_80 or later")]
    OldGpu {
        /// The product name.
        name: String,
        /// Its generation.
        capability: ComputeCapability,
    },
}

/// A failure of the runner.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This machine cannot run CUDA.
    #[error("CUDA is not available: {0}")]
    CudaUnavailable(CudaUnavailable),

    /// The program is for another kind of device.
    #[error("the program was compiled for {target} and cannot run on {device}")]
    WrongTarget {
        /// What the program is for.
        target: Platform,
        /// What it was loaded on.
        device: Platform,
    },
    /// A kernel has instructions that this GPU lacks.
    #[error("kernel `{kernel}` is code for {architecture}, which does not run on {device}; {COMPILE_AGAIN}")]
    WrongArchitecture {
        /// The kernel's entry point.
        kernel: String,
        /// The target of its PTX, such as `sm_90a`, or the program's if it has only a cubin.
        architecture: String,
        /// What it was loaded on.
        device: Platform,
    },
    /// A kernel's PTX is newer than the driver, which cannot take a cubin in its place.
    #[error("kernel `{kernel}` needs {} or later, and this driver supports CUDA {driver}", .needed.least_driver())]
    NeedsNewerDriver {
        /// The kernel's entry point.
        kernel: String,
        /// The first release that reads its PTX.
        needed: CudaVersion,
        /// The newest that the driver supports.
        driver: CudaVersion,
    },
    /// A kernel or launch asks for more than the device has.
    #[error("kernel `{kernel}` needs {needed} {resource}, and the device allows {limit}; {COMPILE_AGAIN}")]
    ExceedsLimit {
        /// The kernel's entry point.
        kernel: String,
        /// What it needs too much of.
        resource: &'static str,
        /// How much it needs.
        needed: u32,
        /// How much there is.
        limit: u32,
    },
    /// The program does not fit in the device's memory.
    #[error("the program needs {} of device memory, and {} is free", size(*.needed), size(*.free))]
    OutOfMemory {
        /// The bytes that it needs.
        needed: u64,
        /// The bytes that are free.
        free: u64,
    },

    /// The program has a library product, and the library is not installed.
    #[error(
        "`{thunk}` needs cuBLASLt: {cause}; install cuBLAS 12 or 13 (it is in the CUDA toolkit), set \
         HLOFUSE_CUBLASLT to the path of libcublasLt.so, or compile with `--library-calls never`"
    )]
    NoCublasLt {
        /// A thunk that needs it.
        thunk: String,
        /// Where it was looked for, or why it did not load.
        cause: String,
    },
    /// cuBLASLt cannot compute a product on this GPU.
    #[error("cuBLASLt refused `{thunk}` ({product}): {cause}; compile with `--library-calls never`")]
    ProductRefused {
        /// The thunk.
        thunk: String,
        /// Its types, sizes and epilogue.
        product: String,
        /// What the library said.
        cause: String,
    },

    /// The program is for another number of ranks than the device stands for.
    #[error("the program is for {expected} ranks and was given {given}; run it with `--replicas {expected}`")]
    WrongRanks {
        /// What the program is for.
        expected: u32,
        /// What the device stands for.
        given: u32,
    },
    /// The caller asked for ranks that cannot be.
    #[error("cannot set up the ranks: {0}")]
    BadRanks(String),
    /// A kernel of the program reaches the memory of other ranks, which is out of its reach.
    #[error("`{thunk}` needs peer access, and the ranks are {placement}; compile with `--collectives nccl`")]
    NoPeerAccess {
        /// A thunk that needs it.
        thunk: String,
        /// Where the ranks are.
        placement: Placement,
    },
    /// The program has a collective between GPUs, and the library is not installed.
    #[error(
        "`{thunk}` needs NCCL: {cause}; install NCCL 2.18 or later, or set HLOFUSE_NCCL to the path of libnccl.so.2"
    )]
    NoNccl {
        /// A thunk that needs it.
        thunk: String,
        /// Where it was looked for, or why it did not load.
        cause: String,
    },
    /// A kernel, or a process that was starting, gave up on another rank. The results mean nothing.
    #[error("timeout: rank {missing} was missing, and rank {rank} gave up on it after {waited:?}")]
    Timeout {
        /// A rank that waited.
        rank: u32,
        /// The rank that did not come.
        missing: u32,
        /// The limit.
        waited: Duration,
    },
    /// A rank failed, or gave up on the others. NCCL has been aborted on all ranks of this process, for good.
    #[error("rank {rank} ended the run: {cause}")]
    RankFailed {
        /// The first rank of this process to know.
        rank: u32,
        /// What it met.
        cause: String,
    },
    /// Rank 0 is waiting for other processes than this one.
    #[error("rank 0 at {address} turned this process away: {reason}")]
    TurnedAway {
        /// The rendezvous.
        address: String,
        /// Why.
        reason: &'static str,
    },
    /// Control flow took a member of a collective's group another way.
    #[error("rank {rank} waits in `{thunk}` for rank {missing}, which never gets there")]
    MissingRank {
        /// The collective.
        thunk: String,
        /// A rank that waits.
        rank: u32,
        /// The rank that it waits for.
        missing: u32,
    },

    /// The caller registered two handlers under this name.
    #[error("a custom-call handler named `{0}` is registered already")]
    DuplicateHandler(String),
    /// The caller gave no handler for one of the program's custom calls.
    #[error("`{thunk}` calls `{target}`, which has no handler")]
    UnknownHandler {
        /// The thunk.
        thunk: String,
        /// The name that it calls.
        target: String,
    },
    /// A custom call's handler failed.
    #[error("the handler of `{target}` failed in `{thunk}`")]
    Handler {
        /// The thunk.
        thunk: String,
        /// The name that it calls.
        target: String,
        /// What the handler said.
        source: HandlerError,
    },

    /// The caller named an argument or result that the signature lacks.
    #[error("the program has no {kind} {index}: it has {count}")]
    NoSuchLeaf {
        /// `argument` or `result`.
        kind: &'static str,
        /// The index asked for.
        index: usize,
        /// How many there are.
        count: usize,
    },
    /// The caller's bytes do not have the argument's length.
    #[error("argument {index} is {shape}, which takes {expected} bytes, not {given}")]
    ArgumentSize {
        /// The argument.
        index: usize,
        /// Its type and dimensions.
        shape: String,
        /// The length that it needs.
        expected: u64,
        /// The length given.
        given: u64,
    },
    /// The caller's own buffers do not suit the program.
    #[error("cannot use these buffers: {0}")]
    BadBuffers(String),
    /// The caller started a run before setting this argument.
    #[error("argument {0} has not been set")]
    MissingArgument(usize),

    /// The program is damaged, or its compiler has a bug.
    #[error(transparent)]
    InvalidProgram(#[from] VerifyError),
    /// The driver or the system's loader refused the program's code.
    #[error("cannot load {what}: {log}")]
    BadCode {
        /// The kernel or shared object.
        what: String,
        /// What the loader said.
        log: String,
    },
    /// The host platform caught a kernel breaking a rule, which is a bug of its compiler.
    #[cfg(feature = "simulator")]
    #[error(transparent)]
    Fault(#[from] Box<Fault>),

    /// The driver lets nobody wait for a whole GPU during a capture. The wait may be tried again.
    #[error("cannot wait for the GPU while one of its streams is being captured")]
    Capturing,
    /// The driver or the operating system failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What the runner was doing.
        action: String,
        /// What the system said.
        cause: String,
    },
}

// Written out, because a derived one would make the cause a source too, and reports would print it twice.
impl From<CudaUnavailable> for Error {
    fn from(cause: CudaUnavailable) -> Self {
        Self::CudaUnavailable(cause)
    }
}

impl Error {
    pub(crate) fn system(action: impl ToString, cause: impl ToString) -> Self {
        Self::System { action: action.to_string(), cause: cause.to_string() }
    }
}

fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// What `dlopen` or `dlsym` said, which libloading keeps in the error's source.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}
