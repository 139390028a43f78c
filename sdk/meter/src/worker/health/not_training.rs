//! Detects optimizers that leave the weights as they are.

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};
use rustc_hash::FxHashSet;

use crate::capture::{COVERED_STEPS, Sample};
use crate::health::VariableNorms;
use crate::worker::detail::DetailBuilder;
use crate::worker::model::Model;

/// A variable is stuck if under this share of its elements with a gradient change.
const MIN_CHANGED: f64 = 0.1;
/// So many samples must have over half of the parameters stuck, with no warm-up between them.
const STUCK_SAMPLES: u32 = 3;
/// A model is dead if this share of its parameters has had only gradients of 0.
const DEAD_SHARE: f64 = 0.9;
/// An update of this share of a weight is too large to round away, in 32 bits and in 16.
const SURVIVING_UPDATE: [f64; 2] = [1e-5, 0.1];
/// A run of so many steps is expected to have had an update.
const STEPS_TO_UPDATE: u64 = 64;

/// New weights' size differs from what their `Init` gives by less than so many standard errors.
const INIT_TOLERANCE: f64 = 3.5;

/// Why some weights do not train, and the tensor id of one of them.
struct Fault {
    variable: Option<usize>,
    message: String,
}

impl Fault {
    fn at(tensor_id: usize, message: String) -> Self {
        Self {
            variable: Some(tensor_id),
            message,
        }
    }
}

#[derive(Default)]
pub(super) struct UpdateDetector {
    /// Once most weights have moved, updates that round away mean only that training has converged.
    has_trained: bool,
    stuck_samples: u32,
    learning_rate: f64,
    /// The variables that have changed in any sample.
    changed: FxHashSet<usize>,
    samples: u32,
    /// Whether a variable has changed that no metered optimizer holds.
    has_unmetered_updates: bool,
    /// The variables of the latest sample that have had only gradients of 0.
    dead: FxHashSet<usize>,
}

impl UpdateDetector {
    pub(super) fn add(
        &mut self,
        sample: &Sample,
        norms: &[VariableNorms],
        model: &Model,
        layers: &DetailBuilder,
    ) -> Option<Finding> {
        self.samples += 1;
        self.has_unmetered_updates |= (norms.iter())
            .any(|variable| variable.changed > 0.0 && !model.may_be_held(variable.tensor_id));
        let changed = norms.iter().filter(|variable| variable.changed > 0.0);
        self.changed
            .extend(changed.map(|variable| variable.tensor_id));
        let is_dead = |variable: &&VariableNorms| {
            variable.gradient == Some(0.0)
                && (self.samples == 1 || self.dead.contains(&variable.tensor_id))
        };
        self.dead = (norms.iter().filter(is_dead).map(|own| own.tensor_id)).collect();
        sample.updates.first()?;
        let Fault { variable, message } = left_out(sample, norms, model)
            .or_else(|| self.listed_too_early(norms, model))
            .or_else(|| self.zero_gradients(sample, norms, model))
            .or_else(|| self.rounded_away(sample, norms, model))?;
        let row = variable.and_then(|variable| layers.nodes.of_variable(variable));
        Some(
            Finding::new(FindingCode::NotTraining, message)
                .in_layer(row.and_then(|row| layers.path_of_row(row))),
        )
    }

    pub(super) fn finish(&self, model: &Model) -> Option<Finding> {
        if model.has_idle_optimizers()
            && model.steps >= STEPS_TO_UPDATE
            && self.samples > 0
            && self.changed.is_empty()
        {
            let message = "No weight has changed, and the optimizer has made no update. Call its \
                `backward_step`, or its `step` with the gradients.";
            return Some(Finding::new(FindingCode::NotTraining, message));
        }
        let idle = model
            .optimizer_without_gradients()
            .filter(|_| !self.changed.is_empty())?;
        let message = format!(
            "An optimizer makes updates, but none of its variables has had a gradient, such as {}. Look \
             for a `detach` between them and the loss.",
            model.describe(Some(idle.tensor_id)),
        );
        Some(Finding::new(FindingCode::NoGradient, message))
    }

    /// Whether a variable of the model has kept its value while others trained, and is not meant to train.
    pub(super) fn is_frozen(&self, tensor_id: usize, model: &Model) -> bool {
        model.find(Some(tensor_id)).is_some()
            && !self.changed.is_empty()
            && !self.changed.contains(&tensor_id)
            && model.knows_intent()
            && !model.may_be_held(tensor_id)
    }

