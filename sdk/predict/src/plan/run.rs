//! Plans which blocks of a stored run to recompute, at the run's own shape or another. The
//! search is the one that the meter uses under a cap, with the run's measured times as the costs.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use candle_meter_analysis::plan::{
    Cap, Choice, FORMAT_VERSION, Front, Room, largest_batch, name_blocks,
};
use candle_meter_input::{Error, invalid, require};
use candle_meter_record::{FindingCode, Memory, MemoryResizer, Stage};
use candle_meter_report::StoredRank;

use super::result::{CurvePoint, Plan, RunPlan, Status};
use super::slowdown::Slowdown;
use crate::predictor::Predictor;

/// 10,000 blocks, and the stages between and around them.
const MAX_STAGES: usize = 20_001;

impl Plan {
    /// The plan within `cap` that adds the least time to a step of `run`.
    pub fn for_run(
        run: &StoredRank,
        cap: Cap,
        batch: Option<u64>,
        seq: Option<u64>,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        let (recorded, is_wrapped) = recorded_memory(run)?;
        let measured_batch = recorded.batch();
        require!(
            batch.is_none() || measured_batch.is_some(),
            "--batch needs the run's own batch size: call `step.samples` in its steps"
        );
        let measured_seq = recorded.sequence();
        require!(
            seq.is_none() || measured_seq.is_some(),
            "--seq needs the run's own sequence length: call `step.samples` and `step.tokens` in its steps"
        );
        let growth: f64 = recorded.growth(batch, seq).iter().product();
        let mut predictor = Predictor::default();
        let slowdown = (growth != 1.0)
            .then(|| Slowdown::predict(&mut predictor, run, batch, seq).ok())
            .flatten();
        let slowdown = slowdown.unwrap_or_else(|| Slowdown::by_tokens(run, growth));
        let second = predictor
            .profiles()
            .last()
            .and_then(|profile| profile.second_shape(&recorded));
        let resizer = MemoryResizer::with_second_shape(&recorded, second);
        let memory = resizer.resize(batch, seq);

        let layers = run.summary.training.layers.iter();
        let call_us: HashMap<_, _> = layers
            .map(|layer| {
                (
                    &layer.path,
                    slowdown.forward(&layer.path) * 1e3 * layer.forward_ms / layer.calls,
                )
            })
            .collect();
        let front = Front::new(&memory, |stage: &Stage| {
            let measured_us = stage.path.as_ref().and_then(|path| call_us.get(path));
            measured_us.copied().unwrap_or(0.0)
        });
        let (fixed_bytes, passes) = (memory.fixed_bytes(), passes_per_step(run, &memory));
        let point = |choice: &Choice| CurvePoint {
            peak_bytes: fixed_bytes.saturating_add(choice.variable_bytes),
            extra: passes * choice.cost,
        };
        let baseline_peak_bytes = memory.peak_bytes(|_| false);
        let room = Room::new(cap, &memory, fixed_bytes);
        let choice = room.best(&front);

        let blocks: Vec<_> = memory
            .stages
            .iter()
            .filter_map(|stage| stage.name.clone())
            .collect();
        let is_recomputed =
            |name: &String| choice.is_some_and(|choice| choice.recomputed.contains(name));
        let mut seen = BTreeSet::new();
        let distinct = blocks.iter().filter(|name| seen.insert(*name));
        let (recompute, keep) = distinct.cloned().partition(is_recomputed);
        let largest = |recomputed: &BTreeSet<String>| {
            let recomputes =
                |stage: &Stage| stage.name.iter().any(|name| recomputed.contains(name));
            measured_batch.map(|_| largest_batch(&resizer, seq, room, recomputes))
        };
        let mut plan = Self {
            format_version: FORMAT_VERSION,
            solver_status: match choice {
                Some(_) if front.is_proven => Status::Optimal,
                Some(_) => Status::Feasible,
                None => Status::Infeasible,
            },
            model: "run",
            mem_cap_bytes: room.cap_bytes,
            baseline_peak_bytes,
            smallest_cap_bytes: room.needed_bytes(front.smallest().variable_bytes),
            peak_bytes: choice.map(|choice| point(choice).peak_bytes),
            extra_us: choice.map(|choice| point(choice).extra),
            curve: front.choices.iter().map(point).collect(),
            run: Some(RunPlan {
                batch: batch.or(measured_batch),
                measured_batch,
                passes: recorded.passes.unwrap_or(1),
                seq: seq.or(measured_seq.map(|seq| seq.round() as u64)),
                measured_seq: measured_seq.map(|seq| seq.round() as u64),
                grows_with_tokens: growth != 1.0 && !resizer.has_graph(),
                largest_batch: largest(&front.smallest().recomputed)
                    .max(largest(&blocks.iter().cloned().collect())),
                largest_unplanned_batch: largest(&BTreeSet::new()),
                step_us: slowdown.step * unplanned_step_us(run),
                is_wrapped,
                recompute,
                keep: choice.and(Some(keep)),
            }),
            ..Self::default()
        };
        let recomputed = (0..blocks.len()).filter(|&index| is_recomputed(&blocks[index]));
        plan.set_segments(recomputed.map(|index| [index; 2]).collect(), blocks.len());
        plan.solve_time_s = start.elapsed().as_secs_f64();
        Ok(plan)
    }
}

/// The memory that the run recorded, and whether its blocks were wrapped in `Recompute`.
fn recorded_memory(run: &StoredRank) -> Result<(Memory, bool), Error> {
    let mut memory = run.memory.clone().ok_or_else(|| match run.summary.finding(FindingCode::OutOfMemory) {
        Some(_) => invalid!("memory ran out before the run's first backward pass: run a smaller batch, and plan for this one with --batch"),
        None => invalid!("the run did not record its memory: that needs a metered backward pass inside a step"),
    })?;
    require!(
        memory.stages.len() <= MAX_STAGES,
        "the run is over the limit of 10,000 blocks"
    );
    let is_wrapped = name_blocks(&mut memory);
    Ok((memory, is_wrapped))
}

/// How many passes like the recorded one a step has, as it does with gradient accumulation.
fn passes_per_step(run: &StoredRank, memory: &Memory) -> f64 {
    let passes = run.summary.training.layers.iter().find_map(|layer| {
        let is_its_stage = |stage: &&Stage| stage.path.as_ref() == Some(&layer.path);
        let calls_per_pass = memory.stages.iter().filter(is_its_stage).count();
        (calls_per_pass > 0).then(|| layer.calls / calls_per_pass as f64)
    });
    passes.unwrap_or(1.0)
}

/// The time of a step without any recomputation that the run did.
fn unplanned_step_us(run: &StoredRank) -> f64 {
    let steps = &run.summary.training;
    let outermost = steps.layers.iter().filter(|layer| layer.parent.is_none());
    let recompute_ms: f64 = outermost.filter_map(|layer| layer.recompute_ms).sum();
    1e3 * (steps.breakdown_ms.total() - recompute_ms)
}
