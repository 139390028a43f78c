//! Decides when the training thread looks at the [values](crate::health) of a step, and does so.
//!
//! | Look | When |
//! |---|---|
//! | NaN and infinity | Each pass on a CPU. On a GPU, once the program has given such a loss |
//! | Norms | The first updates, and then within a share of the run's time |
//! | Gradient cuts | The 1st, 2nd, 4th, 8th detailed step and so on |

use std::sync::Arc;
use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::op::Op;
use candle_core::{Device, Tensor};
use candle_meter_record::Operator;
use candle_meter_record::clock::{self, Instant};

use super::coverage::GradientCoverage;
use super::health_notes::{HealthState, OpenSample, Sample, Update};
use super::mark::Activity;
use super::optimizers::Optimizers;
use super::thread_state::ThreadState;
use crate::graph::{
    GradientSource, SnapshotView, WeakTensor, bytes, find_variables, operator, tensor_id,
};
use crate::health::{conv1d_error, find_suspects, scalar};

/// So many training steps all tell which variables got a gradient.
pub(crate) const COVERED_STEPS: u64 = 16;
/// The first three steps have a sample at any cost, and so has the last that is covered.
const FREE_SAMPLES: u64 = 4;
const SAMPLING_SHARE: f64 = 0.0003;
/// A sample stores about 20 bytes for each variable, so in a long run this adds 10 to a step.
const STEPS_PER_VARIABLE: u64 = 2;
/// A sample waits so many steps for an update.
const MAX_SAMPLE_STEPS: u64 = 256;
/// The bytes of weights that a modest GPU samples in a second, as it passes over them several times.
const GPU_BYTES_PER_S: f64 = 30e9;
/// A step of many passes or blocks stops looking for more.
const MAX_SUSPECTS: usize = 32;

impl ThreadState {
    /// Whether the worker can read values from this device without a wait.
    fn can_read(&self, device: &Device) -> bool {
        device.is_cpu()
            || (device.same_device(&self.session.device) && self.frame.trace.has_device_time())
    }

    /// Counts `work` as the meter's own. Returns what it returns, and how long it took.
    fn as_overhead<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> (T, Duration) {
        let is_counted = self.frame.trace.activity() == Activity::Meter;
        let span = (!is_counted)
            .then(|| self.frame.trace.begin(Activity::Meter))
            .flatten();
        let start = clock::now();
        let outcome = work(self);
        let time = clock::since(start);
        self.frame.trace.health_time += time;
        span.inspect(|span| _ = self.frame.trace.end(span));
        (outcome, time)
    }

    /// Does `work` on the open sample of norms, which is given up if that fails.
    fn add_to_sample(
        &mut self,
        work: impl FnOnce(&mut OpenSample) -> candle_core::Result<()>,
    ) -> Option<()> {
        let mut sample = self.health.sample.take()?;
        if self.can_read(&sample.device) {
            let (outcome, time) = self.as_overhead(|_| work(&mut sample));
            sample.cost += time;
            self.health.sample = outcome.ok().map(|()| sample);
        }
        Some(())
    }

    /// For the start of a backward pass. Returns whether [`prepare_pass`](Self::prepare_pass) has work.
    pub(super) fn read_loss(&mut self, loss: &Tensor, optimizers: &Optimizers) -> bool {
        let Some(step) = &mut self.frame.step else {
            return false;
        };
        let loss = unscaled(loss);
        step.info.optimizers = optimizers.0.len();
        if loss.device().is_cpu() {
            step.info.is_watched = true;
            step.info.pass_loss =
                scalar(loss).map(|loss| loss + step.info.pass_loss.unwrap_or(0.0));
        } else {
            step.loss = Some(WeakTensor::new(loss));
        }
        if self.health.is_sample_due() && self.can_read(loss.device()) {
            self.health.begin_sample(loss.device());
        }
        self.health.sample.is_some() || self.is_first_bad_loss(loss)
    }

    /// Searches for the origin of a loss that is not finite, and adds its variables to an open sample.
    pub(super) fn prepare_pass(&mut self, loss: &Tensor, optimizers: &Optimizers) -> Option<()> {
        self.frame.step.as_ref()?;
        self.examine_loss(unscaled(loss));
        self.health.sample.as_ref()?;
        let names = self.session.variables().names();
        self.add_to_sample(|sample| {
            // Any other variable is an input, as in a gradient penalty.
            let is_parameter = |variable: &&Tensor| {
                names.is_empty()
                    || names.contains_key(&tensor_id(variable))
                    || optimizers.has_weight(variable)
            };
            let mut variables = find_variables(loss);
            // With none, the model is built on another map than the optimizer.
            if variables.iter().any(is_parameter) {
                variables.retain(is_parameter);
            }
            variables
                .into_iter()
                .try_for_each(|variable| sample.add(variable))
        })
    }

