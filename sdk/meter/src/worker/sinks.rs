//! Turns records into the events of [`crate::sink`], and delivers them to the program's sinks. Each
//! sink has a thread and a bounded queue of its own, so the worker waits for a sink only when the run
//! ends.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Mutex};
// Timeouts must expire even on a test's manual clock, so this file uses the real one.
use std::time::{Duration, Instant};
use std::{io, thread};

use candle_meter_analysis::{Breakdown, Summary};
use candle_meter_record::{Call, Clock, LayerId, Nanos, Record, Step, Times};
use rustc_hash::FxHashMap;

use crate::sink::{Event, LayerTimes, Sink, StepEvent};
use crate::sync::lock;
use crate::warning::Warning;

/// Steps are dropped while a sink's queue has this many entries, of about 60 bytes each.
const MAX_QUEUED_ENTRIES: usize = 1 << 17;
/// A step counts as this many entries, and as one more for each layer and named value.
const ENTRIES_PER_STEP: usize = 16;
/// How long a finding waits behind queued steps before it overtakes them.
const MAX_FINDING_WAIT: Duration = Duration::from_secs(1);
/// How long [`Event::End`] waits behind queued steps. Those that it overtakes are never delivered.
/// The rest of [`FINISH_TIMEOUT`] is for the sink to handle it and to be dropped.
const MAX_END_WAIT: Duration = Duration::from_secs(3);
/// How long the end of a run waits for all the sinks together.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);
const SINK_PANICKED: Warning = Warning::Panicked("A sink");

#[derive(Default)]
pub(super) struct UserSinks {
    threads: Vec<SinkThread>,
    /// The steps of the run so far.
    steps: usize,
    clock: Clock,
    /// Each layer's path and parent.
    layers: FxHashMap<LayerId, (Arc<str>, Option<LayerId>)>,
    /// Why a sink has no thread, until that is reported.
    spawn_error: Option<io::Error>,
}

struct SinkThread {
    /// Such as `Sink 2 of 3`, in the order in which the program added them.
    name: String,
    queue: Arc<Mutex<Queue>>,
    /// Gets one message for each event in `queue`.
    wake: mpsc::Sender<()>,
    /// Gets a message when the sink has finished, and disconnects without one if it panics.
    done: mpsc::Receiver<()>,
}

/// The events that wait for one sink.
#[derive(Default)]
struct Queue {
    events: VecDeque<Event>,
    /// For each event that is not a step, when it overtakes the steps before it.
    deadlines: VecDeque<Instant>,
    /// The size of the queued steps.
    entries: usize,
    /// How many steps the sink has finished handling.
    handled_steps: usize,
}

impl UserSinks {
    pub(super) fn start(sinks: Vec<Box<dyn Sink>>) -> Self {
        let (mut started, count) = (Self::default(), sinks.len());
        for (sink, number) in sinks.into_iter().zip(1..) {
            match SinkThread::spawn(sink, format!("Sink {number} of {count}")) {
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
            Record::Run(run) => self.clock = run.clock,
            Record::Layer(layer) => {
                self.layers
                    .insert(layer.id, (layer.path.as_str().into(), layer.parent));
            }
            Record::Step(step) => {
                self.steps += 1;
                self.send(&Event::Step(self.step_event(step)));
            }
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
        let deadline = Instant::now() + FINISH_TIMEOUT;
        let (mut warnings, mut slow_sinks) = (Vec::new(), Vec::new());
        for sink in self.threads.drain(..) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            let outcome = sink.done.recv_timeout(time_left);
            let (name, missed) = (sink.name, self.steps - lock(&sink.queue).handled_steps);
            match outcome {
                Ok(()) if missed == 0 => {}
                Ok(()) => {
                    slow_sinks.push(format!("{name} was too slow, and missed {missed} steps."))
                }
                Err(RecvTimeoutError::Timeout) => slow_sinks.push(format!(
                    "{name} had not finished {FINISH_TIMEOUT:?} after the run ended, so the meter \
                     stopped waiting for it. It had not handled {missed} steps by then."
                )),
                Err(RecvTimeoutError::Disconnected) => warnings.push(SINK_PANICKED),
            }
        }
        if !slow_sinks.is_empty() {
            warnings.push(Warning::SlowSinks(slow_sinks.join(" ")));
        }
        warnings
    }

    fn send(&self, event: &Event) {
        for sink in &self.threads {
            if lock(&sink.queue).push(event) {
                // This fails only if the sink has panicked, which `check` or `finish` reports.
                let _ = sink.wake.send(());
            }
        }
    }

    fn step_event(&self, step: &Step) -> StepEvent {
        let values = &step.values;
        let named = values.named.iter();
        StepEvent {
            index: step.index,
            phase: step.phase.clone(),
            training: step.training,
            warmup: step.warmup,
            breakdown_ms: Breakdown::mean(&step.parts, 1),
            data_basis: step.data_basis,
            clock: self.clock,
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
    fn spawn(mut sink: Box<dyn Sink>, name: String) -> io::Result<Self> {
        let (wake, woken) = mpsc::channel();
        let (report_done, done) = mpsc::channel();
        let queue = Arc::<Mutex<Queue>>::default();
        let handle = Self {
            name,
            queue: queue.clone(),
            wake,
            done,
        };
        let deliver = move || {
            for event in woken.iter().filter_map(|()| lock(&queue).pop()) {
                let is_step = matches!(event, Event::Step(_));
                let is_last = matches!(event, Event::End(_));
                sink.handle(event);
                lock(&queue).handled_steps += usize::from(is_step);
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

impl Queue {
    /// Returns whether the event was queued. Only steps are dropped. The other events are few: a
    /// run gives each finding once.
    fn push(&mut self, event: &Event) -> bool {
        match event {
            Event::Step(_) if self.entries >= MAX_QUEUED_ENTRIES => return false,
            Event::Step(step) => self.entries += entries(step),
            Event::Finding(_) => self.deadlines.push_back(Instant::now() + MAX_FINDING_WAIT),
            Event::End(_) => self.deadlines.push_back(Instant::now() + MAX_END_WAIT),
        }
        self.events.push_back(event.clone());
        true
    }

    /// Takes the oldest event or, if a finding or the end has waited long enough, that one.
    fn pop(&mut self) -> Option<Event> {
        let is_overdue = (self.deadlines.front()).is_some_and(|&due| due <= Instant::now());
        let is_next = |event: &Event| !is_overdue || !matches!(event, Event::Step(_));
        let index = self.events.iter().position(is_next)?;
        let event = self.events.remove(index)?;
        if let Event::Step(step) = &event {
            self.entries -= entries(step);
        } else {
            self.deadlines.pop_front();
        }
        Some(event)
    }
}

/// A step's size in the queue.
fn entries(step: &StepEvent) -> usize {
    ENTRIES_PER_STEP + step.layers.len() + step.values.len()
}
