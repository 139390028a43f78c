//! Judges the pairs so far.

use super::matching::Matching;
use super::series::{Layout, Series};
use super::statistics::{Effect, critical, mean, quantile};
use super::{Change, LEAST_PAIRS, Measure, Outcome, Rules, Verdict, budgets};
use crate::{Error, Trial};

/// The chance of a false alarm in a job: on the step, again on its energy, and on all the layers.
/// Each is split evenly over the looks.
const STEP_RISK: f64 = 0.002;
const LAYERS_RISK: f64 = 0.004;
/// The chance, at one look, of passing a figure that has risen by twice its threshold.
const MISS_RISK: f64 = 0.01;
/// A layer's change of less than this part of the step counts neither way. Two builds of the same
/// code differ that much by where it lies in memory.
const NEGLIGIBLE: f64 = 0.000_25;
/// All layers have moved together if their median has, by this many standard errors.
const COMMON_SHIFT: f64 = 2.5;
/// A layer also stands out if all the others got faster. Its plain times must make its own change
/// this much likelier than that: the first if few stand out, and the second if many do.
const ODDS: [f64; 2] = [8.0, 300.0];
/// Few are one layer's two directions, or this part of them all.
const FEW: f64 = 0.04;
/// The standard errors beyond the critical value at which a change is found nine times in ten.
const POWER: f64 = 1.28;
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

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Regression,
    Improvement,
    Unsettled,
    Unchanged,
}

/// An effect, and the standard errors that an alarm and a pass take.
#[derive(Clone, Copy)]
struct Test {
    effect: Effect,
    alarm: f64,
    pass: f64,
    odds: f64,
}

