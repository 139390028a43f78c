//! Finds the operators that round a tracked tensor. candle keeps those, but stops its backward pass there.

use candle_meter_record::Operator;

use super::live_graph::LiveGraph;
use crate::graph::{Role, find_variables, tensor_id};

#[derive(Clone)]
pub(crate) struct Rounding {
    pub(crate) operator: &'static str,
    /// The tensor ids of the variables before it.
    pub(crate) variables: Vec<usize>,
}

impl Rounding {
    /// Each with its tensor id. The gradient may have ended at later operators, which only it feeds.
    pub(super) fn find(graph: LiveGraph<'_>) -> impl Iterator<Item = (usize, Self)> {
        let nodes = graph.view.nodes.iter().zip(graph.tensors);
        let rounds = |op: &Operator| {
            matches!(
                op,
                Operator::Round | Operator::Floor | Operator::Ceil | Operator::Sign
            )
        };
        nodes
            .filter(move |(node, _)| node.role == Role::Input && rounds(&node.op))
            .map(|(node, tensor)| {
                let rounding = Self {
                    operator: (&node.op).into(),
                    variables: find_variables(tensor).into_iter().map(tensor_id).collect(),
                };
                (node.tensor_id, rounding)
            })
    }
}
