//! The forward pass of a block.
//!
//! A recomputed block runs once on copies of its inputs, which shows the inputs and variables that
//! its result depends on. That graph is dropped, and a copy of the result is
//! [attached](super::nodes) directly to those tensors.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::block::{Activations, Block, Body, Rerun};
use super::first_run::FirstRun;
use super::layout::{inverse, order_in_memory, permuted};
use super::local::{BlockScope, STATE, add_block_call, add_block_graph};
use super::name::BlockName;
use super::rng::drawn_bytes;
use super::{nodes, policy};
use crate::capture;
use crate::graph::{CallId, next_tensor_id, tensor_id};
use crate::memory::BlockCall;
use crate::warning::Warning;

/// Runs a block, recomputed or not. `choice` is the program's own, which wins over the policy.
pub(super) fn run_block(
    name: &BlockName,
    is_training: bool,
    choice: Option<bool>,
    inputs: &[&Tensor],
    body: Body,
) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let scope = BlockScope::enter();
    let is_recomputed = match choice {
        _ if name.is_kept(is_training) => false,
        Some(choice) => choice,
        None => scope.is_outermost && policy::should_recompute(name, &inputs)?,
    };
    let start = scope.is_outermost.then(CallStart::now).flatten();
    let (output, is_recomputed) = match is_recomputed {
        true => run_recomputed(name, is_training, inputs, body)?,
        false => (body(&inputs)?, false),
    };
    if let Some(start) = start {
        let is_planned = choice.is_none() && !name.is_kept(is_training);
        add_block_call(start.finish(is_planned.then(|| name.key()), is_recomputed));
    }
    Ok(output)
}

/// The counters at the start of a block's call, for memory accounting.
struct CallStart {
    call: CallId,
    tensor_id: usize,
    drawn_bytes: u64,
}

impl CallStart {
    fn now() -> Option<Self> {
        Some(Self {
            call: capture::block_position().map_or(CallId::UNOWNED, |position| position.call),
            tensor_id: next_tensor_id()?,
            drawn_bytes: drawn_bytes(),
        })
    }

    /// `name` is the block's, if a plan decides whether it is recomputed.
    fn finish(self, name: Option<&str>, is_recomputed: bool) -> BlockCall {
        BlockCall {
            name: name.map(String::from),
            tensor_ids: self.tensor_id..next_tensor_id().unwrap_or(self.tensor_id),
            call: self.call,
            is_recomputed,
            drawn_bytes: drawn_bytes().wrapping_sub(self.drawn_bytes),
        }
    }
}

/// Returns the result, and whether the block has dropped its graph.
fn run_recomputed(
    name: &BlockName,
    is_training: bool,
    inputs: Vec<Tensor>,
    body: Body,
) -> Result<(Tensor, bool)> {
    let position = capture::block_position();
    let FirstRun {
        proxies,
        output,
        draws,
        targets,
        fingerprint,
    } = FirstRun::new(name, is_training, &inputs, &body)?;
    let Some(fingerprint) = fingerprint else {
        return Ok((output.detach(), false));
    };
    let is_measured =
        position.is_some() || STATE.with(|state| state.planner.borrow().is_measuring());
    let graph = is_measured.then(|| Arc::new(proxies.graph(&output, &inputs)));
    let order = order_in_memory(&output);
    let dense = permuted(&output.detach(), &order)?;
    let activations = match fingerprint {
        Ok(fingerprint) => {
            drop((proxies, output));
            Activations::Dropped(Rerun {
                body,
                draws,
                fingerprint,
                position,
            })
        }
        Err(reason) => {
            name.set_kept(is_training);
            STATE.with(|state| state.kept_calls.update(|calls| calls + 1));
            let block = name.key().to_owned();
            capture::warn(Warning::KeptBlock { block, reason });
            Activations::Kept(proxies, permuted(&output, &order)?)
        }
    };
    let is_dropped = matches!(activations, Activations::Dropped(_));
    let block = Block {
        name: name.key().to_owned(),
        inputs,
        activations,
        targets,
        order: order.clone(),
        _graph: graph.clone(),
    };
    let attached = nodes::attach(dense, block)?;
    graph.inspect(|graph| add_block_graph(tensor_id(&attached), graph));
    Ok((permuted(&attached, &inverse(&order))?, is_dropped))
}
