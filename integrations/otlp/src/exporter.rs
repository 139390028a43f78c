//! The sink. It turns records into traces and metrics, and leaves the sending to other threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_meter_record::{Nanos, Record, Run, Sink};
use cpu_time::ThreadTime;
use jiff::{SignedDuration, Timestamp};

use crate::config::{Route, Signal};
use crate::courier::{self, BatchSender};
use crate::metrics::{Delivered, Metrics, Schedule, Snapshot, State};
use crate::queue::{Load, Queue, Tally};
use crate::traces::{self, Describer, StepTrace, Traces};
use crate::wire::encode::Encoder;
use crate::{Config, Problem, attributes};

/// An hour of a large model's metrics, in 4 MB.
const MAX_QUEUED_POINTS: usize = 1 << 16;
/// How long the end of a live run waits for the collector.
const PATIENCE: Duration = Duration::from_secs(2);
/// Prometheus keeps times to a millisecond, and refuses a second value for one.
const LEAST_SPACING: SignedDuration = SignedDuration::from_millis(1);

/// How an export deals with time, and with a collector that is slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It never waits, and drops what the collector does not take in time.
    Live,
    /// It waits for the collector, and gives up if that takes nothing at all. All times move by `shift`.
    #[allow(missing_docs, reason = "the variant says it")]
    Stored { shift: SignedDuration },
}

/// What came of an export.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Outcome {
    pub sent_spans: u64,
    pub sent_points: u64,
    pub dropped_spans: u64,
    pub dropped_points: u64,
    /// Detailed steps that were over the budget for spans.
    pub skipped_steps: u64,
    /// The first that there was.
    pub problem: Option<Problem>,
}

/// Exports one process of one run.
pub struct Exporter {
    mode: Mode,
    started: Timestamp,
    /// From the start of the run to the latest that is known of it.
    elapsed: Nanos,
    /// What its last record says, if that has come.
    finished: Option<bool>,
    traces: Option<Traces>,
    spans: Outlet<StepTrace>,
    skipped_steps: u64,
    metrics: Option<Metrics>,
    points: Outlet<Snapshot>,
    schedule: Schedule,
    next_snapshot: Nanos,
    last_snapshot: Timestamp,
    /// Of the thread that feeds it, at the last snapshot.
    thread_time: Duration,
}

/// A signal's queue, if it has a courier.
struct Outlet<T> {
    queue: Option<Arc<Queue<T>>>,
    /// What the metrics already count as lost.
    counted: u64,
}

impl Exporter {
    /// Starts the threads that send. It is then to be given every record, the header included.
    pub fn start(config: &Config, run: &Run, mode: Mode) -> Self {
        let started = match mode {
            Mode::Live => run.started,
            Mode::Stored { shift } => run.started.checked_add(shift).unwrap_or(run.started),
        };
        let encoder = || Encoder::new(attributes::resource(run, &config.resource));
        let spans = config.traces.clone().map(|route| {
            let (describer, encoder) =
                (Describer::new(run, started, config.link.clone()), encoder());
            let (batch, delay) = (config.batch_spans, config.span_delay);
            courier::spawn(config.queue_spans, move |queue| match route {
                Route::Provider(tracer) => traces::provider::run(queue, &tracer, &describer),
                Route::Otlp(destination) => {
                    if let Some(mut courier) =
                        BatchSender::connect(&destination, Signal::Traces, mode, queue)
                    {
                        courier.run(batch, delay, |traces| {
                            encoder.traces(traces, &describer, batch)
                        });
                    }
                }
            })
        });
        let (metrics, points) = match config.metrics.clone() {
            None => (None, None),
            Some(Route::Provider(meter)) => {
                (Some(Metrics::new(run, config.schedule, Some(meter))), None)
            }
            Some(Route::Otlp(destination)) => {
                let delivered = config.sends_deltas.then(|| Delivered::nothing(started));
                let encoder = encoder();
                let points = courier::spawn(MAX_QUEUED_POINTS, move |queue| {
                    if let Some(mut courier) =
                        BatchSender::connect(&destination, Signal::Metrics, mode, queue)
                    {
                        courier.run_snapshots(&encoder, started, delivered);
                    }
                });
                (Some(Metrics::new(run, config.schedule, None)), Some(points))
            }
        };
        Self {
            mode,
            started,
            elapsed: Nanos::ZERO,
            finished: None,
            traces: spans.is_some().then(|| Traces::new(run, started, config)),
            spans: Outlet::new(spans),
            skipped_steps: 0,
            metrics,
            points: Outlet::new(points),
            schedule: config.schedule,
            next_snapshot: Nanos::ZERO,
            last_snapshot: Timestamp::MIN,
            thread_time: Duration::ZERO,
        }
    }

    /// Says that the run is this far, so that metrics go out even while no record comes.
    pub fn advance(&mut self, elapsed: Nanos) {
        self.elapsed = self.elapsed.max(elapsed);
        if self.elapsed >= self.next_snapshot {
            self.next_snapshot = self.schedule.next(self.elapsed);
            self.snapshot(State::Active);
        }
    }

