//! A [`Curve`] gives the time of one family of operators on one device. [`CurveBuilder`] makes it
//! from the best source there is: the user's timings, then the prior, then a similar family.

use std::f64::consts::{LN_2, SQRT_2};

use candle_meter_analysis::least_squares::{add_scaled, dot};
use candle_meter_analysis::{Device, Dtype};
use candle_meter_input::{Error, invalid};

use crate::fit::{Features, Fit, weighted_median};
use crate::network::Framework;
use crate::operator::{FIXED_TERM, Family, OnDevice, Operator};
use crate::predictor::DeviceTimings;
use crate::prior::{Prior, PriorGpu, power_class};

/// The spread that is assumed where none was measured: a factor of two either way.
pub(super) const DEFAULT_SPREAD: f64 = LN_2;
/// A GPU with this weight decides a median only if there is no other.
const OTHER_CLASS_WEIGHT: f64 = 1e-3;

/// Where a curve's weights come from, the most reliable first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// The user's timings of this device.
    Timings,
    /// The prior's weights for this GPU.
    SameGpu,
    /// The prior's weights for other GPUs.
    OtherGpus,
    /// The prior's weights for PyTorch's kernels, used for candle's.
    OtherFramework,
}

pub(super) struct Curve {
    /// One set of weights, or one for each GPU that stands in for this one. Each has a weight in the median
    /// that is the prediction.
    weight_sets: Vec<(Vec<f64>, f64)>,
    /// The fit, if this same family and dtype were timed on the device.
    fit: Option<Fit>,
    /// The log error that nine in ten predictions stay within.
    pub(super) spread: f64,
    pub(super) source: Source,
    /// The largest [`Features::peak_rate_ms`] among those timings.
    pub(super) largest_timed: Option<f64>,
}

impl Curve {
    fn from_prior(weight_sets: Vec<(Vec<f64>, f64)>, spread: Option<f64>, source: Source) -> Self {
        Self {
            weight_sets,
            fit: None,
            spread: spread.unwrap_or(DEFAULT_SPREAD),
            source,
            largest_timed: None,
        }
    }

    /// The time of an operator that is run alone, with the cost of the call.
    pub(super) fn standalone_ms(&self, features: &Features) -> f64 {
        self.median_ms(features, |weights| dot(weights, &features.terms))
    }

    /// The time without the cost of the call, but no less than the spec sheet allows.
    pub(super) fn kernel_ms(&self, features: &Features) -> f64 {
        let time = |weights: &[f64]| dot(weights, &features.terms) - weights[0] * FIXED_TERM;
        self.median_ms(features, time).max(features.peak_rate_ms())
    }

    fn median_ms(&self, features: &Features, time: impl Fn(&[f64]) -> f64) -> f64 {
        let correction = self
            .fit
            .as_ref()
            .map_or(1.0, |fit| fit.correction(features));
        correction
            * weighted_median(
                self.weight_sets
                    .iter()
                    .map(|(weights, share)| (time(weights), *share))
                    .collect(),
            )
    }

    /// The weights for a fit to start from, and their spread. Only the weights' ratios matter.
    fn starting_point(&self) -> (Vec<f64>, f64) {
        let mut sum = vec![
            0.0;
            self.weight_sets
                .iter()
                .map(|(weights, _)| weights.len())
                .max()
                .unwrap_or(0)
        ];
        for (weights, share) in &self.weight_sets {
            add_scaled(&mut sum, weights, *share);
        }
        (sum, self.spread)
    }
}

/// Everything that is known of one framework on one device.
pub(super) struct CurveBuilder<'a> {
    pub(super) prior: &'a Prior,
    pub(super) device: Device,
    pub(super) framework: Framework,
    pub(super) measured: Option<&'a DeviceTimings>,
}

