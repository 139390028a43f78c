//! One step's trace, as it waits in the queue to be turned into spans.

use candle_meter_analysis::Span;
use candle_meter_record::{Basis, Step};

use crate::queue::QueueItem;

/// One step and the spans inside it.
pub(crate) struct StepTrace {
    /// The trace id. It is derived from the run and the step, so sending a run again gives the same
    /// ids.
    pub(crate) id: u128,
    pub(super) step: Step,
    pub(super) energy: Option<(f64, Basis)>,
    pub(super) spans: Vec<Span>,
    pub(super) pruned_spans: usize,
}

impl QueueItem for StepTrace {
    fn size(&self) -> usize {
        1 + self.spans.len()
    }
}
