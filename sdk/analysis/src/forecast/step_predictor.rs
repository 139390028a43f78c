//! Predicts the time of each training step, scores that prediction, and only then learns from the
//! step. It also tells one-off stalls from lasting slowdowns.

use std::collections::VecDeque;

use candle_meter_record::{
    AggregatedDetail, Estimate, Finding, FindingCode, Graph, Layer, Memory, Run, Runtime, Score,
    Step, sort,
};
use rustc_hash::FxHashMap;

use super::change_detector::{ChangeDetector, StepSums};
use super::graph_samples::DetailedStep;
use super::layer_index::LayerIndex;
use super::profile::{LatestRun, Profile};
use super::shape::{Shape, Sizes, TOKENS};
use super::slow_start::SlowStart;
use crate::cost_model::PageFaults;
use crate::least_squares::{add_scaled, dot};
use crate::{Dtype, cell, spread};

/// The half-width of a normal distribution's 90% interval, in standard deviations.
pub const Z_90: f64 = 1.645;
/// A step's prediction interval is based on this many earlier errors.
const ERROR_HISTORY: usize = 100;
/// The interval's half-width, in the log, until there are enough errors.
const INITIAL_SPREAD: f64 = 0.4;
/// A step has stalled if its log error exceeds both `MIN_STALL` and `STALL_TO_NOISE` times the
/// noise.
const MIN_STALL: f64 = 0.4;
const STALL_TO_NOISE: f64 = 4.0;
/// A step whose shape is further than this from those seen, in the log, is not used to detect
/// stalls or changes.
const MAX_SHAPE_DISTANCE: f64 = 0.1;
/// Change detection starts after this many steps.
const MIN_SETTLED_STEPS: f64 = 10.0;
/// How many steps the profile of earlier runs counts as.
const INHERITED_STEPS: f64 = 20.0;
/// How many steps the profile counts as after a change.
const STEPS_AFTER_A_CHANGE: f64 = 5.0;
/// The least relative drift in speed that is assumed.
const MIN_DRIFT: f64 = 0.01;
/// The drift that is assumed until there are four blocks of steps to compare.
const INITIAL_DRIFT: f64 = 0.15;
/// A machine's speed also drifts more slowly than a short run can show. The variance of that drift
/// is halved once the run has lasted `UNSEEN_DRIFT_S`.
const UNSEEN_DRIFT: f64 = 0.06;
const UNSEEN_DRIFT_S: f64 = 60.0;

/// What a step has shown.
#[derive(Default)]
pub(super) struct StepOutcome {
    /// The extra time that it took, if it stalled.
    pub(super) stall_s: Option<f64>,
    pub(super) slowdown: Option<Finding>,
    /// Whether the speed is now estimated from other steps, so that the last forecast is out of
    /// date.
    pub(super) has_new_speed: bool,
}

pub(super) struct StepPredictor {
    profile: Profile,
    layer_index: LayerIndex,
    /// The run's graphs, by their ids.
    graphs: FxHashMap<u32, Graph>,
    /// The sequence length in the graph, divided by the one that the program's token count implies.
    padding: f64,
    /// The steps since the speed last changed.
    times: ChangeDetector,
    start: SlowStart,
    /// The steps since the size of a step last changed.
    workload: ChangeDetector,
    errors: VecDeque<f64>,
    pub(super) score: Score,
    was_stalled: bool,
    /// The last step that counted as a stall. It may turn out to be the start of a slowdown.
    last_stall: Option<u64>,
    /// The summed sizes of the steps since a stored run's last aggregated detail.
    unaggregated_sizes: Sizes,
    /// Each row's actual and expected seconds, while a change may be under way.
    pending_times: Vec<[f64; 2]>,
    /// The wait for data since the speed last changed, and the rest of those steps' time.
    wait_and_work_s: [f64; 2],
}

impl StepPredictor {
    pub(super) fn new(run: &Run) -> Self {
        Self {
            profile: Profile::new(run),
            graphs: FxHashMap::default(),
            layer_index: LayerIndex::default(),
            padding: 1.0,
            times: ChangeDetector::default(),
            start: SlowStart::default(),
            workload: ChangeDetector::default(),
            errors: VecDeque::new(),
            score: Score::default(),
            was_stalled: false,
            last_stall: None,
            unaggregated_sizes: Sizes::default(),
            pending_times: Vec::new(),
            wait_and_work_s: [0.0; 2],
        }
    }