    /// For when the program has given a loss that is not finite. It has then waited for the device.
    pub(super) fn examine_given_loss(&mut self) -> Option<()> {
        let loss = self.frame.step.as_mut()?.loss.take()?.upgrade()?;
        self.examine_loss(&loss);
        Some(())
    }

    /// A GPU's is read only once the program has waited for it.
    fn is_first_bad_loss(&self, loss: &Tensor) -> bool {
        let given = (self.frame.step.as_ref()).and_then(|step| step.info.values.loss);
        (loss.device().is_cpu() || given.is_some_and(|given| !given.0.is_finite()))
            && self.health.non_finite.is_first_bad_loss(loss)
    }

    fn examine_loss(&mut self, loss: &Tensor) {
        if self.is_first_bad_loss(loss) {
            let step = self.session.step_index();
            let (origin, _) =
                self.as_overhead(|state| state.health.non_finite.examine_loss(loss, step));
            self.frame.trace.origins.extend(origin);
        }
    }

    /// For the graph of a detailed step's loss, or of a recomputed block.
    pub(super) fn inspect_graph(
        &mut self,
        graph: SnapshotView<'_>,
        tensors: &[&Tensor],
        is_loss: bool,
    ) -> Option<()> {
        let (trace, device) = (&self.frame.trace, tensors.first()?.device());
        self.frame.step.as_ref().filter(|_| trace.is_inspected)?;
        let first_id = trace
            .marks
            .iter()
            .find_map(|mark| mark.position.boundary())?;
        let wants_suspects = trace.suspects.len() < MAX_SUSPECTS && self.can_read(device);
        let start = clock::now();
        if is_loss {
            self.health.non_finite.choose_variables(graph, tensors);
        }
        if wants_suspects {
            let suspects =
                find_suspects(graph, tensors, first_id, self.session.variables().tensors());
            self.health.sent_suspects.extend_from_slice(&suspects);
            self.frame.trace.suspects.extend(suspects);
            self.frame.trace.has_read_values = true;
            if device.is_cuda()
                && graph
                    .nodes
                    .iter()
                    .any(|node| matches!(node.op, Operator::Conv1d(_)))
            {
                let error = self
                    .health
                    .conv1d_error
                    .get_or_insert_with(|| conv1d_error(device).ok());
                self.frame.trace.conv1d_error = error.clone();
            }
        }
        if is_loss {
            self.frame.trace.health_time += clock::since(start);
        }
        Some(())
    }

    /// For the end of a backward pass in a step.
    pub(super) fn check_gradients(
        &mut self,
        loss: &Tensor,
        gradients: GradientSource<'_>,
        optimizers: &Optimizers,
    ) {
        let HealthState {
            non_finite, sample, ..
        } = &mut self.health;
        if loss.device().is_cpu()
            && non_finite.has_bad_gradient(gradients, &sampled_on_cpu(sample.as_ref()))
        {
            let step = self.session.step_index();
            self.as_overhead(|state| {
                state
                    .health
                    .non_finite
                    .examine_gradients(loss, gradients, step)
            });
        }
        if let GradientSource::Stored(store) = gradients
            && optimizers.0.is_empty()
        {
            self.add_to_sample(|sample| sample.norms.add_gradients(store, |_| false));
        }
    }

    /// Notes which tensors have a gradient, in the first training steps and in those with a sample.
    pub(super) fn add_coverage(
        &mut self,
        gradients: GradientSource<'_>,
        optimizers: impl FnOnce() -> Optimizers,
    ) -> Option<()> {
        let is_wanted = self.health.steps < COVERED_STEPS || self.health.sample.is_some();
        if !is_wanted || self.frame.step.is_none() || self.id_source.is_none() {
            return None;
        }
        let trace = &mut self.frame.trace;
        if trace.coverage.is_none() {
            let mapped = self.session.variables().parameters()?;
            trace.coverage = Some(GradientCoverage::new(mapped, optimizers()).into());
        }
        trace.coverage.as_mut()?.add(gradients);
        Some(())
    }

