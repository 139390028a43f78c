//! Shows findings to the user: through the program's `tracing` subscriber or, if that does not want
//! them, on standard error.

use std::io::{self, Write};

use candle_meter_analysis::cell;
use candle_meter_record::Finding;
#[cfg(feature = "tracing")]
use tracing::{Dispatch, Level, dispatcher, subscriber::NoSubscriber};

pub(crate) struct Logger {
    pub(crate) subscriber: SubscriberHandle,
    quiet: bool,
}

impl Logger {
    pub(crate) fn new(quiet: bool) -> Self {
        let subscriber = SubscriberHandle::current();
        Self { subscriber, quiet }
    }

    pub(crate) fn log(&self, finding: &Finding) {
        if !self.subscriber.emit(finding) {
            self.print(finding);
        }
    }

    pub(crate) fn print(&self, finding: &Finding) {
        if !self.quiet {
            // `eprintln!` would panic on a closed pipe.
            let text = cell::printable(&finding.to_string());
            let _ = writeln!(io::stderr(), "candle-meter: {text}");
        }
    }
}

/// The subscriber of the thread that started the meter, which the worker would not inherit. `None`
/// stands for whichever is the default when a finding comes.
#[cfg(feature = "tracing")]
pub(crate) struct SubscriberHandle(Option<Dispatch>);

/// A subscriber that wants nothing.
#[cfg(feature = "tracing")]
impl Default for SubscriberHandle {
    fn default() -> Self {
        Self(Some(Dispatch::none()))
    }
}

#[cfg(feature = "tracing")]
impl SubscriberHandle {
    fn current() -> Self {
        Self(Some(Dispatch::default()).filter(|dispatch| !dispatch.is::<NoSubscriber>()))
    }

    /// Sends the finding as an event, and returns whether the subscriber wanted it.
    pub(crate) fn emit(&self, finding: &Finding) -> bool {
        let emit = || {
            let is_wanted = tracing::event_enabled!(target: "candle_meter", Level::WARN);
            let (code, layer) = (&*finding.code, finding.layer.as_deref());
            tracing::warn!(target: "candle_meter", code, layer, "{}", finding.message);
            is_wanted
        };
        match &self.0 {
            Some(dispatch) => dispatcher::with_default(dispatch, emit),
            None => emit(),
        }
    }
}

/// Without the feature `tracing`, there is no subscriber.
#[cfg(not(feature = "tracing"))]
#[derive(Default)]
pub(crate) struct SubscriberHandle;

#[cfg(not(feature = "tracing"))]
impl SubscriberHandle {
    fn current() -> Self {
        Self
    }

    pub(crate) fn emit(&self, _: &Finding) -> bool {
        false
    }
}
