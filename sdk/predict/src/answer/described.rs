//! A model that is only described: by its operators, or by the rates of another model's run.

use candle_meter_analysis::forecast::{Profile, Shape, Work};
use candle_meter_analysis::least_squares::add_scaled;
use candle_meter_analysis::{Dtype, OPTIMIZER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::{Estimate, RESERVED_KIND};

use super::{Draft, PredictionRequest, Target, recorded};
use crate::lower::{Cost, Lowered};
use crate::network::Layer;
use crate::timer::{launch_share, step_point};
use crate::{Network, Timers, Workload};

/// How far one model's rates are off for another, in the log.
const OTHER_MODEL_SPREAD: f64 = 0.35;

pub(super) fn lower(
    question: &PredictionRequest,
    model: &Network,
    target: &Target,
    timers: &Timers<'_>,
) -> Result<(Workload, Lowered), Error> {
    let latest = timers.predictor().profiles().last();
    let usual = latest.map(recorded::usual_shape);
    require!(
        question.batch.is_some() || usual.is_some(),
        "a model needs --batch"
    );
    let seq = usual
        .map(|shape| shape.seq)
        .filter(|&seq| seq > 1.0 && model.takes_sequences());
    require!(
        question.seq.is_some() || seq.is_some() || !model.takes_sequences(),
        "this model needs --seq"
    );
    let dtype = latest.map_or(Dtype::F32, |profile| profile.dtype);
    let workload = question.workload(
        usual.map_or(1.0, |shape| shape.batch),
        seq.unwrap_or(1.0),
        dtype,
    )?;
    target
        .spec_sheet
        .iter()
        .try_for_each(|device| device.check(workload.dtype))?;
    Ok((workload, Lowered::new(model, &workload)?))
}

pub(super) fn draft(
    question: &PredictionRequest,
    model: &Network,
    target: &Target,
    timers: &mut Timers<'_>,
) -> Result<Draft, Error> {
    let (workload, step) = lower(question, model, target, timers)?;
    let mut draft = Draft {
        model: model.name(),
        workload,
        parameters: step.parameters(),
        rows: Vec::new(),
        step_ms: Estimate::default(),
        launch_share: 0.0,
        activation_bytes: step.total(|_, cost| cost.activation_bytes + cost.other_bytes),
        largest_bytes: step
            .layers
            .iter()
            .map(|(_, cost)| cost.largest_bytes)
            .fold(0.0, f64::max),
        pause_ms: 0.0,
        watts: None,
        run_steps: None,
        basis: Vec::new(),
        extrapolations: Vec::new(),
    };
    match question.run_on(target, timers) {
        Some(profile) => by_rates(&mut draft, &step, profile),
        None => by_operators(&mut draft, &step, target, timers)?,
    }
    Ok(draft)
}

fn add_layer(draft: &mut Draft, layer: &Layer, ms: [f64; 2]) {
    draft.rows.push((
        layer.path.clone(),
        layer.piece.kind().to_owned(),
        layer.repeats,
        ms.map(|ms| layer.repeats * ms),
    ));
}

fn add_part(draft: &mut Draft, path: &str, ms: f64) {
    if ms > 0.0 {
        draft
            .rows
            .push((path.to_owned(), RESERVED_KIND.to_owned(), 1.0, [ms, 0.0]));
    }
}

fn by_operators(
    draft: &mut Draft,
    step: &Lowered,
    target: &Target,
    timers: &mut Timers<'_>,
) -> Result<(), Error> {
    let timer = timers.get(&target.spec_sheet(timers)?, draft.workload.framework)?;
    let mut whole = timer.shares(&step.optimizer)?;
    let optimizer_ms = whole.iter().sum();
    for (layer, cost) in &step.layers {
        let shares = [timer.shares(&cost.forward)?, timer.shares(&cost.backward)?];
        shares
            .iter()
            .for_each(|shares| add_scaled(&mut whole, shares, layer.repeats));
        add_layer(draft, layer, shares.map(|shares| shares.iter().sum()));
    }
    add_part(draft, OPTIMIZER_PATH, optimizer_ms);
    draft.launch_share = launch_share(&whole);
    draft.step_ms = timer.step(&step_point(whole, draft.parameters, &draft.workload));
    (draft.basis, draft.extrapolations) = (timer.basis(), timer.extrapolations());
    Ok(())
}

fn by_rates(draft: &mut Draft, step: &Lowered, profile: &Profile) {
    let workload = draft.workload;
    for (layer, cost) in &step.layers {
        let work = work(layer, cost, workload.dtype);
        let [forward, backward] = profile
            .rates
            .map(|rates| 1e3 * rates.split(&work).iter().sum::<f64>());
        add_layer(
            draft,
            layer,
            [forward, if workload.trains() { backward } else { 0.0 }],
        );
    }
    let sizes = Shape {
        batch: workload.batch,
        seq: workload.seq,
    }
    .sizes();
    for row in profile
        .rows
        .iter()
        .filter(|row| row.kind == RESERVED_KIND && row.work.nodes == 0.0)
    {
        let growth = match &*row.path {
            OPTIMIZER_PATH if step.optimizer.0.is_empty() => 0.0,
            OPTIMIZER_PATH => draft.parameters / profile.parameters().max(1) as f64,
            _ => 1.0,
        };
        add_part(
            draft,
            &row.path,
            1e3 * growth * row.seconds(&sizes).iter().sum::<f64>(),
        );
    }
    draft.step_ms = Estimate::around(
        draft.rows.iter().flat_map(|row| row.3).sum(),
        OTHER_MODEL_SPREAD,
    );
    draft.watts = profile.usual.watts;
    draft.basis.push(recorded::describe(profile));
    draft
        .extrapolations
        .push("the rates of one model's layers are applied to another's".to_owned());
}

/// What the layer's graph would show.
fn work(layer: &Layer, cost: &Cost, dtype: Dtype) -> Work {
    let products = cost
        .forward
        .0
        .iter()
        .filter(|(operator, _)| operator.family.is_product());
    Work {
        nodes: cost.nodes,
        parameter_bytes: dtype.bytes() * layer.parameters().iter().sum::<f64>(),
        bytes: cost.activation_bytes,
        products: products
            .map(|(it, count)| [count * it.b * it.m, it.k, it.n])
            .collect(),
        ..Work::default()
    }
}
