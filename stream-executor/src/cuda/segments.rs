//! Which stretches of a program become CUDA graphs, and the cache of those graphs.
//!
//! A *segment* is a stretch of thunks that the device gets through on its own: short counted loops are unrolled, and other
//! control flow becomes conditional nodes. What lies between segments is queued step by step: control flow that the host
//! must [steer](super::steering), and thunks whose slices follow a loop around the segment. The bodies of such loops and
//! branches have segments of their own.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::gate::Gate;
use super::graph::Graph;
use super::plan::{Order, Plan};
use super::run::Run;
use super::steering::{MAX_UNROLLED_NODES, Needs, Steering};
use crate::program::Thunk;
use crate::sync::{get_or_try_init, lock};
use crate::walk::Walk;
use crate::{Error, GraphStatistics};

/// Fewer steps are quicker to launch one by one than to patch into a graph.
const MIN_STEPS: u64 = 5;
/// A loop's results are allocated while the last ones are in use, so their addresses alternate between two sets.
const GRAPHS_PER_SEGMENT: usize = 2;

/// Whether a segment may hold steps in which ranks meet.
#[derive(Clone, Copy, PartialEq)]
enum Meetings {
    Included,
    Excluded,
}

/// How many of the first thunks fit one segment, and what they need.
fn longest_segment(thunks: &[Thunk], meetings: Meetings, steering: Steering) -> (usize, Needs) {
    let mut total = Needs::default();
    for (length, thunk) in thunks.iter().enumerate() {
        let fits = |sum: &Needs| {
            sum.outer_loops == 0
                && (meetings == Meetings::Included || !sum.has_meeting)
                && sum.nodes <= length as u64 + 1 + MAX_UNROLLED_NODES
        };
        match Needs::of(thunk, steering).map(|own| total.and(own)).filter(fits) {
            Some(sum) => total = sum,
            None => return (length, total),
        }
    }
    (thunks.len(), total)
}

/// The segments of one rank that are worth a graph.
fn segments_of(mut thunks: &[Thunk], steering: Steering) -> Vec<&[Thunk]> {
    let mut found = Vec::new();
    while let Some(first) = thunks.first() {
        let (length, needs) = longest_segment(thunks, Meetings::Excluded, steering);
        if length == 0 {
            found.extend(first.kind.nested().into_iter().flat_map(|nested| segments_of(nested, steering)));
        } else if needs.nodes >= MIN_STEPS || needs.has_conditional {
            found.push(&thunks[..length]);
        }
        thunks = &thunks[length.max(1)..];
    }
    found
}

/// The graphs of one program. They are built when their segments first run.
pub(crate) struct Graphs {
    /// Segments are known by the addresses of these.
    thunks: Arc<[Thunk]>,
    order: Order,
    steering: Steering,
    /// The whole run, of all the GPU's ranks.
    whole: Option<Segment>,
    /// By first thunk and rank, with the number of thunks.
    parts: HashMap<(usize, u32), (usize, Segment)>,
    /// Once the driver has refused conditional nodes: what it said, and the graphs that take over.
    refusal: OnceLock<(String, Box<Graphs>)>,
    host_waits: AtomicU64,
}

impl Graphs {
    /// For a program of one rank whose buffers change.
    pub(crate) fn for_any_buffers(thunks: &Arc<[Thunk]>) -> Self {
        Self::in_parts(thunks, 0..1, Order::Overlapping, Steering::best())
    }

    /// For one of several ranks whose buffers change. They do not move alike on all ranks, so each captures its collectives
    /// at times of its own. If NCCL registers buffers in a capture, which takes all ranks, the collectives lie between graphs.
    pub(super) fn for_any_buffers_of(rank: u32, thunks: &Arc<[Thunk]>) -> Self {
        let captures_alone = std::env::var_os("NCCL_GRAPH_REGISTER").is_some_and(|value| value == "0");
        let graphs = if captures_alone { Self::in_one } else { Self::in_parts };
        graphs(thunks, rank..rank + 1, Order::Overlapping, Steering::Host)
    }

    /// One graph however short, if control flow allows.
    pub(super) fn in_one(thunks: &Arc<[Thunk]>, ranks: Range<u32>, order: Order, steering: Steering) -> Self {
        match longest_segment(thunks, Meetings::Included, steering) {
            (length, Needs { nodes: 1.., .. }) if length == thunks.len() => {
                Self { whole: Some(Segment::default()), ..Self::in_parts(thunks, 0..0, order, steering) }
            }
            _ => Self::in_parts(thunks, ranks, order, steering),
        }
    }

