//! A profile: how the time of each layer of one model, on one device, depends on the size of a
//! step. It is learnt from detailed steps, and saved between runs.

use std::sync::Arc;

use candle_meter_record::{Memory, Nanos, RESERVED_KIND, Run, SecondShape, Step};
use serde::{Deserialize, Serialize};

use super::graph_samples::{DetailedStep, GraphSamples};
use super::layer_index::LayerIndex;
use super::layer_profile::LayerProfile;
use super::pauses::PeriodicPause;
use super::shape::{RowScaling, Shape, SizeRange, Sizes};
use super::step_cost::ReferenceCosts;
use super::totals::Totals;
use crate::cost_model::{Cpu, PageFaults};
use crate::least_squares::dot;
use crate::{CPU, DATA_PATH, Device, Dtype, Gpus, OPTIMIZER_PATH, OTHER_PATH};

/// The rows that come before the layers, each with the initial split of its time: constant, per row
/// and per token pair.
pub(super) const RESERVED_ROWS: [(&str, [f64; 3]); 3] = [
    (DATA_PATH, [0.3, 0.7, 0.0]),
    (OPTIMIZER_PATH, [1.0, 0.0, 0.0]),
    (OTHER_PATH, DEFAULT_SPLIT),
];
/// The initial split of a row that has no graph.
pub(super) const DEFAULT_SPLIT: [f64; 3] = [0.2, 0.8, 0.0];
const MAX_RUN_IDS: usize = 100;
const MAX_EARLIER_STEPS: usize = 8;

/// What two runs of a model must have in common for one's profile to apply to the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProfileKey {
    /// The run's name.
    pub name: String,
    /// `cpu`, or the GPU's product name.
    pub device: String,
    /// For a run on the CPU, its product name and the threads in use.
    pub processor: Option<String>,
}

/// What has been learnt from the runs of one model on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    /// The name and device that it applies to.
    pub identity: ProfileKey,
    /// The GPU, as its driver described it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "card")]
    pub gpu: Option<Device>,
    /// The process, if it ran on a CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// The narrowest floating-point type in the model's first step.
    pub dtype: Dtype,
    /// The parameters in that step. With `dtype`, this tells models of the same name apart.
    pub(super) first_parameters: u64,
    /// The ids of the latest runs that it has learnt from.
    pub runs: Vec<String>,
    /// The parts of a step that are no layer, and then each layer.
    pub rows: Vec<LayerProfile>,
    /// Its graphs, and the times of their operators.
    #[serde(default)]
    pub samples: GraphSamples,
    /// How many detailed steps it has learnt from.
    pub steps_seen: u64,
    /// Their effective number, after older steps have been given less weight.
    pub(super) steps: f64,
    /// The sums of the products of their sizes, with each step weighted by 1 / time².
    pub(super) moments: [Sizes; 5],
    /// The range of the sizes of those steps.
    pub range: Option<SizeRange>,
    /// The figures of the latest run as a whole.
    #[serde(rename = "usual")]
    pub latest_run: LatestRun,
    /// The mean steps of earlier runs, in other shapes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_steps: Vec<MeanStep>,
    /// The value of `steps_seen` in the file that this was read from.
    #[serde(skip)]
    pub(super) steps_saved: u64,
    /// Whether it has been updated or promoted since it was read.
    #[serde(skip)]
    pub(super) is_unsaved: bool,
    /// The seconds per unit of each size, summed over all rows.
    #[serde(skip)]
    pub(super) whole: Sizes,
    /// It is made again whenever the graphs change.
    #[serde(skip)]
    pub(super) reference_costs: Option<Arc<ReferenceCosts>>,
}

