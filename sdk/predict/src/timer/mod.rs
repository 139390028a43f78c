//! Times operators and whole steps on one device, from the prior and from what was measured there.

mod curve;

use std::collections::hash_map::Entry;

use candle_meter_analysis::least_squares::add_scaled;
use candle_meter_analysis::{Device, Dtype};
use candle_meter_input::Error;
use candle_meter_record::Estimate;
use rustc_hash::FxHashMap;

pub(crate) use self::curve::Source;
use self::curve::{Curve, GUESSED_SPREAD, Knowledge};
use crate::fit::{Fit, Point, median};
use crate::lower::{Lowered, Operators};
use crate::operator::Kernel;
use crate::predictor::Measured;
use crate::{Case, Family, Framework, Operator, Predictor, Prior, Subject, Workload};

/// In a step the host queues kernels ahead of the GPU, so each costs far less than when timed alone.
const LAUNCH_MS: f64 = 0.005;
/// A processor's operators were timed with their data in its caches, and in a step it often is not.
const CPU_STEP_SPREAD: f64 = 0.35;
/// Where measured steps are far from their operators' sum, this part of that may differ by model.
const SURPRISE_SHARE: f64 = 0.25;
/// Work that is this many times the most that was timed counts as extrapolation.
const FAR: f64 = 4.0;

/// Milliseconds in dense products, in batched ones, in all else, and in launches.
pub(crate) type Shares = [f64; 4];

pub(crate) fn launch_share(shares: &Shares) -> f64 {
    shares[3] / shares.iter().sum::<f64>().max(f64::MIN_POSITIVE)
}

/// A timer for each device and framework, made when it is first needed.
pub struct Timers<'a> {
    predictor: &'a Predictor,
    prior: &'a Prior,
    made: FxHashMap<(String, Framework), Timer<'a>>,
}

impl<'a> Timers<'a> {
    /// What `predictor` has learnt, on top of `prior`.
    pub fn new(predictor: &'a Predictor, prior: &'a Prior) -> Self {
        Self {
            predictor,
            prior,
            made: FxHashMap::default(),
        }
    }

    /// A case's milliseconds.
    pub fn predict(&mut self, case: &Case) -> Result<Estimate, Error> {
        self.get(&case.device, case.framework)?
            .predict(&case.subject)
    }

    /// What the predictions so far rest on, and where they extrapolate, for each device.
    pub fn notes(&self) -> Vec<String> {
        let notes = self
            .made
            .values()
            .flat_map(|timer| timer.basis().into_iter().chain(timer.extrapolations()));
        let mut notes: Vec<_> = notes.collect();
        notes.sort();
        notes
    }

    pub(crate) fn predictor(&self) -> &'a Predictor {
        self.predictor
    }

    pub(crate) fn get(
        &mut self,
        device: &Device,
        framework: Framework,
    ) -> Result<&mut Timer<'a>, Error> {
        Ok(match self.made.entry((device.name.clone(), framework)) {
            Entry::Occupied(timer) => timer.into_mut(),
            Entry::Vacant(place) => {
                let measured = self.predictor.measured_on(device, framework);
                let mut timer = Timer::new(self.prior, device, framework, measured)?;
                timer.has_unused_timings = measured.is_none()
                    && self
                        .predictor
                        .measured()
                        .iter()
                        .any(|it| it.device.is_twin_of(device));
                place.insert(timer)
            }
        })
    }
}

pub(crate) struct Timer<'a> {
    prior: &'a Prior,
    device: Device,
    framework: Framework,
    measured: Option<&'a Measured>,
    curves: FxHashMap<(Family, Dtype), Curve>,
    /// If whole steps were timed: how many, their fit, and its spread.
    steps: Option<(usize, Fit, Option<f64>)>,
    has_gone_far: bool,
    /// Whether it was measured only in the other framework.
    has_unused_timings: bool,
}

