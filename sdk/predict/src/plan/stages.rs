//! The chain model, and an exact dynamic programme for it.
//!
//! Stages are split into segments, each kept or recomputed once. A segment's peak is what earlier
//! ones left resident, what its own stages save, and the largest pair of an input and an output among
//! them. After each stage, only the Pareto front of resident bytes and cost can lead to an optimum.

use std::time::Instant;

use candle_meter_analysis::plan::{Cap, FORMAT_VERSION};
use candle_meter_input::{Error, require};

use super::{Plan, Point, Status};

const MAX_STAGES: usize = 5000;
/// Fronts are thinned so that about this many states are merged at most, which takes a second.
const EFFORT: usize = 400_000_000;
/// The curve is only a sketch, so it gets less.
const CURVE_EFFORT: usize = 200_000;
/// Once a front has been thinned, the lengths of the segments that are tried differ by one part in this.
const LENGTH_STEP: usize = 8;
/// What a state in a thinned front takes of the effort, for each stage.
const THINNED_WORK: usize = 1024;
const CURVE_POINTS: u64 = 8;

/// A chain, or a graph that was cut into one.
pub struct Problem {
    pub(super) input_bytes: u64,
    pub(super) stages: Vec<Stage>,
    pub(super) counts_flops: bool,
    /// How many nodes the file has, with those that are in no stage.
    pub(super) nodes: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stage {
    pub(super) cost: f64,
    pub(super) saved_bytes: u64,
    /// Its input and its output together.
    pub(super) pair_bytes: u64,
    /// Each result that a later stage needs: the last such stage, and its size.
    pub(super) outputs: Vec<(usize, u64)>,
    pub(super) is_recomputable: bool,
    /// The file's nodes that a segment with it covers.
    pub(super) nodes: Vec<usize>,
}

/// One way through the stages so far.
#[derive(Clone, Copy)]
struct State {
    resident_bytes: u64,
    cost: f64,
    /// The first stage of its last segment, and the state in the front before that.
    from: (u32, u32),
    is_recomputed: bool,
}

/// The last stages so far, as one segment.
#[derive(Clone, Copy, Default)]
struct Segment {
    cost: f64,
    saved_bytes: u64,
    pair_bytes: u64,
    output_bytes: u64,
}

pub(super) struct Solution {
    /// The stages of each recomputed segment, from the first to the last.
    pub(super) segments: Vec<[usize; 2]>,
    pub(super) cost: f64,
    pub(super) peak_bytes: u64,
    pub(super) is_proven: bool,
}

impl Segment {
    /// With an earlier stage in front, for a segment that ends before the stage `end`.
    fn behind(self, stage: &Stage, end: usize) -> Self {
        let needed = stage.outputs.iter().filter(|(last, _)| *last >= end);
        Self {
            cost: self.cost + stage.cost,
            saved_bytes: self.saved_bytes + stage.saved_bytes,
            pair_bytes: self.pair_bytes.max(stage.pair_bytes),
            output_bytes: self.output_bytes + needed.map(|(_, bytes)| bytes).sum::<u64>(),
        }
    }

    fn working_bytes(self) -> u64 {
        self.saved_bytes + self.pair_bytes
    }
}

impl Problem {
    /// Sizes are at most 1e15 each, so within this limit no sum of them overflows.
    pub(super) fn checked(self) -> Result<Self, Error> {
        let stages = self.stages.len();
        require!(stages > 0, "it has nothing to compute after its input");
        require!(
            stages <= MAX_STAGES,
            "it has {stages} stages, and the limit is {MAX_STAGES}"
        );
        Ok(self)
    }

    /// The cheapest plan within the cap.
    pub fn plan(&self, cap: Cap) -> Plan {
        let (start, baseline_peak_bytes) = (Instant::now(), self.baseline_bytes());
        let mut plan = Plan {
            format_version: FORMAT_VERSION,
            model: if self.counts_flops { "graph" } else { "chain" },
            mem_cap_bytes: cap.bytes(baseline_peak_bytes),
            baseline_peak_bytes,
            smallest_cap_bytes: self.smallest_cap(),
            ..Plan::default()
        };
        if let Some(solution) = self.solve(plan.mem_cap_bytes, plan.smallest_cap_bytes, EFFORT) {
            plan.solver_status = if solution.is_proven {
                Status::Optimal
            } else {
                Status::Feasible
            };
            plan.peak_bytes = Some(solution.peak_bytes);
            match self.counts_flops {
                true => plan.objective_flops = Some(solution.cost),
                false => plan.extra_us = Some(solution.cost),
            }
            plan.mark_segments(self.in_nodes(&solution.segments), self.nodes);
        }
        plan.curve = self.curve(plan.smallest_cap_bytes, baseline_peak_bytes);
        plan.solve_time_s = start.elapsed().as_secs_f64();
        plan
    }

