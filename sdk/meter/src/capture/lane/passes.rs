//! A lane's backward passes and updates.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::Tensor;

use super::{Lane, Level};
use crate::capture::{Activity, CallId, Census, Gradients, Interest, Place, Span};
use crate::header::label;
use crate::recompute::Entry;
use crate::warning::Warning;

const WHOLE: Activity = Activity::Backward(CallId::UNOWNED);

impl Lane {
    /// Also returns the tensor to run backward from, if this pass is to be split by layer or has an
    /// `end` to find.
    pub(crate) fn begin_backward(
        &mut self,
        loss: &Tensor,
        end: Option<&Tensor>,
    ) -> Option<(Span, Option<Tensor>)> {
        self.count_pass()?;
        let trace = &mut self.level.trace;
        let (declared, found) = (self.session.device.location(), loss.device().location());
        if declared != found && !loss.device().is_cpu() {
            let (declared, found) = (label(declared), label(found));
            trace.warn(Warning::OtherDevice { declared, found });
        }

        let (span, probed) = if trace.has_detail() {
            let span = trace.begin(Activity::Meter)?;
            let probed = trace.attach_probes(loss, end, self.session.variables().names());
            trace.switch(WHOLE);
            (span, probed)
        } else {
            (trace.begin(WHOLE)?, None)
        };
        Some((span, probed.or_else(|| trace.attach_end(loss, end?))))
    }

    /// For a step that is open around another meter's, to which the layers go.
    pub(crate) fn begin_outer_backward(&mut self) -> Option<Span> {
        self.count_pass()?;
        let reason = "its layers go to another meter, whose step or phase is inside this one's";
        let trace = &mut self.level.trace;
        if trace.has_detail() {
            trace.warn(Warning::WholeBackward(reason.to_owned()));
        }
        trace.begin(WHOLE)
    }

    /// Returns nothing if the pass is not this lane's to time.
    fn count_pass(&mut self) -> Option<()> {
        self.has_fresh_gradients = true;
        if self.level.step.is_some() && self.level.loaders.is_in_doubt() {
            self.level.loaders.end_forward(self.watermark());
        }
        let Level {
            trace, step, stay, ..
        } = &mut self.level;
        match (trace.activity(), step, stay) {
            // A pass from inside another belongs to the layer that started it, and one from a
            // calibration to the meter.
            (Activity::Backward(_) | Activity::Recompute(_) | Activity::Meter, ..) => return None,
            (_, None, None) => {
                trace.missed_a_pass = true;
                return None;
            }
            (_, Some(step), _) => step.facts.backward = true,
            (_, None, Some(stay)) => stay.has_loose_backward = true,
        }
        trace.count_pass();
        Some(())
    }

    /// Notes whether an optimizer's gradients came from a pass that the meter saw.
    pub(crate) fn note_update(&mut self) {
        let fresh = std::mem::take(&mut self.has_fresh_gradients);
        if let Some(step) = &mut self.level.step {
            // An update right after another shares its gradients; after more layers, it cannot.
            let calls = self.level.trace.calls.len();
            let shares_gradients = step.calls_at_update.replace(calls) == Some(calls);
            step.facts.unmetered_backward |= !fresh && !shares_gradients;
        }
    }

    /// Notes which tensors have a gradient, if this is the first training step.
    pub(crate) fn count_gradients(&mut self, gradients: Gradients<'_>) {
        let (session, trace) = (&self.session, &mut self.level.trace);
        if !session.wants_census.load(Relaxed) || self.level.step.is_none() || self.mint.is_none() {
            return;
        }
        if trace.census.is_none() {
            trace.census = (session.variables().parameters()).map(|all| Census::new(all).into());
        }
        if let Some(census) = &mut trace.census {
            census.add(gradients);
        }
    }

    pub(crate) fn count_memory(
        &mut self,
        loss: &Tensor,
        gradients: Gradients<'_>,
        entries: Vec<Entry>,
    ) {
        let Level { trace, step, .. } = &mut self.level;
        if step.is_some()
            && let Some(weighing) =
                self.scales
                    .weigh((trace, &self.session), loss, gradients, entries)
        {
            trace.weighing = Some(weighing.into());
        }
    }

    /// Keeps the layers of a block that runs again from counting as new calls.
    pub(crate) fn begin_replay(&mut self, place: Option<Place>) -> Option<Span> {
        let is_seen = self.level.trace.has_detail() || matches!(self.interest(), Interest::Record);
        is_seen.then(|| self.level.trace.begin_replay(place))?
    }
}
