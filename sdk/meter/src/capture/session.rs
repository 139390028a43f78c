use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use candle_core::Device;
use candle_nn::VarMap;
use quanta::Instant;
use rustc_hash::FxHashSet;

use super::variable_names::NameWatcher;
use super::watermark::Mint;
use super::{Lane, RUNNING_METERS};
use crate::Detail;
use crate::device::DeviceClock;
use crate::queue::Outbox;
use crate::settings::Settings;

const MAX_PHASES: usize = 1000;

/// What all the lanes of one meter share.
pub(crate) struct Session {
    pub(super) detail: Detail,
    pub(super) warmup_steps: u64,
    /// If so, the step after a slow one gets detail, to show why in its trace.
    pub(super) sends_traces: bool,
    pub(super) device: Device,
    pub(super) clock: Option<DeviceClock>,
    pub(super) outbox: Outbox,
    /// What a layer boundary costs on this host, apart from a device event.
    pub(super) mark_cost: Duration,
    variables: Mutex<NameWatcher>,
    /// Until a training step has shown which parameters get a gradient.
    pub(super) wants_census: AtomicBool,
    phases: Mutex<FxHashSet<Arc<str>>>,
    next_step: AtomicU64,
    running: AtomicBool,
}

impl Session {
    pub(crate) fn start(
        settings: &Settings,
        sends_traces: bool,
        device: &Device,
        clock: Option<DeviceClock>,
        vars: Vec<VarMap>,
        outbox: Outbox,
    ) -> Arc<Self> {
        let session = Arc::new(Self {
            detail: settings.detail,
            warmup_steps: settings.warmup_steps,
            sends_traces,
            device: device.clone(),
            clock,
            variables: NameWatcher::new(vars).into(),
            outbox,
            mark_cost: measure_mark_cost(),
            wants_census: true.into(),
            phases: Mutex::default(),
            next_step: settings.first_step.into(),
            running: true.into(),
        });
        RUNNING_METERS.fetch_add(1, Relaxed);
        // With a lane, this thread's layer calls before the first step do not count as strays.
        super::with_lane(&session, |_| ());
        session
    }

    /// Closes what is open on this thread. Other threads let go of their lanes when they next look.
    pub(crate) fn stop(self: &Arc<Self>) {
        super::with_lane(self, Lane::close_all);
        self.running.store(false, Relaxed);
        RUNNING_METERS.fetch_sub(1, Relaxed);
        // A guard or another thread may hold on to the session, but must not hold on to the weights.
        *self.variables() = NameWatcher::default();
        super::with_lane(self, |_| ());
    }

    pub(super) fn variables(&self) -> MutexGuard<'_, NameWatcher> {
        self.variables
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a phase of this path may have figures of its own.
    pub(super) fn admits_phase(&self, path: &Arc<str>) -> bool {
        let mut phases = self.phases.lock().unwrap_or_else(PoisonError::into_inner);
        phases.contains(path) || (phases.len() < MAX_PHASES && phases.insert(path.clone()))
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.load(Relaxed)
    }

    pub(super) fn next_step_index(&self) -> u64 {
        self.next_step.fetch_add(1, Relaxed)
    }
}

/// The quickest of a few rounds, so that one interruption does not count.
fn measure_mark_cost() -> Duration {
    const MARKS: u32 = 16;
    let mint = Mint::new();
    let round = |_| {
        let start = Instant::now();
        for _ in 0..MARKS {
            black_box((mint.as_ref().map(Mint::next), Instant::now()));
        }
        start.elapsed() / MARKS
    };
    (0..4).map(round).min().unwrap_or_default()
}
