//! Estimates a step of a model that has run, in another shape. It starts from the times of the run's own
//! layers, and multiplies each by the growth of its operators in the resized graph.

use candle_meter_analysis::OPTIMIZER_PATH;
use candle_meter_analysis::cost_model::Heap;
use candle_meter_analysis::forecast::{Profile, ScalableStep, Shape, Sizes, Z_90};
use candle_meter_input::{Error, require};
use candle_meter_record::Estimate;

use super::gpu_growth::GpuRuns;
use super::memory::{Changes, changed_account, sized_account};
use super::power::Power;
use super::request::PredictionRequest;
use super::step::{StepEstimate, total_ms};
use super::target::Target;
use super::transfer::transfer;
use super::{growth, launches};
use crate::lower::TRANSIENT_TENSORS;
use crate::network::{Framework, Optimizer, Pass, Workload};
use crate::time_model::TimeModels;

/// The relative standard deviation of step time from one run to the next.
pub(crate) const RUN_TO_RUN_VARIATION: f64 = 0.07;
/// The relative uncertainty for each factor of e by which a shape lies outside those of the runs.
const UNCERTAINTY_PER_DISTANCE: f64 = 0.06;
/// It is so many times as large if the growth of the graph was assumed.
const UNCERTAINTY_OF_AN_ASSUMPTION: f64 = 2.0;

/// The run's mean batch size and sequence length, rounded.
pub(super) fn usual_shape(profile: &Profile) -> Shape {
    let Shape { batch, seq } = Shape::mean(&profile.latest_run.sizes);
    Shape {
        batch: batch.round().max(1.0),
        seq: seq.round().max(1.0),
    }
}

/// SGD if the run's optimizer keeps no state, and otherwise candle's other one.
fn optimizer_of(profile: &Profile) -> Optimizer {
    match profile
        .latest_run
        .memory
        .as_ref()
        .and_then(|account| account.optimizer_bytes)
    {
        Some(0) => Optimizer::Sgd,
        _ => Optimizer::AdamW,
    }
}

/// The run's own workload, in the shape of another.
fn as_run(profile: &Profile, workload: Workload) -> Workload {
    Workload {
        dtype: profile.dtype,
        pass: Pass::Step,
        optimizer: optimizer_of(profile),
        ..workload
    }
}

/// Describes the runs of a profile, as the basis of a prediction.
fn describe(profile: &Profile) -> String {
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
        "--seq does not apply, as the run recorded no tokens, or one for each sample. If its samples are sequences, give their tokens to `step.tokens`"
    );
    let mut workload @ Workload { batch, seq, .. } =
        request.workload(usual.batch, usual.seq, profile.dtype)?;
    if request.optimizer.is_none() && workload.trains() {
        workload.optimizer = optimizer_of(profile);
    }
    let sizes = match (request.batch, request.seq) {
        (None, None) => profile.latest_run.sizes,
        _ => Shape { batch, seq }.sizes(),
    };

    let scalable = ScalableStep::new(profile);
    let (mut step, mut spread, gpu_runs) = on_own_device(
        profile,
        &scalable,
        workload,
        (&sizes, target.run.is_none()),
        time_models,
    )?;
    let is_namesake = |other: &&Profile| {
        other.identity.name == profile.identity.name && !other.is_same_model(profile)
    };
    if let Some(other) = time_models.predictor.profiles().iter().rfind(is_namesake) {
        step.extrapolations.push(format!(
            "another run of {:?} has {} parameters and not {}, so it counts as another model. Give it last to predict from it",
            other.identity.name, other.parameters(), profile.parameters()
        ));
    }
    let changes = Changes {
        batch: request.batch,
        seq: request.seq,
        dtypes: [profile.dtype, workload.dtype],
        optimizer: request.optimizer,
        backend: target.run.is_none().then(|| target.backend()),
    };
    // An account that does not know its batch cannot be resized.
    let account = sized_account(profile)
        .filter(|account| {
            workload.trains() && (account.samples.is_some() || request.batch.is_none())
        })
        .filter(|account| {
            account.sequence().is_some() || request.seq.is_none_or(|seq| seq as f64 == usual.seq)
        });
    step.account = account.map(|account| changed_account(&account, profile, &changes));
    if target.run.is_none() {
        // Pauses such as validation are assumed to keep their share of the run on another device.
        let pause_share = step.pause_ms / launches::combined_ms(&step.rows);
        spread = spread.hypot(transfer(
            &mut step,
            (profile, as_run(profile, workload)),
            &scalable,
            target,
            time_models,
        )?);
        (step.pause_ms, step.power) = (pause_share * launches::combined_ms(&step.rows), None);
    }
    for row in &mut step.rows {
        for ms in [&mut row.ms, &mut row.launch_ms] {
            ms[0] *= f64::from(row.path != OPTIMIZER_PATH || workload.optimizer != Optimizer::None);
            ms[1] *= f64::from(workload.trains());
        }
    }
    let of_launches = launches::combine(&mut step);
    spread = spread.hypot(Z_90 * gpu_runs.map_or(0.0, |runs| runs.uncertainty(of_launches)));
    step.step_ms = Estimate::around(total_ms(&step.rows), spread);
    Ok(step)
}

