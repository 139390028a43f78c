//! Combines the forward times that a GPU's events cannot tell apart.
//!
//! Neither a custom operation nor untracked work can run again, and no other thread can record an
//! event in candle's stream. If a marked layer has several kinds of them, only their sum is known.

use std::collections::BTreeSet;

use candle_meter_record::{Nanos, Operator, OperatorName, UNTRACKED};
use rustc_hash::FxHashMap;

use crate::capture::{Activity, Trace};
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::StepGraph;

/// A row's name has no more parts than this.
const MAX_NAMES: usize = 4;

/// The name of each such sum, such as `flash+sigmoid`, by its mark.
pub(super) struct CombinedRows(FxHashMap<usize, OperatorName>);

impl CombinedRows {
    pub(super) fn find(trace: &Trace, graph: &StepGraph<'_>, slices: &[Slice]) -> Self {
        let of_mark = |own: &[Slice]| {
            let is_backward = matches!(trace.marks[own[0].mark].activity, Activity::Backward(_));
            let has_device_time = own[0].host_time.is_some();
            let own_names = own.iter().filter_map(|slice| unseen_name(graph, slice));
            let names: BTreeSet<_> =
                (has_device_time && !is_backward).then(|| own_names.collect())?;
            let more = (names.len() > MAX_NAMES).then_some("...");
            let parts: Vec<_> = names.into_iter().take(MAX_NAMES).chain(more).collect();
            (parts.len() > 1).then(|| (own[0].mark, parts.join("+").into()))
        };
        let marks = slices.chunk_by(|a, b| a.mark == b.mark);
        Self(marks.filter_map(of_mark).collect())
    }

    /// The row that has the slice's time, if that is not its operator's.
    pub(super) fn row(&self, graph: &StepGraph<'_>, slice: &Slice) -> Option<OperatorName> {
        unseen_name(graph, slice)?;
        self.0.get(&slice.mark).cloned()
    }
}

/// The name of work that took time, and cannot run again.
fn unseen_name<'a>(graph: &'a StepGraph<'_>, slice: &Slice) -> Option<&'a str> {
    match slice.content {
        _ if slice.time == Nanos::ZERO => None,
        Content::Node(node) => match &graph.nodes[node].op {
            Operator::Custom(name) => Some(name),
            _ => None,
        },
        Content::Untracked(tensors) => (tensors > 0).then_some(UNTRACKED),
    }
}
