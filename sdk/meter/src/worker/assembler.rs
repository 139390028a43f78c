//! Turns each trace into records: a step, the layer calls outside steps, or a phase.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use candle_meter_record::clock::Instant;
use candle_meter_record::{
    Interval, LEARNING_RATE, LayerCost, LayerId, Nanos, Number, OutOfStepCalls, Phase, Record,
    Reference, Step, Values, is_learning_rate,
};
use rustc_hash::FxHashMap;

use super::attribution::Attribution;
use super::clock_alignment::ClockAligner;
use super::detail::{Detail, DetailBuilder};
use super::graph_leak::GraphLeakDetector;
use super::health::HealthChecker;
use super::memory::MemoryRecorder;
use super::output::Output;
use super::pending::{PendingTime, unmark_unrelated_fetches};
use super::runtime::RuntimeRecorder;
use super::step_counter::StepCounter;
use super::timeline::Timeline;
use super::timelines::Timelines;
use crate::capture::{
    Activity, IdSampler, SlowStepDetector, StepInfo, Trace, TraceKind, spans_are_missing,
};
use crate::graph::CallId;
use crate::memory::MemorySampler;
use crate::warning::Warning;

pub(super) struct Assembler {
    started: Instant,
    warmup_steps: u64,
    steps: StepCounter,
    aligner: ClockAligner,
    calibrated_kinds: BTreeSet<String>,
    pending: PendingTime,
    /// One for each phase, used on a device's clock. On the host's clock, the training thread
    /// detects slow steps itself.
    slow_steps: FxHashMap<Arc<str>, SlowStepDetector>,
    pub(super) found_a_slow_step: bool,
    /// What the last detailed step cost the device.
    pub(super) device_cost: Nanos,
    learning_rate: Option<f64>,
    detail: DetailBuilder,
    leak_detector: GraphLeakDetector,
    health: HealthChecker,
    runtime: RuntimeRecorder,
    pub(super) memory: MemoryRecorder,
}

impl Assembler {
    pub(super) fn new(
        started: Instant,
        warmup_steps: u64,
        has_variables: bool,
        id_sampler: Option<IdSampler>,
        memory_sampler: Option<MemorySampler>,
    ) -> Self {
        Self {
            started,
            warmup_steps,
            steps: StepCounter::new(has_variables),
            aligner: ClockAligner::default(),
            calibrated_kinds: BTreeSet::new(),
            pending: PendingTime::default(),
            slow_steps: FxHashMap::default(),
            found_a_slow_step: false,
            device_cost: Nanos::ZERO,
            learning_rate: None,
            detail: DetailBuilder::new(id_sampler),
            leak_detector: GraphLeakDetector::default(),
            health: HealthChecker::default(),
            runtime: RuntimeRecorder::default(),
            memory: MemoryRecorder::new(memory_sampler),
        }
    }

    pub(super) fn add(&mut self, trace: &mut Trace, output: &mut Output) {
        for warning in trace.warnings.drain(..) {
            output.warn(warning);
        }
        self.steps.missed_a_pass |= trace.missed_a_pass;
        unmark_unrelated_fetches(trace);
        self.detail.operators.prepare(trace);
        let host = Timeline::on_host(trace);
        let timelines = match Timeline::on_device(trace) {
            Ok(Some(run)) => Timelines {
                start: self.aligner.start_of(trace, &run, self.started),
                run,
                host: Some(host),
            },
            Ok(None) => Timelines {
                run: host,
                host: None,
                start: (trace.marks[0].at - self.started).into(),
            },
            // The step is dropped, because the host's times must never be reported as the device's.
            Err(fault) => {
                output.warn(Warning::DeviceClock(fault));
                let steps = trace.is_step().into();
                return output.record(&Record::dropped_steps(steps));
            }
        };
        let detail = match &trace.kind {
            TraceKind::Step(info) => {
                let (step, detail) = self.step(trace, info, &timelines, output);
                if let Some(snapshot) = trace.memory.take() {
                    (self.memory).add_account(
                        *snapshot,
                        trace,
                        &step,
                        &self.detail,
                        &detail,
                        output,
                    );
                }
                let is_due = step.training && self.runtime.add_training(trace, &step);
                if !step.training {
                    self.runtime.add_evaluation(trace);
                }
                output.record(&Record::Step(step));
                if is_due {
                    self.record_runtime(false, output);
                }
                detail
            }
            TraceKind::OutOfStepCalls => self.add_out_of_step(trace, &timelines, output),
            TraceKind::Phase(reference) => {
                if let Some(Reference::Kind(kind)) = reference {
                    self.calibrated_kinds.insert(kind.clone());
                }
                self.pending.take(&trace.phase, &[]);
                output.record(&Record::Phase(Phase {
                    path: trace.phase.clone(),
                    start_ns: (trace.marks[0].at - self.started).into(),
                    duration_ns: timelines.run.between(0, 1),
                    device_start_ns: timelines.host.is_some().then_some(timelines.start),
                    reference: reference.clone(),
                }));
                Detail::default()
            }
        };
        let path = |call: usize| self.detail.path(&detail, CallId(call as u32));
        self.memory.add(trace, path, output);
    }

