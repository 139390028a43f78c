//! Judges one variable's gradient by central differences.
//!
//! Rounding spoils a short step, and curvature a long one. So steps of several lengths are tried, and
//! the difference between two neighbours is taken as their noise.

use candle_core::{DType, Device, Result, Tensor};

use super::report::Outcome;
use super::saved::{SavedVariable, on_host};

/// They are random, as one along the gradient would miss any part that is cut off.
const DIRECTIONS: usize = 4;
/// Each length is this power of [`STEP_RATIO`] times the first, in the order of trying.
const STEP_POWERS: [i32; 10] = [0, -1, 1, 2, -2, 3, 4, 5, 6, -3];
const STEP_RATIO: f64 = 3.0;
/// A step is relative to the weights' RMS, or to this if they are smaller.
const MIN_SCALE: f64 = 0.02;
/// A gradient is right if one step agrees with it this well.
const AGREEMENT: f64 = 0.02;
/// It is wrong if it is off by this share, plus so many times the noise.
const TOLERANCE: f64 = 0.04;
const NOISE_MARGIN: f64 = 3.0;
/// Kinks of opposite signs cancel in what shows of them, so they may explain this many times as much.
const KINK_MARGIN: f64 = 10.0;
/// With more noise than this share of the gradient, the check is unsure.
const MAX_NOISE: f64 = 0.1;
/// A variable does not matter if the loss depends on it by under this share of a typical one.
const NEGLIGIBLE: f64 = 1e-3;

/// Nor does it if even a step of its own size changes the loss by under so many times its rounding in f32.
const NEGLIGIBLE_ROUNDINGS: f64 = 100.0;

type Slopes = [f64; DIRECTIONS];

/// A variable with its gradient.
pub(super) struct Subject<'a> {
    pub(super) saved: &'a SavedVariable,
    gradient: Option<Tensor>,
    scale: f64,
    /// About how much a step of `scale` changes the loss, by that gradient.
    effect: f64,
}

/// How exactly the loss is known.
pub(super) struct Precision {
    loss: f64,
    rounding: f64,
    /// How much it varies with the same weights.
    noise: f64,
    typical_effect: f64,
    largest_effect: f64,
}

/// The result of one length of step, along each direction.
struct Trial {
    power: i32,
    measured: Slopes,
    /// The slopes that the gradient gives.
    claimed: Slopes,
    /// Half of the difference between the slopes on the two sides.
    asymmetry: Slopes,
    /// The least noise that the loss's precision allows.
    resolution: f64,
}

impl Precision {
    pub(super) fn new(loss: f64, dtype: DType, noise: f64, subjects: &[Subject<'_>]) -> Self {
        let effects = subjects
            .iter()
            .map(|subject| subject.effect)
            .filter(|effect| effect.is_finite());
        let mut effects: Vec<_> = effects.filter(|&effect| effect > 0.0).collect();
        effects.sort_by(f64::total_cmp);
        Self {
            loss,
            rounding: epsilon(dtype) * loss.abs(),
            noise,
            typical_effect: effects.get(effects.len() / 2).copied().unwrap_or(0.0),
            largest_effect: effects.last().copied().unwrap_or(0.0),
        }
    }

    /// Whether the loss varies by more than another order of summing explains.
    pub(super) fn is_random(&self) -> bool {
        self.noise > 100.0 * self.rounding
    }
}

impl<'a> Subject<'a> {
    pub(super) fn new(saved: &'a SavedVariable, gradient: Option<&Tensor>) -> Result<Self> {
        let gradient = gradient.map(on_host).transpose()?;
        let norm = |tensor: &Tensor| dot(tensor, tensor).map(f64::sqrt);
        let scale =
            (norm(&saved.values)? / (saved.values.elem_count() as f64).sqrt()).max(MIN_SCALE);
        Ok(Self {
            effect: scale * gradient.as_ref().map_or(Ok(0.0), norm)?,
            saved,
            gradient,
            scale,
        })
    }

