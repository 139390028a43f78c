//! What one process has shown.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use candle_meter_analysis::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
use candle_meter_record::{
    Basis, Build, Clock, LayerId, RESERVED_KIND, Record, Run, Step, UNOWNED_PATH, find_run_files,
};
use candle_meter_report::{StoredRank, StoredRun};
use serde::{Deserialize, Serialize};

use crate::Error;

/// A longer run is thinned at random.
const MAX_STEPS: usize = 256;

/// The rows that every trial begins with.
pub(crate) const DATA: usize = 0;
pub(crate) const OPTIMIZER: usize = 1;
pub(crate) const OTHER: usize = 2;
pub(crate) const UNOWNED: usize = 3;
const RESERVED: [&str; 4] = [DATA_PATH, OPTIMIZER_PATH, OTHER_PATH, UNOWNED_PATH];

/// One process's layers, and their times in its detailed steps.
#[derive(Clone, Debug)]
pub struct Trial {
    pub(crate) run: Run,
    /// Parents come before their children.
    pub(crate) rows: Vec<Row>,
    /// Each row's own milliseconds, forward and backward. There is at least one step.
    pub(crate) steps: Vec<Vec<[f32; 2]>>,
    /// Whether those steps have a backward pass.
    pub(crate) trains: bool,
    /// The samples and tokens of the step that the counts are of.
    pub(crate) size: [Option<u64>; 2],
    /// Of the sensors that measure, if there are any.
    pub(crate) joules_per_step: Option<f64>,
}

/// A layer without the layers inside it, or a part of the step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) path: String,
    pub(crate) kind: String,
    #[serde(skip)]
    pub(crate) parent: Option<usize>,
    /// These three are of the first training step, and have no noise.
    pub(crate) parameters: u64,
    pub(crate) nodes: u64,
    pub(crate) activation_bytes: u64,
}

impl Row {
    /// What tells another layer from the same one with other code.
    pub(crate) fn outline(&self) -> (&str, &str, u64) {
        (&self.path, &self.kind, self.parameters)
    }

    pub(crate) fn reserved() -> Vec<Self> {
        RESERVED
            .map(|path| Self {
                path: path.into(),
                kind: RESERVED_KIND.into(),
                ..Self::default()
            })
            .into()
    }
}

impl Trial {
    /// Reads a run, or the one run in a folder.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let stored = only_run(path)?;
        let rank = slowest_rank(&stored);
        let (steps, energy) = (&rank.summary.training, &rank.summary.energy);
        let measured_j = energy.total_j.zip(energy.modelled_j).filter(|_| {
            energy
                .components
                .iter()
                .any(|it| it.basis != Basis::Modelled)
        });
        let mut reader = Reader {
            trial: Self {
                run: rank.run.clone(),
                rows: Row::reserved(),
                steps: Vec::new(),
                trains: false,
                size: [None; 2],
                joules_per_step: steps
                    .joules_per_step
                    .zip(measured_j)
                    .map(|(joules, (all, modelled))| joules * (1.0 - modelled / all))
                    .filter(|joules| joules.is_normal()),
            },
            rows: HashMap::from([(LayerId::UNOWNED, UNOWNED)]),
            best: 0,
            has_counts: None,
            stride: 1,
            seen: 0,
            bare_steps: 0,
        };
        rank.replay(&mut |record: &Record| reader.take(record))?;
        Some(reader.trial)
            .filter(|trial| !trial.steps.is_empty())
            .ok_or_else(|| nothing("the run has no detailed step"))
    }

    /// The median time of a row, or of the whole step, in both directions.
    pub(crate) fn median_ms(&self, row: Option<usize>) -> Option<f64> {
        let time = |step: &Vec<[f32; 2]>| {
            let rows = row
                .map_or(Some(&step[..]), |row| step.get(row..=row))
                .unwrap_or_default();
            rows.as_flattened().iter().map(|&ms| f64::from(ms)).sum()
        };
        crate::gate::quantile(self.steps.iter().map(time).collect(), 0.5)
    }

    /// Refuses a `head` whose times would differ for another reason than its code.
    pub(crate) fn check_like(&self, head: &Self) -> Result<(), Error> {
        let mut pairs = circumstances(self).into_iter().zip(circumstances(head));
        match pairs.find(|(base, head)| base != head) {
            Some(((what, base), (_, head))) => Err(Error::Incomparable {
                what,
                base: format!("{base:?}"),
                head: format!("{head:?}"),
            }),
            None => Ok(()),
        }
    }
}

/// Of those that have the first one's layers, the one with the most time in them. The others wait for it.
fn slowest_rank(run: &StoredRun) -> &StoredRank {
    fn layers(rank: &StoredRank) -> impl Iterator<Item = (&str, f64)> {
        let rows = rank.summary.training.layers.iter();
        let own = rows.filter(|row| row.kind != RESERVED_KIND);
        own.map(|row| (&*row.path, row.self_ms))
    }
    let paths = |rank| layers(rank).map(|(path, _)| path).collect::<BTreeSet<_>>();
    let total_ms = |rank| layers(rank).map(|(_, ms)| ms).sum::<f64>();
    let alike = run
        .ranks()
        .iter()
        .rev()
        .filter(|rank| paths(rank) == paths(run.first()));
    let slowest = alike.max_by(|a, b| total_ms(a).total_cmp(&total_ms(b)));
    slowest.unwrap_or(run.first())
}

