//! Sends a live run to a destination of your own, such as a log, a dashboard or a database.
//!
//! Implement [`Sink`], or write a closure, and pass it to
//! [`MeterBuilder::sink`](crate::MeterBuilder::sink):
//!
//! ```
//! use candle_meter::Meter;
//! use candle_meter::sink::Event;
//!
//! # let scratch = tempfile::tempdir()?;
//! let (losses, received) = std::sync::mpsc::channel();
//! let meter = Meter::builder("example")
//! #   .dir(scratch.path()).quiet(true)
//!     .sink(move |event: Event| {
//!         if let Event::Step(step) = event {
//!             let _ = losses.send((step.index, step.loss));
//!         }
//!     })
//!     .start()?;
//! meter.step().loss(2.5);
//! meter.step().loss(1.5);
//! meter.finish()?;
//!
//! let received: Vec<_> = received.try_iter().collect();
//! assert_eq!(received, [(0, Some(2.5)), (1, Some(1.5))]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Each sink runs on a thread of its own, so it may block. It cannot stall training, other sinks or
//! the run file:
//!
//! - If it falls about 8,000 steps behind, or fewer with many layers, further steps are dropped
//!   until it catches up. Findings and the end of the run are never dropped.
//! - A finding that has waited a second behind queued steps overtakes them.
//! - When the run ends, a sink has three seconds for its queued steps. It then skips the rest, and
//!   gets [`Event::End`]. The meter waits up to five seconds in all for the sinks to be dropped.
//! - If a sink missed steps or did not finish, the run ends with one `sink` finding, which says how
//!   many steps each such sink missed.
//! - A sink that panics gets no more events, and the run has a `meter-thread` finding.
//!
//! A meter that is off calls no sink.

// `worker/sinks.rs` builds the events from records, and delivers them.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_analysis::{Breakdown, Summary};
use candle_meter_record::{Basis, Clock, Finding};

/// Receives the events of a live run on a thread of its own. A closure that takes an [`Event`]
/// is a sink too. The [module's page](crate::sink) says what happens to a slow one.
///
/// ```
/// use std::io::Write;
///
/// use candle_meter::sink::Event;
/// use candle_meter::{Meter, Sink};
///
/// struct StepTimes<W>(W);
///
/// impl<W: Write + Send + 'static> Sink for StepTimes<W> {
///     fn handle(&mut self, event: Event) {
///         if let Event::Step(step) = event {
///             let _ = writeln!(self.0, "{},{}", step.index, step.breakdown_ms.total());
///         }
///     }
/// }
///
/// let builder = Meter::builder("bert").sink(StepTimes(std::io::stdout()));
/// ```
pub trait Sink: Send + 'static {
    /// Handles the next event. A step usually arrives within a tenth of a second of its end.
    ///
    /// ```
    /// # use candle_meter::{Sink, sink::Event};
    /// /// Passes only findings on to another sink.
    /// struct OnlyFindings<S>(S);
    ///
    /// impl<S: Sink> Sink for OnlyFindings<S> {
    ///     fn handle(&mut self, event: Event) {
    ///         if matches!(event, Event::Finding(_)) {
    ///             self.0.handle(event);
    ///         }
    ///     }
    /// }
    /// ```
    fn handle(&mut self, event: Event);
}

impl<F: FnMut(Event) + Send + 'static> Sink for F {
    fn handle(&mut self, event: Event) {
        self(event);
    }
}

/// Something that happened in a run.
///
/// ```
/// # use candle_meter::sink::Event;
/// fn print(event: Event) {
///     match event {
///         Event::Step(step) => println!("step {}", step.index),
///         Event::Finding(finding) => println!("{finding}"),
///         Event::End(summary) => println!("{}", summary.verdict),
///         _ => {}
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A step has finished.
    Step(StepEvent),
    /// The meter has found something that the user should know.
    Finding(Finding),
    /// The run has ended, and this is the last event. The summary is the one that
    /// [`finish`](crate::Meter::finish) returns, without any finding about how the sinks ended.
    /// The run file is already complete.
    End(Box<Summary>),
}

/// A finished step. `None` means unknown, never zero.
///
/// ```
/// # use candle_meter::sink::StepEvent;
/// fn samples_per_second(step: &StepEvent) -> Option<f64> {
///     Some(step.samples? as f64 / step.breakdown_ms.total() * 1000.0)
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepEvent {
    /// Its number: in the run for a training step, otherwise in its phase.
    pub index: u64,
    /// The names of the phases around it, joined by `/`, or `train` outside all phases.
    pub phase: Arc<str>,
    /// Whether it had a backward pass.
    pub training: bool,
    /// Whether it is one of the first steps, which the summary's means leave out.
    pub warmup: bool,
    /// Where its time went, in milliseconds.
    pub breakdown_ms: Breakdown,
    /// `Measured` if the program marked its data loading, or `Apportioned` if the gap before the
    /// step was taken for `breakdown_ms.data`. All other times are measured.
    pub data_basis: Basis,
    /// The clock of its times and of its layers' times: the host's or the device's.
    pub clock: Clock,
    /// The sum of what was given to [`Step::samples`](crate::Step::samples).
    pub samples: Option<u64>,
    /// The sum of what was given to [`Step::tokens`](crate::Step::tokens).
    pub tokens: Option<u64>,
    /// The mean of what was given to [`Step::loss`](crate::Step::loss).
    pub loss: Option<f64>,
    /// What was given to [`Step::record`](crate::Step::record), by name.
    pub values: BTreeMap<String, f64>,
    /// The layers that ran, each before those inside it. Empty unless the step was
    /// [detailed](crate::Detail). The first row, `(unowned)`, is the work outside every layer.
    pub layers: Vec<LayerTimes>,
}

/// One layer's time in one step, summed over its calls.
///
/// ```
/// # use candle_meter::sink::{LayerTimes, StepEvent};
/// fn slowest_forward(step: &StepEvent) -> Option<&LayerTimes> {
///     let layers = step.layers.iter();
///     layers.max_by(|a, b| a.self_forward_ms.total_cmp(&b.self_forward_ms))
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerTimes {
    /// Its dot-separated name. This may change when a later step shows more of its parameters.
    pub path: Arc<str>,
    /// Its time in the forward pass, including the layers inside it.
    pub forward_ms: f64,
    /// Its time in the backward pass, including the layers inside it.
    pub backward_ms: Option<f64>,
    /// Its time in the forward pass, without the layers inside it.
    pub self_forward_ms: f64,
    /// Its time in the backward pass, without the layers inside it.
    pub self_backward_ms: Option<f64>,
}
