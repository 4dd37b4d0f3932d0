//! A loaded program with memory of its own, for any number of ranks, which takes and gives host tensors.

use std::fmt;
use std::sync::Arc;

use crate::backend::Session;
use crate::device::Image;
#[cfg(feature = "simulator")]
use crate::host;
use crate::program::{AllocationId, AllocationKind, BufferSlice, Leaf, Signature, Thunk};
use crate::ranks::Signals;
use crate::{Device, Error, Handlers, Measurement, Placement, Platform, Program, cuda, layout};

impl Device {
    /// Verifies `program`, loads its code and allocates all the memory that its runs use.
    ///
    /// A program is native code, and runs with the rights of this process: load only programs that you trust.
    pub fn load(&self, program: &Program) -> Result<Executable, Error> {
        self.load_with(program, &Handlers::default())
    }

    /// As [`Self::load`], for a program with custom calls.
    pub fn load_with(&self, program: &Program, handlers: &Handlers) -> Result<Executable, Error> {
        self.load_at(program, handlers, None)
    }

    /// With `addresses`, the allocations of the only rank are there, in memory that outlives the executable.
    pub(crate) fn load_at(
        &self,
        program: &Program,
        handlers: &Handlers,
        addresses: Option<Vec<u64>>,
    ) -> Result<Executable, Error> {
        let thunks: Arc<[Thunk]> = program.thunks.as_slice().into();
        let mut backend = self.start(program, &thunks, handlers, addresses)?;
        let firsts = (0..self.local_ranks().len() as u32).map(|rank| rank * program.allocations.len() as u32);
        let mut signature = Signature::default();
        for first in firsts {
            for (id, allocation) in (first..).zip(&program.allocations) {
                if let AllocationKind::Constant(bytes) = &allocation.kind {
                    backend
                        .write(BufferSlice { allocation: AllocationId(id), offset: 0, size: allocation.size }, bytes)?;
                }
            }
            let own = |leaf: &Leaf| Leaf { slice: leaf.slice.renumbered(first), ..leaf.clone() };
            signature.arguments.extend(program.signature.arguments.iter().map(own));
            signature.results.extend(program.signature.results.iter().map(own));
        }
        let signals = Signals::new(program, self.team());
        signals.reset(backend.as_mut())?;
        let is_set = signature.arguments.iter().map(|leaf| leaf.slice.size == 0).collect();
        let platform = self.description().platform.clone();
        Ok(Executable { backend, platform, signature, thunks, is_set, signals })
    }

    fn start(
        &self,
        program: &Program,
        thunks: &Arc<[Thunk]>,
        handlers: &Handlers,
        addresses: Option<Vec<u64>>,
    ) -> Result<Box<dyn Session>, Error> {
        let device = self.description();
        let team = self.team();
        Ok(match self.admit(program)? {
            #[cfg(feature = "simulator")]
            Image::Host(object) => {
                let loaded = host::Loaded::new(device, program, object, handlers)?;
                match (team.size, addresses) {
                    (1, Some(addresses)) => Box::new(host::Bound::at(&loaded, addresses)),
                    (1, None) => Box::new(host::Bound::new(loaded, program)?),
                    _ => Box::new(host::Ranks::new(&loaded, program, team)?),
                }
            }
            Image::Cuda(gpu, modules) => match (team.size, &team.placement) {
                (1, _) => {
                    let loaded = cuda::Loaded::new(&gpu, device, program, modules, handlers)?;
                    Box::new(cuda::Resident::alone(loaded, program, thunks, addresses)?)
                }
                (ranks, Placement::Together) => {
                    Box::new(cuda::Resident::shared(&gpu, device, (program, modules), thunks, handlers, ranks)?)
                }
                _ => Box::new(cuda::GpuPerRank::new(gpu.ordinal(), (program, modules), thunks, handlers, team)?),
            },
        })
    }
}

/// What the driver's assembler made of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelResources {
    /// The kernel's entry point.
    pub entry: String,
    /// 32-bit registers for each thread.
    pub registers: u32,
    /// Bytes of local memory for each thread: spilled registers and any stack.
    pub spill_bytes: u32,
    /// How many of its blocks fit on one SM at a time.
    pub blocks_per_sm: u32,
}

