//! Builds the rows of a layer table from summed calls: one for each layer, and a reserved row for
//! each part of a step that belongs to no layer.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{Layer, LayerCost, LayerId, Nanos, Parts, RESERVED_KIND, UNOWNED_PATH};
use rustc_hash::FxHashMap;

use crate::LayerSummary;

/// The path of the row for the wait for data.
pub const DATA_PATH: &str = "(data)";
/// The path of the optimizer's row.
pub const OPTIMIZER_PATH: &str = "(optimizer)";
/// The path of the row for the rest of a step.
pub const OTHER_PATH: &str = "(other)";
/// The path of the row for backward passes that could not be split by layer.
const BACKWARD_PATH: &str = "(backward)";
/// More layers than the meter puts inside one another.
const MAX_DEPTH: usize = 128;

/// The latest declaration of each layer.
pub type Layers = BTreeMap<LayerId, Arc<Layer>>;
pub(crate) type Costs = BTreeMap<LayerId, LayerCost>;

/// The layer with this id, or a placeholder if the line that declared it was damaged.
pub(crate) fn declared(layers: &Layers, id: LayerId) -> Arc<Layer> {
    let undeclared = || Layer {
        id,
        path: format!("(layer {})", id.0),
        ..Layer::default()
    };
    layers
        .get(&id)
        .map_or_else(|| undeclared().into(), Arc::clone)
}

/// The path of a layer's row, which may be that of no layer.
pub fn path_of(layers: &Layers, id: LayerId) -> String {
    match id {
        LayerId::UNOWNED => UNOWNED_PATH.to_owned(),
        id => declared(layers, id).path.clone(),
    }
}

/// The sums of a layer and all layers inside it.
#[derive(Clone, Copy, Default)]
struct Subtree {
    cost: LayerCost,
    parameters: u64,
}

impl std::ops::AddAssign for Subtree {
    fn add_assign(&mut self, other: Self) {
        self.cost += other.cost;
        self.parameters = self.parameters.saturating_add(other.parameters);
    }
}

/// A row for each layer in `costs`, as means over `steps`. Figures that need a probed backward pass
/// are means over the `split_steps` that had one.
pub(crate) fn layers(
    layers: &Layers,
    costs: &Costs,
    steps: u64,
    split_steps: u64,
) -> Vec<LayerSummary> {
    let per_step = |sum: Nanos| sum.as_millis() / steps as f64;
    let per_split_step = |sum: Nanos| sum.as_millis() / split_steps.max(1) as f64;
    let count =
        |sum: u64| (split_steps > 0).then(|| (sum as f64 / split_steps as f64).round() as u64);

    // Children come after their parents, so one pass from the end sums every subtree.
    let mut inside = FxHashMap::<LayerId, Subtree>::default();
    let mut rows = Vec::with_capacity(costs.len());
    for (id, cost) in costs.iter().rev() {
        let layer = declared(layers, *id);
        let mut subtree = inside.remove(id).unwrap_or_default();
        subtree += Subtree {
            cost: *cost,
            parameters: layer.parameters.unwrap_or(0),
        };
        let Subtree {
            cost: whole,
            parameters,
        } = subtree;

        // Inferred layers are only in steps with a backward pass.
        let outer = |inner: &LayerId| layers.get(inner)?.parent.filter(|parent| parent < inner);
        let mut outer_layers = std::iter::successors(outer(id), outer).take(MAX_DEPTH);
        let parent = outer_layers.find(|parent| costs.contains_key(parent));
        if let Some(parent) = parent {
            *inside.entry(parent).or_default() += subtree;
        }

        let forward_ms = per_step(whole.own.forward_ns);
        let self_forward_ms = per_step(cost.own.forward_ns);
        let backward_ms = whole.own.backward_ns.map(per_split_step);
        let self_backward_ms = cost.own.backward_ns.map(per_split_step);
        let total_ms = forward_ms + backward_ms.unwrap_or(0.0);
        let flops = Some(whole.flops / split_steps as f64).filter(|flops| flops.is_normal());
        rows.push(LayerSummary {
            path: layer.path.clone(),
            parent: parent.and_then(|id| Some(layers.get(&id)?.path.clone())),
            kind: layer.kind.clone(),
            inferred: layer.inferred,
            calls: cost.calls as f64 / steps as f64,
            total_ms,
            self_ms: self_forward_ms + self_backward_ms.unwrap_or(0.0),
            forward_ms,
            backward_ms,
            recompute_ms: whole.own.recompute_ns.map(per_split_step),
            self_forward_ms,
            self_backward_ms,
            host_forward_ms: whole.host.map(|host| per_step(host.forward_ns)),
            host_backward_ms: whole
                .host
                .and_then(|host| host.backward_ns)
                .map(per_split_step),
            parameters: layer.parameters.map(|_| parameters),
            activation_bytes: count(whole.activation_bytes),
            nodes: count(whole.nodes),
            flops,
            flops_per_s: flops.map(|flops| 1e3 * flops / total_ms),
            ..LayerSummary::default()
        });
    }
    rows.reverse();
    rows
}

/// A row for each part of a step that belongs to no layer.
pub(crate) fn reserved(
    parts: &Parts,
    steps: u64,
    is_split: bool,
) -> impl Iterator<Item = LayerSummary> {
    let has_backward = parts.backward_ns.is_some();
    let rows = [
        (BACKWARD_PATH, parts.backward_ns.filter(|_| !is_split)),
        (DATA_PATH, Some(parts.data_ns)),
        (OPTIMIZER_PATH, parts.optimizer_ns),
        ("(meter)", Some(parts.meter_ns)),
        (OTHER_PATH, Some(parts.other_ns)),
    ];
    rows.into_iter().filter_map(move |(path, sum)| {
        let time_ms = sum?.as_millis() / steps as f64;
        let backward_ms = has_backward.then_some(if path == BACKWARD_PATH { time_ms } else { 0.0 });
        Some(LayerSummary {
            path: path.to_owned(),
            kind: RESERVED_KIND.to_owned(),
            calls: 1.0,
            total_ms: time_ms,
            self_ms: time_ms,
            backward_ms,
            self_backward_ms: backward_ms,
            ..LayerSummary::default()
        })
    })
}