/// The step on the device that the run used, without its `step_ms`, and the spread of its time. On a GPU its launches
/// may be apart from its kernels, as a move to another device or dtype needs them.
fn on_own_device(
    profile: &Profile,
    scalable: &ScalableStep<'_>,
    workload: Workload,
    (sizes, is_moved): (&Sizes, bool),
    time_models: &mut TimeModels<'_>,
) -> Result<(StepEstimate, f64, Option<GpuRuns>), Error> {
    let (run, shape) = (&profile.latest_run, Shape::mean(sizes));
    let mut step = StepEstimate::new(
        profile.identity.name.clone(),
        workload,
        profile.parameters() as f64,
    );
    step.basis.push(describe(profile));
    let concurrency = profile.concurrency();
    if concurrency >= 1.05 {
        step.basis.push(format!(
            "{concurrency:.1} steps at once, as in that run: each time is what a step adds to the run"
        ));
    }
    let mut distance = profile.range.map_or(0.0, |range| range.distance(sizes));
    if distance > 0.01 {
        let factor = distance.exp();
        step.extrapolations.push(format!(
            "this shape is {factor:.1} times beyond those of the runs"
        ));
    }

    step.rows = growth::rows_at(profile, sizes);
    let (usual, is_on_gpu) = (Shape::mean(&run.sizes), !profile.spec_sheet().is_cpu());
    // The rows' own fit is linear, which a GPU's step is not. With no graph it is all that there is.
    let nearest = match is_on_gpu && scalable.has_graph() {
        true => usual,
        false => profile.range.map_or(shape, |range| range.nearest(shape)),
    };
    let (mut fault_share, mut gpu_runs) = (0.0, None);
    let is_whole_step = workload.trains() && workload.optimizer != Optimizer::None;
    if nearest != shape || (is_on_gpu && (is_moved || !is_whole_step)) {
        let model = &mut time_models.of_run(profile)?.candle;
        if is_on_gpu {
            gpu_runs = GpuRuns::grow(
                &mut step.rows,
                profile,
                scalable,
                (shape, &as_run(profile, workload)),
                model,
            );
        }
        if gpu_runs.is_none() {
            fault_share = growth::grow(&mut step.rows, profile, scalable, [nearest, shape], model);
        }
        if let Some(assumption) =
            scalable.assumptions([shape.batch / nearest.batch, shape.seq / nearest.seq])
        {
            step.extrapolations.push(assumption);
            distance *= UNCERTAINTY_OF_AN_ASSUMPTION;
        }
    }

    let dtype_ratio = workload.dtype.bytes() / profile.dtype.bytes();
    for row in &profile.rows {
        let totals = row.totals_at(sizes);
        let bytes = dtype_ratio * (totals.bytes + totals.pair_bytes);
        step.activation_bytes += bytes;
        // A layer's largest tensor is taken to be twice its mean one.
        step.transient_bytes = step
            .transient_bytes
            .max(TRANSIENT_TENSORS * 2.0 * bytes / totals.nodes.max(2.0));
    }
    let pauses = run.pauses.iter().filter(|_| workload.trains());
    step.pause_ms = pauses
        .map(|pause| 1e3 * pause.seconds / pause.every_steps.max(1.0))
        .sum();
    if step.pause_ms > 0.0 {
        step.basis.push(
            "that run's pauses, such as validation, which add to the time of an epoch or a run"
                .to_owned(),
        );
    }
    let as_measured = run.watts.map(|watts| Power {
        watts,
        busy_share: None,
    });
    step.power = gpu_runs.as_ref().and_then(GpuRuns::power).or(as_measured);
    step.run_steps = run.total_steps;
    let variation = run.drift.max(RUN_TO_RUN_VARIATION);
    let of_growth = (UNCERTAINTY_PER_DISTANCE * distance)
        .hypot(Heap::UNCERTAINTY * fault_share * distance.min(1.0));
    Ok((step, Z_90 * variation.hypot(of_growth), gpu_runs))
}
