//! The graphs of up to two shapes of step, with the measured time of each operator in them.

use candle_meter_record::{Graph, LayerId, Node, Operator, OperatorName, StepOperators};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::shape::Shape;

/// One gives the model, and a second tells which of its dimensions is the batch.
const MAX_SAMPLES: usize = 2;
/// A step replaces a sample if it has so many times its tokens. Larger steps extrapolate better.
const GROWTH_TO_REPLACE: f64 = 1.25;

/// The graphs of one kind of step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GraphSample {
    /// The step's shape.
    pub shape: Shape,
    /// Whether the program counted its samples. If not, the batch is a layer's first dimension.
    pub has_samples: bool,
    /// Each node's `layer` is the index of its row in the profile.
    pub graphs: Vec<Graph>,
    is_of_latest_run: bool,
    /// How many steps the times are summed over, after older ones have been given less weight.
    pub(super) steps: f64,
    pub(super) operators: Vec<OperatorTimes>,
    /// The ids of its graphs in the run that is being read, and the index of each of its `operators`.
    #[serde(skip)]
    ids: Vec<u32>,
    #[serde(skip)]
    indices: FxHashMap<(usize, OperatorName), usize>,
}

/// The sums for the nodes of one operator in one row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct OperatorTimes {
    pub(super) row: usize,
    pub(super) op: OperatorName,
    pub(super) calls: f64,
    /// Forward and backward.
    pub(super) seconds: [f64; 2],
    pub(super) page_faults: f64,
}

impl GraphSample {
    fn tokens(&self) -> f64 {
        self.shape.batch * self.shape.seq
    }

    fn times_of(&mut self, row: usize, op: OperatorName) -> &mut OperatorTimes {
        let index = *self
            .indices
            .entry((row, op))
            .or_insert_with_key(|(row, op)| {
                self.operators.push(OperatorTimes {
                    row: *row,
                    op: op.clone(),
                    ..OperatorTimes::default()
                });
                self.operators.len() - 1
            });
        &mut self.operators[index]
    }
}

/// A step's graphs and times, as a run gives them.
pub(super) struct DetailedStep<'a> {
    pub(super) shape: Shape,
    pub(super) has_samples: bool,
    pub(super) operators: &'a StepOperators,
    /// All that the run has stored, by their ids.
    pub(super) graphs: &'a FxHashMap<u32, Graph>,
}

/// The samples of a profile.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct GraphSamples(Vec<GraphSample>);

impl GraphSamples {
    /// The one to predict from: the largest of the latest run that has any.
    pub fn main(&self) -> Option<&GraphSample> {
        let key = |sample: &&GraphSample| {
            (
                sample.is_of_latest_run,
                sample.shape.batch > 1.0,
                sample.tokens() as u64,
            )
        };
        self.0.iter().max_by_key(key)
    }

    /// One whose shape is not this one.
    pub fn other_than(&self, shape: Shape) -> Option<&GraphSample> {
        self.0.iter().find(|sample| sample.shape != shape)
    }

    pub(super) fn nodes(&self) -> usize {
        let graphs = self.0.iter().flat_map(|sample| &sample.graphs);
        graphs.map(|graph| graph.nodes.len()).sum()
    }

    /// Marks them as those of an earlier run.
    pub(super) fn inherit(&mut self) {
        for sample in &mut self.0 {
            (sample.is_of_latest_run, sample.ids) = (false, Vec::new());
        }
    }