/// The figures of a profile's latest run as a whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LatestRun {
    /// The sizes of its mean step.
    pub sizes: Sizes,
    /// The actual time of all its steps, divided by the time that the profile predicts for them.
    #[serde(rename = "pace")]
    pub time_factor: f64,
    /// The relative standard deviation of `pace` over the run.
    pub drift: f64,
    /// The pauses that recurred between its steps.
    #[serde(rename = "habits")]
    pub pauses: Vec<PeriodicPause>,
    /// Its recent mean power.
    pub watts: Option<f64>,
    /// Its planned or actual number of steps.
    pub total_steps: Option<u64>,
    /// How many of its steps ran at once.
    pub concurrency: Option<f64>,
    /// The account of its memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Arc<Memory>>,
    /// Its page faults, if it counted them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page_faults: Option<PageFaults>,
}

/// The mean step of one run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MeanStep {
    /// Its sizes.
    pub sizes: Sizes,
    /// What it added to the run's time.
    pub seconds: f64,
    /// The run's recent mean power.
    pub watts: Option<f64>,
}

impl Profile {
    /// The profile of a model that is not yet known.
    pub(super) fn new(run: &Run) -> Self {
        let driver = run.device_name.as_ref().zip(run.device_specs.as_ref());
        Self {
            identity: Self::key_of(run),
            gpu: driver.and_then(|(name, specs)| Device::of_driver(name, specs)),
            cpu: (run.device == CPU).then(|| Cpu::of_run(run)),
            dtype: Dtype::F32,
            first_parameters: 0,
            samples: GraphSamples::default(),
            runs: Vec::new(),
            rows: RESERVED_ROWS
                .iter()
                .map(|(path, _)| LayerProfile::new(path, RESERVED_KIND))
                .collect(),
            steps_seen: 0,
            steps: 0.0,
            moments: Default::default(),
            range: None,
            latest_run: LatestRun::default(),
            earlier_steps: Vec::new(),
            steps_saved: 0,
            is_unsaved: false,
            whole: Sizes::default(),
            reference_costs: None,
        }
    }

    pub(super) fn key_of(run: &Run) -> ProfileKey {
        let is_cpu = run.device == CPU;
        let gpu_name = run.device_name.clone().filter(|_| !is_cpu);
        ProfileKey {
            name: run.name.clone(),
            device: gpu_name.unwrap_or(run.device.clone()),
            processor: is_cpu.then(|| run.host.processor()),
        }
    }

    /// Its device's spec sheet: the built-in one, or else the driver's, or else round figures.
    pub fn spec_sheet(&self) -> Device {
        let name = &self.identity.device;
        let sheet = Gpus::default().find(name).ok().or_else(|| self.gpu.clone());
        sheet.unwrap_or_else(|| Device::unknown_gpu(name))
    }

    /// How many of the latest run's steps ran at once. Each adds only a part of its time to the run.
    pub fn concurrency(&self) -> f64 {
        self.latest_run.concurrency.unwrap_or(1.0).max(1.0)
    }

    /// That of the latest run.
    pub fn mean_step(&self) -> Option<MeanStep> {
        let LatestRun {
            sizes,
            time_factor,
            watts,
            ..
        } = self.latest_run;
        let seconds = self.seconds(&sizes)? * time_factor / self.concurrency();
        seconds.is_normal().then_some(MeanStep {
            sizes,
            seconds,
            watts,
        })
    }

