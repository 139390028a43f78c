//! Collects the pairs, and draws a verdict from them.

mod judge;
mod saving;
mod substitutes;

use std::cmp::{Ordering, Reverse};

use candle_meter_analysis::cell;

use self::judge::{Judged, Status};
use self::substitutes::Substitutes;
use super::matching::Matching;
use super::series::{Layout, Series};
use super::statistics::quantile;
use super::{Change, LEAST_PAIRS, Measure, Outcome, Rules, Verdict, budgets, size_note};
use crate::{Error, Trial};

/// Some figures differ by a third between processes, as where memory is faulted in, and hundreds of
/// pairs would not settle them. From so many pairs on, this part of the layers' figures may stay
/// open in a pass, if none of them shows a sign of having risen.
const PATIENCE: usize = 30;
const MAY_STAY_OPEN: f64 = 0.1;
/// A layer is not named if those inside it explain this part of its change.
const EXPLAINED: f64 = 0.5;

pub(super) struct Comparison<'a> {
    rules: &'a Rules,
    looks: f64,
    first: [Trial; 2],
    /// The layers that were added, removed and renamed.
    listing: Outcome,
    layout: Layout,
    substitutes: Substitutes,
    usages: Vec<Vec<Change>>,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(first: [Trial; 2], rules: &'a Rules, looks: usize) -> Result<Self, Error> {
        let [base, head] = [&first[0].rows, &first[1].rows];
        rules.check_against(base.iter().chain(head))?;
        let matching = Matching::new(base, head, true);
        let mut listing =
            matching.listed([base, head], |side, row| first[side].median_ms(Some(row)));
        listing
            .notes
            .extend(size_note(first[0].size, first[1].size));
        let layout = Layout::new(base, head, &matching, rules);
        listing.accepted.clone_from(&layout.accepted);
        if !layout.accepted.is_empty() {
            let [base, head] = [0, 1].map(|side| cell::millis(first[side].median_ms(None)));
            listing.notes.push(format!("The step is judged without the accepted layers. With them, in the first pair, it went from {base} to {head} ms."));
        } else if !rules.accepted.is_empty() {
            listing
                .notes
                .push("--accept matches no added or changed layer, and has no effect.".into());
        }
        let removed = matching.removed().map(|index| &base[index]).collect();
        let added = matching
            .added(head)
            .into_iter()
            .map(|index| &head[index])
            .collect();
        let mut comparison = Self {
            rules,
            looks: looks as f64,
            first: first.clone(),
            listing,
            substitutes: Substitutes::new([removed, added], &layout),
            layout,
            usages: Vec::new(),
        };
        comparison.add(&first).map(|()| comparison)
    }

    pub(super) fn pairs(&self) -> usize {
        self.usages.len()
    }

    pub(super) fn add(&mut self, pair: &[Trial; 2]) -> Result<(), Error> {
        pair.iter()
            .try_for_each(|trial| self.first[0].check_like(trial))?;
        self.usages.push(budgets::usage(&pair[1], self.rules)?);
        self.layout.add(pair);
        self.substitutes.add(pair);
        Ok(())
    }

    pub(super) fn look(&self, is_last: bool) -> Result<Outcome, Error> {
        let mut outcome = Outcome {
            pairs: self.pairs(),
            ..self.listing.clone()
        };
        budgets::judge(&self.usages, &mut outcome);
        if self.first[0].run.build.debug {
            outcome
                .notes
                .push("These are debug builds, whose times say little about a release.".into());
        }
        if self.pairs() < LEAST_PAIRS {
            outcome.notes.push(format!("It takes {LEAST_PAIRS} pairs to tell the noise. Allow more time, or run fewer steps."));
            return Ok(Outcome {
                verdict: Verdict::Inconclusive,
                ..outcome
            }
            .settled());
        }

        let mut judged = self.judge_all()?;
        // Leaving out an accepted layer is no saving.
        if self.layout.accepted.is_empty() {
            saving::offset_small_rises(&mut judged, self.rules, is_last);
        }
        self.list(&judged, &mut outcome);
        outcome.more_pairs = self.more_pairs(&judged);
        if outcome.more_pairs.is_some() {
            outcome.verdict = Verdict::Inconclusive;
        }
        let layers = judged.iter().filter(|judged| judged.series.row.is_some());
        outcome.detectable_in_layers = quantile(
            layers
                .filter_map(|judged| judged.change.detectable)
                .collect(),
            0.5,
        );
        Ok(outcome.settled())
    }

    fn list(&self, judged: &[Judged<'_>], outcome: &mut Outcome) {
        let [is_slower, is_offset, is_faster] =
            [Status::Regression, Status::Offset, Status::Improvement]
                .map(|status| self.deepest(judged, status));
        let blamed = |one: &Judged<'_>| match self.substitutes.behind(one) {
            added if added.is_empty() => vec![one.change.clone()],
            added => added,
        };
        for (index, one) in judged.iter().enumerate() {
            let change = one.change.clone();
            outcome.measurements.push(change.clone());
            if change.measure == Measure::Step {
                outcome.step = Some(change.clone());
                (outcome.regressions).extend(self.substitutes.behind_step(judged, one));
            }
            match one.status {
                Status::Regression if is_slower[index] => outcome.regressions.extend(blamed(one)),
                Status::Offset if is_offset[index] => outcome.offset.extend(blamed(one)),
                Status::Improvement if is_faster[index] && self.may_improve(one.series) => {
                    outcome.improvements.push(change);
                }
                _ if is_open(one) => outcome.unsettled.push(change),
                _ => {}
            }
        }
        for list in [&mut outcome.regressions, &mut outcome.improvements] {
            let has_more = list.iter().any(|change| {
                !change.budget && !matches!(change.measure, Measure::MeanStep | Measure::Energy)
            });
            list.retain(|change| !has_more || change.measure != Measure::MeanStep);
        }
        // Layers first, as they are the cause of the step's.
        let rank = |change: &Change| {
            let is_a_time = !change.budget && change.measure != Measure::Energy;
            (
                change.measure == Measure::Step,
                if is_a_time { -change.rise().abs() } else { 0.0 },
            )
        };
        let Outcome {
            regressions,
            offset,
            improvements,
            unsettled,
            ..
        } = outcome;
        for list in [regressions, offset, improvements, unsettled] {
            list.sort_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal));
        }
    }

    /// About how many more pairs would settle what stands in the way of a pass, if anything does.
    fn more_pairs(&self, judged: &[Judged<'_>]) -> Option<usize> {
        let pairs = self.pairs();
        let needed =
            |one: &Judged<'_>| ((one.needed_growth * pairs as f64).ceil() as usize).max(pairs + 1);
        let may_stay_open =
            |one: &&Judged<'_>| one.change.measure != Measure::Step && one.change.low <= Some(0.0);
        let (optional, required): (Vec<_>, Vec<_>) = judged
            .iter()
            .filter(|one| is_open(one))
            .partition(may_stay_open);
        let allowed = (MAY_STAY_OPEN * judged.len() as f64) as usize;
        if required.is_empty() && optional.len() <= if pairs >= PATIENCE { allowed } else { 0 } {
            return None;
        }
        // A figure that is settled by luck need not be so in the next run, so all of them count.
        let (whole, layers): (Vec<_>, Vec<_>) = (judged.iter().filter(|one| !is_too_noisy(one)))
            .partition(|one| one.change.measure == Measure::Step);
        let mut layers: Vec<_> = layers.into_iter().map(needed).collect();
        layers.sort_unstable_by_key(|&needed| Reverse(needed));
        let for_all = layers.first().copied().unwrap_or(0);
        let for_most = layers.get(allowed).copied().unwrap_or(0).max(PATIENCE);
        let total = required
            .into_iter()
            .chain(whole)
            .map(needed)
            .fold(for_all.min(for_most), usize::max);
        Some(total.saturating_sub(pairs).max(1))
    }

    /// The layer around an accepted one seems to gain what that has replaced, or has only marked.
    fn may_improve(&self, series: &Series) -> bool {
        let is_a_leaf =
            series.row.is_some_and(|row| row > crate::trial::UNOWNED) && !series.has_children;
        self.layout.accepted.is_empty() || (is_a_leaf && self.listing.removed.is_empty())
    }

    /// Whether each of those with this `status` is more than what lies inside it.
    fn deepest(&self, judged: &[Judged<'_>], status: Status) -> Vec<bool> {
        let parents = &self.layout.parents;
        let (mut explained_ms, mut is_named) =
            (vec![[0.0; 2]; parents.len()], vec![true; judged.len()]);
        let explains = |other| {
            let is_excused = matches!(other, Status::Tolerated | Status::Offset | Status::Deferred);
            other == status || (is_excused && status == Status::Regression)
        };
        let mut order: Vec<_> = (0..judged.len())
            .filter(|&index| explains(judged[index].status))
            .collect();
        order
            .sort_by_key(|&index| Reverse((judged[index].series.row, judged[index].series.is_own)));
        for index in order {
            let Judged { series, change, .. } = &judged[index];
            let (Some(row), way) = (series.row, usize::from(series.measure == Measure::Backward))
            else {
                continue;
            };
            let (ms, inside_ms) = (
                change.rise().abs(),
                if series.is_own {
                    0.0
                } else {
                    explained_ms[row][way]
                },
            );
            is_named[index] = inside_ms < EXPLAINED * ms;
            let around =
                std::iter::successors(Some(row), |&row| parents[row]).filter(|_| is_named[index]);
            around.for_each(|row| explained_ms[row][way] += ms - inside_ms);
        }
        is_named
    }
}

/// These two vary too much in a short process to wait for.
fn is_too_noisy(judged: &Judged<'_>) -> bool {
    matches!(judged.series.measure, Measure::Energy | Measure::MeanStep)
}

fn is_open(judged: &Judged<'_>) -> bool {
    matches!(judged.status, Status::Unsettled | Status::Deferred) && !is_too_noisy(judged)
}
