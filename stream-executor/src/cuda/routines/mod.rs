//! The built-in handlers that call cuFFT, cuSOLVER and cuBLAS. Only a program that calls a library loads it.
//!
//! A library tells the size of its workspace only on the GPU, so no program can plan for it. Each call takes one from
//! the pool in the stream's order, which is why none can be captured into a graph.

mod bindings;
mod fft;
mod matrices;

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Arc;

use hlofuse_dense::Routine;
use libloading::Library;

use super::Gpu;
use crate::CustomCallHandler;
use crate::error::loader_message;
use crate::toolkit::Loader;

/// 0 is success in all three libraries.
type Status = c_int;

/// One of NVIDIA's libraries, whose functions are looked up by name.
pub(crate) struct Vendored {
    pub title: &'static str,
    wheel: &'static str,
    loader: Loader<(PathBuf, Library)>,
}

static CUFFT: Vendored = Vendored::new("cuFFT", "nvidia-cufft", "HLOFUSE_CUFFT", &["libcufft.so.12", "libcufft.so.11"]);
static CUSOLVER: Vendored =
    Vendored::new("cuSOLVER", "nvidia-cusolver", "HLOFUSE_CUSOLVER", &["libcusolver.so.12", "libcusolver.so.11"]);
static CUBLAS: Vendored =
    Vendored::new("cuBLAS", "nvidia-cublas", "HLOFUSE_CUBLAS", &["libcublas.so.13", "libcublas.so.12"]);

pub(crate) static ROUTINE_LIBRARIES: [&Vendored; 3] = [&CUFFT, &CUSOLVER, &CUBLAS];

impl Vendored {
    const fn new(
        title: &'static str,
        wheel: &'static str,
        variable: &'static str,
        names: &'static [&'static str],
    ) -> Self {
        // SAFETY: the initialisers of NVIDIA's libraries are sound.
        let open = |path: PathBuf| unsafe { Library::new(&path) }.map(|library| (path, library));
        Self { title, wheel, loader: Loader::new(variable, names, open) }
    }

    /// Which file is used, or why none is.
    pub(crate) fn location(&self) -> Result<String, String> {
        self.loader.get().map(|(path, _)| path.display().to_string())
    }

    pub(crate) fn remedy(&self) -> String {
        format!("install the wheel `{}` or a CUDA toolkit, or set {} to its path", self.wheel, self.loader.variable)
    }

    fn missing(&self, cause: String) -> String {
        format!("it needs {}: {cause}; {}", self.title, self.remedy())
    }

    fn library(&self) -> Result<&Library, String> {
        self.loader.get().map(|(_, library)| library).map_err(|cause| self.missing(cause))
    }

    /// # Safety
    /// `F` is the type of the function `name`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller promises the type, and the library is never unloaded.
        let symbol = unsafe { self.library()?.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|error| self.missing(loader_message(&error)))
    }
}

fn check(name: &str, status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("{name} failed with status {status}")) }
}

/// Calls a function of a [`Vendored`] library, with each argument's type as the header declares it. Device pointers
/// are passed as the 64-bit numbers that they are.
macro_rules! invoke {
    ($library:expr, $name:expr $(, $argument:expr => $type:ty)* $(,)?) => {{
        let name: &str = $name;
        $library
            .function::<unsafe extern "C" fn($($type),*) -> $crate::cuda::routines::Status>(name)
            .and_then(|function| $crate::cuda::routines::check(name, function($($argument),*)))
    }};
}
use invoke;

pub(crate) fn routine_handler(routine: Routine, gpu: &Arc<Gpu>) -> Arc<dyn CustomCallHandler> {
    match routine {
        Routine::Fft { kind, rank } => Arc::new(fft::Transforms::new(kind, rank, gpu)),
        routine => Arc::new(matrices::Factorizations::new(routine, gpu)),
    }
}
