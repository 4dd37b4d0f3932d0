//! Custom calls: steps of a run that the caller's own code carries out.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::builtin::Builtin;
use crate::program::{BufferSlice, CustomCall, Leaf, ThunkKind};
use crate::{DeviceDescription, Error, Program, cuda};

/// Why a handler failed.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// The code behind a custom call's target.
pub trait CustomCallHandler: Send + Sync {
    /// Called for each call when a program is loaded, on CUDA with the GPU's context current. This is the place to
    /// refuse a call's shapes or attributes, to load code and to allocate.
    fn prepare(&self, _call: &CustomCall, _device: &DeviceDescription) -> Result<(), HandlerError> {
        Ok(())
    }

    /// On the host platform, does the call's work. On CUDA, queues it on [`CallFrame::stream`].
    ///
    /// The stream is usually being captured into a graph, which later runs replay without calling this again unless the
    /// call's buffers have moved. So a handler must not wait for the device, allocate on it or load a program, and must
    /// queue the same work each time. Several threads may call it at once. A capture holds up other threads' runs on
    /// that GPU, so a handler must not wait for one of those either.
    fn call(&self, frame: &mut CallFrame<'_>) -> Result<(), HandlerError>;
}

/// Custom-call handlers by their targets' names.
#[derive(Clone, Default)]
pub struct Handlers(BTreeMap<String, Arc<dyn CustomCallHandler>>);

impl fmt::Debug for Handlers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Handlers {
    /// Adds a handler. A name that is taken is [`Error::DuplicateHandler`].
    pub fn register(&mut self, target: &str, handler: impl CustomCallHandler + 'static) -> Result<(), Error> {
        if self.0.contains_key(target) {
            return Err(Error::DuplicateHandler(target.into()));
        }
        self.0.insert(target.into(), Arc::new(handler));
        Ok(())
    }

    /// Whether `target` has a handler, registered or built in.
    pub fn contains(&self, target: &str) -> bool {
        self.0.contains_key(target) || Builtin::of_target(target).is_some()
    }

    /// Gives `work` the handler of the thunk called `name`, and says whose failure it was.
    fn with(
        &self,
        name: &str,
        call: &CustomCall,
        work: impl FnOnce(&dyn CustomCallHandler) -> Result<(), HandlerError>,
    ) -> Result<(), Error> {
        let (thunk, target) = (name.to_owned(), call.target.clone());
        match self.0.get(&target) {
            Some(handler) => work(handler.as_ref()).map_err(|source| Error::Handler { thunk, target, source }),
            None => Err(Error::UnknownHandler { thunk, target }),
        }
    }

    /// These and the built-in handlers that `program` needs, on a GPU or else on the simulator, ready for its calls.
    pub(crate) fn prepare(
        &self,
        program: &Program,
        device: &DeviceDescription,
        gpu: Option<&Arc<cuda::Gpu>>,
    ) -> Result<Self, Error> {
        let mut all = self.clone();
        for thunk in program.all_thunks() {
            let ThunkKind::CustomCall(call) = &thunk.kind else { continue };
            if let Some(builtin) = Builtin::of_target(&call.target) {
                all.0.entry(call.target.clone()).or_insert_with(|| builtin.handler(gpu));
            }
            all.with(&thunk.name, call, |handler| handler.prepare(call, device))?;
        }
        Ok(all)
    }

    pub(crate) fn call(&self, name: &str, call: &CustomCall, backend: &mut dyn Backend) -> Result<(), Error> {
        self.with(name, call, |handler| handler.call(&mut CallFrame { call, backend }))
    }
}

/// One execution of a custom call. Its methods take the slices of its operands and results, or parts of them.
pub struct CallFrame<'a> {
    call: &'a CustomCall,
    backend: &'a mut dyn Backend,
}

fn within(slice: BufferSlice, leaves: &[Leaf]) -> bool {
    leaves.iter().map(|leaf| leaf.slice).any(|whole| {
        let ends_inside = slice.offset.checked_add(slice.size).is_some_and(|end| end <= whole.offset + whole.size);
        slice.allocation == whole.allocation && slice.offset >= whole.offset && ends_inside
    })
}

impl<'a> CallFrame<'a> {
    /// The call, with its buffers where they are in this iteration of the loops around it. A buffer that is a slice
    /// of a larger array may be aligned only to its element.
    pub fn call(&self) -> &'a CustomCall {
        self.call
    }

    /// The `CUstream` to queue work on, or `None` on the host platform.
    pub fn stream(&self) -> Option<*mut c_void> {
        self.backend.stream()
    }

    /// Where `slice` starts: a `CUdeviceptr`, or on the host platform a pointer.
    pub fn address(&self, slice: BufferSlice) -> Result<u64, HandlerError> {
        self.check_readable(slice)?;
        Ok(self.backend.device_address(slice))
    }

    /// Queues a copy into a result, on either platform.
    pub fn copy(&mut self, source: BufferSlice, destination: BufferSlice) -> Result<(), HandlerError> {
        self.check_readable(source)?;
        self.check_writable(destination, source.size)?;
        if source == destination || source.size == 0 {
            return Ok(());
        }
        if source.overlaps(destination) {
            return Err(format!("{source} and {destination} overlap").into());
        }
        Ok(self.backend.copy(source, destination)?)
    }

    /// The bytes of `slice`. Only the host platform has them at hand.
    pub fn read(&mut self, slice: BufferSlice) -> Result<Vec<u8>, HandlerError> {
        self.check_readable(slice)?;
        Ok(self.bytes(slice)?.to_vec())
    }

    /// Sets the bytes of `slice`, in a result, on the host platform.
    pub fn write(&mut self, slice: BufferSlice, bytes: &[u8]) -> Result<(), HandlerError> {
        self.check_writable(slice, bytes.len() as u64)?;
        self.bytes(slice)?.copy_from_slice(bytes);
        Ok(())
    }

    /// Waits for the device, and gives the bytes of `slice`. The stream must not be being captured.
    pub(crate) fn download(&mut self, slice: BufferSlice) -> Result<Vec<u8>, HandlerError> {
        Ok(if slice.size == 0 { Vec::new() } else { self.backend.read(slice)? })
    }

    /// Queues a copy of `bytes` into a result. The stream must not be being captured.
    pub(crate) fn upload(&mut self, slice: BufferSlice, bytes: &[u8]) -> Result<(), HandlerError> {
        let Some(stream) = self.stream().filter(|_| slice.size > 0) else {
            return if bytes.is_empty() { Ok(self.check_writable(slice, 0)?) } else { self.write(slice, bytes) };
        };
        self.check_writable(slice, bytes.len() as u64)?;
        // SAFETY: the slice has this size, and the stream is live. The driver takes pageable bytes before it returns.
        Ok(unsafe {
            cudarc::driver::result::memcpy_htod_async(self.backend.device_address(slice), bytes, stream.cast())
        }?)
    }

    fn bytes(&mut self, slice: BufferSlice) -> Result<&mut [u8], &'static str> {
        self.backend.bytes(slice).ok_or("on CUDA a handler cannot read or write a buffer from the host")
    }

    fn check_readable(&self, slice: BufferSlice) -> Result<(), String> {
        match within(slice, &self.call.operands) || within(slice, &self.call.results) {
            true => Ok(()),
            false => Err(format!("{slice} is in none of the call's buffers")),
        }
    }

    fn check_writable(&self, slice: BufferSlice, size: u64) -> Result<(), String> {
        match within(slice, &self.call.results) && slice.size == size {
            true => Ok(()),
            false => Err(format!("{slice} is not {size} bytes of one of the call's results")),
        }
    }
}
