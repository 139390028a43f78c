//! The best that is known of one family of operators on one device.

use std::f64::consts::{LN_2, SQRT_2};

use candle_meter_analysis::least_squares::{add_scaled, dot};
use candle_meter_analysis::{Device, Dtype};
use candle_meter_input::{Error, invalid};

use crate::fit::{Fit, Point, median};
use crate::operator::{FIXED_TERM, Kernel};
use crate::predictor::Measured;
use crate::prior::{self, Card, Prior};
use crate::{Family, Framework, Operator};

/// Where nothing tells how wrong a curve is, it is taken to be within a factor of two.
pub(super) const GUESSED_SPREAD: f64 = LN_2;

/// From the strongest to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    /// The user's timings of this device.
    Timings,
    /// The prior's weights for this card.
    SameCard,
    OtherCards,
    /// Those of PyTorch's kernels, for candle's.
    OtherFramework,
}

pub(super) struct Curve {
    /// The weights of each card that stands in for this one. Their median counts.
    votes: Vec<Vec<f64>>,
    /// If this very family was timed.
    fit: Option<Fit>,
    pub(super) spread: f64,
    pub(super) source: Source,
    /// The most work that was timed.
    pub(super) largest: Option<f64>,
}

/// What a curve is made from.
#[derive(Clone, Copy)]
pub(super) struct Knowledge<'a> {
    pub(super) prior: &'a Prior,
    pub(super) device: &'a Device,
    pub(super) framework: Framework,
    pub(super) measured: Option<&'a Measured>,
}

impl Curve {
    pub(super) fn alone(&self, point: &Point) -> f64 {
        self.by(point, |weights| dot(weights, &point.terms))
    }

    /// Without the cost of the call, and no faster than the spec sheet allows.
    pub(super) fn busy(&self, point: &Point) -> f64 {
        self.by(point, |weights| {
            dot(weights, &point.terms) - weights[0] * FIXED_TERM
        })
        .max(point.terms[1])
    }

    fn by(&self, point: &Point, time: impl Fn(&[f64]) -> f64) -> f64 {
        let correction = self.fit.as_ref().map_or(1.0, |fit| fit.correction(point));
        correction * median(self.votes.iter().map(|weights| time(weights)))
    }
}

