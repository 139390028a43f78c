//! Tests the gate on layers that the meter inferred.

use super::*;
use crate::trial::UNOWNED;

type Factor = fn(&str, usize) -> f64;

/// The layers inside the blocks are inferred.
fn infer(rows: &mut [Row]) {
    for index in 0..rows.len() {
        rows[index].inferred_in = rows[index].parent.map(|parent| rows[parent].path.clone());
    }
}

/// The blocks are inferred too.
fn infer_all(rows: &mut [Row]) {
    for row in &mut rows[UNOWNED + 1..] {
        row.parent.get_or_insert(UNOWNED);
    }
    infer(rows);
}

const IN_BLOCKS: Program = Program {
    edit: |rows| infer(rows),
    ..SAME
};
const UNMARKED: Program = Program {
    edit: |rows| infer_all(rows),
    ..SAME
};

fn rules(text: &str) -> Rules {
    toml::from_str(text).unwrap()
}

fn jobs_of(pair: [Program; 2], rules: &Rules) -> Vec<Outcome> {
    (0..40).map(|seed| job(seed, pair, rules, LIMITS)).collect()
}

fn passes(outcome: &Outcome) -> bool {
    outcome.verdict == Verdict::Pass
}

#[test]
fn a_model_with_no_marks_is_gated_by_its_inferred_layers() {
    assert!(count(&jobs_of([UNMARKED; 2], &Rules::default()), passes) >= 38);
    let cases: [(Factor, _); 2] = [
        (
            |path, direction| 1.0 + 0.2 * f64::from((path, direction) == ("block2.mix", 1)),
            Measure::Backward,
        ),
        (
            |path, direction| 1.0 + f64::from((path, direction) == ("block2.mix", 0)),
            Measure::Forward,
        ),
    ];
    for (factor, measure) in cases {
        let outcomes = jobs_of(
            [UNMARKED, Program { factor, ..UNMARKED }],
            &Rules::default(),
        );
        let is_named = |outcome: &Outcome| named(&outcome.regressions) == [("block2.mix", measure)];
        assert!(count(&outcomes, is_named) >= 38, "{measure}");
    }
}

#[test]
fn forward_time_that_only_moves_between_estimates_is_no_change() {
    let factor = |path: &str, direction| match (path, direction) {
        ("block1.up", 0) => 1.5,
        ("block1.down", 0) => 0.75,
        _ => 1.0,
    };
    for base in [IN_BLOCKS, UNMARKED] {
        let outcomes = jobs_of([base, Program { factor, ..base }], &Rules::default());
        let is_quiet = |outcome: &Outcome| passes(outcome) && outcome.improvements.is_empty();
        let loud: Vec<_> = outcomes
            .iter()
            .filter(|outcome| !is_quiet(outcome))
            .map(formats::text)
            .collect();
        assert!(loud.len() <= 2, "{}", loud.concat());
    }
}

#[test]
fn noisy_estimates_do_not_hold_up_a_pass() {
    let mut random = Rng::with_seed(0);
    let outcome = compare(&Rules::default(), LIMITS, || {
        let mut pair = [IN_BLOCKS; 2].map(|program| program.run(&mut random));
        for times in pair
            .iter_mut()
            .flat_map(|trial| trial.steps[0][UNOWNED + 1..].chunks_mut(4))
        {
            let moved = times[3][0] * random.f32();
            (times[1][0], times[3][0]) = (times[1][0] + moved, times[3][0] - moved);
        }
        Ok((pair, Duration::ZERO))
    });
    let outcome = outcome.unwrap();
    assert!(passes(&outcome) && outcome.unsettled.is_empty() && outcome.pairs < 30);
}

#[test]
fn a_marked_layers_rules_cover_the_layers_inferred_in_it() {
    let factor = |path: &str, _| if path == "block0.up" { 1.4 } else { 1.0 };
    for (base, text, verdict) in [
        (
            IN_BLOCKS,
            "[layers.block0]\nthreshold_percent = 60",
            Verdict::Pass,
        ),
        (
            IN_BLOCKS,
            "[layers.block1]\nthreshold_percent = 60",
            Verdict::Regression,
        ),
        (
            UNMARKED,
            "[layers.'(unowned)']\nthreshold_percent = 60",
            Verdict::Pass,
        ),
        (
            UNMARKED,
            "[layers.'(unowned)']\nignore = true",
            Verdict::Pass,
        ),
        (UNMARKED, "[layers.block0]\nignore = true", Verdict::Pass),
        (
            IN_BLOCKS,
            "[layers.block0]\nthreshold_percent = 60\n[layers.'block0.up']\nthreshold_percent = 10",
            Verdict::Regression,
        ),
    ] {
        let outcome = job(1, [base, Program { factor, ..base }], &rules(text), LIMITS);
        assert_eq!(outcome.verdict, verdict, "{text}");
    }
}

#[test]
fn a_budget_includes_inferred_layers_and_a_pattern_for_marked_ones_sets_none_for_them() {
    let over = |edit, text| {
        let trial = Program { edit, ..SAME }.run(&mut Rng::with_seed(0));
        let regressions = check(&trial, None, &rules(text)).unwrap().regressions;
        let values = regressions
            .into_iter()
            .map(|change| (change.layer, change.head));
        values.collect::<Vec<_>>()
    };
    let text = "[layers.'(unowned)']\nmax_nodes = 39\nmin_parameters = 120";
    assert_eq!(over(UNMARKED.edit, text), [("(unowned)".into(), 40.0)]);
    let text = "[layers.'block0.*']\nmax_nodes = 3";
    assert_eq!(over(IN_BLOCKS.edit, text), [("block0.down".into(), 4.0)]);
    let mark_one = |rows: &mut Vec<Row>| {
        infer(rows);
        rows[5].inferred_in = None;
    };
    assert_eq!(over(mark_one, text), []);
}

#[test]
fn marking_an_inferred_layer_changes_nothing_although_it_then_covers_more() {
    let edit = |rows: &mut Vec<Row>| {
        infer(rows);
        (rows[4].nodes, rows[5].nodes, rows[5].inferred_in) = (0, 3, None);
    };
    let marked = Program { edit, ..SAME };
    for pair in [[IN_BLOCKS, marked], [marked, IN_BLOCKS]] {
        assert!(count(&jobs_of(pair, &Rules::default()), passes) >= 38);
        let [base, head] = pair.map(|program| program.run(&mut Rng::with_seed(0)));
        let baseline = Baseline::of(&base).unwrap();
        assert!(passes(
            &check(&head, Some(&baseline), &Rules::default()).unwrap()
        ));
    }
}

#[test]
fn a_layer_that_only_later_trials_infer_counts_for_its_marked_layer() {
    let (mut random, mut pairs) = (Rng::with_seed(0), 0);
    let factor = |path: &str, _| if path == "block3.down" { 2.0 } else { 1.0 };
    let outcome = compare(&Rules::default(), LIMITS, || {
        let mut pair = [
            IN_BLOCKS,
            Program {
                factor,
                ..IN_BLOCKS
            },
        ]
        .map(|program| program.run(&mut random));
        pairs += 1;
        for trial in &mut pair {
            trial.rows[19].path += &pairs.to_string();
        }
        Ok((pair, Duration::ZERO))
    });
    assert_eq!(outcome.unwrap().regressions[0].layer, "block3");
}
