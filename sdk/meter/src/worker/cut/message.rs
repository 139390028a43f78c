//! The words of a `gradient-cut`.

use std::collections::BTreeSet;

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};
use rustc_hash::FxHashSet;

use super::{Ends, Fate, Model, names};
use crate::capture::CallId;

pub(super) fn write<'a>(
    model: &Model<'_>,
    ends: &Ends<'_>,
    path: impl Fn(CallId) -> Option<&'a str>,
) -> Finding {
    let (lost, trained) = (model.elements(Fate::Lost), model.elements(Fate::Trained));
    let variables = model.with(Fate::Lost).count();
    let among = match &*model.prefixes(Fate::Lost) {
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

    let widths: FxHashSet<_> = model.with(Fate::Lost).filter_map(names::width).collect();
    let in_a_layer = ends.fitting(&widths).find(|end| end.is_a_layers_result);
    let suspect = model.suspects.first().map(|&(_, module)| module);
    let layer = (ends.fused.last().and_then(|&(call, _)| path(call)))
        .or(suspect.filter(|module| !module.is_empty()))
        .or_else(|| path(in_a_layer?.maker));
    message += &match (layer, suspect) {
        (Some(layer), Some(module)) if layer != module && !module.is_empty() => {
            format!(" The graph ends in `{layer}`, and the last to be cut off is `{module}`.")
        }
        (Some(layer), _) => format!(" The graph ends in `{layer}`."),
        (None, _) => " The graph ends outside every layer.".to_owned(),
    };

    let mut operations: BTreeSet<_> = ends.fused.iter().map(|&(_, operation)| operation).collect();
    let saw_a_norm = operations.iter().any(|operation| operation.is_norm());
    let guesses = model.suspects.iter().map(|&(operation, _)| operation);
    operations.extend(guesses.filter(|guess| !(saw_a_norm && guess.is_norm())));
    let replacements: Vec<_> = operations.into_iter().map(|it| it.replacement()).collect();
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
    message += match model.intent_is_known {
        true => " If they are frozen on purpose, leave them out of the optimizer.",
        false => {
            " If they are frozen on purpose, show that by making the optimizer with `Metered::new` and without them."
        }
    };
    Finding::new(FindingCode::GradientCut, message).in_layer(layer)
}

pub(super) fn doubt(model: &Model<'_>) -> Finding {
    let message = format!(
        "The optimizer has parameters that get no gradient, such as `{}`. They seem to be detached on \
         purpose. If so, leave them out of the optimizer. If not, look after them for a fused \
         `LayerNorm`, `RmsNorm` or `softmax_last_dim`, which has no backward pass.",
        model.prefixes(Fate::Frozen).join("`, `"),
    );
    Finding::new(FindingCode::NoGradient, message)
}