    /// With segments for each of `ranks`, which may be none.
    fn in_parts(thunks: &Arc<[Thunk]>, ranks: Range<u32>, order: Order, steering: Steering) -> Self {
        let of_all_ranks = |part: &[Thunk]| {
            let (first, length) = (part.as_ptr().addr(), part.len());
            ranks.clone().map(move |rank| ((first, rank), (length, Segment::default())))
        };
        let parts = segments_of(thunks, steering).into_iter().flat_map(of_all_ranks).collect();
        let (whole, refusal, host_waits) = Default::default();
        Self { thunks: thunks.clone(), order, steering, whole, parts, refusal, host_waits }
    }

    pub(super) fn thunks(&self) -> &Arc<[Thunk]> {
        &self.thunks
    }

    pub(super) fn order(&self) -> Order {
        self.order
    }

    /// Builds the graph of the whole run for the addresses of `run`, if there is one, and launches nothing.
    pub(super) fn prepare(&self, run: &Run) -> Result<(), Error> {
        let Some(segment) = &self.whole else { return Ok(()) };
        let plan = self.plan(segment, run, |recorder| recorder.queue(&self.thunks))?;
        let _turn = run.loaded.gpu.gate.turn_at_graphs();
        lock(&segment.cache).graph_for(plan, run).map(drop).or_else(|error| self.give_up_steering(plan, error))
    }

    /// Queues a whole run of `thunks` as one graph, if there is one.
    pub(super) fn launch_whole(&self, thunks: &[Thunk], run: &mut Run) -> Result<bool, Error> {
        match &self.whole {
            Some(segment) if ptr::eq(thunks, &*self.thunks) && self.refusal.get().is_none() => {
                self.launch(segment, run, |recorder| recorder.queue(thunks))
            }
            _ => Ok(false),
        }
    }

    /// Queues the segment of `rank` that starts where `thunks` do, and says how many of them it holds.
    pub(super) fn launch_part(&self, thunks: &[Thunk], rank: u32, first: u32, run: &mut Run) -> Result<usize, Error> {
        if let Some((_, others)) = self.refusal.get() {
            return others.launch_part(thunks, rank, first, run);
        }
        let Some(&(length, ref segment)) = self.parts.get(&(thunks.as_ptr().addr(), rank)) else { return Ok(0) };
        let queue = |recorder: &mut Run| Walk::new(&thunks[..length], rank, first).advance(recorder).map(drop);
        if self.launch(segment, run, queue)? { Ok(length) } else { self.launch_part(thunks, rank, first, run) }
    }

    /// Queues a segment, unless the driver refuses its conditional nodes. `queue` takes a run through it.
    fn launch(
        &self,
        segment: &Segment,
        run: &mut Run,
        queue: impl FnOnce(&mut Run) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let plan = self.plan(segment, run, queue)?;
        let _turn = run.loaded.gpu.gate.turn_at_graphs();
        let mut cache = lock(&segment.cache);
        match cache.graph_for(plan, run) {
            Ok(graph) => graph.launch(run)?,
            Err(error) => return self.give_up_steering(plan, error).map(|()| false),
        }
        cache.statistics.launched += 1;
        if let Some(log) = &mut run.log {
            plan.write_to(log);
        }
        Ok(true)
    }

    fn plan<'s>(
        &self,
        segment: &'s Segment,
        run: &Run,
        queue: impl FnOnce(&mut Run) -> Result<(), Error>,
    ) -> Result<&'s Plan, Error> {
        get_or_try_init(&segment.plan, || Ok(Plan::new(run.record(self.steering, queue)?, self.order)))
    }

    /// What a conditional node's body may hold depends on the driver, on MPS and on what cuBLASLt queues.
    fn give_up_steering(&self, plan: &Plan, error: Error) -> Result<(), Error> {
        if !plan.has_control() {
            return Err(error);
        }
        let others = || Self::in_parts(&self.thunks, 0..1, self.order, Steering::Host).into();
        self.refusal.get_or_init(|| (error.to_string(), others()));
        Ok(())
    }

    pub(crate) fn refusal(&self) -> Option<&str> {
        self.refusal.get().map(|(message, _)| message.as_str())
    }

    pub(super) fn count_wait(&self) {
        self.host_waits.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn statistics(&self) -> GraphStatistics {
        let segments = self.whole.iter().chain(self.parts.values().map(|(_, segment)| segment));
        let others = self.refusal.get().map(|(_, others)| others.statistics()).unwrap_or_default();
        let start = GraphStatistics { host_waits: self.host_waits.load(Ordering::Relaxed), ..others };
        segments.fold(start, |sum, segment| {
            let own = lock(&segment.cache).statistics;
            GraphStatistics {
                built: sum.built + own.built,
                launched: sum.launched + own.launched,
                patched_nodes: sum.patched_nodes + own.patched_nodes,
                ..sum
            }
        })
    }
}

#[derive(Default)]
struct Segment {
    plan: OnceLock<Plan>,
    /// Locked from choosing a graph until it is launched. Patching does not reach launches that are queued.
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The one that ran last is last.
    graphs: Vec<Graph>,
    /// Of their GPU.
    gate: Option<Arc<Gate>>,
    statistics: GraphStatistics,
}

