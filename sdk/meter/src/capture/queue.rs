//! The queue from the training threads to the worker. It is bounded, and sending never waits.
//!
//! The worker returns emptied traces for reuse. Between two steps the allocator has a whole freed
//! graph to sort through, so even one small allocation there would cost more than the rest of the
//! step's bookkeeping.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::Nanos;

use super::trace::Trace;

// The backlog is counted in a trace's entries, of about 40 bytes each.
/// Above this the worker is woken early. Below it, sending makes no system call.
const WAKE_AT: usize = 1 << 15;
/// Above this, steps keep their totals and lose their layer detail.
const CONGESTED_AT: usize = 1 << 18;
/// Above this, steps are dropped and counted.
const FULL_AT: usize = 1 << 19;
/// More traces than a full backlog can have.
const SLOTS: usize = FULL_AT / 16;
/// Empty traces are kept up to this total capacity in marks, which is about 4 MiB with their calls.
const MAX_POOLED_MARKS: usize = 1 << 16;

#[derive(Default)]
struct Shared {
    backlog: AtomicUsize,
    dropped_steps: AtomicU64,
    /// Whether the device's times have shown a slow step since a training thread last checked.
    slow_step: AtomicBool,
    /// The device's time that the last detailed step spent on the meter's events and probes.
    device_cost_ns: AtomicU64,
    pool: Mutex<TracePool>,
}

#[derive(Default)]
struct TracePool {
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    traces: Vec<Box<Trace>>,
    marks: usize,
}

impl Shared {
    fn recycle(&self, mut trace: Box<Trace>) {
        trace.clear();
        if let Ok(mut pool) = self.pool.try_lock()
            && pool.marks < MAX_POOLED_MARKS
        {
            pool.marks += capacity(&trace);
            pool.traces.push(trace);
        }
    }

    fn reuse(&self) -> Option<Box<Trace>> {
        let mut pool = self.pool.try_lock().ok()?;
        let trace = pool.traces.pop()?;
        pool.marks -= capacity(&trace);
        Some(trace)
    }
}

fn capacity(empty: &Trace) -> usize {
    empty.entries() + empty.marks.capacity()
}

/// The training threads' end of the queue.
pub(crate) struct TraceSender {
    traces: mpsc::SyncSender<Box<Trace>>,
    shared: Arc<Shared>,
    worker: Option<Thread>,
}

/// The worker's end of the queue.
pub(crate) struct TraceReceiver {
    traces: mpsc::Receiver<Box<Trace>>,
    shared: Arc<Shared>,
    next: Option<Box<Trace>>,
}

pub(crate) fn trace_queue() -> (TraceSender, TraceReceiver) {
    let (sender, receiver) = mpsc::sync_channel(SLOTS);
    let shared = Arc::<Shared>::default();
    let sender = TraceSender {
        traces: sender,
        shared: shared.clone(),
        worker: None,
    };
    let receiver = TraceReceiver {
        traces: receiver,
        shared,
        next: None,
    };
    (sender, receiver)
}

impl TraceSender {
    /// Sets the thread to wake when traces pile up.
    pub(crate) fn set_worker(&mut self, worker: Thread) {
        self.worker = Some(worker);
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.shared.backlog.load(Relaxed) > 0
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.shared.backlog.load(Relaxed) > CONGESTED_AT
    }

    pub(crate) fn take_slow_step(&self) -> bool {
        self.shared.slow_step.load(Relaxed) && self.shared.slow_step.swap(false, Relaxed)
    }

    pub(crate) fn device_cost(&self) -> Duration {
        Duration::from_nanos(self.shared.device_cost_ns.load(Relaxed))
    }

    pub(crate) fn empty_trace(&self) -> Box<Trace> {
        self.shared.reuse().unwrap_or_default()
    }

    pub(crate) fn discard(&self, trace: Box<Trace>) {
        self.shared.recycle(trace);
    }

    pub(crate) fn send(&self, trace: Box<Trace>) {
        let (backlog, dropped_steps) = (&self.shared.backlog, &self.shared.dropped_steps);
        if backlog.load(Relaxed) > FULL_AT {
            dropped_steps.fetch_add(trace.is_step().into(), Relaxed);
            return;
        }
        let entries = trace.entries();
        let backlog = backlog.fetch_add(entries, Relaxed) + entries;
        if self.traces.try_send(trace).is_ok() && backlog > WAKE_AT {
            self.wake_worker();
        }
    }

    pub(crate) fn wake_worker(&self) {
        self.worker.iter().for_each(Thread::unpark);
    }
}

impl TraceReceiver {
    /// The oldest trace, if it is `ready`. One that is not stays in the backlog.
    pub(crate) fn next_if(&mut self, ready: impl FnOnce(&mut Trace) -> bool) -> Option<Box<Trace>> {
        if self.next.is_none() {
            self.next = self.traces.try_recv().ok();
        }
        let trace = self.next.take_if(|trace| ready(trace))?;
        self.shared.backlog.fetch_sub(trace.entries(), Relaxed);
        Some(trace)
    }

    /// Whether the last call of [`next_if`](Self::next_if) found a trace that was not ready.
    pub(crate) fn is_waiting(&self) -> bool {
        self.next.is_some()
    }

    pub(crate) fn recycle(&self, trace: Box<Trace>) {
        self.shared.recycle(trace);
    }

    pub(crate) fn report_slow_step(&self) {
        self.shared.slow_step.store(true, Relaxed);
    }

    pub(crate) fn report_device_cost(&self, cost: Nanos) {
        self.shared.device_cost_ns.store(cost.0, Relaxed);
    }

    pub(crate) fn take_dropped_steps(&self) -> u64 {
        self.shared.dropped_steps.swap(0, Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::capture::{self, Instruments, Session, ThreadState};
    use crate::config::Settings;
    use crate::{Detail, layer};

    #[test]
    fn a_stalled_worker_costs_detail_then_steps_and_never_blocks() {
        const STEPS: u64 = 40_000;
        let (sender, mut receiver) = trace_queue();
        let mut settings = Settings::new("stalled".into());
        settings.detail = Detail::All;
        let folder = tempfile::tempdir().unwrap();
        let session = Session::new(
            &settings,
            false,
            &Device::Cpu,
            Instruments::start(&Device::Cpu, None, &folder.path().join("run")),
            Vec::new(),
            sender,
        );
        let session = capture::start_session(session);
        for _ in 0..STEPS {
            capture::with_state(&session, ThreadState::open_step);
            layer("layer", || ());
        }
        capture::stop_session(&session);

        let kept: Vec<_> = std::iter::from_fn(|| receiver.next_if(|_| true)).collect();
        let detailed = kept.partition_point(|trace| trace.has_detail());
        assert!(0 < detailed && detailed < kept.len());
        assert!(kept.iter().map(|trace| trace.entries()).sum::<usize>() < FULL_AT + 100);
        let dropped = receiver.take_dropped_steps();
        assert!(dropped > 0);
        assert_eq!(kept.len() as u64 + dropped, STEPS);
    }
}
