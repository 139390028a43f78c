//! The times of added and removed layers. These count towards the parent layer, so instrumenting
//! existing work changes nothing. If the parent became slower, its added layers are reported
//! instead.

use std::collections::{BTreeSet, HashMap, HashSet};

use candle_meter_analysis::quantile;

use super::attribution::EXPLAINED;
use super::significance::TestResult;
use super::tree::SharedTree;
use crate::Trial;
use crate::gate::matching::{BASE, HEAD, Matching};
use crate::gate::outcome::{Change, Measure};
use crate::statistics::median;
use crate::trial::TIME_QUANTILE;

/// An added layer is not reported if it takes less than this fraction of the time of the largest
/// one beside it. Nor are added layers that cost less than this fraction of the step's increase.
const MINOR: f64 = 0.25;
const DIRECTIONS: [Measure; 2] = [Measure::Forward, Measure::Backward];

/// The base's removed layers and the head's added layers, except ignored and accepted ones.
pub(super) struct UnmatchedLayers([Vec<Layer>; 2]);

struct Layer {
    path: String,
    /// The row of the [`SharedTree`] that gets its time.
    row: usize,
    /// Its `[forward, backward]` time in each trial.
    times_ms: Vec<[f64; 2]>,
}

impl UnmatchedLayers {
    pub(super) fn new(matching: &Matching<'_>, tree: &SharedTree) -> Self {
        Self([BASE, HEAD].map(|side| {
            let layers = matching.unmatched(side).into_iter().filter_map(|index| {
                let path = &matching.sides[side][index].path;
                Some(Layer {
                    path: path.clone(),
                    row: tree.row_of(side, path)?,
                    times_ms: Vec::new(),
                })
            });
            layers.collect()
        }))
    }

    pub(super) fn add_pair(&mut self, pair: [&Trial; 2]) {
        for (layers, trial) in self.0.iter_mut().zip(pair) {
            let indices: HashMap<_, _> = trial.rows.iter().map(|row| &row.path).zip(0..).collect();
            for Layer { path, times_ms, .. } in layers {
                let time = |direction: usize| {
                    let index: usize = *indices.get(path)?;
                    let steps = trial.steps.iter().filter_map(|step| step.get(index));
                    let times = steps.map(|times| f64::from(times[direction]));
                    quantile(times.filter(|&ms| ms > 0.0).collect(), TIME_QUANTILE)
                };
                times_ms.push([0, 1].map(|direction| time(direction).unwrap_or(0.0)));
            }
        }
    }

    /// What to report for a slower layer: the added layers that explain it, or else the layer
    /// itself.
    pub(super) fn explain_layer(
        &self,
        TestResult { series, change, .. }: &TestResult,
    ) -> Vec<Change> {
        let added = match series.row {
            Some(row) if series.is_own && DIRECTIONS.contains(&series.measure) => {
                self.costly_additions(row, series.measure, EXPLAINED * change.increase())
            }
            _ => Vec::new(),
        };
        match added.is_empty() {
            true => vec![change.clone()],
            false => added,
        }
    }

    /// The added layers that explain a slower `step`, in rows that could not be tested because the
    /// base has no time there.
    pub(super) fn explain_step(&self, step: &Change, results: &[TestResult]) -> Vec<Change> {
        let metric = |result: &TestResult| (result.series.row, result.series.measure);
        let tested: HashSet<_> = results.iter().map(metric).collect();
        let rows: BTreeSet<_> = self.0[HEAD].iter().map(|added| added.row).collect();
        rows.into_iter()
            .flat_map(|row| DIRECTIONS.map(|measure| (row, measure)))
            .filter(|&(row, measure)| !tested.contains(&(Some(row), measure)))
            .flat_map(|(row, measure)| self.costly_additions(row, measure, MINOR * step.increase()))
            .collect()
    }

    /// If the head has added a layer of this path, the paths of the layers removed beside it.
    pub(super) fn replaced_by(&self, path: &str) -> Option<Vec<&str>> {
        let added = self.0[HEAD].iter().find(|added| added.path == path)?;
        let removed = self.0[BASE].iter().filter(|layer| layer.row == added.row);
        Some(removed.map(|layer| &*layer.path).collect())
    }

    /// The layers added under `row`, if they take over `min_ms` more than those removed there. Each
    /// one's `base` is its share of the removed layers' time.
    fn costly_additions(&self, row: usize, measure: Measure, min_ms: f64) -> Vec<Change> {
        let [removed, added]: [Vec<_>; 2] = self.0.each_ref().map(|layers| {
            let in_row = layers.iter().filter(|layer| layer.row == row);
            let times = in_row.map(|layer| (&layer.path, layer.median_ms(measure)));
            times.collect()
        });
        let removed_ms: f64 = removed.iter().map(|(_, ms)| ms).sum();
        let added_ms: f64 = added.iter().map(|(_, ms)| ms).sum();
        let largest_ms = added.iter().map(|&(_, ms)| ms).fold(0.0, f64::max);
        let is_costly = added_ms - removed_ms > min_ms.max(0.0);
        added
            .into_iter()
            .filter(|&(_, ms)| is_costly && ms >= MINOR * largest_ms)
            .map(|(path, ms)| Change::exact(path, measure, removed_ms * ms / added_ms, ms))
            .collect()
    }
}

impl Layer {
    fn median_ms(&self, measure: Measure) -> f64 {
        median(self.times_ms.iter().map(|times| times[measure.direction()])).unwrap_or(0.0)
    }
}
