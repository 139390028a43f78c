use std::collections::HashMap;
use std::sync::Arc;

use candle_meter_record::{
    DEFAULT_PHASE, Dropped, End, Finding, Gradients, Inference, Interval, Memory, Nanos, Peak,
    Record, Run, Sink, Step,
};

use crate::coverage::Elapsed;
use crate::energy::{AccountId, Ledger};
use crate::forecast_checks::Forecasts;
use crate::rows::{self, Costs, Layers};
use crate::tally::Tally;
use crate::{
    Cost, InferenceSummary, JobSummary, MemorySummary, PhaseSummary, Progress, Summary, at_the_end,
    findings,
};

/// Folds records into a [`Summary`].
#[derive(Default)]
pub struct Summarizer {
    run: Run,
    end: Option<End>,
    duration: Nanos,
    dropped: Dropped,
    layers: Layers,
    training: Tally,
    phases: HashMap<Arc<str>, PhaseTally>,
    ledger: Ledger,
    forecasts: Forecasts,
    findings: Vec<Finding>,
    gradients: Option<Gradients>,
    /// The memory of the largest detailed pass.
    pub memory: Option<Memory>,
    peak: Option<Peak>,
    inference: Option<Inference>,
}

#[derive(Default)]
struct PhaseTally {
    order: usize,
    visits: u64,
    stays: Occupied,
    steps: Occupied,
    training: Tally,
    other: Tally,
    loose: Costs,
}

/// The time in which any thread was in a phase's stays, or in its steps.
#[derive(Default)]
struct Occupied {
    elapsed: Elapsed,
    account: Option<AccountId>,
}

impl Occupied {
    fn charge(&mut self, phase: &Arc<str>, interval: Interval, ledger: &mut Ledger) {
        let account = *self.account.get_or_insert_with(|| ledger.open());
        ledger.charge(account, phase, interval);
    }
}

impl Sink for Summarizer {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Run(run) => self.run = Run::clone(run),
            Record::Layer(layer) => drop(self.layers.insert(layer.id, layer.clone().into())),
            Record::Step(step) => self.add_step(step),
            Record::AggregatedDetail(folded) => {
                let phase = phase(&mut self.phases, &folded.sort.phase);
                if folded.sort.training {
                    self.training.add_folded(folded);
                    phase.training.add_folded(folded);
                } else {
                    phase.other.add_folded(folded);
                }
            }
            Record::OutOfStepCalls(loose) => {
                let costs = &mut phase(&mut self.phases, &loose.phase).loose;
                for &(layer, cost) in &loose.costs {
                    *costs.entry(layer).or_default() += cost;
                }
            }
            Record::Phase(stay) => {
                self.duration = self.duration.max(stay.start_ns + stay.duration_ns);
                let phase = phase(&mut self.phases, &stay.path);
                phase.visits += 1;
                phase.stays.elapsed.add(stay.interval());
                phase
                    .stays
                    .charge(&stay.path, stay.interval(), &mut self.ledger);
                self.ledger.learn_from(stay);
            }
            Record::Sensor(sensor) => self.ledger.declare(sensor),
            Record::Window(window) => {
                self.duration = self.duration.max(window.start_ns + window.duration());
                self.ledger.add(window, &self.run);
            }
            Record::Forecast(forecast) => self.forecasts.add(forecast, &self.run),
            Record::Finding(finding) => self.findings.push(finding.clone()),
            Record::Gradients(gradients) => self.gradients = Some(gradients.clone()),
            Record::Memory(memory) => self.memory = Some(memory.clone()),
            Record::Peak(peak) => self.peak = Some(*peak),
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

    /// The layers that were declared.
    pub fn into_layers(self) -> Layers {
        self.layers
    }

    /// The few figures that are cheap enough to ask for at every step.
    pub fn progress(&self) -> Progress {
        let training = self.main_steps();
        let [remaining_s, final_energy_j, final_kg_co2e] = self.forecasts.outlook(self.duration);
        let (elapsed_s, usd) = (self.duration.as_secs(), |seconds, joules| {
            self.run.usd(seconds, joules)
        });
        Progress {
            usd: usd(elapsed_s, self.ledger.total_j()),
            final_usd: at_the_end(elapsed_s, remaining_s, final_energy_j, usd),
            steps: training.count(),
            steps_per_s: training.steps_per_s(),
            energy_j: self.ledger.total_j(),
            energy_basis: self.ledger.basis(),
            modelled_j: self.ledger.modelled_j(),
            power_w: self.ledger.latest_w(),
            kg_co2e: self.ledger.kg_co2e(&self.run),
            remaining_s,
            final_energy_j,
            final_kg_co2e,
        }
    }

