//! A trial for the gate: one process's run, reduced to its layers, their counts, and their times in
//! a sample of its detailed steps.

mod inferred;
mod operators;
mod peak;
mod row;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use candle_meter_analysis::Summary;
use candle_meter_record::{
    Basis, Clock, Graph, Layer, LayerId, OperatorSums, RESERVED_KIND, Record, Run, Step,
    find_run_files,
};
use candle_meter_report::{StoredRank, StoredRun};

pub(crate) use self::inferred::marked_rows;
use self::operators::OperatorSample;
pub(crate) use self::operators::{OperatorTimes, adds_up};
pub(crate) use self::peak::PassPeak;
pub(crate) use self::row::{DATA, OPTIMIZER, OTHER, Row, UNOWNED};
use crate::Error;
use crate::statistics::median;

/// A run with more detailed steps is downsampled at random.
const MAX_STEPS: usize = 256;
/// A trial is represented by this quantile of its steps' times. Noise only adds time, so the fast
/// steps say the most about the code.
pub(crate) const TIME_QUANTILE: f64 = 0.2;

/// Each row's own `[forward, backward]` milliseconds in one step.
pub(crate) type StepTimes = Vec<[f32; 2]>;

/// One process's layers, and their times in its detailed steps.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub(crate) run: Run,
    /// Parents come before their children.
    pub(crate) rows: Vec<Row>,
    /// A trial that was read from a run has at least one step.
    pub(crate) steps: Vec<StepTimes>,
    /// Empty if the run has no operators.
    pub(crate) operators: Vec<OperatorTimes>,
    /// Whether those steps have a backward pass.
    pub(crate) is_training: bool,
    /// The `[samples, tokens]` of the step that the rows' counts come from.
    pub(crate) step_size: [Option<u64>; 2],
    /// The energy of a step, without what is only modelled.
    pub(crate) joules_per_step: Option<f64>,
    /// The peak of all training steps, as the report has it.
    pub(crate) peak_bytes: Option<u64>,
    /// That of the first training step's pass.
    pub(crate) pass_peak: Option<PassPeak>,
}

impl Trial {
    /// Reads a run, or the only run in a folder.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let stored = open_single_run(path)?;
        let rank = slowest_rank(&stored);
        let mut reader = Reader::default();
        reader.trial.run = rank.run.clone();
        reader.trial.rows = Row::reserved();
        reader.trial.joules_per_step = measured_joules_per_step(&rank.summary);
        reader.trial.peak_bytes =
            (rank.summary.memory.as_ref()).map(|memory| memory.training_peak_bytes);
        reader.row_indices.insert(LayerId::UNOWNED, UNOWNED);
        rank.replay(&mut |record: &Record| reader.add(record))?;
        reader.trial.operators = reader.operators.times(&reader.row_indices, TIME_QUANTILE);
        match reader.trial.steps.is_empty() {
            true => Err(Error::unusable_run("the run has no detailed step")),
            false => Ok(reader.trial),
        }
    }

    /// Whether the meter read the run's operators, without which it infers no layers.
    pub(crate) fn has_operators(&self) -> bool {
        let shows_them = |row: &Row| row.is_inferred() || !row.nodes_by_operator.is_empty();
        self.rows.iter().any(shows_them)
    }

    /// The median of forward plus backward time, for one row or else for the whole step.
    pub(crate) fn median_ms(&self, row: Option<usize>) -> Option<f64> {
        median(self.steps.iter().map(|step| {
            let rows = match row {
                Some(row) => step.get(row..=row).unwrap_or_default(),
                None => step,
            };
            rows.as_flattened().iter().map(|&ms| f64::from(ms)).sum()
        }))
    }

    /// Fails if the times of `head` would differ for a reason other than its code.
    pub(crate) fn require_comparable(&self, head: &Self) -> Result<(), Error> {
        for ((what, base), (_, head)) in self.conditions().into_iter().zip(head.conditions()) {
            if base != head {
                return Err(Error::Incomparable { what, base, head });
            }
        }
        Ok(())
    }

    /// The name and value of everything but the code that affects times.
    fn conditions(&self) -> [(&'static str, String); 7] {
        let (run, host, build) = (&self.run, &self.run.host, &self.run.build);
        let either = |condition: bool, yes: &str, no| if condition { yes } else { no }.to_owned();
        let device = run.device_name.as_ref().unwrap_or(&run.device);
        let step_kind = either(self.is_training, "training", "evaluation");
        let clock = either(run.clock == Clock::Device, "device", "host");
        let mut features = build.candle_features.clone();
        features.sort();
        features.dedup();
        [
            ("processor", host.cpu.as_ref().unwrap_or(&host.arch).clone()),
            ("device", device.clone()),
            ("kind of step", step_kind),
            ("number of threads", host.threads.to_string()),
            ("build profile", either(build.debug, "debug", "release")),
            ("set of candle's features", features.join(", ")),
            ("clock", clock),
        ]
    }
}