    pub(super) fn declare(&mut self, layer: &Layer) {
        self.layer_index.declare(layer);
    }

    pub(super) fn add_graph(&mut self, graph: &Graph) {
        self.graphs.insert(graph.id, graph.clone());
    }

    pub(super) fn set_memory(&mut self, account: Option<Memory>) {
        self.profile.latest_run.memory = account.map(|account| {
            Memory {
                curve: None,
                ..account
            }
            .into()
        });
    }

    pub(super) fn set_runtime(&mut self, runtime: &Runtime) {
        self.profile.latest_run.page_faults = PageFaults::of(runtime);
        if let Some(cpu) = &mut self.profile.cpu {
            cpu.set_core_counting(runtime.costs.count_cores_ns / 1e9);
        }
    }

    /// Takes a training step.
    pub(super) fn add_step(&mut self, step: &Step) -> StepOutcome {
        let seconds = step.parts.total().as_secs();
        let typical = self.mean_sizes().as_ref().map(Shape::mean);
        let shape = Shape::of(step, typical, &mut self.padding);
        let sizes = shape.sizes();
        if step.warmup || seconds <= 0.0 {
            // Only its shape is representative.
            self.profile.latest_run.sizes = sizes;
            return StepOutcome::default();
        }
        add_scaled(&mut self.unaggregated_sizes, &sizes, 1.0);
        let settled_s = self.seconds(&sizes, self.times.settled());
        let expected_s = settled_s.map_or(seconds, |settled_s| settled_s * self.times.recent.exp());
        let log_error = (seconds / expected_s).ln();
        if settled_s.is_some() {
            self.score_prediction(expected_s, seconds);
        }

        let distance = self.profile.range.map(|range| range.distance(&sizes));
        let is_familiar = self.times.all().steps() >= 3.0
            && distance.is_none_or(|distance| distance <= MAX_SHAPE_DISTANCE);
        let is_stalled =
            is_familiar && log_error > MIN_STALL.max(STALL_TO_NOISE * self.times.noise);
        // Several in a row are the start of a slowdown.
        if !std::mem::replace(&mut self.was_stalled, is_stalled) && is_stalled {
            self.last_stall = Some(step.index);
            return StepOutcome {
                stall_s: Some(seconds - expected_s),
                ..StepOutcome::default()
            };
        }

        let (step_sums, settled) = (StepSums::of(sizes, seconds), self.workload.settled());
        let growth = (settled.steps() >= MIN_SETTLED_STEPS)
            .then(|| (sizes[TOKENS] * settled.steps() / settled.sizes[TOKENS]).ln());
        self.workload.observe(step_sums, growth.unwrap_or(0.0));

        let before = self.times.settled();
        let is_watching = is_familiar && self.times.all().steps() >= MIN_SETTLED_STEPS;
        let error = settled_s
            .filter(|_| is_watching)
            .map_or(0.0, |settled_s| (seconds / settled_s).ln());
        let change = self.times.observe(step_sums, error);
        if !step.calls.is_empty() {
            self.learn_detail(step, shape, expected_s.clamp(seconds / 2.0, 2.0 * seconds));
        }
        let slowdown = change.and_then(|since| self.adapt(before, since, step.index));
        if change.is_some() {
            self.start.end();
        }
        let has_new_speed = self.exclude_slow_start(step_sums) || change.is_some();
        let wait_s = step.parts.data_ns.as_secs();
        match has_new_speed {
            true => self.wait_and_work_s = [0.0; 2],
            false => add_scaled(&mut self.wait_and_work_s, &[wait_s, seconds - wait_s], 1.0),
        }
        if !self.times.has_pending() {
            self.pending_times.clear();
        }
        StepOutcome {
            stall_s: None,
            slowdown,
            has_new_speed,
        }
    }

    /// Takes the aggregated detail of a stored run's latest training steps.
    pub(super) fn add_aggregated(&mut self, aggregated: &AggregatedDetail) {
        let mean = aggregated.mean_step();
        let sums = std::mem::take(&mut self.unaggregated_sizes);
        let sizes = (sums[0] > 0.0).then(|| sums.map(|sum| sum / sums[0]));
        let seconds = mean.parts.total().as_secs();
        // Several phases are aggregated at once, and the first of them has taken the sizes.
        if let Some(sizes) = sizes.or(self.mean_sizes()).filter(|_| seconds > 0.0) {
            let times = self.profile.times(&mean, &mut self.layer_index);
            self.profile
                .learn(aggregated.mean_steps(), sizes, &times, seconds);
        }
    }

