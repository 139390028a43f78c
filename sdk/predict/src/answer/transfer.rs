//! Moves a recorded step to another device or dtype, by timing its graph with that device's model.

use candle_meter_analysis::cost_model::Cost;
use candle_meter_analysis::forecast::{MeasuredStep, Profile, ScalableStep, Shape, StepCost};
use candle_meter_analysis::{DATA_PATH, Dtype, OPTIMIZER_PATH, OTHER_PATH, cell};
use candle_meter_input::Error;

use super::step::{StepEstimate, total_ms};
use super::target::Target;
use crate::network::Workload;
use crate::time_model::{CandleModel, TimeModels};

/// The spread, as a log error, of a measured time that is multiplied by a ratio of modelled times.
const RATIO_SPREAD: f64 = 0.4;
/// That between 16 bits and more on a CPU, where the cost of converting depends on how the program was built.
const CONVERSION_SPREAD: f64 = 0.7;
/// A larger share of untracked work is reported.
const NOTABLE_SHARE: f64 = 0.1;

/// The modelled times of a step on one device.
struct Modelled {
    cost: StepCost,
    /// The seconds of each group of the step.
    groups: Vec<[f64; 2]>,
    optimizer_s: f64,
    optimizer_launches_s: f64,
}

impl Modelled {
    fn new(
        model: &mut CandleModel<'_>,
        step: &ScalableStep<'_>,
        workload: &Workload,
        own_dtype: Dtype,
    ) -> Self {
        let shape = Shape {
            batch: workload.batch,
            seq: workload.seq,
        };
        let cost = model.step_cost(step, shape, [own_dtype, workload.dtype]);
        let optimizer = model.optimizer_cost(&step.variables(), workload);
        let mut total = cost.total;
        total.add(&optimizer, 1.0);
        let seconds = |part: &Cost| {
            model.rates.seconds(part)
                + model
                    .heap
                    .seconds(part.allocations, total.allocations, cost.peak_bytes)
        };
        Self {
            groups: cost
                .groups
                .iter()
                .map(|costs| costs.each_ref().map(seconds))
                .collect(),
            optimizer_s: seconds(&optimizer),
            optimizer_launches_s: optimizer.launches_s,
            cost,
        }
    }
}

/// Changes the times in the `step`, which are those on the run's own device. Returns the spread that this adds.
///
/// Between two known GPUs, or two dtypes on one device, each measured time is multiplied by the ratio of the
/// modelled times, so that the model's errors cancel. Otherwise the modelled time replaces it.
pub(super) fn transfer(
    step: &mut StepEstimate,
    (profile, as_run): (&Profile, Workload),
    scalable: &ScalableStep<'_>,
    target: &Target<'_>,
    time_models: &mut TimeModels<'_>,
) -> Result<f64, Error> {
    let (predictor, workload) = (time_models.predictor, step.workload);
    target.check(workload.dtype)?;
    let is_known_gpu = |name: &str| {
        predictor
            .spec_sheet(name)
            .is_ok_and(|gpu| !gpu.is_cpu() && gpu.has_rate_for(profile.dtype))
    };
    let keeps_errors = match target.device.is_cpu() {
        true => {
            profile.identity.processor.is_some() && profile.identity.processor == target.processor
        }
        false => is_known_gpu(&profile.identity.device),
    };
    let Shape { batch, seq } = scalable.shape;
    let source = &mut time_models.of_run(profile)?.candle;
    let [own, resized] = [
        Workload {
            batch,
            seq,
            ..as_run
        },
        as_run,
    ]
    .map(|workload| Modelled::new(source, scalable, &workload, profile.dtype));
    let measured = MeasuredStep::new(profile, &own.cost);
    let source_rates = source.rates;
    let time_model = time_models.get(
        &target.device,
        target.processor.as_deref(),
        workload.framework,
    )?;
    let moved = Modelled::new(&mut time_model.candle, scalable, &workload, profile.dtype);
    let [before, after] = match keeps_errors {
        true => [&resized, &moved].map(|step| measured.transferred(&step.groups, &own.groups)),
        false => [
            measured.scaled(&resized.cost, &source_rates),
            measured.modelled(&moved.groups),
        ],
    };

    let [before_s, after_s] = [&before, &after].map(|rows| rows.as_flattened().iter().sum::<f64>());
    let ratio = |after: f64, before: f64| Some(after / before).filter(|ratio| ratio.is_finite());
    let overall = ratio(after_s, before_s).unwrap_or(1.0);
    let (mut after_ms, mut before_ms) = (0.0, total_ms(&step.rows));
    for (index, row) in step.rows.iter_mut().enumerate() {
        match &*row.path {
            DATA_PATH | OTHER_PATH => {
                before_ms -= row.ms[0];
                continue;
            }
            OPTIMIZER_PATH if keeps_errors => {
                row.ms[0] *= ratio(moved.optimizer_s, resized.optimizer_s).unwrap_or(1.0);
                row.launch_ms[0] *=
                    ratio(moved.optimizer_launches_s, resized.optimizer_launches_s).unwrap_or(1.0);
            }
            OPTIMIZER_PATH => row.ms[0] = 1e3 * moved.optimizer_s,
            _ => (0..2).for_each(|pass| {
                row.ms[pass] *= ratio(after[index][pass], before[index][pass]).unwrap_or(overall)
            }),
        }
        after_ms += row.ms[0] + row.ms[1];
    }
    // The rest is the host's between two GPUs. On a CPU it is mostly freeing tensors, or an unmetered optimizer.
    for row in step
        .rows
        .iter_mut()
        .filter(|row| row.path == OTHER_PATH && !keeps_errors)
    {
        row.ms[0] *= ratio(after_ms, before_ms).unwrap_or(1.0);
    }

    // Between two GPUs the host stays the same.
    if target.device.is_cpu() || profile.spec_sheet().is_cpu() {
        let launch_ms = 1e3 * time_model.candle.launch_factor;
        for (row, seconds) in step.rows.iter_mut().zip(measured.launches_s(&moved.cost)) {
            let seconds = if row.path == OPTIMIZER_PATH {
                [moved.optimizer_launches_s, 0.0]
            } else {
                seconds
            };
            row.launch_ms = seconds.map(|seconds| launch_ms * seconds);
        }
    }
    step.basis.extend(time_model.basis());
    let source = if scalable.has_graph() {
        "its graph"
    } else {
        "its totals, as the run stored no graph"
    };
    step.extrapolations.push(format!(
        "no run was on {} in {}, so each layer is modelled from {source}",
        target.device.name, workload.dtype
    ));
    let changes_halves = (workload.dtype.bytes() == 2.0) != (profile.dtype.bytes() == 2.0);
    if changes_halves && profile.dtype.bytes() > 2.0 {
        step.extrapolations.push(format!(
            "all activations are taken to be in {}. A model that keeps its norms or softmax in f32 needs more memory",
            workload.dtype
        ));
    }
    if measured.untracked_share() > NOTABLE_SHARE {
        let share = cell::share(measured.untracked_share(), 1.0);
        step.extrapolations.push(format!(
            "{share} of the layers' time is outside the graph, and is taken to keep that share"
        ));
    }
    time_model.note_dtype(workload.dtype);
    step.extrapolations.extend(time_model.extrapolations());
    Ok(match (keeps_errors, scalable.has_graph()) {
        (true, _) if changes_halves && target.device.is_cpu() => CONVERSION_SPREAD,
        (true, _) => RATIO_SPREAD,
        (false, true) => time_model.candle_spread(),
        (false, false) => time_model.candle_spread().max(RATIO_SPREAD),
    })
}
