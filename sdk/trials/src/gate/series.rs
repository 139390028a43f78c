//! Reduces each process to one number for each thing that is tested.

use std::collections::HashMap;

use super::matching::Matching;
use super::outcome::STEP_PATH;
use super::statistics::{mean, quantile};
use super::{Measure, Rules};
use crate::Trial;
use crate::trial::{DATA, OPTIMIZER, OTHER, Row, UNOWNED};

/// Noise only adds time, so a process's quicker steps tell most about its code.
pub(super) const QUANTILE: f64 = 0.2;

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
    /// For each side, the row that a path's time goes to. That of a layer which only one side has goes
    /// to the one around it, and that of an ignored or accepted layer to none.
    places: [HashMap<String, usize>; 2],
    /// The head's layers whose change the user has accepted.
    pub(super) accepted: Vec<String>,
    pub(super) series: Vec<Series>,
}

impl Layout {
    pub(super) fn new(base: &[Row], head: &[Row], matching: &Matching, rules: &Rules) -> Self {
        let (mut parents, mut paths) = (Vec::new(), Vec::new());
        let (mut in_base, mut twins) = (Vec::<Option<usize>>::new(), vec![None; head.len()]);
        for (row, &twin) in base.iter().zip(&matching.0) {
            let around = row.parent.and_then(|parent| *in_base.get(parent)?);
            in_base.push(twin.map(|_| parents.len()).or(around));
            if let Some(twin) = twin {
                twins[twin] = Some((parents.len(), row));
                parents.push(around);
                paths.push(&head[twin].path);
            }
        }
        let (mut in_head, mut is_accepted) = (Vec::<Option<usize>>::new(), Vec::<bool>::new());
        for (row, twin) in head.iter().zip(&twins) {
            let around = row.parent.and_then(|parent| *in_head.get(parent)?);
            in_head.push(twin.map(|(place, _)| place).or(around));
            // A pattern that stays in a CI file must not hide what happens to the layer later.
            let is_new = twin.is_none_or(|(_, old)| old.outline() != row.outline());
            let is_inside = row.parent.and_then(|parent| is_accepted.get(parent)) == Some(&true);
            is_accepted.push(is_new && (is_inside || rules.accepts(&row.path)));
        }

        let mut left_out = vec![false; parents.len()];
        let in_base = (base.iter().zip(in_base))
            .map(|(row, place)| (row.path.clone(), place.unwrap_or(UNOWNED)));
        let mut places = [in_base.collect(), HashMap::new()];
        for (index, terms) in rules.of_each(head).iter().enumerate() {
            let (place, counts) = (
                in_head[index].unwrap_or(UNOWNED),
                !terms.ignores() && !is_accepted[index],
            );
            left_out[place] |= twins[index].is_some() && !counts;
            places[1].extend(counts.then(|| (head[index].path.clone(), place)));
        }
        let accepted = head
            .iter()
            .zip(is_accepted)
            .filter(|(_, is_accepted)| *is_accepted);
        let accepted: Vec<_> = accepted.map(|(row, _)| row.path.clone()).collect();
        // More parameters take longer to update, and a larger graph longer to free.
        let grows = |count: fn(&Row) -> u64| {
            let sum = |rows: &[Row]| rows.iter().map(|row| count(row) as f64).sum::<f64>();
            !accepted.is_empty() && sum(head) > (1.0 + TOLERATED_GROWTH) * sum(base)
        };
        left_out[OPTIMIZER] |= grows(|row| row.parameters);
        left_out[OTHER] |= grows(|row| row.nodes);
        for places in &mut places {
            places.retain(|_, place| !left_out[*place]);
        }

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
            accepted,
            series,
        }
    }

    pub(super) fn place(&self, side: usize, path: &str) -> Option<usize> {
        self.places[side].get(path).copied()
    }

    pub(super) fn add(&mut self, pair: &[Trial; 2]) {
        let [base, head] = [0, 1].map(|side| self.reduce(&pair[side], &self.places[side]));
        for (series, (base, head)) in self.series.iter_mut().zip(base.into_iter().zip(head)) {
            match (&mut series.pairs, base.zip(head)) {
                (Some(pairs), Some((base, head))) => pairs.push([base.ln(), head.ln()]),
                (pairs, _) => *pairs = None,
            }
        }
    }

    fn reduce(&self, trial: &Trial, places: &HashMap<String, usize>) -> Vec<Option<f64>> {
        let places: Vec<_> = trial
            .rows
            .iter()
            .map(|row| places.get(&row.path).copied())
            .collect();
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
            // An accepted layer's energy cannot be left out, as its time is.
            Measure::Energy => trial.joules_per_step.filter(|_| self.accepted.is_empty()),
            // What happens only in some steps shows nowhere else.
            Measure::MeanStep => Some(mean(times.into_iter())).filter(|ms| ms.is_normal()),
            _ => quantile(times, QUANTILE),
        };
        self.series.iter().zip(times).map(figure).collect()
    }
}
