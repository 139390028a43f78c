//! Words the finding `gradient-cut`.

use std::collections::BTreeSet;

use candle_meter_analysis::cell;
use candle_meter_record::{Finding, FindingCode};

use super::diagnosis::{Diagnosis, GradientStatus};
use super::evidence::Source;
use super::operation::Operation;
use crate::worker::detail::DetailBuilder;
use crate::worker::model::Model;

pub(super) fn gradient_cut(
    diagnosis: &Diagnosis<'_>,
    model: &Model,
    layers: &DetailBuilder,
) -> Option<Finding> {
    if !diagnosis.is_cut() {
        return None;
    }
    let mut sentences = vec![extent(diagnosis)];
    // A marked layer is the more exact place.
    let last = (diagnosis.signs.iter())
        .max_by_key(|sign| (matches!(sign.source, Source::Marked), sign.position));
    let last_lost = diagnosis.with(GradientStatus::Lost).next_back();
    let layer = (last.map(|sign| sign.layer).or(diagnosis.guessed_layer))
        .or_else(|| layers.nearest_layer(last_lost?, model))
        .and_then(|row| layers.path_of_row(row));
    sentences.extend(layer.map(|layer| format!("The last cut is in or just before `{layer}`.")));

    let mut known: BTreeSet<_> = diagnosis.signs.iter().map(|sign| sign.operation).collect();
    if known
        .iter()
        .any(|operation| operation.is_exact_in_attention())
    {
        known.remove(&Operation::InAttention);
    }
    if known.contains(&Operation::Rotation) {
        known.remove(&Operation::BeforeScores);
    }
    let guessed: BTreeSet<_> = diagnosis.guesses.iter().copied().collect();
    sentences.extend(known.iter().map(|operation| operation.explain(true)));
    sentences.extend(
        guessed
            .difference(&known)
            .map(|operation| operation.explain(false)),
    );
    if known.is_empty() && guessed.is_empty() {
        sentences.push(Operation::Unknown.explain(false));
    }
    sentences.push("A model from another crate must be copied to change it.".to_owned());
    sentences.extend(last_lost.map(|_| match model.knows_intent() {
        true => "If these parameters are frozen on purpose, leave them out of the optimizer.".to_owned(),
        false => "If these parameters are frozen on purpose, create the optimizer with `Metered::new` and leave them out of it.".to_owned(),
    }));
    Some(Finding::new(FindingCode::GradientCut, sentences.join(" ")).in_layer(layer))
}

fn extent(diagnosis: &Diagnosis<'_>) -> String {
    let [lost, trained] =
        [GradientStatus::Lost, GradientStatus::Trained].map(|status| diagnosis.elements(status));
    if lost == 0 {
        return "A part of the gradient is lost, though the variables still get the rest."
            .to_owned();
    }
    let variables = diagnosis.with(GradientStatus::Lost).count();
    let among = match &*diagnosis.prefixes(GradientStatus::Lost) {
        [] => String::new(),
        prefixes => format!(", such as `{}`", prefixes.join("`, `")),
    };
    format!(
        "{lost} of {} parameters ({}) get no gradient and do not train. They are in {variables} variable{}{among}.",
        lost + trained,
        cell::share(lost as f64, (lost + trained) as f64),
        if variables == 1 { "" } else { "s" },
    )
}
