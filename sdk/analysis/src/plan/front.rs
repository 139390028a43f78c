//! The best choices of blocks to recompute in a real step.
//!
//! Three figures decide how good a choice for the first blocks is: its cost, what it retains, and its
//! peak so far. Whatever another choice beats in all three cannot lead to an optimum.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_record::{Level, Memory, Stage};

/// Fronts are thinned to keep about this many states in all.
const EFFORT: usize = 2_000_000;

/// Some blocks to recompute.
#[derive(Clone, Debug)]
pub struct Choice {
    /// Their names.
    pub recomputed: BTreeSet<String>,
    /// The peak, beyond [`Memory::fixed_bytes`].
    pub variable_bytes: u64,
    /// What running them again costs.
    pub cost: f64,
}

/// Every choice that no other beats in both peak and cost, from the lowest peak up.
#[derive(Clone, Debug)]
pub struct Front {
    /// Never empty.
    pub choices: Vec<Choice>,
    /// Whether it is sure to have them all.
    pub is_proven: bool,
}

#[derive(Clone, Copy)]
struct State {
    level: Level,
    cost: f64,
    /// In the front before this stage.
    from: usize,
    is_recomputed: bool,
}

impl Front {
    /// Only a stage with a name can be recomputed, and those of one name go together.
    pub fn new(memory: &Memory, cost: impl Fn(&Stage) -> f64) -> Self {
        let names: Vec<_> = memory
            .stages
            .iter()
            .filter_map(|it| it.name.as_ref())
            .collect();
        let mut is_proven = names.iter().collect::<BTreeSet<_>>().len() == names.len();
        let most_states = (EFFORT / memory.stages.len().max(1)).max(2);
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
            let mut next = unbeaten(next);
            if next.len() > most_states {
                is_proven = false;
                next = (0..most_states)
                    .map(|it| next[it * (next.len() - 1) / (most_states - 1)])
                    .collect();
            }
            fronts.push(next);
        }

        let last = &fronts[memory.stages.len()];
        let ends = cheapest_by_peak(last.iter().collect(), |it| (it.level.peak_bytes, it.cost));
        let choices = ends.into_iter().map(|mut state| {
            let mut recomputed = BTreeSet::new();
            for (stage, front) in memory.stages.iter().zip(&fronts).rev() {
                recomputed.extend(stage.name.as_ref().filter(|_| state.is_recomputed).cloned());
                state = &front[state.from];
            }
            let is_chosen = |stage: &Stage| {
                stage
                    .name
                    .as_ref()
                    .is_some_and(|it| recomputed.contains(it))
            };
            Choice {
                variable_bytes: memory.level(is_chosen).peak_bytes,
                cost: memory
                    .stages
                    .iter()
                    .filter(|it| is_chosen(it))
                    .fold(0.0, |sum, it| sum + cost(it)),
                recomputed,
            }
        });
        let choices = cheapest_by_peak(choices.collect(), |it| (it.variable_bytes, it.cost));
        Self { choices, is_proven }
    }

    /// The cheapest that needs no more than this beyond the fixed bytes.
    pub fn within(&self, variable_bytes: u64) -> Option<&Choice> {
        self.choices
            .iter()
            .rfind(|it| it.variable_bytes <= variable_bytes)
    }

    /// The one with the lowest peak.
    pub fn smallest(&self) -> &Choice {
        &self.choices[0]
    }
}

/// In order of cost.
fn unbeaten(mut states: Vec<State>) -> Vec<State> {
    let sizes = |it: &State| (it.level.retained_bytes, it.level.peak_bytes);
    states.sort_by(|a, b| a.cost.total_cmp(&b.cost).then(sizes(a).cmp(&sizes(b))));
    // Of the cheaper states, the lowest peak at each size that is retained. The peaks fall.
    let mut stairs = BTreeMap::<u64, u64>::new();
    states.retain(|state| {
        let (retained, peak) = sizes(state);
        if stairs
            .range(..=retained)
            .next_back()
            .is_some_and(|(_, &lowest)| lowest <= peak)
        {
            return false;
        }
        while let Some((&beaten, _)) = stairs
            .range(retained..)
            .next()
            .filter(|(_, it)| **it >= peak)
        {
            stairs.remove(&beaten);
        }
        stairs.insert(retained, peak);
        true
    });
    states
}

fn cheapest_by_peak<T>(mut all: Vec<T>, figures: impl Fn(&T) -> (u64, f64)) -> Vec<T> {
    all.sort_by(|a, b| {
        (figures(a).0.cmp(&figures(b).0)).then(figures(a).1.total_cmp(&figures(b).1))
    });
    all.dedup_by(|higher, lower| figures(higher).1 >= figures(lower).1);
    all
}
