//! Capturing what a library or a handler queues.
//!
//! The driver lets nobody wait for a whole context while one of its streams is captured: both the wait and the capture
//! fail, and if they race the driver may crash. The [gate](super::gate) keeps our own waits and captures apart. Other
//! libraries in the process know nothing of it, so each side also tries again.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};

use super::Gpu;
use super::driver::{During, Owned};
use super::run::Run;
use super::step::Step;
use super::stream::{FINISHING, create_stream};
use crate::Error;

/// The pause doubles each time, so all attempts take about a second.
const ATTEMPTS: u32 = 16;
const FIRST_PAUSE: Duration = Duration::from_micros(30);

/// Repeats `attempt` while it clashes with another thread.
fn until_undisturbed<T>(mut attempt: impl FnMut() -> T, has_clashed: impl Fn(&T) -> bool) -> T {
    for round in 0..ATTEMPTS - 1 {
        match attempt() {
            outcome if has_clashed(&outcome) => thread::sleep(FIRST_PAUSE * (1 << round)),
            outcome => return outcome,
        }
    }
    attempt()
}

/// Has a stream on which nothing ever runs.
#[derive(Default)]
pub(super) struct Capturer(Option<Owned<sys::CUstream>>);

impl Capturer {
    /// A graph of `step`, with the addresses of `run`.
    pub(super) fn capture(&mut self, step: &Step, run: &Run) -> Result<Owned<sys::CUgraph>, Error> {
        const CAPTURING: &str = "capture a call";
        let context = run.loaded.gpu.context;
        let stream = match &mut self.0 {
            Some(stream) => stream.get(),
            none => none.insert(create_stream(context)?).get(),
        };
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live and not the default one, and the capture that begins is ended whatever happens.
        let attempt = || unsafe {
            result::stream::begin_capture(stream, mode).during(CAPTURING)?;
            let mut captured = Run::new(run.loaded, run.addresses(), stream);
            captured.local_ranks = run.local_ranks;
            let queued = catch_unwind(AssertUnwindSafe(|| captured.issue(step)));
            let graph = result::stream::end_capture(stream).map(|it| Owned::new(context, it, result::graph::destroy));
            Ok::<_, Error>((queued.unwrap_or_else(|panic| resume_unwind(panic)), graph))
        };
        let (queued, graph) = until_undisturbed(
            || run.loaded.gpu.gate.capturing(attempt),
            |outcome| matches!(outcome, Ok((_, Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED))))),
        )?;
        queued.and(graph.during(CAPTURING))
    }
}

impl Gpu {
    /// Waits for all the work in the GPU's context, whoever queued it.
    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        self.context.bind()?;
        let refused = Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        let attempt = || self.gate.unless_capturing(result::ctx::synchronize).unwrap_or(refused);
        match until_undisturbed(attempt, |outcome| *outcome == refused) {
            outcome if outcome == refused => Err(Error::Capturing),
            outcome => outcome.during(FINISHING),
        }
    }
}
