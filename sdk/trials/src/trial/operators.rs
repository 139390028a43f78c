//! Reduces a run's operators to their counts and their times in each row of a trial.

use std::collections::{BTreeMap, HashMap, HashSet};

use candle_meter_analysis::quantile;
use candle_meter_record::{
    Graph, LayerId, Operator, OperatorName, OperatorSums, StepOperators, UNTRACKED,
};

use super::row::Row;

/// A step has several times as many operators as layers, so fewer steps are kept of them.
const MAX_STEPS: usize = 32;
/// A row with more kinds of operators has no counts by operator, so that a baseline stays small.
const MAX_COUNTED: usize = 64;

/// The time of one operator among a row's own nodes.
#[derive(Clone, Debug)]
pub(crate) struct OperatorTimes {
    pub(crate) row: usize,
    pub(crate) name: OperatorName,
    /// `[forward, backward]` in a typical step that called the row.
    pub(crate) typical_ms: [f64; 2],
    /// Both passes together, in the mean step.
    pub(crate) mean_ms: f64,
}

/// A uniform random sample of the operators of a run's steps.
pub(super) struct OperatorSample {
    steps: Vec<OperatorSums>,
    steps_seen: usize,
    random: fastrand::Rng,
}

impl Default for OperatorSample {
    fn default() -> Self {
        Self {
            steps: Vec::new(),
            steps_seen: 0,
            random: fastrand::Rng::with_seed(0),
        }
    }
}

impl OperatorSample {
    /// Adds one step, which is the mean of `sums`.
    pub(super) fn add(&mut self, sums: &OperatorSums) {
        if sums.steps == 0 {
            return;
        }
        self.steps_seen += 1;
        let by_layer = || OperatorSums {
            steps: sums.steps,
            by_layer: sums.by_layer.clone(),
            ..OperatorSums::default()
        };
        if self.steps.len() < MAX_STEPS {
            self.steps.push(by_layer());
        } else if let Some(step) = self.steps.get_mut(self.random.usize(..self.steps_seen)) {
            *step = by_layer();
        }
    }

    pub(super) fn times(
        &self,
        row_indices: &HashMap<LayerId, usize>,
        typical_quantile: f64,
    ) -> Vec<OperatorTimes> {
        let mut by_operator = BTreeMap::<_, Vec<[f64; 2]>>::new();
        let mut steps_of_layer = HashMap::<LayerId, usize>::new();
        for sums in &self.steps {
            for (key, cost) in &sums.by_layer {
                let times = [cost.forward_ns, cost.backward_ns];
                let mean_ms = times.map(|time| time.as_millis() / sums.steps as f64);
                by_operator.entry(key).or_default().push(mean_ms);
            }
            let layers: HashSet<_> = sums.by_layer.keys().map(|(layer, _)| *layer).collect();
            for layer in layers {
                *steps_of_layer.entry(layer).or_default() += 1;
            }
        }
        let operators = by_operator.into_iter();
        let operators = operators.filter_map(|((layer, name), mut steps)| {
            steps.resize(*steps_of_layer.get(layer)?, [0.0; 2]);
            let typical = |direction: usize| {
                let times = steps.iter().map(|times| times[direction]).collect();
                quantile(times, typical_quantile).unwrap_or(0.0)
            };
            Some(OperatorTimes {
                row: *row_indices.get(layer)?,
                name: name.clone(),
                typical_ms: [0, 1].map(typical),
                mean_ms: steps.as_flattened().iter().sum::<f64>() / self.steps.len() as f64,
            })
        });
        operators.collect()
    }
}

/// Divides each row's nodes and activation bytes among the `operators` of the step that they come
/// from. A row gets only figures that add up to its own, which the bytes of a recomputed block do
/// not.
pub(super) fn add_counts(
    rows: &mut [Row],
    row_indices: &HashMap<LayerId, usize>,
    operators: &StepOperators,
    graphs: &HashMap<u32, Graph>,
) {
    // The most that each operator of each layer retains in one of the stored graphs.
    let mut stored = HashMap::<_, u64>::new();
    for graph in operators.graphs.iter().filter_map(|id| graphs.get(id)) {
        let mut own = HashMap::<_, f64>::new();
        for (node, retained) in graph.nodes.iter().zip(graph.retained()) {
            *own.entry((node.layer, node.op.name())).or_default() += retained.bytes;
        }
        for (key, bytes) in own {
            let most = stored.entry(key).or_default();
            *most = (bytes as u64).max(*most);
        }
    }

    for (key @ (layer, name), cost) in &operators.sums.by_layer {
        let is_counted = cost.calls > 0 && name != UNTRACKED;
        let Some(&index) = row_indices.get(layer).filter(|_| is_counted) else {
            continue;
        };
        let row = &mut rows[index];
        row.nodes_by_operator.insert(name.to_string(), cost.calls);
        if let Some(&bytes) = stored.get(key).filter(|&&bytes| bytes > 0) {
            row.bytes_by_operator.insert(name.to_string(), bytes);
        }
    }
    for (layer, &index) in row_indices {
        let (row, constants) = (
            &mut rows[index],
            stored.get(&(*layer, Operator::Constant.name())),
        );
        let of_operators = row
            .bytes_by_operator
            .values()
            .copied()
            .fold(0, u64::saturating_add);
        // A constant from before the forward pass is in the graph, but is not the row's.
        let own = constants.map_or(0, |&bytes| {
            bytes.min(row.activation_bytes.saturating_sub(of_operators))
        });
        row.bytes_by_operator
            .extend((own > 0).then(|| (UNTRACKED.to_owned(), own)));
    }
    for row in rows {
        for (counts, total) in [
            (&mut row.nodes_by_operator, row.nodes),
            (&mut row.bytes_by_operator, row.activation_bytes),
        ] {
            if counts.len() > MAX_COUNTED || !adds_up(counts, total) {
                counts.clear();
            }
        }
    }
}

/// Whether counts by operator are all of `total`.
pub(crate) fn adds_up(counts: &BTreeMap<String, u64>, total: u64) -> bool {
    counts.values().copied().try_fold(0, u64::checked_add) == Some(total)
}
