//! Estimates a step of a model that is only described, by adding up the times of its operators.

use candle_meter_analysis::cost_model::Heap;
use candle_meter_analysis::forecast::{Profile, Shape, Z_90};
use candle_meter_analysis::{DATA_PATH, Dtype, OPTIMIZER_PATH, OTHER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::{Estimate, RESERVED_KIND};

use super::power::Power;
use super::recorded;
use super::request::PredictionRequest;
use super::step::{Row, StepEstimate, total_ms};
use super::target::Target;
use crate::lower::LoweredStep;
use crate::network::{Network, Workload};
use crate::predictor::Predictor;
use crate::time_model::{TimeBreakdown, TimeModels};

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
    target.check(workload.dtype)?;
    Ok((
        workload,
        LoweredStep::new(model, &workload, target.backend())?,
    ))
}

pub(super) fn estimate(
    request: &PredictionRequest,
    model: &Network,
    target: &Target<'_>,
    time_models: &mut TimeModels<'_>,
) -> Result<StepEstimate, Error> {
    let (workload, lowered) = lower(request, model, target, time_models.predictor)?;
    let mut step = StepEstimate {
        activation_bytes: lowered.total(|_, cost| cost.activation_bytes + cost.other_bytes),
        transient_bytes: lowered.transient_bytes(&workload),
        ..StepEstimate::new(model.name(), workload, lowered.parameters())
    };
    let time_model = time_models.get(
        &target.device,
        target.processor.as_deref(),
        workload.framework,
    )?;
    let mut parts = Vec::new();
    for (layer, cost) in &lowered.layers {
        let [forward, backward] = [&cost.forward, &cost.backward]
            .map(|operators| time_model.breakdown(operators, workload.dtype));
        parts.push((
            &*layer.path,
            layer.kind.name(),
            layer.repeats,
            [forward?, backward?],
        ));
    }
    let optimizer = time_model.breakdown(&lowered.optimizer, workload.dtype)?;
    if optimizer.total_ms() > 0.0 {
        parts.push((
            OPTIMIZER_PATH,
            RESERVED_KIND,
            1.0,
            [optimizer, TimeBreakdown::default()],
        ));
    }

    let sum = |parts: &[(&str, &str, f64, [TimeBreakdown; 2])]| {
        let mut total = TimeBreakdown::default();
        for (_, _, repeats, passes) in parts {
            passes.iter().for_each(|&pass| total.add(pass, *repeats));
        }
        total
    };
    let (heap, allocations) = (time_model.candle.heap, sum(&parts).allocations);
    let gradient_bytes =
        f64::from(workload.trains()) * step.parameters * workload.weight_dtype().bytes();
    let peak_bytes = step.activation_bytes + gradient_bytes + step.transient_bytes;
    for pass in parts.iter_mut().flat_map(|(.., passes)| passes) {
        pass.other_ms += 1e3 * heap.seconds(pass.allocations, allocations, peak_bytes);
    }
    let apart = sum(&parts);
    let overlap = time_model.overlap(apart);
    let total = apart.overlapped(overlap);
    step.rows = (parts.into_iter())
        .map(|(path, kind, repeats, passes)| {
            Row::new(
                path,
                kind,
                repeats,
                passes.map(|pass| pass.overlapped(overlap).total_ms()),
            )
        })
        .collect();
    step.launch_share = 1.0 - apart.kernels_ms() / total.total_ms().max(f64::MIN_POSITIVE);
    let Estimate { value, high, .. } =
        time_model.predict_step(&total.step_features(step.parameters, &workload));
    let fault_share = 1e3 * heap.step_seconds(allocations, peak_bytes) / total.total_ms();
    step.step_ms = Estimate::around(
        value,
        (high / value)
            .ln()
            .hypot(Z_90 * Heap::UNCERTAINTY * fault_share),
    );
    (step.basis, step.extrapolations) = (time_model.basis(), time_model.extrapolations());
    if let Some(run) = target.run {
        add_host_work(&mut step, run);
        let busy_share = (!target.device.is_cpu()).then(|| time_model.candle.busy_share(run));
        step.power = run
            .latest_run
            .watts
            .map(|watts| Power { watts, busy_share });
    }
    Ok(step)
}

/// Takes over a run's wait for data. Its other work, such as freeing the graph, keeps its share of a step.
fn add_host_work(step: &mut StepEstimate, run: &Profile) {
    let (Workload { batch, seq, .. }, usual) = (step.workload, &run.latest_run.sizes);
    let (operators_ms, run_s) = (
        total_ms(&step.rows),
        run.seconds(usual).unwrap_or(f64::INFINITY),
    );
    let seconds = |path: &str, sizes| {
        let rows = run.rows.iter().filter(|row| row.path == path);
        rows.flat_map(|row| row.seconds(sizes)).sum::<f64>()
    };
    let (sizes, other_s) = (Shape { batch, seq }.sizes(), seconds(OTHER_PATH, usual));
    let share = other_s / (run_s - other_s - seconds(DATA_PATH, usual));
    for (path, ms) in [
        (DATA_PATH, 1e3 * seconds(DATA_PATH, &sizes)),
        (OTHER_PATH, (share * operators_ms).min(operators_ms)),
    ] {
        step.rows
            .extend((ms > 0.0).then(|| Row::new(path, RESERVED_KIND, 1.0, [ms, 0.0])));
    }
    let growth = total_ms(&step.rows) / operators_ms;
    step.step_ms = step.step_ms.map(|ms| ms * growth);
}
