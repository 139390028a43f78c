//! From traces to records.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use candle_meter_record::{
    Call, Graph, Interval, LayerCost, LayerId, Nanos, OutOfStepCalls, Phase, Record, Reference,
    Step,
};
use quanta::Instant;
use rustc_hash::{FxHashMap, FxHashSet};

use super::anchor::Anchor;
use super::carried::{Carried, unmark_unrelated_fetches};
use super::clocks::Clocks;
use super::cut;
use super::declarations::Declarations;
use super::inheritance::Inheritance;
use super::instances::{Instances, Placement};
use super::output::Output;
use super::parameters::Parameters;
use super::step_counter::StepCounter;
use super::timeline::{Split, Timeline};
use super::uses::Uses;
use crate::capture::{Activity, CallId, Pace, StepFacts, Subject, Trace};
use crate::spans;
use crate::warning::Warning;

pub(super) struct Assembler {
    started: Instant,
    warmup_steps: u64,
    steps: StepCounter,
    anchor: Anchor,
    calibrated_kinds: BTreeSet<String>,
    carried: Carried,
    /// By phase, on a device's clock. On the host's, the training thread keeps the pace itself.
    paces: FxHashMap<Arc<str>, Pace>,
    pub(super) found_a_slow_step: bool,
    /// What the last detailed step cost the device.
    pub(super) device_cost: Nanos,
    instances: Instances,
    parameters: Parameters,
    declarations: Declarations,
    inheritance: Inheritance,
}

impl Assembler {
    pub(super) fn new(started: Instant, warmup_steps: u64, has_variables: bool) -> Self {
        Self {
            started,
            warmup_steps,
            steps: StepCounter::new(has_variables),
            anchor: Anchor::default(),
            calibrated_kinds: BTreeSet::new(),
            carried: Carried::default(),
            paces: FxHashMap::default(),
            found_a_slow_step: false,
            device_cost: Nanos::ZERO,
            instances: Instances::new(),
            parameters: Parameters::default(),
            declarations: Declarations::default(),
            inheritance: Inheritance::default(),
        }
    }

    pub(super) fn add(&mut self, trace: &mut Trace, output: &mut Output) {
        for warning in trace.warnings.drain(..) {
            output.warn(warning);
        }
        self.steps.missed_a_pass |= trace.missed_a_pass;
        unmark_unrelated_fetches(trace);
        let host = Timeline::on_host(trace);
        let clocks = match Timeline::on_device(trace) {
            Ok(Some(run)) => Clocks {
                start: self.anchor.place(trace, &run, self.started),
                run,
                host: Some(host),
            },
            Ok(None) => Clocks {
                run: host,
                host: None,
                start: (trace.marks[0].at - self.started).into(),
            },
            // The host's times must never pass for the device's.
            Err(fault) => {
                output.warn(Warning::DeviceClock(fault));
                let steps = trace.is_step().into();
                return output.record(&Record::dropped_steps(steps));
            }
        };
        match &trace.subject {
            Subject::Step(facts) => {
                let step = self.step(trace, facts, &clocks, output);
                output.record(&Record::Step(step));
            }
            Subject::OutOfStepCalls => self.add_loose(trace, &clocks, output),
            Subject::Phase(reference) => {
                if let Some(Reference::Kind(kind)) = reference {
                    self.calibrated_kinds.insert(kind.clone());
                }
                self.carried.take(&trace.phase, &[]);
                output.record(&Record::Phase(Phase {
                    path: trace.phase.clone(),
                    start_ns: (trace.marks[0].at - self.started).into(),
                    duration_ns: clocks.run.between(0, 1),
                    device_start_ns: clocks.host.is_some().then_some(clocks.start),
                    reference: reference.clone(),
                }));
            }
        }
    }

    pub(super) fn finish(&mut self, output: &mut Output) {
        for row in self.instances.rows() {
            self.calibrated_kinds.remove(&*row.kind);
        }
        let unused = self
            .calibrated_kinds
            .pop_first()
            .map(Warning::UnusedCalibration);
        for warning in self.steps.warning_at_end().into_iter().chain(unused) {
            output.warn(warning);
        }
    }

