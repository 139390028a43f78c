//! Words the findings `non-finite-loss` and `non-finite-gradient`, from where such values began.

use candle_core::DType;
use candle_meter_record::{Finding, FindingCode, Operator};

use crate::health::{Cause, Origin, VariableNorms};
use crate::worker::detail::DetailBuilder;
use crate::worker::model::Model;

#[derive(Default)]
pub(super) struct NonFiniteReporter {
    /// The finding about the gradient or the update that corrupted the weights.
    corruption: Option<Finding>,
    has_bad_loss: bool,
    /// The last step after which a sample had only finite norms.
    last_sound_sample: Option<u64>,
}

impl NonFiniteReporter {
    pub(super) fn explain(
        &mut self,
        origin: &Origin,
        phase: &str,
        model: &Model,
        layers: &DetailBuilder,
    ) -> Finding {
        let Origin {
            step, cause, value, ..
        } = *origin;
        let at_node = (origin.node.as_ref()).and_then(|(position, _)| layers.nodes.at(*position));
        let row = at_node.or_else(|| layers.nodes.of_variable(origin.variable?));
        let layer = row.and_then(|row| layers.path_of_row(row));
        let place = match layer {
            Some(layer) if at_node.is_none() && origin.node.is_some() => {
                format!(", in or after `{layer}`")
            }
            Some(layer) => format!(", in `{layer}`"),
            None => String::new(),
        };
        let variable = model.describe(origin.variable);
        let operator = origin.node.as_ref().map(|(_, operator)| operator);
        let name = |operator: &Operator| match operator {
            Operator::Recompute => "a recomputed block".to_owned(),
            operator => format!("`{}`", operator.name()),
        };
        let then = (origin.made_nan.as_ref()).map_or(String::new(), |next| {
            format!(", which {} turned into NaN", name(next))
        });
        let of = operator.map_or("an operator".to_owned(), name);
        let sound = match step.checked_sub(1).filter(|_| step > model.first_step) {
            Some(before) => format!("The last step with sound weights is step {before}."),
            None => "No step has ended with sound weights.".to_owned(),
        };
        let is_half = model
            .find(origin.variable)
            .is_some_and(|own| own.dtype == DType::F16);
        let advice = advice(cause, operator, is_half && model.has_adamw());

        if let Cause::Backward | Cause::Update | Cause::BackwardStep = cause {
            let began = match (cause, operator) {
                (Cause::Backward, Some(_)) => {
                    format!("the backward pass of {of} made {value}{place}. It reached {variable}")
                }
                (Cause::Backward, None) => {
                    format!("the backward pass gave {value} to {variable}{place}")
                }
                (Cause::Update, _) => format!(
                    "the optimizer's update put {value} into {variable}{place}. The backward pass had given it a finite gradient"
                ),
                _ => format!("the optimizer's `backward_step` put {value} into {variable}{place}"),
            };
            let message =
                format!("At step {step} the loss was still finite, but {began}. {sound} {advice}");
            let finding = Finding::new(FindingCode::NonFiniteGradient, message);
            return self
                .corruption
                .insert(finding.in_layer(layer).since(step))
                .clone();
        }

        self.has_bad_loss = true;
        let (began, layer) = match (cause, &self.corruption) {
            (_, Some(earlier)) => (
                format!("It began earlier. {}", earlier.message),
                earlier.layer.as_deref(),
            ),
            (Cause::Forward, _) => (
                format!("In the forward pass, {of} made {value}{place}{then}. {sound} {advice}"),
                layer,
            ),
            (Cause::Constant, _) => (
                format!(
                    "In the forward pass, {value} came into {of}{place}, with a tensor that has no gradient{then}. {sound} {advice}"
                ),
                layer,
            ),
            _ if step == model.first_step => (
                format!(
                    "From the start there was {value} in {variable}{place}. Check how it is initialised or loaded."
                ),
                layer,
            ),
            _ => (
                format!(
                    "There was {value} in {variable}{place}, so it began in the backward pass or the update of step {}. Restore a checkpoint from before that. {advice}",
                    step.saturating_sub(1)
                ),
                layer,
            ),
        };
        let message = format!("The loss is not finite at step {step}, in `{phase}`. {began}");
        Finding::new(FindingCode::NonFiniteLoss, message)
            .in_layer(layer)
            .since(step)
    }

    /// On a GPU, only the sampled norms show weights that are not finite.
    pub(super) fn add_norms(
        &mut self,
        step: u64,
        norms: &[VariableNorms],
        model: &Model,
        layers: &DetailBuilder,
    ) -> Option<Finding> {
        // The squares of large weights overflow to an infinity too.
        let Some(last) = norms
            .iter()
            .rfind(|variable| variable.weights.is_nan() || variable.update.is_nan())
        else {
            self.last_sound_sample = Some(step);
            return None;
        };
        if self.has_bad_loss || self.corruption.is_some() {
            return None;
        }
        let layer =
            (layers.nodes.of_variable(last.tensor_id)).and_then(|row| layers.path_of_row(row));
        let sound = (self.last_sound_sample).map_or(String::new(), |sound| {
            format!(" The last sample with sound weights was after step {sound}.")
        });
        let message = format!(
            "After step {step}, {} is not finite.{sound} Restore a checkpoint from before then. Run the failing step on a CPU to find the operator. {}",
            model.describe(Some(last.tensor_id)),
            advice(
                Cause::Weights,
                None,
                last.dtype == DType::F16 && model.has_adamw()
            ),
        );
        let finding = Finding::new(FindingCode::NonFiniteGradient, message);
        Some(
            self.corruption
                .insert(finding.in_layer(layer).since(step))
                .clone(),
        )
    }
}

fn advice(cause: Cause, operator: Option<&Operator>, has_half_adamw: bool) -> &'static str {
    match (cause, operator) {
        (Cause::Constant, _) => {
            "Check the batch for missing values. If it is a mask, give it a large finite value such as -1e4, \
             as a row of -inf has no softmax."
        }
        (_, Some(Operator::Log)) => {
            "Keep the logarithm's argument above 0, as with `x.clamp(1e-7, f32::MAX)`. For logits, use \
             `log_softmax`, or `relu(x) - x * y + log(1 + exp(-|x|))` in place of `binary_cross_entropy_with_logit`."
        }
        (_, Some(Operator::Exp)) => {
            "The exponential has overflowed. Use `candle_nn::ops::sigmoid` or `softmax` in place of a formula \
             of your own, or clamp its argument."
        }
        (_, Some(Operator::Div | Operator::Recip)) => {
            "Keep the divisor away from 0, as with `x.div(&(count + 1e-8)?)`."
        }
        (_, Some(Operator::Sqrt | Operator::Powf { .. })) => {
            "Keep its argument away from 0, as with `(x + 1e-8)?.sqrt()`."
        }
        (Cause::Backward, Some(Operator::Custom(_))) => {
            "No operator of candle's was at fault, so look at that operation's `bwd`."
        }
        (_, None) if has_half_adamw => {
            "AdamW keeps its state in the weights' type, and in f16 its default `eps` of 1e-8 is 0. Keep \
             the weights in f32, and cast them for the forward pass."
        }
        (Cause::Update, _) => {
            "If you change the gradients before `step`, look there for a division by 0. Otherwise lower the learning rate."
        }
        _ => {
            "Lower the learning rate, or clip the gradients. In f16, which ends at 65,504, use bf16 or f32."
        }
    }
}
