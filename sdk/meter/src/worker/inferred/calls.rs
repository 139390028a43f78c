//! Turns the rows that nodes were assigned to into calls, among those that the program marked.

use candle_meter_record::{LayerId, Operator, sort};
use rustc_hash::{FxHashMap, FxHashSet};

use super::assign::{Assignment, Inferred};
use super::cuts::Cut;
use super::modules::Modules;
use crate::capture::{Activity, Trace};
use crate::worker::instances::{Instances, Placement, ROW_LIMIT, Slot};
use crate::worker::node_slots::NodeSlots;
use crate::worker::parameters::{ParameterChanges, Parameters};
use crate::worker::step_graph::StepGraph;

/// What an inferred layer is added to.
pub(in crate::worker) struct Layers<'a> {
    pub(in crate::worker) instances: &'a mut Instances,
    pub(in crate::worker) parameters: &'a mut Parameters,
    pub(in crate::worker) changes: &'a mut ParameterChanges,
    pub(in crate::worker) placement: &'a mut Placement,
}

pub(super) struct CallBuilder<'a> {
    layers: Layers<'a>,
    /// For each slot, its parent's slot and the tensor id at which it begins.
    tree: Vec<(usize, usize)>,
    marked_slots: usize,
    /// The latest call of each row in each marked slot.
    latest: FxHashMap<(usize, Inferred), usize>,
    /// The inferred slot, if any, that each marked slot runs in.
    enclosing: FxHashMap<usize, Option<usize>>,
    trace: &'a Trace,
    cuts: &'a [Cut],
    /// How many modules have no gradient. Each that ran made at least one tensor.
    unreached: usize,
}

impl<'a> CallBuilder<'a> {
    pub(super) fn new(
        trace: &'a Trace,
        cuts: &'a [Cut],
        unreached: usize,
        layers: Layers<'a>,
    ) -> Self {
        let placement = &*layers.placement;
        let mut tree = vec![(0, 0); placement.slots.len()];
        for mark in trace.marks.iter().rev() {
            if let (Activity::Forward(call), Some(id)) = (mark.activity, mark.position.boundary()) {
                let parent = placement.slot(trace.calls[call.index()].parent);
                if parent != placement.slot(call) {
                    tree[placement.slot(call)] = (parent, id);
                }
            }
        }
        Self {
            marked_slots: tree.len(),
            tree,
            latest: FxHashMap::default(),
            enclosing: FxHashMap::default(),
            trace,
            cuts,
            unreached,
            layers,
        }
    }

    pub(super) fn layer(&self, slot: usize) -> LayerId {
        self.layers.placement.slots[slot].layer
    }

    pub(super) fn parameters(&self) -> &Parameters {
        self.layers.parameters
    }

    /// For each slot, the nearest around it whose layer `has_weights`, which may be itself.
    pub(super) fn holders(&self, has_weights: impl Fn(LayerId) -> bool) -> Vec<usize> {
        let mut holders = vec![0];
        for (slot, &(parent, _)) in self.tree.iter().enumerate().skip(1) {
            holders.push(if has_weights(self.layer(slot)) {
                slot
            } else {
                holders[parent]
            });
        }
        holders
    }

    /// The slot directly inside `outer` that `inner` is in, if it is in one.
    pub(super) fn child_towards(&self, outer: usize, mut inner: usize) -> Option<usize> {
        while inner != 0 && self.tree[inner].0 != outer {
            inner = self.tree[inner].0;
        }
        (inner != 0).then_some(inner)
    }