    /// Adds the step's times to the sample that has its graphs. Returns whether that is a new one.
    pub(super) fn add(
        &mut self,
        step: &DetailedStep<'_>,
        mut row_of: impl FnMut(LayerId) -> Option<usize>,
    ) -> bool {
        let ids = &step.operators.graphs;
        let known =
            (self.0.iter()).position(|sample| sample.ids == *ids && sample.shape == step.shape);
        let Some(index) = known
            .filter(|_| !ids.is_empty())
            .or_else(|| self.insert(step, &mut row_of))
        else {
            return false;
        };
        let sample = &mut self.0[index];
        sample.steps += 1.0;
        for ((layer, op), cost) in &step.operators.sums.by_layer {
            if let Some(row) = row_of(*layer) {
                let times = sample.times_of(row, op.clone());
                times.calls += cost.calls as f64;
                times.seconds[0] += cost.forward_ns.as_secs();
                times.seconds[1] += cost.backward_ns.as_secs();
                times.page_faults += cost.page_faults as f64;
            }
        }
        known.is_none()
    }

    /// Reduces the weight of the times to at most `steps` steps, and multiplies each row's by its `factor`.
    pub(super) fn decay(&mut self, steps: f64, factor: impl Fn(usize) -> f64) {
        for sample in &mut self.0 {
            let kept = (steps / sample.steps).min(1.0);
            sample.steps *= kept;
            for times in &mut sample.operators {
                times.calls *= kept;
                times.page_faults *= kept;
                times.seconds = times
                    .seconds
                    .map(|seconds| seconds * kept * factor(times.row));
            }
        }
    }

    fn insert(
        &mut self,
        step: &DetailedStep<'_>,
        row_of: &mut impl FnMut(LayerId) -> Option<usize>,
    ) -> Option<usize> {
        let (ids, shape) = (&step.operators.graphs, step.shape);
        let of_this_shape = self.0.iter().position(|sample| sample.shape == shape);
        let least_useful = (0..self.0.len())
            .min_by_key(|&index| {
                (
                    self.0[index].is_of_latest_run,
                    self.0[index].tokens() as u64,
                )
            })
            .filter(|_| self.0.len() >= MAX_SAMPLES);
        let replaced = of_this_shape.or(least_useful);
        let is_better = |index: usize| {
            !self.0[index].is_of_latest_run
                || shape.batch * shape.seq >= GROWTH_TO_REPLACE * self.0[index].tokens()
        };
        if ids.is_empty() || !replaced.is_none_or(is_better) {
            return None;
        }
        let graphs: Option<Vec<_>> = ids.iter().map(|id| step.graphs.get(id).cloned()).collect();
        let mut graphs = graphs?;
        mark_block_inputs(&mut graphs);
        let mut sample = GraphSample {
            shape,
            has_samples: step.has_samples,
            graphs: Vec::new(),
            is_of_latest_run: true,
            steps: 0.0,
            operators: Vec::new(),
            ids: ids.clone(),
            indices: FxHashMap::default(),
        };
        for node in graphs.iter_mut().flat_map(|graph| &mut graph.nodes) {
            let row = row_of(node.layer).or_else(|| row_of(LayerId::UNOWNED))?;
            node.layer = LayerId(row as u32);
            if !node.op.is_leaf() {
                sample.times_of(row, node.op.name());
            }
        }
        sample.graphs = graphs;
        replaced.map(|index| self.0.remove(index));
        self.0.push(sample);
        Some(self.0.len() - 1)
    }
}

/// A recomputed block runs on variables that are copies of its inputs. They grow with the batch, so
/// they become constants here.
fn mark_block_inputs(graphs: &mut [Graph]) {
    let mut shapes = FxHashSet::default();
    for graph in graphs.iter() {
        let blocks = graph
            .nodes
            .iter()
            .filter(|node| node.op == Operator::Recompute);
        let inputs = blocks
            .flat_map(|node| &node.inputs)
            .filter_map(|&input| graph.nodes.get(input as usize));
        shapes.extend(
            inputs
                .filter(|input| input.op != Operator::Variable)
                .map(|input| input.dims.clone()),
        );
    }
    let is_copy = |node: &&mut Node| node.op == Operator::Variable && shapes.contains(&node.dims);
    for node in graphs
        .iter_mut()
        .flat_map(|graph| &mut graph.nodes)
        .filter(is_copy)
    {
        node.op = Operator::Constant;
    }
}
