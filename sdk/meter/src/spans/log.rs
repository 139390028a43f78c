//! Warnings as events.

use candle_meter_record::Finding;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level, dispatcher};

/// The subscriber of the thread that started the meter, which the meter's own would not inherit.
pub(crate) struct Log(Option<Dispatch>);

/// One that wants nothing.
impl Default for Log {
    fn default() -> Self {
        Self(Some(Dispatch::none()))
    }
}

impl Log {
    pub(crate) fn of_this_thread() -> Self {
        Self(Some(Dispatch::default()).filter(|dispatch| !dispatch.is::<NoSubscriber>()))
    }

    /// Returns whether a subscriber wanted it.
    pub(crate) fn take(&self, finding: &Finding) -> bool {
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