fn nothing(why: &str) -> Error {
    Error::NothingToJudge(why.to_owned())
}

/// A run that ended in order, or the one such run in a folder.
pub(crate) fn only_run(path: &Path) -> Result<StoredRun, Error> {
    let inner = path
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let runs = inner
        .filter(|inner| inner.is_dir() && find_run_files(inner).is_ok())
        .count();
    if runs > 1 {
        return Err(nothing("it has several runs, and a trial is one meter"));
    }
    if path.is_dir() && find_run_files(path).is_err() {
        return Err(nothing(
            "no run was recorded. The program must start a meter, and leave CANDLE_METER_DIR as it is given",
        ));
    }
    let stored = StoredRun::open(path)?;
    if !stored.summary().complete {
        return Err(nothing("the run is incomplete, as after a panic or a kill"));
    }
    Ok(stored)
}

fn circumstances(Trial { run, trains, .. }: &Trial) -> [(&'static str, String); 7] {
    let Build {
        debug,
        candle_features,
        ..
    } = &run.build;
    let features: Vec<_> = candle_features
        .iter()
        .map(String::as_str)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    [
        (
            "processor",
            run.host.cpu.clone().unwrap_or(run.host.arch.clone()),
        ),
        (
            "device",
            run.device_name.clone().unwrap_or(run.device.clone()),
        ),
        (
            "kind of step",
            if *trains { "training" } else { "evaluation" }.into(),
        ),
        ("number of threads", run.host.threads.to_string()),
        (
            "build profile",
            if *debug { "debug" } else { "release" }.into(),
        ),
        ("set of candle's features", features.join(", ")),
        (
            "clock",
            if run.clock == Clock::Device {
                "device"
            } else {
                "host"
            }
            .into(),
        ),
    ]
}

struct Reader {
    trial: Trial,
    rows: HashMap<LayerId, usize>,
    /// The sort of the steps that are kept. Training goes before evaluation, and all before warm-up.
    best: u8,
    /// Whether the counts are of a training step, if there are any.
    has_counts: Option<bool>,
    stride: usize,
    seen: usize,
    /// Steps with only their totals, of which no folded detail has come.
    bare_steps: u64,
}

impl Reader {
    fn take(&mut self, record: &Record) {
        let rows = &mut self.trial.rows;
        match record {
            Record::Layer(layer) => {
                let parent = layer
                    .parent
                    .and_then(|parent| self.rows.get(&parent).copied());
                let index = *self.rows.entry(layer.id).or_insert_with(|| {
                    rows.push(Row {
                        path: layer.path.clone(),
                        kind: layer.kind.clone(),
                        parent,
                        ..Row::default()
                    });
                    rows.len() - 1
                });
                rows[index].parameters = layer.parameters.unwrap_or(0);
            }
            Record::Step(step) if !step.calls.is_empty() => {
                self.count(step);
                self.time(step);
            }
            Record::Step(_) => self.bare_steps += 1,
            // Without them, a long run would be judged by its start and its slowest steps.
            Record::AggregatedDetail(folded) => {
                let (mean, steps) = (folded.mean_step(), folded.mean_steps().min(self.bare_steps));
                self.bare_steps -= steps;
                (0..steps).for_each(|_| self.time(&mean));
            }
            _ => {}
        }
    }

    fn count(&mut self, step: &Step) {
        if self.has_counts >= Some(step.training) {
            return;
        }
        (self.has_counts, self.trial.size) = (
            Some(step.training),
            [step.values.samples, step.values.tokens],
        );
        for call in &step.calls {
            if let Some((&index, graph)) = self.rows.get(&call.layer).zip(call.graph.as_ref()) {
                let row = &mut self.trial.rows[index];
                row.nodes = row.nodes.saturating_add(graph.nodes);
                row.activation_bytes = row.activation_bytes.saturating_add(graph.activation_bytes);
            }
        }
    }

    fn time(&mut self, step: &Step) {
        let (sort, steps) = (
            2 * u8::from(step.training) + u8::from(!step.warmup),
            &mut self.trial.steps,
        );
        if sort > self.best {
            (self.best, self.stride, self.seen) = (sort, 1, 0);
            steps.clear();
            self.trial.trains = step.training;
        }
        self.seen += usize::from(sort == self.best);
        if sort < self.best || !self.seen.is_multiple_of(self.stride) {
            return;
        }
        let (mut times, parts) = (vec![[0.0; 2]; self.trial.rows.len()], &step.parts);
        for call in &step.calls {
            let [forward, backward] =
                &mut times[self.rows.get(&call.layer).copied().unwrap_or(UNOWNED)];
            *forward += call.own.forward_ns.as_millis() as f32;
            *backward += call.own.backward_ns.unwrap_or_default().as_millis() as f32;
        }
        times[DATA][0] = parts.data_ns.as_millis() as f32;
        times[OPTIMIZER][0] = parts.optimizer_ns.unwrap_or_default().as_millis() as f32;
        let counted: f32 = times.as_flattened().iter().sum();
        times[OTHER][0] = ((parts.total() - parts.meter_ns).as_millis() as f32 - counted).max(0.0);
        steps.push(times);
        if steps.len() > MAX_STEPS {
            // Half go at random, as every other one could be a loop's rhythm.
            fastrand::Rng::with_seed(0).shuffle(steps);
            steps.truncate(MAX_STEPS / 2);
            self.stride = 2 * self.stride + 1;
        }
    }
}
