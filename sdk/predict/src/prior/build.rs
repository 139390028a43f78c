//! Fits a [`Prior`] to tables of timings. The spreads for unseen GPUs come from leaving each GPU
//! out in turn and predicting it from the others.

use std::collections::BTreeMap;

use candle_meter_analysis::forecast::Z_90;
use candle_meter_analysis::least_squares::{add_scaled, dot};
use candle_meter_analysis::{Dtype, spread};
use candle_meter_input::Error;

use super::{Prior, PriorCurve, PriorGpu, power_class};
use crate::case::Subject;
use crate::fit::{Features, Fit, median};
use crate::network::Transformer;
use crate::operator::{Family, OnDevice};
use crate::predictor::{DeviceTimings, Predictor};
use crate::time_model::TimeModel;

type FamilyTimings = BTreeMap<(Family, Dtype), Vec<(Features, f64)>>;

impl Prior {
    /// Fits a prior to all the GPU timings that `predictor` has learnt from tables.
    pub fn fit(predictor: &Predictor) -> Result<Self, Error> {
        let measured: Vec<_> = predictor
            .measured()
            .iter()
            .filter(|measured| !measured.device.is_cpu())
            .collect();
        let timings: Vec<_> = measured.iter().copied().map(by_family).collect();
        // In the second round, a term that one GPU's timings never exercised gets the others'
        // weight.
        let mut prior = Self::default();
        for _ in 0..2 {
            let gpus = measured
                .iter()
                .zip(&timings)
                .filter(|(_, timings)| !timings.is_empty());
            prior.gpus = gpus
                .map(|(measured, timings)| prior.fit_gpu(measured, timings))
                .collect();
        }
        prior.fit_operator_spreads(&measured)?;
        prior.fit_step_scales_and_spreads(&measured)?;
        Ok(prior)
    }

    fn fit_gpu(&self, measured: &DeviceTimings, timings: &FamilyTimings) -> PriorGpu {
        let curve = |(&(family, dtype), timings): (&(Family, Dtype), &Vec<(Features, f64)>)| {
            let mut start = vec![0.0; timings[0].0.terms.len()];
            start[..2].fill(1e-3);
            for (_, curve) in self.curves(measured.framework, family, dtype) {
                add_scaled(&mut start, &curve.weights, 1.0);
            }
            let weights = Fit::new(timings, &start).weights;
            let weights: Vec<_> = weights.into_iter().map(rounded).collect();
            let errors = timings
                .iter()
                .map(|(features, ms)| (ms / dot(&weights, &features.terms)).ln());
            PriorCurve {
                family,
                dtype,
                spread: spread(errors).map(rounded),
                unseen_spread: None,
                weights,
            }
        };
        PriorGpu {
            device: measured.device.clone(),
            framework: measured.framework,
            step_scale: 1.0,
            curves: timings.iter().map(curve).collect(),
        }
    }

    /// The prior without the GPU of `measured`.
    fn without(&self, measured: &DeviceTimings) -> Self {
        let mut prior = self.clone();
        prior
            .gpus
            .retain(|gpu| !gpu.device.has_same_speed(&measured.device));
        prior
    }

    fn fit_operator_spreads(&mut self, measured: &[&DeviceTimings]) -> Result<(), Error> {
        let mut errors = BTreeMap::<_, Vec<f64>>::new();
        for measured in measured {
            let others = self.without(measured);
            let mut time_model =
                TimeModel::new(&others, &measured.device, measured.framework, None, None)?;
            for (operator, ms) in measured.operators() {
                let key = (measured.framework, operator.family, operator.dtype);
                // This fails if no other GPU has timings that could predict it.
                if let Ok(predicted) = time_model.predict_operator(operator) {
                    errors
                        .entry(key)
                        .or_default()
                        .push((ms / predicted.value).ln());
                }
            }
        }
        for gpu in &mut self.gpus {
            for curve in &mut gpu.curves {
                let errors = errors.get(&(gpu.framework, curve.family, curve.dtype));
                curve.unseen_spread = spread(errors.into_iter().flatten().copied()).map(rounded);
            }
        }
        Ok(())
    }

    fn fit_step_scales_and_spreads(&mut self, measured: &[&DeviceTimings]) -> Result<(), Error> {
        let (mut unseen, mut known, mut learnt) = (Vec::new(), [vec![], vec![]], [vec![], vec![]]);
        for measured in measured {
            let errors_with = |prior: &Self| {
                let mut time_model =
                    TimeModel::new(prior, &measured.device, measured.framework, None, None)?;
                let mut errors = Vec::new();
                for (subject, ms) in &measured.timings {
                    if let Subject::Step(model, _) = subject {
                        errors.push((*model, (ms / time_model.predict(subject)?.value).ln()));
                    }
                }
                Ok::<_, Error>(errors)
            };
            let left_out = errors_with(&self.without(measured)).unwrap_or_default();
            let included = errors_with(self)?;
            let class = power_class(&measured.device);
            known[class].push(against_other_models(&included));
            learnt[class].push(against_other_models(&left_out));
            unseen.push(left_out.iter().map(|(_, error)| *error).collect());
            let is_measured_gpu = |gpu: &&mut PriorGpu| {
                gpu.device == measured.device && gpu.framework == measured.framework
            };
            if let Some(gpu) = self.gpus.iter_mut().find(is_measured_gpu) {
                gpu.step_scale = rounded(median(included.iter().map(|(_, error)| *error)).exp());
            }
        }
        self.unseen_step_spread = spread_over_gpus(unseen);
        [self.known_step_spread, self.learnt_step_spread] =
            [known, learnt].map(|classes| classes.map(spread_over_gpus));
        Ok(())
    }
}

fn by_family(measured: &DeviceTimings) -> FamilyTimings {
    let mut timings = FamilyTimings::new();
    for (operator, ms) in measured.operators() {
        let features = OnDevice::new(operator, &measured.device).features();
        timings
            .entry((operator.family, operator.dtype))
            .or_default()
            .push((features, ms));
    }
    timings
}

/// What remains of each error after subtracting the median error of the other models.
fn against_other_models(errors: &[(Transformer, f64)]) -> Vec<f64> {
    errors
        .iter()
        .map(|(model, error)| {
            let others = errors
                .iter()
                .filter(|(other, _)| !other.has_same_blocks(model));
            error - median(others.map(|(_, error)| *error))
        })
        .collect()
}

/// The spread of the errors of all GPUs. Errors on one GPU are strongly correlated, so it is
/// widened as a prediction interval from so few GPUs is, with the first term of Student's t.
fn spread_over_gpus(gpus: Vec<Vec<f64>>) -> Option<f64> {
    let count = gpus.iter().filter(|errors| !errors.is_empty()).count() as f64;
    let errors = gpus.concat();
    let worst = errors.iter().map(|error| error.abs()).reduce(f64::max);
    let student = 1.0 + (Z_90.powi(2) + 1.0) / (4.0 * (count - 1.0).max(1.0));
    spread(errors)
        .or(worst)
        .map(|spread| rounded(spread * student * (1.0 + 1.0 / count).sqrt()))
}

/// Rounds to four decimals, so that the same timings give the same file on any machine.
fn rounded(figure: f64) -> f64 {
    (figure * 1e4).round() / 1e4
}
