//! One model on one device: how the time of each of its layers goes with the size of a step.
//!
//! A layer's time has a fixed part, one for its rows and one for pairs of tokens. Steps of several
//! shapes tell these apart. Until they do, the layer's graph and the device's rates decide.

use candle_meter_record::{Nanos, RESERVED_KIND, Run, Step};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::pauses::PeriodicPause;
use super::roster::Roster;
use super::shape::{FIXED, PAIRS, Range, Rows, Shape, Sizes};
use super::work::{Rates, Work};
use crate::least_squares::{Equations, add_scaled, dot};
use crate::{CPU, DATA_PATH, Device, Dtype, Gpus, OPTIMIZER_PATH, OTHER_PATH};

/// The noise of a layer's time in one step, as a part of it.
const NOISE: f64 = 0.1;
/// How far off the graph's split may be: by this much of the layer's time, and half of each part.
const LEAST_DOUBT: f64 = 0.05;
/// The rows before the layers', with how their time is split until more is known.
const PARTS: [(&str, [f64; 3]); 3] = [
    (DATA_PATH, [0.3, 0.7, 0.0]),
    (OPTIMIZER_PATH, [1.0, 0.0, 0.0]),
    (OTHER_PATH, NO_GRAPH),
];
const NO_GRAPH: [f64; 3] = [0.2, 0.8, 0.0];
const MAX_RUN_IDS: usize = 100;

/// What runs must share, beside their model, for one to start the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// `cpu`, or the GPU's product name.
    pub device: String,
    /// For a run on the CPU, its product name and the threads in use.
    pub processor: Option<String>,
}

/// What runs of one model on one device have shown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub identity: Identity,
    /// The GPU, as its driver described it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<Device>,
    /// What tells models of one name apart: their type, and the parameters of their first step.
    pub dtype: Dtype,
    pub first_parameters: u64,
    /// The ids of the latest runs behind it.
    pub runs: Vec<String>,
    pub rows: Vec<Row>,
    /// The detailed steps behind the sums,
    pub steps_seen: u64,
    /// and what they count as, now that some are out of date.
    steps: f64,
    /// The sums of products of their sizes, each step weighted by one over its time squared.
    moments: [Sizes; 5],
    pub range: Option<Range>,
    pub usual: Usual,
    /// `steps_seen` as it was in the file that this came from.
    #[serde(skip)]
    steps_saved: u64,
    /// Whether it has been learnt or asked for since then.
    #[serde(skip)]
    pub is_unsaved: bool,
    /// Seconds for each unit of each size, over all rows.
    #[serde(skip)]
    whole: Sizes,
    #[serde(skip)]
    pub rates: [Rates; 2],
    #[serde(skip, default = "Device::cpu")]
    spec_sheet: Device,
}

/// The latest run as a whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usual {
    /// Of its mean step.
    pub sizes: Sizes,
    /// All its steps' time, over what its detailed steps would have them take.
    pub pace: f64,
    /// How much that pace varied from one stretch to another, as a part of it.
    pub drift: f64,
    pub habits: Vec<PeriodicPause>,
    pub watts: Option<f64>,
    pub total_steps: Option<u64>,
    /// How many of its steps ran at once.
    pub concurrency: Option<f64>,
}

/// A layer without the layers inside it, or a part of the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub path: String,
    pub kind: String,
    pub parameters: u64,
    pub rows: Rows,
    /// In the latest step that called it, whose sizes these are.
    pub work: Work,
    pub sizes: Sizes,
    /// Forward and backward, the sums of its seconds times each size, weighted as the moments are.
    sums: [Sizes; 2],
    #[serde(skip)]
    fitted: [Sizes; 2],
}

impl Row {
    pub(super) fn new(path: &str, kind: &str) -> Self {
        Self {
            path: path.to_owned(),
            kind: kind.to_owned(),
            ..Self::default()
        }
    }

    /// Forward and backward.
    pub fn seconds(&self, sizes: &Sizes) -> [f64; 2] {
        self.fitted.map(|fitted| dot(&fitted, sizes))
    }

    pub fn work_at(&self, sizes: &Sizes) -> Work {
        let growth = |rows: Rows| sizes[rows as usize] / self.sizes[rows as usize].max(1.0);
        self.work.scaled(growth(self.rows), growth(Rows::Positions))
    }

