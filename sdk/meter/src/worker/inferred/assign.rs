//! Assigns each node of a marked call to a module, from the weights that it uses and from where its
//! inputs were made.
//!
//! A node that combines a weight with data is in that weight's module, as are the weight's views
//! and whatever lies between two such nodes. Any other node is in a module around those: the
//! innermost that has all its inputs.

use candle_meter_record::{LayerId, Operator};
use rustc_hash::{FxHashMap, FxHashSet};

use super::modules::Scope;
use super::pass::Pass;
use super::repeats::{self, Repeat};
use super::{adapters, norms};
use crate::worker::parameters::Parameters;
use crate::worker::step_graph::StepGraph;

/// A product is followed by at most a reshape and the bias's views before the bias is added.
const NODES_TO_BIAS: usize = 5;

/// A row that the program did not mark.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Inferred {
    Module(usize),
    /// The work between an outermost module and the next, such as an activation.
    After(usize),
    /// The work between the last module and the loss.
    Loss,
    /// The untracked work before a module, in a model that has variables with no gradient.
    NoGradient,
}

/// The modules of the nodes of a pass.
pub(super) struct Assignment<'a> {
    pub(super) pass: Pass<'a>,
    pub(super) scope: Scope<'a>,
    /// The module of each node that is sure to be in one.
    pub(super) modules: Vec<Option<usize>>,
    /// The positions at which a module is called again, each with that module.
    pub(super) repeats: FxHashMap<usize, usize>,
    /// The positions that add an untracked frozen product to its adapter, each with that constant.
    pub(super) frozen_products: FxHashMap<usize, usize>,
    /// The kind of each innermost module that has one, with the variable that gave it.
    kinds: FxHashMap<usize, (Option<&'static str>, usize)>,
}

impl<'a> Assignment<'a> {
    /// `is_from_other_layer` tells whether a node was made by another marked layer with weights.
    pub(super) fn new(
        graph: &'a StepGraph<'a>,
        scope: Scope<'a>,
        nodes: &'a [usize],
        parameters: &Parameters,
        is_from_other_layer: impl Fn(usize) -> bool,
    ) -> Self {
        let mut assignment = Self {
            pass: Pass { graph, nodes },
            scope,
            modules: vec![None; nodes.len()],
            repeats: FxHashMap::default(),
            frozen_products: FxHashMap::default(),
            kinds: FxHashMap::default(),
        };
        assignment.assign_uses(parameters);
        assignment.assign_views();
        for position in 0..nodes.len() {
            assignment.extend_layer(position);
            let (pass, modules) = (assignment.pass, &mut assignment.modules);
            adapters::extend_merged(pass, scope, modules, position);
            if let Some(constant) = adapters::extend_parallel(pass, scope, modules, position) {
                assignment.frozen_products.insert(position, constant);
            }
        }
        for repeat in repeats::find(assignment.pass, scope, &assignment.modules) {
            assignment.repeats.insert(repeat.start, repeat.module);
            assignment.extend_cell(&repeat);
        }
        for (module, &node) in assignment.modules.iter_mut().zip(nodes) {
            if module.is_none()
                && graph
                    .inputs(node)
                    .iter()
                    .any(|&input| is_from_other_layer(input))
            {
                *module = Some(scope.base);
            }
        }
        assignment
    }

    fn assign_uses(&mut self, parameters: &Parameters) {
        let scope = self.scope;
        let is_own = |&variable: &usize| parameters.user(variable) == Some(scope.layer);
        let (mut tables, mut tied) = (FxHashSet::default(), Vec::new());
        for position in 0..self.pass.nodes.len() {
            let own = self.pass.variables(position).filter(is_own);
            let modules = own.filter_map(|variable| scope.of_variable(variable));
            self.modules[position] = modules.reduce(|a, b| scope.common(a, b));
            let mut variables = self.pass.variables(position);
            match self.pass.op(position) {
                Operator::IndexSelect { .. } => tables.extend(variables),
                Operator::Matmul if variables.any(|id| tables.contains(&id) || !is_own(&id)) => {
                    tied.push(position);
                }
                _ => {}
            }
        }
        // A product with another layer's weight belongs with the bias that is added to it.
        for product in tied {
            let next = (product + 1..self.pass.nodes.len()).take(NODES_TO_BIAS);
            let mut uses =
                next.filter_map(|position| Some((self.pass.op(position), self.modules[position]?)));
            if let Some((Operator::Add, module)) = uses.next() {
                self.modules[product] = Some(module);
            }
        }
    }