    fn listed_too_early(&self, norms: &[VariableNorms], model: &Model) -> Option<Fault> {
        if self.samples < STUCK_SAMPLES || self.has_unmetered_updates {
            return None;
        }
        let end = model.unheld_end_of_map()?;
        let is_at_end = |variable: &&VariableNorms| {
            (end.binary_search_by_key(&variable.tensor_id, |parameter| parameter.tensor_id)).is_ok()
        };
        let idle: Vec<_> = norms.iter().filter(is_at_end).collect();
        let first = idle.first()?.tensor_id;
        // A head that is frozen on purpose has been loaded or trained.
        let is_new = |own: &VariableNorms| {
            !self.changed.contains(&own.tensor_id) && has_initial_size(own, model)
        };
        let mut matrices = idle
            .iter()
            .copied()
            .filter(|own| model.is_matrix(own.tensor_id))
            .peekable();
        if matrices.peek().is_none() || !matrices.all(is_new) {
            return None;
        }
        let message = format!(
            "{} parameters get a gradient but do not train, and seem to have their initial values. The optimizer holds \
             every variable that was created before {}, and none from there on. Call `all_vars()` after the whole model \
             is built. If they are meant to stay random, make them plain tensors.",
            idle.iter().map(|variable| variable.elements).sum::<usize>(),
            model.describe(end.first().map(|parameter| parameter.tensor_id)),
        );
        Some(Fault::at(first, message))
    }

    /// Layers that start at 0 on purpose let the gradient through within a few updates.
    fn zero_gradients(
        &self,
        sample: &Sample,
        norms: &[VariableNorms],
        model: &Model,
    ) -> Option<Fault> {
        if model.steps < COVERED_STEPS
            || self.samples < STUCK_SAMPLES
            || !sample.has_learning_rate()
        {
            return None;
        }
        let held = norms
            .iter()
            .filter(|own| own.gradient.is_some() && model.may_be_held(own.tensor_id));
        let dead = held
            .clone()
            .filter(|own| self.dead.contains(&own.tensor_id));
        let [all, lost] = [elements(held), elements(dead.clone())];
        let last = dead
            .clone()
            .next_back()
            .filter(|_| lost > DEAD_SHARE * all)?;
        let advice = match dead
            .clone()
            .any(|own| own.weights == 0.0 && model.is_matrix(own.tensor_id))
        {
            true => {
                "Some weights are all 0, as `VarBuilder::get` makes them. Use `get_with_hints` with a random `Init`."
            }
            false => "Look for an activation that is saturated or always 0, and for a factor of 0.",
        };
        let message = format!(
            "The gradient has been exactly 0 in every sample for {} of the parameters, up to {}. {advice}",
            cell::share(lost, all),
            model.describe(Some(last.tensor_id)),
        );
        Some(Fault::at(last.tensor_id, message))
    }

