//! [`ScalableStep`], a profile's step as kernels, at any batch size and sequence length.

use std::borrow::Cow;

use candle_meter_record::{Backend, Dimensions, Graph, Kernel, Operator, SecondShape};
use rustc_hash::FxHashMap;

use super::graph_samples::GraphSample;
use super::profile::Profile;
use super::shape::Shape;
use super::step_cost::StepCost;
use crate::cost_model::Cost;

/// A profile's step. Its kernels are in *groups*: the nodes of one operator in one row of the profile. A
/// profile with no graph has a group for each row, whose kernels come from the row's totals.
pub struct ScalableStep<'a> {
    profile: &'a Profile,
    sample: Option<&'a GraphSample>,
    graphs: Vec<ScalableGraph<'a>>,
    /// How many times each group's nodes run in a step, as with accumulated gradients.
    repeats: Vec<f64>,
    /// The shape in which it was measured.
    pub shape: Shape,
}

struct ScalableGraph<'a> {
    graph: &'a Graph,
    dimensions: Option<Dimensions>,
    groups: Vec<Option<usize>>,
}

impl<'a> ScalableStep<'a> {
    /// Looks for the batch and the sequence in the profile's graphs.
    pub fn new(profile: &'a Profile) -> Self {
        let Some(sample) = profile.samples.main() else {
            let sizes = profile
                .rows
                .first()
                .map(|row| row.sizes)
                .filter(|sizes| sizes[1] > 0.0);
            let shape = sizes.map_or(
                Shape {
                    batch: 1.0,
                    seq: 1.0,
                },
                |sizes| Shape::mean(&sizes),
            );
            let repeats = vec![1.0; profile.rows.len()];
            return Self {
                profile,
                sample: None,
                graphs: Vec::new(),
                repeats,
                shape,
            };
        };
        let keys = sample
            .operators
            .iter()
            .map(|times| (times.row, times.op.clone()));
        let indices: FxHashMap<_, usize> = keys.zip(0..).collect();
        let mut nodes = vec![0.0; sample.operators.len()];
        let mut graphs = Vec::new();
        for graph in &sample.graphs {
            let keys = graph
                .nodes
                .iter()
                .map(|node| (node.layer.0 as usize, node.op.name()));
            let groups: Vec<_> = keys.map(|key| indices.get(&key).copied()).collect();
            groups
                .iter()
                .flatten()
                .for_each(|&group| nodes[group] += 1.0);
            graphs.push(ScalableGraph {
                graph,
                dimensions: None,
                groups,
            });
        }
        let calls = sample
            .operators
            .iter()
            .map(|times| times.calls / sample.steps);
        let repeats: Vec<f64> = (calls.clone().zip(&nodes))
            .map(|(calls, nodes)| {
                Some(calls / nodes)
                    .filter(|repeats| repeats.is_normal())
                    .unwrap_or(1.0)
            })
            .collect();

        let passes = profile
            .latest_run
            .memory
            .as_ref()
            .and_then(|memory| memory.passes);
        let Shape { batch, seq } = sample.shape;
        let batch_of_pass = (batch / passes.unwrap_or(1).max(1) as f64).ceil() as usize;
        let other = profile.samples.other_than(sample.shape);
        for (index, own) in graphs.iter_mut().enumerate() {
            let second = other.and_then(|other| {
                let factors = [other.shape.batch / batch, other.shape.seq / seq];
                Some(SecondShape {
                    graph: other.graphs.get(index)?,
                    factors,
                })
            });
            let find = |second| {
                Dimensions::find(
                    own.graph,
                    batch_of_pass.max(1),
                    seq.round() as usize,
                    second,
                )
            };
            // A larger batch may have been more passes of the same size.
            own.dimensions = find(second).or_else(|| second.and_then(|_| find(None)));
        }
        Self {
            profile,
            sample: Some(sample),
            graphs,
            repeats,
            shape: sample.shape,
        }
    }

    /// Whether its kernels come from a graph.
    pub fn has_graph(&self) -> bool {
        self.sample.is_some()
    }

    /// Says what is only assumed in changing its shape by these `factors`.
    pub fn assumptions(&self, factors: [f64; 2]) -> Option<String> {
        let (sample, Shape { batch, seq }) =
            (self.sample.filter(|_| factors != [1.0; 2])?, self.shape);
        let found = || {
            self.graphs
                .iter()
                .filter_map(|graph| graph.dimensions.as_ref())
        };
        let settle = "A second run at another batch size settles that";
        Some(if found().next().is_none() {
            format!(
                "no dimension in the graph is the batch of {batch}, so all work is taken to grow with the tokens. {settle}"
            )
        } else if factors[1] != 1.0 && !found().any(Dimensions::has_sequence) {
            format!(
                "no dimension in the graph is the sequence of {seq:.0}, so a longer one is taken as a larger batch"
            )
        } else if !sample.has_samples {
            format!(
                "the run did not count its samples, so its batch is taken to be {batch}, the first dimension of its layers' results. `step.samples` settles that"
            )
        } else if found().any(|dimensions| dimensions.is_guessed) {
            format!(
                "more than one dimension has the size of the batch, {batch}, so the first is taken to be the batch. {settle}"
            )
        } else {
            return None;
        })
    }