    /// The peak of all the stages as one kept segment.
    fn baseline_bytes(&self) -> u64 {
        let whole = |segment: Segment, stage| segment.behind(stage, usize::MAX);
        self.input_bytes
            + self
                .stages
                .iter()
                .fold(Segment::default(), whole)
                .working_bytes()
    }

    fn smallest_cap(&self) -> u64 {
        // From below, as a low cap allows only short segments, which are quick to try.
        let (mut too_small, mut enough) = (0, 1);
        while !self.fits(enough) {
            (too_small, enough) = (
                enough + 1,
                enough.saturating_mul(2).min(self.baseline_bytes()),
            );
        }
        while too_small < enough {
            match too_small.midpoint(enough) {
                cap if self.fits(cap) => enough = cap,
                cap => too_small = cap + 1,
            }
        }
        enough
    }

    /// After each stage, the way with the least resident alone decides what fits.
    fn fits(&self, cap: u64) -> bool {
        let mut least = vec![Some(self.input_bytes)];
        for end in 1..=self.stages.len() {
            let resident = |(first, segment, _): (usize, Segment, bool)| {
                let before = least[first].filter(|before| before + segment.working_bytes() <= cap);
                Some(before? + segment.output_bytes)
            };
            least.push(self.last_segments(end, cap).filter_map(resident).min());
        }
        least.last().is_some_and(Option::is_some)
    }

    /// The segments that may end before the stage `end`, from the shortest up, each with its first
    /// stage and whether it is recomputed.
    fn last_segments(&self, end: usize, cap: u64) -> impl Iterator<Item = (usize, Segment, bool)> {
        // Kept stages are best taken one at a time, as their peaks are then no higher.
        let last = &self.stages[end - 1];
        let kept = Segment {
            cost: 0.0,
            output_bytes: last.saved_bytes,
            ..Segment::default().behind(last, end)
        };
        let stages = self.stages[..end].iter().enumerate().rev();
        let recomputed = stages.scan(Segment::default(), move |segment, (first, stage)| {
            *segment = segment.behind(stage, end);
            let may_fit = self.input_bytes + segment.working_bytes() <= cap;
            (stage.is_recomputable && may_fit).then_some((first, *segment, true))
        });
        std::iter::once((end - 1, kept, false)).chain(recomputed)
    }

    fn curve(&self, smallest: u64, baseline: u64) -> Vec<Point> {
        let caps = (0..CURVE_POINTS)
            .map(|index| smallest + (baseline - smallest) / (CURVE_POINTS - 1) * index);
        let mut curve = Vec::<Point>::new();
        for Solution {
            peak_bytes,
            cost: extra,
            ..
        } in caps.filter_map(|cap| self.solve(cap, smallest, CURVE_EFFORT))
        {
            if curve.last().is_none_or(|last| extra < last.extra) {
                curve.push(Point { peak_bytes, extra });
            }
        }
        curve
    }

    pub(super) fn solve(&self, cap: u64, smallest_cap: u64, effort: usize) -> Option<Solution> {
        let count = self.stages.len();
        let most_states = (2 * effort / count.pow(2)).min(effort / count / 16).max(1);
        let start = State {
            resident_bytes: self.input_bytes,
            cost: 0.0,
            from: (0, 0),
            is_recomputed: false,
        };
        let (mut fronts, mut is_proven) = (vec![vec![start]], true);
        let mut scratch = Vec::new();
        for end in 1..=count {
            let mut front = Vec::new();
            let (mut next_length, mut least_bytes) = (0, u64::MAX);
            // Segments much longer than the smallest cap allows save next to nothing.
            let segment_cap = if is_proven {
                cap
            } else {
                cap.min(smallest_cap.saturating_mul(2))
            };
            for (first, segment, is_recomputed) in self.last_segments(end, segment_cap) {
                let mut states = extended(&fronts, first, segment, is_recomputed, cap).peekable();
                let Some(resident_bytes) = states.peek().map(|state| state.resident_bytes) else {
                    continue;
                };
                // With no proof left to keep, long segments are tried only at some lengths. The way
                // with the least resident always is, so whatever fits is found.
                if is_proven || end - first >= next_length {
                    next_length = (end - first) + (end - first) / LENGTH_STEP;
                    merge(&mut front, states, &mut scratch);
                } else if resident_bytes < least_bytes {
                    merge(&mut front, states.take(1), &mut scratch);
                }
                least_bytes = least_bytes.min(resident_bytes);
            }
            if front.len() > most_states {
                is_proven = false;
                front = thinned(&front, most_states.max(effort / count / THINNED_WORK));
            }
            fronts.push(front);
        }
        let mut solution = self.retrace(&fronts)?;
        solution.is_proven = is_proven || solution.cost == 0.0;
        Some(solution)
    }

