//! Tests the gate on seeded simulations. A whole process is up to a third slower than the next, as
//! on a busy runner.

use fastrand::Rng;

mod changed_layers;
mod inferred_layers;
mod operators;

use super::*;
use crate::trial::{OPTIMIZER, Row};

const BLOCKS: usize = 4;
const LIMITS: Limits = Limits {
    pairs: 100,
    time: Duration::from_secs(180),
};

/// A simulated program: blocks of three layers. `factor` scales the time of a path in one
/// direction, and `edit` changes the layers.
#[derive(Clone, Copy)]
struct Program {
    factor: fn(&str, usize) -> f64,
    edit: fn(&mut Vec<Row>),
    /// The standard deviation of a layer's log time between processes.
    noise: f64,
}

const SAME: Program = Program {
    factor: |_, _| 1.0,
    edit: |_| {},
    noise: 0.04,
};

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

impl Program {
    fn run(self, random: &mut Rng) -> Trial {
        let mut rows = Row::reserved();
        for block in 0..BLOCKS {
            let parent = Some(rows.len());
            rows.push(Row {
                path: format!("block{block}"),
                kind: "block".into(),
                nodes: 1,
                ..Row::default()
            });
            for (name, nodes) in [("up", 2), ("mix", 3), ("down", 4)] {
                rows.push(Row {
                    path: format!("block{block}.{name}"),
                    kind: name.into(),
                    parent,
                    nodes,
                    parameters: 10,
                    activation_bytes: 64,
                    ..Row::default()
                });
            }
        }
        (self.edit)(&mut rows);
        let speed = 0.1 * normal(random);
        let mut time = |row: &Row, index: usize, direction: usize| {
            let ms = if index == OPTIMIZER && direction == 0 {
                2.0
            } else {
                row.nodes as f64 * (1 + direction) as f64
            };
            // Some layers feel a busy machine more than others, and now and then one has a bad
            // process.
            let noise = self.noise * normal(random) * if random.f64() < 0.05 { 3.0 } else { 1.0 };
            (ms * (self.factor)(&row.path, direction)
                * (speed * (0.7 + 0.1 * row.nodes as f64) + noise).exp()) as f32
        };
        let step = rows
            .iter()
            .zip(0..)
            .map(|(row, index)| [0, 1].map(|direction| time(row, index, direction)))
            .collect();
        Trial {
            rows,
            steps: vec![step],
            is_training: true,
            ..Trial::default()
        }
    }
}

fn job(seed: u64, pair: [Program; 2], rules: &Rules, limits: Limits) -> Outcome {
    let mut random = Rng::with_seed(seed);
    compare(rules, limits, || {
        Ok((
            pair.map(|program| program.run(&mut random)),
            Duration::from_secs(1),
        ))
    })
    .unwrap()
}

fn jobs(count: u64, head: Program) -> Vec<Outcome> {
    (0..count)
        .map(|seed| job(seed, [SAME, head], &Rules::default(), LIMITS))
        .collect()
}

fn count(outcomes: &[Outcome], holds: impl Fn(&Outcome) -> bool) -> usize {
    outcomes.iter().filter(|outcome| holds(outcome)).count()
}

fn named(changes: &[Change]) -> Vec<(&str, Measure)> {
    changes
        .iter()
        .filter(|change| change.measure != Measure::Step)
        .map(|change| (&*change.layer, change.measure))
        .collect()
}

#[test]
fn identical_code_passes_early_and_seldom_raises_an_alarm() {
    let outcomes = jobs(300, SAME);
    assert!(count(&outcomes, |outcome| outcome.verdict == Verdict::Regression) <= 3);
    assert!(
        count(&outcomes, |outcome| outcome.verdict == Verdict::Pass
            && outcome.pairs < LIMITS.pairs)
            >= 270
    );
}

#[test]
fn looking_again_and_again_does_not_raise_the_false_alarms() {
    // With no room under the threshold hardly a job passes, so they take every look.
    let rules: Rules = toml::from_str("threshold_percent = 0.001").unwrap();
    let limits = Limits {
        pairs: 30,
        ..LIMITS
    };
    let outcomes: Vec<_> = (0..300)
        .map(|seed| job(seed, [SAME; 2], &rules, limits))
        .collect();
    assert!(count(&outcomes, |outcome| outcome.verdict == Verdict::Regression) <= 4);
    assert!(count(&outcomes, |outcome| outcome.pairs == limits.pairs) >= 290);
}

