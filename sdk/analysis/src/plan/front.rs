//! Finds the Pareto front of choices of blocks to recompute: the lowest cost for each peak memory.
//!
//! It is a dynamic program over the stages. A partial choice has three figures: its cost, the
//! memory that it retains, and its peak so far. A choice that another beats in all three cannot
//! lead to an optimum, and is dropped.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_record::{Memory, MemoryLevel, Stage, sort};

/// Fronts are subsampled to keep about this many states in total.
const MAX_TOTAL_STATES: usize = 2_000_000;

/// A set of blocks to recompute.
#[derive(Clone, Debug)]
pub struct Choice {
    /// The names of the blocks.
    pub recomputed: BTreeSet<String>,
    /// The peak, on top of [`Memory::fixed_bytes`].
    pub variable_bytes: u64,
    /// The cost of recomputing them.
    pub cost: f64,
}

/// Every choice that no other beats in both peak and cost, from the lowest peak up.
#[derive(Clone, Debug)]
pub struct Front {
    /// Never empty.
    pub choices: Vec<Choice>,
    /// Whether the search was exact, so that no such choice is missing.
    pub is_proven: bool,
}

#[derive(Clone, Copy)]
struct State {
    level: MemoryLevel,
    cost: f64,
    /// The index of the state that this one extends, in the previous stage's front.
    from: usize,
    is_recomputed: bool,
}

impl Front {
    /// Searches the choices. Only a named stage can be recomputed, and stages with the same name
    /// are chosen together.
    pub fn new(memory: &Memory, cost: impl Fn(&Stage) -> f64) -> Self {
        let stages = || memory.stages.iter();
        let mut names: Vec<_> = stages().filter_map(|stage| stage.name.as_ref()).collect();
        sort::by(&mut names, Ord::cmp);
        let mut is_proven = names.windows(2).all(|pair| pair[0] != pair[1]);
        let max_states = (MAX_TOTAL_STATES / memory.stages.len().max(1)).max(2);
        let mut fronts = vec![vec![State {
            level: memory.floor(),
            cost: 0.0,
            from: 0,
            is_recomputed: false,
        }]];
        for (index, stage) in memory.stages.iter().enumerate() {
            let (mut next, price) = (Vec::new(), cost(stage));
            for (from, state) in fronts[index].iter().enumerate() {
                let ways = [false].into_iter().chain(stage.name.as_ref().map(|_| true));
                next.extend(ways.map(|is_recomputed| State {
                    level: state.level.then(stage, is_recomputed),
                    cost: state.cost + if is_recomputed { price } else { 0.0 },
                    from,
                    is_recomputed,
                }));
            }
            let mut next = non_dominated(next);
            if next.len() > max_states {
                is_proven = false;
                next = (0..max_states)
                    .map(|kept| next[kept * (next.len() - 1) / (max_states - 1)])
                    .collect();
            }
            fronts.push(next);
        }

        let last = &fronts[memory.stages.len()];
        let ends = cheapest_by_peak(last.iter().collect(), |state| {
            (state.level.peak_bytes, state.cost)
        });
        let choices = ends.into_iter().map(|mut state| {
            let mut recomputed = BTreeSet::new();
            for (stage, front) in memory.stages.iter().zip(&fronts).rev() {
                recomputed.extend(stage.name.as_ref().filter(|_| state.is_recomputed).cloned());
                state = &front[state.from];
            }
            let is_chosen = |stage: &Stage| stage.name.iter().any(|name| recomputed.contains(name));
            let chosen = stages().filter(|stage| is_chosen(stage));
            Choice {
                variable_bytes: memory.level(is_chosen).peak_bytes,
                cost: chosen.fold(0.0, |sum, stage| sum + cost(stage)),
                recomputed,
            }
        });
        let choices = cheapest_by_peak(choices.collect(), |choice| {
            (choice.variable_bytes, choice.cost)
        });
        Self { choices, is_proven }
    }

    /// The choice with the lowest peak.
    pub fn smallest(&self) -> &Choice {
        &self.choices[0]
    }
}

/// The states that no other beats in all three figures, in order of cost.
fn non_dominated(mut states: Vec<State>) -> Vec<State> {
    let sizes = |state: &State| (state.level.retained_bytes, state.level.peak_bytes);
    states.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(sizes(a).cmp(&sizes(b))));
    // For the cheaper states, the lowest peak at each retained size. Peaks fall as the size rises.
    let mut stairs = BTreeMap::<u64, u64>::new();
    states.retain(|state| {
        let (retained, peak) = sizes(state);
        let below = stairs.range(..=retained).next_back();
        if below.is_some_and(|(_, &lowest)| lowest <= peak) {
            return false;
        }
        while let Some((&beaten, &lowest)) = stairs.range(retained..).next()
            && lowest >= peak
        {
            stairs.remove(&beaten);
        }
        stairs.insert(retained, peak);
        true
    });
    states
}

fn cheapest_by_peak<T>(mut all: Vec<T>, figures: impl Fn(&T) -> (u64, f64)) -> Vec<T> {
    sort::by(&mut all, |a, b| {
        (figures(a).0.cmp(&figures(b).0)).then(figures(a).1.total_cmp(&figures(b).1))
    });
    all.dedup_by(|higher, lower| figures(higher).1 >= figures(lower).1);
    all
}