    /// Backwards, so that a view that is used twice goes to its first use.
    fn assign_views(&mut self) {
        for position in (0..self.pass.nodes.len()).rev() {
            let Some(module) = self.modules[position] else {
                continue;
            };
            for input in self.pass.inputs(position) {
                if self.pass.graph.nodes[*input].variable.is_some()
                    && let Ok(view) = self.pass.nodes.binary_search(input)
                {
                    self.modules[view] = Some(module);
                }
            }
        }
    }

    /// Adds the nodes that candle-nn's layers have before their first weight or after their last.
    fn extend_layer(&mut self, position: usize) {
        let (Some(module), Some(variable)) =
            (self.modules[position], self.pass.variables(position).next())
        else {
            return;
        };
        let (kind, restores_shape) = match self.pass.op(position) {
            Operator::Matmul => ("linear", true),
            Operator::IndexSelect { .. } => ("embedding", true),
            Operator::Mul if norms::extend(self.pass, &mut self.modules, position, module) => {
                ("norm", false)
            }
            convolution if convolution.is_product() => (convolution.into(), false),
            _ => return,
        };
        if self.scope.is_leaf(module) {
            let (kind, first) = self.kinds.entry(module).or_insert((Some(kind), variable));
            // With several such weights, as an LSTM has, it is more than any one kind.
            kind.take_if(|_| *first != variable);
        }
        if restores_shape && self.pass.is_unflattened(position) {
            self.modules[position + 1].get_or_insert(module);
        }
    }

    /// A recurrent cell does most of its work after its last weight. Between two calls that work is
    /// known to be its own, and so is the same work after the second.
    fn extend_cell(&mut self, repeat: &Repeat) {
        if !self.scope.is_leaf(repeat.module) || self.kind(repeat.module).is_some() {
            return;
        }
        let earlier = repeat.previous_use + 1..repeat.start;
        for (earlier, position) in earlier.zip(repeat.last_use + 1..self.modules.len()) {
            if self.modules[position].is_some() || self.pass.op(earlier) != self.pass.op(position) {
                break;
            }
            self.modules[position] = Some(repeat.module);
        }
    }

    pub(super) fn kind(&self, module: usize) -> Option<&'static str> {
        self.kinds.get(&module)?.0
    }

    /// The row of each node, or `None` where it stays with the marked layer.
    pub(super) fn rows(&self) -> Vec<Option<Inferred>> {
        let scope = self.scope;
        let around = |module| {
            if scope.is_leaf(module) {
                scope.outer(module)
            } else {
                module
            }
        };
        let is_top = scope.layer == LayerId::UNOWNED;
        let ends_in_loss = is_top
            && self
                .pass
                .nodes
                .last()
                .is_some_and(|&last| self.pass.graph.is_loss(last));
        // Where each tensor was made or last read.
        let mut seen_in = FxHashMap::default();
        let (mut rows, mut before) = (Vec::with_capacity(self.pass.nodes.len()), scope.base);
        for run in self.modules.split_inclusive(Option::is_some) {
            let next = run.last().copied().flatten();
            // A layer of a known kind has no work between two of its calls.
            let is_between_calls = self.kind(before).is_some()
                && self.repeats.get(&(rows.len() + run.len() - 1)) == Some(&before);
            let (floor, mut current) = match next {
                _ if is_between_calls => (around(before), around(before)),
                Some(next) if next == before => (before, before),
                Some(next) => (scope.common(before, next), around(before)),
                None => (scope.base, around(before)),
            };
            for own in run {
                let (node, inputs) = (self.pass.nodes[rows.len()], self.pass.inputs(rows.len()));
                let sources = inputs.iter().filter_map(|input| seen_in.get(input));
                current = sources.fold(current, |current, &source| scope.common(current, source));
                if scope.depth(current) < scope.depth(floor) {
                    current = floor;
                }
                let module = own.unwrap_or(current);
                let data = inputs
                    .iter()
                    .filter(|&&input| self.pass.graph.nodes[input].variable.is_none());
                seen_in.extend(data.chain([&node]).map(|&tensor| (tensor, around(module))));
                let follows_a_row = is_top && own.is_none() && before != scope.base;
                rows.push(match module {
                    _ if follows_a_row && next.is_none() && ends_in_loss => Some(Inferred::Loss),
                    _ if module != scope.base => Some(Inferred::Module(module)),
                    _ => follows_a_row.then(|| Inferred::After(self.outermost(before))),
                });
            }
            before = next.unwrap_or(before);
        }
        rows
    }

    fn outermost(&self, mut row: usize) -> usize {
        while self.scope.outer(row) != self.scope.base {
            row = self.scope.outer(row);
        }
        row
    }
}