    /// The predicted mean time of the next `steps` steps.
    pub(super) fn mean_step(&self, steps: f64) -> Option<Estimate> {
        let (all, workload) = (self.times.all(), self.workload.all());
        let seconds = self.seconds(&self.mean_sizes()?, all)?;
        let variation = (all.steps() * all.squared_seconds / all.seconds.powi(2) - 1.0).max(0.0);
        let sampling_variance =
            variation * (1.0 / workload.steps().max(1.0) + 1.0 / steps.max(1.0));
        let unseen = UNSEEN_DRIFT.powi(2) / (1.0 + all.seconds / UNSEEN_DRIFT_S);
        Some(Estimate::around(
            seconds,
            Z_90 * (self.drift().powi(2) + unseen + sampling_variance).sqrt(),
        ))
    }

    pub(super) fn into_profile(mut self, run: LatestRun) -> Option<Profile> {
        let (sizes, all) = (self.mean_sizes()?, self.times.all());
        self.profile.set_data_wait(&sizes, self.wait_and_work_s);
        self.profile.latest_run = LatestRun {
            sizes,
            time_factor: all.seconds / self.profile.seconds(&all.sizes)?,
            drift: self.drift(),
            memory: self.profile.latest_run.memory.take(),
            page_faults: self.profile.latest_run.page_faults,
            ..run
        };
        Some(self.profile)
    }

    /// Identifies the model from its `first` training step, and continues from its earlier profile
    /// if there is one.
    pub(super) fn load_profile(&mut self, first: &Step, earlier: Vec<Profile>) -> &LatestRun {
        let graphs = first.calls.iter().filter_map(|call| call.graph.as_ref());
        let dtypes = graphs.filter_map(|graph| graph.dtype.parse::<Dtype>().ok());
        let narrowest = dtypes.min_by_key(|dtype| dtype.bytes() as u8);
        self.profile.dtype = narrowest.unwrap_or(Dtype::F32);
        self.profile.first_parameters = self.layer_index.parameters();
        if let Some(earlier) = earlier
            .into_iter()
            .rfind(|earlier| self.profile.is_same_setup(earlier))
        {
            let fresh = std::mem::replace(&mut self.profile, earlier);
            self.profile.remember_mean_step();
            self.profile.gpu = fresh.gpu.or(self.profile.gpu.take());
            self.profile.cpu = fresh.cpu;
            self.profile.latest_run.page_faults = None;
            self.profile.samples.inherit();
        }
        self.profile.decay(INHERITED_STEPS, |_| 1.0);
        self.layer_index.inherit(&self.profile.rows);
        &self.profile.latest_run
    }

    fn mean_sizes(&self) -> Option<Sizes> {
        let sums = [self.workload.all().sizes, self.profile.latest_run.sizes]
            .into_iter()
            .find(|sums| sums[0] > 0.0)?;
        Some(sums.map(|sum| sum / sums[0]))
    }

    /// The time of steps of these `sizes`, at the speed of the steps in `reference`. Without layer
    /// detail, time is assumed to be proportional to tokens.
    fn seconds(&self, sizes: &Sizes, reference: StepSums) -> Option<f64> {
        let seconds = match (
            self.profile.seconds(sizes),
            self.profile.seconds(&reference.sizes),
        ) {
            (Some(seconds), Some(reference_s)) => seconds * reference.seconds / reference_s,
            (Some(seconds), None) => seconds * self.profile.latest_run.time_factor,
            (None, _) => sizes[TOKENS] * reference.seconds / reference.sizes[TOKENS],
        };
        Some(seconds).filter(|seconds| seconds.is_normal())
    }

    /// The relative standard deviation of the speed between blocks of steps.
    fn drift(&self) -> f64 {
        let (blocks, all) = (self.times.blocks(), self.times.all());
        let errors: Vec<_> = blocks
            .iter()
            .filter_map(|block| Some((block.seconds / self.seconds(&block.sizes, all)?).ln()))
            .collect();
        match errors.len() {
            ..4 => INITIAL_DRIFT,
            count => (dot(&errors, &errors) / (count - 1) as f64)
                .sqrt()
                .max(MIN_DRIFT),
        }
    }