impl Knowledge<'_> {
    pub(super) fn curve(&self, family: Family, dtype: Dtype) -> Result<Curve, Error> {
        let is_on_tensor_cores = family.is_product() && self.device.has_tensor_cores_for(dtype);
        let usual = if is_on_tensor_cores {
            Dtype::F16
        } else {
            Dtype::F32
        };
        let kin = std::iter::successors(Some(family), |family| family.stand_in());
        let of_its_type = kin
            .clone()
            .flat_map(|family| [(family, dtype), (family, usual)]);
        let kin: Vec<_> = of_its_type
            .chain(kin.map(|family| (family, Dtype::F32)))
            .collect();
        let borrowed = || {
            kin.iter()
                .find_map(|&(family, dtype)| self.by_prior(Framework::Pytorch, family, dtype))
        };
        for &(relative, relative_dtype) in &kin {
            let by_prior = self.by_prior(self.framework, relative, relative_dtype);
            let start = || {
                by_prior
                    .as_ref()
                    .map(start)
                    .or_else(|| borrowed().as_ref().map(start))
            };
            if let Some(mut curve) = self
                .by_timings(relative, relative_dtype, start)
                .or(by_prior)
            {
                if (relative, relative_dtype) != (family, dtype) {
                    (curve.fit, curve.largest) = (None, None);
                    curve.spread = curve.spread.max(GUESSED_SPREAD / 2.0);
                }
                return Ok(curve);
            }
        }
        let curve = borrowed()
            .ok_or_else(|| invalid!("nothing is known of {family} on {}: give --timings of it, or a --predictor that has them", self.device.name))?;
        Ok(Curve {
            spread: GUESSED_SPREAD,
            source: Source::OtherFramework,
            ..curve
        })
    }

    fn by_timings(
        &self,
        family: Family,
        dtype: Dtype,
        start: impl Fn() -> Option<(Vec<f64>, f64)>,
    ) -> Option<Curve> {
        let own = self
            .measured?
            .operators()
            .filter(|(it, _)| (it.family, it.dtype) == (family, dtype));
        let timings: Vec<_> = own
            .map(|(operator, ms)| (Kernel(operator, self.device).point(), ms))
            .collect();
        let terms = timings.first()?.0.terms.len();
        // A processor has no prior. A call on it costs about a tenth of the fixed term.
        let (mut start, prior_spread) = start().unwrap_or((vec![0.1, 1.0], GUESSED_SPREAD));
        start.resize(terms, 0.0);
        let timings: Vec<_> = timings.iter().collect();
        let fit = Fit::new(&timings, &start);
        Some(Curve {
            votes: vec![fit.weights.clone()],
            fit: Some(fit),
            spread: Fit::held_out_spread(&timings, &start).unwrap_or(prior_spread),
            source: Source::Timings,
            largest: timings
                .iter()
                .map(|(point, _)| point.terms[1])
                .reduce(f64::max),
        })
    }

    fn by_prior(&self, framework: Framework, family: Family, dtype: Dtype) -> Option<Curve> {
        let all = self.prior.curves(framework, family, dtype);
        let first = all.first().filter(|_| !self.device.is_cpu())?.1;
        let curve = |votes, spread: Option<f64>, source| {
            let spread = spread.unwrap_or(GUESSED_SPREAD);
            Some(Curve {
                votes,
                fit: None,
                spread,
                source,
                largest: None,
            })
        };
        if let Some((_, own)) = all
            .iter()
            .find(|(card, _)| card.device.is_twin_of(self.device))
        {
            return curve(vec![own.weights.clone()], own.spread, Source::SameCard);
        }
        let mut votes = self.votes(&all, self.device.is_low_power());
        if votes.is_empty() {
            let factor = self.class_factor(framework);
            let scaled = |weights: Vec<f64>| {
                weights
                    .into_iter()
                    .map(|weight| factor * weight)
                    .collect::<Vec<_>>()
            };
            votes = self
                .votes(&all, !self.device.is_low_power())
                .into_iter()
                .map(scaled)
                .collect();
        }
        curve(
            votes,
            first.unseen_spread.map(|spread| spread * self.novelty()),
            Source::OtherCards,
        )
    }

    /// A newer design is a second unknown, which is taken to be as large as the first.
    pub(super) fn novelty(&self) -> f64 {
        if self.prior.predates(self.device) {
            SQRT_2
        } else {
            1.0
        }
    }

    fn votes(&self, curves: &[(&Card, &prior::Curve)], is_low_power: bool) -> Vec<Vec<f64>> {
        let class = curves
            .iter()
            .filter(|(card, _)| card.device.is_low_power() == is_low_power);
        class.map(|(_, curve)| curve.weights.clone()).collect()
    }

    /// How much slower a large product is in this card's class of power than in the other.
    fn class_factor(&self, framework: Framework) -> f64 {
        let large = Operator::product(Family::Linear, Dtype::F32, [1.0, 4096.0, 4096.0, 4096.0]);
        let (terms, curves) = (
            Kernel(&large, self.device).point().terms,
            self.prior.curves(framework, large.family, large.dtype),
        );
        let time = |is_low_power| {
            median(
                self.votes(&curves, is_low_power)
                    .iter()
                    .map(|weights| dot(weights, &terms)),
            )
        };
        let factor = time(self.device.is_low_power()) / time(!self.device.is_low_power());
        if factor.is_normal() { factor } else { 1.0 }
    }
}

/// The weights that a fit starts from, and their spread.
fn start(curve: &Curve) -> (Vec<f64>, f64) {
    let mut sum = vec![0.0; curve.votes.iter().map(Vec::len).max().unwrap_or(0)];
    curve
        .votes
        .iter()
        .for_each(|weights| add_scaled(&mut sum, weights, 1.0));
    (sum, curve.spread)
}