impl<'a> Timer<'a> {
    pub(crate) fn new(
        prior: &'a Prior,
        device: &Device,
        framework: Framework,
        measured: Option<&'a Measured>,
    ) -> Result<Self, Error> {
        let (device, curves) = (device.clone(), FxHashMap::default());
        let mut timer = Self {
            prior,
            device,
            framework,
            measured,
            curves,
            steps: None,
            has_gone_far: false,
            has_unused_timings: false,
        };
        let mut timings = Vec::new();
        for &(subject, ms) in measured.iter().flat_map(|measured| &measured.timings) {
            if let Subject::Step(model, workload) = subject {
                timings.push((
                    timer.point(&Lowered::new(&model.into(), &workload)?, &workload)?,
                    ms,
                ));
            }
        }
        let (timings, even) = (timings.iter().collect::<Vec<_>>(), [1.0; 4]);
        if !timings.is_empty() {
            timer.steps = Some((
                timings.len(),
                Fit::new(&timings, &even),
                Fit::held_out_spread(&timings, &even),
            ));
        }
        Ok(timer)
    }

    pub(crate) fn predict(&mut self, subject: &Subject) -> Result<Estimate, Error> {
        match subject {
            Subject::Operator(operator) => self.operator(operator),
            Subject::Step(model, workload) => {
                let point = self.point(&Lowered::new(&(*model).into(), workload)?, workload)?;
                Ok(self.step(&point))
            }
        }
    }

    pub(crate) fn operator(&mut self, operator: &Operator) -> Result<Estimate, Error> {
        let least_ms = self.least_ms(operator);
        let (curve, point) = self.curve(operator)?;
        Ok(Estimate::around(
            curve.alone(&point).max(least_ms),
            curve.spread,
        ))
    }

    /// The time of these operators inside a step, before the step is corrected as a whole.
    pub(crate) fn shares(&mut self, operators: &Operators) -> Result<Shares, Error> {
        let (mut shares, is_cpu) = ([0.0; 4], self.device.is_cpu());
        for (operator, count) in &operators.0 {
            let least_ms = self.least_ms(operator);
            let (curve, point) = self.curve(operator)?;
            let index = match operator.family {
                Family::Bmm => 1,
                family if family.is_product() => 0,
                _ => 2,
            };
            let (ms, launch_ms) = if is_cpu {
                (curve.alone(&point), 0.0)
            } else {
                (curve.busy(&point).max(least_ms), LAUNCH_MS)
            };
            shares[index] += count * ms;
            shares[3] += count * launch_ms;
        }
        Ok(shares)
    }

    pub(crate) fn point(&mut self, step: &Lowered, workload: &Workload) -> Result<Point, Error> {
        let mut shares = self.shares(&step.optimizer)?;
        for (layer, cost) in &step.layers {
            for operators in [&cost.forward, &cost.backward] {
                add_scaled(&mut shares, &self.shares(operators)?, layer.repeats);
            }
        }
        Ok(step_point(shares, step.parameters(), workload))
    }

    pub(crate) fn step(&self, point: &Point) -> Estimate {
        let (sum, prior): (f64, _) = (point.terms.iter().sum(), self.prior);
        let class = usize::from(self.device.is_low_power());
        let known = |spread: Option<f64>| spread.unwrap_or(GUESSED_SPREAD);
        if let Some((count, fit, own)) = &self.steps {
            // Its own errors are mostly on models that it has seen, and so are too small.
            let usual = known(prior.learnt_step_spread[class]) * (1.0 + 1.0 / *count as f64).sqrt();
            let ms = fit.predict(point);
            let spread = usual
                .max(own.unwrap_or(0.0))
                .hypot(SURPRISE_SHARE * (ms / sum).ln());
            return Estimate::around(ms, spread);
        }
        let (scale, spread) = match self.weakest_source() {
            Source::Timings if self.device.is_cpu() => (1.0, CPU_STEP_SPREAD),
            Source::Timings => (1.0, known(prior.unseen_step_spread)),
            Source::OtherFramework => (1.0, GUESSED_SPREAD),
            _ => match prior
                .card(&self.device, self.framework)
                .filter(|card| card.step_scale != 1.0)
            {
                Some(card) => (card.step_scale, known(prior.known_step_spread[class])),
                None => (
                    1.0,
                    known(prior.unseen_step_spread) * self.knowledge().novelty(),
                ),
            },
        };
        Estimate::around(scale * sum, spread)
    }