    fn score_prediction(&mut self, expected_s: f64, seconds: f64) {
        let prediction = Estimate::around(
            expected_s,
            spread(self.errors.iter().copied()).unwrap_or(INITIAL_SPREAD),
        );
        self.score.steps += 1;
        self.score.errors += (expected_s / seconds - 1.0).abs();
        self.score.covered += u64::from(prediction.covers(seconds));
        if self.errors.len() == ERROR_HISTORY {
            self.errors.pop_front();
        }
        self.errors.push_back((seconds / expected_s).ln());
    }

    fn learn_detail(&mut self, step: &Step, shape: Shape, typical_s: f64) {
        self.profile
            .update_totals(step, shape, &mut self.layer_index);
        let times = self.profile.times(step, &mut self.layer_index);
        let sizes = shape.sizes();
        if self.times.has_pending() {
            self.pending_times.resize(times.len(), [0.0; 2]);
            let rows = self.profile.rows.iter().zip(&times);
            for ([seconds, expected_s], (row, time)) in self.pending_times.iter_mut().zip(rows) {
                *seconds += time.iter().sum::<f64>();
                *expected_s += row.seconds(&sizes).iter().sum::<f64>();
            }
        }
        if !self.times.is_change_likely() {
            if let Some(operators) = &step.operators {
                let has_samples = step.values.samples.is_some();
                let step = DetailedStep {
                    shape,
                    has_samples,
                    operators,
                    graphs: &self.graphs,
                };
                self.profile.learn_operators(&step, &mut self.layer_index);
            }
            self.profile.learn(1, sizes, &times, typical_s);
        }
    }

    /// Returns whether this step has moved the end of the slow start.
    fn exclude_slow_start(&mut self, step: StepSums) -> bool {
        let cost = |sizes: &Sizes| self.profile.seconds(sizes).unwrap_or(sizes[TOKENS]);
        let Some(steps) = self.start.observe(step, cost) else {
            return false;
        };
        self.times.restart(&steps);
        let since = self.times.all();
        if let Some(expected_s) = self.profile.seconds(&since.sizes) {
            let kept = since.steps().max(STEPS_AFTER_A_CHANGE);
            self.profile.decay(kept, |_| since.seconds / expected_s);
        }
        true
    }

    /// Rescales the profile to the speed of the steps `since` a change. Returns a finding if they
    /// are slower.
    fn adapt(&mut self, before: StepSums, since: StepSums, last_step: u64) -> Option<Finding> {
        let factor = since.seconds / self.seconds(&since.sizes, before)?;
        let pending_times = std::mem::take(&mut self.pending_times);
        let of_row = |index: usize| {
            pending_times
                .get(index)
                .map(|[seconds, expected_s]| seconds / expected_s)
                .filter(|factor| factor.is_finite())
        };
        self.profile.decay(STEPS_AFTER_A_CHANGE, |index| {
            of_row(index).unwrap_or(factor)
        });
        if factor <= 1.0 {
            return None;
        }

        let rows = self.profile.rows.iter().zip(&pending_times);
        let losses = rows.map(|(row, [seconds, expected_s])| (&row.path, seconds - expected_s));
        let mut losses: Vec<_> = losses.collect();
        sort::by(&mut losses, |a, b| b.1.total_cmp(&a.1));
        let lost_s: f64 = losses.iter().map(|(_, seconds)| seconds).sum();
        let stands_out = |loss: &&(_, f64)| lost_s > 0.0 && loss.1 >= lost_s / 5.0;
        let worst: Vec<_> = losses.iter().take(3).take_while(stands_out).collect();
        let named: Vec<_> = worst
            .iter()
            .map(|(path, seconds)| format!("{} in `{path}`", cell::share(*seconds, lost_s)))
            .collect();
        let place = match &*named {
            [] => "No single layer stands out, so look for another program or an overheating GPU"
                .to_owned(),
            named => format!(
                "The extra time is {}, so look at what has changed there",
                named.join(", and ")
            ),
        };
        let from = (last_step + 1).saturating_sub(since.steps() as u64);
        let from = (self.last_stall.filter(|&stall| stall + 1 == from)).unwrap_or(from);
        let message = format!(
            "Since about step {from}, steps take {factor:.2} times as long as before. {place}. The \
             forecast now uses the new speed."
        );
        let layer = worst.first().map(|(path, _)| *path);
        let finding = Finding::new(FindingCode::Slowdown, message);
        Some(finding.in_layer(layer).since(from))
    }
}
