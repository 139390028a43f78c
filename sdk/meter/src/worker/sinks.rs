//! Turns records into the events of [`crate::sink`], and delivers them to the program's sinks. Each
//! sink has a thread and a bounded queue of its own, so the worker waits for a sink only when the run
//! ends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};
use std::{io, thread};

use candle_meter_analysis::{Breakdown, Summary};
use candle_meter_record::{Call, LayerId, Nanos, Record, Step, Times};
use rustc_hash::FxHashMap;

use crate::sink::{Event, LayerTimes, Sink, StepEvent};
use crate::warning::Warning;

/// Steps are dropped while a sink's queue has this many entries, of about 60 bytes each.
const MAX_QUEUED_ENTRIES: usize = 1 << 17;
/// A step counts as this many entries, and as one more for each layer and named value.
const ENTRIES_PER_STEP: usize = 16;
/// How long the end of a run waits for all the sinks together.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);
const SINK_PANICKED: Warning = Warning::Panicked("A sink");

#[derive(Default)]
pub(super) struct UserSinks {
    threads: Vec<SinkThread>,
    /// Each layer's path and parent.
    layers: FxHashMap<LayerId, (Arc<str>, Option<LayerId>)>,
    /// Why a sink has no thread, until that is reported.
    spawn_error: Option<io::Error>,
}

struct SinkThread {
    events: mpsc::Sender<Event>,
    backlog: Arc<Backlog>,
    /// How many steps found the queue full.
    dropped_steps: usize,
    /// Gets a message when the sink has finished, and disconnects without one if it panics.
    done: mpsc::Receiver<()>,
}

/// The steps that a sink has been sent, and has not finished handling.
#[derive(Default)]
struct Backlog {
    steps: AtomicUsize,
    entries: AtomicUsize,
}

impl UserSinks {
    pub(super) fn start(sinks: Vec<Box<dyn Sink>>) -> Self {
        let mut started = Self::default();
        for sink in sinks {
            match SinkThread::spawn(sink) {
                Ok(thread) => started.threads.push(thread),
                Err(error) => started.spawn_error = Some(error),
            }
        }
        started
    }

    pub(super) fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    pub(super) fn record(&mut self, record: &Record) {
        match record {
            _ if self.is_empty() => {}
            Record::Layer(layer) => {
                self.layers
                    .insert(layer.id, (layer.path.as_str().into(), layer.parent));
            }
            Record::Step(step) => self.send(&Event::Step(self.step_event(step))),
            Record::Finding(finding) => self.send(&Event::Finding(finding.clone())),
            _ => {}
        }
    }

    /// Removes the sinks that have panicked, and returns what has gone wrong since the last call.
    pub(super) fn check(&mut self) -> Option<Warning> {
        if let Some(error) = self.spawn_error.take() {
            return Some(Warning::NoSinkThread(error));
        }
        let before = self.threads.len();
        self.threads
            .retain(|thread| thread.done.try_recv() == Err(TryRecvError::Empty));
        (self.threads.len() < before).then_some(SINK_PANICKED)
    }

