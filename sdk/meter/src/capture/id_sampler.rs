//! Samples candle's id counter from a thread of its own, during the forward pass of a detailed step.
//!
//! candle numbers a tensor once its values exist. So the operator that is running at a sample is
//! the one that makes the next tensor. That needs no hook, and sees custom operations too.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::clock::{self, Instant};

use crate::graph::IdSource;
use crate::sync::lock;

/// The mean time between samples.
pub(crate) const SAMPLE_PERIOD: Duration = Duration::from_micros(250);
/// After this many periods they grow with the pass, so that an hour has only ten times as many.
const EVEN_PERIODS: u32 = 1000;
/// What one sample costs the training thread at most, which is when they share a core.
const SAMPLE_COST: Duration = Duration::from_micros(4);
/// Older samples are dropped. The worker reads them within a fraction of a second.
const MAX_SAMPLES: usize = 1 << 15;
const IDLE: Duration = Duration::from_secs(3600);

/// One reading of the counter.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    /// The id that the sample took.
    pub(crate) tensor_id: usize,
    pub(crate) at: Instant,
    /// The time that it represents. It is zero for the first of a pass, which is not at random.
    pub(crate) weight: Duration,
}

#[derive(Default)]
struct Shared {
    /// How many training threads want samples.
    requests: AtomicUsize,
    /// How many requests there have been.
    generation: AtomicUsize,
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
pub(super) struct SamplingGuard(Arc<Shared>);

impl IdSampler {
    pub(crate) fn spawn(ids: IdSource) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let own = shared.clone();
        let thread = clock::spawn("candle-meter-ops", move || own.run(&ids))?;
        let thread = thread.thread().clone();
        Ok(Self { shared, thread })
    }

    pub(super) fn start(&self) -> SamplingGuard {
        if self.shared.requests.fetch_add(1, Relaxed) == 0 {
            self.shared.generation.fetch_add(1, Relaxed);
            clock::unpark(&self.thread);
        }
        SamplingGuard(self.shared.clone())
    }

    /// How many ids it has taken from the counter.
    pub(super) fn samples_taken(&self) -> usize {
        self.shared.samples_taken.load(Relaxed)
    }

    /// What `count` samples may have cost the training thread.
    pub(super) fn cost_of(count: usize) -> Duration {
        SAMPLE_COST.saturating_mul(count.try_into().unwrap_or(u32::MAX))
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

impl Drop for SamplingGuard {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

impl Shared {
    fn run(&self, ids: &IdSource) {
        // Its own generator: the program may have seeded the global one for its own draws.
        let mut random = fastrand::Rng::with_seed(0);
        while !self.is_stopped.load(Relaxed) {
            match self.requests.load(Relaxed) {
                0 => clock::park_timeout(IDLE),
                _ => self.sample_one_pass(ids, &mut random),
            }
        }
    }

    /// The waits are random, so that they cannot keep step with a model of equal layers.
    fn sample_one_pass(&self, ids: &IdSource, random: &mut fastrand::Rng) {
        let generation = self.generation.load(Relaxed);
        let is_wanted = || {
            self.requests.load(Relaxed) > 0
                && self.generation.load(Relaxed) == generation
                && !self.is_stopped.load(Relaxed)
        };
        let start = self.sample(ids, |_| Duration::ZERO);
        clock::park_timeout(SAMPLE_PERIOD.mul_f64(random.f64()));
        let mut last = None;
        while is_wanted() {
            let now = self.sample(ids, |now| last.map_or(SAMPLE_PERIOD, |last| now - last));
            last = Some(now);
            let period = SAMPLE_PERIOD.max((now - start) / EVEN_PERIODS);
            clock::park_timeout(period.mul_f64(0.5 + random.f64()));
        }
    }

    /// The id is taken under the lock, so the worker finds every sample up to a later id.
    fn sample(&self, ids: &IdSource, weight: impl FnOnce(Instant) -> Duration) -> Instant {
        let mut samples = lock(&self.samples);
        let (tensor_id, at) = (ids.next(), clock::now());
        self.samples_taken.fetch_add(1, Relaxed);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample {
            tensor_id,
            at,
            weight: weight(at),
        });
        at
    }
}
