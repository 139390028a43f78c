//! An exact dynamic programme that plans a [`Problem`].
//!
//! The stages are split into segments, each of which is either kept or recomputed once. A segment's
//! peak is what earlier segments left resident, plus what its own stages save, plus the largest
//! pair of an input and an output among them. After each stage, only states on the Pareto front of
//! resident bytes and cost can lead to an optimum.

use std::time::Instant;

use candle_meter_analysis::plan::{Cap, FORMAT_VERSION};

use super::pareto::{State, downsample, merge};
use super::problem::{Problem, Stage};
use super::result::{CurvePoint, Plan, Status};

/// Fronts are downsampled so that at most about this many states are merged, which takes a second.
const EFFORT: usize = 400_000_000;
/// The same limit for each point of the curve, which needs less precision.
const CURVE_EFFORT: usize = 200_000;
/// Once a front has been downsampled, each segment length that is tried is an eighth above the
/// last.
const LENGTH_STEP: usize = 8;
/// The effort that one state of a downsampled front takes in each stage.
const WORK_PER_DOWNSAMPLED_STATE: usize = 1024;
const CURVE_POINTS: u64 = 8;

/// The totals of consecutive stages that are kept or recomputed together.
#[derive(Clone, Copy, Default)]
struct Segment {
    cost: f64,
    saved_bytes: u64,
    /// The largest of its stages' pairs of an input and an output.
    pair_bytes: u64,
    /// What it leaves resident.
    output_bytes: u64,
}

pub(super) struct Solution {
    /// The first and the last stage of each recomputed segment.
    pub(super) segments: Vec<[usize; 2]>,
    pub(super) cost: f64,
    pub(super) peak_bytes: u64,
    /// Whether it is certain to be optimal.
    pub(super) is_proven: bool,
}

impl Segment {
    /// The segment of `stages`, which ends just before the stage `end`.
    fn new(stages: &[Stage], end: usize) -> Self {
        let add = |segment: Self, stage| segment.prepend(stage, end);
        stages.iter().fold(Self::default(), add)
    }