    /// The summary of the records so far.
    pub fn summary(&self) -> Summary {
        let run = self.run.clone();
        let mut phases: Vec<_> = self.phases.iter().collect();
        phases.sort_by_key(|(_, phase)| phase.order);
        let outermost = phases
            .iter()
            .filter(|(path, _)| !self.is_inside_another(path));
        let outermost: Vec<_> = outermost
            .filter_map(|(_, phase)| phase.occupied().account)
            .collect();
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
            training: self.main_steps().summary(&self.layers, &self.ledger),
            gradients: self.gradients.clone(),
            memory: self
                .memory
                .as_ref()
                .map(|it| MemorySummary::new(it, self.peak, &self.run().device)),
            inference: None,
            cost: None,
            energy: self.ledger.energy(&self.run, self.duration, &outermost),
            emissions: self.ledger.emissions(&self.run),
            forecast: self.forecasts.summary(
                &self.run,
                self.duration,
                self.end.is_some(),
                self.ledger.total_j(),
            ),
            phases: (phases.into_iter())
                .map(|(path, phase)| phase.summary(path, &self.layers, &self.ledger))
                .collect(),
            findings: self.findings.clone(),
        };
        summary.job = JobSummary::of_rank(&self.run, &summary);
        summary.inference = self
            .inference
            .as_ref()
            .and_then(|it| InferenceSummary::new(it, &summary));
        summary.cost = run
            .tariff
            .map(|tariff| Cost::new(&tariff, &summary, &[&summary]));
        summary.verdict = findings::verdict(&summary);
        summary
    }

    fn main_steps(&self) -> &Tally {
        match self.phases.get(DEFAULT_PHASE) {
            Some(phase) if self.training.count() == 0 => &phase.other,
            _ => &self.training,
        }
    }

    /// Whether a phase's time is also that of a finished stay in an enclosing one.
    fn is_inside_another(&self, path: &str) -> bool {
        let mut enclosing = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        enclosing.any(|outer| {
            self.phases
                .get(outer)
                .is_some_and(PhaseTally::goes_by_stays)
        })
    }

    fn add_step(&mut self, step: &Step) {
        let end = step.start_ns + step.host.unwrap_or(step.parts).total();
        self.duration = self.duration.max(end);
        let phase = phase(&mut self.phases, &step.phase);
        phase.steps.elapsed.add_step(step);
        for interval in step.intervals() {
            phase.steps.charge(&step.phase, interval, &mut self.ledger);
        }
        if step.training {
            self.training.add(step, &mut self.ledger);
            phase.training.add(step, &mut self.ledger);
        } else {
            phase.other.add(step, &mut self.ledger);
        }
    }
}

fn phase<'a>(phases: &'a mut HashMap<Arc<str>, PhaseTally>, path: &Arc<str>) -> &'a mut PhaseTally {
    let order = phases.len();
    phases.entry(path.clone()).or_insert_with(|| PhaseTally {
        order,
        ..PhaseTally::default()
    })
}

impl PhaseTally {
    /// The default phase, and one that a kill left open, have only their steps to go by.
    fn goes_by_stays(&self) -> bool {
        self.visits > 0 && self.stays.elapsed.time >= self.steps.elapsed.time
    }

    fn occupied(&self) -> &Occupied {
        match self.goes_by_stays() {
            true => &self.stays,
            false => &self.steps,
        }
    }

    fn summary(&self, path: &str, layers: &Layers, ledger: &Ledger) -> PhaseSummary {
        let (shown, other_steps) = match self.training.count() {
            0 => (&self.other, 0),
            _ => (&self.training, self.other.count()),
        };
        let split = self
            .loose
            .values()
            .any(|cost| cost.own.backward_ns.is_some());
        let accounts = self.occupied().account.as_slice();
        let mut layers_outside_steps = rows::layers(layers, &self.loose, 1, split.into());
        ledger.share_time(accounts, &mut layers_outside_steps);
        PhaseSummary {
            path: path.to_owned(),
            visits: self.visits,
            duration_s: self.occupied().elapsed.time.as_secs(),
            usage: ledger.usage(accounts),
            steps: shown.summary(layers, ledger),
            other_steps,
            layers_outside_steps,
        }
    }
}
