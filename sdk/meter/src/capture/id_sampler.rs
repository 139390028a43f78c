//! Samples candle's id counter from a thread of its own, during the forward pass of a detailed step.
//!
//! candle numbers a tensor once its values exist. So the operator that is running at a sample is
//! the one that makes the next tensor. That needs no hook, and sees custom operations too.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::Nanos;
use candle_meter_record::clock::{self, Instant};

use super::burst::Burst;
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
const IDLE: Duration = Duration::from_secs(3600);

/// One reading of the counter.
#[derive(Clone, Copy)]
pub(crate) struct IdSample {
    /// The id that the sample took.
    pub(crate) tensor_id: usize,
    pub(crate) at: Instant,
    /// The mean time between samples then.
    pub(crate) period: Duration,
    /// The random time at which it was due. `None` if it was taken for the start of a pass.
    pub(crate) deadline: Option<Instant>,
}

#[derive(Default)]
struct Shared {
    /// How many training threads want samples.
    requests: AtomicUsize,
    /// How many times that has risen from none.
    generation: AtomicUsize,
    period_ns: AtomicU64,
    /// The burst that the next pass should begin with.
    burst: Mutex<Option<Arc<Burst>>>,
    /// Those outside bursts, each of which wakes the thread.
    samples_taken: AtomicUsize,
    ids_taken: AtomicUsize,
    is_stopped: AtomicBool,
    /// The training threads never lock this.
    samples: Mutex<VecDeque<IdSample>>,
}

/// A handle to the sampling thread.
#[derive(Clone)]
pub(crate) struct IdSampler {
    shared: Arc<Shared>,
    thread: Thread,
}

/// Keeps the sampler running until it is dropped.
pub(super) struct SamplingGuard(Arc<Shared>);

/// How the start of a pass was sampled, if the thread was awake for it.
pub(crate) struct PassStart {
    pub(crate) burst: Arc<Burst>,
    /// The period of the random samples after that.
    pub(crate) period: Duration,
}

impl PassStart {
    /// Those of its burst, in order.
    pub(crate) fn samples(&self) -> Vec<IdSample> {
        let sample = |(tensor_id, at)| IdSample {
            tensor_id,
            at,
            period: self.period,
            deadline: None,
        };
        self.burst.samples().into_iter().map(sample).collect()
    }
}

impl IdSampler {
    pub(crate) fn spawn(ids: IdSource) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let sampling = SamplingLoop {
            shared: shared.clone(),
            ids,
            // Its own generator: the program may have seeded the global one for its own draws.
            random: fastrand::Rng::with_seed(0),
        };
        let thread = clock::spawn("candle-meter-ops", move || sampling.run())?;
        let thread = thread.thread().clone();
        Ok(Self { shared, thread })
    }

    /// Takes a sample about once in each `period`, or as often as it can if that is zero. With a
    /// burst, this waits a moment for the thread to wake.
    pub(super) fn start(
        &self,
        period: Duration,
        samples_in_step: usize,
        has_burst: bool,
    ) -> (SamplingGuard, Option<PassStart>) {
        let (shared, period) = (&self.shared, period.max(shortest_period(samples_in_step)));
        shared.period_ns.store(Nanos::from(period).0, Relaxed);
        let guard = SamplingGuard(shared.clone());
        let burst = has_burst.then(Arc::<Burst>::default);
        if let Ok(mut next) = shared.burst.try_lock() {
            next.clone_from(&burst);
        }
        if shared.requests.fetch_add(1, Relaxed) > 0 {
            return (guard, None);
        }
        shared.generation.fetch_add(1, Relaxed);
        clock::unpark(&self.thread);
        let burst = burst.filter(|burst| burst.await_sampler());
        (guard, burst.map(|burst| PassStart { burst, period }))
    }

    /// How many samples it has taken outside bursts.
    pub(super) fn samples_taken(&self) -> usize {
        self.shared.samples_taken.load(Relaxed)
    }

    /// How many ids it has taken from the counter.
    pub(super) fn ids_taken(&self) -> usize {
        self.shared.ids_taken.load(Relaxed)
    }

    /// The samples that took these ids, in order.
    pub(crate) fn samples(&self, ids: Range<usize>) -> Vec<IdSample> {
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

impl Drop for SamplingGuard {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

struct SamplingLoop {
    shared: Arc<Shared>,
    ids: IdSource,
    random: fastrand::Rng,
}

impl SamplingLoop {
    fn run(mut self) {
        // Otherwise samples that are due during a matrix product come only at its end.
        time_slice::shorten_own();
        while !self.shared.is_stopped.load(Relaxed) {
            match self.shared.requests.load(Relaxed) {
                0 => clock::park_timeout(IDLE),
                _ => self.sample_pass(),
            }
        }
    }

    /// The deadlines are random, so that they cannot keep step with a model of equal layers. They do
    /// not move when a sample is late, or the operator after a busy one would be sampled too rarely.
    fn sample_pass(&mut self) {
        let generation = self.shared.generation.load(Relaxed);
        let shortest = Duration::from_nanos(self.shared.period_ns.load(Relaxed));
        let has_ended = |shared: &Shared| {
            shared.requests.load(Relaxed) == 0 || shared.generation.load(Relaxed) != generation
        };
        let burst = lock(&self.shared.burst).take();
        let next_id = || (!has_ended(&self.shared)).then(|| self.take_id());
        let start = match burst.is_some_and(|burst| burst.run(next_id)) {
            true => clock::now(),
            false => self.sample(shortest, None),
        };
        let mut deadline = start + shortest.mul_f64(self.random.f64());
        while self.park_until(deadline, has_ended) {
            let period = shortest.max(clock::since(start) / EVEN_PERIODS);
            let now = self.sample(period, Some(deadline));
            while deadline <= now {
                deadline += self.interval(period);
            }
        }
    }

    fn take_id(&self) -> usize {
        self.shared.ids_taken.fetch_add(1, Relaxed);
        self.ids.next()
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
        let (tensor_id, at) = (self.take_id(), clock::now());
        self.shared.samples_taken.fetch_add(1, Relaxed);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(IdSample {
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
