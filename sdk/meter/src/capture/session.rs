//! What all the threads that use one meter share: its settings, its device clock, the names of
//! its variables, and the queue to its worker.

use std::hint::black_box;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use candle_core::Device;
use candle_meter_record::clock::Instant;
use candle_nn::VarMap;
use rustc_hash::FxHashSet;

use super::id_sampler::IdSampler;
use super::mark::Activity;
use super::queue::TraceSender;
use super::trace::{ClockReading, Trace};
use crate::config::{Detail, Settings};
use crate::device::DeviceClock;
use crate::graph::{IdSource, VariableMaps, can_read_operators};
use crate::memory::MemoryWatch;
use crate::sync::lock;

const MAX_PHASES: usize = 1000;

pub(crate) struct Session {
    pub(super) detail: Detail,
    pub(super) warmup_steps: u64,
    /// Whether OpenTelemetry traces are exported. If so, the step after a slow one is detailed, so
    /// that its trace can show the cause.
    pub(super) sends_traces: bool,
    pub(super) device: Device,
    pub(super) clock: Option<DeviceClock>,
    pub(super) queue: TraceSender,
    /// `None` on a device's clock.
    pub(super) id_sampler: Option<IdSampler>,
    pub(super) memory: MemoryWatch,
    /// What a layer boundary costs on this host, not counting a device event.
    pub(super) mark_cost: Duration,
    variables: Mutex<VariableMaps>,
    phases: Mutex<FxHashSet<Arc<str>>>,
    next_step: AtomicU64,
    running: AtomicBool,
}

/// What measures a run, besides the host's clock. Training threads and the worker share them.
#[derive(Clone)]
pub(crate) struct Instruments {
    pub(crate) clock: Option<DeviceClock>,
    /// `None` on a device's clock.
    pub(crate) id_sampler: Option<IdSampler>,
    pub(crate) memory: MemoryWatch,
}

impl Instruments {
    pub(crate) fn start(device: &Device, clock: Option<DeviceClock>, run_file: &Path) -> Self {
        // Checked now, as the check makes tensors and those of a step are counted.
        let needs_sampler = can_read_operators() && clock.is_none();
        let ids = IdSource::new();
        // Without the sampler, the first detailed step gives a warning.
        let id_sampler =
            (ids.clone().filter(|_| needs_sampler)).and_then(|ids| IdSampler::spawn(ids).ok());
        let sampler = id_sampler.clone();
        let tensors = move || {
            let samples = sampler.as_ref().map_or(0, IdSampler::ids_taken);
            ids.as_ref()?.next().checked_sub(samples)
        };
        Self {
            memory: MemoryWatch::start(device, run_file, Box::new(tensors)),
            clock,
            id_sampler,
        }
    }

    /// Ends their threads.
    pub(crate) fn stop(&self) {
        self.id_sampler.iter().for_each(IdSampler::stop);
        self.memory.stop();
    }
}

impl Session {
    pub(crate) fn new(
        settings: &Settings,
        sends_traces: bool,
        device: &Device,
        Instruments {
            clock,
            id_sampler,
            memory,
        }: Instruments,
        vars: Vec<VarMap>,
        queue: TraceSender,
    ) -> Self {
        Self {
            detail: settings.detail,
            warmup_steps: settings.warmup_steps,
            sends_traces,
            device: device.clone(),
            clock,
            variables: VariableMaps::new(vars).into(),
            queue,
            id_sampler,
            memory,
            mark_cost: measure_mark_cost(),
            phases: Mutex::default(),
            next_step: settings.first_step.into(),
            running: true.into(),
        }
    }

    pub(super) fn stop(&self) {
        self.running.store(false, Relaxed);
        self.id_sampler.iter().for_each(IdSampler::stop);
        self.memory.stop();
        // A guard or another thread may keep the session alive, but must not keep the weights.
        *self.variables() = VariableMaps::default();
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.load(Relaxed)
    }

    /// Whether there are steps or phases that the worker has not read yet.
    pub(crate) fn has_backlog(&self) -> bool {
        self.queue.has_backlog()
    }

    pub(super) fn variables(&self) -> MutexGuard<'_, VariableMaps> {
        lock(&self.variables)
    }

    /// Whether a phase of this path gets figures of its own, given the limit on phases.
    pub(super) fn admits_phase(&self, path: &Arc<str>) -> bool {
        let mut phases = lock(&self.phases);
        phases.contains(path) || (phases.len() < MAX_PHASES && phases.insert(path.clone()))
    }

    pub(super) fn samples_taken(&self) -> usize {
        self.id_sampler.as_ref().map_or(0, IdSampler::samples_taken)
    }

    /// The index that the next training step to end will have.
    pub(super) fn step_index(&self) -> u64 {
        self.next_step.load(Relaxed)
    }

    pub(super) fn next_step_index(&self) -> u64 {
        self.next_step.fetch_add(1, Relaxed)
    }

    /// The program's current OpenTelemetry span, if traces are exported.
    pub(super) fn traceparent(&self) -> Option<String> {
        #[cfg(feature = "otlp")]
        if self.sends_traces {
            return candle_meter_otlp::current_traceparent();
        }
        None
    }

    pub(super) fn start_trace(
        &self,
        phase: Arc<str>,
        at: ClockReading,
        activity: Activity,
    ) -> Box<Trace> {
        let mut trace = self.queue.empty_trace();
        trace.running = Some(self.memory.running.clone());
        trace.start(phase, self.clock.clone(), at, activity);
        trace
    }

    /// Replaces `trace` by a new one that starts at its last mark, and returns the old one.
    pub(super) fn cut_trace(&self, trace: &mut Box<Trace>, next: Activity) -> Box<Trace> {
        let next = self.start_trace(trace.phase.clone(), trace.last_reading(), next);
        std::mem::replace(trace, next)
    }
}

/// Takes the quickest of a few rounds, so that one interruption does not count.
fn measure_mark_cost() -> Duration {
    const MARKS: u32 = 16;
    let id_source = IdSource::new();
    let round = |_| {
        let start = Instant::now();
        for _ in 0..MARKS {
            black_box((id_source.as_ref().map(IdSource::next), Instant::now()));
        }
        start.elapsed() / MARKS
    };
    (0..4).map(round).min().unwrap_or_default()
}