/// Opens a run that ended normally, or the only run in a folder.
pub(crate) fn open_single_run(path: &Path) -> Result<StoredRun, Error> {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let is_run = |path: &Path| path.is_dir() && find_run_files(path).is_ok();
    if entries.filter(|entry| is_run(&entry.path())).count() > 1 {
        let problem = "there are several runs, but a trial must start exactly one meter";
        return Err(Error::unusable_run(problem));
    }
    if path.is_dir() && !is_run(path) {
        return Err(Error::unusable_run(
            "no run was recorded. The program must start a meter, and must not override CANDLE_METER_DIR",
        ));
    }
    let stored = StoredRun::open(path)?;
    if !stored.summary().complete {
        let problem = "the run is incomplete: the program may have panicked or been killed";
        return Err(Error::unusable_run(problem));
    }
    Ok(stored)
}

/// The rank that the others wait for: the one with the most time in its layers, among those that
/// have the same layers as the first.
fn slowest_rank(run: &StoredRun) -> &StoredRank {
    fn layers(rank: &StoredRank) -> impl Iterator<Item = (&str, f64)> {
        let rows = rank.summary.training.layers.iter();
        let layers = rows.filter(|row| row.kind != RESERVED_KIND);
        layers.map(|row| (&*row.path, row.self_ms))
    }
    let paths = |rank| -> BTreeSet<_> { layers(rank).map(|(path, _)| path).collect() };
    let total_ms = |rank| layers(rank).map(|(_, ms)| ms).sum::<f64>();
    let ranks = run.ranks().iter().rev();
    let alike = ranks.filter(|rank| paths(rank) == paths(run.first()));
    let slowest = alike.max_by(|a, b| total_ms(a).total_cmp(&total_ms(b)));
    slowest.unwrap_or(run.first())
}

/// The part of a training step's energy that sensors measured, if any did.
fn measured_joules_per_step(summary: &Summary) -> Option<f64> {
    let energy = &summary.energy;
    let mut components = energy.components.iter();
    let is_measured = components.any(|component| component.basis != Basis::Modelled);
    let joules = summary.training.joules_per_step? * (1.0 - energy.modelled_j? / energy.total_j?);
    (is_measured && joules.is_normal()).then_some(joules)
}

/// Builds a [`Trial`] from a run's records.
#[derive(Default)]
struct Reader {
    trial: Trial,
    row_indices: HashMap<LayerId, usize>,
    /// The graphs that came before the first training step.
    graphs: HashMap<u32, Graph>,
    operators: OperatorSample,
    /// Whether the rows' counts come from a training step, once there are counts.
    counted_training: Option<bool>,
    /// Only steps of the highest priority so far are kept: training ranks above evaluation, and
    /// within each a normal step ranks above warm-up.
    priority: u8,
    /// The steps of that priority so far.
    steps_seen: usize,
    /// How many steps are skipped for each one that is kept.
    skipped_per_step: usize,
    /// The steps that have only totals, and that no aggregated detail has covered yet.
    steps_without_detail: u64,
}

