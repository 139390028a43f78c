//! The changes to a profile's measurements, after each of which its rows are fitted again.

use rustc_hash::FxHashMap;

use super::profile::{DEFAULT_SPLIT, Profile, RESERVED_ROWS};
use super::shape::{SizeRange, Sizes};
use super::step_cost::ReferenceCosts;
use crate::least_squares::add_scaled;
use crate::{DATA_PATH, OTHER_PATH};

impl Profile {
    /// Computes the fields that are not stored.
    pub(super) fn rebuild(&mut self) {
        self.steps_saved = self.steps_seen;
        self.reference_costs = None;
        // With no graph, the rates are fitted to the rows' own times, which the first round gives.
        (0..2).for_each(|_| self.refit());
        self.reference_costs = None;
    }

    /// Learns from `steps` detailed steps with these sizes and times, which were expected to take
    /// about `seconds` each.
    pub(super) fn learn(&mut self, steps: u64, sizes: Sizes, times: &[[f64; 2]], seconds: f64) {
        let weight = steps as f64 * seconds.powi(-2);
        for (sums, size) in self.moments.iter_mut().zip(sizes) {
            add_scaled(sums, &sizes, weight * size);
        }
        for (row, times) in self.rows.iter_mut().zip(times) {
            for (sums, time) in row.sums.iter_mut().zip(times) {
                add_scaled(sums, &sizes, weight * time);
            }
        }
        self.steps += steps as f64;
        self.steps_seen = self.steps_seen.saturating_add(steps);
        self.range = Some(SizeRange::with(self.range, sizes));
        self.refit();
    }

    /// Reduces the weight of everything learnt to at most `steps` steps, and multiplies each row's
    /// times by its `factor`.
    pub(super) fn decay(&mut self, steps: f64, factor: impl Fn(usize) -> f64) {
        let kept = (steps / self.steps).min(1.0);
        for sum in self.moments.as_flattened_mut() {
            *sum *= kept;
        }
        for (index, row) in self.rows.iter_mut().enumerate() {
            for sum in row.sums.as_flattened_mut() {
                *sum *= kept * factor(index);
            }
        }
        self.steps *= kept;
        self.samples.decay(steps, factor);
        self.refit();
    }

    /// Gives the wait for data the ratio to the work that it had in all steps. Waits are uneven, so the few detailed
    /// steps may have too many of them, or too few.
    pub(super) fn set_data_wait(&mut self, sizes: &Sizes, [wait_s, work_s]: [f64; 2]) {
        let row = self.rows.iter().position(|row| row.path == DATA_PATH);
        if let Some((row, step_s)) = row.zip(self.seconds(sizes)) {
            let [fitted_s, _] = self.rows[row].seconds(sizes);
            let factor = wait_s / work_s * (step_s - fitted_s) / fitted_s;
            if factor.is_finite() {
                self.decay(self.steps, |index| if index == row { factor } else { 1.0 });
            }
        }
    }

    /// Adds the sums of `other`. What both inherited then counts twice, but it has the weight of
    /// only a few steps.
    pub(super) fn add_sums(&mut self, other: Self) {
        let before_s = self.seconds(&self.latest_run.sizes);
        let paths = self.rows.iter().map(|row| row.path.clone());
        let mut indices: FxHashMap<_, usize> = paths.zip(0..).collect();
        for row in other.rows {
            let Some(index) = indices.remove(&row.path) else {
                self.rows.push(row);
                continue;
            };
            for (sums, more) in self.rows[index].sums.iter_mut().zip(&row.sums) {
                add_scaled(sums, more, 1.0);
            }
        }
        for (sums, more) in self.moments.iter_mut().zip(&other.moments) {
            add_scaled(sums, more, 1.0);
        }
        if let Some(range) = other.range {
            self.range = Some(SizeRange::with(self.range, range.min));
            self.range = Some(SizeRange::with(self.range, range.max));
        }
        self.steps += other.steps;
        self.steps_seen = (self.steps_seen - self.steps_saved).saturating_add(other.steps_seen);
        self.rebuild();
        // Keep the predicted time of the latest run's mean step unchanged.
        if let Some((before_s, after_s)) = before_s.zip(self.seconds(&self.latest_run.sizes)) {
            self.latest_run.time_factor *= before_s / after_s;
        }
    }

    fn refit(&mut self) {
        if self.steps <= 0.0 {
            return;
        }
        let costs = self
            .reference_costs
            .take()
            .unwrap_or_else(|| ReferenceCosts::new(self).into());
        let splits = costs.splits(self);
        // Beside a GPU's graph, the rest is the host's work on each tensor, such as freeing it.
        let has_gpu_graph = self.samples.main().is_some() && costs.costs[0].total.launches_s > 0.0;
        self.whole = Sizes::default();
        for (index, (row, splits)) in self.rows.iter_mut().zip(splits).enumerate() {
            for (direction, split) in splits.into_iter().enumerate() {
                let split = match (
                    RESERVED_ROWS.get(index),
                    split.iter().sum::<f64>().is_normal(),
                ) {
                    (Some((OTHER_PATH, _)), _) if has_gpu_graph => ([1.0, 0.0, 0.0], row.sizes),
                    (Some(&(_, split)), _) => (split, row.sizes),
                    (None, true) => (split, costs.sizes),
                    (None, false) => (DEFAULT_SPLIT, row.sizes),
                };
                row.refit(&self.moments, self.steps, direction, split);
                add_scaled(&mut self.whole, &row.fitted[direction], 1.0);
            }
        }
        self.reference_costs = Some(costs);
    }
}