impl Drop for Cache {
    fn drop(&mut self) {
        let _turn = self.gate.as_deref().map(Gate::turn_at_graphs);
        self.graphs.clear();
    }
}

impl Cache {
    /// The graph that holds the addresses of `run`: one that does already, a further one, or the nearest, patched.
    /// It is the caller's turn at graphs.
    fn graph_for(&mut self, plan: &Plan, run: &Run) -> Result<&Graph, Error> {
        self.gate.get_or_insert_with(|| run.loaded.gpu.gate.clone());
        let distances = self.graphs.iter().map(|graph| graph.moved_allocations(plan, run.addresses()));
        let reused = match distances.zip(0..).min() {
            Some((0, at)) => Some(self.graphs.remove(at)),
            Some((_, at)) if self.graphs.len() == GRAPHS_PER_SEGMENT => {
                // The driver refuses some changes, such as a library's choice of other kernels. A new graph takes any.
                self.graphs.remove(at).patched(plan, run).ok().map(|(graph, nodes)| {
                    self.statistics.patched_nodes += nodes;
                    graph
                })
            }
            _ => None,
        };
        self.statistics.built += u64::from(reused.is_none());
        let graph = reused.map_or_else(|| Graph::build(plan, run), Ok)?;
        Ok(self.graphs.push_mut(graph))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::{
        AllocationId, BranchSelector, BufferSlice, CustomCall, KernelId, LoopControl, OffsetTable, ThunkKind,
    };

    fn launches(count: usize) -> Vec<Thunk> {
        vec![Thunk::launch("launch", KernelId(0), 1, Vec::new()); count]
    }

    fn repeat(count: u64, body: Vec<Thunk>) -> Vec<Thunk> {
        vec![Thunk::new("loop", ThunkKind::While { control: LoopControl::TripCount(count), body })]
    }

    fn branch(body: Vec<Thunk>) -> Vec<Thunk> {
        let selector = BranchSelector::Index(BufferSlice { allocation: AllocationId(0), offset: 0, size: 4 });
        vec![Thunk::new("case", ThunkKind::Conditional { selector, branches: vec![body] })]
    }

    fn lengths(pieces: &[Vec<Thunk>]) -> Vec<usize> {
        steered_by(Steering::Host, pieces)
    }

    fn steered_by(steering: Steering, pieces: &[Vec<Thunk>]) -> Vec<usize> {
        segments_of(&pieces.concat(), steering).iter().map(|segment| segment.len()).collect()
    }

    #[test]
    fn conditional_nodes_take_all_control_flow_but_that_round_a_handler_or_a_long_table() {
        let lengths = |pieces: &[Vec<Thunk>]| steered_by(Steering::Device, pieces);
        assert_eq!(lengths(&[launches(1), branch(repeat(1 << 40, branch(launches(3)))), launches(1)]), [3]);
        let call = Thunk::new("call", ThunkKind::CustomCall(CustomCall::new("f", vec![], vec![], vec![])));
        assert_eq!(lengths(&[launches(5), branch([vec![call], branch(launches(1))].concat())]), [5, 2]);
        let mut moving = launches(1);
        moving[0].offsets = Some(OffsetTable::new(vec![0], Vec::new()));
        assert_eq!(lengths(&[repeat(2, branch(moving.clone()))]), [1]);
        assert_eq!(lengths(&[repeat(20_000, [moving, launches(6)].concat())]), [6]);
    }

    #[test]
    fn loops_are_unrolled_up_to_a_limit() {
        assert_eq!(lengths(&[launches(20_000)]), [20_000]);
        assert_eq!(lengths(&[launches(1), repeat(100, repeat(10, launches(10)))]), [2]);
        assert_eq!(lengths(&[launches(6), repeat(2000, launches(7))]), [6, 7]);
        assert_eq!(lengths(&[repeat(u64::MAX, repeat(0, launches(1)))]), [0; 0]);
    }

    #[test]
    fn control_flow_on_data_only_divides_the_graphs() {
        assert_eq!(
            lengths(&[launches(5), branch(launches(6)), launches(4), branch(launches(1)), launches(7)]),
            [5, 6, 7]
        );
    }

    #[test]
    fn a_thunk_that_follows_a_loop_is_in_a_graph_only_with_that_loop() {
        let mut moving = launches(1);
        moving[0].offsets = Some(OffsetTable::new(vec![0], vec![Vec::new(); 2]));
        let body = [launches(5), moving, launches(6)].concat();
        assert_eq!(lengths(&[repeat(2, body.clone())]), [1]);
        assert_eq!(lengths(&[repeat(2, [body, branch(Vec::new())].concat())]), [5, 6]);
    }
}