    pub(crate) fn basis(&self) -> Vec<String> {
        let (name, framework) = (&self.device.name, self.framework);
        let mut sources: Vec<_> = self.curves.values().map(|curve| curve.source).collect();
        sources.sort();
        sources.dedup();
        let words = |source| match source {
            Source::Timings => {
                let count = self
                    .measured
                    .map_or(0, |measured| measured.operators().count());
                format!("{name}: timings of {framework}'s operators on it ({count})")
            }
            Source::SameCard => {
                format!("{name}: built-in timings of {framework}'s operators on it")
            }
            Source::OtherCards => format!(
                "{name}: its spec sheet, and timings of {framework}'s operators on other cards"
            ),
            Source::OtherFramework => format!(
                "{name}: candle's operators, but at the speed of PyTorch's kernels, as no timings of candle on a GPU are known"
            ),
        };
        let steps = self
            .steps
            .as_ref()
            .map(|(count, ..)| format!("{name}: timings of whole steps on it ({count})"));
        sources.into_iter().map(words).chain(steps).collect()
    }

    pub(crate) fn extrapolations(&self) -> Vec<String> {
        let name = &self.device.name;
        let is_new = self.weakest_source() >= Source::OtherCards
            && self.steps.is_none()
            && self.prior.predates(&self.device);
        let new =
            is_new.then(|| format!("{name} is newer than the cards that the prior was fitted on"));
        let far = self.has_gone_far.then(|| {
            format!("some operators are over {FAR} times as large as any that was timed on {name}")
        });
        let is_odd = |(_, fit, _): &(_, Fit, _)| {
            !(1.0 / FAR..FAR).contains(&median(fit.weights.iter().copied()))
        };
        let odd = self.steps.as_ref().filter(|steps| is_odd(steps));
        let odd = odd.map(|_| format!("the steps that were timed on {name} are over {FAR} times off their operators: are they in ms?"));
        let unused = self.has_unused_timings.then(|| {
            format!(
                "the timings of {name} are not of {} here, and were not used",
                self.framework
            )
        });
        let lacks_its_rate = |&(family, dtype): &(Family, Dtype)| {
            family.is_product()
                && !matches!(dtype, Dtype::F32 | Dtype::F64)
                && !self.device.has_tensor_cores_for(dtype)
        };
        let plain = (!self.device.is_cpu() && self.curves.keys().any(lacks_its_rate)).then(|| format!("no tensor-core rate is known for this type on {name}, so the rate of f32 is used. --gpus FILE.csv can give one"));
        [new, far, odd, unused, plain]
            .into_iter()
            .flatten()
            .collect()
    }

    /// What borrowed timings would miss. Timings of this very operator need no help.
    fn least_ms(&self, operator: &Operator) -> f64 {
        let least_ms = Kernel(operator, &self.device).least_ms_in_candle();
        let was_timed = || {
            let mut timed = self
                .measured
                .iter()
                .flat_map(|measured| measured.operators());
            timed.any(|(other, _)| (other.family, other.dtype) == (operator.family, operator.dtype))
        };
        let applies = self.framework == Framework::Candle && !self.device.is_cpu();
        if applies && least_ms > 0.0 && !was_timed() {
            least_ms
        } else {
            0.0
        }
    }

    fn weakest_source(&self) -> Source {
        self.curves
            .values()
            .map(|curve| curve.source)
            .max()
            .unwrap_or(Source::Timings)
    }

    fn knowledge(&self) -> Knowledge<'_> {
        let Self {
            prior,
            ref device,
            framework,
            measured,
            ..
        } = *self;
        Knowledge {
            prior,
            device,
            framework,
            measured,
        }
    }

    fn curve(&mut self, operator: &Operator) -> Result<(&Curve, Point), Error> {
        let key = (operator.family, operator.dtype);
        if !self.curves.contains_key(&key) {
            self.curves
                .insert(key, self.knowledge().curve(key.0, key.1)?);
        }
        let (curve, point) = (&self.curves[&key], Kernel(operator, &self.device).point());
        self.has_gone_far |= curve
            .largest
            .is_some_and(|largest| point.terms[1] > FAR * largest);
        Ok((curve, point))
    }
}

pub(crate) fn step_point(shares: Shares, parameters: f64, workload: &Workload) -> Point {
    let Workload {
        batch, seq, dtype, ..
    } = *workload;
    let [size, batch, seq] = [parameters.max(1.0), batch, seq].map(f64::ln);
    let place = [
        2.0 * size,
        batch,
        2.0 * seq,
        2.0 * f64::from(workload.trains()),
        dtype.bytes(),
        0.0,
        0.0,
        0.0,
    ];
    Point {
        terms: shares.into(),
        place,
    }
}
