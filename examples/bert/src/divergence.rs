//! Detects that training has diverged, so that a broken model does not replace a saved one.

use candle_core::DType;
use candle_nn::VarMap;

use crate::{Result, weights};

/// A model has diverged if its loss exceeds this multiple of both its first loss and the loss of a
/// uniform guess.
const MAX_GROWTH: f64 = 1.5;

/// How a run has shown that it diverged.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Divergence {
    #[error("the loss is {loss} at step {step}")]
    Loss { step: usize, loss: f64 },
    #[error("{0} has values that are not finite")]
    Weights(String),
    #[error("the validation loss is {loss:.4}, and should be at most {limit:.4}")]
    Validation { loss: f64, limit: f64 },
}

/// Checks the model at the end of training. A high loss earlier in the run may still come down.
pub(crate) fn check_model(
    variables: &VarMap,
    first_loss: f64,
    validation_loss: f64,
    vocab_size: usize,
) -> Result<Option<Divergence>> {
    for (name, variable) in weights::by_name(variables) {
        // `x - x` sums to zero unless an element is infinite or NaN. A plain sum could overflow.
        let values = variable.as_detached_tensor();
        let zero = values.sub(&values)?.sum_all()?.to_dtype(DType::F64)?;
        if zero.to_scalar::<f64>()? != 0.0 {
            return Ok(Some(Divergence::Weights(name)));
        }
    }
    let (loss, limit) = (
        validation_loss,
        MAX_GROWTH * first_loss.max((vocab_size as f64).ln()),
    );
    Ok((loss.is_nan() || loss > limit).then_some(Divergence::Validation { loss, limit }))
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use candle_nn::Init;

    use super::*;

    #[test]
    fn a_model_is_judged_by_its_weights_and_by_its_first_loss_or_a_guess() {
        // A guess among 1,000 words has a loss of 6.91.
        for (weight, first_loss, loss, sign) in [
            (3e38, 2.0, 10.3, None),
            (1.0, 2.0, 10.4, Some("at most 10.3616")),
            (1.0, 20.0, 29.0, None),
            (1.0, 20.0, 31.0, Some("at most 30.0000")),
            (1.0, 2.0, f64::NAN, Some("the validation loss is NaN")),
            (f64::NAN, 2.0, 2.0, Some("unused has values")),
            (f64::NEG_INFINITY, 2.0, 2.0, Some("unused has values")),
        ] {
            let variables = VarMap::new();
            let init = Init::Const(weight);
            variables
                .get(4, "unused", init, DType::F32, &Device::Cpu)
                .unwrap();
            let found = check_model(&variables, first_loss, loss, 1000).unwrap();
            match (found.map(|found| found.to_string()), sign) {
                (Some(message), Some(sign)) => assert!(message.contains(sign), "{message}"),
                (message, sign) => assert_eq!(message.as_deref(), sign),
            }
        }
    }
}