#[test]
fn one_slower_layer_is_named_alone_with_an_interval_that_holds() {
    let outcomes = jobs(
        60,
        Program {
            factor: |path, direction| {
                if (path, direction) == ("block2.mix", 1) {
                    1.1
                } else {
                    1.0
                }
            },
            ..SAME
        },
    );
    assert!(
        count(&outcomes, |outcome| named(&outcome.regressions)
            == [("block2.mix", Measure::Backward)])
            >= 57
    );
    let covers = |change: &Change| change.low < Some(0.1) && change.high > Some(0.1);
    assert!(
        count(&outcomes, |outcome| outcome
            .regressions
            .first()
            .is_some_and(covers))
            >= 54
    );
}

#[test]
fn a_uniform_slowdown_is_the_steps() {
    let outcomes = jobs(
        60,
        Program {
            factor: |_, _| 1.15,
            ..SAME
        },
    );
    assert!(
        count(&outcomes, |outcome| outcome
            .regressions
            .iter()
            .any(|change| change.measure == Measure::Step))
            >= 54
    );
}

#[test]
fn the_deepest_layer_that_explains_a_change_gets_it() {
    let inner = Program {
        factor: |path, direction| {
            if (path, direction) == ("block1.down", 0) {
                3.0
            } else {
                1.0
            }
        },
        ..SAME
    };
    let own = Program {
        factor: |path, direction| {
            if (path, direction) == ("block1", 0) {
                3.0
            } else {
                1.0
            }
        },
        ..SAME
    };
    for (head, layer, is_own) in [(inner, "block1.down", false), (own, "block1", true)] {
        for outcome in jobs(5, head) {
            assert_eq!(
                (named(&outcome.regressions), outcome.regressions[0].own),
                (vec![(layer, Measure::Forward)], is_own)
            );
        }
    }
}

#[test]
fn speeding_up_most_layers_does_not_make_the_rest_regressions() {
    for factor in [
        |path: &str, _| if path.ends_with("mix") { 1.0 } else { 0.6 },
        |path: &str, _| if path.ends_with("mix") { 1.0 } else { 0.88 },
    ] {
        let outcomes = jobs(60, Program { factor, ..SAME });
        // With only the correction for process speed, half of the jobs at 0.88 would fail.
        assert!(count(&outcomes, |outcome| outcome.verdict == Verdict::Regression) <= 3);
    }
    let faster = Program {
        factor: |path, _| if path == "block0.up" { 0.5 } else { 1.0 },
        ..SAME
    };
    let outcome = &jobs(1, faster)[0];
    assert_eq!(
        (outcome.verdict, named(&outcome.improvements)),
        (
            Verdict::Pass,
            vec![
                ("block0.up", Measure::Backward),
                ("block0.up", Measure::Forward)
            ]
        )
    );
}

#[test]
fn too_much_noise_or_too_little_time_is_inconclusive() {
    let noisy = Program { noise: 0.4, ..SAME };
    let outcome = job(
        0,
        [noisy; 2],
        &Rules::default(),
        Limits {
            pairs: 10,
            ..LIMITS
        },
    );
    assert!(outcome.verdict == Verdict::Inconclusive && outcome.detectable_in_layers > Some(0.5));
    for (seconds, pairs) in [(1, 1), (8, 7)] {
        let outcome = job(
            0,
            [noisy; 2],
            &Rules::default(),
            Limits {
                time: Duration::from_secs(seconds),
                ..LIMITS
            },
        );
        assert_eq!(
            (outcome.verdict, outcome.pairs),
            (Verdict::Inconclusive, pairs)
        );
    }
}

