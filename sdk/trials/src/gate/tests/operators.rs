//! Tests which operators the gate names for a regression.

use super::*;
use crate::trial::OperatorTimes;

/// A layer's operators, with their usual shares of its time.
const MIX: [(&str, f64); 3] = [("matmul", 0.6), ("add", 0.3), ("relu", 0.1)];

/// Scales the time of an operator in a layer, in one direction. `gelu` is absent unless it is
/// given a time, in units of the layer's usual one.
type Factor = fn(&str, &str, usize) -> Option<f64>;

fn trial(factor: Factor, random: &mut Rng) -> Trial {
    let mut trial = SAME.run(random);
    for (row, layer) in trial.rows.iter().enumerate() {
        if layer.nodes == 0 {
            continue;
        }
        let usual_ms = std::mem::take(&mut trial.steps[0][row]);
        for (name, share) in MIX.into_iter().chain([("gelu", 1.0)]) {
            let typical_ms = [0, 1].map(|direction| {
                let factor =
                    factor(&layer.path, name, direction).unwrap_or(f64::from(name != "gelu"));
                f64::from(usual_ms[direction]) * share * factor * (0.05 * normal(random)).exp()
            });
            if typical_ms != [0.0; 2] {
                (0..2).for_each(|pass| trial.steps[0][row][pass] += typical_ms[pass] as f32);
                trial.operators.push(OperatorTimes {
                    row,
                    name: name.into(),
                    typical_ms,
                    mean_ms: typical_ms.iter().sum(),
                });
            }
        }
    }
    trial
}

fn job_with(seed: u64, head: Factor, edit: fn(&mut [Trial; 2])) -> Outcome {
    let mut random = Rng::with_seed(seed);
    let outcome = compare(&Rules::default(), LIMITS, || {
        let mut pair = [trial(|_, _, _| None, &mut random), trial(head, &mut random)];
        edit(&mut pair);
        Ok((pair, Duration::from_secs(1)))
    });
    outcome.unwrap()
}

fn jobs_with(head: Factor) -> Vec<Outcome> {
    (0..40).map(|seed| job_with(seed, head, |_| {})).collect()
}

fn causes(change: &Change) -> Vec<(&str, OperatorStatus)> {
    let operators = change.operators.iter();
    operators
        .map(|operator| (&*operator.op, operator.status))
        .collect()
}

#[test]
fn a_slower_operator_is_named_and_not_the_largest_one() {
    let outcomes = jobs_with(|path, name, direction| {
        ((path, name, direction) == ("block2.mix", "add", 1)).then_some(2.5)
    });
    let is_named =
        |outcome: &Outcome| causes(&outcome.regressions[0]) == [("add", OperatorStatus::Changed)];
    assert!(count(&outcomes, is_named) >= 38);
    let OperatorChange { base, head, .. } = outcomes[0].regressions[0].operators[0];
    assert!((2.2..2.8).contains(&(head / base)), "{base} {head}");
}

#[test]
fn a_replaced_operator_is_named_with_its_replacement() {
    for outcome in jobs_with(|path, name, _| match (path, name) {
        ("block0.up", "relu") => Some(0.0),
        ("block0.up", "gelu") => Some(0.8),
        _ => None,
    }) {
        let expected = [
            ("gelu", OperatorStatus::New),
            ("relu", OperatorStatus::Vanished),
        ];
        assert_eq!(causes(&outcome.regressions[0]), expected);
    }
}

#[test]
fn an_operator_that_is_slower_in_every_layer_is_named_for_the_step() {
    let outcomes = jobs_with(|_, name, _| (name == "add").then_some(2.0));
    let is_named = |outcome: &Outcome| {
        let step = (outcome.regressions.iter()).find(|change| change.measure == Measure::Step);
        step.is_some_and(|step| causes(step) == [("add", OperatorStatus::Changed)])
    };
    assert!(count(&outcomes, is_named) >= 38);
}

#[test]
fn no_operator_is_named_if_all_are_slower_alike() {
    let factors: [Factor; 2] = [
        |path, name, _| (path == "block1.down" && name != "gelu").then_some(1.5),
        |_, name, _| (name != "gelu").then_some(1.3),
    ];
    for outcome in factors.into_iter().flat_map(jobs_with) {
        assert_eq!(outcome.verdict, Verdict::Regression);
        assert!((outcome.regressions.iter()).all(|change| change.operators.is_empty()));
    }
}

#[test]
fn operators_change_nothing_else_in_the_outcome_and_need_both_sides() {
    let factors: [Factor; 3] = [
        |_, _, _| None,
        |path, name, _| ((path, name) == ("block2.mix", "add")).then_some(2.5),
        // Time only moves from one operator to another.
        |_, name, _| {
            [("add", 2.0), ("matmul", 0.5)]
                .into_iter()
                .find_map(|(changed, factor)| (name == changed).then_some(factor))
        },
    ];
    for (seed, factor) in (0..30).zip(factors.into_iter().cycle()) {
        let mut outcome = job_with(seed, factor, |_| {});
        (outcome.regressions.iter_mut()).for_each(|change| change.operators.clear());
        assert_eq!(
            outcome,
            job_with(seed, factor, |pair| pair[0].operators.clear())
        );
    }
}

#[test]
fn a_count_names_the_operators_that_stand_out() {
    let with_nodes = |counts: &[(&str, u64)]| {
        let mut trial = SAME.run(&mut Rng::with_seed(0));
        let row = &mut trial.rows[5];
        row.nodes = counts.iter().map(|(_, count)| count).sum();
        row.nodes_by_operator =
            (counts.iter().map(|&(name, count)| (name.into(), count))).collect();
        trial
    };
    let baseline = Baseline::of(&with_nodes(&[("matmul", 2), ("add", 2), ("relu", 1)])).unwrap();
    let causes = |counts| {
        let outcome = check(&with_nodes(counts), Some(&baseline), &Rules::default()).unwrap();
        let text = formats::text(&outcome);
        assert_eq!(outcome.verdict, Verdict::Regression);
        let line = text
            .lines()
            .find_map(|line| line.strip_prefix("    operators: "));
        line.unwrap_or_default().to_owned()
    };
    assert_eq!(
        causes(&[("matmul", 2), ("add", 3), ("relu", 1)]),
        "add 2 → 3"
    );
    assert_eq!(
        causes(&[("matmul", 2), ("add", 2), ("mul", 1), ("sigmoid", 1)]),
        "mul (new) 0 → 1, sigmoid (new) 0 → 1, relu (vanished) 1 → 0"
    );
    assert_eq!(causes(&[("matmul", 4), ("add", 4), ("relu", 2)]), "");
}
