//! The surveys that a trace keeps, end to end in one set of buffers.
//!
//! A small allocation that outlives its backward pass splits the space of a freed tensor, and the
//! next batch's tensor no longer fits there. With buffers for each survey, the process would grow by
//! a tensor for each batch that a step accumulates.

use std::ops::Range;
use std::sync::Arc;

use super::graph::{Node, RunResult, Survey, Use, Variable};
use super::variable_names::VariableNames;

#[derive(Default)]
pub(crate) struct Surveys {
    all: Survey,
    /// Where each one ends in `all`.
    ends: Vec<Lengths>,
    pub(super) names: Arc<VariableNames>,
}

/// One of the [`Surveys`]. The fields are those of a [`Survey`].
#[derive(Clone, Copy)]
pub(crate) struct SurveyView<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) variables: &'a [Variable],
    pub(crate) uses: &'a [Use],
    pub(crate) stand_ins: &'a [Variable],
    pub(crate) results: &'a [RunResult],
    pub(crate) names: &'a VariableNames,
    dims: &'a [usize],
}

#[derive(Clone, Copy, Default)]
struct Lengths {
    nodes: usize,
    variables: usize,
    uses: usize,
    stand_ins: usize,
    results: usize,
    dims: usize,
}

impl Surveys {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = SurveyView<'_>> {
        (0..self.len()).map(|index| {
            let start =
                (index.checked_sub(1)).map_or_else(Lengths::default, |last| self.ends[last]);
            let (all, end) = (&self.all, self.ends[index]);
            SurveyView {
                nodes: &all.nodes[start.nodes..end.nodes],
                variables: &all.variables[start.variables..end.variables],
                uses: &all.uses[start.uses..end.uses],
                stand_ins: &all.stand_ins[start.stand_ins..end.stand_ins],
                results: &all.results[start.results..end.results],
                names: &self.names,
                dims: &all.dims[start.dims..end.dims],
            }
        })
    }

    pub(super) fn push(&mut self, survey: Survey) {
        let all = &mut self.all;
        self.ends.push(Lengths {
            nodes: append(&mut all.nodes, survey.nodes),
            variables: append(&mut all.variables, survey.variables),
            uses: append(&mut all.uses, survey.uses),
            stand_ins: append(&mut all.stand_ins, survey.stand_ins),
            results: append(&mut all.results, survey.results),
            dims: append(&mut all.dims, survey.dims),
        });
    }
}

impl<'a> SurveyView<'a> {
    pub(crate) fn dims(&self, shape: &Range<usize>) -> &'a [usize] {
        &self.dims[shape.clone()]
    }
}

/// Returns the new length. A step's only survey is not copied.
fn append<T>(all: &mut Vec<T>, more: Vec<T>) -> usize {
    match all.is_empty() {
        true => *all = more,
        false => all.extend(more),
    }
    all.len()
}
