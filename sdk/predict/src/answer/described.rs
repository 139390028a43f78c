//! Estimates a step of a model that is only described. If another model has run on the device, that
//! run's rates are used. Otherwise the times of the model's operators are added up.

use candle_meter_analysis::forecast::{Profile, Shape, Work};
use candle_meter_analysis::{Dtype, OPTIMIZER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::{Estimate, RESERVED_KIND};

use super::recorded;
use super::request::PredictionRequest;
use super::step::{Row, StepEstimate, total_ms};
use super::target::Target;
use crate::lower::{LayerCost, LoweredStep};
use crate::network::{Layer, Network, Workload};
use crate::predictor::Predictor;
use crate::time_model::{TimeModel, TimeModels};

/// The spread, as a log error, when one model's rates are applied to another.
const OTHER_MODEL_SPREAD: f64 = 0.35;

/// Completes the workload from the latest run, and lowers the model for it.
pub(super) fn lower(
    request: &PredictionRequest,
    model: &Network,
    target: &Target<'_>,
    predictor: &Predictor,
) -> Result<(Workload, LoweredStep), Error> {
    let latest = predictor.profiles().last();
    let usual = latest.map(recorded::usual_shape);
    let batch = usual.map(|shape| shape.batch);
    require!(
        request.batch.is_some() || batch.is_some(),
        "a model needs --batch"
    );
    let seq = usual
        .map(|shape| shape.seq)
        .filter(|&seq| seq > 1.0 && model.takes_sequences());
    require!(
        request.seq.is_some() || seq.is_some() || !model.takes_sequences(),
        "this model needs --seq"
    );
    let dtype = latest.map_or(Dtype::F32, |profile| profile.dtype);
    let workload = request.workload(batch.unwrap_or(1.0), seq.unwrap_or(1.0), dtype)?;
    if let Some(device) = &target.spec_sheet {
        device.check(workload.dtype)?;
    }
    Ok((workload, LoweredStep::new(model, &workload)?))
}

pub(super) fn estimate(
    request: &PredictionRequest,
    model: &Network,
    target: &Target<'_>,
    time_models: &mut TimeModels<'_>,
) -> Result<StepEstimate, Error> {
    let (workload, lowered) = lower(request, model, target, time_models.predictor)?;
    let largest = lowered.layers.iter().map(|(_, cost)| cost.largest_bytes);
    let mut step = StepEstimate {
        model: model.name(),
        workload,
        parameters: lowered.parameters(),
        rows: Vec::new(),
        step_ms: Estimate::default(),
        launch_share: 0.0,
        account: None,
        activation_bytes: lowered.total(|_, cost| cost.activation_bytes + cost.other_bytes),
        largest_bytes: largest.fold(0.0, f64::max),
        pause_ms: 0.0,
        watts: None,
        run_steps: None,
        basis: Vec::new(),
        extrapolations: Vec::new(),
    };
    if let Some(profile) = target.run {
        time_by_rates(&mut step, &lowered, profile);
    } else {
        let device = target.required_spec_sheet(time_models.predictor)?;
        let time_model = time_models.get(&device, workload.framework)?;
        time_by_operators(&mut step, &lowered, time_model)?;
    }
    Ok(step)
}

fn time_by_operators(
    step: &mut StepEstimate,
    lowered: &LoweredStep,
    time_model: &mut TimeModel<'_>,
) -> Result<(), Error> {
    let optimizer = time_model.breakdown(&lowered.optimizer)?;
    let mut total = optimizer;
    for (layer, cost) in &lowered.layers {
        let forward = time_model.breakdown(&cost.forward)?;
        let backward = time_model.breakdown(&cost.backward)?;
        total.add(forward, layer.repeats);
        total.add(backward, layer.repeats);
        step.rows
            .push(layer_row(layer, [forward.total_ms(), backward.total_ms()]));
    }
    step.rows
        .extend(part_row(OPTIMIZER_PATH, optimizer.total_ms()));
    step.launch_share = total.launch_share();
    step.step_ms = time_model.predict_step(&total.step_features(step.parameters, &step.workload));
    (step.basis, step.extrapolations) = (time_model.basis(), time_model.extrapolations());
    Ok(())
}

/// Applies a run's rates for nodes, bytes and FLOPs to each layer, and takes over the run's times
/// outside the layers.
fn time_by_rates(step: &mut StepEstimate, lowered: &LoweredStep, profile: &Profile) {
    let workload @ Workload { batch, seq, .. } = step.workload;
    for (layer, cost) in &lowered.layers {
        let work = graph_totals(layer, cost, workload.dtype);
        let [forward, backward] = profile
            .rates
            .map(|rates| 1e3 * rates.split(&work).iter().sum::<f64>());
        let backward = if workload.trains() { backward } else { 0.0 };
        step.rows.push(layer_row(layer, [forward, backward]));
    }
    let (sizes, rows) = (Shape { batch, seq }.sizes(), profile.rows.iter());
    for row in rows.filter(|row| row.kind == RESERVED_KIND && row.work.nodes == 0.0) {
        let growth = match &*row.path {
            OPTIMIZER_PATH if lowered.optimizer.0.is_empty() => 0.0,
            OPTIMIZER_PATH => step.parameters / profile.parameters().max(1) as f64,
            _ => 1.0,
        };
        let ms = 1e3 * growth * row.seconds(&sizes).iter().sum::<f64>();
        step.rows.extend(part_row(&row.path, ms));
    }
    step.step_ms = Estimate::around(total_ms(&step.rows), OTHER_MODEL_SPREAD);
    step.watts = profile.latest_run.watts;
    step.basis.push(recorded::describe(profile));
    let note = "the rates of one model's layers are applied to another's";
    step.extrapolations.push(note.to_owned());
}

fn layer_row(layer: &Layer, ms: [f64; 2]) -> Row {
    Row::new(&layer.path, layer.kind.name(), layer.repeats, ms)
}

/// The row of a part of the step that is not a layer, if it takes any time.
fn part_row(path: &str, ms: f64) -> Option<Row> {
    (ms > 0.0).then(|| Row::new(path, RESERVED_KIND, 1.0, [ms, 0.0]))
}

/// The totals that the layer's graph would have in a recorded step.
fn graph_totals(layer: &Layer, cost: &LayerCost, dtype: Dtype) -> Work {
    let products = cost.forward.products();
    Work {
        nodes: cost.nodes,
        parameter_bytes: dtype.bytes() * layer.parameters().iter().sum::<f64>(),
        bytes: cost.activation_bytes,
        products: products
            .map(|(product, count)| [count * product.b * product.m, product.k, product.n])
            .collect(),
        ..Work::default()
    }
}
