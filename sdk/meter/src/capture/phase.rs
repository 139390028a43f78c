//! What a [`ThreadState`](super::ThreadState) keeps for each phase: a frame while the phase is
//! open, and a history that lasts from one visit to the next.

use candle_meter_record::Reference;

use super::loaders::Loaders;
use super::mark::Activity;
use super::sampler::DetailSampler;
use super::scope_id::ScopeId;
use super::slow_steps::SlowStepDetector;
use super::step::OpenStep;
use super::trace::{ClockReading, Trace};

/// One level of a thread's stack of open phases.
pub(super) struct PhaseFrame {
    pub(super) trace: Box<Trace>,
    pub(super) step: Option<OpenStep>,
    pub(super) loaders: Loaders,
    /// The index of the phase's [`PhaseHistory`].
    pub(super) history: usize,
    /// `None` for the default phase, which is always open.
    pub(super) phase: Option<OpenPhase>,
}

/// A phase that the program has opened by name.
pub(super) struct OpenPhase {
    pub(super) id: ScopeId,
    pub(super) name: String,
    pub(super) reference: Option<Reference>,
    pub(super) opened: ClockReading,
    /// What the enclosing phase was doing.
    pub(super) interrupted: Activity,
    /// Whether a backward pass has run outside steps. If so, layer calls outside steps stay in the
    /// trace until the next such pass, which needs them.
    pub(super) has_out_of_step_backward: bool,
}

/// What is remembered about a phase's earlier steps.
#[derive(Default)]
pub(super) struct PhaseHistory {
    pub(super) sampler: DetailSampler,
    pub(super) slow_steps: SlowStepDetector,
    pub(super) last_was_slow: bool,
    pub(super) last_was_training: bool,
    /// The most metered backward passes that a step has had.
    pub(super) most_passes: u32,
    /// Whether any training step has had a layer whose result was in no backward pass.
    pub(super) has_detached_layers: bool,
    pub(super) non_training_steps: u64,
    pub(super) visits: u64,
}

impl PhaseFrame {
    pub(super) fn new(trace: Box<Trace>, history: usize, phase: Option<OpenPhase>) -> Self {
        Self {
            trace,
            step: None,
            loaders: Loaders::default(),
            history,
            phase,
        }
    }
}
