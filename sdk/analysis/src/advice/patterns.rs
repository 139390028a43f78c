//! Finds the parts of a graph that can be written in a faster way.
//!
//! Each function takes any node, and returns a [`Match`] if that is the chief node of its pattern. The
//! costs count the kernels of the pattern's recipe, in both passes.

use candle_meter_record::{Convolution, Operator};

use super::evidence::{Cost, Evidence};
use super::timed_graph::TimedNode;

/// The share of a device's limit that products reach with the shapes of convolutions.
const PRODUCT_EFFICIENCY: f64 = 0.3;

/// Per step: the time of what a change removes, and of what it adds.
#[derive(Default)]
pub(super) struct Match {
    pub(super) old_ms: f64,
    pub(super) new_ms: f64,
    /// What one call adds to the peak of memory, if that is much.
    pub(super) added_bytes: f64,
}

fn removed(old_ms: f64) -> Option<Match> {
    Some(Match {
        old_ms,
        ..Match::default()
    })
}

/// `cost` is that of one call.
fn replaced(
    old_ms: f64,
    node: TimedNode<'_>,
    cost: Cost,
    evidence: &Evidence<'_>,
) -> Option<Match> {
    Some(Match {
        old_ms,
        new_ms: node.facts().calls * evidence.estimate_ms(cost),
        ..Match::default()
    })
}

pub(super) fn broadcast_rows(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let is_vector = node.input(0)?.dims.len() == 1 && node.facts().is_trained;
    node.slow_dims()
        .filter(|dims| is_vector && dims.len() + 1 == node.dims.len())?;
    // The recipe transposes the gradient, which takes about a third of an `exp` for each element.
    let cost = Cost {
        bytes: 3.0 * node.bytes(),
        exps: node.elements() / 3.0,
        tensors: 8.0,
        ..Cost::default()
    };
    replaced(node.facts().backward_ms, node, cost, evidence)
}

pub(super) fn broadcast_channels(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    node.slow_dims()
        .filter(|dims| *dims == [0, 2, 3] && node.dims.len() == 4 && node.facts().is_trained)?;
    let cost = Cost {
        bytes: node.bytes(),
        tensors: 4.0,
        ..Cost::default()
    };
    replaced(node.facts().backward_ms, node, cost, evidence)
}

/// A matrix that is repeated for each sample of a batched product.
pub(super) fn batched_weight(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let (product, views_ms) = product_of_weight(node)?;
    let bytes = 4.0 * (product.bytes() + product.input(0)?.bytes());
    replaced(
        views_ms,
        node,
        Cost {
            bytes,
            tensors: 6.0,
            ..Cost::default()
        },
        evidence,
    )
}

/// The product that a broadcast matrix is the right side of, and the time of the nodes up to it.
fn product_of_weight(broadcast: TimedNode<'_>) -> Option<(TimedNode<'_>, f64)> {
    broadcast
        .input(0)
        .filter(|matrix| broadcast.op == Operator::Broadcast && matrix.dims.len() == 2)?;
    let (mut node, mut ms) = (broadcast, 0.0);
    loop {
        ms += node.total_ms();
        match node.only_user()? {
            user if matches!(user.op, Operator::Transpose | Operator::Copy) => node = user,
            user => {
                return (user.op == Operator::Matmul && user.input(1)?.is(node))
                    .then_some((user, ms));
            }
        }
    }
}

pub(super) fn transposed_weight(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    let weight = node
        .input(0)
        .filter(|_| node.op == Operator::Transpose && node.dims.len() == 2)?;
    let is_weight = weight.op == Operator::Variable && weight.facts().is_trained;
    // A table that is also looked up by row, as a tied embedding is, must keep its layout.
    let is_always_transposed = weight
        .users()
        .take(2)
        .all(|user| user.op == Operator::Transpose);
    removed(node.total_ms()).filter(|_| is_weight && is_always_transposed)
}

/// Without a variable behind it, the node would have no backward pass.
pub(super) fn frozen_variable(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    removed(node.facts().backward_ms).filter(|_| !node.facts().is_trained && !node.op.is_leaf())
}

/// candle computes the gradients of both sides of a product, which take about the same time.
pub(super) fn constant_weight(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    let weight = node
        .input(1)
        .filter(|_| node.op == Operator::Matmul && node.facts().is_trained)?;
    let is_constant = weight.op == Operator::Constant && weight.dims.len() == 2;
    removed(node.facts().backward_ms / 2.0).filter(|_| is_constant)
}

pub(super) fn needless_copy(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    let input = node.input(0).filter(|_| node.op == Operator::Copy)?;
    let is_needless = |user: TimedNode<'_>| match user.op {
        // A copy is the cure for the wrong gradient of these.
        Operator::UpsampleNearest1d | Operator::UpsampleNearest2d => false,
        Operator::Matmul => input.strides.is_empty() || is_transposed_matrix(input),
        _ => input.strides.is_empty(),
    };
    removed(node.total_ms()).filter(|_| node.users().len() > 0 && node.users().all(is_needless))
}

