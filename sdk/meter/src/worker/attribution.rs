//! Decides which part of a step, such as data, forward or backward, the time after each mark counts
//! towards.

use candle_meter_record::{Basis, Part};

use crate::capture::{Activity, Mark, Trace};
use crate::graph::CallId;

/// The part and the layer call of each of a trace's marks. It is the same on both clocks.
pub(super) struct Attribution {
    pub(super) by_mark: Vec<(Part, CallId)>,
    pub(super) data_basis: Basis,
}

impl Attribution {
    /// If no data loading is marked, in this trace or earlier for the same step, a gap with no
    /// layers in it counts as waiting for data.
    pub(super) fn new(trace: &Trace, marked_earlier: bool) -> Self {
        let marks = &trace.marks[..trace.marks.len() - 1];
        let is_fetch = |mark: &Mark| matches!(mark.activity, Activity::Data(_));
        let is_marked = marked_earlier || marks.iter().any(is_fetch);
        // Time in a step but outside its layers is forward time if it leads up to a layer or a
        // backward pass, as computing a loss does, and otherwise is "other". In a step with no
        // metered pass it may hide an unmetered one, so there it is all "other".
        let (mut leads_to_work, mut next) = (false, Part::Other);
        let classify = |mark: &Mark| {
            let (part, call) = match mark.activity {
                Activity::Suspended => return (Part::Away, CallId::UNOWNED),
                Activity::Meter => return (Part::Meter, CallId::UNOWNED),
                Activity::Gap if is_marked || trace.gap_has_layers => {
                    return (Part::Other, CallId::UNOWNED);
                }
                Activity::Gap => return (Part::Data, CallId::UNOWNED),
                Activity::Forward(CallId::UNOWNED) if trace.passes == 0 || !leads_to_work => {
                    (Part::Other, CallId::UNOWNED)
                }
                Activity::Forward(call) => (Part::Forward, call),
                // This is only a part of an unmetered backward pass, and would be mistaken for all
                // of it.
                Activity::Recompute(_) if trace.passes == 0 => (Part::Other, CallId::UNOWNED),
                Activity::Backward(call) | Activity::Recompute(call) => (Part::Backward, call),
                Activity::Data(_) => (Part::Data, CallId::UNOWNED),
                Activity::Optimizer => (Part::Optimizer, CallId::UNOWNED),
            };
            // An optimizer's own `backward_step` may do some work before it starts the pass.
            leads_to_work = matches!(
                (part, next),
                (Part::Forward | Part::Backward, _) | (Part::Optimizer, Part::Backward)
            );
            next = part;
            (part, call)
        };
        let mut by_mark: Vec<_> = marks.iter().rev().map(classify).collect();
        by_mark.reverse();
        let data_basis = if is_marked {
            Basis::Measured
        } else {
            Basis::Apportioned
        };
        Self {
            by_mark,
            data_basis,
        }
    }
}
