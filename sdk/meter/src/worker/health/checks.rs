//! Keeps track of which kinds of fault a run could have shown, so that its verdict claims no more.

use candle_meter_record::{Checks, Record};

use crate::worker::output::Output;

/// What the run has had so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Seen {
    pub(super) has_graph: bool,
    pub(super) has_values: bool,
    pub(super) has_variables: bool,
    pub(super) has_unreached: bool,
    pub(super) has_custom_operations: bool,
    /// Whether its passes were read for NaN, as they are on a CPU.
    pub(super) is_watched: bool,
    pub(super) has_updates: bool,
    pub(super) has_learning_rate: bool,
    pub(super) has_losses: bool,
    pub(super) has_negative_loss: bool,
    pub(super) has_trend: bool,
    /// The first step at which the loss jumped for a reason other than the updates.
    pub(super) task_change: Option<u64>,
}

impl Seen {
    /// Records the checks, unless they are as they were `before`.
    pub(super) fn record(self, before: Option<Self>, output: &mut Output) {
        if before == Some(self) {
            return;
        }
        let unless = |is_there: bool, lack: &'static str| (!is_there).then_some(lack);
        let no_graph = unless(self.has_graph, "no graph was read");
        let no_values = unless(self.has_values, "this device's values cannot be read");
        let no_loss = unless(self.has_losses, "call `step.loss`");
        let all = [
            (
                "gradient cuts",
                unless(self.has_variables, "call `vars`")
                    .or(no_graph)
                    .or(no_values),
            ),
            ("candle's wrong gradients", no_graph),
            ("NaN", no_loss.filter(|_| !self.is_watched)),
            (
                "updates",
                no_graph
                    .or(no_values)
                    .or(unless(self.has_updates, "no `Metered` optimizer made one"))
                    .or(unless(self.has_learning_rate, "the learning rate was 0")),
            ),
            (
                "divergence",
                no_loss
                    .or(unless(!self.has_negative_loss, "the loss is negative"))
                    .or(unless(self.has_trend, "too few steps")),
            ),
        ];
        let custom = self
            .has_custom_operations
            .then_some(("custom operations", Some("use `check_gradients`")));
        let mut checks = Checks::default();
        let detached = self.has_unreached.then_some((
            "the parameters with no gradient",
            Some("if they should train, use `check_gradients`"),
        ));
        for (check, lack) in all.into_iter().chain(custom).chain(detached) {
            match lack {
                None => checks.checked.push(check.to_owned()),
                Some(lack) => checks.unchecked.push(format!("{check} ({lack})")),
            }
        }
        checks.unchecked.extend(self.task_change.map(|step| {
            format!("the jump of the loss at step {step} (the updates were small, so the data or the loss probably changed)")
        }));
        output.record(&Record::Checks(checks));
    }
}
