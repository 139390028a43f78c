//! The thread-local state of recomputation. Each part is borrowed on its own, and never while a
//! block's body runs, as blocks nest.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use candle_core::Tensor;

use super::cap::CapPlanner;
use super::registry::VariableRegistry;
use crate::memory::{BlockCall, BlockGraph, Blocks};

/// Beyond this many calls with no backward pass, as in evaluation, the older half is forgotten.
const MAX_BLOCK_CALLS: usize = 10_000;

thread_local! {
    pub(super) static STATE: RecomputeState = RecomputeState::default();
}

#[derive(Default)]
pub(super) struct RecomputeState {
    /// Whether the thread is inside a block. Plans decide on the outermost blocks only.
    is_in_block: Cell<bool>,
    /// Counts the calls that showed that their block cannot run twice. The blocks around such a
    /// call cannot see its graph, so they watch this counter.
    pub(super) kept_calls: Cell<u64>,
    blocks: RefCell<Blocks>,
    pub(super) planner: RefCell<CapPlanner>,
    /// Kept per thread, as another thread's variables may change at any time.
    pub(super) variables: RefCell<VariableRegistry>,
    /// One for each recomputed block that the thread is in, outermost first.
    pub(super) replays: RefCell<Vec<RngReplay>>,
    /// The ids of the variables that stand in for constant inputs, during a block's first call.
    pub(super) traced_constants: RefCell<Vec<usize>>,
    /// A running total of the size of the thread's random draws.
    pub(super) drawn_bytes: Cell<u64>,
}

/// The random draws of one run of a block.
pub(super) enum RngReplay {
    Recording(Vec<Tensor>),
    Playing(std::vec::IntoIter<Tensor>),
}

/// Marks the thread as inside a block until it is dropped.
pub(super) struct BlockScope {
    pub(super) is_outermost: bool,
}

impl BlockScope {
    pub(super) fn enter() -> Self {
        let is_outermost = !STATE.with(|state| state.is_in_block.replace(true));
        Self { is_outermost }
    }
}

impl Drop for BlockScope {
    fn drop(&mut self) {
        STATE.with(|state| state.is_in_block.set(!self.is_outermost));
    }
}

/// Keeps a call of an outermost block until the next backward pass.
pub(super) fn add_block_call(call: BlockCall) {
    STATE.with(|state| push_bounded(&mut state.blocks.borrow_mut().calls, call));
}

/// Notes the graph of the block that the node with this id stands for.
pub(super) fn add_block_graph(node: usize, graph: &Arc<BlockGraph>) {
    let entry = (node, Arc::downgrade(graph));
    STATE.with(|state| push_bounded(&mut state.blocks.borrow_mut().graphs, entry));
}

fn push_bounded<T>(all: &mut Vec<T>, entry: T) {
    if all.len() >= MAX_BLOCK_CALLS {
        all.drain(..MAX_BLOCK_CALLS / 2);
    }
    all.push(entry);
}

/// Acts on the blocks that the thread has called since its last metered backward pass.
pub(crate) fn with_blocks<T>(action: impl Fn(&Blocks) -> T) -> T {
    let outcome = STATE.try_with(|state| action(&state.blocks.borrow()));
    outcome.unwrap_or_else(|_| action(&Blocks::default()))
}

/// Learns what it can from a finished backward pass.
pub(crate) fn after_backward(loss: &Tensor) {
    let _ = STATE.try_with(|state| {
        state.variables.borrow_mut().add_shared_weights(loss);
        state
            .planner
            .borrow_mut()
            .end_pass(loss, &state.blocks.take());
    });
}
