//! Writes the findings `gradient-cut` and `no-gradient`.

use std::collections::BTreeSet;

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};
use rustc_hash::FxHashSet;

use super::boundary::GraphBoundary;
use super::diagnosis::{Diagnosis, GradientStatus};
use super::fused_op::FusedOp;
use super::names;
use crate::graph::CallId;

pub(super) fn gradient_cut<'a>(
    diagnosis: &Diagnosis<'_>,
    boundary: &GraphBoundary<'_>,
    path: impl Fn(CallId) -> Option<&'a str>,
) -> Finding {
    let (lost, trained) = (
        diagnosis.elements(GradientStatus::Lost),
        diagnosis.elements(GradientStatus::Trained),
    );
    let variables = diagnosis.with(GradientStatus::Lost).count();
    let among = match &*diagnosis.prefixes(GradientStatus::Lost) {
        [] => String::new(),
        prefixes => format!(", such as `{}`", prefixes.join("`, `")),
    };
    let mut message = format!(
        "{lost} of {} parameters ({}) get no gradient and do not train. They are in {variables} \
         variable{}{among}.",
        lost + trained,
        cell::share(lost as f64, (lost + trained) as f64),
        if variables == 1 { "" } else { "s" },
    );

    let widths: FxHashSet<_> = diagnosis
        .with(GradientStatus::Lost)
        .filter_map(names::width)
        .collect();
    let in_a_layer = boundary
        .with_widths(&widths)
        .find(|constant| constant.is_layer_output);
    let suspect = diagnosis.suspects.first().map(|&(_, module)| module);
    let layer = (boundary.fused.last().and_then(|&(call, _)| path(call)))
        .or(suspect.filter(|module| !module.is_empty()))
        .or_else(|| path(in_a_layer?.creator));
    message += &match (layer, suspect) {
        (Some(layer), Some(module)) if layer != module && !module.is_empty() => {
            format!(
                " The graph ends in `{layer}`, and the last module with no gradient is `{module}`."
            )
        }
        (Some(layer), _) => format!(" The graph ends in `{layer}`."),
        (None, _) => " The graph ends outside every layer.".to_owned(),
    };

    let mut operations: BTreeSet<_> = boundary
        .fused
        .iter()
        .map(|&(_, operation)| operation)
        .collect();
    let saw_a_norm = operations.iter().any(|operation| operation.is_norm());
    let guesses = diagnosis.suspects.iter().map(|&(operation, _)| operation);
    operations.extend(guesses.filter(|guess| !(saw_a_norm && guess.is_norm())));
    let replacements: Vec<_> = operations.into_iter().map(FusedOp::replacement).collect();
    message += &match &*replacements {
        [] => " Look there for `detach`, `round`, a cast to integers, or a fused `LayerNorm`, \
               `RmsNorm`, `softmax_last_dim` or `rope`, which have no backward pass. \
               `candle_nn::ops` has `layer_norm_slow`, `rms_norm_slow` and `softmax` instead."
            .to_owned(),
        known => format!(
            " candle's fused operations have no backward pass: use {}. A model from another crate \
             must be copied for that.",
            known.join(", and ")
        ),
    };
    message += match diagnosis.intent_is_known {
        true => " If they are frozen on purpose, leave them out of the optimizer.",
        false => {
            " If they are frozen on purpose, create the optimizer with `Metered::new` and \
             leave them out of it."
        }
    };
    Finding::new(FindingCode::GradientCut, message).in_layer(layer)
}

pub(super) fn no_gradient(diagnosis: &Diagnosis<'_>) -> Finding {
    let message = format!(
        "The optimizer has parameters that get no gradient, such as `{}`. They seem to be detached on \
         purpose. If so, leave them out of the optimizer. If not, check the layers after them for \
         a fused `LayerNorm`, `RmsNorm` or `softmax_last_dim`, which has no backward pass.",
        diagnosis.prefixes(GradientStatus::Frozen).join("`, `"),
    );
    Finding::new(FindingCode::NoGradient, message)
}
