//! Gives the rows of a recorded step on a GPU their launches and their kernels in any shape.
//!
//! A run's time shows only the slower of the two. So both are estimated from the latest run's graph, and each is then
//! corrected by the runs in which it was the slower.

use candle_meter_analysis::OPTIMIZER_PATH;
use candle_meter_analysis::cost_model::{Overlap, outlasts_launches};
use candle_meter_analysis::forecast::{MeanStep, MeasuredStep, Profile, ScalableStep, Shape, Z_90};

use super::growth::rows_at;
use super::launches::has_kernels;
use super::power::Power;
use super::step::{Row, total_ms};
use crate::network::Workload;
use crate::time_model::CandleModel;

/// The indices of the launches and of the kernels, in each pair of them.
const HOST: usize = 0;
const GPU: usize = 1;
/// The relative standard deviations of each, beyond that of any run, if it was measured. A host's speed varies.
const MEASURED_UNCERTAINTY: [f64; 2] = [0.1, 0.0];
/// Those if it was never the slower.
const MODELLED_UNCERTAINTY: [f64; 2] = [Overlap::UNCERTAINTY[HOST], 0.2];
/// Runs within this log distance of a shape count about equally.
const SAME_SHAPE: f64 = 0.02;

/// The forward and backward milliseconds of each row.
type Times = Vec<[f64; 2]>;

/// What one run's mean step says of the estimates.
struct Correction {
    /// The factors on the launches and on the kernels.
    factors: [f64; 2],
    slower: usize,
    /// See [`host_spread`].
    host_spread: f64,
    /// It is larger for a run that is nearer to the predicted shape.
    weight: f64,
    power: Option<Power>,
}

/// What the runs of a model on a GPU have shown.
pub(super) struct GpuRuns(Vec<Correction>);

impl GpuRuns {
    /// Sets both times of the `rows` for this `shape`. `as_run` is the runs' own workload. Returns `None`, and changes
    /// nothing, if the step has no kernels or no time.
    pub(super) fn grow(
        rows: &mut [Row],
        profile: &Profile,
        scalable: &ScalableStep<'_>,
        (shape, as_run): (Shape, &Workload),
        model: &mut CandleModel<'_>,
    ) -> Option<Self> {
        let own = model.step_cost(scalable, scalable.shape, [profile.dtype; 2]);
        let latest = profile.mean_step().filter(|_| own.total.launches_s > 0.0)?;
        let (measured, latest_rows) = (
            MeasuredStep::new(profile, &own),
            rows_at(profile, &latest.sizes),
        );
        let optimizer = model.optimizer_cost(&scalable.variables(), as_run);
        let optimizer_row = latest_rows
            .iter()
            .position(|row| row.path == OPTIMIZER_PATH && row.ms[0] > 0.0);
        let launch_factor = model.launch_factor;
        let mut modelled = |shape| -> [Times; 2] {
            let cost = model.step_cost(scalable, shape, [profile.dtype; 2]);
            let mut seconds = [
                measured.launches_s(&cost),
                measured.scaled(&cost, &model.rates),
            ];
            if let Some(row) = optimizer_row {
                // Its time is too long for launches if the model is large, or if it is not one of candle's.
                let measured_s = latest_rows[row].ms[0] / 1e3;
                seconds[HOST][row][0] = optimizer.launches_s;
                seconds[GPU][row][0] =
                    match outlasts_launches(measured_s, model.launches_s(&optimizer)) {
                        true => measured_s,
                        false => model.rates.seconds(&optimizer),
                    };
            }
            [HOST, GPU].map(|side| {
                let factor = 1e3 * [launch_factor, 1.0][side];
                let rows = seconds[side].iter().zip(&latest_rows);
                rows.map(|(seconds, row)| {
                    seconds.map(|seconds| f64::from(has_kernels(row)) * factor * seconds)
                })
                .collect()
            })
        };
        let correct = |step: &MeanStep, estimates: &[Times; 2], modelled: &[Times; 2]| {
            let nominal_ms = sum(&modelled[HOST]) / launch_factor;
            Correction::new(profile, step, (estimates, nominal_ms), shape)
        };

        // If the GPU waited, each row's measured time is that of its launches.
        let at_latest = modelled(Shape::mean(&latest.sizes));
        let has_waited = correct(&latest, &at_latest, &at_latest)?.slower == HOST;
        let estimate = |mut times: [Times; 2]| {
            for (index, row) in latest_rows
                .iter()
                .enumerate()
                .filter(|(_, row)| has_waited && has_kernels(row))
            {
                times[HOST][index] = [0, 1].map(|pass| {
                    let growth = times[HOST][index][pass] / at_latest[HOST][index][pass];
                    row.ms[pass] * if growth.is_finite() { growth } else { 1.0 }
                });
            }
            times
        };
        let earlier = profile
            .earlier_steps
            .iter()
            .filter(|step| step.sizes != latest.sizes);
        let corrections = earlier.chain([&latest]).filter_map(|step| {
            let times = modelled(Shape::mean(&step.sizes));
            correct(step, &estimate(times.clone()), &times)
        });
        let runs = Self(corrections.collect());
        let (times, factors) = (
            estimate(modelled(shape)),
            [HOST, GPU].map(|side| runs.factor(side)),
        );
        for (index, row) in rows
            .iter_mut()
            .enumerate()
            .filter(|(_, row)| has_kernels(row))
        {
            [row.launch_ms, row.ms] =
                [HOST, GPU].map(|side| times[side][index].map(|ms| factors[side] * ms));
        }
        Some(runs)
    }

