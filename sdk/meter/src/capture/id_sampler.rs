//! Samples candle's id counter from a thread of its own, during the forward pass of a detailed step.
//!
//! candle numbers a tensor once its values exist. So the operator that is running at a sample is
//! the one that makes the next tensor. That needs no hook, and sees custom operations too.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::Nanos;
use candle_meter_record::clock::{self, Instant};

use crate::graph::IdSource;
use crate::sync::lock;
use crate::time_slice;

/// The shortest mean time between samples.
const MIN_PERIOD: Duration = Duration::from_micros(250);
/// After this many periods they grow with the pass, so that an hour has only ten times as many.
const EVEN_PERIODS: u32 = 1000;
/// Older samples are dropped. The worker reads a step's samples soon after it has ended.
const MAX_SAMPLES: usize = 1 << 15;
/// The shortest period doubles each time that a step has taken this many samples, so that those of
/// any number of accumulated batches are kept.
const SAMPLES_PER_DOUBLING: usize = MAX_SAMPLES / 32;
/// The thread is awake from this many periods before an announced pass is due, until as many after.
const EARLY_PERIODS: u32 = 4;
const IDLE: Duration = Duration::from_secs(3600);

/// One reading of the counter.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    /// The id that the sample took.
    pub(crate) tensor_id: usize,
    pub(crate) at: Instant,
    /// The mean time between samples then.
    pub(crate) period: Duration,
    /// The random time at which it was due. `None` if the start of a pass woke the thread for it.
    pub(crate) deadline: Option<Instant>,
}

#[derive(Default)]
struct Shared {
    /// How many training threads want samples.
    requests: AtomicUsize,
    /// How many times that has risen from none.
    generation: AtomicUsize,
    period_ns: AtomicU64,
    /// Whether a pass is expected that the thread has yet to prepare for.
    is_announced: AtomicBool,
    /// Whether the thread already wakes at random times, for an announced pass.
    is_ready: AtomicBool,
    samples_taken: AtomicUsize,
    is_stopped: AtomicBool,
    /// The training threads never lock this.
    samples: Mutex<VecDeque<Sample>>,
}

/// A handle to the sampling thread.
#[derive(Clone)]
pub(crate) struct IdSampler {
    shared: Arc<Shared>,
    thread: Thread,
}

/// Keeps the sampler running until it is dropped.
pub(super) struct SamplingGuard {
    shared: Arc<Shared>,
    /// The period, if even the first instants of the pass can be sampled.
    pub(super) period_from_start: Option<Duration>,
}

impl IdSampler {
    pub(crate) fn spawn(ids: IdSource) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let sampling = SamplingLoop {
            shared: shared.clone(),
            ids,
            // Its own generator: the program may have seeded the global one for its own draws.
            random: fastrand::Rng::with_seed(0),
            announced_at: None,
            notice: Duration::ZERO,
        };
        let thread = clock::spawn("candle-meter-ops", move || sampling.run())?;
        let thread = thread.thread().clone();
        Ok(Self { shared, thread })
    }

    /// Says that a pass will soon be sampled. A thread that only the pass itself wakes would never
    /// see its first operators.
    pub(super) fn announce(&self, period: Duration) {
        self.shared.set_period(period.max(MIN_PERIOD));
        self.shared.is_announced.store(true, Relaxed);
        clock::unpark(&self.thread);
    }

    /// Takes a sample about once in each `period`, or as often as it can if that is zero.
    pub(super) fn start(&self, period: Duration, samples_in_step: usize) -> SamplingGuard {
        let period = period.max(shortest_period(samples_in_step));
        let shared = self.shared.clone();
        shared.set_period(period);
        // Sequentially consistent, so that a thread which stops being ready sees the request.
        let is_first_request = shared.requests.fetch_add(1, SeqCst) == 0;
        let is_ready = shared.is_ready.load(SeqCst);
        if is_first_request {
            shared.generation.fetch_add(1, Relaxed);
            if !is_ready {
                clock::unpark(&self.thread);
            }
        }
        SamplingGuard {
            shared,
            period_from_start: is_ready.then_some(period),
        }
    }

    /// How many ids it has taken from the counter.
    pub(super) fn samples_taken(&self) -> usize {
        self.shared.samples_taken.load(Relaxed)
    }

    /// The samples that took these ids, in order.
    pub(crate) fn samples(&self, ids: Range<usize>) -> Vec<Sample> {
        let samples = lock(&self.shared.samples);
        let position = |id| samples.partition_point(|sample| sample.tensor_id < id);
        let (start, end) = (position(ids.start), position(ids.end));
        samples.range(start..end.max(start)).copied().collect()
    }

    /// Ends the thread.
    pub(crate) fn stop(&self) {
        self.shared.is_stopped.store(true, Relaxed);
        clock::unpark_to_end(&self.thread);
    }
}