    /// `has_failed` is whether the program ended its run by an error or a panic.
    pub(super) fn finish(&mut self, has_failed: bool, output: &mut Output) {
        self.memory.finish(has_failed, output);
        self.health.finish(&self.detail, output);
        if let Some(limits) = self.detail.operators.limits(&output.run()) {
            output.record(&Record::Limits(limits));
        }
        self.record_runtime(true, output);
        for row in self.detail.rows() {
            self.calibrated_kinds.remove(&*row.kind);
        }
        let unused = self
            .calibrated_kinds
            .pop_first()
            .map(Warning::UnusedCalibration);
        for warning in self
            .steps
            .warning_at_end(has_failed)
            .into_iter()
            .chain(unused)
        {
            output.warn(warning);
        }
    }

    fn record_runtime(&mut self, has_ended: bool, output: &mut Output) {
        let frozen = (self.detail.operators.graphs).variables(|id| self.health.is_frozen(id));
        self.runtime.record(frozen, has_ended, output);
    }

    fn step(
        &mut self,
        trace: &Trace,
        info: &StepInfo,
        timelines: &Timelines,
        output: &mut Output,
    ) -> (Step, Detail) {
        let earlier_steps = self.steps.count(trace, info);
        let unmetered = info
            .unmetered_backward
            .then_some(Warning::UnmeteredBackward);
        if let Some(warning) = unmetered.or_else(|| self.steps.warning_so_far()) {
            output.warn(warning);
        }

        let [pending, pending_on_host] = self.pending.take(&trace.phase, &info.unrelated_loaders);
        let attribution = Attribution::new(trace, pending.data_ns > Nanos::ZERO);
        let (mut parts, mut host) = timelines.split(&attribution);
        if host.is_some() && trace.has_detail() {
            self.device_cost = parts.meter_ns;
        }
        parts += pending;
        if let Some(host) = &mut host {
            *host += pending_on_host;
        }
        let start_ns = (trace.marks[first_mark(trace)].at - self.started).into();
        let mut ran = timelines.run.intervals(trace, timelines.start);
        if ran == [Interval::lasting(start_ns, parts.total())] {
            ran.clear();
        }
        let warmup = earlier_steps < self.warmup_steps;
        let slow = match host {
            Some(_) => !warmup && self.is_slow_on_device(trace, parts.total()),
            None => info.slow,
        };
        let mut detail = match slow || trace.has_detail() {
            true => self.detail.build(trace, timelines, &attribution, output),
            false => Detail::default(),
        };
        let path = |call| self.detail.path(&detail, call);
        if let Some(finding) = self.leak_detector.add(trace, info.index, path) {
            output.report(finding);
        }
        if info.is_training() {
            self.health.add(trace, info, &self.detail, &detail, output);
        }
        if earlier_steps == 0 && trace.calls.len() == 1 && spans_are_missing() {
            output.warn(Warning::NoSpans);
        }
        let step = Step {
            index: info.index,
            phase: trace.phase.clone(),
            start_ns,
            ran,
            training: info.is_training(),
            warmup,
            slow,
            parts,
            host,
            data_basis: attribution.data_basis,
            values: self.values_of(info),
            timeline: std::mem::take(&mut detail.timeline),
            calls: std::mem::take(&mut detail.calls),
            operators: detail.operators.take(),
            detail_cost_ns: info.detail_cost.map(Nanos::from),
            detail_weight: Some(info.detail_weight)
                .filter(|&weight| trace.has_detail() && weight != 1),
            traceparent: (info.traceparent.as_deref())
                .filter(|_| slow || trace.has_detail())
                .map(Box::from),
        };
        (step, detail)
    }

    /// The program's values, and the learning rate if that has changed and is not among them.
    fn values_of(&mut self, info: &StepInfo) -> Values {
        let mut values = info.values.clone();
        if let Some(rate) = info.learning_rate
            && self.learning_rate.replace(rate) != Some(rate)
            && !values.named.keys().any(|name| is_learning_rate(name))
        {
            values.named.insert(LEARNING_RATE.into(), Number(rate));
        }
        values
    }

    fn is_slow_on_device(&mut self, trace: &Trace, time: Nanos) -> bool {
        let detector = self.slow_steps.entry(trace.phase.clone()).or_default();
        let is_slow = detector.is_slow(Duration::from_nanos(time.0));
        self.found_a_slow_step |= is_slow;
        is_slow
    }

    fn add_out_of_step(
        &mut self,
        trace: &Trace,
        timelines: &Timelines,
        output: &mut Output,
    ) -> Detail {
        let attribution = Attribution::new(trace, false);
        self.pending.add(trace, timelines);
        if trace.passes == 0 {
            self.runtime.add_evaluation(trace);
        }

        let mut costs = BTreeMap::<LayerId, LayerCost>::new();
        let detail = self.detail.build(trace, timelines, &attribution, output);
        for call in &detail.calls {
            // Outside steps, only a backward pass has time that no layer owns.
            if call.layer != LayerId::UNOWNED || trace.passes > 0 {
                *costs.entry(call.layer).or_default() += call.into();
            }
        }
        if !costs.is_empty() {
            output.record(&Record::OutOfStepCalls(OutOfStepCalls {
                phase: trace.phase.clone(),
                costs: costs.into_iter().collect(),
            }));
        }
        detail
    }
}

/// The index of the first mark that counts towards the trace's own time.
fn first_mark(trace: &Trace) -> usize {
    let counted = trace
        .marks
        .iter()
        .position(|mark| mark.activity != Activity::Suspended);
    counted.unwrap_or(0)
}
