//! A *burst*: samples of the id counter, a microsecond apart, at the start of a forward pass.
//!
//! A model's first operators, such as its embeddings, are often too short for random samples, and are
//! over before a sleeping thread has woken. A burst times each of them.

use std::hint::spin_loop;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use candle_meter_record::clock::{self, Instant};

use crate::sync::lock;

const PERIOD: Duration = Duration::from_micros(1);
const LENGTH: Duration = Duration::from_micros(250);
/// How long the training thread waits for the sampling thread to wake.
const WAKE_TIMEOUT: Duration = Duration::from_micros(200);
/// A training thread that does not answer in this time has lost its core, perhaps to the sampling
/// thread itself. A burst would then only hold it up.
const ANSWER_TIMEOUT: Duration = Duration::from_micros(5);

// The states of the handshake, in order.
const REQUESTED: u8 = 0;
const OFFERED: u8 = 1;
const ACCEPTED: u8 = 2;
/// The sampling thread is awake, but takes only random samples.
const WITHDRAWN: u8 = 3;
/// The pass has begun without it.
const ABANDONED: u8 = 4;

#[derive(Default)]
pub(crate) struct Burst {
    state: AtomicU8,
    /// The id that each sample took, and when. The sampling thread holds the lock throughout.
    samples: Mutex<Vec<(usize, Instant)>>,
}

impl Burst {
    /// About the most samples that one has.
    pub(super) const SAMPLES: usize = (LENGTH.as_nanos() / PERIOD.as_nanos()) as usize;

    /// For the training thread, once it has woken the other. Returns whether that came in time.
    pub(super) fn await_sampler(&self) -> bool {
        self.spin_while(REQUESTED, WAKE_TIMEOUT);
        let is_late = self.advance(REQUESTED, ABANDONED);
        self.advance(OFFERED, ACCEPTED);
        !is_late
    }

    /// For the sampling thread. It takes ids until there is no `next_id`, or for the burst's length.
    /// Returns whether it came in time for the start of the pass.
    pub(super) fn run(&self, mut next_id: impl FnMut() -> Option<usize>) -> bool {
        let mut samples = lock(&self.samples);
        samples.reserve(Self::SAMPLES);
        if !self.advance(REQUESTED, OFFERED) {
            return false;
        }
        self.spin_while(OFFERED, ANSWER_TIMEOUT);
        if !self.advance(OFFERED, WITHDRAWN) {
            let start = Instant::now();
            while let Some(id) = next_id() {
                samples.push((id, clock::now()));
                self.spin_while(ACCEPTED, PERIOD);
                if start.elapsed() > LENGTH {
                    break;
                }
            }
        }
        true
    }

    /// The last id that it took, unless the threads did not meet.
    pub(crate) fn last_id(&self) -> Option<usize> {
        lock(&self.samples).last().map(|&(id, _)| id)
    }

    /// In order.
    pub(super) fn samples(&self) -> Vec<(usize, Instant)> {
        lock(&self.samples).clone()
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        (self.state.compare_exchange(from, to, SeqCst, SeqCst)).is_ok()
    }

    /// On the real clock, as a test's may stand still.
    fn spin_while(&self, state: u8, timeout: Duration) {
        let start = Instant::now();
        while self.state.load(SeqCst) == state && start.elapsed() < timeout {
            spin_loop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_thread_waits_for_one_that_does_not_come() {
        let late = Burst::default();
        assert!(!late.await_sampler());
        assert!(!late.run(|| Some(1)));

        let unanswered = Burst::default();
        assert!(unanswered.run(|| Some(1)));
        assert!(unanswered.await_sampler());
        assert!(late.samples().is_empty() && unanswered.samples().is_empty());
    }
}
