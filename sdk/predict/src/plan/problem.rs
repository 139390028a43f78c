//! [`Problem`], the input of the solver: a chain of stages, each with its cost and its memory. The
//! readers of chains and of graphs both produce one.

use candle_meter_input::{Error, require};

const MAX_STAGES: usize = 5000;

/// A chain of stages to plan, or a graph that was cut into one.
pub struct Problem {
    pub(super) input_bytes: u64,
    pub(super) stages: Vec<Stage>,
    /// Whether it is a graph, whose costs are FLOPs. A chain's are microseconds.
    pub(super) is_graph: bool,
    /// How many nodes the file has, including those that are in no stage.
    pub(super) node_count: usize,
}

pub(super) struct Stage {
    /// The cost of running it again.
    pub(super) cost: f64,
    /// What it saves for the backward pass.
    pub(super) saved_bytes: u64,
    /// The size of its input and its output together.
    pub(super) pair_bytes: u64,
    /// For each result that a later stage needs: the last such stage, and the result's size.
    pub(super) outputs: Vec<(usize, u64)>,
    pub(super) is_recomputable: bool,
    /// The file's nodes that it consists of.
    pub(super) nodes: Vec<usize>,
}

impl Problem {
    /// Checks the number of stages. Sizes are at most 1e15 each, so within this limit no sum of
    /// them overflows.
    pub(super) fn checked(self) -> Result<Self, Error> {
        let stages = self.stages.len();
        require!(stages > 0, "it has nothing to compute after its input");
        require!(
            stages <= MAX_STAGES,
            "it has {stages} stages, and the limit is {MAX_STAGES}"
        );
        Ok(self)
    }
}
