//! A trace's part in a backward pass: it hangs the probes, and they tell it how far the pass is.

use std::sync::Arc;
use std::time::Duration;

use candle_core::Tensor;
use candle_meter_record::clock;

use super::graph::{self, Anchor};
use super::variable_names::VariableNames;
use super::{Activity, CallId, Token, Trace, probe};
use crate::warning::Warning;

/// Sorting, running and freeing a probe takes about this many times as long as making it.
const PROBE_RUN_TO_MAKE: u32 = 4;

impl Trace {
    /// Returns the tensor to run backward from, if the pass can be split by layer.
    pub(super) fn attach_probes(
        &mut self,
        loss: &Tensor,
        end: Option<&Tensor>,
        names: Arc<VariableNames>,
    ) -> Option<Tensor> {
        let (survey, anchors) = graph::survey(loss, &self.calls.owners);
        let elsewhere =
            |anchor: &Anchor<'_>| anchor.node.device().location() != loss.device().location();
        let probed = if self.mint.is_none() {
            Err("this version of candle numbers its tensors in an unknown way".to_owned())
        } else if anchors.iter().any(elsewhere) {
            Err("its layers are on more than one device".to_owned())
        } else {
            self.hang_probes(end, &anchors, loss)
                .map_err(|error| format!("a probe failed: {error}"))
        };
        match &probed {
            Ok(_) => {
                self.dropped_surveys.names = names.clone();
                self.surveys.names = names;
                self.surveys.push(survey);
            }
            Err(reason) => self.warn(Warning::WholeBackward(reason.clone())),
        }
        probed.ok()
    }

    /// Returns a tensor to run backward from, which tells only where the pass ends.
    pub(super) fn attach_end(&mut self, loss: &Tensor, end: &Tensor) -> Option<Tensor> {
        let probed = probe::beside(Some(end), &[], loss)
            .and_then(|probes| probe::join(self.token, probes, &[], loss));
        let reason = |error| format!("a probe failed, so it includes the update too: {error}");
        (probed.map_err(|error| self.warn(Warning::WholeBackward(reason(error))))).ok()
    }

    /// Also books what the probes will cost in the pass, where they cannot be timed apart from it.
    pub(super) fn hang_probes(
        &mut self,
        end: Option<&Tensor>,
        anchors: &[Anchor<'_>],
        root: &Tensor,
    ) -> candle_core::Result<Tensor> {
        let start = clock::now();
        let probes = probe::beside(end, anchors, root)?;
        let made = clock::now();
        let probed = probe::join(self.token, probes, anchors, root);
        self.spread_cost += (made - start) * PROBE_RUN_TO_MAKE;
        if root.device().is_cuda() {
            self.queueing += clock::since(made);
        }
        probed
    }

    pub(super) fn count_pass(&mut self) {
        self.passes += 1;
        self.runs_ahead.clear();
        self.pass_has_started = false;
    }

    /// An optimizer may take a loss backward twice, or keep it until a later step.
    pub(super) fn start_pass(&mut self, probed_by: Token, runs: &[CallId]) {
        if !std::mem::replace(&mut self.pass_has_started, true) {
            self.split_off_preparation();
        }
        if probed_by == self.token {
            self.runs_ahead.extend(runs);
        }
        if self.activity == Activity::Optimizer {
            self.switch(Activity::Backward(CallId::UNOWNED));
        }
    }

    /// Only the walk with which candle starts a pass is backward. What an optimizer did before it is
    /// that optimizer's own work.
    fn split_off_preparation(&mut self) {
        if let (Some(sort_time), Some(last)) = (self.sort_time.take(), self.marks.last_mut())
            && let backward @ Activity::Backward(_) = last.activity
            && last.at + sort_time < clock::now()
        {
            last.activity = Activity::Optimizer;
            self.switch(backward);
            if let Some(mark) = self.marks.last_mut() {
                mark.at -= sort_time;
            }
        }
    }

    /// Says that an optimizer may work before it starts this pass, and how long candle's walk takes.
    pub(crate) fn expect_preparation(&mut self, sort_time: Duration) {
        self.sort_time = Some(sort_time);
    }

    pub(super) fn start_next_run(&mut self) {
        if let Some(owner) = self.runs_ahead.pop() {
            self.switch(Activity::Backward(owner));
        }
    }

    pub(super) fn end_pass(&mut self) {
        if let Activity::Backward(_) = self.activity {
            self.switch(Activity::Optimizer);
        }
    }

    /// If the optimizer never took the loss backward, all of that time was its own.
    pub(crate) fn end_backward_step(&mut self) {
        self.sort_time = None;
        if let (false, Some(last)) = (self.pass_has_started, self.marks.last_mut())
            && matches!(last.activity, Activity::Backward(_))
        {
            (last.activity, self.activity) = (Activity::Optimizer, Activity::Optimizer);
        }
    }
}
