//! The sink that exports a run. It turns records into traces and metrics, and queues them for the
//! sending threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_meter_record::{Nanos, Record, RecordSink, Run};
use cpu_time::ThreadTime;
use jiff::{SignedDuration, Timestamp};

use crate::attributes;
use crate::config::{Config, Route, Signal};
use crate::metrics::{DeliveredTotals, Metrics, Schedule, Snapshot, State};
use crate::mode::Mode;
use crate::problem::ExportError;
use crate::queue::{self, Counts, Queue, QueueItem};
use crate::sender::BatchSender;
use crate::traces::{self, SpanFactory, StepTrace, Traces};
use crate::wire::encode::Encoder;

/// An hour of a large model's metrics, in 4 MB.
const MAX_QUEUED_POINTS: usize = 1 << 16;
/// How long the end of a live run waits for the collector.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
/// Prometheus stores times to a millisecond, and rejects a second value for the same time.
const MIN_SNAPSHOT_GAP: SignedDuration = SignedDuration::from_millis(1);

/// How much an export sent and lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExportReport {
    /// Spans that the collector accepted.
    pub sent_spans: u64,
    /// Metric data points that the collector accepted.
    pub sent_points: u64,
    /// Spans that never arrived.
    pub dropped_spans: u64,
    /// Metric data points that never arrived.
    pub dropped_points: u64,
    /// Detailed steps that got no trace, because of the limit on spans per second.
    pub skipped_steps: u64,
    /// The first problem, if there was any.
    pub problem: Option<ExportError>,
}

/// Exports one process of one run.
pub struct Exporter {
    mode: Mode,
    started: Timestamp,
    /// The latest known time in the run, from its start.
    elapsed: Nanos,
    /// Whether the run finished normally. `None` until its last record has come.
    finished: Option<bool>,
    traces: Option<Traces>,
    spans: SignalQueue<StepTrace>,
    skipped_steps: u64,
    metrics: Option<Metrics>,
    points: SignalQueue<Snapshot>,
    schedule: Schedule,
    next_snapshot: Nanos,
    last_snapshot: Timestamp,
    /// The CPU time of the thread that calls the exporter, as of the last snapshot.
    thread_time: Nanos,
}

/// A signal's queue. There is none if the signal is off, or if metrics go to the program's
/// provider.
struct SignalQueue<T> {
    queue: Option<Arc<Queue<T>>>,
    /// The losses that the `candle_meter.dropped` metric already includes.
    reported_lost: u64,
}

