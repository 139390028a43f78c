//! Tests each figure by itself.

use super::Comparison;
use crate::Error;
use crate::gate::series::Series;
use crate::gate::statistics::{Effect, critical, mean, quantile};
use crate::gate::{Change, Measure};

/// The chance of a false alarm in a job: on each figure of the whole step, and on all the layers.
/// Each is split evenly over the looks.
const STEP_RISK: f64 = 0.0015;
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

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Regression,
    Improvement,
    /// Slower, but under a threshold of its own.
    Tolerated,
    /// Slower, but by little beside what the step has gained.
    Offset,
    /// Slower, and it depends on the step whether that is offset.
    Deferred,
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

impl Test {
    /// The error falls with the root of the pairs. A figure that has not clearly moved most likely has
    /// not moved at all, so its estimate counts only beyond its error.
    fn needed_growth(self, threshold: f64, ceiling: f64) -> f64 {
        let Self {
            effect,
            alarm,
            pass,
            ..
        } = self;
        let size = effect.bound(-POWER).max(0.0);
        // The estimate must also fall on the right side of the threshold, if by a small margin.
        let clearance = POWER / (size - threshold).abs().max(threshold / 2.0);
        let errors_per_unit = match size > threshold {
            true => (alarm + POWER) / size,
            false => (pass + POWER) / (ceiling - size),
        };
        (errors_per_unit.max(clearance) * effect.error).powi(2)
    }
}

pub(super) struct Judged<'a> {
    pub(super) series: &'a Series,
    pub(super) change: Change,
    pub(super) status: Status,
    pub(super) is_surely_lower: bool,
    /// How many times the pairs would most likely settle it.
    pub(super) needed_growth: f64,
}

impl Comparison<'_> {
    pub(super) fn judge_all(&self) -> Result<Vec<Judged<'_>>, Error> {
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
            step.ok_or_else(|| {
                Error::NothingToJudge(
                    "the steps took no time, or the rules ignore all of it".into(),
                )
            })?
            .1,
        )[0];
        // What is smaller than this cannot have a change that counts.
        let layers = layers
            .into_iter()
            .filter(|(_, pairs)| typical(pairs).iter().any(|ms| *ms >= NEGLIGIBLE * step_ms));
        let layers: Vec<_> = layers.collect();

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
            &layers.iter().map(|(_, pairs)| *pairs).collect::<Vec<_>>(),
            &speeds,
        );
        let risk = LAYERS_RISK / layers.len().max(1) as f64;
        let own: Vec<_> = layers
            .iter()
            .zip(&adjusted)
            .filter(|((series, _), _)| series.is_own)
            .collect();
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
        let terms = Some(self.rules.of(&series.path))
            .filter(|terms| series.row.is_some() || !terms.ignores())?;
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
        let is_settled =
            |Test { effect, pass, .. }| effect.size <= threshold && effect.bound(pass) < ceiling;
        let status = match () {
            () if has_moved(|effect| effect) => Status::Regression,
            () if has_moved(Effect::reversed) => Status::Improvement,
            () if !tests().any(is_settled) => Status::Unsettled,
            () if terms.has_its_own_threshold() && test.effect.bound(-test.pass) > 0.0 => {
                Status::Tolerated
            }
            () => Status::Unchanged,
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
        let needed_growth = tests().map(|test| test.needed_growth(threshold, ceiling));
        Some(Judged {
            is_surely_lower: effect.bound(alarm) < 0.0,
            needed_growth: needed_growth.fold(f64::INFINITY, f64::min),
            series,
            change,
            status,
        })
    }
}

/// The geometric mean of each side.
fn typical(pairs: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side])).exp())
}

/// How slow each process was: the median over the layers' own times, each against its usual.
fn speeds(layers: &[(&Series, &[[f64; 2]])], count: usize) -> Vec<[f64; 2]> {
    let own = layers.iter().filter(|(series, _)| series.is_own);
    let own: Vec<_> = own
        .map(|(_, pairs)| (*pairs, mean(pairs.as_flattened().iter().copied())))
        .collect();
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
