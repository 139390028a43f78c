//! Estimates a step of a model that has run, at another batch size or sequence length, or on
//! another device. It starts from the times of the run's own layers.

use candle_meter_analysis::forecast::{Profile, Shape, Sizes, Z_90};
use candle_meter_analysis::{CPU, DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
use candle_meter_input::{Error, require};
use candle_meter_record::{Backend, Estimate};

use super::memory::{Changes, changed_account};
use super::request::PredictionRequest;
use super::step::{Row, StepEstimate, total_ms};
use super::target::Target;
use crate::lower::{approximate_operators, optimizer_step};
use crate::network::{Framework, Optimizer, Workload};
use crate::time_model::{TimeBreakdown, TimeModel, TimeModels};

/// The relative standard deviation of step time from one run to the next.
pub(crate) const RUN_TO_RUN_VARIATION: f64 = 0.07;
/// The relative uncertainty for each factor of e by which a shape lies outside those of the runs.
const UNCERTAINTY_PER_DISTANCE: f64 = 0.08;
/// The spread, as a log error, of a measured time that is transferred to another GPU.
const OTHER_GPU_SPREAD: f64 = 0.4;

/// The run's mean batch size and sequence length, rounded.
pub(super) fn usual_shape(profile: &Profile) -> Shape {
    let Shape { batch, seq } = Shape::mean(&profile.latest_run.sizes);
    Shape {
        batch: batch.round().max(1.0),
        seq: seq.round().max(1.0),
    }
}

/// Describes the runs of a profile, as the basis of a prediction.
pub(super) fn describe(profile: &Profile) -> String {
    let (identity, steps) = (&profile.identity, profile.steps_seen);
    let device = identity.processor.as_ref().unwrap_or(&identity.device);
    let runs = match profile.runs.len() {
        1 => "one run".to_owned(),
        count => format!("{count} runs"),
    };
    format!(
        "{steps} detailed steps in {runs} of {:?} on {device}",
        identity.name
    )
}

pub(super) fn estimate(
    request: &PredictionRequest,
    latest: &Profile,
    target: &Target<'_>,
    time_models: &mut TimeModels<'_>,
) -> Result<StepEstimate, Error> {
    require!(
        request.framework() == Framework::Candle,
        "a stored run can be predicted only for candle: give --model to predict for PyTorch"
    );
    let profile = target.run.unwrap_or(latest);
    let usual = usual_shape(profile);
    require!(
        request.seq.is_none() || usual.seq > 1.0,
        "--seq does not apply, as the run recorded no sequence length: call `step.tokens` in its steps"
    );
    let workload @ Workload { batch, seq, .. } =
        request.workload(usual.batch, usual.seq, profile.dtype)?;
    let sizes = match (request.batch, request.seq) {
        (None, None) => profile.latest_run.sizes,
        _ => Shape { batch, seq }.sizes(),
    };

    let (mut step, mut spread) = on_own_device(profile, workload, &sizes);
    let changes = Changes {
        batch: request.batch,
        seq: request.seq,
        dtypes: [profile.dtype, workload.dtype],
        optimizer: request.optimizer,
        backend: target.run.is_none().then(|| match target.name == CPU {
            true => Backend::Cpu(1),
            false => Backend::Gpu,
        }),
    };
    // An account that does not know its batch cannot be resized.
    let account = (profile.latest_run.memory.as_deref())
        .filter(|account| {
            workload.trains() && (account.samples.is_some() || request.batch.is_none())
        })
        .filter(|account| {
            account.sequence().is_some() || request.seq.is_none_or(|seq| seq as f64 == usual.seq)
        });
    step.account = account.map(|account| changed_account(account, &changes));
    if target.run.is_none() {
        spread = spread.hypot(transfer(&mut step, profile, &sizes, target, time_models)?);
    }
    for row in &mut step.rows {
        row.ms[0] *= f64::from(row.path != OPTIMIZER_PATH || workload.optimizer != Optimizer::None);
        row.ms[1] *= f64::from(workload.trains());
    }
    let step_ms = total_ms(&step.rows);
    step.step_ms = Estimate::around(step_ms, spread);
    if target.run.is_none() {
        // Pauses such as validation are assumed to keep their share of the run on another device.
        step.pause_ms *= step_ms / (1e3 * profile.seconds(&sizes).unwrap_or(f64::INFINITY));
        step.watts = None;
    }
    Ok(step)
}

/// The step on the device that the run used, without its `step_ms`, and the spread of its time.
fn on_own_device(profile: &Profile, workload: Workload, sizes: &Sizes) -> (StepEstimate, f64) {
    // Where steps overlap, each adds only a part of its time to the run.
    let concurrency = profile.latest_run.concurrency.unwrap_or(1.0).max(1.0);
    let time_scale = profile.latest_run.time_factor / concurrency;
    let distance = profile.range.map_or(0.0, |range| range.distance(sizes));
    let (mut basis, mut extrapolations) = (vec![describe(profile)], Vec::new());
    if concurrency >= 1.05 {
        basis.push(format!(
            "{concurrency:.1} steps at once, as in that run: each time is what a step adds to the run"
        ));
    }
    if distance > 0.01 {
        let factor = distance.exp();
        extrapolations.push(format!(
            "this shape is {factor:.1} times beyond those of the runs"
        ));
    }

    let (mut rows, mut activation_bytes, mut largest_bytes) = (Vec::new(), 0.0, 0.0_f64);
    for row in &profile.rows {
        let ms = row.seconds(sizes).map(|seconds| 1e3 * seconds * time_scale);
        rows.push(Row::new(&row.path, &row.kind, 1.0, ms));
        let work = row.work_at(sizes);
        let bytes = work.bytes + work.pair_bytes;
        activation_bytes += bytes;
        // A layer's largest tensor is taken to be twice its mean one.
        largest_bytes = largest_bytes.max(2.0 * bytes / work.nodes.max(2.0));
    }
    let dtype_ratio = workload.dtype.bytes() / profile.dtype.bytes();
    let pauses = profile
        .latest_run
        .pauses
        .iter()
        .filter(|_| workload.trains());
    let step = StepEstimate {
        model: profile.identity.name.clone(),
        workload,
        parameters: profile.parameters() as f64,
        rows,
        step_ms: Estimate::default(),
        launch_share: 0.0,
        account: None,
        activation_bytes: dtype_ratio * activation_bytes,
        largest_bytes: dtype_ratio * largest_bytes,
        pause_ms: pauses
            .map(|pause| 1e3 * pause.seconds / pause.every_steps.max(1.0))
            .sum(),
        watts: profile.latest_run.watts,
        run_steps: profile.latest_run.total_steps,
        basis,
        extrapolations,
    };
    let variation = profile.latest_run.drift.max(RUN_TO_RUN_VARIATION);
    (
        step,
        Z_90 * variation.hypot(UNCERTAINTY_PER_DISTANCE * distance),
    )
}

/// Moves the step's times to another device or dtype, and returns the spread that this adds.
///
/// Between two known GPUs, each measured time is multiplied by the ratio of the modelled times, so
/// that the model's errors cancel. Otherwise the modelled time replaces it.
fn transfer(
    step: &mut StepEstimate,
    profile: &Profile,
    sizes: &Sizes,
    target: &Target<'_>,
    time_models: &mut TimeModels<'_>,
) -> Result<f64, Error> {
    let (predictor, workload) = (time_models.predictor, step.workload);
    let mut on_source = None;
    if let Ok(source) = predictor.spec_sheet(&profile.identity.device)
        && !source.is_cpu()
        && source.has_rate_for(profile.dtype)
    {
        let as_run = Workload {
            dtype: profile.dtype,
            ..workload
        };
        let time_model = time_models.get(&source, Framework::Candle)?;
        on_source = Some(modelled_times(profile, sizes, &as_run, time_model)?.0);
    }
    let device = target.required_spec_sheet(predictor)?;
    device.check(workload.dtype)?;
    let time_model = time_models.get(&device, Framework::Candle)?;
    let (on_target, total) = modelled_times(profile, sizes, &workload, time_model)?;
    let on_source = on_source.filter(|_| !device.is_cpu());
    for (index, row) in step.rows.iter_mut().enumerate() {
        match (&on_source, &*row.path) {
            (_, DATA_PATH) | (Some(_), OTHER_PATH) => {}
            (Some(on_source), _) => {
                for (direction, ms) in row.ms.iter_mut().enumerate() {
                    let ratio = on_target[index][direction] / on_source[index][direction];
                    *ms *= if ratio.is_finite() { ratio } else { 1.0 };
                }
            }
            (None, _) => row.ms = on_target[index],
        }
    }
    step.launch_share = total.launch_share();
    step.basis.extend(time_model.basis());
    step.extrapolations.push(format!(
        "no run was on {} in {}, so each layer is modelled from its graph",
        target.name, workload.dtype
    ));
    step.extrapolations.extend(time_model.extrapolations());
    if on_source.is_some() {
        return Ok(OTHER_GPU_SPREAD);
    }
    // The time model's own spread, read off its interval for a nominal step.
    let nominal = TimeBreakdown {
        dense_ms: 1.0,
        ..TimeBreakdown::default()
    };
    let nominal = time_model.predict_step(&nominal.step_features(1.0, &workload));
    Ok((nominal.high / nominal.value).ln().max(OTHER_GPU_SPREAD))
}

/// Each row's forward and backward milliseconds, from operators that approximate its graph, and the
/// breakdown of their total.
fn modelled_times(
    profile: &Profile,
    sizes: &Sizes,
    workload: &Workload,
    time_model: &mut TimeModel<'_>,
) -> Result<(Vec<[f64; 2]>, TimeBreakdown), Error> {
    // A layer with parameters mostly has two tensors: a weight, and a small bias.
    let owners = profile.rows.iter().filter(|row| row.parameters > 0);
    let parameters: Vec<_> = owners
        .flat_map(|row| [(row.parameters as f64, 1.0), (1.0, 1.0)])
        .collect();
    let dtype_ratio = workload.dtype.bytes() / profile.dtype.bytes();
    let (mut times, mut total) = (Vec::new(), TimeBreakdown::default());
    let mut time = |operators| {
        let breakdown = time_model.breakdown(&operators)?;
        total.add(breakdown, 1.0);
        Ok::<f64, Error>(breakdown.total_ms())
    };
    for row in &profile.rows {
        if row.path == OPTIMIZER_PATH {
            times.push([time(optimizer_step(&parameters, workload))?, 0.0]);
            continue;
        }
        let mut work = row.work_at(sizes);
        work.bytes *= dtype_ratio;
        work.pair_bytes *= dtype_ratio;
        let [forward, backward] =
            [0, 1].map(|direction| approximate_operators(&work, direction, workload.dtype));
        times.push([time(forward)?, time(backward)?]);
    }
    Ok((times, total))
}