    /// Sends the last event, waits a limited time for the sinks, and returns what went wrong.
    pub(super) fn finish(&mut self, summary: Summary) -> Vec<Warning> {
        self.send(&Event::End(summary.into()));
        // A timeout must expire even on a test's manual clock, so this is the real one.
        let deadline = Instant::now() + FINISH_TIMEOUT;
        let (mut warnings, mut steps, mut timeout) = (Vec::new(), 0, None);
        for sink in self.threads.drain(..) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            match sink.done.recv_timeout(time_left) {
                Ok(()) => steps += sink.dropped_steps,
                Err(RecvTimeoutError::Disconnected) => warnings.push(SINK_PANICKED),
                Err(RecvTimeoutError::Timeout) => {
                    steps += sink.dropped_steps + sink.backlog.steps.load(Relaxed);
                    timeout = Some(FINISH_TIMEOUT);
                }
            }
        }
        match timeout {
            Some(timeout) => warnings.push(Warning::SinkTimeout { steps, timeout }),
            None if steps > 0 => warnings.push(Warning::SlowSink { steps }),
            None => {}
        }
        warnings
    }

    /// Only steps are dropped. The other events are few: a run gives each finding once.
    fn send(&mut self, event: &Event) {
        for sink in &mut self.threads {
            if let Some(entries) = step_entries(event) {
                if sink.backlog.entries.load(Relaxed) >= MAX_QUEUED_ENTRIES {
                    sink.dropped_steps += 1;
                    continue;
                }
                sink.backlog.steps.fetch_add(1, Relaxed);
                sink.backlog.entries.fetch_add(entries, Relaxed);
            }
            // This fails only if the sink has panicked, which `check` or `finish` reports.
            let _ = sink.events.send(event.clone());
        }
    }

    fn step_event(&self, step: &Step) -> StepEvent {
        let (parts, values) = (&step.parts, &step.values);
        let mut breakdown_ms = Breakdown::default();
        breakdown_ms.data = Some(parts.data_ns.as_millis());
        breakdown_ms.forward = parts.forward_ns.map(Nanos::as_millis);
        breakdown_ms.backward = parts.backward_ns.map(Nanos::as_millis);
        breakdown_ms.optimizer = parts.optimizer_ns.map(Nanos::as_millis);
        breakdown_ms.other = Some((parts.other_ns + parts.meter_ns).as_millis());
        let named = values.named.iter();
        StepEvent {
            index: step.index,
            phase: step.phase.clone(),
            training: step.training,
            warmup: step.warmup,
            breakdown_ms,
            samples: values.samples,
            tokens: values.tokens,
            loss: values.loss.map(|loss| loss.0),
            values: named.map(|(name, value)| (name.clone(), value.0)).collect(),
            layers: self.layer_times(&step.calls),
        }
    }

    fn layer_times(&self, calls: &[Call]) -> Vec<LayerTimes> {
        // Each layer's own time, and its time with the layers inside it.
        let mut times = BTreeMap::<LayerId, (Times, Times)>::new();
        for call in calls {
            times.entry(call.layer).or_default().0 += call.own;
            for layer in std::iter::successors(Some(call.layer), |id| self.layers.get(id)?.1) {
                times.entry(layer).or_default().1 += call.own;
            }
        }
        let row = |(layer, (own, total)): (LayerId, (Times, Times))| {
            Some(LayerTimes {
                path: self.layers.get(&layer)?.0.clone(),
                forward_ms: total.forward_ns.as_millis(),
                backward_ms: total.backward_ns.map(Nanos::as_millis),
                self_forward_ms: own.forward_ns.as_millis(),
                self_backward_ms: own.backward_ns.map(Nanos::as_millis),
            })
        };
        times.into_iter().filter_map(row).collect()
    }
}

impl SinkThread {
    fn spawn(mut sink: Box<dyn Sink>) -> io::Result<Self> {
        let (events, queue) = mpsc::channel();
        let (report_done, done) = mpsc::channel();
        let backlog = Arc::<Backlog>::default();
        let handle = Self {
            events,
            backlog: backlog.clone(),
            dropped_steps: 0,
            done,
        };
        let deliver = move || {
            for event in queue {
                let (entries, is_last) = (step_entries(&event), matches!(event, Event::End(_)));
                sink.handle(event);
                if let Some(entries) = entries {
                    backlog.steps.fetch_sub(1, Relaxed);
                    backlog.entries.fetch_sub(entries, Relaxed);
                }
                if is_last {
                    break;
                }
            }
            // Dropped first, so that a sink that flushes on drop has done so when the run ends.
            drop(sink);
            let _ = report_done.send(());
        };
        // Not `clock::spawn`: a test's manual clock would wait for this thread to sleep on it.
        thread::Builder::new()
            .name("candle-meter-sink".into())
            .spawn(deliver)?;
        Ok(handle)
    }
}

/// A step's size in the queue, or `None` for any other event.
fn step_entries(event: &Event) -> Option<usize> {
    match event {
        Event::Step(step) => Some(ENTRIES_PER_STEP + step.layers.len() + step.values.len()),
        _ => None,
    }
}
