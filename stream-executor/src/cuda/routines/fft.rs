//! Fourier transforms on cuFFT.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_longlong};
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUstream;
use hlofuse_dense::FftKind;

use super::{CUFFT, invoke};
use crate::builtin::Transform;
use crate::cuda::Gpu;
use crate::cuda::driver::Context;
use crate::program::{CustomCall, ElementType};
use crate::sync::lock;
use crate::{CallFrame, CustomCallHandler, DeviceDescription, HandlerError};

/// `CUFFT_FORWARD` and `CUFFT_INVERSE`.
const FORWARD: c_int = -1;
const INVERSE: c_int = 1;

/// A program's transforms of one kind and rank.
pub(super) struct Transforms {
    kind: FftKind,
    rank: usize,
    /// A call sets the stream and the workspace of its plan, so it keeps the lock until its work is queued.
    plans: Mutex<HashMap<Transform, Plan>>,
    gpu: Arc<Gpu>,
}

struct Plan {
    context: Context,
    handle: c_int,
    workspace_bytes: usize,
}

/// The `cufftType`, and the function that runs a plan of it.
fn flavour(problem: &Transform) -> (c_int, &'static str) {
    match (problem.kind, problem.real == ElementType::F32) {
        (FftKind::Forward | FftKind::Inverse, true) => (0x29, "cufftExecC2C"),
        (FftKind::Forward | FftKind::Inverse, false) => (0x69, "cufftExecZ2Z"),
        (FftKind::RealForward, true) => (0x2a, "cufftExecR2C"),
        (FftKind::RealForward, false) => (0x6a, "cufftExecD2Z"),
        (FftKind::RealInverse, true) => (0x2c, "cufftExecC2R"),
        (FftKind::RealInverse, false) => (0x6c, "cufftExecZ2D"),
    }
}

impl Plan {
    fn new(problem: &Transform, context: Context) -> Result<Self, String> {
        let mut lengths = Vec::from_iter(problem.lengths.iter().map(|&length| length as c_longlong));
        let mut handle = 0;
        // SAFETY: the pointers are valid, and with null embeddings the library takes the arrays to be dense.
        unsafe {
            invoke!(CUFFT, "cufftCreate", &mut handle => *mut c_int)?;
            let mut plan = Self { context, handle, workspace_bytes: 0 };
            invoke!(CUFFT, "cufftSetAutoAllocation", handle => c_int, 0 => c_int)?;
            invoke!(CUFFT, "cufftMakePlanMany64",
                handle => c_int, lengths.len() as c_int => c_int, lengths.as_mut_ptr() => *mut c_longlong,
                ptr::null_mut() => *mut c_longlong, 1 => c_longlong, 0 => c_longlong,
                ptr::null_mut() => *mut c_longlong, 1 => c_longlong, 0 => c_longlong,
                flavour(problem).0 => c_int, problem.batch as c_longlong => c_longlong,
                &mut plan.workspace_bytes => *mut usize,
            )?;
            Ok(plan)
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: the plan is live, and its program outlives all its runs. This fails only after a fault.
            let _ = unsafe { invoke!(CUFFT, "cufftDestroy", self.handle => c_int) };
        }
    }
}

impl Transforms {
    pub(super) fn new(kind: FftKind, rank: usize, gpu: &Arc<Gpu>) -> Self {
        Self { kind, rank, plans: Mutex::default(), gpu: gpu.clone() }
    }
}

impl CustomCallHandler for Transforms {
    fn prepare(&self, call: &CustomCall, _: &DeviceDescription) -> Result<(), HandlerError> {
        Transform::of(self.kind, self.rank, call)?;
        Ok(CUFFT.library().map(drop)?)
    }

    fn call(&self, frame: &mut CallFrame<'_>) -> Result<(), HandlerError> {
        let problem = Transform::of(self.kind, self.rank, frame.call())?;
        let [from, to] = problem.buffers(frame)?;
        let (from, to) = (frame.address(from.slice)?, frame.address(to.slice)?);
        let stream: CUstream = frame.stream().expect("a GPU has streams").cast();
        let (name, mut plans) = (flavour(&problem).1, lock(&self.plans));
        // Planning takes longer than compiling a program, and one in a branch may never be needed.
        let &mut Plan { handle, workspace_bytes, .. } = match plans.entry(problem) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let plan = Plan::new(place.key(), self.gpu.context)?;
                place.insert(plan)
            }
        };
        // SAFETY: the stream is live, and the buffers have the sizes that the plan was made for.
        unsafe {
            let workspace = self.gpu.workspace(workspace_bytes as u64, stream)?;
            invoke!(CUFFT, "cufftSetStream", handle => c_int, stream => CUstream)?;
            invoke!(CUFFT, "cufftSetWorkArea", handle => c_int, workspace.address => u64)?;
            Ok(match self.kind {
                FftKind::Forward => invoke!(CUFFT, name, handle => c_int, from => u64, to => u64, FORWARD => c_int),
                FftKind::Inverse => invoke!(CUFFT, name, handle => c_int, from => u64, to => u64, INVERSE => c_int),
                FftKind::RealForward | FftKind::RealInverse => {
                    invoke!(CUFFT, name, handle => c_int, from => u64, to => u64)
                }
            }?)
        }
    }
}
