//! Tests each series for a significant change. The step is tested by its paired differences, and a
//! layer after correcting for the speed of its process.

use super::effect::Effect;
use super::series::Series;
use crate::Error;
use crate::gate::matching::{BASE, HEAD};
use crate::gate::outcome::{Change, Measure};
use crate::gate::rules::Rules;
use crate::statistics::{mean, median, t_critical};

/// The probability of a false alarm on each metric of the whole step, split evenly over the looks.
const STEP_RISK: f64 = 0.0015;
/// The probability of a false alarm on any layer, split evenly over the looks and the layers.
const LAYERS_RISK: f64 = 0.004;
/// The probability, at one look, of passing a metric that has risen by twice its threshold.
const MISS_RISK: f64 = 0.01;
/// A layer's change is ignored below this fraction of the step. Two builds of the same code differ
/// that much because of their layout in memory.
const NEGLIGIBLE: f64 = 0.000_25;
/// All layers have changed together if their median has, by this many standard errors.
const COMMON_SHIFT: f64 = 2.5;
/// After the correction for speed, a layer also looks slower if all the others got faster. So its
/// uncorrected times must favour a real change by these odds, if few layers are outliers.
const ODDS_FEW_OUTLIERS: f64 = 8.0;
/// The odds that are required if many layers are outliers.
const ODDS_MANY_OUTLIERS: f64 = 300.0;
/// Outliers are few up to this fraction of the own times, or up to one layer's two directions.
const FEW_OUTLIERS: f64 = 0.04;
/// The standard errors beyond the critical value that give a test 90% power.
const POWER: f64 = 1.28;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Regression,
    Improvement,
    /// Slower, but under the threshold that a rule sets for this layer.
    Tolerated,
    /// Slower, but by little compared with what the step has saved.
    Offset,
    /// Slower, and more pairs are needed to know whether the step's saving offsets it.
    Deferred,
    /// Too noisy to pass or fail.
    Unsettled,
    Unchanged,
}

/// The result of testing one series.
pub(super) struct TestResult<'a> {
    pub(super) series: &'a Series,
    pub(super) change: Change,
    pub(super) status: Status,
    /// Whether the head is significantly lower, however slightly.
    pub(super) is_significantly_lower: bool,
    /// Whether it is significantly higher, however slightly.
    pub(super) is_significantly_higher: bool,
    /// The factor by which the number of pairs must probably grow to settle it.
    pub(super) pairs_factor: f64,
}

/// How much evidence a test requires.
#[derive(Clone, Copy)]
struct Criteria {
    /// The standard errors by which an effect must exceed zero to be a change.
    alarm: f64,
    /// The standard errors by which an effect must stay under twice the threshold to pass.
    pass: f64,
    /// The odds by which the uncorrected times must favour a change.
    odds: f64,
}

impl Criteria {
    fn new(false_alarm_risk: f64, freedom: f64, odds: f64) -> Self {
        let alarm = t_critical(false_alarm_risk, freedom);
        let pass = t_critical(MISS_RISK, freedom);
        Self { alarm, pass, odds }
    }
}

type Test = (Effect, Criteria);

/// Tests every series that is not ignored or negligible. The comparison has at most `looks` looks.
pub(super) fn test_all<'a>(
    series: &'a [Series],
    rules: &Rules,
    looks: f64,
) -> Result<Vec<TestResult<'a>>, Error> {
    let Some(step) = series.iter().find(|series| series.measure == Measure::Step) else {
        let problem = "there is no time to compare: the steps took none, or every layer is ignored";
        return Err(Error::unusable_run(problem));
    };
    let (step_ms, pairs) = (step.geometric_means()[BASE], step.pairs.len());
    let negligible_ms = NEGLIGIBLE * step_ms;
    let (whole_step, mut layers): (Vec<_>, Vec<_>) =
        series.iter().partition(|series| series.row.is_none());
    let is_large_enough = |ms: f64| ms >= negligible_ms;
    layers.retain(|layer| layer.geometric_means().into_iter().any(is_large_enough));
    layers.sort_by_key(|layer| layer.is_estimate());

    let mut results = Vec::new();
    if !rules.for_step().is_ignored() {
        let criteria = Criteria::new(STEP_RISK / looks, pairs as f64 - 1.0, 1.0);
        for series in whole_step {
            let tests = [(Effect::paired(&series.pairs), criteria)];
            results.push(evaluate(series, &tests, rules, 0.0));
        }
    }
    for (layer, tests) in layers.iter().zip(layer_tests(&layers, pairs, looks)) {
        let min_threshold = negligible_ms / layer.geometric_means()[BASE];
        results.push(evaluate(layer, &tests, rules, min_threshold));
    }
    Ok(results)
}

