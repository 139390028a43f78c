//! Energy and emissions.

use serde_json::{Value, json};

use crate::{JOULES, report, store};

fn output(run: &str, arguments: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", run);
    let hours = "time,gCO2e/kWh\n2026-01-02T03:00Z,100\n";
    std::fs::write(folder.path().join("hour.csv"), hours).unwrap();
    std::fs::write(
        folder.path().join("hours.csv"),
        format!("{hours}2026-01-02T04:00Z,1000"),
    )
    .unwrap();
    report(folder.path(), &[&["run"], arguments].concat())
}

fn json_of(run: &str, arguments: &[&str]) -> Value {
    let text = output(run, &[&["--format", "json"], arguments].concat());
    text.unwrap().parse().unwrap()
}

fn without(word: &str) -> String {
    JOULES
        .split_inclusive('\n')
        .filter(|line| !line.contains(word))
        .collect()
}

/// Holds the fields that `expected` has, with numbers to nine digits.
#[track_caller]
fn assert_has(found: &Value, expected: &Value) {
    match expected {
        Value::Object(fields) => {
            for (name, value) in fields {
                assert_has(found.get(name).expect(name), value);
            }
        }
        Value::Array(items) => {
            assert_eq!(found.as_array().unwrap().len(), items.len(), "{found}");
            for (index, item) in items.iter().enumerate() {
                assert_has(&found[index], item);
            }
        }
        Value::Number(number) => {
            let (found, number) = (found.as_f64().unwrap(), number.as_f64().unwrap());
            assert!(
                (found - number).abs() <= 1e-9 * number.max(1e-3),
                "{found} is not {number}"
            );
        }
        _ => assert_eq!(found, expected),
    }
}

#[test]
fn the_run_its_phases_and_its_steps_have_the_right_energy() {
    let expected = json!({
        "energy": {
            "total_j": 1750, "modelled_j": 100, "basis": "modelled", "outside_j": 59.4,
            "idle_w": 60, "above_idle_j": 1150, "power_avg_w": 175, "power_peak_w": 310,
            "calibrated_w": {"dense": 310}, "cpu_utilization_percent": 25,
            "components": [
                {"name": "cpu", "joules": 100, "basis": "modelled", "scope": "process", "gpu": null},
                {"name": "gpu0", "joules": 1650, "basis": "measured", "scope": "device", "coverage": 1,
                 "gpu": {"integrated_j": 1650, "utilization_percent": 56, "temperature_peak_c": 59,
                         "memory_clock_mhz": null, "throttled_s": {"power-cap": 2}}},
            ],
        },
        "joules_per_step": 210, "joules_per_sample": 21, "joules_per_token": 0.21,
        "phases": [
            {"path": "idle", "energy_j": 120, "energy_above_idle_j": 0},
            {"path": "calibrate dense", "energy_j": 620},
            {"path": "train", "energy_j": 840, "power_avg_w": 210, "power_peak_w": 260,
             "energy_above_idle_j": 600, "component_energy_j": {"cpu": 40, "gpu0": 800}},
            {"path": "validation/metrics", "energy_j": 55},
            {"path": "validation", "energy_j": 110, "power_peak_w": 110, "too_short": false},
            {"path": "save", "energy_j": 0.6, "power_avg_w": null, "power_peak_w": null, "too_short": true},
        ],
    });
    assert_has(&json_of(JOULES, &[]), &expected);
}

#[test]
fn layers_go_by_calibrated_power_and_the_rest_share_what_is_left() {
    let expected = json!({"layers": [
        {"path": "block", "energy_j": 198, "self_energy_j": 74, "energy_basis": "apportioned"},
        {"path": "block.mlp", "energy_j": 124},
        {"path": "(data)", "energy_j": 2},
        {"path": "(meter)", "energy_j": 0},
        {"path": "(other)", "energy_j": 0},
        {"path": "(idle)", "energy_j": 10, "self_ms": 0},
    ]});
    assert_has(&json_of(JOULES, &[]), &expected);
}

#[test]
fn with_no_reference_layers_go_by_time() {
    let expected = json!({
        "energy": {"idle_w": null, "above_idle_j": null},
        "layers": [{"self_energy_j": 84}, {"self_energy_j": 84}, {"energy_j": 2}, {}, {}, {"energy_j": 40}],
    });
    assert_has(&json_of(&without("reference"), &[]), &expected);
}