    fn step(
        &mut self,
        trace: &Trace,
        facts: &StepFacts,
        clocks: &Clocks,
        output: &mut Output,
    ) -> Step {
        let earlier_steps = self.steps.count(trace, facts);
        let unmetered = facts
            .unmetered_backward
            .then_some(Warning::UnmeteredBackward);
        if let Some(warning) = unmetered.or_else(|| self.steps.warning_so_far()) {
            output.warn(warning);
        }

        let [carried, carried_on_host] = self.carried.take(&trace.phase, &facts.unrelated_loaders);
        let uses = Uses::new(trace, carried.data_ns > Nanos::ZERO);
        let (mut split, mut host) = clocks.split(trace, &uses);
        if host.is_some() && trace.has_detail() {
            self.device_cost = split.parts.meter_ns;
        }
        split.parts += carried;
        if let Some(host) = &mut host {
            host.parts += carried_on_host;
        }
        let start_ns = (trace.marks[first_mark(trace)].at - self.started).into();
        let mut ran = clocks.run.intervals(trace, clocks.start);
        if ran == [Interval::lasting(start_ns, split.parts.total())] {
            ran.clear();
        }
        let warmup = earlier_steps < self.warmup_steps;
        let slow = match host {
            Some(_) => !warmup && self.is_slow_on_device(trace, split.parts.total()),
            None => facts.slow,
        };
        let (calls, slot_of_call) = self.calls(trace, &split, host.as_ref(), output);
        let path = |call: CallId| {
            self.declarations
                .path(calls[*slot_of_call.get(call.index())?].layer)
        };
        let mut findings: Vec<_> = self
            .inheritance
            .add(trace, facts.index, path)
            .into_iter()
            .collect();
        let census = trace.census.as_ref();
        if let Some((gradients, cut)) = census.and_then(|it| cut::examine(trace, it, path)) {
            output.record(&Record::Gradients(gradients));
            findings.extend(cut.map(|cut| cut.since(facts.index)));
        }
        findings
            .into_iter()
            .for_each(|finding| output.report(finding));
        if let Some(weighing) = &trace.weighing {
            let mut memory = weighing.memory.clone();
            for (stage, &call) in memory.stages.iter_mut().zip(&weighing.calls) {
                stage.path = path(call).map(String::from);
            }
            memory.samples = facts
                .values
                .samples
                .map(|all| all / u64::from(trace.passes.max(1)));
            if trace.passes > 1 {
                // Accumulation holds the sum so far during the next pass.
                *memory.other_bytes.get_or_insert(0) += memory.gradient_bytes;
            }
            output.record(&Record::Memory(memory));
        }
        if earlier_steps == 0 && calls.len() == 1 && spans::are_missing() {
            output.warn(Warning::NoSpans);
        }
        Step {
            index: facts.index,
            phase: trace.phase.clone(),
            start_ns,
            ran,
            training: facts.is_training(),
            warmup,
            slow,
            parts: split.parts,
            host: host.as_ref().map(|host| host.parts),
            data_basis: uses.data_basis,
            values: facts.values.clone(),
            timeline: match slow || trace.has_detail() {
                true => clocks.stretches(&uses, &slot_of_call),
                false => Vec::new(),
            },
            calls,
            detail_cost_ns: facts.detail_cost.map(Nanos::from),
            detail_weight: Some(facts.detail_weight)
                .filter(|&weight| trace.has_detail() && weight != 1),
            traceparent: (facts.traceparent.as_deref())
                .filter(|_| slow || trace.has_detail())
                .map(Box::from),
        }
    }

    fn is_slow_on_device(&mut self, trace: &Trace, time: Nanos) -> bool {
        let pace = self.paces.entry(trace.phase.clone()).or_default();
        let is_slow = pace.is_slow(Duration::from_nanos(time.0));
        self.found_a_slow_step |= is_slow;
        is_slow
    }