impl Reader {
    fn add(&mut self, record: &Record) {
        match record {
            Record::Layer(layer) => self.add_layer(layer),
            Record::Graph(graph) if self.counted_training != Some(true) => {
                self.graphs.insert(graph.id, graph.clone());
            }
            Record::Memory(account) if self.counted_training != Some(true) => {
                self.trial.pass_peak = PassPeak::of(account);
            }
            Record::Step(step) if !step.calls.is_empty() => {
                self.add_counts(step);
                self.add_times(step, step.operators.as_ref().map(|all| &all.sums));
            }
            Record::Step(_) => self.steps_without_detail += 1,
            // Without these, a long run would be represented by its start and its slowest steps.
            Record::AggregatedDetail(detail) => {
                let mean = detail.mean_step();
                let steps = detail.mean_steps().min(self.steps_without_detail);
                self.steps_without_detail -= steps;
                (0..steps).for_each(|_| self.add_times(&mean, Some(&detail.sums.operators)));
            }
            _ => {}
        }
    }

    fn add_layer(&mut self, layer: &Layer) {
        let rows = &mut self.trial.rows;
        let parent = (layer.parent).and_then(|id| self.row_indices.get(&id).copied());
        let inferred_in = layer.inferred.then(|| parent.unwrap_or(UNOWNED));
        let index = *self.row_indices.entry(layer.id).or_insert_with(|| {
            rows.push(Row {
                path: layer.path.clone(),
                kind: layer.kind.clone(),
                parent: inferred_in.or(parent),
                inferred_in: inferred_in.map(|parent| rows[parent].path.clone()),
                ..Row::default()
            });
            rows.len() - 1
        });
        rows[index].parameters = layer.parameters.unwrap_or(0);
    }

    /// Takes the counts from the first step, and again from the first training step.
    fn add_counts(&mut self, step: &Step) {
        if self.counted_training >= Some(step.training) {
            return;
        }
        self.counted_training = Some(step.training);
        self.trial.step_size = [step.values.samples, step.values.tokens];
        for call in &step.calls {
            if let (Some(&index), Some(graph)) = (self.row_indices.get(&call.layer), &call.graph) {
                let row = &mut self.trial.rows[index];
                row.nodes = row.nodes.saturating_add(graph.nodes);
                row.activation_bytes = row.activation_bytes.saturating_add(graph.retained());
                row.result_bytes = row.result_bytes.saturating_add(graph.activation_bytes);
            }
        }
        if let Some(all) = &step.operators {
            operators::add_counts(&mut self.trial.rows, &self.row_indices, all, &self.graphs);
        }
    }

    fn add_times(&mut self, step: &Step, operators: Option<&OperatorSums>) {
        let priority = 2 * u8::from(step.training) + u8::from(!step.warmup);
        if priority < self.priority {
            return;
        }
        if priority > self.priority {
            (self.priority, self.steps_seen, self.skipped_per_step) = (priority, 0, 0);
            self.trial.steps.clear();
            self.operators = OperatorSample::default();
            self.trial.is_training = step.training;
        }
        if let Some(sums) = operators {
            self.operators.add(sums);
        }
        self.steps_seen += 1;
        let stride = self.skipped_per_step + 1;
        if !self.steps_seen.is_multiple_of(stride) {
            return;
        }
        let times = self.times_of(step);
        self.trial.steps.push(times);
        if self.trial.steps.len() > MAX_STEPS {
            // Half are dropped at random, and the stride stays odd, because taking every other step
            // could coincide with a pattern in the training loop.
            fastrand::Rng::with_seed(0).shuffle(&mut self.trial.steps);
            self.trial.steps.truncate(MAX_STEPS / 2);
            self.skipped_per_step = 2 * stride;
        }
    }

    fn times_of(&self, step: &Step) -> StepTimes {
        let (mut times, parts) = (vec![[0.0; 2]; self.trial.rows.len()], &step.parts);
        for call in &step.calls {
            let index = self.row_indices.get(&call.layer).unwrap_or(&UNOWNED);
            let [forward, backward] = &mut times[*index];
            *forward += call.own.forward_ns.as_millis() as f32;
            *backward += call.own.backward_ns.unwrap_or_default().as_millis() as f32;
        }
        times[DATA][0] = parts.data_ns.as_millis() as f32;
        times[OPTIMIZER][0] = parts.optimizer_ns.unwrap_or_default().as_millis() as f32;
        let counted: f32 = times.as_flattened().iter().sum();
        times[OTHER][0] = ((parts.total() - parts.meter_ns).as_millis() as f32 - counted).max(0.0);
        times
    }
}