    /// Adds the calls of one forward pass of the `marked` slot. A replay repeats earlier calls.
    pub(super) fn add(
        &mut self,
        assignment: &Assignment<'_>,
        marked: usize,
        is_replay: bool,
        slots: &mut NodeSlots,
    ) {
        let (graph, scope) = (assignment.pass.graph, assignment.scope);
        let mut open = Vec::<(Inferred, usize)>::new();
        let loss_is_marked =
            (assignment.pass.nodes.last()).is_some_and(|&last| slots.of_node[last] != marked);
        for (position, row) in assignment.rows().into_iter().enumerate() {
            let node = assignment.pass.nodes[position];
            let child = self.child_towards(marked, slots.of_node[node]);
            let row = match row {
                Some(Inferred::Module(leaf)) if child.is_some() && scope.is_leaf(leaf) => {
                    Some(scope.outer(leaf))
                        .filter(|&outer| outer != scope.base)
                        .map(Inferred::Module)
                }
                Some(Inferred::After(_)) if child.is_some() => None,
                Some(Inferred::Loss) if child.is_some() || loss_is_marked => None,
                row => row,
            };
            let innermost = |open: &[(Inferred, usize)]| open.last().map_or(marked, |call| call.1);
            let begin = |builder: &mut Self, row, parent| {
                let known = builder.latest.get(&(marked, row)).filter(|_| is_replay);
                let slot = known.copied().unwrap_or_else(|| {
                    builder.add_call(assignment, row, parent, graph.nodes[node].tensor_id)
                });
                builder.latest.insert((marked, row), slot);
                slot
            };

            let rows = with_outer_rows(assignment, row);
            let repeated = assignment
                .repeats
                .get(&position)
                .copied()
                .map(Inferred::Module);
            let kept = (open.iter().zip(&rows))
                .take_while(|&(&(open, _), &row)| open == row && Some(row) != repeated);
            open.truncate(kept.count());
            let after_cut = child
                .is_none()
                .then(|| self.untracked_at_a_cut(graph, node))
                .flatten();
            if after_cut.is_some() {
                open.pop_if(|(row, _)| matches!(*row, Inferred::Module(own) if scope.is_leaf(own)));
            }
            let mut before = innermost(&open);
            let hides_layers =
                after_cut.is_some_and(|tensors| (1..=tensors).contains(&self.unreached));
            if marked == 0 && hides_layers && open.len() < rows.len() {
                before = begin(self, Inferred::NoGradient, before);
            }
            for &row in &rows[open.len()..] {
                open.push((row, begin(self, row, innermost(&open))));
            }
            if let Some(child) = child {
                self.enclosing
                    .entry(child)
                    .or_insert(open.last().map(|call| call.1));
                continue;
            }
            (slots.before_node[node], slots.of_node[node]) = (before, innermost(&open));
            if let Some(&constant) = assignment.frozen_products.get(&position) {
                slots.of_node[constant] = innermost(&open);
                slots.frozen_products.insert(constant);
            }

            match row {
                Some(Inferred::After(_) | Inferred::Loss) => {
                    slots.before_node[node] = innermost(&open)
                }
                Some(Inferred::Module(module)) => {
                    let holder = self.layer(innermost(&open));
                    let own = assignment.pass.variables(position);
                    for variable in
                        own.filter(|&variable| scope.of_variable(variable) == Some(module))
                    {
                        (self.layers.parameters).hand_over(
                            variable,
                            scope.layer,
                            holder,
                            self.layers.changes,
                        );
                    }
                }
                _ => {}
            }
        }
    }

    /// If a layer starts afresh at this node, how many untracked tensors were made just before.
    fn untracked_at_a_cut(&self, graph: &StepGraph<'_>, index: usize) -> Option<usize> {
        let node = &graph.nodes[index];
        let previous = graph.nodes[..index]
            .iter()
            .rfind(|before| !before.op.is_leaf());
        let previous = previous.filter(|before| before.mark == node.mark);
        let start = match previous {
            Some(weight) if weight.variable.is_some() => return None,
            Some(before) => before.tensor_id + 1,
            None => self.trace.marks[node.mark?].position.boundary()? + 1,
        };
        let next = self.cuts.partition_point(|cut| cut.untracked.end <= start);
        let is_at_cut = self.cuts.get(next)?.untracked.contains(&start);
        let tensors = self.trace.calls.count_tensors(start..node.tensor_id);
        (is_at_cut && tensors > 0).then_some(tensors)
    }

    /// Returns the new call's slot, or `parent` if there is no room for its row.
    fn add_call(
        &mut self,
        of: &Assignment<'_>,
        row: Inferred,
        parent: usize,
        first_id: usize,
    ) -> usize {
        let outer = self.layers.placement.slots[parent];
        let outer_row = &self.layers.instances.rows()[outer.layer.0 as usize];
        let (path, kind) = match row {
            Inferred::Module(module) => {
                let kind = of.kind(module);
                (of.scope.path(module).to_owned(), kind.unwrap_or("module"))
            }
            Inferred::After(module) => (format!("after_{}", of.scope.path(module)), "functional"),
            Inferred::Loss => ("loss".to_owned(), "loss"),
            Inferred::NoGradient if parent == 0 => ("no_gradient".to_owned(), "no_gradient"),
            Inferred::NoGradient => (format!("{}.no_gradient", outer_row.name), "no_gradient"),
        };
        let Some(layer) = self.layers.instances.inferred(outer.layer, path, kind) else {
            self.layers.placement.limit = Some(ROW_LIMIT);
            return parent;
        };
        self.layers.parameters.add_layer(layer, self.layers.changes);
        self.layers.placement.slots.push(Slot { layer, depth: 0 });
        self.tree.push((parent, first_id));
        self.tree.len() - 1
    }

