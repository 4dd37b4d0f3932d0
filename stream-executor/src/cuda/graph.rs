//! Turning a whole run into one CUDA graph.

use std::ptr;

use cudarc::driver::{result, sys};

use super::Loaded;
use super::branches::Branches;
use super::driver::{During, Owned, as_only_capture, has_programmatic_edges};
use super::function::Start;
use crate::Error;
use crate::program::{LaunchArgument, LoopControl, Thunk, ThunkKind};

/// The most steps that unrolled loops may add to a graph, each of which costs memory and time to load.
const MAX_UNROLLED_STEPS: u64 = 10_000;

/// The steps that `thunks` take, or `None` if that depends on data. An iteration counts as at least one.
fn steps(thunks: &[Thunk]) -> Option<u64> {
    thunks.iter().try_fold(0_u64, |sum, thunk| {
        let own = match &thunk.kind {
            ThunkKind::Launch(_)
            | ThunkKind::Copy { .. }
            | ThunkKind::Fill { .. }
            | ThunkKind::Gemm(_)
            | ThunkKind::CustomCall(_)
            | ThunkKind::Rank { .. }
            | ThunkKind::JointLaunch(_)
            | ThunkKind::Collective(_) => 1,
            ThunkKind::While { control: LoopControl::TripCount(count), body } => {
                count.saturating_mul(steps(body)?.max(1))
            }
            ThunkKind::While { control: LoopControl::Predicate { .. }, .. } | ThunkKind::Conditional { .. } => {
                return None;
            }
        };
        Some(sum.saturating_add(own))
    })
}

fn fits_one_graph(thunks: &[Thunk]) -> bool {
    steps(thunks).is_some_and(|steps| (1..=thunks.len() as u64 + MAX_UNROLLED_STEPS).contains(&steps))
}

/// How the steps of a graph follow each other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// Independent steps run side by side, and a kernel is started while those before it end.
    Overlapping,
    /// Each starts when the last has ended, so that it has a time of its own.
    OneByOne,
}

/// A step, as far as its place in a graph goes.
pub(super) enum Step<'a> {
    Launch {
        arguments: &'a [LaunchArgument],
        starts_early: bool,
    },
    /// A copy or a fill.
    Transfer(&'a [LaunchArgument]),
    /// It may reach memory that it does not name, or need the whole GPU.
    Exclusive,
}

/// The steps so far of a graph in which they overlap.
#[derive(Default)]
pub(super) struct Recording {
    branches: Branches,
    steps: Vec<Recorded>,
}

struct Recorded {
    /// What the next step on its stream would follow.
    ends: Vec<sys::CUgraphNode>,
    is_launch: bool,
}

// SAFETY: the nodes belong to a graph, not to a thread.
unsafe impl Send for Recorded {}

impl Loaded {
    /// Has `queue` put one step on the stream. In a graph it follows only the steps that it depends on.
    pub(super) fn in_its_place(
        &mut self,
        step: Step<'_>,
        queue: impl FnOnce(&mut Self, Start) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(mut recording) = self.recording.take() else { return queue(self, Start::AfterOthers) };
        let earlier = recording.branches.add(match step {
            Step::Launch { arguments, .. } | Step::Transfer(arguments) => Some(arguments),
            Step::Exclusive => None,
        });
        let earlier = Vec::from_iter(earlier.into_iter().map(|index| &recording.steps[index]));
        let is_early = matches!(step, Step::Launch { starts_early: true, .. })
            && matches!(earlier[..], [Recorded { is_launch: true, .. }])
            && has_programmatic_edges();
        let mut nodes = Vec::from_iter(earlier.iter().flat_map(|step| &step.ends).copied());
        self.has_overlap |= is_early || nodes != self.capture_ends()?;

        let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
        // SAFETY: the stream is capturing the graph that has these nodes.
        unsafe { sys::cuStreamUpdateCaptureDependencies(self.stream.get(), nodes.as_mut_ptr(), nodes.len(), replace) }
            .result()
            .during("place a step in the graph")?;
        queue(self, if is_early { Start::Early } else { Start::AfterOthers })?;
        recording.steps.push(Recorded { ends: self.capture_ends()?, is_launch: matches!(step, Step::Launch { .. }) });
        self.recording = Some(recording);
        Ok(())
    }

    /// The nodes that the next one to be captured would follow.
    fn capture_ends(&self) -> Result<Vec<sys::CUgraphNode>, Error> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut nodes, mut count) = (ptr::null(), 0);
        let (stream, id, graph) = (self.stream.get(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and the answers that are not wanted may be null.
        unsafe { sys::cuStreamGetCaptureInfo_v2(stream, &mut status, id, graph, &mut nodes, &mut count) }
            .result()
            .during("read the graph's last steps")?;
        // SAFETY: the driver's list is valid until the next call on the stream.
        Ok((0..count).map(|index| unsafe { *nodes.add(index) }).collect())
    }

    /// Records `thunks` as the graph that later runs replay, if they fit one. Nothing runs.
    pub(super) fn capture(&mut self, thunks: &[Thunk]) -> Result<(), Error> {
        self.capture_in(Order::Overlapping, thunks)
    }

    pub(super) fn capture_in(&mut self, order: Order, thunks: &[Thunk]) -> Result<(), Error> {
        if !fits_one_graph(thunks) {
            return Ok(());
        }
        let stream = self.stream.get();
        let (recorded, graph) = as_only_capture(|| {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            // SAFETY: the stream is live, and is not the default stream.
            unsafe { result::stream::begin_capture(stream, mode) }.during("start a graph")?;
            (self.recording, self.has_overlap) = ((order == Order::Overlapping).then(Recording::default), false);
            let recorded = self.queue(thunks);
            self.recording = None;
            // SAFETY: this thread began the capture, and must end it even after a failure.
            Ok::<_, Error>((recorded, unsafe { result::stream::end_capture(stream) }))
        })?;
        // SAFETY: the capture just made the graph.
        let graph = graph.map(|graph| unsafe { Owned::new(self.context, graph, result::graph::destroy) });
        recorded?;
        let graph = graph.during("record the graph")?;

        let mut executable = ptr::null_mut();
        // SAFETY: the graph is live, and the executable graph does not depend on it afterwards.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph.get(), 0) }
            .result()
            .during("instantiate the graph")?;
        // SAFETY: the executable graph was just made.
        self.graph = Some(unsafe { Owned::new(self.context, executable, result::graph::exec_destroy) });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::{AllocationId, BranchSelector, BufferSlice, KernelId};

    fn repeat(count: u64, body: Thunk) -> Thunk {
        Thunk::new("loop", ThunkKind::While { control: LoopControl::TripCount(count), body: vec![body] })
    }

    #[test]
    fn only_bounded_straight_runs_become_a_graph() {
        let launch = || Thunk::launch("launch", KernelId(0), 1, Vec::new());
        let selector = BranchSelector::Index(BufferSlice { allocation: AllocationId(0), offset: 0, size: 4 });
        let branch = Thunk::new("case", ThunkKind::Conditional { selector, branches: vec![vec![launch()]] });
        assert!(fits_one_graph(&vec![launch(); 20_000]));
        assert!(fits_one_graph(&[repeat(100, repeat(100, launch()))]));
        assert!(!fits_one_graph(&[repeat(101, repeat(100, launch()))]));
        assert!(!fits_one_graph(&[repeat(u64::MAX, repeat(0, launch()))]));
        assert!(!fits_one_graph(&[launch(), repeat(2, branch)]));
    }
}
