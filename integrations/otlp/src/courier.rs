//! The thread that takes one signal to where it goes. Nothing else waits for the network.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::Mode;
use crate::config::{Destination, Signal};
use crate::metrics::{Delivered, Snapshot};
use crate::queue::{Load, Queue};
use crate::wire::encode::Encoder;
use crate::wire::{self, Failure, Rejected, Request, Retry, Transport};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A request is given up after this long, in case it is what the collector chokes on.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);
/// A server that asks for a longer pause may be mistaken.
const LONGEST_WISH: Duration = Duration::from_secs(600);
/// The longest pause that the end of a live run waits for.
const LAST_PAUSE: Duration = Duration::from_secs(10);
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
pub(crate) struct BatchSender<'a, T> {
    queue: &'a Queue<T>,
    destination: &'a Destination,
    signal: Signal,
    mode: Mode,
    transport: Box<dyn Transport>,
    /// If the server's last answer was that it is busy, until when it wants no request.
    busy_until: Option<Instant>,
    /// A stored run is not worth sending to a server that takes nothing.
    has_given_up: bool,
}

impl<'a, T: Load> BatchSender<'a, T> {
    pub(crate) fn connect(
        destination: &'a Destination,
        signal: Signal,
        mode: Mode,
        queue: &'a Queue<T>,
    ) -> Option<Self> {
        let transport = wire::connect(destination)
            .map_err(|failure| queue.report(refusal(destination, signal, &failure.cause)));
        Some(Self {
            queue,
            destination,
            signal,
            mode,
            transport: transport.ok()?,
            busy_until: None,
            has_given_up: false,
        })
    }

    pub(crate) fn run(
        &mut self,
        batch: usize,
        delay: Duration,
        encode: impl Fn(&[T]) -> Vec<Request>,
    ) {
        while !self.has_given_up
            && let Some(items) = self.queue.take(batch, delay)
        {
            for request in encode(&items) {
                self.send(&request);
            }
        }
    }

    /// Returns how many of its spans or points were lost.
    fn send(&mut self, request: &Request) -> u64 {
        let wait = self.wished_pause();
        let lost = match !self.has_given_up && (wait.is_zero() || self.queue.pause(wait, wait)) {
            true => self.deliver(request),
            false => request.count,
        };
        self.queue.settle(request.count - lost, lost);
        lost
    }

    fn wished_pause(&self) -> Duration {
        (self.busy_until).map_or(Duration::ZERO, |until| {
            until.saturating_duration_since(Instant::now())
        })
    }

    fn deliver(&mut self, request: &Request) -> u64 {
        let (began, mut failures) = (Instant::now(), 0);
        loop {
            let answer = self.transport.send(&request.body);
            self.note_answer(answer.as_ref().err());
            let failure = match answer {
                Ok(Rejected { count: 0, .. }) => return 0,
                Ok(Rejected { count, reason }) => {
                    self.report(
                        &format!("it rejected {count} of {}", request.count),
                        &reason,
                    );
                    return count.min(request.count);
                }
                Err(failure) => failure,
            };
            failures += 1;
            let has_passed = failures < PASSING_FAILURES;
            if !has_passed && self.mode == Mode::Live {
                self.report(&failure.cause, &failure.reason);
            }
            // Ranks that failed together should not all come back together.
            let backoff = FIRST_PAUSE
                .saturating_mul(1 << (failures - 1).min(8))
                .min(LONGEST_PAUSE);
            let backoff = backoff.mul_f64(0.75 + fastrand::f64() / 2.0);
            let least = match failure.retry {
                Retry::Busy(wish) => Some(wish.unwrap_or_default().max(FIRST_PAUSE)),
                Retry::Unreachable if has_passed || self.mode == Mode::Live => {
                    Some(2 * FIRST_PAUSE)
                }
                _ => None,
            };
            let least =
                least.filter(|&least| began.elapsed().saturating_add(least) < GIVE_UP_AFTER);
            if !least.is_some_and(|least| self.queue.pause(least, backoff)) {
                self.report(&failure.cause, &failure.reason);
                self.has_given_up =
                    self.mode != Mode::Live && !matches!(failure.retry, Retry::OtherData);
                return request.count;
            }
        }
    }

    /// A server's wish for a pause holds for the next request too.
    fn note_answer(&mut self, failure: Option<&Failure>) {
        self.busy_until = match failure.map(|failure| &failure.retry) {
            Some(Retry::Busy(wish)) => {
                Some(Instant::now() + wish.unwrap_or(FIRST_PAUSE).min(LONGEST_WISH))
            }
            _ => None,
        };
        if self.signal == Signal::Metrics {
            self.queue
                .set_grace(self.busy_until.map_or(Duration::ZERO, |_| LAST_PAUSE));
        }
    }

    fn report(&self, cause: &str, reason: &str) {
        let said = match self.destination.quotable(reason) {
            reason if reason.is_empty() => String::new(),
            reason => format!(". It said: {reason}"),
        };
        (self.queue).report(refusal(
            self.destination,
            self.signal,
            &format!("{cause}{said}"),
        ));
    }
}

impl BatchSender<'_, Snapshot> {
    /// With `delivered`, counters and histograms are sent as deltas.
    pub(crate) fn run_snapshots(
        &mut self,
        encoder: &Encoder,
        started: Timestamp,
        mut delivered: Option<Delivered>,
    ) {
        let mut unsent = Vec::new();
        while !self.has_given_up
            && let Some(snapshots) = self.queue.take(1, Duration::ZERO)
        {
            for snapshot in snapshots {
                unsent = match &delivered {
                    Some(old) => {
                        encoder.metrics(&old.subtracted_from(&snapshot), started, Some(old.time))
                    }
                    None => encoder.metrics(&snapshot, started, None),
                };
                let requests = unsent.len();
                unsent.retain(|request| self.send(request) == request.count);
                if let Some(delivered) = delivered.as_mut().filter(|_| unsent.len() < requests) {
                    delivered.note(&snapshot);
                }
            }
        }
        if self.mode == Mode::Live && self.busy_until.is_some() && !unsent.is_empty() {
            self.try_once_more(&unsent);
        }
    }

    /// Without its last snapshot a run looks killed. So that waits for a short pause, and is tried even
    /// during a long one.
    fn try_once_more(&mut self, requests: &[Request]) {
        let wish = Some(self.wished_pause()).filter(|&wish| wish <= LAST_PAUSE);
        std::thread::sleep(wish.unwrap_or(FIRST_PAUSE));
        for request in requests {
            if let Ok(rejected) = self.transport.send(&request.body) {
                self.queue
                    .recover(request.count.saturating_sub(rejected.count));
            }
        }
    }
}

pub(crate) fn refusal(destination: &Destination, signal: Signal, cause: &str) -> Problem {
    Problem::Refused {
        origin: destination.origin(),
        signal: signal.name(),
        cause: cause.to_owned(),
    }
}
