//! Records a run's memory: the account of its largest pass, each phase's measured peak, and the
//! findings about what the account does not explain.

mod cached_graphs;
mod curve;
mod outside_training;
mod phase_peaks;

use std::sync::Arc;

use candle_meter_record::{Memory, OutOfMemory, Part, Pass, Record, Shortage, Stage, Step};

use self::cached_graphs::CachedGraphDetector;
use self::outside_training::OutsideTraining;
use self::phase_peaks::PhasePeaks;
use super::detail::{Detail, DetailBuilder};
use super::output::Output;
use crate::capture::{Activity, Mark, Trace, TraceKind};
use crate::graph::CallId;
use crate::memory::{MemorySampler, MemorySnapshot};

/// A larger graph is not stored, at about 100 bytes for each node.
const MAX_STORED_NODES: usize = 100_000;
/// From this share of a GPU's memory on, it is the likely reason why a step gave up.
const NEARLY_FULL: f64 = 0.75;

pub(super) struct MemoryRecorder {
    sampler: Option<MemorySampler>,
    /// The latest account that was recorded, which is the highest.
    account: Option<Memory>,
    peaks: PhasePeaks,
    outside: OutsideTraining,
    cached: CachedGraphDetector,
    /// Where the last step ended, if it had no backward pass.
    unfinished: Option<Box<OutOfMemory>>,
}

impl MemoryRecorder {
    pub(super) fn new(sampler: Option<MemorySampler>) -> Self {
        Self {
            sampler,
            account: None,
            peaks: PhasePeaks::default(),
            outside: OutsideTraining::default(),
            cached: CachedGraphDetector::default(),
            unfinished: None,
        }
    }

    /// Records the account of a step's pass, unless an earlier one is higher.
    pub(super) fn add_account(
        &mut self,
        mut snapshot: MemorySnapshot,
        trace: &Trace,
        step: &Step,
        builder: &DetailBuilder,
        detail: &Detail,
        output: &mut Output,
    ) {
        let path = |row| builder.path_of_row(row).map(String::from);
        if snapshot.calls.iter().any(Option::is_some) {
            for (stage, call) in snapshot.stages.iter_mut().zip(&snapshot.calls) {
                stage.path = call
                    .and_then(|call| builder.path(detail, call))
                    .map(String::from);
            }
        } else {
            let blocks = detail.places.blocks(&snapshot.tensor_ids);
            let stage = |block: Option<(usize, _)>| Stage {
                path: block.and_then(|(_, row)| path(row)),
                ..Stage::default()
            };
            snapshot.stages = snapshot.divide(blocks).into_iter().map(stage).collect();
        }
        let tensor_ids = std::mem::take(&mut snapshot.tensor_ids);
        let mut memory = snapshot.account();
        if self
            .account
            .as_ref()
            .is_some_and(|known| known.own_peak_bytes() >= memory.own_peak_bytes())
        {
            return;
        }
        let passes = u64::from(trace.passes.max(1));
        memory.passes = Some(passes);
        memory.samples = step.values.samples.map(|samples| samples / passes);
        memory.tokens = step.values.tokens.map(|tokens| tokens / passes);
        memory.curve = curve::of(&memory, &tensor_ids, &detail.places, step).map(Arc::new);
        memory
            .pass
            .take_if(|pass: &mut Arc<Pass>| pass.graph.nodes.len() > MAX_STORED_NODES);
        self.peaks
            .add(&trace.phase, true, memory.own_peak_bytes(), Part::Backward);

        let known = self.account.replace(memory.clone());
        if memory.pass.is_some() && known.is_some_and(|known| known.pass == memory.pass) {
            (memory.pass, memory.repeats_pass) = (None, true);
        }
        output.record(&Record::Memory(memory));
    }

    /// Takes every trace, after any account of it. `path` gives the layer of a call's index.
    pub(super) fn add<'a>(
        &mut self,
        trace: &Trace,
        path: impl Fn(usize) -> Option<&'a str>,
        output: &mut Output,
    ) {
        let training_step = match &trace.kind {
            TraceKind::Step(info) => info.is_training().then_some(info.index),
            _ => None,
        };
        // Calibration is the meter's own work.
        let is_program = !matches!(trace.kind, TraceKind::Phase(Some(_)));
        let time = trace.marks[0].at..=trace.marks[trace.marks.len() - 1].at;
        for reading in self
            .sampler
            .iter()
            .flat_map(|sampler| sampler.claim(time.clone()))
        {
            let mark = trace.marks.partition_point(|mark| mark.at < reading.at);
            let mark = mark.saturating_sub(1);
            let activity = trace.marks[mark].activity;
            let is_training = match activity {
                Activity::Gap | Activity::Suspended | Activity::Data(_) => false,
                _ => training_step.is_some() || trace.passes > 0,
            };
            let (part, call) = activity.part();
            let layer = (part == Part::Forward)
                .then(|| path(call.index()))
                .flatten();
            let part = match is_training && call == CallId::UNOWNED {
                true => part_after_passes(&trace.marks, mark).unwrap_or(part),
                false => part,
            };
            self.peaks
                .add(&trace.phase, is_training, reading.bytes, part);
            if !is_training && is_program {
                self.outside
                    .add_reading(&trace.phase, reading.bytes, part, layer);
            }
        }
        match (training_step, &self.account) {
            (Some(step), Some(account)) => {
                let cached = self.cached.add(trace, step, account, &path);
                let outside = self.outside.check(self.peaks.of_training(), account);
                cached
                    .into_iter()
                    .chain(outside)
                    .for_each(|finding| output.report(finding));
            }
            _ => self.outside.add_graph(trace, &path),
        }

        match &trace.out_of_memory {
            Some(note) if note.shortage == Shortage::Device => output.report_shortage(note),
            note if trace.is_step() => self.unfinished.clone_from(note),
            _ => {}
        }
    }

    /// Records the peaks that have risen.
    pub(super) fn flush(&mut self, output: &mut Output) {
        self.peaks.record(output);
    }

    /// `has_failed` is whether the program ended its run by an error or a panic.
    pub(super) fn finish(&mut self, has_failed: bool, output: &mut Output) {
        self.flush(output);
        let outside = (self.account.as_ref())
            .and_then(|account| self.outside.check(self.peaks.of_training(), account));
        outside
            .into_iter()
            .for_each(|finding| output.report(finding));
        if let Some(note) = self.unfinished.take().filter(|_| has_failed)
            && let Some((bytes, specs)) = note.allocated_bytes.zip(output.run().device_specs)
            && bytes as f64 >= NEARLY_FULL * specs.memory_bytes as f64
        {
            output.report_shortage(&note);
        }
    }
}

/// The part of the work after this mark, if that follows the last backward pass outside any update.
/// It is no forward pass, and is where an optimizer runs that is not metered.
fn part_after_passes(marks: &[Mark], mark: usize) -> Option<Part> {
    let is_backward = |mark: &Mark| matches!(mark.activity, Activity::Backward(_));
    let last_pass = marks.iter().rposition(is_backward)?;
    (mark > last_pass && matches!(marks[mark].activity, Activity::Forward(_))).then(|| {
        let mut later = marks[last_pass..].iter();
        match later.any(|mark| mark.activity == Activity::Optimizer) {
            true => Part::Other,
            false => Part::Optimizer,
        }
    })
}
