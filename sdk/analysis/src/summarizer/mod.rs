//! Computes a [`Summary`] from a run's records, in memory that hardly grows with the run. This file
//! routes each record and assembles the result, and each submodule computes one part of it.

mod cost;
mod forecast;
mod health;
mod inference;
mod job;
mod mean_step;
mod memory;
mod phase_stats;
mod runtime;
mod step_stats;

use std::sync::Arc;

use candle_meter_record::{
    Checks, Clock, DEFAULT_PHASE, DeviceLimits, Dropped, End, Estimate, Finding, Gradients, Graph,
    Inference, Memory, Nanos, OutOfMemory, Peak, Record, RecordSink, Run, Runtime, Step, sort,
};
use rustc_hash::FxHashMap;

pub use self::cost::{final_cost, job_cost};
use self::forecast::ForecastLog;
use self::health::HealthStats;
pub use self::job::{is_own_work, own_work_ms};
use self::phase_stats::PhaseStats;
use self::step_stats::StepStats;
use crate::advice::{self, Evidence};
use crate::energy::EnergyTracker;
use crate::layer_rows::Layers;
use crate::memory_tracker::MemoryTracker;
use crate::{
    InferenceSummary, JobSummary, MemorySummary, Progress, RuntimeSummary, Summary, findings,
};

/// Advice reads no more graphs once it has this many nodes, which is all that the meter stores.
const MAX_GRAPH_NODES: usize = 20_000;

/// A sink that accumulates records into a [`Summary`].
#[derive(Default)]
pub struct Summarizer {
    run: Run,
    end: Option<End>,
    duration: Nanos,
    dropped: Dropped,
    layers: Layers,
    training: StepStats,
    phases: FxHashMap<Arc<str>, PhaseStats>,
    energy: EnergyTracker,
    forecasts: ForecastLog,
    findings: Vec<Finding>,
    gradients: Option<Gradients>,
    health: HealthStats,
    checks: Option<Checks>,
    memory: MemoryTracker,
    peak: Option<Peak>,
    limits: Option<DeviceLimits>,
    inference: Option<Inference>,
    runtime: Runtime,
    graphs: Vec<Graph>,
    graph_nodes: usize,
}

impl RecordSink for Summarizer {
    fn record(&mut self, record: &Record) {
        self.memory.add(record);
        match record {
            Record::Run(run) => self.run = Run::clone(run),
            Record::Layer(layer) => drop(self.layers.insert(layer.id, layer.clone().into())),
            Record::Step(step) => self.add_step(step),
            Record::AggregatedDetail(aggregated) => {
                let phase = phase(&mut self.phases, &aggregated.group.phase);
                if aggregated.group.training {
                    self.training.add_aggregated(aggregated);
                    phase.training.add_aggregated(aggregated);
                } else {
                    phase.other.add_aggregated(aggregated);
                }
            }
            Record::OutOfStepCalls(out_of_step) => {
                let costs = &mut phase(&mut self.phases, &out_of_step.phase).out_of_step;
                for &(layer, cost) in &out_of_step.costs {
                    *costs.entry(layer).or_default() += cost;
                }
            }
            Record::Phase(visit) => {
                self.duration = self.duration.max(visit.start_ns + visit.duration_ns);
                phase(&mut self.phases, &visit.path).add_visit(visit, &mut self.energy);
                self.energy.add_reference_phase(visit);
            }
            Record::Sensor(sensor) => self.energy.declare(sensor),
            Record::Window(window) => {
                self.duration = self.duration.max(window.start_ns + window.duration());
                self.energy.add(window, &self.run);
            }
            Record::Forecast(forecast) => self.forecasts.add(forecast, &self.run),
            Record::Finding(finding) => self.findings.push(finding.clone()),
            Record::Gradients(gradients) => self.gradients = Some(gradients.clone()),
            Record::Health(health) => self.health.add(health, &self.layers),
            Record::Checks(checks) => self.checks = Some(checks.clone()),
            Record::Peak(peak) => self.peak = Some(*peak),
            Record::Limits(limits) => self.limits = Some(*limits),
            Record::Runtime(runtime) => self.runtime = Runtime::clone(runtime),
            Record::Graph(graph) if self.graph_nodes < MAX_GRAPH_NODES => {
                self.graph_nodes += graph.nodes.len().max(1);
                self.graphs.push(graph.clone());
            }
            Record::Graph(_) | Record::Memory(_) | Record::PhasePeak(_) => {}
            Record::Inference(inference) => self.inference = Some(inference.clone()),
            Record::Dropped(gap) => self.dropped += *gap,
            Record::End(end) => (self.end, self.duration) = (Some(*end), end.duration_ns),
        }
    }
}

