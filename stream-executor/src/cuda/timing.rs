//! Timing runs on a GPU.

use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};

use super::Loaded;
use super::cupti::Trace;
use super::driver::{During, Owned, outside_captures};
use super::graph::Order;
use crate::measure::{Span, check_repeats, name_kernels};
use crate::program::{KernelId, Thunk};
use crate::{Error, Measurement, Timer};

const WARM_UP_RUNS: u32 = 5;
const TIMED_RUNS: u32 = 20;
const TRACE_ATTEMPTS: u32 = 3;
/// A series for the wall time lasts about this long, so that the one wait at its end hardly counts.
const SERIES: Duration = Duration::from_millis(10);
const MAX_SERIES_RUNS: u32 = 1000;
const SERIES_RUNS_IN_STEP: u32 = 100;

impl Loaded {
    pub(super) fn time(&mut self, thunks: &[Thunk]) -> Result<Measurement, Error> {
        // The wall time comes first, because CUPTI slows launches down.
        self.series(thunks, WARM_UP_RUNS)?;
        let estimate = self.series(thunks, WARM_UP_RUNS)?;
        let runs = (SERIES.div_duration_f64(estimate) as u32).clamp(TIMED_RUNS, MAX_SERIES_RUNS);
        let wall_us = self.series(thunks, runs)?.as_secs_f64() * 1e6;

        let traced = match Trace::start() {
            Ok(trace) => self.time_with_trace(&trace, thunks, wall_us)?,
            Err(reason) => Err(reason),
        };
        Ok(match traced {
            Ok(measurement) => measurement,
            Err(reason) => {
                let device_us = self.time_with_events(thunks)?;
                Measurement { device_us, wall_us, timer: Timer::Events { reason }, operations: Vec::new() }
            }
        })
    }

    /// For a rank with a GPU of its own. All ranks must make the same number of runs, so that is fixed.
    pub(super) fn time_in_step(&mut self, thunks: &[Thunk]) -> Result<Measurement, Error> {
        self.series(thunks, WARM_UP_RUNS)?;
        let wall_us = self.series(thunks, SERIES_RUNS_IN_STEP)?.as_secs_f64() * 1e6;
        let timer = Timer::Events { reason: "each rank has its own GPU".into() };
        Ok(Measurement { device_us: self.time_with_events(thunks)?, wall_us, timer, operations: Vec::new() })
    }

    /// The time for each of `runs` runs that are queued back to back.
    fn series(&mut self, thunks: &[Thunk], runs: u32) -> Result<Duration, Error> {
        let start = Instant::now();
        (0..runs).try_for_each(|_| self.start(thunks))?;
        self.wait()?;
        Ok(start.elapsed() / runs)
    }

    /// The inner error says why CUPTI gave no times.
    fn time_with_trace(
        &mut self,
        trace: &Trace,
        thunks: &[Thunk],
        wall_us: f64,
    ) -> Result<Result<Measurement, String>, Error> {
        let sum_up = |spans| Measurement::from_spans(spans, TIMED_RUNS, wall_us);
        let whole = self.trace(trace, Order::Overlapping, thunks)?.map(sum_up);
        if !self.has_overlap {
            return Ok(whole);
        }
        // A kernel's interval then includes its wait for others, and the order of starts does not tell which it is.
        let each = self.trace(trace, Order::OneByOne, thunks)?.map(sum_up);
        self.capture(thunks)?;
        Ok(whole.and_then(|whole| Ok(Measurement { operations: each?.operations, ..whole })))
    }

    /// The spans of the timed runs.
    fn trace(&mut self, trace: &Trace, order: Order, thunks: &[Thunk]) -> Result<Result<Vec<Span>, String>, Error> {
        // CUPTI may not see inside a graph that was made before it was attached.
        let in_graph = self.logging_launches(|loaded| loaded.capture_in(order, thunks))?;
        let mut record = |runs| {
            // A run is either the graph or launches of its own, so one of the two lists is empty.
            let own = self.logging_launches(|loaded| (0..runs).try_for_each(|_| loaded.series(thunks, 1).map(drop)))?;
            let launched = [in_graph.repeat(runs as usize), own].concat();
            let entries = Vec::from_iter(launched.iter().map(|id| self.resources[id.0 as usize].entry.as_str()));
            // CUPTI completes its records when the whole context is waited for.
            outside_captures(result::ctx::synchronize).during("finish the work on the GPU")?;
            Ok::<_, Error>(trace.take().and_then(|spans| match self.has_foreign_kernels {
                true => check_repeats(spans, runs),
                false => name_kernels(spans, &entries),
            }))
        };
        drop(record(WARM_UP_RUNS)?);
        // CUPTI now and then loses a record, and another trace is usually whole.
        for _ in 1..TRACE_ATTEMPTS {
            if let whole @ Ok(_) = record(TIMED_RUNS)? {
                return Ok(whole);
            }
        }
        record(TIMED_RUNS)
    }

    /// The kernels that `work` launches, in order.
    fn logging_launches(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<Vec<KernelId>, Error> {
        self.launch_log = Some(Vec::new());
        let outcome = work(self);
        let log = self.launch_log.take();
        outcome.map(|()| log.unwrap_or_default())
    }

    fn time_with_events(&mut self, thunks: &[Thunk]) -> Result<f64, Error> {
        let total = (0..TIMED_RUNS).map(|_| self.between_events(thunks, 1)).sum::<Result<Duration, _>>()?;
        Ok(total.as_secs_f64() * 1e6 / f64::from(TIMED_RUNS))
    }

    /// The time that the GPU takes for `runs` runs.
    pub(super) fn between_events(&mut self, thunks: &[Thunk], runs: u32) -> Result<Duration, Error> {
        let create = || {
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).during("create an event")?;
            // SAFETY: the event was just created.
            Ok::<_, Error>(unsafe { Owned::new(self.context, event, result::event::destroy) })
        };
        let (start, end, stream) = (create()?, create()?, self.stream.get());
        // SAFETY: the events and the stream are live.
        let record = |event: &Owned<_>| unsafe { result::event::record(event.get(), stream) }.during("record an event");
        record(&start)?;
        (0..runs).try_for_each(|_| self.start(thunks))?;
        record(&end)?;
        self.wait()?;
        // SAFETY: both events are live and have happened.
        let milliseconds = unsafe { result::event::elapsed(start.get(), end.get()) }.during("read an event")?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
