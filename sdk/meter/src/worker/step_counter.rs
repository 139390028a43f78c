use candle_meter_record::DEFAULT_PHASE;

use crate::capture::{StepFacts, Trace};
use crate::warning::Warning;

/// With this many steps in the default phase and no training in sight, the backward pass must be
/// going around the meter.
const STEPS_BEFORE_SUSPICION: u64 = 20;

/// Counts the steps, and notices a program that should train and does not seem to.
#[derive(Default)]
pub(super) struct StepCounter {
    training_steps: u64,
    untrained_default_steps: u64,
    /// Whether the program seems meant to train, and has had a step in which it could have.
    should_have_trained: bool,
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

    /// Returns how many steps of its sort came before it.
    pub(super) fn count(&mut self, trace: &Trace, facts: &StepFacts) -> u64 {
        let earlier_steps = if facts.is_training() {
            self.training_steps += 1;
            self.training_steps - 1
        } else if *trace.phase == *DEFAULT_PHASE {
            self.untrained_default_steps += 1;
            self.untrained_default_steps - 1
        } else {
            facts.index
        };
        self.should_have_trained |= self.has_variables || self.untrained_default_steps > 0;
        earlier_steps
    }

    pub(super) fn warning_so_far(&self) -> Option<Warning> {
        self.warning_if(self.untrained_default_steps >= STEPS_BEFORE_SUSPICION)
    }

    pub(super) fn warning_at_end(&self) -> Option<Warning> {
        self.warning_if(self.should_have_trained || self.missed_a_pass)
    }

    fn warning_if(&self, is_suspect: bool) -> Option<Warning> {
        (is_suspect && self.training_steps == 0).then_some(match self.missed_a_pass {
            true => Warning::NoStep,
            false => Warning::UnmeteredBackward,
        })
    }
}