/// A program with its code loaded and its memory allocated.
///
/// Arguments and results cross as *host tensors*: little-endian elements in row-major order, whatever their layout
/// on the device. A type under 8 bits takes a byte for each element. In a result, signed integers are sign-extended
/// and other types zero-extended; of an argument, only each byte's low bits are read.
///
/// An argument stays set from run to run, unless it is donated: a run overwrites a donated argument, so set it again
/// before the next run, and read the results first, since they may lie in its memory.
///
/// With several local ranks, the arguments are those of the first, then those of the next, and so are the results.
pub struct Executable {
    pub(crate) backend: Box<dyn Session>,
    platform: Platform,
    signature: Signature,
    pub(crate) thunks: Arc<[Thunk]>,
    is_set: Vec<bool>,
    signals: Signals,
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executable")
            .field("platform", &self.platform)
            .field("signature", &self.signature)
            .finish_non_exhaustive()
    }
}

fn leaf<'a>(leaves: &'a [Leaf], kind: &'static str, index: usize) -> Result<&'a Leaf, Error> {
    leaves.get(index).ok_or(Error::NoSuchLeaf { kind, index, count: leaves.len() })
}

impl Executable {
    /// The program's arguments and results, once for each local rank.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Copies a host tensor to the device as argument `index`.
    pub fn set_argument(&mut self, index: usize, tensor: &[u8]) -> Result<(), Error> {
        let leaf = leaf(&self.signature.arguments, "argument", index)?;
        let (expected, given) = (leaf.host_bytes(), tensor.len() as u64);
        if expected != given {
            return Err(Error::ArgumentSize { index, shape: leaf.to_string(), expected, given });
        }
        self.backend.write(leaf.slice, &layout::to_device(leaf, tensor))?;
        self.is_set[index] = true;
        Ok(())
    }

    /// Runs the program once and waits for it to end.
    pub fn run(&mut self) -> Result<(), Error> {
        self.check_arguments()?;
        let outcome = self.backend.run(&self.thunks);
        self.signals.judge(self.backend.as_mut(), outcome)
    }

    /// Copies result `index` of the last run from the device, as a host tensor.
    pub fn result(&mut self, index: usize) -> Result<Vec<u8>, Error> {
        let leaf = leaf(&self.signature.results, "result", index)?;
        Ok(layout::to_host(leaf, self.backend.read(leaf.slice)?))
    }

    /// Sets every argument, runs once, and returns every result.
    pub fn call(&mut self, arguments: &[impl AsRef<[u8]>]) -> Result<Vec<Vec<u8>>, Error> {
        if arguments.len() < self.signature.arguments.len() {
            return Err(Error::MissingArgument(arguments.len()));
        }
        for (index, tensor) in arguments.iter().enumerate() {
            self.set_argument(index, tensor.as_ref())?;
        }
        self.run()?;
        (0..self.signature.results.len()).map(|index| self.result(index)).collect()
    }

    /// Runs the program many times with the arguments that are set, and says how long a run takes.
    ///
    /// CUPTI sees all the work that this process gives a GPU. If other kernels run meanwhile, or records are lost, the
    /// time comes from [`Timer::Events`](crate::Timer::Events) instead; other copies and fills are counted too.
    /// While it traces, other threads wait to load or run what has a CUDA graph on this GPU.
    pub fn measure(&mut self) -> Result<Measurement, Error> {
        self.check_arguments()?;
        let outcome = self.backend.measure(&self.thunks);
        self.signals.judge(self.backend.as_mut(), outcome)
    }

    /// On CUDA, one entry for each of [`Program::kernels`]. The host platform has none.
    pub fn kernel_resources(&self) -> &[KernelResources] {
        self.backend.kernel_resources()
    }

    /// Where the arguments go, for a caller who sets them all before each run.
    pub(crate) fn argument_addresses(&mut self) -> Vec<u64> {
        self.is_set.fill(true);
        self.signature.arguments.iter().map(|leaf| self.backend.device_address(leaf.slice)).collect()
    }

    fn check_arguments(&self) -> Result<(), Error> {
        self.is_set.iter().position(|&is_set| !is_set).map_or(Ok(()), |index| Err(Error::MissingArgument(index)))
    }
}
