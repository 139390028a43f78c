//! Detects a loss that rises and stays up.

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};

use crate::health::VariableNorms;

/// The loss has risen if it is this many times its start.
const RISE: f64 = 3.0;
/// The same with several optimizers. In a GAN, one's loss rises as the other learns.
const ADVERSARIAL_RISE: f64 = 30.0;
/// A loss that had fallen has also risen if it is back above this share of its start.
const LOST_PROGRESS: f64 = 0.75;
/// A loss that jumped up is being learnt if it falls to this share of where it jumped to.
const LEARNT: f64 = 0.3;
/// It has stayed up if every loss was high for a fifth of the steps so far, within this range.
const STRETCH: [u64; 2] = [10, 500];
/// Its level must exceed the rise by so many times its noise.
const NOISE_MARGIN: f64 = 4.0;
/// The start is the higher of the first losses, in case that one batch was easy.
const START_STEPS: u64 = 2;
/// The lowest level is that of a moving mean over about so many steps.
const MEAN_STEPS: f64 = 10.0;

/// An update of this share of the weights' norm leaves little of them.
const LARGE_UPDATE: f64 = 0.3;
/// One of under this share cannot multiply the loss in one step.
const SMALL_UPDATE: f64 = 0.05;
/// Single losses are noisy, so so many show how high a jump went.
const JUMP_STEPS: u64 = 3;
/// A run that starts with large updates has so many steps to get back near its first loss.
const STEPS_TO_RECOVER: u64 = 64;

#[derive(Default)]
pub(super) struct DivergenceDetector {
    steps: u64,
    first: f64,
    /// How many sampled updates have been large.
    large_updates: u32,
    /// The learning rate up to which updates are small, by the latest sample.
    safe_rate: Option<f64>,
    /// That of the previous step's update, which gave the weights of this step's loss.
    learning_rate: Option<f64>,
    /// The latest step at which the loss rose for good, with no update that could have caused that.
    pub(super) task_change: Option<u64>,
    start: f64,
    mean: f64,
    lowest: f64,
    last: f64,
    /// The sum of the falls in the loss's logarithm from one step to the next, which measure its noise.
    falls: f64,

    /// How many steps the mean took to fall below [`LOST_PROGRESS`].
    steps_to_fall: Option<u64>,
    high: Option<Stretch>,
    jump: Option<Jump>,
}

/// A rise of the loss in one step after a small update, from which its mean has not come back.
struct Jump {
    step: u64,
    /// The highest of its first losses, and the mean before them.
    to: f64,
    from: f64,
}

/// The latest losses, if they are all high.
struct Stretch {
    first_step: u64,
    first: f64,
    steps: u64,
    /// The sum of their logarithms.
    logs: f64,
}

impl DivergenceDetector {
    pub(super) fn has_enough(&self) -> bool {
        self.steps >= START_STEPS + STRETCH[0]
    }

    pub(super) fn is_negative(&self) -> bool {
        self.lowest < 0.0 || self.mean < 0.0
    }

    pub(super) fn add_norms(&mut self, norms: &[VariableNorms], learning_rate: Option<f64>) {
        let sum = |figure: fn(&VariableNorms) -> f64| norms.iter().map(figure).sum::<f64>().sqrt();
        let ratio = sum(|own| own.update) / sum(|own| own.weights);
        self.large_updates += u32::from(ratio > LARGE_UPDATE);
        self.safe_rate = learning_rate
            .map(|rate| rate * SMALL_UPDATE / ratio)
            .filter(|_| ratio > 0.0);
    }

    /// With such updates the second loss is high already, and all are too erratic for a stretch.
    fn is_thrown_off(&self) -> bool {
        self.large_updates >= 2
            && self.steps == STEPS_TO_RECOVER
            && self.first > 0.0
            && self.mean > RISE.powi(2) * self.first
    }

    /// `rate` is that of the update between the two losses.
    fn follow_jump(&mut self, step: u64, [last, loss]: [f64; 2], rate: Option<f64>) {
        match &mut self.jump {
            Some(jump) if step < jump.step + JUMP_STEPS => jump.to = jump.to.max(loss),
            Some(jump) if self.mean > RISE * jump.from => {}
            _ => {
                let is_sudden = last < RISE * self.mean && loss > RISE * last.max(self.mean);
                let is_safe = rate
                    .zip(self.safe_rate)
                    .is_some_and(|(rate, safe)| rate < safe);
                self.jump = (is_sudden && is_safe).then_some(Jump {
                    step,
                    to: loss,
                    from: self.mean,
                });
            }
        }
    }

