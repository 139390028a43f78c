//! The one way from the training threads to the worker. It is bounded, and sending never waits.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::Thread;

use crate::capture::Trace;

// The backlog is counted in a trace's entries, of about 50 bytes each.
/// Above this the worker is woken early. Below it, sending makes no system call.
const WAKE_AT: usize = 1 << 15;
/// Above this, steps keep their totals and lose their layer detail.
const CONGESTED_AT: usize = 1 << 18;
/// Above this, steps are dropped and counted.
const FULL_AT: usize = 1 << 19;

#[derive(Default)]
struct Counters {
    backlog: AtomicUsize,
    dropped_steps: AtomicU64,
}

/// The sending end, before it knows which thread to wake.
pub(crate) struct Sender(mpsc::Sender<Trace>, Arc<Counters>);

pub(crate) struct Outbox {
    traces: mpsc::Sender<Trace>,
    counters: Arc<Counters>,
    worker: Thread,
}

pub(crate) struct Inbox {
    traces: mpsc::Receiver<Trace>,
    counters: Arc<Counters>,
    next: Option<Trace>,
}

pub(crate) fn channel() -> (Sender, Inbox) {
    let (sender, traces) = mpsc::channel();
    let counters = Arc::<Counters>::default();
    let sender = Sender(sender, counters.clone());
    let next = None;
    (
        sender,
        Inbox {
            traces,
            counters,
            next,
        },
    )
}

impl Sender {
    pub(crate) fn waking(self, worker: Thread) -> Outbox {
        let Self(traces, counters) = self;
        Outbox {
            traces,
            counters,
            worker,
        }
    }
}

impl Outbox {
    pub(crate) fn is_congested(&self) -> bool {
        self.counters.backlog.load(Relaxed) > CONGESTED_AT
    }

    pub(crate) fn send(&self, trace: Trace) {
        let Counters {
            backlog,
            dropped_steps,
        } = &*self.counters;
        if backlog.load(Relaxed) > FULL_AT {
            dropped_steps.fetch_add(trace.is_step().into(), Relaxed);
            return;
        }
        let entries = trace.entries();
        let backlog = backlog.fetch_add(entries, Relaxed) + entries;
        if self.traces.send(trace).is_ok() && backlog > WAKE_AT {
            self.worker.unpark();
        }
    }
}

impl Inbox {
    /// The oldest trace, if it is `ready`. One that is not stays in the backlog.
    pub(crate) fn next_if(&mut self, ready: impl FnOnce(&Trace) -> bool) -> Option<Trace> {
        if self.next.is_none() {
            self.next = self.traces.try_recv().ok();
        }
        let trace = self.next.take_if(|trace| ready(trace))?;
        self.counters.backlog.fetch_sub(trace.entries(), Relaxed);
        Some(trace)
    }

    /// Whether the last call of [`next_if`](Self::next_if) found a trace that was not ready.
    pub(crate) fn is_waiting(&self) -> bool {
        self.next.is_some()
    }

    pub(crate) fn take_dropped_steps(&self) -> u64 {
        self.counters.dropped_steps.swap(0, Relaxed)
    }
}