    /// For a metered update, with the gradients that it applies if they can be seen.
    pub(super) fn note_update(&mut self, update: &Update, gradients: Option<&GradStore>) {
        if let Some(step) = &mut self.frame.step {
            let highest = step.info.learning_rate.get_or_insert(update.learning_rate);
            *highest = highest.max(update.learning_rate);
        }
        if let Some(coverage) = &mut self.frame.trace.coverage {
            coverage.stepped.push(update.params.clone());
        }
        self.add_to_sample(|sample| {
            sample
                .updates
                .retain(|earlier| !Arc::ptr_eq(&earlier.params, &update.params));
            sample.updates.push(update.clone());
            gradients.map_or(Ok(()), |store| {
                sample
                    .norms
                    .add_gradients(store, |id| update.params.may_hold(id))
            })
        });
    }

    /// For the end of a training step, in which the thread had so many metered `optimizers`.
    pub(super) fn check_weights(&mut self, optimizers: usize) {
        let health = &mut self.health;
        let step = self.session.step_index();
        let origin =
            (health.non_finite).check_weights(&sampled_on_cpu(health.sample.as_ref()), step);
        self.frame.trace.origins.extend(origin);
        health.steps += 1;
        health.detailed_steps += u64::from(self.frame.trace.has_detail());

        let steps = health.steps;
        let is_complete = |sample: &mut OpenSample| {
            optimizers == 0
                || !sample.updates.is_empty()
                || steps - sample.first_step >= MAX_SAMPLE_STEPS
        };
        let Some(sample) = health.sample.take_if(is_complete) else {
            return;
        };
        let variables = sample.norms.variables().count() as u64;
        let mut device_cost = Duration::ZERO;
        if !sample.device.is_cpu() {
            let bytes: u64 = sample.norms.variables().map(bytes).sum();
            device_cost = Duration::from_secs_f64(bytes as f64 / GPU_BYTES_PER_S);
        }
        if variables == 0 || !self.can_read(&sample.device) {
            return;
        }
        // The step ends here, so nothing is resumed.
        self.frame.trace.switch(Activity::Meter);
        let (norms, time) = self.as_overhead(|_| sample.norms.finish());
        let cost = (sample.cost + time).max(device_cost);
        self.health.schedule_sample(cost, variables);
        self.health.sent_norms = norms.ok();
        self.frame.trace.sample = (self.health.sent_norms.clone()).map(|norms| {
            Box::new(Sample {
                norms,
                updates: sample.updates,
                cost,
            })
        });
    }
}

impl HealthState {
    /// Whether the step that begins should be searched for cuts and wrong gradients, if it is detailed.
    pub(super) fn inspects_next(&mut self) -> bool {
        let is_due = (self.detailed_steps + 1).is_power_of_two();
        if is_due && self.sent_suspects.len() > 4 * MAX_SUSPECTS {
            self.sent_suspects.drain(..MAX_SUSPECTS);
        }
        is_due
    }

    fn is_sample_due(&self) -> bool {
        let is_affordable = |at: Instant| self.samples < FREE_SAMPLES || clock::now() >= at;
        self.sample.is_none()
            && self.steps >= self.next_step
            && self.next_time.is_none_or(is_affordable)
    }

    fn begin_sample(&mut self, device: &Device) {
        self.samples += 1;
        // In case that it fails.
        self.next_step = 2 * self.steps + 1;
        self.sample = Some(OpenSample::new(device.clone(), self.steps));
    }

    fn schedule_sample(&mut self, cost: Duration, variables: u64) {
        let gap = (self.steps - 1)
            .saturating_sub(1)
            .min(STEPS_PER_VARIABLE * variables);
        self.next_step = self.steps + gap;
        if self.samples == FREE_SAMPLES - 1 {
            self.next_step = self.next_step.max(COVERED_STEPS - 1);
        }
        self.next_time = Some(clock::now() + cost.div_f64(SAMPLING_SHARE));
    }
}

/// A step with a sample reads all its variables anyway.
fn sampled_on_cpu(sample: Option<&OpenSample>) -> Vec<&Tensor> {
    let on_cpu = sample.filter(|sample| sample.device.is_cpu());
    on_cpu
        .into_iter()
        .flat_map(|sample| sample.norms.variables())
        .collect()
}

/// The loss without the factor of loss scaling.
fn unscaled(loss: &Tensor) -> &Tensor {
    match operator(loss) {
        Some(Op::Affine { arg, mul, add: 0.0 }) if *mul > 1.0 => arg,
        _ => loss,
    }
}
