//! How many times as long a run's layers take in the shape that a plan is for.

use std::collections::HashMap;

use candle_meter_input::Error;
use candle_meter_report::StoredRank;

use crate::answer::PredictionRequest;
use crate::predictor::Predictor;
use crate::prior::Prior;
use crate::time_model::TimeModels;

pub(super) struct Slowdown {
    /// That of a whole step.
    pub(super) step: f64,
    /// That of each layer's forward pass, with the layers inside it.
    layers: HashMap<String, f64>,
    /// That of any other layer.
    usual: f64,
}

impl Slowdown {
    /// As `predict` gives it. The `predictor` learns from the run.
    pub(super) fn predict(
        predictor: &mut Predictor,
        run: &StoredRank,
        batch: Option<u64>,
        seq: Option<u64>,
    ) -> Result<Self, Error> {
        predictor.learn_rank(run)?;
        let mut time_models = TimeModels::new(predictor, Prior::built_in());
        let before = PredictionRequest::default().answer(&mut time_models, None)?;
        let after = PredictionRequest {
            batch,
            seq,
            ..PredictionRequest::default()
        }
        .answer(&mut time_models, None)?;
        let layers = &run.summary.training.layers;
        let parents: HashMap<_, _> = layers
            .iter()
            .filter_map(|layer| Some((&layer.path, layer.parent.as_ref()?)))
            .collect();
        let mut sums = HashMap::<_, [f64; 2]>::new();
        for (before, after) in before.layers.iter().zip(&after.layers) {
            let callers =
                std::iter::successors(Some(&before.path), |path| parents.get(path).copied());
            for path in callers.take(layers.len()) {
                let [before_ms, after_ms] = sums.entry(path.clone()).or_default();
                (*before_ms, *after_ms) =
                    (*before_ms + before.forward_ms, *after_ms + after.forward_ms);
            }
        }
        let step = after.step_ms.value / before.step_ms.value;
        let ratios = sums
            .into_iter()
            .map(|(path, [before_ms, after_ms])| (path, after_ms / before_ms));
        Ok(Self {
            step,
            layers: ratios.filter(|(_, ratio)| ratio.is_finite()).collect(),
            usual: step,
        })
    }

    /// For a run that is too short to predict from: all but the optimizer has this `growth`.
    pub(super) fn by_tokens(run: &StoredRank, growth: f64) -> Self {
        let parts = &run.summary.training.breakdown_ms;
        let fixed_share = parts.optimizer.unwrap_or(0.0) / parts.total().max(f64::MIN_POSITIVE);
        Self {
            step: fixed_share + growth * (1.0 - fixed_share),
            layers: HashMap::new(),
            usual: growth,
        }
    }

    pub(super) fn forward(&self, path: &str) -> f64 {
        self.layers.get(path).copied().unwrap_or(self.usual)
    }
}