    fn retrace(&self, fronts: &[Vec<State>]) -> Option<Solution> {
        let (mut end, mut state) = (self.stages.len(), *fronts.last()?.last()?);
        let (cost, mut segments, mut peak_bytes) = (state.cost, Vec::new(), 0);
        while end > 0 {
            let first = state.from.0 as usize;
            segments.extend(state.is_recomputed.then_some([first, end - 1]));
            state = fronts[first][state.from.1 as usize];
            let stages = self.stages[first..end].iter();
            let segment = stages.fold(Segment::default(), |all, stage| all.behind(stage, end));
            peak_bytes = peak_bytes.max(state.resident_bytes + segment.working_bytes());
            end = first;
        }
        segments.reverse();
        Some(Solution {
            segments,
            cost,
            peak_bytes,
            is_proven: false,
        })
    }

    /// A segment whose nodes are not numbered in a row becomes several ranges.
    fn in_nodes(&self, segments: &[[usize; 2]]) -> Vec<[usize; 2]> {
        let mut ranges = Vec::new();
        for &[first, last] in segments {
            let mut nodes: Vec<_> = self.stages[first..=last]
                .iter()
                .flat_map(|it| &it.nodes)
                .collect();
            nodes.sort_unstable();
            let rows = nodes.chunk_by(|a, b| **a + 1 == **b);
            ranges.extend(rows.map(|row| [*row[0], *row[row.len() - 1]]));
        }
        ranges.sort_unstable();
        ranges
    }
}

/// The states before the stage `first` that have room for `segment`, each with it added.
fn extended(
    fronts: &[Vec<State>],
    first: usize,
    segment: Segment,
    is_recomputed: bool,
    cap: u64,
) -> impl Iterator<Item = State> {
    let states = fronts[first].iter().zip(0..);
    let fitting =
        states.take_while(move |(it, _)| it.resident_bytes + segment.working_bytes() <= cap);
    fitting.map(move |(state, index)| State {
        resident_bytes: state.resident_bytes + segment.output_bytes,
        cost: state.cost + segment.cost,
        from: (first as u32, index),
        is_recomputed,
    })
}

/// Both ends, and of each stretch between them the state that trades bytes for cost best. States
/// picked blindly would each be a little worse than their neighbours, and that adds up over the stages.
fn thinned(front: &[State], most_states: usize) -> Vec<State> {
    let [first, inner @ .., last] = front else {
        return front.to_vec();
    };
    let length = inner.len().div_ceil(most_states).max(1);
    let best = |(index, stretch): (usize, &[State])| {
        let (before, after) = (
            front[index * length],
            front[index * length + stretch.len() + 1],
        );
        let cost_per_byte =
            (before.cost - after.cost) / (after.resident_bytes - before.resident_bytes) as f64;
        let worth = |state: &State| {
            state.cost + cost_per_byte * (state.resident_bytes - before.resident_bytes) as f64
        };
        stretch
            .iter()
            .copied()
            .min_by(|a, b| worth(a).total_cmp(&worth(b)))
    };
    let inner = inner.chunks(length).enumerate().filter_map(best);
    [*first].into_iter().chain(inner).chain([*last]).collect()
}

/// Fronts rise in bytes and fall in cost. Of two equal states, the one in `front` stays.
fn merge(front: &mut Vec<State>, more: impl Iterator<Item = State>, merged: &mut Vec<State>) {
    merged.clear();
    let mut keep = |state: State| {
        if merged.last().is_none_or(|last| state.cost < last.cost) {
            merged.pop_if(|last| last.resident_bytes == state.resident_bytes);
            merged.push(state);
        }
    };
    let mut known = front.iter().copied().peekable();
    for state in more {
        while let Some(earlier) = known.next_if(|it| it.resident_bytes <= state.resident_bytes) {
            keep(earlier);
        }
        keep(state);
    }
    known.for_each(keep);
    std::mem::swap(front, merged);
}