fn shortest_period(samples_in_step: usize) -> Duration {
    MIN_PERIOD * (1 << (samples_in_step / SAMPLES_PER_DOUBLING).min(20))
}

impl Shared {
    fn period(&self) -> Duration {
        Duration::from_nanos(self.period_ns.load(Relaxed))
    }

    fn set_period(&self, period: Duration) {
        self.period_ns.store(Nanos::from(period).0, Relaxed);
    }
}

impl Drop for SamplingGuard {
    fn drop(&mut self) {
        self.shared.requests.fetch_sub(1, Relaxed);
    }
}

struct SamplingLoop {
    shared: Arc<Shared>,
    ids: IdSource,
    random: fastrand::Rng,
    /// When the pass that has yet to begin was announced.
    announced_at: Option<Instant>,
    /// How long after its announcement the last such pass began.
    notice: Duration,
}

impl SamplingLoop {
    fn run(mut self) {
        // Otherwise samples that are due during a matrix product come only at its end.
        time_slice::shorten_own();
        while !self.shared.is_stopped.load(Relaxed) {
            if self.shared.requests.load(SeqCst) > 0 {
                self.sample_pass(None);
            } else if !self.shared.is_announced.swap(false, Relaxed) {
                clock::park_timeout(IDLE);
            } else if let Some(deadline) = self.await_pass() {
                self.sample_pass(Some(deadline));
            }
        }
    }

    /// Keeps random deadlines around the time at which an announced pass is due. Returns the first
    /// one after it has begun, unless it comes too early or too late.
    fn await_pass(&mut self) -> Option<Instant> {
        let (generation, period) = (self.shared.generation.load(Relaxed), self.shared.period());
        let has_begun = |shared: &Shared| {
            shared.requests.load(Relaxed) > 0 || shared.generation.load(Relaxed) != generation
        };
        let due = *self.announced_at.insert(clock::now()) + self.notice;
        if !self.park_until(due.checked_sub(period * EARLY_PERIODS)?, has_begun) {
            return None;
        }
        self.shared.is_ready.store(true, SeqCst);
        let mut deadline = clock::now() + period.mul_f64(self.random.f64());
        while self.park_until(deadline, |_| false)
            && !has_begun(&self.shared)
            && deadline < due + period * EARLY_PERIODS
        {
            deadline += self.interval(period);
        }
        self.shared.is_ready.store(false, SeqCst);
        has_begun(&self.shared).then_some(deadline)
    }

    /// The deadlines are random, so that they cannot keep step with a model of equal layers. They do
    /// not move when a sample is late, or the operator after a busy one would be sampled too rarely.
    fn sample_pass(&mut self, first_deadline: Option<Instant>) {
        let (generation, shortest) = (self.shared.generation.load(Relaxed), self.shared.period());
        let has_ended = |shared: &Shared| {
            shared.requests.load(Relaxed) == 0 || shared.generation.load(Relaxed) != generation
        };
        let start = clock::now();
        if let Some(announced_at) = self.announced_at.take() {
            self.notice = start.saturating_duration_since(announced_at);
        }
        let mut deadline = first_deadline
            .unwrap_or_else(|| self.sample(shortest, None) + shortest.mul_f64(self.random.f64()));
        while self.park_until(deadline, has_ended) {
            let period = shortest.max(clock::since(start) / EVEN_PERIODS);
            let now = self.sample(period, Some(deadline));
            while deadline <= now {
                deadline += self.interval(period);
            }
        }
    }

    fn interval(&mut self, period: Duration) -> Duration {
        period.mul_f64(0.5 + self.random.f64())
    }

    /// Returns whether it reached the `deadline` before the wait `is_over`.
    fn park_until(&self, deadline: Instant, is_over: impl Fn(&Shared) -> bool) -> bool {
        while !is_over(&self.shared) && !self.shared.is_stopped.load(Relaxed) {
            match deadline.saturating_duration_since(clock::now()) {
                Duration::ZERO => return true,
                rest => clock::park_timeout(rest),
            }
        }
        false
    }

    /// The id is taken under the lock, so the worker finds every sample up to a later id.
    fn sample(&self, period: Duration, deadline: Option<Instant>) -> Instant {
        let mut samples = lock(&self.shared.samples);
        let (tensor_id, at) = (self.ids.next(), clock::now());
        self.shared.samples_taken.fetch_add(1, Relaxed);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample {
            tensor_id,
            at,
            period,
            deadline,
        });
        at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_samples_of_a_step_with_a_thousand_passes_of_a_second_are_all_kept() {
        let mut samples = 0;
        for _ in 0..1000 {
            samples +=
                1 + Duration::from_secs(1).div_duration_f64(shortest_period(samples)) as usize;
        }
        assert!(samples < MAX_SAMPLES / 2, "{samples}");
    }
}
