//! Which variables each call of a trace used, as evidence of which instance it is.

use crate::capture::Trace;

/// A graph shows only the first use of each variable, so a call may have used more than these.
pub(super) struct UsedVariables {
    /// A call's index and a variable's tensor number, in order.
    uses: Vec<(usize, usize)>,
    /// For each call, the index of the last call inside it.
    last_inside: Vec<usize>,
}

impl UsedVariables {
    /// A variable that has no name and is newer than `horizon` may be made anew for each step, so
    /// it is no evidence. The first graph sets the horizon.
    pub(super) fn new(trace: &Trace, horizon: &mut Option<usize>) -> Self {
        let mut uses = Vec::new();
        for survey in trace.graphs() {
            let newest_node = || survey.nodes.iter().map(|node| node.ordinal).max();
            *horizon = horizon.or_else(newest_node);
            let lasting = survey.variables.iter().filter(|variable| {
                Some(variable.ordinal) < *horizon || survey.names.contains_key(&variable.ordinal)
            });
            uses.extend(lasting.map(|variable| (variable.user.index(), variable.ordinal)));
        }
        uses.sort_unstable();

        let mut last_inside = Vec::from_iter(0..trace.calls.len());
        for (index, call) in trace.calls.iter().enumerate().rev() {
            let parent = call.parent.index();
            last_inside[parent] = last_inside[parent].max(last_inside[index]);
        }
        Self { uses, last_inside }
    }

    /// The uses by a call and the calls inside it.
    pub(super) fn by(&self, call: usize) -> &[(usize, usize)] {
        let start = self.uses.partition_point(|&(user, _)| user < call);
        let end = self
            .uses
            .partition_point(|&(user, _)| user <= self.last_inside[call]);
        &self.uses[start..end]
    }
}
