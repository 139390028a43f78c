//! A plan for a stored run, at its own batch or another.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use candle_meter_analysis::plan::{Cap, Choice, FORMAT_VERSION, Front};
use candle_meter_input::{Error, invalid, require};
use candle_meter_record::{Memory, Stage};
use candle_meter_report::StoredRank;

use super::{ForRun, Plan, Point, Status};

const MAX_BATCH: u64 = 1 << 24;
const MAX_STAGES: usize = 20_001;

impl Plan {
    /// The plan that costs the least of the run's measured time.
    pub fn for_run(run: &StoredRank, cap: Cap, batch: Option<u64>) -> Result<Self, Error> {
        let start = Instant::now();
        let mut measured = run.memory.clone().ok_or_else(|| {
            invalid!("the run has no account of its memory, for want of a metered backward pass in a step")
        })?;
        require!(
            measured.stages.len() <= MAX_STAGES,
            "the run is over the limit of 10,000 blocks"
        );
        let is_wrapped = measured.stages.iter().any(|stage| stage.name.is_some());
        if !is_wrapped {
            (measured.stages.iter_mut()).for_each(|stage| stage.name = stage.path.clone());
        }
        let measured_batch = measured.samples.filter(|&samples| samples > 0);
        let growth = match (batch, measured_batch) {
            (None, _) => 1.0,
            (Some(batch), Some(measured)) => batch as f64 / measured as f64,
            (Some(_), None) => {
                return Err(invalid!(
                    "the run's batch is unknown: give it to `step.samples`"
                ));
            }
        };

        let steps = &run.summary.training;
        let layers = steps
            .layers
            .iter()
            .map(|it| (&it.path, 1e3 * it.forward_ms / it.calls));
        let call_us: HashMap<_, _> = layers.collect();
        let cost = |stage: &Stage| {
            growth
                * stage
                    .path
                    .as_ref()
                    .and_then(|it| call_us.get(it))
                    .unwrap_or(&0.0)
        };
        let memory = scaled(&measured, growth);
        let (front, fixed_bytes) = (Front::new(&memory, cost), memory.fixed_bytes());
        let whole = |choice: &Choice| fixed_bytes.saturating_add(choice.variable_bytes);
        let baseline_peak_bytes = memory.peak_bytes(|_| false);
        let mem_cap_bytes = cap.bytes(baseline_peak_bytes);
        let choice = mem_cap_bytes
            .checked_sub(fixed_bytes)
            .and_then(|room| front.within(room));

        let largest = |recomputed: &BTreeSet<String>| {
            let is_chosen = |it: &Stage| {
                it.name
                    .as_ref()
                    .is_some_and(|name| recomputed.contains(name))
            };
            let measured_batch = measured_batch? as f64;
            let peak =
                |batch: u64| scaled(&measured, batch as f64 / measured_batch).peak_bytes(is_chosen);
            Some(largest_that(|batch| peak(batch) <= mem_cap_bytes))
        };
        let names: Vec<_> = memory
            .stages
            .iter()
            .filter_map(|stage| stage.name.clone())
            .collect();
        let is_recomputed = |name: &String| choice.is_some_and(|it| it.recomputed.contains(name));
        let mut seen = BTreeSet::new();
        let (recompute, keep) = names
            .iter()
            .filter(|name| seen.insert(*name))
            .cloned()
            .partition(is_recomputed);

        // An update takes as long at any batch, and the run's own recomputation is not the plan's.
        let update_ms = steps.breakdown_ms.optimizer.unwrap_or(0.0);
        let outermost = steps.layers.iter().filter(|layer| layer.parent.is_none());
        let replay_ms: f64 = outermost.filter_map(|layer| layer.recompute_ms).sum();
        let passes = steps.layers.iter().find(|it| {
            memory
                .stages
                .iter()
                .any(|stage| stage.path.as_ref() == Some(&it.path))
        });
        let calls = |path: &String| {
            memory
                .stages
                .iter()
                .filter(|it| it.path.as_ref() == Some(path))
                .count()
        };
        let passes = passes.map_or(1.0, |layer| layer.calls / calls(&layer.path) as f64);
        let point = |it: &Choice| Point {
            peak_bytes: whole(it),
            extra: passes * it.cost,
        };
        let mut plan = Self {
            format_version: FORMAT_VERSION,
            solver_status: match choice {
                Some(_) if front.is_proven => Status::Optimal,
                Some(_) => Status::Feasible,
                None => Status::Infeasible,
            },
            model: "run",
            mem_cap_bytes,
            baseline_peak_bytes,
            smallest_cap_bytes: whole(front.smallest()),
            peak_bytes: choice.map(whole),
            extra_us: choice.map(|it| point(it).extra),
            curve: front.choices.iter().map(point).collect(),
            run: Some(ForRun {
                batch: batch.or(measured_batch),
                measured_batch,
                largest_batch: largest(&front.smallest().recomputed)
                    .max(largest(&names.iter().cloned().collect())),
                largest_unplanned_batch: largest(&BTreeSet::new()),
                step_us: 1e3
                    * (growth * (steps.breakdown_ms.total() - update_ms - replay_ms) + update_ms),
                is_wrapped,
                recompute,
                keep: choice.and(Some(keep)),
            }),
            ..Self::default()
        };
        let recomputed = (0..names.len()).filter(|&index| is_recomputed(&names[index]));
        plan.mark_segments(recomputed.map(|index| [index; 2]).collect(), names.len());
        plan.solve_time_s = start.elapsed().as_secs_f64();
        Ok(plan)
    }
}

/// With a batch so many times as large.
pub(crate) fn scaled(memory: &Memory, growth: f64) -> Memory {
    let mut memory = memory.clone();
    for Stage {
        output_bytes,
        footprint: it,
        ..
    } in &mut memory.stages
    {
        for bytes in [
            output_bytes,
            &mut it.saved_bytes,
            &mut it.leftover_bytes,
            &mut it.largest_bytes,
        ] {
            *bytes = (*bytes as f64 * growth).ceil() as u64;
        }
    }
    memory
}

/// 0 if not even a batch of 1 does.
fn largest_that(fits: impl Fn(u64) -> bool) -> u64 {
    let (mut fitting, mut too_large) = (0, MAX_BATCH + 1);
    while too_large - fitting > 1 {
        let middle = u64::midpoint(fitting, too_large);
        *(if fits(middle) {
            &mut fitting
        } else {
            &mut too_large
        }) = middle;
    }
    fitting
}