struct Judged<'a> {
    series: &'a Series,
    change: Change,
    status: Status,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(first: [Trial; 2], rules: &'a Rules, looks: usize) -> Result<Self, Error> {
        let [base, head] = [&first[0].rows, &first[1].rows];
        rules.check_against(base.iter().chain(head))?;
        let matching = Matching::new(base, head);
        let (listing, layout) = (
            matching.listed(base, head),
            Layout::new(base, head, &matching),
        );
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
                // Sensors are too slow for a short process to settle its energy.
                Status::Unsettled if series.measure != Measure::Energy => {
                    outcome.unsettled.push(change.clone())
                }
                _ => {}
            }
            outcome.measurements.push(change.clone());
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

    fn judge_all(&self) -> Result<Vec<Judged<'_>>, Error> {
        let measured = self
            .layout
            .series
            .iter()
            .filter_map(|series| Some((series, series.pairs.as_deref()?)));
        let (wholes, layers): (Vec<_>, Vec<_>) =
            measured.partition(|(series, _)| series.row.is_none());
        let step = wholes
            .iter()
            .find(|(series, _)| series.measure == Measure::Step);
        let step_ms = typical(
            step.ok_or_else(|| Error::NothingToJudge("the steps took no time".into()))?
                .1,
        )[0];
        // What is smaller than this cannot have a change that counts.
        let layers = layers
            .into_iter()
            .filter(|(_, pairs)| typical(pairs).iter().any(|ms| *ms >= NEGLIGIBLE * step_ms));
        let layers = Vec::from_iter(layers);

        let (pairs, speeds) = (self.pairs() as f64, speeds(&layers, self.pairs()));
        let test = |risk: f64, freedom: f64, odds: f64| {
            let (alarm, pass) = (
                critical(risk / self.looks, freedom),
                critical(MISS_RISK, freedom),
            );
            move |effect| Test {
                effect,
                alarm,
                pass,
                odds,
            }
        };
        let of_step = test(STEP_RISK, pairs - 1.0, 1.0);
        let wholes = wholes
            .into_iter()
            .map(|(series, pairs)| (series, pairs, of_step(Effect::paired(pairs)), None));

        let (adjusted, freedom) = Effect::at_equal_speed(
            &Vec::from_iter(layers.iter().map(|(_, pairs)| *pairs)),
            &speeds,
        );
        let risk = LAYERS_RISK / layers.len().max(1) as f64;
        let own = Vec::from_iter(
            layers
                .iter()
                .zip(&adjusted)
                .filter(|((series, _), _)| series.is_own),
        );
        let outstanding = own
            .iter()
            .filter(|(_, effect)| effect.size.abs() > (3.0 * effect.error).max(0.03))
            .count();
        let odds = ODDS[usize::from(outstanding as f64 > (FEW * own.len() as f64).max(2.0))];
        let (at_equal_speed, as_it_is, shift) = (
            test(risk, freedom, odds),
            test(risk, pairs - 1.0, 1.0),
            Effect::paired(&speeds),
        );
        // The speed is then the code's doing. Taken out, it would make the layers that kept their
        // time look changed, so a layer must also have changed as it is.
        let has_all_moved =
            shift.size.abs() > COMMON_SHIFT * shift.error && shift.size.abs() > 0.02;
        let layers = layers
            .iter()
            .zip(adjusted)
            .map(
                |(&(series, pairs), adjusted)| match (has_all_moved, at_equal_speed(adjusted)) {
                    (true, adjusted) => (
                        series,
                        pairs,
                        as_it_is(Effect::paired(pairs)),
                        Some(adjusted),
                    ),
                    (false, adjusted) => (series, pairs, adjusted, None),
                },
            );
        let all = wholes
            .chain(layers)
            .filter_map(|(series, pairs, test, also)| {
                self.judge(series, pairs, (test, also), step_ms)
            });
        Ok(all.collect())
    }

    fn judge<'s>(
        &self,
        series: &'s Series,
        pairs: &[[f64; 2]],
        (test, also): (Test, Option<Test>),
        step_ms: f64,
    ) -> Option<Judged<'s>> {
        let terms = Some(self.rules.of(&series.path)).filter(|terms| !terms.ignores())?;
        let ([base, head], raw) = (typical(pairs), Effect::paired(pairs));
        let least = if series.row.is_some() {
            NEGLIGIBLE * step_ms / base
        } else {
            0.0
        };
        let (threshold, ceiling) = (
            terms.threshold().max(least).ln_1p(),
            (2.0 * terms.threshold().max(least)).ln_1p(),
        );
        let tests = || [test].into_iter().chain(also);
        let has_moved = |way: fn(Effect) -> Effect| {
            let is_clear = |Test { effect, alarm, .. }| {
                way(effect).size > threshold && way(effect).bound(-alarm) > 0.0
            };
            tests().all(is_clear) && raw.favours(test.effect.size, test.odds)
        };
        let status = match () {
            () if has_moved(|effect| effect) => Status::Regression,
            () if has_moved(Effect::reversed) => Status::Improvement,
            () if tests().any(|test| {
                test.effect.size <= threshold && test.effect.bound(test.pass) < ceiling
            }) =>
            {
                Status::Unchanged
            }
            () => Status::Unsettled,
        };
        let Test {
            effect,
            alarm,
            pass,
            ..
        } = test;
        let change = Change {
            own: series.is_own && series.has_children,
            change: effect.size.exp_m1(),
            low: Some(effect.bound(-pass).exp_m1()),
            high: Some(effect.bound(pass).exp_m1()),
            detectable: Some((threshold.max(alarm * effect.error) + POWER * effect.error).exp_m1()),
            ..Change::exact(&series.path, series.measure, base, head)
        };
        Some(Judged {
            series,
            change,
            status,
        })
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
        let mut order =
            Vec::from_iter((0..judged.len()).filter(|&index| judged[index].status == status));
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

/// The geometric mean of each side.
fn typical(pairs: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side])).exp())
}

/// How slow each process was: the median over the layers' own times, each against its usual.
fn speeds(layers: &[(&Series, &[[f64; 2]])], count: usize) -> Vec<[f64; 2]> {
    let own = layers.iter().filter(|(series, _)| series.is_own);
    let own =
        Vec::from_iter(own.map(|(_, pairs)| (*pairs, mean(pairs.as_flattened().iter().copied()))));
    let speed = |pair: usize, side: usize| {
        quantile(
            own.iter()
                .map(|(pairs, usual)| pairs[pair][side] - usual)
                .collect(),
            0.5,
        )
    };
    (0..count)
        .map(|pair| [0, 1].map(|side| speed(pair, side).unwrap_or(0.0)))
        .collect()
}
