//! Gives the levels of a pass's account their layers and their times.

use std::collections::BTreeMap;

use candle_meter_record::{
    HeldTensor, LayerId, Memory, MemoryCurve, MemoryPoint, Nanos, NodeLevel, Part, Pass, Step,
};

use crate::worker::node_places::NodePlaces;
use crate::worker::step_graph::dims_text;

const MAX_POINTS: usize = 400;
const MAX_TENSORS: usize = 10;
const MAX_LAYER_STARTS: usize = 10_000;

/// `tensor_ids` are those of the nodes of the account's pass.
pub(super) fn of(
    memory: &Memory,
    tensor_ids: &[usize],
    places: &NodePlaces,
    step: &Step,
) -> Option<MemoryCurve> {
    let pass = memory.pass.as_deref()?;
    let levels = pass.levels(&memory.stages);
    let layer = |node: usize| places.layer(tensor_ids[node]);
    let ends = levels
        .iter()
        .map(|level| places.end(tensor_ids[level.node], level.is_backward));
    let point = |(level, time): (&NodeLevel, Nanos)| {
        let part = if level.is_backward {
            Part::Backward
        } else {
            Part::Forward
        };
        MemoryPoint(
            time,
            part,
            layer(level.node),
            memory.held_bytes() + level.bytes,
        )
    };
    let all: Vec<_> = levels
        .iter()
        .zip(fill_in(ends.collect()))
        .map(point)
        .collect();
    let mut points: Vec<_> = all
        .chunks(all.len().div_ceil(MAX_POINTS).max(1))
        .filter_map(MemoryPoint::highest)
        .collect();

    let peak = levels.iter().max_by_key(|level| level.bytes)?;
    let (&MemoryPoint(end, ..), update_bytes) = (all.last()?, memory.bytes_in_update());
    if memory.update_bytes > 0 {
        points.push(MemoryPoint(
            end + step.parts.optimizer_ns.unwrap_or_default(),
            Part::Optimizer,
            LayerId::UNOWNED,
            update_bytes,
        ));
    }
    let is_in_pass = memory.held_bytes() + peak.bytes >= update_bytes;
    let forward = levels.iter().filter(|level| !level.is_backward);
    let mut layer_starts: Vec<_> = forward
        .filter_map(|level| {
            Some((
                places.tensors_before(tensor_ids[level.node])?,
                layer(level.node),
            ))
        })
        .collect();
    layer_starts.dedup_by_key(|(_, layer)| *layer);
    layer_starts.truncate(MAX_LAYER_STARTS);
    Some(MemoryCurve {
        step: step.index,
        start_ns: step.extent().start_ns + places.gap,
        points,
        peak_operator: is_in_pass.then(|| pass.graph.nodes[peak.node].op.name().into_owned()),
        largest: largest(
            memory,
            pass,
            is_in_pass.then(|| pass.stages[peak.node]),
            layer,
        ),
        layer_starts,
    })
}

/// The nodes of a recomputed block have no times of their own, so those are interpolated.
fn fill_in(times: Vec<Option<Nanos>>) -> Vec<Nanos> {
    let (mut all, mut before) = (Vec::with_capacity(times.len()), Nanos::ZERO);
    for run in times.split_inclusive(Option::is_some) {
        let end = run[run.len() - 1].unwrap_or_default().max(before);
        let count = run.len() as u64;
        all.extend((1..=count).map(|index| before + Nanos((end - before).0 * index / count)));
        before = end;
    }
    all
}

/// Of the recomputed stages, only the `rebuilt` one has more than its result.
fn largest(
    memory: &Memory,
    pass: &Pass,
    rebuilt: Option<u32>,
    layer: impl Fn(usize) -> LayerId,
) -> Vec<HeldTensor> {
    let mut alike = BTreeMap::<_, (u64, u64)>::new();
    for (index, (node, retained)) in pass
        .graph
        .nodes
        .iter()
        .zip(pass.graph.retained())
        .enumerate()
    {
        let stage = pass.stages[index];
        let bytes = match memory.stages[stage as usize].recomputed && rebuilt != Some(stage) {
            false => retained.bytes,
            true => f64::from(pass.stages.get(index + 1) != Some(&stage)) * node.bytes(),
        };
        if bytes > 0.0 {
            let maker = &pass.graph.nodes[node.storage as usize];
            let (count, sum) = alike
                .entry((layer(index), maker.op.name(), &node.dtype, &node.dims))
                .or_default();
            (*count, *sum) = (*count + 1, *sum + bytes as u64);
        }
    }
    let mut alike: Vec<_> = alike.into_iter().collect();
    alike.sort_by_key(|&(_, (_, bytes))| std::cmp::Reverse(bytes));
    let tensor = |((layer, op, dtype, dims), (count, bytes)): (
        (_, std::borrow::Cow<'_, str>, _, &Vec<usize>),
        _,
    )| HeldTensor {
        layer,
        op: op.into_owned(),
        shape: format!("{dtype} {}", dims_text(dims)),
        count,
        bytes,
    };
    alike.into_iter().take(MAX_TENSORS).map(tensor).collect()
}