    fn refit(&mut self, moments: &[Sizes; 5], steps: f64, direction: usize, split: [f64; 3]) {
        let terms = [FIXED, self.rows as usize, PAIRS];
        let mut equations = Equations {
            gram: terms.map(|row| terms.map(|column| moments[row][column])),
            right: terms.map(|term| self.sums[direction][term]),
        };
        let whole: f64 = split.iter().sum();
        let guess = std::array::from_fn(|index| split[index] / self.sizes[terms[index]].max(1.0));
        let scale = equations.scale_for(&guess);
        for index in 0..3 {
            let doubt = LEAST_DOUBT + split[index] / whole / 2.0;
            equations.pull(index, scale * guess[index], (NOISE / doubt).powi(2) / steps);
        }
        self.fitted[direction] = Sizes::default();
        for (term, weight) in terms.into_iter().zip(equations.solve()) {
            self.fitted[direction][term] = weight;
        }
    }
}

impl Profile {
    pub(super) fn new(
        identity: Identity,
        card: Option<Device>,
        dtype: Dtype,
        first_parameters: u64,
    ) -> Self {
        let mut profile = Self {
            identity,
            card,
            dtype,
            first_parameters,
            runs: Vec::new(),
            rows: PARTS
                .iter()
                .map(|(path, _)| Row::new(path, RESERVED_KIND))
                .collect(),
            steps_seen: 0,
            steps: 0.0,
            moments: Default::default(),
            range: None,
            usual: Usual::default(),
            steps_saved: 0,
            is_unsaved: false,
            whole: Sizes::default(),
            rates: Default::default(),
            spec_sheet: Device::cpu(),
        };
        profile.settle();
        profile
    }

    pub fn identity_of(run: &Run) -> Identity {
        let is_cpu = run.device == CPU;
        Identity {
            name: run.name.clone(),
            device: run
                .device_name
                .clone()
                .filter(|_| !is_cpu)
                .unwrap_or(run.device.clone()),
            processor: is_cpu.then(|| run.host.processor()),
        }
    }

    pub(super) fn card_of(run: &Run) -> Option<Device> {
        Device::of_driver(run.device_name.as_ref()?, run.device_specs.as_ref()?)
    }

    /// Works out what is not stored.
    pub fn settle(&mut self) {
        self.steps_saved = self.steps_seen;
        let name = &self.identity.device;
        self.spec_sheet = (Gpus::default().find(name).ok())
            .or_else(|| self.card.clone())
            .unwrap_or_else(|| Device::unknown_gpu(name));
        self.rates =
            [0, 1].map(|direction| Rates::of_spec_sheet(&self.spec_sheet, self.dtype, direction));
        // The rates and the rows each rest on the other.
        (0..3).for_each(|_| self.refit());
    }

    pub fn is_of_the_model_of(&self, other: &Self) -> bool {
        (&self.identity.name, self.first_parameters)
            == (&other.identity.name, other.first_parameters)
    }

    pub fn continues(&self, other: &Self) -> bool {
        self.is_of_the_model_of(other)
            && (&self.identity, self.dtype) == (&other.identity, other.dtype)
    }

    pub(super) fn add_runs(&mut self, ids: impl IntoIterator<Item = String>) {
        self.runs.extend(ids);
        self.runs
            .drain(..self.runs.len().saturating_sub(MAX_RUN_IDS));
    }

    pub fn parameters(&self) -> u64 {
        self.rows
            .iter()
            .map(|row| row.parameters)
            .fold(0, u64::saturating_add)
    }

    /// Of a step, or of several whose sizes are summed. `None` before anything is learnt.
    pub fn seconds(&self, sizes: &Sizes) -> Option<f64> {
        Some(dot(&self.whole, sizes)).filter(|seconds| seconds.is_normal())
    }

    /// Notes the work of each row that a detailed step has.
    pub(super) fn survey(&mut self, step: &Step, shape: Shape, roster: &mut Roster) {
        let mut is_seen = Vec::new();
        for call in &step.calls {
            let Some((index, layer)) = roster.find(call.layer, &mut self.rows) else {
                continue;
            };
            is_seen.resize(self.rows.len(), false);
            let row = &mut self.rows[index];
            if !std::mem::replace(&mut is_seen[index], true) {
                (row.work, row.sizes) = (Work::default(), shape.sizes());
                row.parameters = layer.parameters.unwrap_or(0);
            }
            if let Some(graph) = &call.graph {
                row.work.add(graph, &layer.parameter_shapes, shape);
                row.rows = Rows::of(&graph.shape, shape);
            }
        }
        for row in self.rows.iter_mut().take(PARTS.len()) {
            row.sizes = shape.sizes();
        }
    }