    /// The first problem so far.
    pub fn problem(&self) -> Option<Problem> {
        self.spans.status().1.or(self.points.status().1)
    }

    /// Sends what is left. A live export takes at most two seconds over that, or twelve if the
    /// collector is there and asks for a pause.
    pub fn finish(mut self) -> Outcome {
        self.traces.iter_mut().for_each(Traces::end);
        self.pass_on_traces();
        self.snapshot(match (self.finished, self.mode) {
            (Some(true), _) => State::Finished,
            // It was killed or is still going, and falls silent as it would have live.
            (None, Mode::Stored { .. }) => State::Active,
            _ => State::Failed,
        });
        let deadline = (self.mode == Mode::Live).then(|| Instant::now() + PATIENCE);
        self.spans
            .queue
            .iter()
            .for_each(|queue| queue.close(deadline));
        self.points
            .queue
            .iter()
            .for_each(|queue| queue.close(deadline));
        self.spans
            .queue
            .iter()
            .for_each(|queue| queue.drain(deadline));
        self.points
            .queue
            .iter()
            .for_each(|queue| queue.drain(deadline));

        let (spans, points) = (self.spans.status().0, self.points.status().0);
        let [dropped_spans, dropped_points] =
            [spans, points].map(|tally| tally.accepted - tally.delivered);
        let is_short = dropped_spans > 0 || dropped_points > 0;
        Outcome {
            sent_spans: spans.delivered,
            sent_points: points.delivered,
            dropped_spans,
            dropped_points,
            skipped_steps: self.skipped_steps,
            problem: self.problem().or(is_short.then_some(Problem::Behind)),
        }
    }

    fn pass_on_traces(&mut self) {
        while let Some(trace) = self.traces.as_mut().and_then(Traces::next_ready) {
            self.spans.send(trace, self.mode);
        }
    }

    fn snapshot(&mut self, state: State) {
        let skipped = self
            .traces
            .as_mut()
            .map_or(0, |traces| std::mem::take(&mut traces.skipped));
        self.skipped_steps += skipped;
        let Some(metrics) = &mut self.metrics else {
            return;
        };
        metrics.count_skipped(skipped);
        metrics.count_dropped("spans", self.spans.newly_lost());
        metrics.count_dropped("metric_points", self.points.newly_lost());
        let time = match self.mode {
            // Over a month the run's own clock drifts from the store's, which refuses the future.
            Mode::Live => {
                let used = ThreadTime::try_now().ok().map(|time| time.as_duration());
                let rise = used.map(|used| {
                    used.saturating_sub(std::mem::replace(&mut self.thread_time, used))
                });
                metrics.count_overhead("records", rise.map(Nanos::from));
                Ok(Timestamp::now())
            }
            Mode::Stored { .. } => self
                .started
                .checked_add(Duration::from_nanos(self.elapsed.0)),
        };
        let earliest = self.last_snapshot.checked_add(LEAST_SPACING);
        self.last_snapshot = time
            .and_then(|time| Ok(time.max(earliest?)))
            .unwrap_or(Timestamp::MAX);
        let snapshot = metrics.snapshot(self.last_snapshot, self.elapsed, state);
        self.points.send(snapshot, self.mode);
    }
}

impl Sink for Exporter {
    fn record(&mut self, record: &Record) {
        self.metrics
            .iter_mut()
            .for_each(|metrics| metrics.record(record));
        self.traces
            .iter_mut()
            .for_each(|traces| traces.record(record));
        self.pass_on_traces();
        match record {
            Record::Run(_) => self.advance(Nanos::ZERO),
            Record::Step(step) => self.advance(step.extent().end_ns),
            Record::Window(window) => self.advance(window.start_ns + window.duration()),
            Record::End(end) => {
                self.elapsed = self.elapsed.max(end.duration_ns);
                self.finished = Some(end.finished);
            }
            _ => {}
        }
    }
}

impl<T: Load> Outlet<T> {
    fn new(queue: Option<Arc<Queue<T>>>) -> Self {
        Self { queue, counted: 0 }
    }

    fn send(&self, item: T, mode: Mode) {
        match (&self.queue, mode) {
            (Some(queue), Mode::Live) => queue.push(item),
            (Some(queue), Mode::Stored { .. }) => queue.push_patiently(item),
            (None, _) => {}
        }
    }

    fn status(&self) -> (Tally, Option<Problem>) {
        self.queue
            .as_ref()
            .map(|queue| queue.status())
            .unwrap_or_default()
    }

    fn newly_lost(&mut self) -> u64 {
        let lost = self.status().0.lost;
        lost - std::mem::replace(&mut self.counted, lost)
    }
}

/// An exporter that is not finished must not leave its couriers waiting for ever.
impl Drop for Exporter {
    fn drop(&mut self) {
        self.spans.queue.iter().for_each(|queue| queue.end());
        self.points.queue.iter().for_each(|queue| queue.end());
    }
}
