//! The open step, and the values that the program reports for it.

use std::time::Duration;

use candle_meter_record::{Number, Values};

use super::id_sampler::SamplingGuard;
use super::loaders::LoaderId;
use super::scope_id::ScopeId;
use super::site::truncate_name;
use crate::graph::WeakTensor;

/// Further names in one step are ignored.
const MAX_NAMED_VALUES: usize = 1000;

/// What is known of a step besides its times.
#[derive(Default)]
pub(crate) struct StepInfo {
    pub(crate) index: u64,
    /// Whether a metered backward pass ran.
    pub(crate) backward: bool,
    /// Whether a metered optimizer applied gradients that the meter had not seen computed.
    pub(crate) unmetered_backward: bool,
    /// Whether it was unusually slow, on the host's clock.
    pub(crate) slow: bool,
    pub(crate) detail_cost: Option<Duration>,
    /// How many steps its detail represents. It is 0 for an extra detailed step, after a slow one.
    pub(crate) detail_weight: u64,
    /// The loaders that fetched before it, but not for it.
    pub(crate) unrelated_loaders: Vec<LoaderId>,
    /// How many metered optimizers its thread had.
    pub(crate) optimizers: usize,
    /// The highest of its metered updates.
    pub(crate) learning_rate: Option<f64>,
    /// Whether its passes were read for NaN, and the sum of their losses if so.
    pub(crate) is_watched: bool,
    pub(crate) pass_loss: Option<f64>,
    pub(crate) values: Values,
    pub(crate) traceparent: Option<String>,
}

impl StepInfo {
    pub(crate) fn is_training(&self) -> bool {
        self.backward || self.unmetered_backward
    }
}

pub(crate) struct OpenStep {
    pub(super) id: ScopeId,
    pub(super) info: StepInfo,
    /// How many layer calls there had been at the last metered update, if there was one.
    pub(super) calls_at_update: Option<usize>,
    /// Set while a forward pass is sampled.
    pub(super) sampling: Option<SamplingGuard>,
    /// How many samples of the ids the run had when this step asked for its first.
    pub(super) samples_before: Option<usize>,
    /// The loss of its last pass, if that is on a GPU.
    pub(super) loss: Option<WeakTensor>,
    losses: u32,
}

impl OpenStep {
    pub(super) fn new(detail_weight: u64, traceparent: Option<String>) -> Self {
        Self {
            id: ScopeId::unique(),
            info: StepInfo {
                detail_weight,
                traceparent,
                ..StepInfo::default()
            },
            calls_at_update: None,
            sampling: None,
            samples_before: None,
            loss: None,
            losses: 0,
        }
    }

    pub(crate) fn add_samples(&mut self, count: Option<u64>) {
        add(&mut self.info.values.samples, count);
    }

    pub(crate) fn add_tokens(&mut self, count: Option<u64>) {
        add(&mut self.info.values.tokens, count);
    }

    pub(crate) fn add_loss(&mut self, loss: f64) {
        let earlier = f64::from(self.losses);
        let Number(mean) = self.info.values.loss.get_or_insert(Number(0.0));
        *mean = (*mean * earlier + loss) / (earlier + 1.0);
        self.losses = self.losses.saturating_add(1);
    }

    pub(crate) fn set(&mut self, name: &str, value: f64) {
        let (named, name) = (&mut self.info.values.named, truncate_name(name));
        if named.len() < MAX_NAMED_VALUES || named.contains_key(name) {
            named.insert(name.to_owned(), Number(value));
        }
    }
}

fn add(total: &mut Option<u64>, count: Option<u64>) {
    if let Some(count) = count {
        *total = Some(count.saturating_add(total.unwrap_or(0)));
    }
}