#[test]
fn a_gap_is_left_out_of_the_total_and_does_not_lower_the_steps() {
    let expected = json!({
        "energy": {"total_j": 1540, "components": [{"coverage": 0.9}, {"coverage": 0.9}]},
        "joules_per_step": 210,
    });
    let run = without(r#"{"window":{"start_ns":6"#);
    assert_has(&json_of(&run, &[]), &expected);
    assert!(
        output(&run, &[])
            .unwrap()
            .contains("sensors missed 25% of it")
    );
}

#[test]
fn with_no_readings_energy_is_unknown_and_not_zero() {
    let expected = json!({
        "energy": {"total_j": null, "basis": null, "components": [{"joules": null}, {"joules": null}]},
        "emissions": {"kg_co2e": null},
        "joules_per_step": null,
    });
    assert_has(&json_of(&without("window"), &[]), &expected);
}

#[test]
fn the_pue_multiplies_the_emissions_and_not_the_energy() {
    let expected = json!({"kg_co2e": 1750.0 * 1.5 * 1e-7, "pue": 1.5, "g_per_kwh": 360});
    assert_has(&json_of(JOULES, &[])["emissions"], &expected);
    let expected = json!({"energy": {"total_j": 1750}, "emissions": {"kg_co2e": 1750.0 * 2e-7}});
    assert_has(&json_of(JOULES, &["--pue", "2"]), &expected);
}

#[test]
fn a_stored_run_can_be_costed_for_another_place() {
    let expected = json!({
        "kg_co2e": 1750.0 * 1.5 * 16.3 / 3.6e9, "pue": 1.5, "year": 2024, "assumed": false,
        "source": "Google's region-carbon-info",
        "place": {"cloud": "gcp", "region": "europe-west9", "country_code": "FRA"},
    });
    assert_has(
        &json_of(JOULES, &["--region", "gcp:europe-west9"])["emissions"],
        &expected,
    );
    let error = output(JOULES, &["--country", "Frnace"]).unwrap_err();
    assert!(error.contains("--country") && error.contains("nearest are France (FRA)"));
}

#[test]
fn each_hours_energy_has_that_hours_intensity() {
    let emissions =
        |file| json_of(JOULES, &["--intensity", file, "--pue", "1"])["emissions"].take();
    let expected = json!({"kg_co2e": (1160.0 * 100.0 + 590.0 * 1000.0) / 3.6e9, "source": "\"gCO2e/kWh\" in hours.csv"});
    assert_has(&emissions("hours.csv"), &expected);

    let ended_early = emissions("hour.csv");
    assert_has(
        &ended_early,
        &json!({"kg_co2e": (1160.0 * 100.0 + 590.0 * 360.0) / 3.6e9}),
    );
    assert!(
        ended_early["source"]
            .as_str()
            .unwrap()
            .contains("33.7% of the energy that it does not cover")
    );
}

#[test]
fn the_text_says_how_each_figure_is_known() {
    assert_eq!(
        output(JOULES, &[]).unwrap(),
        include_str!("fixtures/round-joules.txt")
    );
}

#[test]
fn absurd_readings_stay_in_100_columns() {
    let name = format!("\\u001b[2J{}", "x".repeat(300));
    for (sane, absurd) in [
        ("\"joules\":200", "\"joules\":1e308"),
        ("\"joules\":200", "\"joules\":-5"),
        ("[100000000,", "[18446744073709551615,"),
        ("[100000000,", "["),
        ("100000000,100000000", "0,0"),
        ("[{\"joules\":10},", "["),
        ("gpu0", &name),
        ("dense", &name),
    ] {
        let text = output(&JOULES.replace(sane, absurd), &[]).unwrap();
        assert!(!text.contains('\u{1b}'));
        assert!(
            text.lines().all(|line| line.chars().count() <= 100),
            "{text}"
        );
    }
}

/// The mean and the peak of the run, of each component and of each phase, where both are known.
fn powers(report: &Value) -> Vec<(f64, f64)> {
    let lists = [&report["energy"]["components"], &report["phases"]];
    let rows = lists.into_iter().flat_map(|list| list.as_array().unwrap());
    let both = |row: &Value| {
        row["power_avg_w"]
            .as_f64()
            .zip(row["power_peak_w"].as_f64())
    };
    [&report["energy"]]
        .into_iter()
        .chain(rows)
        .filter_map(both)
        .collect()
}

#[test]
fn no_peak_is_below_a_mean_where_the_counter_is_above_the_readings() {
    let low_readings = |line: &str| {
        let mut record: Value = line.parse().unwrap();
        if let Some(watts) = record.pointer_mut("/window/readings/1/watts") {
            *watts = json!(vec![20; 10]);
        }
        format!("{record}\n")
    };
    let run: String = JOULES.lines().map(low_readings).collect();
    let report = json_of(&run, &[]);
    // The calibration drew 300 W by the counter, beside the processor's 10.
    let expected = json!({
        "energy": {"power_avg_w": 175, "power_peak_w": 310,
                   "components": [{"power_peak_w": 10}, {"power_peak_w": 300}]},
        "phases": [{"power_peak_w": 60}, {"power_peak_w": 310},
                   {"path": "train", "power_avg_w": 210, "power_peak_w": 210}, {}, {}, {}],
    });
    assert_has(&report, &expected);

    let folder = tempfile::tempdir().unwrap();
    for rank in 0..2 {
        let job = format!(r#""job":{{"rank":{rank},"ranks":2}},"device":"#);
        let file = folder.path().join(format!("rank-{rank}.jsonl"));
        std::fs::write(file, run.replacen(r#""device":"#, &job, 1)).unwrap();
    }
    let job = crate::report(folder.path(), &[".", "--format", "json"]).unwrap();
    let job: Value = job.parse().unwrap();
    assert_eq!(job["job"]["ranks"].as_array().unwrap().len(), 2);
    for powers in [powers(&report), powers(&job)] {
        assert!(powers.len() > 4 && powers.iter().all(|(mean, peak)| mean <= peak));
    }
}

#[test]
fn a_phase_that_draws_most_as_it_begins_has_its_mean_for_a_peak() {
    let burst = r#"{"joules":140,"watts":[950,50,50,50,50,50,50,50,50,50]"#;
    let at_rest = r#"{"joules":50,"watts":[50,50,50,50,50,50,50,50,50,50]"#;
    let report = json_of(&JOULES.replacen(at_rest, burst, 1), &[]);
    let expected = json!({"path": "idle", "power_avg_w": 105, "power_peak_w": 105});
    assert_has(&report["phases"][0], &expected);
    assert_has(&report["energy"], &json!({"power_peak_w": 960}));
}

#[test]
fn the_load_is_a_share_of_a_quota_with_its_fraction() {
    let pod = r#""allowed_threads":1,"allowed_cpus":1.25"#;
    let report = json_of(&JOULES.replace(r#""allowed_threads":4"#, pod), &[]);
    assert_has(&report["energy"], &json!({"cpu_utilization_percent": 80}));
}