impl CurveBuilder<'_> {
    pub(super) fn build(&self, family: Family, dtype: Dtype) -> Result<Curve, Error> {
        let candidates = self.candidates(family, dtype);
        let pytorch = candidates
            .iter()
            .find_map(|&(family, dtype)| self.prior_curve(Framework::Pytorch, family, dtype));
        for &candidate @ (other_family, other_dtype) in &candidates {
            let prior = self.prior_curve(self.framework, other_family, other_dtype);
            let start = prior.as_ref().or(pytorch.as_ref());
            if let Some(mut curve) = self
                .fitted_curve(other_family, other_dtype, start)
                .or(prior)
            {
                if candidate != (family, dtype) {
                    (curve.fit, curve.largest_timed) = (None, None);
                    curve.spread = curve.spread.max(DEFAULT_SPREAD / 2.0);
                }
                return Ok(curve);
            }
        }
        let curve = pytorch.ok_or_else(|| {
            invalid!(
                "there are no timings of {family} on {}: give them with --timings, or use a --predictor that has them",
                self.device.name
            )
        })?;
        Ok(Curve::from_prior(
            curve.weight_sets,
            None,
            Source::OtherFramework,
        ))
    }

    /// The families and dtypes whose curve could serve for this one, the most similar first.
    fn candidates(&self, family: Family, dtype: Dtype) -> Vec<(Family, Dtype)> {
        let similar_dtype = match family.is_product() && self.device.has_tensor_cores_for(dtype) {
            true => Dtype::F16,
            false => Dtype::F32,
        };
        let families = || std::iter::successors(Some(family), |family| family.fallback());
        families()
            .flat_map(|family| [(family, dtype), (family, similar_dtype)])
            .chain(families().map(|family| (family, Dtype::F32)))
            .collect()
    }

    /// The user's timings of operators, in milliseconds.
    pub(super) fn timed_operators(&self) -> impl Iterator<Item = (&Operator, f64)> {
        self.measured.into_iter().flat_map(DeviceTimings::operators)
    }

    pub(super) fn timings_of(
        &self,
        family: Family,
        dtype: Dtype,
    ) -> impl Iterator<Item = (&Operator, f64)> {
        self.timed_operators()
            .filter(move |(operator, _)| (operator.family, operator.dtype) == (family, dtype))
    }

    /// Fits a curve to the user's timings, if there are any, starting from the curve `start`.
    fn fitted_curve(&self, family: Family, dtype: Dtype, start: Option<&Curve>) -> Option<Curve> {
        let timings: Vec<_> = self
            .timings_of(family, dtype)
            .map(|(operator, ms)| (OnDevice::new(operator, &self.device).features(), ms))
            .collect();
        let terms = timings.first()?.0.terms.len();
        // A CPU has no prior. A call on it costs about a tenth of the fixed term.
        let (mut start, start_spread) =
            start.map_or((vec![0.1, 1.0], DEFAULT_SPREAD), Curve::starting_point);
        start.resize(terms, 0.0);
        let fit = Fit::new(&timings, &start);
        let sizes = timings.iter().map(|(features, _)| features.peak_rate_ms());
        Some(Curve {
            weight_sets: vec![(fit.weights.clone(), 1.0)],
            fit: Some(fit),
            spread: Fit::held_out_spread(&timings, &start).unwrap_or(start_spread),
            source: Source::Timings,
            largest_timed: sizes.reduce(f64::max),
        })
    }

    /// The prior's curve for this GPU. A GPU that is not in the prior gets those of all the others.
    fn prior_curve(&self, framework: Framework, family: Family, dtype: Dtype) -> Option<Curve> {
        let curves = self.prior.curves(framework, family, dtype);
        let (_, first) = curves.first().filter(|_| !self.device.is_cpu())?;
        if let Some((_, own)) = curves
            .iter()
            .find(|(gpu, _)| gpu.device.has_same_speed(&self.device))
        {
            return Some(Curve::from_prior(
                vec![(own.weights.clone(), 1.0)],
                own.spread,
                Source::SameGpu,
            ));
        }
        let nearness = |gpu: &PriorGpu| match gpu.device.capability.zip(self.device.capability) {
            // Convolutions differ more between the power classes than between architectures.
            _ if family == Family::Conv => {
                match power_class(&gpu.device) == power_class(&self.device) {
                    true => 1.0,
                    false => OTHER_CLASS_WEIGHT,
                }
            }
            // cuBLAS has other kernels for each architecture, so a nearer one has more say.
            Some((other, own)) if family.is_product() => (-(other - own).abs()).exp(),
            _ => 1.0,
        };
        let weight_sets = curves
            .iter()
            .map(|(gpu, curve)| (curve.weights.clone(), nearness(gpu)))
            .collect();
        let spread = first
            .unseen_spread
            .map(|spread| spread * self.new_design_factor());
        Some(Curve::from_prior(weight_sets, spread, Source::OtherGpus))
    }

    /// Widens the spread for a GPU that is newer than those in the prior. Its design is a second
    /// unknown, which is assumed to be as large as the first.
    pub(super) fn new_design_factor(&self) -> f64 {
        match self.prior.predates(&self.device) {
            true => SQRT_2,
            false => 1.0,
        }
    }
}