/// Whether it is a contiguous tensor with its last two dimensions swapped, which `matmul` takes as it is.
fn is_transposed_matrix(node: TimedNode<'_>) -> bool {
    let last_but_one = node
        .strides
        .len()
        .checked_sub(2)
        .map(|dim| node.strides[dim]);
    let is_contiguous = |input: TimedNode<'_>| input.strides.is_empty();
    let has_batch_first = node.input(0).is_some_and(|input| {
        is_contiguous(input)
            && input
                .dims
                .iter()
                .rev()
                .skip(2)
                .eq(node.dims.iter().rev().skip(2))
    });
    node.op == Operator::Transpose && last_but_one == Some(1) && has_batch_first
}

/// A conversion to a wider type and straight back, or a transpose that undoes another.
pub(super) fn round_trip(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    let between = node
        .input(0)
        .filter(|between| between.op == node.op && between.only_user().is_some())?;
    let start = between.input(0)?;
    let is_same = match node.op {
        Operator::ToDtype => start.dtype == node.dtype && between.bytes() > node.bytes(),
        Operator::Transpose | Operator::Permute => {
            (&start.dims, &start.strides) == (&node.dims, &node.strides)
        }
        _ => false,
    };
    removed(node.total_ms() + between.total_ms()).filter(|_| is_same)
}

pub(super) fn gelu(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let cost = Cost {
        bytes: 55.0 * node.bytes(),
        retained_bytes: 12.0 * node.bytes(),
        exps: node.elements(),
        tensors: 24.0,
    };
    replaced(node.total_ms(), node, cost, evidence).filter(|_| node.op == Operator::Gelu)
}

pub(super) fn gelu_erf(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let cost = Cost {
        bytes: 10.0 * node.bytes(),
        retained_bytes: node.bytes(),
        exps: 1.5 * node.elements(),
        tensors: 8.0,
    };
    replaced(node.facts().backward_ms, node, cost, evidence)
        .filter(|_| node.op == Operator::GeluErf && node.dtype == "f32")
}

pub(super) fn small_power(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let passes = match node.op {
        Operator::Powf { exponent: Some(2) } => 11.0,
        Operator::Powf { exponent: Some(3) } => 27.0,
        _ => return None,
    };
    let cost = Cost {
        bytes: passes * node.bytes(),
        retained_bytes: passes / 4.0 * node.bytes(),
        tensors: passes / 2.0,
        ..Cost::default()
    };
    replaced(node.total_ms(), node, cost, evidence)
}

/// candle-nn's softmax differentiates the maximum that it subtracts, though that gradient is 0.
pub(super) fn softmax(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let exp = node
        .input(0)
        .filter(|exp| node.op == Operator::Div && exp.op == Operator::Exp)?;
    let old_ms = node.facts().backward_ms + maximum_ms(exp.input(0)?)?;
    let cost = Cost {
        bytes: 13.0 * exp.bytes(),
        retained_bytes: 2.0 * exp.bytes(),
        tensors: 8.0,
        ..Cost::default()
    };
    replaced(old_ms, node, cost, evidence)
}

/// There, the shifted values are used twice: for the sum of their `exp`, and to subtract its logarithm from.
pub(super) fn log_softmax(node: TimedNode<'_>, _: &Evidence<'_>) -> Option<Match> {
    let is_used_by = |op| node.users().any(|user| user.op == op);
    removed(maximum_ms(node)?).filter(|_| is_used_by(Operator::Exp) && is_used_by(Operator::Sub))
}

/// For a tensor less its own maximum, the backward time that goes on that maximum.
fn maximum_ms(shifted: TimedNode<'_>) -> Option<f64> {
    let spread = shifted
        .input(1)
        .filter(|own| shifted.op == Operator::Sub && own.op == Operator::Broadcast)?;
    let maximum = spread.input(0).filter(|own| own.op == Operator::Max)?;
    (maximum.input(0)?.is(shifted.input(0)?))
        .then(|| spread.facts().backward_ms + maximum.facts().backward_ms)
}

pub(super) fn conv2d(node: TimedNode<'_>, evidence: &Evidence<'_>) -> Option<Match> {
    let Operator::Conv2d(Convolution {
        stride: 1,
        dilation: 1,
        ..
    }) = node.op
    else {
        return None;
    };
    // A group's kernel is a slice of the layer's.
    let (input, kernel) = (
        node.input(0)?,
        node.input(1)
            .filter(|own| !matches!(own.op, Operator::Narrow { .. }))?,
    );
    let taps = kernel
        .dims
        .iter()
        .skip(2)
        .map(|&size| size as f64)
        .product::<f64>();
    let passes = if input.op == Operator::Constant {
        10.0
    } else {
        34.0
    };
    let bytes = passes * (taps + 1.0) * input.bytes() + 14.0 * node.bytes();
    let retained_bytes = passes / 8.0 * taps * input.bytes();
    let flops_per_s = PRODUCT_EFFICIENCY * evidence.summary.device_limits?.flops_per_s?;
    let products_ms = 3e3 * node.facts().work.forward.flops / flops_per_s;
    let others_ms = evidence.estimate_ms(Cost {
        bytes,
        retained_bytes,
        tensors: 20.0 * taps,
        ..Cost::default()
    });
    Some(Match {
        old_ms: node.total_ms(),
        new_ms: node.facts().calls * (products_ms + others_ms),
        added_bytes: retained_bytes,
    })
}