    pub(super) fn judge(
        &self,
        precision: &Precision,
        loss: &mut dyn FnMut() -> Result<f64>,
    ) -> Result<Outcome> {
        if !self.effect.is_finite() {
            return Ok(Outcome::NotFinite);
        }
        let mut trials = Vec::<Trial>::new();
        for power in STEP_POWERS {
            let trial = self.try_step(power, precision, loss)?;
            let size = norm(trial.measured).max(norm(trial.claimed));
            let is_negligible = (size + trial.resolution) * self.scale
                < NEGLIGIBLE * norm([precision.typical_effect; DIRECTIONS]);
            if is_negligible
                || (trial.error() <= AGREEMENT * size && NOISE_MARGIN * trial.resolution < size)
            {
                return Ok(Outcome::Right);
            }
            trials.extend(size.is_finite().then_some(trial));
            trials.sort_by_key(|trial| trial.power);
            if let Some((noise, outcome @ (Outcome::Wrong(_) | Outcome::Missing))) =
                self.best_pair(&trials)
                && noise < AGREEMENT
            {
                return Ok(outcome);
            }
        }
        let floor = NEGLIGIBLE_ROUNDINGS * epsilon(DType::F32) * precision.loss.abs();
        let is_flat = |trial: &Trial| {
            let size = norm(trial.measured).max(norm(trial.claimed)) + trial.resolution;
            // If all variables are as flat, the loss is too large for its differences to show.
            size * self.scale <= floor && self.effect < 0.1 * precision.largest_effect
        };
        Ok(match self.best_pair(&trials) {
            None | Some((_, Outcome::Unsure)) if trials.iter().any(is_flat) => Outcome::Right,
            Some((_, outcome)) => outcome,
            None => Outcome::Unsure,
        })
    }

    /// The least relative noise of two neighbouring steps, and what those two say.
    fn best_pair(&self, trials: &[Trial]) -> Option<(f64, Outcome)> {
        let judge = |pair: &[Trial]| {
            let (short, long) = (&pair[0], &pair[1]);
            let size = norm(short.measured).max(norm(short.claimed));
            let noise = distance(short.measured, long.measured) + long.resolution;
            // At a kink the two sides differ however short the step is, and candle may take either.
            let kink = distance(
                short.asymmetry.map(|slope| STEP_RATIO * slope),
                long.asymmetry,
            ) / (STEP_RATIO - 1.0);
            let error = short.error().min(long.error());
            let excess = error - TOLERANCE * size - NOISE_MARGIN * noise - 1.5 * kink;
            let outcome = if excess > 0.0 && excess < KINK_MARGIN * (kink - noise) {
                Outcome::Unsure
            } else if excess > 0.0 {
                match self.gradient {
                    Some(_) => Outcome::Wrong(error / norm(short.measured).max(f64::MIN_POSITIVE)),
                    None => Outcome::Missing,
                }
            } else if noise < MAX_NOISE * size {
                Outcome::Right
            } else {
                Outcome::Unsure
            };
            (noise / size, outcome)
        };
        let pairs = trials
            .windows(2)
            .map(judge)
            .filter(|(noise, _)| !noise.is_nan());
        pairs.min_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn try_step(
        &self,
        power: i32,
        precision: &Precision,
        loss: &mut dyn FnMut() -> Result<f64>,
    ) -> Result<Trial> {
        let (values, dtype) = (&self.saved.values, self.saved.values.dtype());
        // The cube root balances rounding against curvature.
        let length = self.scale * epsilon(dtype).cbrt() * STEP_RATIO.powi(power);
        let mut trial = Trial {
            power,
            measured: Slopes::default(),
            claimed: Slopes::default(),
            asymmetry: Slopes::default(),
            resolution: norm([(precision.rounding + precision.noise) / length; DIRECTIONS]),
        };
        let exact = values.to_dtype(DType::F64)?;
        for direction in 0..DIRECTIONS {
            // Its own generator, so that the program's draws are as they would have been.
            let mut random = fastrand::Rng::with_seed(direction as u64);
            let steps =
                (0..values.elem_count()).map(|_| length * 12_f64.sqrt() * (random.f64() - 0.5));
            let step = Tensor::from_iter(steps, &Device::Cpu)?.reshape(values.shape())?;
            let (up, down) = (
                (&exact + &step)?.to_dtype(dtype)?,
                (&exact - &step)?.to_dtype(dtype)?,
            );
            let mut at = |weights| self.saved.set(weights).and_then(|()| loss());
            let (above, below) = (at(&up)?, at(&down)?);
            trial.measured[direction] = (above - below) / (2.0 * length);
            trial.asymmetry[direction] = (above + below - 2.0 * precision.loss) / (2.0 * length);
            if let Some(gradient) = &self.gradient {
                // The steps as they were rounded.
                let span = (up.to_dtype(DType::F64)? - down.to_dtype(DType::F64)?)?;
                trial.claimed[direction] = dot(gradient, &span)? / (2.0 * length);
            }
        }
        self.saved.set(values)?;
        Ok(trial)
    }
}

impl Trial {
    fn error(&self) -> f64 {
        distance(self.measured, self.claimed)
    }
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 2_f64.powi(-10),
        _ => 2_f64.powi(-7),
    }
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    (a.to_dtype(DType::F64)? * b.to_dtype(DType::F64)?)?
        .sum_all()?
        .to_scalar()
}

fn norm(slopes: Slopes) -> f64 {
    distance(slopes, Slopes::default())
}

fn distance(a: Slopes, b: Slopes) -> f64 {
    a.iter()
        .zip(b)
        .map(|(a, b)| (a - b).powi(2))
        .sum::<f64>()
        .sqrt()
}