impl Summarizer {
    /// The run's header.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Whether the run's end has been recorded.
    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// The account of the largest detailed pass.
    pub fn memory(&self) -> Option<Memory> {
        self.memory.account()
    }

    /// The finding for a run that has come to this state. `was_killed` is whether the kernel is known
    /// to have killed a process since.
    pub fn out_of_memory(&self, note: &OutOfMemory, was_killed: bool) -> Finding {
        findings::out_of_memory(note, was_killed, self.memory().as_ref(), &self.layers)
    }

    /// The layers that were declared.
    pub fn layers(&self) -> &Layers {
        &self.layers
    }

    /// The few figures that are cheap enough to ask for at every step.
    pub fn progress(&self) -> Progress {
        let training = self.main_steps();
        let [remaining_s, final_energy_j, final_kg_co2e] =
            self.forecasts.predictions_at(self.duration);
        // The run may have outlasted its latest forecast.
        let at_least = |estimate: Option<Estimate>, so_far: Option<f64>| {
            Some(estimate?.map(|total| total.max(so_far.unwrap_or(0.0))))
        };
        let final_energy_j = at_least(final_energy_j, self.energy.total_j());
        let final_kg_co2e = at_least(final_kg_co2e, self.energy.kg_co2e(&self.run));
        let elapsed_s = self.duration.as_secs();
        let usd = |seconds, joules| self.run.usd(seconds, joules);
        Progress {
            usd: usd(elapsed_s, self.energy.total_j()),
            final_usd: final_cost(elapsed_s, remaining_s, final_energy_j, usd),
            steps: training.count(),
            steps_per_s: training.steps_per_s(),
            energy_j: self.energy.total_j(),
            energy_basis: self.energy.basis(),
            modelled_j: self.energy.modelled_j(),
            power_w: self.energy.latest_w(),
            kg_co2e: self.energy.kg_co2e(&self.run),
            remaining_s,
            final_energy_j,
            final_kg_co2e,
        }
    }

