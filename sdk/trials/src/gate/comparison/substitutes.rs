//! Layers that only one side has. Their time counts towards the layer around them, so marking work
//! that was there before changes nothing. Where that layer became slower, they are named for it.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::EXPLAINED;
use super::judge::{Judged, Status};
use crate::Trial;
use crate::gate::series::{Layout, QUANTILE};
use crate::gate::statistics::quantile;
use crate::gate::{Change, Measure};
use crate::trial::Row;

/// Of the added layers in one place, those with less than this part of the largest are not named.
const MINOR: f64 = 0.25;
const DIRECTIONS: [Measure; 2] = [Measure::Forward, Measure::Backward];

pub(super) struct Substitutes([Vec<Substitute>; 2]);

struct Substitute {
    path: String,
    /// The row of the layout that its time goes to.
    place: usize,
    /// In each process, forward and backward.
    times_ms: Vec<[f64; 2]>,
}

impl Substitutes {
    /// Of the base's `removed` rows and the head's `added` ones, those that count.
    pub(super) fn new([removed, added]: [Vec<&Row>; 2], layout: &Layout) -> Self {
        let of_side = |side: usize, rows: Vec<&Row>| {
            let substitute = |row: &Row| {
                Some(Substitute {
                    place: layout.place(side, &row.path)?,
                    path: row.path.clone(),
                    times_ms: Vec::new(),
                })
            };
            rows.into_iter().filter_map(substitute).collect()
        };
        Self([of_side(0, removed), of_side(1, added)])
    }

    pub(super) fn add(&mut self, pair: &[Trial; 2]) {
        for (substitutes, trial) in self.0.iter_mut().zip(pair) {
            let rows: HashMap<_, _> = trial.rows.iter().map(|row| &row.path).zip(0..).collect();
            for Substitute { path, times_ms, .. } in substitutes {
                let time = |way: usize| {
                    let row: usize = *rows.get(path)?;
                    let steps = trial.steps.iter().filter_map(|step| step.get(row));
                    let called = steps
                        .map(|times| f64::from(times[way]))
                        .filter(|&ms| ms > 0.0);
                    quantile(called.collect(), QUANTILE)
                };
                times_ms.push([0, 1].map(|way| time(way).unwrap_or(0.0)));
            }
        }
    }

    /// The added layers that explain a slower layer, if any do.
    pub(super) fn behind(&self, Judged { series, change, .. }: &Judged<'_>) -> Vec<Change> {
        let way = DIRECTIONS.iter().position(|&way| way == series.measure);
        match (series.row.filter(|_| series.is_own), way) {
            (Some(place), Some(way)) => self.slower(place, way, EXPLAINED * change.rise()),
            _ => Vec::new(),
        }
    }

    /// Those that explain a slower step, and have no figure of the base to be tested against.
    pub(super) fn behind_step(&self, judged: &[Judged<'_>], step: &Judged<'_>) -> Vec<Change> {
        let tested: HashSet<_> = (judged.iter())
            .map(|judged| (judged.series.row, judged.series.measure))
            .collect();
        let places: BTreeSet<_> = self.0[1].iter().map(|added| added.place).collect();
        let least_ms = MINOR * step.change.rise();
        (places
            .into_iter()
            .flat_map(|place| [(place, 0), (place, 1)]))
        .filter(|&(place, way)| !tested.contains(&(Some(place), DIRECTIONS[way])))
        .filter(|_| step.status == Status::Regression)
        .flat_map(|(place, way)| self.slower(place, way, least_ms))
        .collect()
    }

    /// Each has its share of the time that the removed layers had in that place.
    fn slower(&self, place: usize, way: usize, least_ms: f64) -> Vec<Change> {
        let [removed, added] = self.0.each_ref().map(|substitutes| {
            let here = substitutes.iter().filter(|layer| layer.place == place);
            here.map(|layer| (&layer.path, layer.typical_ms(way)))
                .collect::<Vec<_>>()
        });
        let [removed_ms, added_ms] =
            [&removed, &added].map(|all| all.iter().map(|(_, ms)| ms).sum::<f64>());
        let largest_ms = added.iter().map(|&(_, ms)| ms).fold(0.0, f64::max);
        (added.into_iter())
            .filter(|&(_, ms)| {
                added_ms - removed_ms > least_ms.max(0.0) && ms >= MINOR * largest_ms
            })
            .map(|(path, ms)| Change::exact(path, DIRECTIONS[way], removed_ms * ms / added_ms, ms))
            .collect()
    }
}

impl Substitute {
    fn typical_ms(&self, way: usize) -> f64 {
        quantile(self.times_ms.iter().map(|times| times[way]).collect(), 0.5).unwrap_or(0.0)
    }
}