/// The one or two tests of each layer. Estimates must come last. They are noisier than measured
/// times, and so have no say in how those are tested.
fn layer_tests(layers: &[&Series], pairs: usize, looks: f64) -> Vec<Vec<Test>> {
    let measured = &layers[..layers.partition_point(|layer| !layer.is_estimate())];
    let speeds = process_speeds(measured, pairs);
    let data: Vec<_> = layers.iter().map(|layer| &*layer.pairs).collect();
    let (mut effects, freedom) = Effect::at_equal_speed(&data[..measured.len()], &speeds);
    effects.extend(Effect::at_equal_speed(&data[measured.len()..], &speeds).0);

    let is_outlier = |effect: &Effect| effect.size.abs() > (3.0 * effect.error).max(0.03);
    let (mut own_times, mut outliers) = (0.0, 0.0);
    for (layer, effect) in measured.iter().zip(&effects) {
        own_times += f64::from(layer.is_own);
        outliers += f64::from(layer.is_own && is_outlier(effect));
    }
    let odds = match outliers > (FEW_OUTLIERS * own_times).max(2.0) {
        true => ODDS_MANY_OUTLIERS,
        false => ODDS_FEW_OUTLIERS,
    };
    let risk = LAYERS_RISK / layers.len().max(1) as f64 / looks;
    let corrected = Criteria::new(risk, freedom, odds);
    let uncorrected = Criteria::new(risk, pairs as f64 - 1.0, 1.0);

    // If all layers changed together, the code caused the change in speed. Correcting for it would
    // make unchanged layers look changed, so a layer's uncorrected time must have changed too.
    let shift = Effect::paired(&speeds);
    let has_common_shift = shift.size.abs() > COMMON_SHIFT * shift.error && shift.size.abs() > 0.02;
    let tests = |(pairs, effect)| match has_common_shift {
        true => vec![(Effect::paired(pairs), uncorrected), (effect, corrected)],
        false => vec![(effect, corrected)],
    };
    data.into_iter().zip(effects).map(tests).collect()
}

/// How slow each process was: the median, over the layers' own log times, of the deviation from
/// that layer's mean.
fn process_speeds(layers: &[&Series], pairs: usize) -> Vec<[f64; 2]> {
    let own_times: Vec<_> = layers
        .iter()
        .filter(|layer| layer.is_own)
        .map(|layer| (layer, mean(layer.pairs.as_flattened().iter().copied())))
        .collect();
    let speed = |pair: usize, side: usize| {
        let deviation = |(layer, mean): &(&&Series, f64)| layer.pairs[pair][side] - mean;
        median(own_times.iter().map(deviation)).unwrap_or(0.0)
    };
    (0..pairs)
        .map(|pair| [speed(pair, BASE), speed(pair, HEAD)])
        .collect()
}

/// Classifies one series. A change needs all `tests` to agree, a pass needs only one, and the first
/// is the one that is reported.
fn evaluate<'a>(
    series: &'a Series,
    tests: &[Test],
    rules: &Rules,
    min_threshold: f64,
) -> TestResult<'a> {
    let rules = series.rules(rules);
    let fraction = rules.threshold().max(min_threshold);
    let (threshold, ceiling) = (fraction.ln_1p(), (2.0 * fraction).ln_1p());
    let (effect, Criteria { alarm, pass, odds }) = tests[0];

    let is_higher =
        |&(effect, criteria): &Test| effect.size > threshold && effect.bound(-criteria.alarm) > 0.0;
    let is_lower = |&(effect, criteria): &Test| is_higher(&(effect.negated(), criteria));
    let passes = |&(effect, criteria): &Test| {
        effect.size <= threshold && effect.bound(criteria.pass) < ceiling
    };
    let uncorrected_agrees = Effect::paired(&series.pairs).favours(effect.size, odds);
    let status = if uncorrected_agrees && tests.iter().all(is_higher) {
        Status::Regression
    } else if uncorrected_agrees && tests.iter().all(is_lower) {
        Status::Improvement
    } else if !tests.iter().any(passes) {
        Status::Unsettled
    } else if rules.has_own_threshold() && effect.bound(-pass) > 0.0 {
        Status::Tolerated
    } else {
        Status::Unchanged
    };

    let [base, head] = series.geometric_means();
    let change = Change {
        own: series.is_own && series.has_children,
        change: effect.size.exp_m1(),
        low: Some(effect.bound(-pass).exp_m1()),
        high: Some(effect.bound(pass).exp_m1()),
        detectable: Some((threshold.max(alarm * effect.error) + POWER * effect.error).exp_m1()),
        ..Change::exact(&series.path, series.measure, base, head)
    };
    let factor = |&test| pairs_factor(test, threshold, ceiling);
    TestResult {
        series,
        change,
        status,
        is_significantly_lower: effect.bound(alarm) < 0.0,
        is_significantly_higher: effect.bound(-alarm) > 0.0,
        pairs_factor: tests.iter().map(factor).fold(f64::INFINITY, f64::min),
    }
}

/// The factor by which the number of pairs must grow to settle a test, given that the standard
/// error falls with the square root of that number.
fn pairs_factor((effect, criteria): Test, threshold: f64, ceiling: f64) -> f64 {
    // A metric that has not clearly changed has probably not changed at all, so only the part of
    // the estimate beyond its error counts.
    let size = effect.bound(-POWER).max(0.0);
    // The estimate must also fall on the right side of the threshold, at least by a small margin.
    let clearance = POWER / (size - threshold).abs().max(threshold / 2.0);
    let errors_per_unit = match size > threshold {
        true => (criteria.alarm + POWER) / size,
        false => (criteria.pass + POWER) / (ceiling - size),
    };
    (errors_per_unit.max(clearance) * effect.error).powi(2)
}
