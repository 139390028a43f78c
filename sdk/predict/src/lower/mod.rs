//! From layers to the operators that a framework runs for them.

mod candle;
mod graph;
mod optimizer;
mod pytorch;
mod recorded;

use candle_meter_analysis::Dtype;
use candle_meter_input::Error;

pub(crate) use self::optimizer::{state_tensors, update};
pub(crate) use self::recorded::operators_of;
use crate::network::{Layer, Piece};
use crate::{Family, Framework, Network, Operator, Pass, Workload};

/// Operators, each with how often it runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Operators(pub(crate) Vec<(Operator, f64)>);

impl Operators {
    pub(crate) fn add(&mut self, operator: Operator, times: f64) {
        match self.0.iter_mut().find(|(known, _)| *known == operator) {
            Some((_, count)) => *count += times,
            None if times > 0.0 => self.0.push((operator, times)),
            None => {}
        }
    }

    /// One kernel that reads and writes so many tensors of this shape.
    pub(crate) fn add_traffic(
        &mut self,
        dtype: Dtype,
        [rows, width]: [f64; 2],
        passes: f64,
        times: f64,
    ) {
        let shape = [rows * passes / Family::Add.passes(), width];
        self.add(Operator::over(Family::Add, dtype, shape), times);
    }

    /// The two products that give the gradients of `forward`.
    pub(crate) fn add_gradients_of(&mut self, forward: Operator, times: f64) {
        let Operator { m, k, n, .. } = forward;
        self.add(
            Operator {
                k: n,
                n: k,
                ..forward
            },
            times,
        );
        self.add(
            Operator {
                m: k,
                k: m,
                ..forward
            },
            times,
        );
    }

    fn count(&self) -> f64 {
        self.0.iter().map(|(_, count)| count).sum()
    }
}

/// What one layer takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) forward: Operators,
    pub(crate) backward: Operators,
    /// In candle's graph.
    pub(crate) nodes: f64,
    /// What the graph keeps until the backward pass,
    pub(crate) activation_bytes: f64,
    /// and what is kept beside it: masks, and candle's gradients of them.
    pub(crate) other_bytes: f64,
    pub(crate) largest_bytes: f64,
}

/// A whole step.
pub(crate) struct Lowered {
    pub(crate) layers: Vec<(Layer, Cost)>,
    pub(crate) optimizer: Operators,
}

impl Lowered {
    pub(crate) fn new(network: &Network, workload: &Workload) -> Result<Self, Error> {
        let (mut layers, mut parameters) = (Vec::new(), Vec::new());
        for layer in network.layers(workload)? {
            let mut cost = match workload.framework {
                Framework::Candle => candle::cost(&layer, workload),
                Framework::Pytorch => pytorch::cost(&layer, workload),
            };
            cost.forward
                .0
                .iter()
                .filter(|(operator, _)| operator.family.is_product())
                .try_for_each(|(operator, _)| operator.check())?;
            match (workload.pass, layer.piece) {
                (Pass::Forward, _) => cost.backward.0.clear(),
                (Pass::Gradient, Piece::CrossEntropy) => cost.forward.0.clear(),
                _ => {}
            }
            parameters.extend(
                layer
                    .parameters()
                    .into_iter()
                    .map(|size| (size, layer.repeats)),
            );
            layers.push((layer, cost));
        }
        Ok(Self {
            layers,
            optimizer: update(&parameters, workload),
        })
    }

    /// A figure of each layer, over them all.
    pub(crate) fn total(&self, figure: impl Fn(&Layer, &Cost) -> f64) -> f64 {
        self.layers
            .iter()
            .map(|(layer, cost)| layer.repeats * figure(layer, cost))
            .sum()
    }

    pub(crate) fn parameters(&self) -> f64 {
        self.total(|layer, _| layer.parameters().iter().sum())
    }
}

/// What a step is taken to consist of, so that it can be compared with a real one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Counts {
    pub forward_operators: f64,
    pub backward_operators: f64,
    pub optimizer_operators: f64,
    pub nodes: f64,
    pub activation_bytes: f64,
    pub parameters: f64,
}

/// Counts a step.
pub fn count(network: &Network, workload: &Workload) -> Result<Counts, Error> {
    let step = Lowered::new(network, workload)?;
    Ok(Counts {
        forward_operators: step.total(|_, cost| cost.forward.count()),
        backward_operators: step.total(|_, cost| cost.backward.count()),
        optimizer_operators: step.optimizer.count(),
        nodes: step.total(|_, cost| cost.nodes),
        activation_bytes: step.total(|_, cost| cost.activation_bytes),
        parameters: step.parameters(),
    })
}
