//! Which variables each call of a trace used, as evidence of which instance it is.

use rustc_hash::FxHashSet;

use crate::capture::{Trace, Use};

/// A variable that has no name and is newer than the first graph may be made anew for each step, so
/// only its size is evidence.
#[derive(Default)]
pub(super) struct Horizons {
    /// The newest tensor of the first graph that went backward.
    trained: Option<usize>,
    /// The same for the first that was only evaluated.
    evaluated: Option<usize>,
}

pub(super) struct UsedVariables {
    /// In the order of the calls.
    uses: Vec<(Use, Lifetime)>,
    /// For each call, the index of the last call inside it.
    last_inside: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lifetime {
    Named,
    Lasting,
    Unknown,
}

/// What one call used, with the calls inside it. It is empty too if the call was in no graph.
#[derive(Default)]
pub(super) struct Variables {
    /// The numbers of those that outlast a step.
    pub(super) lasting: Vec<usize>,
    /// The elements of them all.
    pub(super) size: usize,
    pub(super) any_is_named: bool,
}

impl UsedVariables {
    pub(super) fn new(trace: &Trace, horizons: &mut Horizons) -> Self {
        let mut sources = Vec::new();
        for survey in trace.graphs() {
            let newest_node = || survey.nodes.iter().map(|node| node.ordinal).max();
            horizons.trained = horizons.trained.or_else(newest_node);
            sources.push((survey.uses, survey.names));
        }
        let stand_ins = trace.graphs().flat_map(|survey| survey.stand_ins);
        let stand_ins: FxHashSet<_> = stand_ins.map(|variable| variable.ordinal).collect();
        if let Some(observed) = &trace.observed {
            if trace.surveys.is_empty() {
                horizons.evaluated.get_or_insert(observed.newest);
            }
            sources.push((&observed.uses, &observed.names));
        }

        let horizon = horizons.trained.max(horizons.evaluated);
        let mut uses = Vec::new();
        for (all, names) in sources {
            let all = all
                .iter()
                .filter(|used| !stand_ins.contains(&used.variable));
            uses.extend(all.map(|&used| match used.variable {
                variable if names.contains_key(&variable) => (used, Lifetime::Named),
                variable if Some(variable) < horizon => (used, Lifetime::Lasting),
                _ => (used, Lifetime::Unknown),
            }));
        }
        uses.sort_unstable();
        uses.dedup();

        let mut last_inside: Vec<_> = (0..trace.calls.len()).collect();
        for (index, call) in trace.calls.iter().enumerate().rev() {
            let parent = call.parent.index();
            last_inside[parent] = last_inside[parent].max(last_inside[index]);
        }
        Self { uses, last_inside }
    }

    pub(super) fn by(&self, call: usize) -> Variables {
        let start = self.uses.partition_point(|(used, _)| used.call < call);
        let last = self.last_inside[call];
        let end = self.uses.partition_point(|(used, _)| used.call <= last);
        let mut uses = self.uses[start..end].to_vec();
        uses.sort_unstable_by_key(|&(used, lifetime)| (used.variable, lifetime));
        uses.dedup_by_key(|(used, _)| used.variable);

        let mut variables = Variables::default();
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