    fn rounded_away(
        &mut self,
        sample: &Sample,
        norms: &[VariableNorms],
        model: &Model,
    ) -> Option<Fault> {
        // Another optimizer may skip its updates on purpose, and a rate of 0 does.
        let rate = |variable: &VariableNorms| {
            let update =
                (sample.updates.iter()).find(|update| update.params.holds(variable.tensor_id))?;
            let is_plain = update.params.is_candles() || variable.dtype.size_in_bytes() < 4;
            (is_plain && update.learning_rate > 0.0).then_some(update.learning_rate)
        };
        let with_gradient = |variable: &VariableNorms| match variable.gradient {
            Some(_) => variable.with_gradient,
            None => 0.0,
        };
        let updated: Vec<_> = norms
            .iter()
            .filter(|own| rate(own).is_some() && with_gradient(own) > 0.0)
            .collect();
        let stuck: Vec<_> = updated
            .iter()
            .filter(|own| own.changed < MIN_CHANGED * with_gradient(own))
            .copied()
            .collect();
        let [all, lost] = [&updated, &stuck].map(|own| elements(own.iter().copied()));
        let learning_rate = updated
            .iter()
            .filter_map(|own| rate(own))
            .reduce(f64::max)?;
        self.has_trained |= lost <= 0.5 * all;
        let is_warming_up =
            learning_rate > std::mem::replace(&mut self.learning_rate, learning_rate);
        self.stuck_samples = if is_warming_up {
            1
        } else {
            self.stuck_samples + 1
        };
        let largest = stuck.iter().max_by_key(|variable| variable.elements)?;
        (!self.has_trained && self.stuck_samples >= STUCK_SAMPLES).then(|| {
            if is_too_large_to_round_away(largest, learning_rate, model) {
                let message = format!(
                    "{} of the parameters end each step as they began it, such as {}, though their updates are large enough. \
                     Look for code in the step that loads or sets the weights.",
                    cell::share(lost, all),
                    model.describe(Some(largest.tensor_id)),
                );
                return Fault::at(largest.tensor_id, message);
            }
            let message = format!(
                "The updates are too small for weights in {}, and round away in {} of the parameters, such as {}. \
                 Raise the learning rate from {learning_rate:e}{}.",
                largest.dtype.as_str(),
                cell::share(lost, all),
                model.describe(Some(largest.tensor_id)),
                if largest.dtype.size_in_bytes() < 4 { ", or keep the weights in f32 and cast them for the forward pass" } else { "" },
            );
            Fault::at(largest.tensor_id, message)
        })
    }
}

fn elements<'a>(variables: impl Iterator<Item = &'a VariableNorms>) -> f64 {
    variables.map(|own| own.elements as f64).sum()
}

/// Whether a matrix is as large as candle-nn's linear and convolution layers draw theirs, or is all 0.
fn has_initial_size(matrix: &VariableNorms, model: &Model) -> bool {
    let rows = model
        .find(Some(matrix.tensor_id))
        .and_then(|own| own.dims.first());
    // Kaiming's variance is 2 / fan-in, so each row's squares add up to 2.
    let ratio = matrix.weights / (2.0 * rows.map_or(1.0, |&rows| rows as f64));
    let standard_error = (2.0 / matrix.elements as f64).sqrt();
    matrix.weights == 0.0 || ratio.ln().abs() < INIT_TOLERANCE * standard_error
}

fn is_too_large_to_round_away(variable: &VariableNorms, learning_rate: f64, model: &Model) -> bool {
    let rms = |squares: f64| (squares / variable.elements as f64).sqrt();
    let gradient = rms(variable.gradient.unwrap_or(0.0));
    let step = if model.has_adamw() {
        gradient / (gradient + 1e-8)
    } else {
        gradient
    };
    let share = SURVIVING_UPDATE[usize::from(variable.dtype.size_in_bytes() < 4)];
    learning_rate * step > share * rms(variable.weights)
}

/// Variables that get a gradient and that no optimizer holds, unless they are frozen on purpose.
fn left_out(sample: &Sample, norms: &[VariableNorms], model: &Model) -> Option<Fault> {
    const ADVICE: &str =
        "Create the optimizer after the whole model, from the `VarMap` that the model is built on.";
    let is_unheld = |variable: &&VariableNorms| {
        !model.may_be_held(variable.tensor_id) && variable.changed == 0.0
    };
    // A parameter group may be empty, if the other optimizers hold everything.
    let is_any_empty = sample.updates.iter().any(|update| update.params.is_empty());
    if is_any_empty && norms.iter().any(|variable| is_unheld(&variable)) {
        let message =
            format!("An optimizer has no variables, so its updates change nothing. {ADVICE}");
        return Some(Fault {
            variable: None,
            message,
        });
    }
    if norms.iter().all(|variable| is_unheld(&variable)) && !model.trains_any() {
        let message = format!(
            "The optimizer holds none of the variables that get a gradient, so nothing trains. {ADVICE}"
        );
        return Some(Fault {
            variable: None,
            message,
        });
    }
    let late: Vec<_> = (norms.iter().filter(is_unheld))
        .filter(|variable| model.was_added_late(variable.tensor_id))
        .collect();
    let first = late.first()?.tensor_id;
    let message = format!(
        "{} parameters get a gradient but do not train, such as {}. They were created after the optimizer, which \
         therefore does not hold them. {ADVICE}",
        late.iter().map(|variable| variable.elements).sum::<usize>(),
        model.describe(Some(first)),
    );
    Some(Fault::at(first, message))
}