    fn measuring(&self, side: usize) -> impl Iterator<Item = &Correction> + Clone {
        self.0.iter().filter(move |run| run.slower == side)
    }

    /// The weighted mean over the runs that measured this side. Other runs only give it an upper bound.
    fn factor(&self, side: usize) -> f64 {
        let weight: f64 = self.measuring(side).map(|run| run.weight).sum();
        match weight > 0.0 {
            true => {
                self.measuring(side)
                    .map(|run| run.weight * run.factors[side])
                    .sum::<f64>()
                    / weight
            }
            false => self
                .0
                .iter()
                .map(|run| run.factors[side])
                .fold(1.0, f64::min),
        }
    }

    /// The relative standard deviation that they leave in a step of which launches take this share.
    pub(super) fn uncertainty(&self, launch_share: f64) -> f64 {
        let [host, gpu] = [HOST, GPU].map(|side| match self.measuring(side).next() {
            Some(_) => MEASURED_UNCERTAINTY[side],
            None => MODELLED_UNCERTAINTY[side],
        });
        let nearest = self
            .measuring(HOST)
            .max_by(|a, b| a.weight.total_cmp(&b.weight));
        let host = host.hypot(nearest.map_or(0.0, |run| run.host_spread / Z_90));
        (launch_share * host).hypot((1.0 - launch_share) * gpu)
    }

    /// That of the run which is nearest to the predicted shape.
    pub(super) fn power(&self) -> Option<Power> {
        self.0
            .iter()
            .max_by(|a, b| a.weight.total_cmp(&b.weight))?
            .power
    }
}

impl Correction {
    fn new(
        profile: &Profile,
        step: &MeanStep,
        (estimates, nominal_launches_ms): (&[Times; 2], f64),
        predicted: Shape,
    ) -> Option<Self> {
        let rest_ms = total_ms(
            rows_at(profile, &step.sizes)
                .iter()
                .filter(|row| !has_kernels(row)),
        );
        let estimates_ms = estimates.each_ref().map(sum);
        let times_ms = Overlap::split(1e3 * step.seconds - rest_ms, estimates_ms);
        let (factors, own) = (
            [HOST, GPU].map(|side| times_ms[side] / estimates_ms[side]),
            Shape::mean(&step.sizes),
        );
        let distance = (own.batch / predicted.batch)
            .ln()
            .hypot((own.seq / predicted.seq).ln());
        let busy_share = times_ms[GPU] / (1e3 * step.seconds);
        factors
            .iter()
            .all(|factor| factor.is_finite() && *factor > 0.0)
            .then(|| Self {
                factors,
                slower: if times_ms[HOST] > times_ms[GPU] {
                    HOST
                } else {
                    GPU
                },
                host_spread: host_spread(times_ms, nominal_launches_ms),
                weight: distance.hypot(SAME_SHAPE).powi(-2),
                power: step.watts.map(|watts| Power {
                    watts,
                    busy_share: Some(busy_share),
                }),
            })
    }
}

fn sum(times: &Times) -> f64 {
    times.as_flattened().iter().sum()
}

/// The log of the factor by which a host may be faster than it seemed. A loop that reads its loss waits for the last
/// kernels, so time beyond the nominal launches may be theirs. One run cannot tell that from a slow host.
fn host_spread([launches_ms, kernels_ms]: [f64; 2], nominal_launches_ms: f64) -> f64 {
    (launches_ms / nominal_launches_ms.max(launches_ms - kernels_ms))
        .ln()
        .max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_host_is_doubted_only_as_far_as_waiting_for_kernels_would_explain_it() {
        // A GRU on an H100, whose last kernel took 18 ms and whose launches took 22.
        assert!((1.85..1.95).contains(&host_spread([43.0, 32.6], 22.7).exp()));
        assert!(host_spread([43.0, 2.0], 22.7) < 0.05);
        assert_eq!(host_spread([11.0, 9.0], 11.4), 0.0);
    }
}
