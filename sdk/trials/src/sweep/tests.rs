//! Tests a sweep's design and analysis on invented measurements.

use candle_meter_record::Basis;
use serde_json::json;

use super::measurement::Metrics;
use super::*;

fn trial(duration_s: f64, joules: f64) -> Measurement {
    let whole = Metrics {
        duration_s,
        energy_j: Some(joules),
        ..Metrics::default()
    };
    Measurement {
        phases: vec![("train".into(), whole.clone())],
        whole,
        ..Measurement::default()
    }
}

fn design(axes: &[&str], command: &[&str]) -> Design {
    Design {
        command: command.iter().map(|word| word.to_string()).collect(),
        axes: axes.iter().map(|axis| axis.parse().unwrap()).collect(),
        ..Design::default()
    }
}

fn analyze(trials: &[Vec<Measurement>], slowdown: Option<f64>) -> SweepResults {
    let values: Vec<_> = (0..trials.len()).map(|index| index.to_string()).collect();
    let values = values.join(",");
    let settings = design(&[&format!("n={values}")], &["{n}"])
        .settings()
        .unwrap();
    SweepResults::new(settings, trials, vec![0; trials.len()], None, slowdown)
}

fn repeated(duration_s: f64, joules: f64) -> Vec<Measurement> {
    [-1.0, 0.0, 1.0]
        .map(|noise| trial(duration_s, joules + noise))
        .into()
}

#[test]
fn the_best_setting_uses_the_least_energy_among_those_that_are_fast_enough() {
    let trials = [
        repeated(10.0, 300.0),
        repeated(10.5, 200.0),
        repeated(11.0, 201.0),
        repeated(20.0, 100.0),
    ];
    assert_eq!(analyze(&trials, None).best, Some(3));
    let rows = formats::json(&analyze(&trials, Some(0.1)));
    let column = |name: &str| json!((0..4).map(|index| &rows[index][name]).collect::<Vec<_>>());
    assert_eq!(column("is_best"), json!([false, true, false, false]));
    assert_eq!(column("on_front"), json!([true, true, false, true]));
    assert_eq!(
        column("within_noise_of_best"),
        json!([false, null, true, false])
    );
    // Student's 4.303 for two degrees of freedom, times a standard error of 1/√3.
    assert!((rows[1]["train_energy_j_high"].as_f64().unwrap() - 202.484).abs() < 1e-3);
    assert_eq!(
        (&rows[1]["n"], &rows[1]["train_energy_j"]),
        (&json!(1), &json!(200.0))
    );
}

#[test]
fn settings_that_do_not_differ_are_seldom_said_to() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut noisy = |_| trial(1.0, 100.0 + (0..6).map(|_| random.f64()).sum::<f64>());
    let claims = (0..400).filter(|_| {
        let results = analyze(&[(); 3].map(|()| (0..3).map(&mut noisy).collect()), None);
        results
            .rows
            .iter()
            .any(|row| row.is_within_noise == Some(false))
    });
    assert!(claims.count() <= 20);
}

#[test]
fn unequal_work_single_trials_modelled_energy_and_shifted_idle_power_each_get_a_caveat() {
    let with = |joules, samples, idle_w| {
        vec![Measurement {
            samples: Some(samples),
            basis: Basis::Modelled,
            idle_w: Some(idle_w),
            ..trial(1.0, joules)
        }]
    };
    let text = analyze(
        &[
            with(10.0, 10, 50.0),
            with(20.0, 40, 51.0),
            with(90.0, 40, 80.0),
        ],
        None,
    )
    .to_string();
    for words in [
        "`n=1` uses the least energy: 500 mJ per sample",
        "ran only once",
        "only modelled",
        "`n=2`: idle power shifted to 80.0 W",
    ] {
        assert!(text.contains(words), "{text}");
    }
    assert!(!text.contains("`n=0`: idle"));
}

#[test]
fn values_fill_their_names_once_and_stay_text() {
    let design = design(
        &["a={b},=1+1", "b=</script>"],
        &["--x={a}/{b}", r#"{"json": {a}} {c}"#],
    );
    let settings = design.settings().unwrap();
    assert_eq!(
        settings[0].substitute(&design.command),
        ["--x={b}/</script>", r#"{"json": {b}} {c}"#]
    );
    let results = SweepResults::new(
        settings,
        &[repeated(1.0, 9.0), repeated(2.0, 5.0)],
        vec![0, 0],
        None,
        None,
    );
    assert!(formats::csv(&results).contains("\n'=1+1,"));
    assert_eq!(formats::html(&results).matches("</script>").count(), 2);
}

#[test]
fn a_design_that_would_waste_its_trials_is_refused() {
    for axis in [
        "batch",
        "batch=",
        "batch=1,1",
        "=1",
        "a b=1",
        "power_cap=200",
        "train_energy_j=1",
    ] {
        assert!(axis.parse::<Axis>().is_err(), "{axis}");
    }
    let refusal = |axes: &[&str]| {
        design(axes, &["{a}{b}{c}"])
            .settings()
            .unwrap_err()
            .to_string()
    };
    assert!(
        refusal(&["d=1,2"]).contains("has no {d}") && refusal(&["a=1", "a=2"]).contains("twice")
    );
    assert!(
        refusal(
            &["a", "b", "c"]
                .map(|name| format!("{name}=0,1,2,3,4,5,6,7,8,9,10"))
                .each_ref()
                .map(String::as_str)
        )
        .contains("limit")
    );
}
