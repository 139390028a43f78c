//! Running statistics of one phase, from which its [`PhaseSummary`] is computed.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{DEFAULT_PHASE, Interval, Phase, Step};

use super::step_stats::StepStats;
use crate::coverage::Elapsed;
use crate::energy::{BucketId, EnergyTracker};
use crate::layer_rows::{self, Costs, Layers};
use crate::memory_tracker::MemoryTracker;
use crate::values::VisitMeans;
use crate::{PhaseMemory, PhaseSummary, Series};

#[derive(Default)]
pub(super) struct PhaseStats {
    /// How many phases appeared before this one.
    pub(super) order: usize,
    visits: u64,
    in_visits: PhaseTime,
    steps: PhaseTime,
    pub(super) training: StepStats,
    pub(super) other: StepStats,
    pub(super) out_of_step: Costs,
    open_visit: VisitMeans,
    visit_means: BTreeMap<String, Series>,
}

/// The time in which any thread was in a visit to a phase, or in one of its steps, and the energy
/// of that time.
#[derive(Default)]
struct PhaseTime {
    elapsed: Elapsed,
    bucket: Option<BucketId>,
}

impl PhaseTime {
    fn add_energy(&mut self, phase: &Arc<str>, interval: Interval, energy: &mut EnergyTracker) {
        let bucket = *self.bucket.get_or_insert_with(|| energy.new_bucket());
        energy.add_interval(bucket, phase, interval);
    }
}

impl PhaseStats {
    pub(super) fn new(order: usize) -> Self {
        Self {
            order,
            ..Self::default()
        }
    }

    pub(super) fn add_step(&mut self, step: &Step, energy: &mut EnergyTracker) {
        self.steps.elapsed.add_step(step);
        for interval in step.intervals() {
            self.steps.add_energy(&step.phase, interval, energy);
        }
        if step.training {
            return self.training.add(step, energy);
        }
        self.other.add(step, energy);
        if *step.phase != *DEFAULT_PHASE {
            self.open_visit.add(&step.values);
        }
    }

    pub(super) fn add_visit(&mut self, visit: &Phase, energy: &mut EnergyTracker) {
        self.visits += 1;
        self.in_visits.elapsed.add(visit.interval());
        self.in_visits
            .add_energy(&visit.path, visit.interval(), energy);
        std::mem::take(&mut self.open_visit).add_to(&mut self.visit_means);
    }

    pub(super) fn bucket(&self) -> Option<BucketId> {
        self.time().bucket
    }

    /// The default phase has no visits, and one that a kill left open lacks its last, so those are
    /// timed by their steps.
    pub(super) fn is_timed_by_visits(&self) -> bool {
        self.visits > 0 && self.in_visits.elapsed.time >= self.steps.elapsed.time
    }

    fn time(&self) -> &PhaseTime {
        match self.is_timed_by_visits() {
            true => &self.in_visits,
            false => &self.steps,
        }
    }

    pub(super) fn summary(
        &self,
        path: &str,
        layers: &Layers,
        energy: &EnergyTracker,
        memory: &MemoryTracker,
    ) -> PhaseSummary {
        let (shown, other_steps) = match self.training.count() {
            0 => (&self.other, 0),
            _ => (&self.training, self.other.count()),
        };
        let split = self
            .out_of_step
            .values()
            .any(|cost| cost.own.backward_ns.is_some());
        let buckets = self.time().bucket.as_slice();
        let mut layers_outside_steps =
            layer_rows::layers(layers, &self.out_of_step, 1, split.into());
        energy.share_time(buckets, &mut layers_outside_steps);
        // A visit that is still open counts only if there is no whole one.
        let mut visit_means = self.visit_means.clone();
        if visit_means.is_empty() {
            self.open_visit.add_to(&mut visit_means);
        }
        PhaseSummary {
            path: path.to_owned(),
            visits: self.visits,
            duration_s: self.time().elapsed.time.as_secs(),
            usage: energy.usage(buckets),
            steps: shown.summary(layers, energy),
            visit_means,
            other_steps,
            memory: memory
                .peak_bytes(path)
                .map(|peak_bytes| PhaseMemory { peak_bytes }),
            layers_outside_steps,
        }
    }
}