    fn add_loose(&mut self, trace: &Trace, clocks: &Clocks, output: &mut Output) {
        let uses = Uses::new(trace, false);
        let (split, host) = clocks.split(trace, &uses);
        self.carried.add(trace, clocks);

        let mut costs = BTreeMap::<LayerId, LayerCost>::new();
        for call in self.calls(trace, &split, host.as_ref(), output).0 {
            // Outside steps, only a backward pass has time that no layer owns.
            if call.layer != LayerId::UNOWNED || trace.passes > 0 {
                *costs.entry(call.layer).or_default() += (&call).into();
            }
        }
        if !costs.is_empty() {
            output.record(&Record::OutOfStepCalls(OutOfStepCalls {
                phase: trace.phase.clone(),
                costs: costs.into_iter().collect(),
            }));
        }
    }

    /// The calls to store, and the place among them of each of the trace's. Also declares the layers
    /// that are new, or of which more is now known.
    fn calls(
        &mut self,
        trace: &Trace,
        split: &Split,
        host: Option<&Split>,
        output: &mut Output,
    ) -> (Vec<Call>, Vec<usize>) {
        if !trace.has_detail() {
            return Default::default();
        }
        let placement = self.instances.place(trace);
        if let Some(limit) = placement.limit {
            output.warn(Warning::Limit(limit));
        }
        let learnt = self.parameters.learn(trace, &placement);
        let (rows, renumbered) = (self.instances.rows(), placement.renumbered);
        self.declarations
            .update(rows, &self.parameters, learnt, renumbered, output);

        let mut calls: Vec<Call> = (placement.slots.iter())
            .map(|slot| Call {
                layer: slot.layer,
                depth: slot.depth,
                ..Call::default()
            })
            .collect();
        for (index, &slot) in placement.slot_of_call.iter().enumerate() {
            calls[slot].own += split.calls[index];
            if let Some(host) = host {
                *calls[slot].host.get_or_insert_default() += host.calls[index];
            }
        }
        add_graphs(trace, &placement, &mut calls);
        (calls, placement.slot_of_call)
    }
}

fn first_mark(trace: &Trace) -> usize {
    let counted = trace
        .marks
        .iter()
        .position(|mark| mark.activity != Activity::Away);
    counted.unwrap_or(0)
}

fn add_graphs(trace: &Trace, placement: &Placement, calls: &mut [Call]) {
    let mut newest_result = vec![0; calls.len()];
    // Two backward passes may go through the same nodes.
    let mut counted = FxHashSet::default();
    for (index, survey) in trace.graphs().enumerate() {
        let is_dropped = index < trace.dropped_surveys.len();
        // An address is reused once its graph is freed, so it tells storages apart in one pass only.
        let mut storages: FxHashSet<usize> = survey
            .variables
            .iter()
            .chain(survey.stand_ins)
            .map(|variable| variable.storage)
            .collect();
        for node in survey.nodes {
            let is_view = !storages.insert(node.storage);
            if trace.surveys.len() == 1 || counted.insert(node.ordinal) {
                let graph = calls[placement.slot(node.owner)]
                    .graph
                    .get_or_insert_with(Graph::default);
                graph.nodes += 1;
                let bytes = if is_view { 0 } else { node.bytes as u64 };
                *match is_dropped {
                    true => &mut graph.dropped_bytes,
                    false => &mut graph.activation_bytes,
                } += bytes;
                graph.square_bytes += if node.is_square { bytes } else { 0 };
            }
        }
        for result in survey.results {
            let slot = placement.slot(result.owner);
            if let Some(graph) = &mut calls[slot].graph
                && result.ordinal > newest_result[slot]
            {
                newest_result[slot] = result.ordinal;
                graph.shape = survey.dims(&result.shape).to_vec();
                graph.dtype = result.dtype.as_str().into();
            }
        }
    }
}