    pub(super) fn add(
        &mut self,
        step: u64,
        loss: f64,
        optimizers: usize,
        learning_rate: Option<f64>,
    ) -> Option<Finding> {
        let last_rate = std::mem::replace(&mut self.learning_rate, learning_rate);
        if !loss.is_finite() {
            return None;
        }
        self.steps += 1;
        if self.steps == 1 {
            self.first = loss;
        }
        if self.is_thrown_off() {
            let [from, to] = [self.first, self.mean].map(|loss| cell::number(Some(loss)));
            let message = format!(
                "The loss has risen from {from} to about {to} in {STEPS_TO_RECOVER} steps, and the first updates were \
                 nearly as large as the weights. Lower the learning rate."
            );
            return Some(Finding::new(FindingCode::Diverging, message).since(step));
        }
        let last = std::mem::replace(&mut self.last, loss);
        if 0.0 < loss && loss < last {
            self.falls += (last / loss).ln();
        }
        if self.steps <= START_STEPS {
            self.start = self.start.max(loss);
            (self.mean, self.lowest) = (self.start, self.start);
            return None;
        }
        self.follow_jump(step, [last, loss], last_rate);
        self.mean += (loss - self.mean) / MEAN_STEPS;
        self.lowest = self.lowest.min(self.mean);
        if self.mean < LOST_PROGRESS * self.start {
            self.steps_to_fall.get_or_insert(self.steps);
        }
        let rise = if optimizers > 1 {
            ADVERSARIAL_RISE
        } else {
            RISE
        };
        let threshold = (rise * self.lowest).max(LOST_PROGRESS * self.start);
        // A loss that is not positive, such as a policy's, has no scale to rise on.
        if loss <= threshold || self.lowest <= 0.0 {
            self.high = None;
            return None;
        }

        let high = self.high.get_or_insert(Stretch {
            first_step: step,
            first: loss,
            steps: 0,
            logs: 0.0,
        });
        // A loss that jumps and then falls far is being learnt: it has a new term, or new data.
        if high.steps >= STRETCH[0]
            && self.mean < LEARNT * high.first
            && self.steps_to_fall.is_some()
        {
            (self.start, self.lowest, self.high) = (high.first, self.mean, None);
            return None;
        }
        high.steps += 1;
        high.logs += loss.ln();
        let mut noise = self.falls / self.steps as f64;
        // Until the loss has fallen, the rise is from single losses, which are as noisy themselves.
        if self.steps_to_fall.is_none() {
            noise *= 2.0;
        }
        let level = (high.logs / high.steps as f64 - NOISE_MARGIN * noise).exp();
        let mut needed = (self.steps / 5).clamp(STRETCH[0], STRETCH[1]);
        // A new task or a new model starts as high as the first did, and falls as fast.
        if level <= rise * self.start {
            needed = needed.max(3 * self.steps_to_fall.unwrap_or(0));
        }
        if high.steps < needed || level <= rise * self.lowest {
            return None;
        }
        // Unstable updates would have gone on to raise it.
        if let Some(jump) = self.jump.take().filter(|jump| self.mean < RISE * jump.to) {
            self.task_change = Some(jump.step);
            (self.start, self.lowest, self.high) = (self.mean, self.mean, None);
            return None;
        }
        let [from, to] = [self.lowest, loss].map(|loss| cell::number(Some(loss)));
        let Stretch {
            first_step, steps, ..
        } = *high;
        let message = format!(
            "The loss has risen from {from} to {to}, and has been high for all {steps} steps since step {first_step}. \
             Lower the learning rate, or clip the gradients. Check that the loss has the right sign. \
             If you changed the loss or the data at that step, start a new phase there."
        );
        Some(Finding::new(FindingCode::Diverging, message).since(first_step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_high_step(
        steps: u64,
        optimizers: usize,
        mut loss: impl FnMut(f64) -> f64,
    ) -> Option<u64> {
        let mut detector = DivergenceDetector::default();
        (0..steps).find_map(|step| {
            detector
                .add(step, loss(step as f64), optimizers, None)?
                .step
        })
    }

    fn falling(step: f64) -> f64 {
        1.0 + 5.0 * (-step / 30.0).exp()
    }

    #[test]
    fn a_loss_that_explodes_or_loses_its_progress_is_found_where_it_rose() {
        assert_eq!(
            first_high_step(20, 1, |step| (6.0 * 1.5_f64.powf(step)).min(637.0)),
            Some(4)
        );
        let collapse = |step| if step < 1000.0 { falling(step) } else { 6.0 };
        assert_eq!(first_high_step(1300, 1, collapse), Some(1000));
    }

    #[test]
    fn a_spike_a_new_task_a_gan_and_a_negative_loss_are_not() {
        let spike = |step| {
            if (200.0..220.0).contains(&step) {
                50.0
            } else {
                falling(step)
            }
        };
        assert_eq!(first_high_step(1000, 1, spike), None);
        assert_eq!(first_high_step(1000, 1, |step| falling(step % 150.0)), None);
        let new_term = |step| {
            falling(step)
                + if step < 300.0 {
                    0.0
                } else {
                    10.0 * falling(3.0 * (step - 300.0))
                }
        };
        assert_eq!(first_high_step(1000, 1, new_term), None);
        assert_eq!(
            first_high_step(1000, 2, |step| (0.7 + step / 50.0).min(5.0)),
            None
        );
        assert_eq!(first_high_step(1000, 1, |step| step - 500.0), None);
    }

    #[test]
    fn a_jump_is_a_new_task_unless_the_updates_could_have_caused_it() {
        let outcome = |rate_at_jump: f64, growth: f64| {
            let mut detector = DivergenceDetector {
                safe_rate: Some(0.01),
                ..Default::default()
            };
            let found = (0..600).find_map(|step| {
                let loss = if step < 300 {
                    falling(step as f64)
                } else {
                    50.0 * growth.powi(step as i32 - 300)
                };
                detector
                    .add(
                        step,
                        loss,
                        1,
                        Some(if step < 299 { 0.001 } else { rate_at_jump }),
                    )?
                    .step
            });
            (found, detector.task_change)
        };
        assert_eq!(outcome(0.001, 1.0), (None, Some(300)));
        assert_eq!(outcome(1.0, 1.0), (Some(300), None));
        assert_eq!(outcome(0.001, 1.1), (Some(300), None));
    }

    #[test]
    fn the_noise_of_single_samples_is_not() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut squared_error = |_| (0..4).map(|_| random.f64() - 0.5).sum::<f64>().powi(2);
        let alarms = (0..1000).filter_map(|_| first_high_step(300, 1, &mut squared_error));
        let alarms: Vec<_> = alarms.collect();
        assert!(alarms.len() <= 2, "{alarms:?}");
    }
}
