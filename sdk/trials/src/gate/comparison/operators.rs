//! The times of each layer's operators in every pair, from which a regression's causes are picked.

use std::collections::{BTreeMap, HashMap};

use candle_meter_record::OperatorName;

use super::series::Series;
use super::tree::SharedTree;
use crate::Trial;
use crate::gate::causes::{self, Shares};
use crate::gate::matching::{BASE, HEAD};
use crate::gate::outcome::{Change, Measure, OperatorChange};

#[derive(Default)]
pub(super) struct OperatorHistory {
    /// Each side's layers by their paths, except ignored and accepted ones.
    layers: [BTreeMap<String, Layer>; 2],
    pairs: usize,
    /// Whether some trial had no operators, so that nothing can be said.
    is_incomplete: bool,
}

struct Layer {
    /// The row of the [`SharedTree`] that gets its time.
    row: usize,
    operators: HashMap<OperatorName, Vec<Times>>,
}

/// An operator in one trial.
struct Times {
    pair: usize,
    typical_ms: [f64; 2],
    mean_ms: f64,
}

impl OperatorHistory {
    pub(super) fn add_pair(&mut self, pair: [&Trial; 2], tree: &SharedTree) {
        for side in [BASE, HEAD] {
            self.is_incomplete |= pair[side].operators.is_empty();
            for operator in &pair[side].operators {
                let path = &pair[side].rows[operator.row].path;
                let Some(row) = tree.row_of(side, path) else {
                    continue;
                };
                let operators = HashMap::new();
                let layer = self.layers[side].entry(path.clone());
                let layer = layer.or_insert(Layer { row, operators });
                (layer.operators.entry(operator.name.clone()).or_default()).push(Times {
                    pair: self.pairs,
                    typical_ms: operator.typical_ms,
                    mean_ms: operator.mean_ms,
                });
            }
        }
        self.pairs += 1;
    }

    /// The operators that account for the `change` in a series.
    pub(super) fn of_series(
        &self,
        change: &Change,
        series: &Series,
        tree: &SharedTree,
    ) -> Vec<OperatorChange> {
        // A step also has time outside its operators.
        let exp = |pair: &[f64; 2]| pair.map(f64::exp);
        let step_ms = (series.row.is_none()).then(|| series.pairs.iter().map(exp).collect());
        self.pick(change, step_ms, |_, _, row| series.covers(row, tree))
    }

    /// The same for an added layer, which is compared with the `removed` ones that it replaces.
    pub(super) fn of_added(&self, change: &Change, removed: &[&str]) -> Vec<OperatorChange> {
        self.pick(change, None, |side, path, _| match side {
            BASE => removed.contains(&path),
            _ => path == change.layer,
        })
    }

    /// `is_inside` selects layers by side, path and row. `whole_ms` is the metric in each pair,
    /// and by default the sum of its operators.
    fn pick(
        &self,
        change: &Change,
        whole_ms: Option<Vec<[f64; 2]>>,
        is_inside: impl Fn(usize, &str, usize) -> bool,
    ) -> Vec<OperatorChange> {
        let ms: fn(&Times) -> f64 = match change.measure {
            _ if self.is_incomplete => return Vec::new(),
            Measure::Forward => |times| times.typical_ms[0],
            Measure::Backward => |times| times.typical_ms[1],
            Measure::Step => |times| times.typical_ms[0] + times.typical_ms[1],
            Measure::MeanStep => |times| times.mean_ms,
            _ => return Vec::new(),
        };
        let mut operators = BTreeMap::<&str, Shares>::new();
        let mut sums_ms = vec![[0.0; 2]; self.pairs];
        for side in [BASE, HEAD] {
            let layers = self.layers[side].iter();
            let inside = layers.filter(|(path, layer)| is_inside(side, path, layer.row));
            for (name, trials) in inside.flat_map(|(_, layer)| &layer.operators) {
                let shares = operators.entry(name).or_default();
                shares.is_present[side] = true;
                shares.pairs.resize(self.pairs, [0.0; 2]);
                for times in trials {
                    shares.pairs[times.pair][side] += ms(times);
                    sums_ms[times.pair][side] += ms(times);
                }
            }
        }
        let whole_ms = whole_ms.unwrap_or(sums_ms);
        for shares in operators.values_mut() {
            let parts = shares.pairs.as_flattened_mut().iter_mut();
            for (part, whole) in parts.zip(whole_ms.as_flattened()) {
                *part /= whole.max(f64::MIN_POSITIVE);
            }
        }
        causes::pick(change, &operators)
    }
}
