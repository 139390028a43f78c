//! Finds evidence of operations with no backward pass, in the values of a graph's constants.
//!
//! candle keeps no operator for such an operation, so its result enters the graph as a constant.
//! Its values can still show what made it. The training thread copies a few, and the worker tests
//! them.

mod attention;
mod line_fit;
mod live_graph;
mod norm;
mod rounding;

use candle_core::Tensor;
use candle_meter_record::Operator;
use rustc_hash::FxHashSet;

pub(crate) use self::attention::AttentionCut;
use self::attention::AttentionValues;
use self::live_graph::LiveGraph;
pub(crate) use self::norm::NormKind;
use self::norm::NormValues;
use self::rounding::Rounding;
use crate::graph::{Role, SnapshotView, tensor_id};

/// The most suspects of each kind in one graph.
const MAX_SUSPECTS: usize = 4;

/// A constant that was made in this step, and is multiplied with a tracked matrix.
#[derive(Clone)]
pub(crate) struct Suspect {
    /// The tensor ids of the constant, and of the product.
    pub(crate) constant: usize,
    pub(crate) product: usize,
    pub(crate) values: SuspectValues,
}

#[derive(Clone)]
pub(crate) enum SuspectValues {
    Norm(NormValues),
    Attention(AttentionValues),
    /// Here candle has kept the operator, so the "constant" is its node.
    Rounding(Rounding),
}

/// The last few of each kind. The step's tensors have ids from `first_id` on.
pub(crate) fn find_suspects(
    view: SnapshotView<'_>,
    tensors: &[&Tensor],
    first_id: usize,
    mut variables: Vec<Tensor>,
) -> Vec<Suspect> {
    let present: FxHashSet<_> = view
        .with_role(Role::Variable)
        .map(|node| node.tensor_id)
        .collect();
    variables.retain(|variable| !present.contains(&tensor_id(variable)));
    variables.sort_by_key(tensor_id);
    let graph = LiveGraph {
        view,
        tensors,
        is_weight: &view.weights(),
        absent: &variables,
    };
    let (mut norms, mut attentions, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
    for product in view.with_role(Role::Differentiated).rev() {
        let (Operator::Matmul, &[left, right]) = (&product.op, view.input_indices(product)) else {
            continue;
        };
        let (left, right) = (left as usize, right as usize);
        let constant = &view.nodes[left];
        if constant.op != Operator::Constant
            || constant.tensor_id < first_id
            || !seen.insert(constant.storage)
        {
            continue;
        }
        let suspect = |values| Suspect {
            constant: constant.tensor_id,
            product: product.tensor_id,
            values,
        };
        // A failure to copy the values only loses the evidence.
        if attentions.len() < MAX_SUSPECTS
            && let Ok(Some(values)) = AttentionValues::copy(graph, left, right)
        {
            attentions.push(suspect(SuspectValues::Attention(values)));
        } else if norms.len() < MAX_SUSPECTS
            && let Ok(Some(values)) = NormValues::copy(graph, left)
        {
            norms.push(suspect(SuspectValues::Norm(values)));
        }
    }
    let roundings = Rounding::find(graph)
        .take(MAX_SUSPECTS)
        .map(|(node, rounding)| Suspect {
            constant: node,
            product: node,
            values: SuspectValues::Rounding(rounding),
        });
    norms
        .into_iter()
        .chain(attentions)
        .chain(roundings)
        .collect()
}