#[test]
fn the_pairs_that_an_inconclusive_job_asks_for_settle_most_jobs() {
    let (noisy, rules) = (
        [Program {
            noise: 0.07,
            ..SAME
        }; 2],
        Rules::default(),
    );
    let within = |seed, pairs| {
        job(
            seed,
            noisy,
            &rules,
            Limits {
                pairs,
                time: Duration::MAX,
            },
        )
    };
    let open = (0..40)
        .map(|seed| within(seed, 10))
        .filter_map(|outcome| outcome.more_pairs);
    let reruns: Vec<_> = (100..)
        .zip(open)
        .map(|(seed, more)| (more, within(seed, 10 + more)))
        .collect();
    let settled = reruns
        .iter()
        .filter(|(_, outcome)| outcome.verdict == Verdict::Pass);
    assert!(reruns.len() >= 30 && settled.count() as f64 >= 0.8 * reruns.len() as f64);
    assert!(reruns.iter().filter(|(more, _)| *more < 150).count() >= 30);
    assert!(formats::text(&within(0, 10)).contains("more pairs would settle it: give --pairs"));
}

#[test]
fn a_small_rise_beside_a_large_saving_is_listed_and_passes_but_a_large_one_fails() {
    let small = |path: &str, direction| match (path, direction) {
        ("block1.down", _) => 0.1,
        ("block2.up", 0) => 1.5,
        _ => 1.0,
    };
    let outcomes = jobs(
        40,
        Program {
            factor: small,
            ..SAME
        },
    );
    let is_offset = |outcome: &Outcome| {
        outcome.verdict == Verdict::Pass
            && named(&outcome.offset) == [("block2.up", Measure::Forward)]
    };
    assert!(count(&outcomes, is_offset) >= 38);

    let large = |path: &str, direction| match (path, direction) {
        ("block2.down", 1) => 2.0,
        _ if path.ends_with("mix") => 0.1,
        _ => 1.0,
    };
    for outcome in jobs(
        10,
        Program {
            factor: large,
            ..SAME
        },
    ) {
        assert_eq!(
            named(&outcome.regressions),
            [("block2.down", Measure::Backward)]
        );
    }
}

#[test]
fn the_most_particular_rule_decides() {
    let head = Program {
        factor: |path, _| if path == "block0.up" { 1.4 } else { 1.0 },
        ..SAME
    };
    for (rules, verdict) in [
        ("[layers.'*.up']\nthreshold_percent = 50", Verdict::Pass),
        ("[layers.block0]\nignore = true", Verdict::Pass),
        (
            "threshold_percent = 50\n[layers.'*']\nthreshold_percent = 60\n[layers.'block0.u?']\nthreshold_percent = 10",
            Verdict::Regression,
        ),
    ] {
        assert_eq!(
            job(1, [SAME, head], &toml::from_str(rules).unwrap(), LIMITS).verdict,
            verdict,
            "{rules}"
        );
    }
}

#[test]
fn a_stall_in_some_steps_shows_in_the_mean() {
    let mut random = Rng::with_seed(0);
    let outcome = compare(&Rules::default(), LIMITS, || {
        let mut pair = [SAME; 2].map(|program| program.run(&mut random));
        pair.iter_mut()
            .for_each(|trial| trial.steps = vec![trial.steps[0].clone(); 6]);
        pair[1].steps[2][crate::trial::OTHER][0] += 1000.0;
        Ok((pair, Duration::ZERO))
    });
    assert_eq!(
        named(&outcome.unwrap().regressions),
        [("(step)", Measure::MeanStep)]
    );
}

#[test]
fn one_hopelessly_noisy_figure_is_listed_and_does_not_hold_up_a_pass() {
    let mut random = Rng::with_seed(0);
    let outcome = compare(&Rules::default(), LIMITS, || {
        let mut pair = [SAME; 2].map(|program| program.run(&mut random));
        pair.iter_mut().for_each(|trial| {
            trial.steps[0][OPTIMIZER][0] *= (0.7 * normal(&mut random)).exp() as f32
        });
        Ok((pair, Duration::ZERO))
    });
    let Outcome {
        verdict,
        unsettled,
        pairs,
        ..
    } = outcome.unwrap();
    assert!(
        verdict == Verdict::Pass
            && pairs >= 30
            && named(&unsettled).contains(&("(optimizer)", Measure::Optimizer))
    );
}
