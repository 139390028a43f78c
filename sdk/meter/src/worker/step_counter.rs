//! Counts steps, and notices a program that should be training but has no metered backward pass.

use candle_meter_record::{DEFAULT_PHASE, Shortage};

use crate::capture::{StepInfo, Trace};
use crate::warning::Warning;

/// After this many steps in the default phase with no training step, the program is assumed to call
/// `loss.backward()` directly.
const STEPS_BEFORE_WARNING: u64 = 20;

#[derive(Default)]
pub(super) struct StepCounter {
    training_steps: u64,
    untrained_default_steps: u64,
    /// The steps in which a program that seems meant to train could have.
    chances_to_train: u64,
    ran_out_of_memory: bool,
    has_variables: bool,
    pub(super) missed_a_pass: bool,
}

impl StepCounter {
    pub(super) fn new(has_variables: bool) -> Self {
        Self {
            has_variables,
            ..Self::default()
        }
    }

    /// Counts a step, and returns how many steps of its kind came before it.
    pub(super) fn count(&mut self, trace: &Trace, info: &StepInfo) -> u64 {
        let earlier_steps = if info.is_training() {
            self.training_steps += 1;
            self.training_steps - 1
        } else if *trace.phase == *DEFAULT_PHASE {
            self.untrained_default_steps += 1;
            self.untrained_default_steps - 1
        } else {
            info.index
        };
        self.chances_to_train += u64::from(self.has_variables || self.untrained_default_steps > 0);
        self.ran_out_of_memory =
            (trace.out_of_memory.as_ref()).is_some_and(|note| note.shortage == Shortage::Device);
        earlier_steps
    }

    pub(super) fn warning_so_far(&self) -> Option<Warning> {
        self.warning_if(self.untrained_default_steps >= STEPS_BEFORE_WARNING)
    }

    /// If the program `has_failed`, its last step may not have reached its backward pass.
    pub(super) fn warning_at_end(&self, has_failed: bool) -> Option<Warning> {
        let unfinished_steps = u64::from(has_failed || self.ran_out_of_memory);
        self.warning_if(self.chances_to_train > unfinished_steps || self.missed_a_pass)
    }

    fn warning_if(&self, is_suspect: bool) -> Option<Warning> {
        (is_suspect && self.training_steps == 0).then_some(match self.missed_a_pass {
            true => Warning::NoStep,
            false => Warning::UnmeteredBackward,
        })
    }
}
