//! Collects the pairs, and draws a verdict from them.

mod judge;

use candle_meter_report::cell;

use self::judge::{Judged, Status};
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
        if !listing.added.is_empty() {
            let [base, head] = [0, 1].map(|side| cell::millis(first[side].median_ms(None)));
            listing.notes.push(format!("The step is judged without its added layers. With them, in the first pair, it went from {base} to {head} ms."));
        }
        let layout = Layout::new(base, head, &matching, rules);
        let mut comparison = Self {
            rules,
            looks: looks as f64,
            first: first.clone(),
            listing,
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
        // An added layer's energy cannot be left out, as its time is.
        self.layout.add(pair, self.listing.added.is_empty());
        Ok(())
    }

    pub(super) fn look(&self) -> Result<Outcome, Error> {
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

        let judged = self.judge_all()?;
        let is_named =
            [Status::Regression, Status::Improvement].map(|status| self.deepest(&judged, status));
        for (
            index,
            Judged {
                change,
                status,
                series,
            },
        ) in judged.iter().enumerate()
        {
            match status {
                Status::Regression if is_named[0][index] => {
                    outcome.regressions.push(change.clone())
                }
                Status::Improvement if is_named[1][index] && self.may_improve(series) => {
                    outcome.improvements.push(change.clone())
                }
                // These two are too noisy in a short process to wait for.
                Status::Unsettled
                    if !matches!(series.measure, Measure::Energy | Measure::MeanStep) =>
                {
                    outcome.unsettled.push(change.clone())
                }
                _ => {}
            }
            outcome.measurements.push(change.clone());
        }
        for list in [&mut outcome.regressions, &mut outcome.improvements] {
            let has_more = list.iter().any(|change| {
                !change.budget && !matches!(change.measure, Measure::MeanStep | Measure::Energy)
            });
            list.retain(|change| !has_more || change.measure != Measure::MeanStep);
        }
        let may_stay_open =
            |change: &Change| change.measure != Measure::Step && change.low <= Some(0.0);
        let allowed = if self.pairs() >= PATIENCE {
            MAY_STAY_OPEN * judged.len() as f64
        } else {
            0.0
        };
        if outcome.unsettled.len() as f64 > allowed || !outcome.unsettled.iter().all(may_stay_open)
        {
            outcome.verdict = Verdict::Inconclusive;
        }
        let gain = |change: &Change| {
            if change.low.is_some() && change.measure != Measure::Energy {
                (change.base * change.change).abs()
            } else {
                0.0
            }
        };
        for list in [
            &mut outcome.regressions,
            &mut outcome.improvements,
            &mut outcome.unsettled,
        ] {
            // Layers first, as they are the cause of the step's.
            list.sort_by(|a, b| {
                (a.measure == Measure::Step)
                    .cmp(&(b.measure == Measure::Step))
                    .then(gain(b).total_cmp(&gain(a)))
            });
        }
        outcome.step = judged
            .iter()
            .find(|it| it.series.measure == Measure::Step)
            .map(|it| it.change.clone());
        let layers = judged.iter().filter(|it| it.series.row.is_some());
        outcome.detectable_in_layers =
            quantile(layers.filter_map(|it| it.change.detectable).collect(), 0.5);
        Ok(outcome.settled())
    }

    /// An added layer may only mark work that was there before, which those around it then lose.
    fn may_improve(&self, series: &Series) -> bool {
        let is_a_leaf =
            series.row.is_some_and(|row| row > crate::trial::UNOWNED) && !series.has_children;
        self.listing.added.is_empty() || is_a_leaf
    }

    /// Whether each of those with this `status` is more than what lies inside it.
    fn deepest(&self, judged: &[Judged<'_>], status: Status) -> Vec<bool> {
        let parents = &self.layout.parents;
        let (mut explained_ms, mut is_named) =
            (vec![[0.0; 2]; parents.len()], vec![true; judged.len()]);
        let explains =
            |other| other == status || (other, status) == (Status::Tolerated, Status::Regression);
        let mut order =
            Vec::from_iter((0..judged.len()).filter(|&index| explains(judged[index].status)));
        order.sort_by_key(|&index| {
            std::cmp::Reverse((judged[index].series.row, judged[index].series.is_own))
        });
        for index in order {
            let Judged { series, change, .. } = &judged[index];
            let (Some(row), way) = (series.row, usize::from(series.measure == Measure::Backward))
            else {
                continue;
            };
            let (ms, inside_ms) = (
                (change.base * change.change).abs(),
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
