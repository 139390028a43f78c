//! Detects a loss that is NaN or infinite.

use candle_meter_record::{Finding, FindingCode, Number, Step};

pub(super) fn non_finite(step: &Step) -> Option<Finding> {
    let Number(loss) = step.values.loss.filter(|loss| !loss.0.is_finite())?;
    let Step { index, phase, .. } = step;
    let message = format!(
        "The loss became {loss} at step {index}, in `{phase}`. An update from such a loss corrupts \
         the weights, so restore a checkpoint from before that step. Then lower the learning rate, \
         or look for a log of 0, a fully masked row, or an overflow in f16."
    );
    Some(Finding::new(FindingCode::NonFiniteLoss, message).since(*index))
}
