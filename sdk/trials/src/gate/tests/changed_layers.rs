//! Tests the gate on layers that were added, removed, replaced or renamed.

use super::*;

/// A layer of another kind takes the place of the last block's last.
fn replace(rows: &mut Vec<Row>) {
    rows.pop();
    rows.push(Row {
        path: "block3.extra".into(),
        kind: "extra".into(),
        parent: Some(16),
        nodes: 50,
        ..Row::default()
    });
}

fn accepting(pattern: &str) -> Rules {
    let mut rules = Rules::default();
    rules.accepted.push(pattern.into());
    rules
}

#[test]
fn a_slow_replacement_fails_by_name_and_the_step_is_the_one_that_ran() {
    for outcome in jobs(
        10,
        Program {
            edit: replace,
            ..SAME
        },
    ) {
        assert!(
            named(&outcome.regressions)
                .iter()
                .all(|(layer, _)| *layer == "block3.extra")
        );
        let Change { base, head, .. } = outcome.regressions[0];
        assert!((3.0..10.0).contains(&base) && head > 25.0, "{base} {head}");
        assert!(outcome.step.as_ref().unwrap().change > 0.5);
        assert_eq!(
            (&*outcome.added[0].layer, &*outcome.removed[0].layer),
            ("block3.extra", "block3.down")
        );
        assert!(formats::text(&outcome).contains("--accept"));
    }
}

#[test]
fn a_layer_that_is_added_outside_all_others_fails_by_name() {
    let edit = |rows: &mut Vec<Row>| {
        rows.push(Row {
            path: "extra".into(),
            nodes: 20,
            ..Row::default()
        });
    };
    let outcome = &jobs(1, Program { edit, ..SAME })[0];
    assert_eq!(named(&outcome.regressions)[0], ("extra", Measure::Backward));
    assert!(formats::text(outcome).contains("extra backward: new"));
}

#[test]
fn an_accepted_replacement_passes_and_hides_nothing_else() {
    let head = Program {
        edit: replace,
        ..SAME
    };
    let outcome = job(0, [SAME, head], &accepting("*.extra"), LIMITS);
    assert_eq!(
        (outcome.verdict, &*outcome.accepted[0]),
        (Verdict::Pass, "block3.extra")
    );
    assert!(outcome.improvements.is_empty() && outcome.notes[0].contains("With them"));

    let factor = |path: &str, direction| {
        if (path, direction) == ("block0.up", 0) {
            1.5
        } else {
            1.0
        }
    };
    let outcome = job(
        0,
        [SAME, Program { factor, ..head }],
        &accepting("*"),
        LIMITS,
    );
    assert_eq!(
        named(&outcome.regressions),
        [("block0.up", Measure::Forward)]
    );
}

#[test]
fn accepting_one_of_two_new_layers_fails_nothing_and_accepting_an_old_one_passes_nothing() {
    let edit = |rows: &mut Vec<Row>| {
        replace(rows);
        rows.push(Row {
            path: "block3.fused".into(),
            parent: Some(16),
            nodes: 3,
            ..Row::default()
        });
    };
    let outcome = job(
        0,
        [SAME, Program { edit, ..SAME }],
        &accepting("*.extra"),
        LIMITS,
    );
    assert_eq!(outcome.verdict, Verdict::Pass);
    let grown = Program {
        edit: |rows| rows[5].nodes = 9,
        ..SAME
    };
    let outcome = job(0, [SAME, grown], &accepting("block0.up"), LIMITS);
    assert_eq!(outcome.regressions[0].layer, "block0.up");
}

#[test]
fn marking_work_that_was_there_changes_nothing() {
    let edit = |rows: &mut Vec<Row>| {
        rows[7].nodes = 1;
        rows.push(Row {
            path: "block0.down.inner".into(),
            parent: Some(7),
            nodes: 3,
            ..Row::default()
        });
    };
    let marked = Program { edit, ..SAME };
    for pair in [[SAME, marked], [marked, SAME]] {
        let outcome = job(0, pair, &Rules::default(), LIMITS);
        assert_eq!(
            (outcome.verdict, outcome.improvements),
            (Verdict::Pass, vec![])
        );
        let [base, head] = pair.map(|program| program.run(&mut Rng::with_seed(0)));
        let counts = check(
            &head,
            Some(&Baseline::of(&base).unwrap()),
            &Rules::default(),
        );
        assert_eq!(counts.unwrap().verdict, Verdict::Pass);
    }
}

#[test]
fn a_renamed_layer_is_compared_with_its_old_self() {
    let edit = |rows: &mut Vec<Row>| rows[5].path = "block0.widen".into();
    let factor = |path: &str, _| if path == "block0.widen" { 2.0 } else { 1.0 };
    let outcome = &jobs(
        1,
        Program {
            edit,
            factor,
            ..SAME
        },
    )[0];
    assert_eq!(
        (&*outcome.renamed[0].from, &*outcome.regressions[0].layer),
        ("block0.up", "block0.widen")
    );
}

#[test]
fn a_tiny_accepted_layer_does_not_hide_a_slower_optimizer() {
    let edit = |rows: &mut Vec<Row>| {
        rows.push(Row {
            path: "extra".into(),
            nodes: 1,
            ..Row::default()
        });
    };
    let factor = |path: &str, _| if path == "(optimizer)" { 2.0 } else { 1.0 };
    let outcome = job(
        0,
        [
            SAME,
            Program {
                edit,
                factor,
                ..SAME
            },
        ],
        &accepting("extra"),
        LIMITS,
    );
    assert_eq!(
        named(&outcome.regressions),
        [("(optimizer)", Measure::Optimizer)]
    );
}

#[test]
fn a_cut_gradient_fails_the_baseline_although_its_layers_lose_their_names() {
    let baseline = Baseline::of(&SAME.run(&mut Rng::with_seed(0))).unwrap();
    let judge = |edit| {
        check(
            &Program { edit, ..SAME }.run(&mut Rng::with_seed(1)),
            Some(&baseline),
            &Rules::default(),
        )
        .unwrap()
    };
    let cut = judge(|rows| {
        (rows[5].path, rows[5].parameters, rows[5].nodes) = ("block0.linear".into(), 0, 0)
    });
    assert_eq!(
        named(&cut.regressions),
        [("block0.linear", Measure::Parameters)]
    );
    let cut_beside_a_new_layer = judge(|rows| {
        rows[5].parameters = 0;
        rows.push(Row {
            path: "extra".into(),
            parameters: 99,
            nodes: 1,
            ..Row::default()
        });
    });
    assert_eq!(
        named(&cut_beside_a_new_layer.regressions),
        [
            ("block0.up", Measure::Parameters),
            ("extra", Measure::Nodes)
        ]
    );
    let unmarked = judge(|rows| {
        let inner = rows.pop().unwrap();
        (
            rows[16].nodes,
            rows[16].parameters,
            rows[16].activation_bytes,
        ) = (1 + inner.nodes, inner.parameters, inner.activation_bytes);
    });
    assert_eq!(
        (unmarked.verdict, unmarked.removed.len()),
        (Verdict::Pass, 1)
    );
}