    /// Each row's seconds in a detailed step, forward and backward.
    pub(super) fn times(&mut self, step: &Step, roster: &mut Roster) -> Vec<[f64; 2]> {
        let mut times = vec![[0.0; 2]; self.rows.len()];
        for call in &step.calls {
            if let Some((index, _)) = roster.find(call.layer, &mut self.rows) {
                times.resize(self.rows.len(), [0.0; 2]);
                times[index][0] += call.own.forward_ns.as_secs();
                times[index][1] += call.own.backward_ns.unwrap_or_default().as_secs();
            }
        }
        let parts = &step.parts;
        let [data, optimizer, meter] = [
            Some(parts.data_ns),
            parts.optimizer_ns,
            Some(parts.meter_ns),
        ]
        .map(|time| time.map_or(0.0, Nanos::as_secs));
        let other = parts.total().as_secs()
            - data
            - optimizer
            - meter
            - times.as_flattened().iter().sum::<f64>();
        for (time, seconds) in times.iter_mut().zip([data, optimizer, other.max(0.0)]) {
            *time = [seconds, 0.0];
        }
        times
    }

    /// Learns so many detailed `steps` like this, which were expected to take about `seconds` each.
    pub(super) fn learn(&mut self, steps: u64, sizes: Sizes, times: &[[f64; 2]], seconds: f64) {
        let weight = steps as f64 * seconds.powi(-2);
        for (sums, size) in self.moments.iter_mut().zip(sizes) {
            add_scaled(sums, &sizes, weight * size);
        }
        for (row, times) in self.rows.iter_mut().zip(times) {
            row.sums
                .iter_mut()
                .zip(times)
                .for_each(|(sums, time)| add_scaled(sums, &sizes, weight * time));
        }
        (self.steps, self.steps_seen) = (
            self.steps + steps as f64,
            self.steps_seen.saturating_add(steps),
        );
        self.range = Some(Range::with(self.range, sizes));
        self.refit();
    }

    /// Has all that it has learnt count as at most so many steps, with each row's times multiplied.
    pub(super) fn age(&mut self, steps: f64, factor: impl Fn(usize) -> f64) {
        let kept = (steps / self.steps).min(1.0);
        self.moments
            .as_flattened_mut()
            .iter_mut()
            .for_each(|sum| *sum *= kept);
        for (index, row) in self.rows.iter_mut().enumerate() {
            row.sums
                .as_flattened_mut()
                .iter_mut()
                .for_each(|sum| *sum *= kept * factor(index));
        }
        self.steps *= kept;
        self.refit();
    }

    /// Joins this to the `saved` profile of its model, which other runs may have added to since
    /// this one was read.
    pub fn merged_with(mut self, saved: Self) -> Self {
        let is_changed = saved.steps_seen != self.steps_saved;
        let mut runs = std::mem::replace(&mut self.runs, saved.runs.clone());
        runs.retain(|id| !saved.runs.contains(id));
        if is_changed && runs.is_empty() {
            return saved;
        }
        self.add_runs(runs);
        if is_changed {
            self.add_sums(saved);
        }
        self
    }

    /// What both inherited then has twice its weight, but counts as few steps anyway.
    fn add_sums(&mut self, other: Self) {
        let before_s = self.seconds(&self.usual.sizes);
        let paths = self.rows.iter().map(|row| row.path.clone());
        let mut places: FxHashMap<_, usize> = paths.zip(0..).collect();
        for row in other.rows {
            let Some(place) = places.remove(&row.path) else {
                self.rows.push(row);
                continue;
            };
            for (sums, more) in self.rows[place].sums.iter_mut().zip(&row.sums) {
                add_scaled(sums, more, 1.0);
            }
        }
        for (sums, more) in self.moments.iter_mut().zip(&other.moments) {
            add_scaled(sums, more, 1.0);
        }
        for sizes in other
            .range
            .iter()
            .flat_map(|range| [range.least, range.most])
        {
            self.range = Some(Range::with(self.range, sizes));
        }
        self.steps += other.steps;
        self.steps_seen = (self.steps_seen - self.steps_saved).saturating_add(other.steps_seen);
        self.settle();
        // The latest run's mean step stays as long as it was.
        if let Some((before_s, after_s)) = before_s.zip(self.seconds(&self.usual.sizes)) {
            self.usual.pace *= before_s / after_s;
        }
    }

    fn refit(&mut self) {
        if self.steps <= 0.0 {
            return;
        }
        self.whole = Sizes::default();
        for direction in 0..2 {
            for (index, row) in self.rows.iter_mut().enumerate() {
                let split = Some(self.rates[direction].split(&row.work))
                    .filter(|split| split.iter().sum::<f64>() > 0.0);
                let split = PARTS
                    .get(index)
                    .map(|(_, split)| *split)
                    .or(split)
                    .unwrap_or(NO_GRAPH);
                row.refit(&self.moments, self.steps, direction, split);
                add_scaled(&mut self.whole, &row.fitted[direction], 1.0);
            }
            let layers = self
                .rows
                .iter()
                .map(|row| (&row.work, row.seconds(&row.sizes)[direction]));
            self.rates[direction] =
                Rates::of_spec_sheet(&self.spec_sheet, self.dtype, direction).fitted_to(layers);
        }
    }
}