    /// The summary of the records so far.
    pub fn summary(&self) -> Summary {
        let run = self.run.clone();
        let mut phases: Vec<_> = self.phases.iter().collect();
        sort::by(&mut phases, |(_, a), (_, b)| a.order.cmp(&b.order));
        let outermost = phases
            .iter()
            .filter(|(path, _)| !self.is_inside_another(path));
        let outermost: Vec<_> = outermost.filter_map(|(_, phase)| phase.bucket()).collect();
        let mut summary = Summary {
            format_version: run.format_version,
            verdict: String::new(),
            name: run.name,
            run: run.label,
            started: run.started.to_string(),
            complete: self.end.is_some(),
            finished: self.end.is_some_and(|end| end.finished),
            device_name: run
                .device_name
                .or(run.host.cpu.filter(|_| run.device == "cpu")),
            device: run.device,
            device_limits: self.limits,
            clock: run.clock,
            tags: run.tags,
            first_step: run.first_step,
            total_steps: run.total_steps,
            duration_s: self.duration.as_secs(),
            dropped: self.dropped.steps,
            dropped_spans: self.dropped.spans,
            dropped_metric_points: self.dropped.metric_points,
            stray_layer_calls: self.dropped.layer_calls,
            job: JobSummary::default(),
            training: self.main_steps().summary(&self.layers, &self.energy),
            gradients: self.gradients.clone(),
            checks: self.checks.clone(),
            memory: MemorySummary::new(&self.memory, &self.layers, self.peak, &self.run().device),
            inference: None,
            cost: None,
            energy: self.energy.energy(&self.run, self.duration, &outermost),
            emissions: self.energy.emissions(&self.run),
            forecast: self.forecasts.summary(
                &self.run,
                self.duration,
                self.end.is_some(),
                self.energy.total_j(),
            ),
            phases: (phases.into_iter())
                .map(|(path, phase)| phase.summary(path, &self.layers, &self.energy, &self.memory))
                .collect(),
            findings: self.findings.clone(),
            runtime: RuntimeSummary::new(&self.run, &self.runtime),
            advice: Vec::new(),
        };
        (self.health).fill_in(&mut summary.training.layers, &self.layers);
        summary.job = JobSummary::of_rank(&self.run, &summary);
        summary.inference = self
            .inference
            .as_ref()
            .and_then(|inference| InferenceSummary::new(inference, &summary));
        summary.cost = run
            .tariff
            .map(|tariff| job_cost(&tariff, &summary, &[&summary]));
        let of_phases = summary.phases.iter_mut().map(|phase| &mut phase.steps);
        for steps in of_phases.chain([&mut summary.training]) {
            summary
                .runtime
                .apportion(steps, summary.clock == Clock::Host);
        }
        summary.advice = advice::advise(&Evidence::new(
            &self.run,
            &summary,
            &self.runtime,
            &self.graphs,
            &self.layers,
        ));
        summary.verdict = findings::verdict(&summary);
        summary
    }

    /// The training steps or, if there are none, the steps of the default phase.
    fn main_steps(&self) -> &StepStats {
        match self.phases.get(DEFAULT_PHASE) {
            Some(phase) if self.training.count() == 0 => &phase.other,
            _ => &self.training,
        }
    }

    /// Whether a phase's time is also counted in the completed visits of an enclosing phase.
    fn is_inside_another(&self, path: &str) -> bool {
        let mut enclosing = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        enclosing.any(|outer| {
            self.phases
                .get(outer)
                .is_some_and(PhaseStats::is_timed_by_visits)
        })
    }

    fn add_step(&mut self, step: &Step) {
        let end = step.start_ns + step.host.unwrap_or(step.parts).total();
        self.duration = self.duration.max(end);
        phase(&mut self.phases, &step.phase).add_step(step, &mut self.energy);
        if step.training {
            self.training.add(step, &mut self.energy);
        }
    }
}

fn phase<'a>(
    phases: &'a mut FxHashMap<Arc<str>, PhaseStats>,
    path: &Arc<str>,
) -> &'a mut PhaseStats {
    let order = phases.len();
    phases
        .entry(path.clone())
        .or_insert_with(|| PhaseStats::new(order))
}

#[cfg(test)]
mod tests {
    use candle_meter_record::{Forecast, Reading, Sensor, Window};

    use super::*;

    #[test]
    fn the_predicted_total_is_never_below_what_has_been_used() {
        let mut summarizer = Summarizer::default();
        summarizer.record(&Record::Sensor(Sensor::default()));
        summarizer.record(&Record::Forecast(Forecast {
            energy_j: Some(Estimate::new(15.0, 14.0, 20.0)),
            ..Forecast::default()
        }));
        let reading = Reading {
            joules: 16.0,
            ..Reading::default()
        };
        summarizer.record(&Record::Window(Window {
            ticks_ns: vec![Nanos(1_000_000_000)],
            readings: vec![Some(reading)],
            ..Window::default()
        }));
        assert_eq!(
            summarizer.progress().final_energy_j,
            Some(Estimate::new(16.0, 16.0, 20.0))
        );
    }
}