    /// Keeps the latest run's mean step, before another run replaces it.
    pub(super) fn remember_mean_step(&mut self) {
        if let Some(step) = self.mean_step() {
            let earlier = &mut self.earlier_steps;
            earlier.retain(|other| other.sizes != step.sizes);
            earlier.push(step);
            earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER_STEPS));
        }
    }

    /// Whether both are profiles of the same model, on any device and in any type.
    pub fn is_same_model(&self, other: &Self) -> bool {
        (&self.identity.name, self.first_parameters)
            == (&other.identity.name, other.first_parameters)
    }

    /// Whether both have the same model, device and type, so that one can continue the other.
    pub(super) fn is_same_setup(&self, other: &Self) -> bool {
        self.is_same_model(other) && (&self.identity, self.dtype) == (&other.identity, other.dtype)
    }

    pub(super) fn add_runs(&mut self, ids: impl IntoIterator<Item = String>) {
        self.runs.extend(ids);
        self.runs
            .drain(..self.runs.len().saturating_sub(MAX_RUN_IDS));
    }

    /// A graph of the model in another shape than that of the `account`'s pass.
    pub fn second_shape(&self, account: &Memory) -> Option<SecondShape<'_>> {
        let (batch, seq) = (account.batch()? as f64, account.sequence().unwrap_or(1.0));
        let other = self
            .samples
            .other_than(Shape { batch, seq })
            .filter(|_| account.passes.is_none_or(|passes| passes == 1))?;
        let factors = [other.shape.batch / batch, other.shape.seq / seq];
        Some(SecondShape {
            graph: other.graphs.first()?,
            factors,
        })
    }

    /// The number of the model's parameters.
    pub fn parameters(&self) -> u64 {
        self.rows
            .iter()
            .map(|row| row.parameters)
            .fold(0, u64::saturating_add)
    }

    /// The predicted time of a step, or of several whose sizes are summed. `None` until something
    /// has been learnt.
    pub fn seconds(&self, sizes: &Sizes) -> Option<f64> {
        Some(dot(&self.whole, sizes)).filter(|seconds| seconds.is_normal())
    }

    /// Updates the totals of each row that a detailed step called.
    pub(super) fn update_totals(
        &mut self,
        step: &Step,
        shape: Shape,
        layer_index: &mut LayerIndex,
    ) {
        let mut is_seen = Vec::new();
        for call in &step.calls {
            let Some((index, layer)) = layer_index.find(call.layer, &mut self.rows) else {
                continue;
            };
            is_seen.resize(self.rows.len(), false);
            let row = &mut self.rows[index];
            if !std::mem::replace(&mut is_seen[index], true) {
                (row.totals, row.sizes) = (Totals::default(), shape.sizes());
                row.parameters = layer.parameters.unwrap_or(0);
            }
            if let Some(graph) = &call.graph {
                row.totals.add(graph, &layer.parameter_shapes);
                row.rows = RowScaling::of(&graph.shape, shape);
            }
        }
        for row in self.rows.iter_mut().take(RESERVED_ROWS.len()) {
            row.sizes = shape.sizes();
        }
        if self.samples.main().is_none() {
            self.reference_costs = None;
        }
    }

    /// Adds the times of a detailed step's operators.
    pub(super) fn learn_operators(
        &mut self,
        step: &DetailedStep<'_>,
        layer_index: &mut LayerIndex,
    ) {
        let row_of = |layer| Some(layer_index.find(layer, &mut self.rows)?.0);
        if self.samples.add(step, row_of) {
            self.reference_costs = None;
        }
    }

    /// Each row's seconds in a detailed step, forward and backward.
    pub(super) fn times(&mut self, step: &Step, layer_index: &mut LayerIndex) -> Vec<[f64; 2]> {
        let mut times = vec![[0.0; 2]; self.rows.len()];
        for call in &step.calls {
            if let Some((index, _)) = layer_index.find(call.layer, &mut self.rows) {
                times.resize(self.rows.len(), [0.0; 2]);
                times[index][0] += call.own.forward_ns.as_secs();
                times[index][1] += call.own.backward_ns.unwrap_or_default().as_secs();
            }
        }
        let parts = &step.parts;
        let optimizer = parts.optimizer_ns.unwrap_or_default();
        let [data, optimizer, meter] =
            [parts.data_ns, optimizer, parts.meter_ns].map(Nanos::as_secs);
        let layers: f64 = times.as_flattened().iter().sum();
        let other = parts.total().as_secs() - data - optimizer - meter - layers;
        for (time, seconds) in times.iter_mut().zip([data, optimizer, other.max(0.0)]) {
            *time = [seconds, 0.0];
        }
        times
    }

    /// Merges this with the `saved` profile of its model, which other runs may have updated since
    /// this one was read.
    pub(super) fn merged_with(mut self, saved: Self) -> Self {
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
}
