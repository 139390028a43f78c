//! The thread that takes one signal to where it goes. Nothing else waits for the network.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Mode;
use crate::config::{Destination, Signal};
use crate::queue::{Load, Queue};
use crate::wire::{self, Failure, Request, Retry, Transport};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A request is given up after this long, in case it is what the collector chokes on.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);
/// A server that asks for a longer pause may be mistaken.
const LONGEST_WISH: Duration = Duration::from_secs(600);
/// Fewer failures than this in a row are not worth a warning, and do not end a stored run's export.
const PASSING_FAILURES: u32 = 4;

/// Why something did not reach the collector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Problem {
    #[error("{origin} did not take the {signal}: {cause}")]
    Refused {
        origin: String,
        signal: &'static str,
        cause: String,
    },
    #[error("the collector is not keeping up, or does not answer")]
    Behind,
    #[error("its thread could not start: {0}")]
    NoThread(String),
    #[error("its thread, or the provider that it was given, panicked")]
    Panicked,
}

/// Starts a thread that does `work` on the queue, and ends the queue however it ends itself.
pub(crate) fn spawn<T: Load + Send + 'static>(
    limit: usize,
    work: impl FnOnce(&Queue<T>) + Send + 'static,
) -> Arc<Queue<T>> {
    struct Ends<T: Load>(Arc<Queue<T>>);

    impl<T: Load> Drop for Ends<T> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                self.0.report(Problem::Panicked);
            }
            self.0.end();
        }
    }

    let queue = Arc::new(Queue::new(limit));
    let ends = Ends(queue.clone());
    let thread = std::thread::Builder::new().name("candle-meter-otlp".into());
    let spawned: io::Result<_> = thread.spawn(move || work(&{ ends }.0));
    if let Err(error) = spawned {
        queue.report(Problem::NoThread(error.to_string()));
    }
    queue
}

/// Sends a queue's items over OTLP.
pub(crate) struct Courier {
    pub(crate) destination: Box<Destination>,
    pub(crate) signal: Signal,
    pub(crate) mode: Mode,
    pub(crate) batch: usize,
    pub(crate) delay: Duration,
}

impl Courier {
    pub(crate) fn run<T: Load>(&self, queue: &Queue<T>, encode: impl Fn(&[T]) -> Vec<Request>) {
        let mut transport = match wire::connect(&self.destination) {
            Ok(transport) => transport,
            Err(failure) => return queue.report(self.problem(failure.cause)),
        };
        let mut not_before = Instant::now();
        while let Some(items) = queue.take(self.batch, self.delay) {
            for request in encode(&items) {
                let wait = not_before.saturating_duration_since(Instant::now());
                let lost = match wait.is_zero() || queue.pause(wait, wait) {
                    true => self.deliver(&mut *transport, &request, queue, &mut not_before),
                    false => request.count,
                };
                queue.settle(request.count - lost, lost);
                // A stored run is better sent again than with holes.
                if lost > 0 && self.mode != Mode::Live {
                    return;
                }
            }
        }
    }

    /// Returns how many of its spans or points were lost. A server's wish for a pause goes into
    /// `not_before`, as it holds for the next request too.
    fn deliver<T: Load>(
        &self,
        transport: &mut dyn Transport,
        request: &Request,
        queue: &Queue<T>,
        not_before: &mut Instant,
    ) -> u64 {
        let (began, mut failures) = (Instant::now(), 0);
        loop {
            let Failure { cause, retry } = match transport.send(&request.body) {
                Ok(0) => return 0,
                Ok(rejected) => {
                    queue.report(
                        self.problem(format!("it rejected {rejected} of {}", request.count)),
                    );
                    return rejected.min(request.count);
                }
                Err(failure) => failure,
            };
            failures += 1;
            if let Retry::Busy(Some(wish)) = retry {
                *not_before = Instant::now() + wish.min(LONGEST_WISH);
            }
            let has_passed = failures < PASSING_FAILURES;
            if !has_passed && self.mode == Mode::Live {
                queue.report(self.problem(cause.clone()));
            }
            // Ranks that failed together should not all come back together.
            let backoff = FIRST_PAUSE
                .saturating_mul(1 << (failures - 1).min(8))
                .min(LONGEST_PAUSE);
            let backoff = backoff.mul_f64(0.75 + fastrand::f64() / 2.0);
            let least = match retry {
                Retry::Busy(wish) => Some(wish.unwrap_or_default().max(FIRST_PAUSE)),
                Retry::Unreachable if has_passed || self.mode == Mode::Live => {
                    Some(2 * FIRST_PAUSE)
                }
                _ => None,
            };
            let least =
                least.filter(|&least| began.elapsed().saturating_add(least) < GIVE_UP_AFTER);
            if !least.is_some_and(|least| queue.pause(least, backoff)) {
                queue.report(self.problem(cause));
                return request.count;
            }
        }
    }

    fn problem(&self, cause: String) -> Problem {
        Problem::Refused {
            origin: self.destination.origin(),
            signal: self.signal.name(),
            cause,
        }
    }
}