    /// Notes the inferred row that each marked layer with weights is in by their names, if any.
    pub(super) fn place_by_names(&mut self, modules: &Modules) {
        let mut calls = FxHashMap::<_, Vec<usize>>::default();
        for slot in self.marked_slots..self.tree.len() {
            calls.entry(self.layer(slot)).or_default().push(slot);
        }
        for slot in 1..self.marked_slots {
            let (parent, start) = self.tree[slot];
            let outer = || {
                let own = modules.inside(self.layer(slot))?.base;
                let row = Inferred::Module(modules.inside(self.layer(parent))?.row(own));
                let calls = calls.get(&self.layer(*self.latest.get(&(parent, row))?))?;
                let begun = calls.partition_point(|&call| self.tree[call].1 < start);
                Some(calls[begun.saturating_sub(1)])
            };
            if let Some(outer) =
                outer().filter(|&outer| self.child_towards(parent, outer).is_some())
            {
                self.enclosing.insert(slot, Some(outer));
            }
        }
    }

    /// Moves marked slots into the inferred ones that they ran in. A row has one parent, so one that
    /// has run in two keeps its marked parent.
    fn nest_marked_slots(&mut self) {
        let mut slots: Vec<_> = self
            .enclosing
            .iter()
            .map(|(&slot, &outer)| (slot, outer))
            .collect();
        slots.sort_unstable();
        let parent_of = |builder: &Self, slot| {
            builder.layers.instances.rows()[builder.layer(slot).0 as usize].inferred_parent
        };
        let mut seen = FxHashSet::default();
        for &(slot, outer) in &slots {
            let (row, outer) = (self.layer(slot), outer.map(|outer| self.layer(outer)));
            if row.0 as usize >= self.layers.placement.known_rows && seen.insert(row) {
                self.layers.instances.set_inferred_parent(row, outer);
            } else if parent_of(self, slot).is_some_and(|parent| Some(parent) != outer) {
                self.layers.instances.set_inferred_parent(row, None);
                self.layers.changes.layers.push(row);
            }
        }
        for (slot, outer) in slots {
            if let Some(outer) = outer.filter(|_| parent_of(self, slot).is_some()) {
                self.tree[slot].0 = outer;
            }
        }
    }

    /// Gives constants, and weights from before the step, to their first use, and puts all calls in order of entry.
    pub(super) fn finish(mut self, graph: &StepGraph<'_>, slots: &mut NodeSlots) {
        for index in (0..graph.nodes.len()).rev() {
            for &input in graph.inputs(index) {
                let (weight, user) = (&graph.nodes[input], slots.of_node[index]);
                // It stays in its marked layer, whose totals must not change.
                let marked = |call| self.layers.placement.slot(call);
                let follows_use = match weight.mark {
                    None => weight.variable.is_some(),
                    Some(_) => {
                        weight.op == Operator::Constant && !slots.frozen_products.contains(&input)
                    }
                };
                let is_in_same_mark = marked(weight.owner) == marked(graph.nodes[index].owner);
                if weight.variable == Some(input)
                    || (follows_use && is_in_same_mark && user >= self.marked_slots)
                {
                    slots.of_node[input] = user;
                }
            }
        }
        self.nest_marked_slots();
        if self.tree.len() == self.marked_slots {
            return;
        }

        let mut later: Vec<_> = (1..self.tree.len()).collect();
        sort::by(&mut later, |&a, &b| self.tree[a].1.cmp(&self.tree[b].1));
        let mut children = vec![Vec::new(); self.tree.len()];
        for slot in later.into_iter().rev() {
            children[self.tree[slot].0].push(slot);
        }
        let placement = self.layers.placement;
        let (mut moved_to, mut ordered, mut waiting) =
            (vec![0; self.tree.len()], Vec::<Slot>::new(), vec![0]);
        while let Some(slot) = waiting.pop() {
            moved_to[slot] = ordered.len();
            let depth = match self.tree[slot].0 {
                0 => 0,
                parent => ordered[moved_to[parent]].depth + 1,
            };
            ordered.push(Slot {
                depth,
                ..placement.slots[slot]
            });
            waiting.extend(&children[slot]);
        }
        placement.slots = ordered;
        for list in [
            &mut placement.slot_of_call,
            &mut slots.of_node,
            &mut slots.before_node,
        ] {
            list.iter_mut().for_each(|slot| *slot = moved_to[*slot]);
        }
    }
}

/// A row and those around it, the outermost first.
fn with_outer_rows(assignment: &Assignment<'_>, row: Option<Inferred>) -> Vec<Inferred> {
    let scope = assignment.scope;
    let outer = |row: &Inferred| match *row {
        Inferred::Module(module) if scope.outer(module) != scope.base => {
            Some(Inferred::Module(scope.outer(module)))
        }
        _ => None,
    };
    let mut rows: Vec<_> = std::iter::successors(row, outer).collect();
    rows.reverse();
    rows
}
