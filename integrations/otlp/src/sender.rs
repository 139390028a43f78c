//! Sends one signal's queue to a collector, with retries. It runs on its own thread, so nothing
//! else ever waits for the network.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::config::{Destination, Signal};
use crate::metrics::{DeliveredTotals, Snapshot};
use crate::mode::Mode;
use crate::queue::{Queue, QueueItem};
use crate::wire::encode::Encoder;
use crate::wire::{self, Failure, Rejected, Request, Retry, Transport};

const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A request is dropped after this long, in case that request is what makes the collector fail.
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
/// A cap on the server's `Retry-After`, in case it is wrong.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// The longest `Retry-After` that the end of a live run waits for.
const FINAL_RETRY_WAIT: Duration = Duration::from_secs(10);
/// This many failures in a row cause a warning, and end the export of a stored run.
const PERSISTENT_FAILURES: u32 = 4;

/// Sends a queue's items over OTLP.
pub(crate) struct BatchSender<'a, T> {
    queue: &'a Queue<T>,
    destination: &'a Destination,
    signal: Signal,
    mode: Mode,
    transport: Box<dyn Transport>,
    /// If the last response said that the server is busy, the time until which it wants no request.
    busy_until: Option<Instant>,
    /// Set when the export of a stored run stops, because the server accepts nothing.
    has_given_up: bool,
}

impl<'a, T: QueueItem> BatchSender<'a, T> {
    /// Returns `None`, and reports the problem to the queue, if the client cannot be set up.
    pub(crate) fn connect(
        destination: &'a Destination,
        signal: Signal,
        mode: Mode,
        queue: &'a Queue<T>,
    ) -> Option<Self> {
        let transport = wire::connect(destination)
            .map_err(|failure| queue.report(destination.refusal(signal, &failure.cause)));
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

    /// Sends batches until the queue ends.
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

    /// Sends a request, and returns how many of its spans or points were lost.
    fn send(&mut self, request: &Request) -> u64 {
        let wait = self.remaining_busy_time();
        let may_send =
            !self.has_given_up && (wait.is_zero() || self.queue.wait_for_retry(wait, wait));
        let lost = match may_send {
            true => self.send_with_retries(request),
            false => request.count,
        };
        self.queue.count_sent(request.count - lost, lost);
        lost
    }

    fn remaining_busy_time(&self) -> Duration {
        (self.busy_until).map_or(Duration::ZERO, |until| {
            until.saturating_duration_since(Instant::now())
        })
    }

    fn send_with_retries(&mut self, request: &Request) -> u64 {
        let (began, mut failures) = (Instant::now(), 0);
        loop {
            let response = self.transport.send(&request.body);
            self.update_busy_time(response.as_ref().err());
            let failure = match response {
                Ok(Rejected { count: 0, .. }) => return 0,
                Ok(Rejected { count, reason }) => {
                    let cause = format!("it rejected {count} of {}", request.count);
                    self.report(&cause, &reason);
                    return count.min(request.count);
                }
                Err(failure) => failure,
            };
            failures += 1;
            let is_transient = failures < PERSISTENT_FAILURES;
            if !is_transient && self.mode == Mode::Live {
                self.report(&failure.cause, &failure.reason);
            }
            let min_wait = match failure.retry {
                Retry::Busy(retry_after) => {
                    Some(retry_after.unwrap_or_default().max(INITIAL_BACKOFF))
                }
                Retry::Unreachable if is_transient || self.mode == Mode::Live => {
                    Some(2 * INITIAL_BACKOFF)
                }
                _ => None,
            };
            let will_retry = min_wait.is_some_and(|wait| {
                began.elapsed().saturating_add(wait) < RETRY_TIMEOUT
                    && self.queue.wait_for_retry(wait, backoff(failures))
            });
            if !will_retry {
                self.report(&failure.cause, &failure.reason);
                self.has_given_up =
                    self.mode != Mode::Live && !matches!(failure.retry, Retry::SkipRequest);
                return request.count;
            }
        }
    }

    /// Remembers a server's `Retry-After`, which also applies to the next request.
    fn update_busy_time(&mut self, failure: Option<&Failure>) {
        self.busy_until = match failure.map(|failure| &failure.retry) {
            Some(Retry::Busy(retry_after)) => {
                Some(Instant::now() + retry_after.unwrap_or(INITIAL_BACKOFF).min(MAX_RETRY_AFTER))
            }
            _ => None,
        };
        if self.signal == Signal::Metrics {
            self.queue
                .set_grace(self.busy_until.map_or(Duration::ZERO, |_| FINAL_RETRY_WAIT));
        }
    }

    fn report(&self, cause: &str, reason: &str) {
        let cause = match self.destination.redact(reason) {
            reason if reason.is_empty() => cause.to_owned(),
            reason => format!("{cause}. It said: {reason}"),
        };
        let problem = self.destination.refusal(self.signal, &cause);
        self.queue.report(problem);
    }
}

impl BatchSender<'_, Snapshot> {
    /// Sends snapshots until the queue ends. With `delivered`, counters and histograms are sent as
    /// deltas.
    pub(crate) fn run_snapshots(
        &mut self,
        encoder: &Encoder,
        started: Timestamp,
        mut delivered: Option<DeliveredTotals>,
    ) {
        let mut unsent = Vec::new();
        while !self.has_given_up
            && let Some(snapshots) = self.queue.take(1, Duration::ZERO)
        {
            for snapshot in snapshots {
                unsent = match &delivered {
                    Some(totals) => encoder.metrics(
                        &totals.subtracted_from(&snapshot),
                        started,
                        Some(totals.time),
                    ),
                    None => encoder.metrics(&snapshot, started, None),
                };
                let requests = unsent.len();
                unsent.retain(|request| self.send(request) == request.count);
                if let Some(delivered) = delivered.as_mut().filter(|_| unsent.len() < requests) {
                    delivered.update(&snapshot);
                }
            }
        }
        if self.mode == Mode::Live && self.busy_until.is_some() && !unsent.is_empty() {
            self.retry_last_snapshot(&unsent);
        }
    }

    /// A run whose last snapshot is missing looks as if it was killed. So that snapshot waits out a
    /// short `Retry-After`, and ignores a long one.
    fn retry_last_snapshot(&mut self, requests: &[Request]) {
        let wait = Some(self.remaining_busy_time()).filter(|&wait| wait <= FINAL_RETRY_WAIT);
        std::thread::sleep(wait.unwrap_or(INITIAL_BACKOFF));
        for request in requests {
            if let Ok(rejected) = self.transport.send(&request.body) {
                self.queue
                    .count_recovered(request.count.saturating_sub(rejected.count));
            }
        }
    }
}

/// Exponential backoff. The jitter keeps ranks that failed together from retrying together.
fn backoff(failures: u32) -> Duration {
    let doubled = INITIAL_BACKOFF.saturating_mul(1 << (failures - 1).min(8));
    let jitter = 0.75 + fastrand::f64() / 2.0;
    doubled.min(MAX_BACKOFF).mul_f64(jitter)
}