impl Exporter {
    /// Starts the sending threads. Pass it every record afterwards, including the run's header.
    pub fn start(config: &Config, run: &Run, mode: Mode) -> Self {
        let started = match mode {
            Mode::Live => run.started,
            Mode::Stored { shift } => run.started.checked_add(shift).unwrap_or(run.started),
        };
        let encoder = || Encoder::new(attributes::resource(run, &config.resource));
        let spans = config.traces.clone().map(|route| {
            let factory = SpanFactory::new(run, started, config.link.clone());
            let encoder = encoder();
            let (batch, delay) = (config.batch_spans, config.span_delay);
            queue::spawn(config.queue_spans, move |queue| match route {
                Route::Provider(tracer) => traces::provider::run(queue, &tracer, &factory),
                Route::Otlp(destination) => {
                    if let Some(mut sender) =
                        BatchSender::connect(&destination, Signal::Traces, mode, queue)
                    {
                        sender.run(batch, delay, |traces| {
                            encoder.traces(traces, &factory, batch)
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
                let delivered = config.sends_deltas.then(|| DeliveredTotals::new(started));
                let encoder = encoder();
                let points = queue::spawn(MAX_QUEUED_POINTS, move |queue| {
                    if let Some(mut sender) =
                        BatchSender::connect(&destination, Signal::Metrics, mode, queue)
                    {
                        sender.run_snapshots(&encoder, started, delivered);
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
            spans: SignalQueue::new(spans),
            skipped_steps: 0,
            metrics,
            points: SignalQueue::new(points),
            schedule: config.schedule,
            next_snapshot: Nanos::ZERO,
            last_snapshot: Timestamp::MIN,
            thread_time: Nanos::ZERO,
        }
    }

    /// Advances the run's clock, so that metrics are sent even while no record comes.
    pub fn advance(&mut self, elapsed: Nanos) {
        self.elapsed = self.elapsed.max(elapsed);
        if self.elapsed >= self.next_snapshot {
            self.next_snapshot = self.schedule.next(self.elapsed);
            self.snapshot(State::Active);
        }
    }

    /// The first problem so far.
    pub fn problem(&self) -> Option<ExportError> {
        self.spans.status().1.or(self.points.status().1)
    }

    /// Sends the remaining data. A live export waits for at most two seconds, or twelve if the
    /// collector responds that it is busy.
    pub fn finish(mut self) -> ExportReport {
        self.traces.iter_mut().for_each(Traces::end);
        self.enqueue_traces();
        self.snapshot(match (self.finished, self.mode) {
            (Some(true), _) => State::Finished,
            // The run was killed or is still going. Its metrics simply stop, as they would have
            // live.
            (None, Mode::Stored { .. }) => State::Active,
            _ => State::Failed,
        });
        let deadline = (self.mode == Mode::Live).then(|| Instant::now() + FINISH_TIMEOUT);
        // Both are closed first, so that they use the same time to finish.
        self.spans.close(deadline);
        self.points.close(deadline);
        self.spans.wait_until_sent(deadline);
        self.points.wait_until_sent(deadline);

        let (spans, points) = (self.spans.status().0, self.points.status().0);
        let [dropped_spans, dropped_points] =
            [spans, points].map(|counts| counts.accepted - counts.delivered);
        let has_lost_data = dropped_spans > 0 || dropped_points > 0;
        ExportReport {
            sent_spans: spans.delivered,
            sent_points: points.delivered,
            dropped_spans,
            dropped_points,
            skipped_steps: self.skipped_steps,
            problem: self
                .problem()
                .or(has_lost_data.then_some(ExportError::Behind)),
        }
    }

    fn enqueue_traces(&mut self) {
        while let Some(trace) = self.traces.as_mut().and_then(Traces::next_ready) {
            self.spans.send(trace, self.mode);
        }
    }

    fn snapshot(&mut self, state: State) {
        let skipped = self.traces.as_mut().map_or(0, Traces::take_skipped);
        self.skipped_steps += skipped;
        let Some(metrics) = &mut self.metrics else {
            return;
        };
        metrics.count_skipped(skipped);
        metrics.count_dropped("spans", self.spans.newly_lost());
        metrics.count_dropped("metric_points", self.points.newly_lost());
        let time = match self.mode {
            Mode::Live => {
                if let Ok(time) = ThreadTime::try_now() {
                    let total = Nanos::from(time.as_duration());
                    metrics.count_overhead("records", Some(total - self.thread_time));
                    self.thread_time = total;
                }
                // Over a month the run's own clock drifts from the backend's, which rejects future times.
                Ok(Timestamp::now())
            }
            Mode::Stored { .. } => self
                .started
                .checked_add(Duration::from_nanos(self.elapsed.0)),
        };
        let earliest = self.last_snapshot.checked_add(MIN_SNAPSHOT_GAP);
        self.last_snapshot = time
            .and_then(|time| Ok(time.max(earliest?)))
            .unwrap_or(Timestamp::MAX);
        let snapshot = metrics.snapshot(self.last_snapshot, self.elapsed, state);
        self.points.send(snapshot, self.mode);
    }
}

impl RecordSink for Exporter {
    fn record(&mut self, record: &Record) {
        if let Some(metrics) = &mut self.metrics {
            metrics.record(record);
        }
        if let Some(traces) = &mut self.traces {
            traces.record(record);
        }
        self.enqueue_traces();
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

impl<T: QueueItem> SignalQueue<T> {
    fn new(queue: Option<Arc<Queue<T>>>) -> Self {
        Self {
            queue,
            reported_lost: 0,
        }
    }

    fn send(&self, item: T, mode: Mode) {
        match (&self.queue, mode) {
            (Some(queue), Mode::Live) => queue.push(item),
            (Some(queue), Mode::Stored { .. }) => queue.push_blocking(item),
            (None, _) => {}
        }
    }

    fn close(&self, deadline: Option<Instant>) {
        if let Some(queue) = &self.queue {
            queue.close(deadline);
        }
    }

    fn wait_until_sent(&self, deadline: Option<Instant>) {
        if let Some(queue) = &self.queue {
            queue.wait_until_sent(deadline);
        }
    }

    fn status(&self) -> (Counts, Option<ExportError>) {
        self.queue
            .as_ref()
            .map(|queue| queue.status())
            .unwrap_or_default()
    }

    fn newly_lost(&mut self) -> u64 {
        let lost = self.status().0.lost;
        lost - std::mem::replace(&mut self.reported_lost, lost)
    }
}

/// Stops the sending threads if `finish` was never called.
impl Drop for Exporter {
    fn drop(&mut self) {
        self.spans.queue.iter().for_each(|queue| queue.end());
        self.points.queue.iter().for_each(|queue| queue.end());
    }
}
