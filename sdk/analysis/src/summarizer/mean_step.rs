//! Splits the mean step into parts and layers. All steps give the totals, and the detailed steps
//! give the proportions.

use candle_meter_record::{DetailSums, Nanos, Parts};

use crate::layer_rows::{self, Layers};
use crate::{Breakdown, LayerSummary};

/// Sums over the steps whose mean is wanted.
pub(super) struct Totals<'a> {
    pub(super) steps: u64,
    pub(super) parts: Parts,
    pub(super) host: Option<Parts>,
    /// The sums of those steps that had layer detail.
    pub(super) detail: &'a DetailSums,
}

/// The summed parts of some steps. A step without detail counts evaluation's forward time as
/// "other", and here it has been moved to "forward".
pub(super) struct MeanStep {
    steps: u64,
    parts: Parts,
    host: Option<Parts>,
}

impl MeanStep {
    /// `sample` is the detail that represents these steps.
    pub(super) fn new(totals: &Totals<'_>, sample: &DetailSums) -> Self {
        let (seen, sampled) = (totals.detail.eval_forward(), sample.eval_forward());
        let on_host = totals.host.map(|host| {
            let other = sample.host.unwrap_or_default().other_ns;
            with_eval_forward(host, seen.host_ns, sampled.weighted_host_ns, other)
        });
        Self {
            steps: totals.steps,
            parts: with_eval_forward(
                totals.parts,
                seen.ns,
                sampled.weighted_ns,
                sample.parts.other_ns,
            ),
            host: on_host,
        }
    }

    pub(super) fn breakdown(&self) -> Breakdown {
        Breakdown::mean(&self.parts, self.steps)
    }

    pub(super) fn host_breakdown(&self) -> Option<Breakdown> {
        self.host.map(|host| Breakdown::mean(&host, self.steps))
    }

    /// The layer table. Each layer's share of the forward and backward time is its share in
    /// `sample`.
    pub(super) fn rows(&self, layers: &Layers, sample: &DetailSums) -> Vec<LayerSummary> {
        let mut rows = layer_rows::layers(layers, &sample.costs, sample.steps, sample.split_steps);
        let outermost = || rows.iter().filter(|row| row.parent.is_none());
        let factor = |whole: Option<f64>, part: fn(&LayerSummary) -> Option<f64>| {
            let factor = whole.unwrap_or(0.0) / outermost().filter_map(part).sum::<f64>();
            if factor.is_finite() { factor } else { 1.0 }
        };
        let (run, host) = (self.breakdown(), self.host_breakdown().unwrap_or_default());
        let forward = factor(run.forward, |row| Some(row.forward_ms));
        let backward = factor(run.backward, |row| row.backward_ms);
        let host_forward = factor(host.forward, |row| row.host_forward_ms);
        let host_backward = factor(host.backward, |row| row.host_backward_ms);
        for row in &mut rows {
            row.forward_ms *= forward;
            row.self_forward_ms *= forward;
            for (time, factor) in [
                (&mut row.backward_ms, backward),
                (&mut row.self_backward_ms, backward),
                (&mut row.recompute_ms, backward),
                (&mut row.host_forward_ms, host_forward),
                (&mut row.host_backward_ms, host_backward),
            ] {
                *time = time.map(|time| time * factor);
            }
            row.total_ms = row.forward_ms + row.backward_ms.unwrap_or(0.0);
            row.self_ms = row.self_forward_ms + row.self_backward_ms.unwrap_or(0.0);
            row.flops_per_s = row.flops.map(|flops| 1e3 * flops / row.total_ms);
        }
        rows.extend(layer_rows::reserved(
            &self.parts,
            self.steps,
            sample.split_steps > 0,
        ));
        rows
    }
}

/// Splits the sum of evaluation's forward time and "other" in the sample's proportion. `seen` is
/// the part that `all` already counts as forward.
fn with_eval_forward(mut all: Parts, seen: Nanos, sampled: Nanos, sampled_other: Nanos) -> Parts {
    let both = all.other_ns + seen;
    let share = u128::from(both.0) * u128::from(sampled.0);
    if let Some(eval) = share.checked_div((sampled + sampled_other).0.into()) {
        let eval = Nanos(eval as u64);
        all.other_ns = both - eval;
        if all.forward_ns.is_some() || eval > Nanos::ZERO {
            all.forward_ns = Some(all.forward_ns.unwrap_or_default() - seen + eval);
        }
    }
    all
}
