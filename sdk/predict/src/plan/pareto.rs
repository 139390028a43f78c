//! The Pareto fronts that the solver keeps after each stage. A front is a list of [`State`]s that
//! rises in resident bytes and falls in cost.

/// One way to plan the stages so far.
#[derive(Clone, Copy, Default)]
pub(super) struct State {
    /// What stays in memory for later stages and for the backward pass.
    pub(super) resident_bytes: u64,
    pub(super) cost: f64,
    /// The first stage of its last segment.
    pub(super) segment_start: u32,
    /// The index of the state that it extends, in the front before that stage.
    pub(super) previous: u32,
    /// Whether its last segment is recomputed.
    pub(super) is_recomputed: bool,
}

/// Merges the front `more` into `front`, using `scratch` as a buffer. Of two equal states, the one
/// in `front` stays.
pub(super) fn merge(
    front: &mut Vec<State>,
    more: impl Iterator<Item = State>,
    scratch: &mut Vec<State>,
) {
    scratch.clear();
    let mut keep = |state: State| {
        if scratch.last().is_none_or(|last| state.cost < last.cost) {
            scratch.pop_if(|last| last.resident_bytes == state.resident_bytes);
            scratch.push(state);
        }
    };
    let mut known = front.iter().copied().peekable();
    for state in more {
        while let Some(smaller) = known.next_if(|old| old.resident_bytes <= state.resident_bytes) {
            keep(smaller);
        }
        keep(state);
    }
    known.for_each(keep);
    std::mem::swap(front, scratch);
}

/// Keeps both ends of a front, and from each of `max_states` chunks between them the state that
/// trades bytes for cost best. Evenly spaced states would each be a little worse than their
/// neighbours, and that loss adds up over the stages.
pub(super) fn downsample(front: &[State], max_states: usize) -> Vec<State> {
    let [first, inner @ .., last] = front else {
        return front.to_vec();
    };
    let length = inner.len().div_ceil(max_states).max(1);
    let mut kept = vec![*first];
    for (index, chunk) in inner.chunks(length).enumerate() {
        let before = front[index * length];
        let after = front[index * length + chunk.len() + 1];
        let extra_bytes = |state: &State| (state.resident_bytes - before.resident_bytes) as f64;
        let cost_per_byte = (before.cost - after.cost) / extra_bytes(&after);
        let score = |state: &State| state.cost + cost_per_byte * extra_bytes(state);
        kept.extend(chunk.iter().min_by(|a, b| score(a).total_cmp(&score(b))));
    }
    kept.push(*last);
    kept
}
