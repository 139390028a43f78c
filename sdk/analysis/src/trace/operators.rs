//! Places a step's operator calls on the run's clock.

use candle_meter_record::{Basis, Interval, Part, Segment, Step};

/// The forward or the backward pass of one operator. It lies inside the innermost
/// [`Span`](super::Span) that is open when it starts.
#[derive(Clone, Copy, Debug)]
pub struct OperatorCall<'a> {
    /// The operator's name, or `(untracked)`.
    pub op: &'a str,
    /// Its type, inputs and result, if they are known.
    pub shape: Option<&'a str>,
    /// When it ran, by the run's clock. A GPU run does not record when the host launched it.
    pub ran: Interval,
    /// How its length is known.
    pub basis: Basis,
}

pub(super) fn calls(step: &Step) -> Vec<OperatorCall<'_>> {
    let Some(operators) = &step.operators else {
        return Vec::new();
    };
    let shapes: Vec<_> = operators.sums.by_shape.keys().collect();
    let mut spans = operators.spans.iter().peekable();
    let (mut calls, mut segment_end) = (Vec::new(), step.extent().start_ns);
    for (index, segment) in (0..=u32::MAX).zip(&step.timeline) {
        let mut now = segment_end;
        segment_end += segment.duration_ns;
        let is_a_pass = matches!(segment.part, Part::Forward | Part::Backward);
        // Only a damaged file has a span that is out of order, too long, or of no known shape.
        while let Some(span) = spans.next_if(|span| span.segment <= index) {
            if span.segment < index || !is_a_pass || now == segment_end {
                continue;
            }
            let ran = Interval::lasting(now, span.duration_ns.min(segment_end - now));
            now = ran.end_ns;
            if let Some((op, shape)) = shapes.get(span.shape as usize) {
                calls.push(OperatorCall {
                    op,
                    shape: Some(&**shape).filter(|shape| !shape.is_empty()),
                    ran,
                    basis: basis(step, segment),
                });
            }
        }
    }
    calls
}

/// A recomputed layer's backward pass includes a second forward pass, which is apportioned too.
fn basis(step: &Step, segment: &Segment) -> Basis {
    let call = step.calls.get(segment.call);
    let is_recomputed = call.is_some_and(|call| call.own.recompute_ns.is_some());
    match segment.part {
        Part::Backward if !is_recomputed => Basis::Measured,
        _ => Basis::Apportioned,
    }
}
