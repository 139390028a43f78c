//! The cost of stored runs.

use serde_json::Value;

use crate::invented::ALONE;
use crate::{JOULES, answer, assert_figure, run, store};

fn cost(arguments: &str) -> Result<Value, String> {
    let priced = JOULES
        .replace(r#""tags":{}"#, r#""tags":{},"tariff":{"usd_per_hour":720}"#)
        .replace("0001\"", "0002\"");
    answer(
        &[("run", JOULES), ("priced", &priced)],
        &format!("cost {arguments}"),
    )
}

fn part<'a>(parts: &'a Value, path: &str) -> &'a Value {
    &parts
        .as_array()
        .unwrap()
        .iter()
        .find(|part| part["path"] == path)
        .unwrap()["usd"]
}

#[test]
fn rent_goes_by_time() {
    let study = cost("run --usd-per-hour $360").unwrap();
    let run = &study["runs"][0];
    assert_figure(&study["total_usd"], 1.0);
    assert_figure(&run["machine_usd"], 1.0);
    assert_figure(part(&run["phases"], "train"), 0.4);
    assert_figure(part(&run["layers"], "block.mlp"), 0.16);
    assert_figure(&run["usd_per_million_tokens"], 250.0);
    assert!((run["idle_gpu_usd"].as_f64().unwrap() - 0.44).abs() < 0.005);
}

#[test]
fn electricity_goes_by_energy_and_the_pue_and_adds_to_the_rent() {
    let run = &cost("run --usd-per-kwh 3600").unwrap()["runs"][0];
    assert_figure(&run["total_usd"], 1.75 * 1.5);
    assert_figure(part(&run["phases"], "train"), 0.84 * 1.5);
    assert_eq!(
        (&run["machine_usd"], &run["idle_gpu_usd"]),
        (&Value::Null, &Value::Null)
    );
    assert_figure(
        &cost("priced --usd-per-kwh 3600").unwrap()["total_usd"],
        2.0 + 1.75 * 1.5,
    );
}

#[test]
fn a_machines_other_gpus_are_idle() {
    let run = &cost("run --machine gcp:a2-highgpu-2g --spot").unwrap()["runs"][0];
    assert_figure(&run["total_usd"], 3.85604 / 360.0);
    let idle = run["idle_gpu_usd"].as_f64().unwrap() / run["total_usd"].as_f64().unwrap();
    assert!((idle - 0.72).abs() < 0.005, "{idle}");
    assert_eq!(run["price_origin"]["as_of"], "2026-07-30");
}

#[test]
fn a_study_counts_each_run_once_and_is_unknown_if_one_is() {
    assert_figure(&cost("priced priced").unwrap()["total_usd"], 2.0);
    assert_figure(
        &cost("run priced --usd-per-hour 36").unwrap()["total_usd"],
        0.2,
    );
    assert!(
        cost("run priced")
            .unwrap_err()
            .contains("has no price: give --machine")
    );
    assert!(cost("run priced --machine aws:g5.xlarge --spot").unwrap()["total_usd"].is_null());
}

#[test]
fn a_recorded_price_gives_way_only_to_what_is_about_its_machine() {
    let run = JOULES.replace(
        r#""tags":{}"#,
        r#""tags":{},"tariff":{"machine":"gcp:a2-highgpu-1g:us-central1","usd_per_hour":1.5}"#,
    );
    let files = [
        ("run", &*run),
        ("other", "machine,price\nbox,9"),
        ("own", "machine,price\na2-highgpu-1g,2"),
    ];
    for (arguments, usd) in [
        ("--prices other", 1.5),
        ("--prices own", 2.0),
        ("--spot", 1.92802),
        ("--region gcp:us-west1", 3.673385),
    ] {
        assert_figure(
            &answer(&files, &format!("cost run {arguments}")).unwrap()["runs"][0]["usd_per_hour"],
            usd,
        );
    }
    assert!(
        cost("priced --spot")
            .unwrap_err()
            .contains("needs a machine's name")
    );
    assert!(
        cost("run --machine a2-highgpu-1g:us-east1 --region us-west1")
            .unwrap_err()
            .contains("not in the region")
    );
}

#[test]
fn ranks_on_one_host_pay_for_it_once() {
    let folder = tempfile::tempdir().unwrap();
    let rank = |rank: u32, host: &str| {
        let job = format!(
            r#""job":{{"rank":{rank},"ranks":3}},"tariff":{{"usd_per_hour":360}},"host":{{"name":"{host}","#
        );
        JOULES.replace(r#""host":{"#, &job)
    };
    store(folder.path(), "job", rank(0, "a"));
    std::fs::write(folder.path().join("job/rank-1.jsonl"), rank(1, "a")).unwrap();
    std::fs::write(folder.path().join("job/rank-2.jsonl"), rank(2, "b")).unwrap();
    let report: Value = run(folder.path(), "report", &["job", "--format=json"])
        .unwrap()
        .parse()
        .unwrap();
    assert_figure(&report["cost"]["total_usd"], 2.0);
    assert_figure(&report["cost"]["usd_per_million_tokens"], 2.0 / 0.012);
}

#[test]
fn a_run_that_is_going_has_its_cost_at_the_end() {
    let forecast = r#"{"forecast":{"at_ns":10000000000,"steps_done":2,"duration_s":{"value":20,"low":15,"high":40},"score":{"steps":0,"errors":0,"covered":0}}}"#;
    let going = JOULES
        .split_inclusive('\n')
        .filter(|line| !line.starts_with("{\"end\""))
        .collect::<String>()
        + forecast
        + "\n";
    let usd =
        &answer(&[("run", &going)], "cost run --usd-per-hour 360").unwrap()["runs"][0]["final_usd"];
    for (bound, expected) in [("value", 2.0), ("low", 1.5), ("high", 4.0)] {
        assert_figure(&usd[bound], expected);
    }
}

fn of_a_run_on_a_t4(arguments: &str) -> Result<Value, String> {
    let lines = ALONE.lines().replace(
        r#""device":"cuda:0""#,
        r#""device":"cuda:0","device_name":"Tesla T4""#,
    );
    answer(&[("run", &lines)], arguments)
}

#[test]
fn a_longer_run_is_priced_as_predict_times_it() {
    for (machine, gpu) in [("", "T4"), (" --machine gcp:a2-highgpu-1g", "A100")] {
        let [priced, predicted] = [
            format!("cost run --steps 3600 --batch 16 --usd-per-hour 2{machine}"),
            format!("predict run --steps 3600 --batch 16 --gpu {gpu}"),
        ]
        .map(|arguments| of_a_run_on_a_t4(&arguments).unwrap());
        assert_eq!(priced["run_s"], predicted["run_s"]);
        let seconds = predicted["run_s"]["value"].as_f64().unwrap();
        assert_figure(&priced["cost_usd"]["value"], seconds / 1800.0);
    }
}

#[test]
fn a_gpus_time_is_not_priced_on_a_machine_that_has_none() {
    let error = of_a_run_on_a_t4("cost run --steps 3600 --machine gcp:n1-standard-8").unwrap_err();
    assert!(error.contains("n1-standard-8 has none"), "{error}");
}

#[test]
fn an_unknown_machine_is_said_to_have_the_runs_own_times() {
    let priced =
        of_a_run_on_a_t4("cost run --steps 9 --machine aws:g5.xlargee --usd-per-hour 1").unwrap();
    assert!(
        priced["extrapolations"]
            .to_string()
            .contains("no GPU is known for `aws:g5.xlargee`"),
        "{priced}"
    );
}
