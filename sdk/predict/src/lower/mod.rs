//! Lowers a model's layers to the operators that candle or PyTorch would run for them in one step.
//! The `time_model` module then gives each operator a time.

mod candle;
mod cost;
mod graph;
mod optimizer;
mod pytorch;
mod recorded;

use candle_meter_input::Error;

pub(crate) use self::cost::{LayerCost, Operators};
pub(crate) use self::optimizer::{optimizer_step, state_tensors, update_tensors};
pub(crate) use self::recorded::approximate_operators;
use crate::network::{Framework, Layer, LayerKind, Network, Pass, Workload};

/// The operators of a whole step.
pub(crate) struct LoweredStep {
    pub(crate) layers: Vec<(Layer, LayerCost)>,
    pub(crate) optimizer: Operators,
}

impl LoweredStep {
    pub(crate) fn new(network: &Network, workload: &Workload) -> Result<Self, Error> {
        let (mut layers, mut parameters) = (Vec::new(), Vec::new());
        for layer in network.layers(workload)? {
            let mut cost = match workload.framework {
                Framework::Candle => candle::cost(&layer, workload),
                Framework::Pytorch => pytorch::cost(&layer, workload),
            };
            cost.forward
                .products()
                .try_for_each(|(product, _)| product.check())?;
            match (workload.pass, layer.kind) {
                (Pass::Forward, _) => cost.backward.0.clear(),
                (Pass::Gradient, LayerKind::CrossEntropy) => cost.forward.0.clear(),
                _ => {}
            }
            for size in layer.parameters() {
                parameters.push((size, layer.repeats));
            }
            layers.push((layer, cost));
        }
        Ok(Self {
            layers,
            optimizer: optimizer_step(&parameters, workload),
        })
    }

    /// Sums a figure over all layers, with their repeats.
    pub(crate) fn total(&self, figure: impl Fn(&Layer, &LayerCost) -> f64) -> f64 {
        self.layers
            .iter()
            .map(|(layer, cost)| layer.repeats * figure(layer, cost))
            .sum()
    }

    pub(crate) fn parameters(&self) -> f64 {
        self.total(|layer, _| layer.parameters().iter().sum())
    }
}

/// The totals of a lowered step, which tests compare with those of a real step.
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

/// Lowers a step, and counts its operators, nodes, bytes and parameters.
pub fn count(network: &Network, workload: &Workload) -> Result<Counts, Error> {
    let step = LoweredStep::new(network, workload)?;
    Ok(Counts {
        forward_operators: step.total(|_, cost| cost.forward.count()),
        backward_operators: step.total(|_, cost| cost.backward.count()),
        optimizer_operators: step.optimizer.count(),
        nodes: step.total(|_, cost| cost.nodes),
        activation_bytes: step.total(|_, cost| cost.activation_bytes),
        parameters: step.parameters(),
    })
}
