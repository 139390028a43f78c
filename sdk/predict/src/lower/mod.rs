//! Lowers a model's layers to the operators that candle or PyTorch would run for them in one step.
//! The `time_model` module then gives each operator a time.

mod candle;
mod cost;
mod optimizer;
mod pytorch;

use candle_meter_input::Error;
use candle_meter_record::Backend;

pub(crate) use self::cost::{LayerCost, Operators};
pub(crate) use self::optimizer::{optimizer_step, state_tensors, update_tensors};
use crate::network::{Framework, Layer, LayerKind, Network, Pass, Workload};
use crate::operator::check_elements;

/// With no graph, a pass is assumed to hold so many temporary tensors of the largest size at once.
pub(crate) const TRANSIENT_TENSORS: f64 = 4.0;

/// The operators of a whole step.
pub(crate) struct LoweredStep {
    pub(crate) layers: Vec<(Layer, LayerCost)>,
    pub(crate) optimizer: Operators,
}

impl LoweredStep {
    /// `backend` tells which of candle's kernels need buffers of their own.
    pub(crate) fn new(
        network: &Network,
        workload: &Workload,
        backend: Backend,
    ) -> Result<Self, Error> {
        let (all, mut layers, mut parameters) = (network.layers(workload)?, Vec::new(), Vec::new());
        for layer in &all {
            let scores = match layer.kind {
                LayerKind::Attention(attention) => attention.heads * attention.keys_for(layer),
                _ => 0.0,
            };
            check_elements(
                layer
                    .parameters()
                    .into_iter()
                    .fold(layer.rows * layer.width.max(scores), f64::max),
            )?;
        }
        let costs = match workload.framework {
            Framework::Candle => candle::costs(&all, workload, backend),
            Framework::Pytorch => all
                .iter()
                .map(|layer| pytorch::cost(layer, workload))
                .collect(),
        };
        for (layer, mut cost) in all.into_iter().zip(costs) {
            match (workload.pass, layer.kind) {
                (Pass::Forward, _) => cost.backward = Operators::default(),
                (Pass::Gradient, LayerKind::CrossEntropy) => cost.forward = Operators::default(),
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

    /// The most temporary memory of a step. With no graph, that is a few of its largest tensors.
    pub(crate) fn transient_bytes(&self, workload: &Workload) -> f64 {
        let of_layer = |(layer, cost): &(Layer, LayerCost)| match cost
            .working_bytes
            .filter(|_| workload.trains())
        {
            Some(working_bytes) => {
                let largest = layer.parameters().into_iter().fold(0.0, f64::max)
                    * workload.weight_dtype().bytes();
                working_bytes.max(update_tensors(workload.optimizer) * largest)
            }
            None => TRANSIENT_TENSORS * cost.largest_bytes,
        };
        self.layers.iter().map(of_layer).fold(0.0, f64::max)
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
    let step = LoweredStep::new(network, workload, Backend::Gpu)?;
    Ok(Counts {
        forward_operators: step.total(|_, cost| cost.forward.launches()),
        backward_operators: step.total(|_, cost| cost.backward.launches()),
        optimizer_operators: step.optimizer.launches(),
        nodes: step.total(|_, cost| cost.nodes),
        activation_bytes: step.total(|_, cost| cost.activation_bytes),
        parameters: step.parameters(),
    })
}
