//! Collects the variables that each call of a trace used, as evidence of which layer instance it
//! is.

use candle_meter_record::Operator;
use rustc_hash::FxHashSet;

use crate::capture::Trace;
use crate::graph::{Role, SnapshotView, VariableUse};

/// Where the run's first graphs end, as tensor ids. An unnamed variable that is newer may be
/// created anew in each step, so only its size counts as evidence.
#[derive(Default)]
pub(super) struct FirstGraphIds {
    /// The newest tensor of the first graph that had a backward pass.
    trained: Option<usize>,
    /// The newest tensor of the first graph that was only evaluated.
    evaluated: Option<usize>,
}

pub(super) struct UsedVariables {
    /// In the order of the calls.
    uses: Vec<(VariableUse, Lifetime)>,
    /// For each call, the index of the last call inside it.
    last_inside: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lifetime {
    Named,
    Lasting,
    Unknown,
}

/// The variables that one call used, including the calls inside it. Empty if the call was in no
/// graph.
#[derive(Default)]
pub(super) struct CallVariables {
    /// The ids of those that outlast a step.
    pub(super) lasting: Vec<usize>,
    /// The number of elements in all of them.
    pub(super) size: usize,
    pub(super) any_is_named: bool,
}

impl UsedVariables {
    pub(super) fn new(trace: &Trace, first_graphs: &mut FirstGraphIds) -> Self {
        let mut all = Vec::new();
        for snapshot in trace.graphs() {
            let newest_node = || snapshot.nodes.iter().map(|node| node.tensor_id).max();
            first_graphs.trained = first_graphs.trained.or_else(newest_node);
            all.extend(uses_in(snapshot));
        }
        let proxies = trace
            .graphs()
            .flat_map(|snapshot| snapshot.with_role(Role::Proxy));
        let proxies: FxHashSet<_> = proxies.map(|variable| variable.tensor_id).collect();
        if let Some(observed) = &trace.observed {
            if trace.snapshots.is_empty() {
                first_graphs.evaluated.get_or_insert(observed.newest);
            }
            all.extend(&observed.uses);
        }

        let cutoff = first_graphs.trained.max(first_graphs.evaluated);
        all.retain(|used| !proxies.contains(&used.variable));
        let with_lifetime = |used: VariableUse| match used.variable {
            variable if trace.names.contains_key(&variable) => (used, Lifetime::Named),
            variable if Some(variable) < cutoff => (used, Lifetime::Lasting),
            _ => (used, Lifetime::Unknown),
        };
        let mut uses: Vec<_> = all.into_iter().map(with_lifetime).collect();
        uses.sort_unstable();
        uses.dedup();

        let mut last_inside: Vec<_> = (0..trace.calls.len()).collect();
        for (index, call) in trace.calls.iter().enumerate().rev() {
            let parent = call.parent.index();
            last_inside[parent] = last_inside[parent].max(last_inside[index]);
        }
        Self { uses, last_inside }
    }

    pub(super) fn of_call(&self, call: usize) -> CallVariables {
        let start = self.uses.partition_point(|(used, _)| used.call < call);
        let last = self.last_inside[call];
        let end = self.uses.partition_point(|(used, _)| used.call <= last);
        let mut uses = self.uses[start..end].to_vec();
        uses.sort_unstable_by_key(|&(used, lifetime)| (used.variable, lifetime));
        uses.dedup_by_key(|(used, _)| used.variable);

        let mut variables = CallVariables::default();
        for (used, lifetime) in uses {
            variables.size += used.elements;
            variables.any_is_named |= lifetime == Lifetime::Named;
            if lifetime != Lifetime::Unknown {
                variables.lasting.push(used.variable);
            }
        }
        variables
    }
}

fn uses_in(snapshot: SnapshotView<'_>) -> impl Iterator<Item = VariableUse> {
    snapshot
        .with_role(Role::Differentiated)
        .flat_map(move |node| {
            let variables = snapshot
                .inputs(node)
                .filter(|input| input.op == Operator::Variable);
            variables.map(move |variable| VariableUse {
                call: node.owner.index(),
                variable: variable.tensor_id,
                elements: snapshot.dims(variable).iter().product(),
            })
        })
}
