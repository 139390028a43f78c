//! Finds evidence of operations with no backward pass, in the values of a graph's constants.
//!
//! candle keeps no operator for such an operation, so its result enters the graph as a constant.
//! Its values can still show what made it. The training thread copies a few, and the worker tests
//! them.

mod attention;
mod norm;
mod rounding;

use candle_core::Tensor;
use candle_meter_record::Operator;
use rustc_hash::FxHashSet;

pub(crate) use self::attention::AttentionCut;
use self::attention::AttentionValues;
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

/// A graph with its tensors.
#[derive(Clone, Copy)]
struct LiveGraph<'a> {
    view: SnapshotView<'a>,
    tensors: &'a [&'a Tensor],
    is_weight: &'a [bool],
    /// The model's variables that are not in it, in the order of their creation.
    absent: &'a [Tensor],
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

/// The share of the variance of `y` that a straight line in `x` leaves unexplained, where each of
/// the `groups` of points `[x, y]` has a line of its own. NaN if `y` never varies.
fn unexplained_share(groups: impl Iterator<Item = Vec<[f64; 2]>>) -> f64 {
    /// A line through fewer points fits by chance.
    const MIN_POINTS: usize = 4;
    let (mut unexplained, mut total) = (0.0, 0.0);
    for points in groups.filter(|points| points.len() >= MIN_POINTS) {
        let mean =
            |axis: usize| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64;
        let means = [mean(0), mean(1)];
        let moment = |a: usize, b: usize| -> f64 {
            points
                .iter()
                .map(|point| (point[a] - means[a]) * (point[b] - means[b]))
                .sum()
        };
        let explained = moment(0, 1).powi(2) / moment(0, 0).max(f64::MIN_POSITIVE);
        unexplained += (moment(1, 1) - explained).max(0.0);
        total += moment(1, 1);
    }
    unexplained / total
}