    /// The number of elements in each variable, and how many have that size.
    pub fn variables(&self) -> Vec<(f64, f64)> {
        if self.sample.is_none() {
            // A layer with parameters mostly has two tensors: a weight, and a small bias.
            let owners = self.profile.rows.iter().filter(|row| row.parameters > 0);
            return owners
                .flat_map(|row| [(row.parameters as f64, 1.0), (1.0, 1.0)])
                .collect();
        }
        let nodes = self.graphs.iter().flat_map(|own| &own.graph.nodes);
        let sizes: Vec<_> = nodes
            .filter(|node| node.op == Operator::Variable)
            .map(|node| node.elements())
            .collect();
        // Several graphs may have one variable, and the optimizer may not have them all.
        let account = self
            .profile
            .latest_run
            .memory
            .as_deref()
            .filter(|account| account.optimized.bytes > 0);
        let trained = account.map_or(1.0, |account| {
            account.optimized.bytes as f64 / account.parameter_bytes as f64
        });
        let share = (trained.min(1.0) * self.profile.parameters() as f64
            / sizes.iter().sum::<f64>())
        .min(1.0);
        sizes.into_iter().map(|size| (size, share)).collect()
    }

    /// The cost of a step of this `shape`, from that of each kernel.
    pub fn cost(
        &self,
        shape: Shape,
        backend: Backend,
        mut cost_of: impl FnMut(Kernel) -> Cost,
    ) -> StepCost {
        let mut step = StepCost {
            groups: vec![Default::default(); self.repeats.len()],
            total: Cost::default(),
            peak_bytes: 0.0,
            tokens: shape.batch * shape.seq,
        };
        for (row, costs) in self
            .profile
            .rows
            .iter()
            .zip(&mut step.groups)
            .filter(|_| self.sample.is_none())
        {
            let mut add =
                |direction: usize, kernel, times| costs[direction].add(&cost_of(kernel), times);
            row.totals_at(&shape.sizes())
                .kernels(self.profile.dtype.bytes(), &mut add);
        }
        let is_recomputed = |own: &ScalableGraph<'_>| {
            own.graph
                .nodes
                .iter()
                .any(|node| node.op == Operator::Recompute)
        };
        let has_blocks = self.graphs.iter().any(is_recomputed);
        let factors = [shape.batch / self.shape.batch, shape.seq / self.shape.seq];
        for own in &self.graphs {
            let (graph, factors, growth) = own.resized(factors);
            let runs_twice = has_blocks && !is_recomputed(own);
            graph.kernels(|node, direction, kernel| {
                let Some(group) = own.groups[node] else {
                    return;
                };
                let calls = own
                    .dimensions
                    .as_ref()
                    .map_or(1.0, |found| found.calls(node, factors));
                let (cost, times) = (cost_of(kernel), growth * calls * self.repeats[group]);
                step.groups[group][direction].add(&cost, times);
                if runs_twice && direction == 0 {
                    step.groups[group][1].add(&cost, times);
                }
            });
            if backend != Backend::Gpu {
                let account = self.profile.latest_run.memory.as_deref();
                let in_update = account.map_or(0, |account| account.floor().peak_bytes) as f64;
                let peak_bytes = graph
                    .peak_bytes(backend)
                    .max(graph.retained_bytes() + in_update);
                step.peak_bytes = step.peak_bytes.max(growth * peak_bytes);
            }
        }
        step.groups
            .as_flattened()
            .iter()
            .for_each(|cost| step.total.add(cost, 1.0));
        step
    }
}

impl<'a> ScalableGraph<'a> {
    /// The graph, the factors that it was resized by, and the factor by which its whole work must grow.
    fn resized(&self, factors @ [batch, seq]: [f64; 2]) -> (Cow<'a, Graph>, [f64; 2], f64) {
        match &self.dimensions {
            Some(found) if factors != [1.0; 2] => {
                let factors = if found.has_sequence() {
                    factors
                } else {
                    [batch * seq, 1.0]
                };
                (Cow::Owned(found.resize(self.graph, factors)), factors, 1.0)
            }
            _ => (Cow::Borrowed(self.graph), [1.0; 2], batch * seq),
        }
    }
}