    /// Adds an earlier stage to a segment that ends just before the stage `end`.
    fn prepend(self, stage: &Stage, end: usize) -> Self {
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
    /// The cheapest plan within the cap.
    pub fn plan(&self, cap: Cap) -> Plan {
        let (start, baseline_peak_bytes) = (Instant::now(), self.baseline_bytes());
        let mut plan = Plan {
            format_version: FORMAT_VERSION,
            model: if self.is_graph { "graph" } else { "chain" },
            mem_cap_bytes: cap.bytes(baseline_peak_bytes),
            baseline_peak_bytes,
            smallest_cap_bytes: self.smallest_cap(),
            ..Plan::default()
        };
        if let Some(solution) = self.solve(plan.mem_cap_bytes, plan.smallest_cap_bytes, EFFORT) {
            plan.solver_status = match solution.is_proven {
                true => Status::Optimal,
                false => Status::Feasible,
            };
            plan.peak_bytes = Some(solution.peak_bytes);
            match self.is_graph {
                true => plan.objective_flops = Some(solution.cost),
                false => plan.extra_us = Some(solution.cost),
            }
            plan.set_segments(self.node_ranges(&solution.segments), self.node_count);
        }
        plan.curve = self.curve(plan.smallest_cap_bytes, baseline_peak_bytes);
        plan.solve_time_s = start.elapsed().as_secs_f64();
        plan
    }

    /// The peak of all the stages as one kept segment.
    fn baseline_bytes(&self) -> u64 {
        self.input_bytes + Segment::new(&self.stages, usize::MAX).working_bytes()
    }

    fn smallest_cap(&self) -> u64 {
        // The search starts from below, since a low cap allows only short segments, which are quick
        // to try.
        let (mut too_small, mut enough) = (0, 1);
        while !self.fits(enough) {
            too_small = enough + 1;
            enough = enough.saturating_mul(2).min(self.baseline_bytes());
        }
        while too_small < enough {
            match too_small.midpoint(enough) {
                cap if self.fits(cap) => enough = cap,
                cap => too_small = cap + 1,
            }
        }
        enough
    }

    /// Whether any plan fits. For that, only the state with the fewest resident bytes matters.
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

    /// The segments that may end just before the stage `end`, the shortest first, each with its
    /// first stage and whether it is recomputed.
    fn last_segments(&self, end: usize, cap: u64) -> impl Iterator<Item = (usize, Segment, bool)> {
        // Kept stages are best taken one at a time, as their peaks are then no higher.
        let last = &self.stages[end - 1];
        let kept = Segment {
            cost: 0.0,
            output_bytes: last.saved_bytes,
            ..Segment::default().prepend(last, end)
        };
        let stages = self.stages[..end].iter().enumerate().rev();
        let recomputed = stages.scan(Segment::default(), move |segment, (first, stage)| {
            *segment = segment.prepend(stage, end);
            let may_fit = self.input_bytes + segment.working_bytes() <= cap;
            (stage.is_recomputable && may_fit).then_some((first, *segment, true))
        });
        std::iter::once((end - 1, kept, false)).chain(recomputed)
    }

    /// Solves for evenly spaced caps, from the smallest that fits to the unplanned peak.
    fn curve(&self, smallest: u64, baseline: u64) -> Vec<CurvePoint> {
        let caps = (0..CURVE_POINTS)
            .map(|index| smallest + (baseline - smallest) / (CURVE_POINTS - 1) * index);
        let mut curve = Vec::<CurvePoint>::new();
        for solution in caps.filter_map(|cap| self.solve(cap, smallest, CURVE_EFFORT)) {
            let (peak_bytes, extra) = (solution.peak_bytes, solution.cost);
            if curve.last().is_none_or(|last| extra < last.extra) {
                curve.push(CurvePoint { peak_bytes, extra });
            }
        }
        curve
    }

    /// The cheapest plan within `cap` that can be found by merging about `effort` states.
    pub(super) fn solve(&self, cap: u64, smallest_cap: u64, effort: usize) -> Option<Solution> {
        let count = self.stages.len();
        let max_states = (2 * effort / count.pow(2)).min(effort / count / 16).max(1);
        let start = State {
            resident_bytes: self.input_bytes,
            ..State::default()
        };
        let (mut fronts, mut is_proven) = (vec![vec![start]], true);
        let mut scratch = Vec::new();
        for end in 1..=count {
            let mut front = Vec::new();
            let (mut next_length, mut least_bytes) = (0, u64::MAX);
            // Segments much longer than the smallest cap allows save next to nothing.
            let segment_cap = match is_proven {
                true => cap,
                false => cap.min(smallest_cap.saturating_mul(2)),
            };
            for (first, segment, is_recomputed) in self.last_segments(end, segment_cap) {
                let mut states = extended(&fronts, first, segment, is_recomputed, cap).peekable();
                let Some(resident_bytes) = states.peek().map(|state| state.resident_bytes) else {
                    continue;
                };
                // Once the result cannot be proven optimal, only some lengths are tried. The state
                // with the fewest resident bytes is always kept, so a plan is found whenever one
                // fits.
                if is_proven || end - first >= next_length {
                    next_length = (end - first) + (end - first) / LENGTH_STEP;
                    merge(&mut front, states, &mut scratch);
                } else if resident_bytes < least_bytes {
                    merge(&mut front, states.take(1), &mut scratch);
                }
                least_bytes = least_bytes.min(resident_bytes);
            }
            if front.len() > max_states {
                is_proven = false;
                let affordable = effort / count / WORK_PER_DOWNSAMPLED_STATE;
                front = downsample(&front, max_states.max(affordable));
            }
            fronts.push(front);
        }
        let mut solution = self.backtrack(&fronts)?;
        solution.is_proven = is_proven || solution.cost == 0.0;
        Some(solution)
    }

    /// Follows the cheapest final state back to the start.
    fn backtrack(&self, fronts: &[Vec<State>]) -> Option<Solution> {
        let (mut end, mut state) = (self.stages.len(), *fronts.last()?.last()?);
        let (cost, mut segments, mut peak_bytes) = (state.cost, Vec::new(), 0);
        while end > 0 {
            let first = state.segment_start as usize;
            segments.extend(state.is_recomputed.then_some([first, end - 1]));
            state = fronts[first][state.previous as usize];
            let segment = Segment::new(&self.stages[first..end], end);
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

    /// Converts segments of stages to ranges of the file's nodes. A segment whose nodes are not
    /// consecutive becomes several ranges.
    fn node_ranges(&self, segments: &[[usize; 2]]) -> Vec<[usize; 2]> {
        let mut ranges = Vec::new();
        for &[first, last] in segments {
            let mut nodes: Vec<_> = self.stages[first..=last]
                .iter()
                .flat_map(|stage| &stage.nodes)
                .collect();
            nodes.sort_unstable();
            let runs = nodes.chunk_by(|a, b| **a + 1 == **b);
            ranges.extend(runs.map(|run| [*run[0], *run[run.len() - 1]]));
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
        states.take_while(move |(state, _)| state.resident_bytes + segment.working_bytes() <= cap);
    fitting.map(move |(state, index)| State {
        resident_bytes: state.resident_bytes + segment.output_bytes,
        cost: state.cost + segment.cost,
        segment_start: first as u32,
        previous: index,
        is_recomputed,
    })
}
