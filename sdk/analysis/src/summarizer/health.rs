//! Averages the sampled norms of each layer, with the layers inside it.

use std::collections::BTreeMap;

use candle_meter_record::{Health, LayerHealth, LayerId};
use rustc_hash::FxHashMap;

use crate::LayerSummary;
use crate::layer_rows::{Layers, path_of};

#[derive(Default)]
pub(super) struct HealthStats {
    last_step: Option<u64>,
    /// The gradient norm, the weight norm and the update ratio.
    means: FxHashMap<LayerId, [Mean; 3]>,
}

#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl HealthStats {
    /// A sample stands for the steps since the one before.
    pub(super) fn add(&mut self, health: &Health, layers: &Layers) {
        let steps = self
            .last_step
            .replace(health.step)
            .map_or(1, |last| health.step.saturating_sub(last));
        let square = |norm: f32| f64::from(norm).powi(2);
        let own = |&LayerHealth(layer, gradient, weights, update): &LayerHealth| {
            (
                layer,
                (gradient.map(square), square(weights), square(update)),
            )
        };
        // Children come after their parents.
        let mut squares: BTreeMap<_, _> = health.layers.iter().map(own).collect();
        while let Some((layer, (gradient, weights, update))) = squares.pop_last() {
            let figures = [gradient, Some(weights), Some(update / weights)];
            for (mean, square) in self.means.entry(layer).or_default().iter_mut().zip(figures) {
                if let Some(square) = square.filter(|square| square.is_finite()) {
                    mean.sum += steps.max(1) as f64 * square.sqrt();
                    mean.weight += steps.max(1) as f64;
                }
            }
            if let Some(parent) = layers
                .get(&layer)
                .and_then(|own| own.parent)
                .filter(|&parent| parent < layer)
            {
                let sums = squares.entry(parent).or_default();
                sums.0 = gradient.map(|own| own + sums.0.unwrap_or(0.0)).or(sums.0);
                (sums.1, sums.2) = (sums.1 + weights, sums.2 + update);
            }
        }
    }

    pub(super) fn fill_in(&self, rows: &mut [LayerSummary], layers: &Layers) {
        let means = self.means.iter();
        let by_path: FxHashMap<_, _> = means
            .map(|(&layer, means)| (path_of(layers, layer), means))
            .collect();
        for row in rows {
            if let Some(means) = by_path.get(&row.path) {
                [row.gradient_norm, row.weight_norm, row.update_ratio] =
                    means.map(|Mean { sum, weight }| (weight > 0.0).then(|| sum / weight));
            }
        }
    }
}
