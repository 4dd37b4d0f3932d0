//! Timing runs on a GPU.

use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};

use super::Resident;
use super::cupti::Trace;
use super::driver::{During, Owned};
use super::plan::Order;
use super::run::Log;
use super::steering::Steering;
use super::stream::create_event;
use crate::measure::{Span, check_repeats, name_kernels};
use crate::program::Thunk;
use crate::{Error, Measurement, Timer};

const WARM_UP_RUNS: u32 = 5;
const TIMED_RUNS: u32 = 20;
const TRACE_ATTEMPTS: u32 = 3;
/// A series for the wall time lasts about this long, so that the one wait at its end hardly counts.
const SERIES: Duration = Duration::from_millis(10);
const MAX_SERIES_RUNS: u32 = 1000;
const SERIES_RUNS_IN_STEP: u32 = 100;

impl Resident {
    pub(super) fn time(&self, thunks: &[Thunk]) -> Result<Measurement, Error> {
        // The wall time comes first, because CUPTI slows launches down.
        self.series(thunks, WARM_UP_RUNS)?;
        let estimate = self.series(thunks, WARM_UP_RUNS)?;
        let runs = (SERIES.div_duration_f64(estimate) as u32).clamp(TIMED_RUNS, MAX_SERIES_RUNS);
        let wall_us = self.series(thunks, runs)?.as_secs_f64() * 1e6;

        Ok(match self.time_with_trace(wall_us)? {
            Ok(measurement) => measurement,
            Err(reason) => {
                let device_us = self.time_with_events(thunks)?;
                Measurement { device_us, wall_us, timer: Timer::Events { reason }, operations: Vec::new() }
            }
        })
    }

    /// For a rank with a GPU of its own. All ranks must make the same number of runs, so that is fixed.
    pub(super) fn time_in_step(&self, thunks: &[Thunk]) -> Result<Measurement, Error> {
        self.series(thunks, WARM_UP_RUNS)?;
        let wall_us = self.series(thunks, SERIES_RUNS_IN_STEP)?.as_secs_f64() * 1e6;
        let timer = Timer::Events { reason: "each rank has its own GPU".into() };
        Ok(Measurement { device_us: self.time_with_events(thunks)?, wall_us, timer, operations: Vec::new() })
    }

    /// The time for each of `runs` runs that are queued back to back.
    fn series(&self, thunks: &[Thunk], runs: u32) -> Result<Duration, Error> {
        let start = Instant::now();
        (0..runs).try_for_each(|_| self.start()?.queue(thunks))?;
        self.start()?.wait()?;
        Ok(start.elapsed() / runs)
    }

    /// The inner error says why CUPTI gave no times.
    fn time_with_trace(&self, wall_us: f64) -> Result<Result<Measurement, String>, Error> {
        // CUPTI's own thread can crash on the records of a graph that is being destroyed, so it sees only these graphs.
        let _turn = self.loaded.gpu.gate.turn_at_graphs();
        self.loaded.gpu.synchronize()?;
        let trace = &match Trace::start() {
            Ok(trace) => trace,
            Err(reason) => return Ok(Err(reason)),
        };
        let sum_up = |spans| Measurement::from_spans(spans, TIMED_RUNS, wall_us);
        let (whole, log) = self.trace(trace, Order::Overlapping)?;
        let whole = whole.map(sum_up);
        if !log.has_overlap {
            return Ok(whole);
        }
        // A kernel's interval then includes its wait for others, and the order of starts does not tell which it is.
        let each = self.trace(trace, Order::OneByOne)?.0.map(sum_up);
        Ok(whole.and_then(|whole| Ok(Measurement { operations: each?.operations, ..whole })))
    }

    /// The spans of the timed runs, and what was queued for them.
    fn trace(&self, trace: &Trace, order: Order) -> Result<(Result<Vec<Span>, String>, Log), Error> {
        // CUPTI may not see inside a graph that was made before it was attached, nor inside a conditional node.
        let thunks = self.graphs.thunks();
        let graphs = self.local_ranks.graphs(thunks, order, Steering::Host);
        let record = |runs| {
            let mut log = Log::default();
            for _ in 0..runs {
                let mut run = self.start()?.with_graphs(&graphs);
                run.log = Some(&mut log);
                run.queue(thunks)?;
                run.wait()?;
            }
            // CUPTI completes its records when the whole context is waited for.
            self.loaded.gpu.synchronize()?;
            let spans = trace.take().and_then(|spans| match log.has_foreign_kernels {
                true => check_repeats(spans, runs),
                false => name_kernels(spans, &Vec::from_iter(log.kernels.iter().map(String::as_str))),
            });
            Ok::<_, Error>((spans, log))
        };
        drop(record(WARM_UP_RUNS)?);
        // CUPTI now and then loses a record, and another trace is usually whole.
        for _ in 1..TRACE_ATTEMPTS {
            if let whole @ (Ok(_), _) = record(TIMED_RUNS)? {
                return Ok(whole);
            }
        }
        record(TIMED_RUNS)
    }

    fn time_with_events(&self, thunks: &[Thunk]) -> Result<f64, Error> {
        let total = (0..TIMED_RUNS).map(|_| self.between_events(thunks, 1)).sum::<Result<Duration, _>>()?;
        Ok(total.as_secs_f64() * 1e6 / f64::from(TIMED_RUNS))
    }

    /// The time that the GPU takes for `runs` runs.
    pub(super) fn between_events(&self, thunks: &[Thunk], runs: u32) -> Result<Duration, Error> {
        let run = self.start()?;
        let create = || create_event(self.loaded.gpu.context, sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (create()?, create()?);
        let stream = run.raw_stream();
        // SAFETY: the events and the stream are live.
        let record = |event: &Owned<_>| unsafe { result::event::record(event.get(), stream) }.during("record an event");
        record(&start)?;
        (0..runs).try_for_each(|_| self.start()?.queue(thunks))?;
        record(&end)?;
        run.wait()?;
        // SAFETY: both events are live and have happened.
        let milliseconds = unsafe { result::event::elapsed(start.get(), end.get()) }.during("read an event")?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
