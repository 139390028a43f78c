//! A trace's part in recomputation. A block that runs again is timed as the calls that it first made,
//! so that its layers have their rows, names and backward times as if it had been kept.

use candle_core::Tensor;

use super::{Activity, CallId, Span, Token, Trace, graph};

/// Where in a trace a block ran.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    trace: Token,
    pub(crate) call: CallId,
    /// The first call inside it.
    next: usize,
}

impl Trace {
    /// `None` unless layers are being recorded.
    pub(crate) fn place(&self) -> Option<Place> {
        let (call, next) = match self.activity() {
            Activity::Forward(call) => (call, self.calls.len()),
            Activity::Recompute(call) => (call, self.next_replayed),
            _ => return None,
        };
        let trace = self.token;
        self.has_detail().then_some(Place { trace, call, next })
    }

    /// Notes a block's graph before it is dropped, less the variables that stand in for its inputs.
    pub(crate) fn survey_dropped(&mut self, output: &Tensor, stand_ins: &[usize]) {
        if self.has_detail() && matches!(self.activity(), Activity::Forward(_)) {
            let (mut survey, _) = graph::survey(output, &self.calls.owners);
            survey.stand_ins = survey
                .variables
                .extract_if(.., |it| stand_ins.contains(&it.ordinal))
                .collect();
            survey
                .uses
                .retain(|used| !stand_ins.contains(&used.variable));
            self.dropped_surveys.push(survey);
        }
    }

    /// A block from another trace, or in a plain backward pass, is timed as a whole.
    pub(super) fn begin_replay(&mut self, place: Option<Place>) -> Option<Span> {
        let is_metered = matches!(self.activity(), Activity::Backward(_));
        let place = place.filter(|place| is_metered && place.trace == self.token);
        self.next_replayed = place.map_or(usize::MAX, |place| place.next);
        let span = self.begin(Activity::Meter)?;
        self.cross_boundary(Activity::Recompute(
            place.map_or(CallId::UNOWNED, |it| it.call),
        ));
        Some(span)
    }

    pub(super) fn enter_replayed(&mut self) -> Option<Span> {
        let call = self.calls.id_at(self.next_replayed)?;
        self.next_replayed += 1;
        let span = self.span();
        self.cross_boundary(Activity::Recompute(call));
        Some(span)
    }

    /// Splits a block's own backward pass by layer, if the pass around it is being split.
    pub(crate) fn attach_inner_probes(&mut self, root: &Tensor) -> Option<(Span, Tensor)> {
        let Activity::Backward(call) = self.activity() else {
            return None;
        };
        if call == CallId::UNOWNED {
            return None;
        }
        let span = self.begin(Activity::Meter)?;
        let (_, mut anchors) = graph::survey(root, &self.calls.owners);
        // The root was made after the block had run, but is the block's work too.
        for run in anchors.iter_mut().filter_map(|anchor| anchor.run.as_mut()) {
            *run = if *run == CallId::UNOWNED { call } else { *run };
        }
        let probed = self.hang_probes(None, &anchors, root);
        self.switch(Activity::Backward(call));
        Some((span, probed.unwrap_or_else(|_| root.clone())))
    }
}
