//! Reduces each process to one number for each thing that is tested.

use std::collections::HashMap;

use super::matching::Matching;
use super::outcome::STEP_PATH;
use super::statistics::{mean, quantile};
use super::{Measure, Rules};
use crate::Trial;
use crate::trial::{DATA, OPTIMIZER, OTHER, Row, UNOWNED};

/// Noise only adds time, so a process's quicker steps tell most about its code.
const QUANTILE: f64 = 0.2;

const TOLERATED_GROWTH: f64 = 0.02;

/// One thing that is tested.
pub(super) struct Series {
    pub(super) path: String,
    pub(super) measure: Measure,
    /// Its place in the layout, unless it is the whole step's.
    pub(super) row: Option<usize>,
    /// Whether it is a time with no layer inside it. Those of a step do not overlap.
    pub(super) is_own: bool,
    pub(super) has_children: bool,
    /// The log of each pair's base and head, as long as every process has had it.
    pub(super) pairs: Option<Vec<[f64; 2]>>,
}

/// The layers that both sides have, in the base's tree.
pub(super) struct Layout {
    pub(super) parents: Vec<Option<usize>>,
    /// For each side, the row that a path's time goes to. A removed layer's goes to the one around
    /// it, and an added layer's to none, so that neither can pass for a slowdown.
    places: [HashMap<String, usize>; 2],
    pub(super) series: Vec<Series>,
}

impl Layout {
    pub(super) fn new(base: &[Row], head: &[Row], matching: &Matching, rules: &Rules) -> Self {
        let (mut places, mut parents, mut paths) =
            ([HashMap::new(), HashMap::new()], Vec::new(), Vec::new());
        let mut place_of = Vec::<Option<usize>>::new();
        for (row, &twin) in base.iter().zip(&matching.0) {
            let around = row.parent.and_then(|parent| *place_of.get(parent)?);
            let place = twin.map(|_| parents.len()).or(around);
            place_of.push(place);
            places[0].insert(row.path.clone(), place.unwrap_or(UNOWNED));
            if let Some(twin) = twin {
                places[1].insert(head[twin].path.clone(), parents.len());
                parents.push(around);
                paths.push(&head[twin].path);
            }
        }
        // An ignored layer's time is no part of those around it.
        let (mut left_out, added) = (vec![false; parents.len()], matching.added(head));
        for (row, terms) in head.iter().zip(rules.of_each(head)) {
            places[1]
                .get(&row.path)
                .into_iter()
                .for_each(|&place| left_out[place] = terms.ignores());
        }
        // More parameters take longer to update, and a larger graph longer to free.
        let grows = |count: fn(&Row) -> u64| {
            let sum = |rows: &mut dyn Iterator<Item = &Row>| {
                rows.map(|row| count(row) as f64).sum::<f64>()
            };
            !added.is_empty()
                && sum(&mut head.iter()) > (1.0 + TOLERATED_GROWTH) * sum(&mut base.iter())
        };
        left_out[OPTIMIZER] |= grows(|row| row.parameters);
        left_out[OTHER] |= grows(|row| row.nodes);
        places
            .iter_mut()
            .for_each(|places| places.retain(|_, place| !left_out[*place]));

        let new = |path: &str, measure, row, is_own, has_children| Series {
            path: path.to_owned(),
            measure,
            row,
            is_own,
            has_children,
            pairs: Some(Vec::new()),
        };
        let mut series = Vec::from(
            [Measure::Step, Measure::MeanStep, Measure::Energy]
                .map(|measure| new(STEP_PATH, measure, None, false, false)),
        );
        series.extend(
            [(DATA, Measure::Data), (OPTIMIZER, Measure::Optimizer)]
                .map(|(row, measure)| new(paths[row], measure, Some(row), true, false)),
        );
        let mut has_children = vec![false; parents.len()];
        parents
            .iter()
            .flatten()
            .for_each(|&parent| has_children[parent] = true);
        for row in UNOWNED..parents.len() {
            for measure in [Measure::Forward, Measure::Backward] {
                let own = [true].into_iter().chain(has_children[row].then_some(false));
                series.extend(
                    own.map(|is_own| {
                        new(paths[row], measure, Some(row), is_own, has_children[row])
                    }),
                );
            }
        }
        Self {
            parents,
            places,
            series,
        }
    }

    pub(super) fn add(&mut self, pair: &[Trial; 2], compares_energy: bool) {
        let [base, head] =
            [0, 1].map(|side| self.reduce(&pair[side], &self.places[side], compares_energy));
        for (series, (base, head)) in self.series.iter_mut().zip(base.into_iter().zip(head)) {
            match (&mut series.pairs, base.zip(head)) {
                (Some(pairs), Some((base, head))) => pairs.push([base.ln(), head.ln()]),
                (pairs, _) => *pairs = None,
            }
        }
    }

    fn reduce(
        &self,
        trial: &Trial,
        places: &HashMap<String, usize>,
        compares_energy: bool,
    ) -> Vec<Option<f64>> {
        let places = Vec::from_iter(trial.rows.iter().map(|row| places.get(&row.path).copied()));
        let mut times = vec![Vec::with_capacity(trial.steps.len()); self.series.len()];
        for step in &trial.steps {
            let mut own = vec![[0.0; 2]; self.parents.len()];
            for (place, time) in places
                .iter()
                .zip(step)
                .filter_map(|(place, time)| place.zip(Some(time)))
            {
                (0..2).for_each(|way| own[place][way] += f64::from(time[way]));
            }
            let mut whole = own.clone();
            for (row, parent) in self
                .parents
                .iter()
                .enumerate()
                .rev()
                .filter_map(|(row, parent)| Some((row, (*parent)?)))
            {
                (0..2).for_each(|way| whole[parent][way] += whole[row][way]);
            }
            for (series, times) in self.series.iter().zip(&mut times) {
                let (rows, way) = (
                    if series.is_own { &own } else { &whole },
                    usize::from(series.measure == Measure::Backward),
                );
                let time = series
                    .row
                    .map_or_else(|| own.as_flattened().iter().sum(), |row| rows[row][way]);
                // A step that did not call it says nothing of it.
                times.extend((time > 0.0).then_some(time));
            }
        }
        let figure = |(series, times): (&Series, Vec<f64>)| match series.measure {
            Measure::Energy => trial.joules_per_step.filter(|_| compares_energy),
            // What happens only in some steps shows nowhere else.
            Measure::MeanStep => Some(mean(times.into_iter())).filter(|ms| ms.is_normal()),
            _ => quantile(times, QUANTILE),
        };
        self.series.iter().zip(times).map(figure).collect()
    }
}
