use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use candle_meter_record::{
    DEFAULT_PHASE, End, Finding, Nanos, ReadError, Record, Run, RunReader, Sink, Step,
    find_run_file,
};

use crate::rows::{self, Costs, Layers};
use crate::tally::Tally;
use crate::{PhaseSummary, Summary};

/// Summarises a stored run: a run file, a run folder, or the newest in a folder of runs.
pub fn summarize(run: &Path) -> Result<Summary, ReadError> {
    let mut summarizer = Summarizer::default();
    RunReader::open(&find_run_file(run)?)?.replay(&mut summarizer)?;
    Ok(summarizer.summary())
}

/// Folds records into a [`Summary`].
#[derive(Default)]
pub struct Summarizer {
    run: Run,
    end: Option<End>,
    duration: Nanos,
    dropped: u64,
    stray_layer_calls: u64,
    layers: Layers,
    training: Tally,
    phases: HashMap<Arc<str>, PhaseTally>,
    findings: Vec<Finding>,
}

#[derive(Default)]
struct PhaseTally {
    order: usize,
    visits: u64,
    duration: Nanos,
    training: Tally,
    other: Tally,
    loose: Costs,
}

impl Sink for Summarizer {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Run(run) => self.run = run.clone(),
            Record::Layer(layer) => drop(self.layers.insert(layer.id, layer.clone())),
            Record::Step(step) => self.add_step(step),
            Record::LooseLayers(loose) => {
                let costs = &mut self.phase(&loose.phase).loose;
                for &(layer, cost) in &loose.costs {
                    *costs.entry(layer).or_default() += cost;
                }
            }
            Record::Phase(stay) => {
                self.duration = self.duration.max(stay.start_ns + stay.duration_ns);
                let phase = self.phase(&stay.path);
                phase.visits += 1;
                phase.duration += stay.duration_ns;
            }
            Record::Finding(finding) => self.findings.push(finding.clone()),
            Record::Dropped(gap) => {
                self.dropped = self.dropped.saturating_add(gap.steps);
                self.stray_layer_calls = self.stray_layer_calls.saturating_add(gap.layer_calls);
            }
            Record::End(end) => (self.end, self.duration) = (Some(*end), end.duration_ns),
        }
    }
}

impl Summarizer {
    /// The summary of the records so far.
    pub fn summary(&self) -> Summary {
        let run = self.run.clone();
        let training = match self.phases.get(DEFAULT_PHASE) {
            Some(phase) if self.training.count() == 0 => &phase.other,
            _ => &self.training,
        };
        let mut phases: Vec<_> = self.phases.iter().collect();
        phases.sort_by_key(|(_, phase)| phase.order);
        Summary {
            format_version: run.format_version,
            name: run.name,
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
            dropped: self.dropped,
            stray_layer_calls: self.stray_layer_calls,
            training: training.summary(&self.layers),
            phases: (phases.into_iter())
                .map(|(path, phase)| phase.summary(path, &self.layers))
                .collect(),
            findings: self.findings.clone(),
        }
    }

    fn add_step(&mut self, step: &Step) {
        let end = step.start_ns + step.host.unwrap_or(step.parts).total();
        self.duration = self.duration.max(end);
        if step.training {
            self.training.add(step);
            self.phase(&step.phase).training.add(step);
        } else {
            self.phase(&step.phase).other.add(step);
        }
    }

    fn phase(&mut self, path: &Arc<str>) -> &mut PhaseTally {
        let order = self.phases.len();
        self.phases
            .entry(path.clone())
            .or_insert_with(|| PhaseTally {
                order,
                ..PhaseTally::default()
            })
    }
}

impl PhaseTally {
    fn summary(&self, path: &str, layers: &Layers) -> PhaseSummary {
        let (shown, other_steps) = match self.training.count() {
            0 => (&self.other, 0),
            _ => (&self.training, self.other.count()),
        };
        let split = self
            .loose
            .values()
            .any(|cost| cost.own.backward_ns.is_some());
        PhaseSummary {
            path: path.to_owned(),
            visits: self.visits,
            // The default phase, and one that a kill left open, have only their steps to go by.
            duration_s: (self.duration.max(self.training.time() + self.other.time())).as_secs(),
            steps: shown.summary(layers),
            other_steps,
            layers_outside_steps: rows::layers(layers, &self.loose, 1, split.into()),
        }
    }
}
