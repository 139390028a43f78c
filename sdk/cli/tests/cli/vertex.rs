//! The cost of invented Vertex AI jobs, with a test for each mistake that is easily made.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{JOULES, answer, assert_figure};

const HOST: f64 = 4.0 * 0.03635265 + 15.0 * 0.00487255;
const T4: f64 = 0.4025;
const DISK: f64 = 100.0 * 0.0002678;

/// So many seconds after the start of everything, which is 54 before that of the stored run.
fn at(seconds: f64) -> Timestamp {
    "2026-01-02T03:59:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs_f64(seconds)
}

fn pool(machine: &str, gpu: &str, gpus: u32, replicas: u32) -> Value {
    json!({"machineSpec": {"machineType": machine, "acceleratorType": gpu, "acceleratorCount": gpus}, "replicaCount": replicas.to_string()})
}

fn t4(gpus: u32, replicas: u32) -> Value {
    pool("n1-standard-4", "NVIDIA_TESLA_T4", gpus, replicas)
}

fn name(kind: &str, id: u32) -> String {
    format!("projects/123/locations/us-central1/{kind}/{id}")
}

fn job(id: u32, pools: &[Value], seconds: f64) -> Value {
    json!({
        "name": name("customJobs", id), "state": "JOB_STATE_SUCCEEDED", "jobSpec": {"workerPoolSpecs": pools},
        "startTime": at(0.0), "endTime": at(seconds),
    })
}

fn trial(id: usize, state: &str, seconds: Option<f64>) -> Value {
    json!({"id": id.to_string(), "state": state, "startTime": at(0.0), "endTime": seconds.map(at)})
}

/// Six trials that finished, in 1,768.485875 s, and then these.
fn tuning(pools: &[Value], more: &[Value]) -> Value {
    let seconds = [300.0, 290.5, 310.25, 280.0, 295.735875, 292.0];
    let finished = seconds
        .iter()
        .zip(1..)
        .map(|(&seconds, id)| trial(id, "SUCCEEDED", Some(seconds)));
    json!({
        "name": name("hyperparameterTuningJobs", 7), "state": "JOB_STATE_RUNNING", "startTime": at(0.0),
        "trialJobSpec": {"workerPoolSpecs": pools}, "trials": finished.chain(more.iter().cloned()).collect::<Vec<_>>(),
    })
}

fn bill_with(messages: &[Value], files: &[(&str, &str)], arguments: &str) -> Result<Value, String> {
    let text: String = messages
        .iter()
        .map(|message| format!("{message:#}\n"))
        .collect();
    answer(
        &[files, &[("jobs", &text)]].concat(),
        &format!("cost --vertex jobs --now {}{arguments}", at(3600.0)),
    )
}

fn bill(messages: &[Value]) -> Value {
    bill_with(messages, &[], "").unwrap()
}

fn utilization(job: &str, values: &[f64]) -> Value {
    let points: Vec<_> = values
        .iter()
        .map(|value| json!({"value": {"doubleValue": value}}))
        .collect();
    json!({"timeSeries": [{
        "metric": {"type": "ml.googleapis.com/training/accelerator/utilization"},
        "resource": {"type": "cloudml_job", "labels": {"job_id": job}}, "points": points,
    }]})
}

#[test]
fn three_bills_that_were_worked_out_by_hand_come_out_the_same() {
    let a100 = job(
        1,
        &[pool("a2-highgpu-1g", "NVIDIA_TESLA_A100", 1, 1)],
        3600.0,
    );
    assert_figure(&bill(&[a100])["compute_usd"], 4.22439275);
    assert_figure(
        &bill(&[job(1, &[t4(1, 1), json!({}), t4(1, 3)], 1145.0)])["compute_usd"],
        0.7900485369444444,
    );
    assert_figure(
        &bill(&[tuning(&[t4(2, 1)], &[])])["compute_usd"],
        0.50278979425104,
    );
}

#[test]
fn no_data_is_not_averaged_into_utilisation() {
    let jobs = [
        job(1, &[t4(1, 1)], 3600.0),
        job(2, &[t4(1, 1)], 3600.0),
        utilization("1", &[-1.0, 0.5, 0.7]),
        utilization("2", &[-1.0]),
    ];
    let parts = &bill(&jobs)["parts"];
    assert_figure(&parts[0]["gpu_utilization_percent"], 60.0);
    assert_figure(&parts[0]["idle_gpu_usd"], 0.4 * (HOST + T4));
    assert_figure(&parts[1]["compute_usd"], HOST + T4);
    assert!(parts[1]["gpu_utilization_percent"].is_null() && parts[1]["idle_gpu_usd"].is_null());
}

#[test]
fn a_run_that_began_in_the_job_gives_its_utilisation() {
    let percent = |seconds| {
        bill_with(&[job(1, &[t4(1, 1)], seconds)], &[("run", JOULES)], " run").unwrap()["gpu_utilization_percent"].as_f64()
    };
    assert_eq!(
        [percent(3600.0).map(f64::round), percent(50.0)],
        [Some(56.0), None]
    );
}

#[test]
fn the_cost_of_a_finished_trial_is_not_divided_by_the_others() {
    let running = [7, 8, 9].map(|id| trial(id, "ACTIVE", None));
    let job = &bill(&[tuning(&[t4(2, 1)], &running)])["parts"][0];
    assert_figure(
        &job["per_finished_trial"]["compute_usd"],
        0.50278979425104 / 6.0,
    );
    assert_figure(&job["per_trial_hour"]["compute_usd"], HOST + 2.0 * T4);
    assert_eq!(
        (&job["started_trials"], &job["finished_trials"]),
        (&json!(9), &json!(6))
    );
}

#[test]
fn running_stopping_and_failed_trials_are_not_free() {
    let others = [
        trial(7, "ACTIVE", None),
        trial(8, "STOPPING", None),
        trial(9, "INFEASIBLE", Some(1800.0)),
        json!({"id": "10", "state": "REQUESTED"}),
    ];
    assert_figure(
        &bill(&[tuning(&[t4(2, 1)], &others)])["compute_usd"],
        0.50278979425104 + 2.5 * (HOST + 2.0 * T4),
    );
}

#[test]
fn a_trial_has_all_its_pools_and_replicas() {
    assert_figure(
        &bill(&[tuning(&[t4(2, 1), t4(2, 3)], &[])])["compute_usd"],
        4.0 * 0.50278979425104,
    );
}

#[test]
fn a_highcpu_core_has_nine_tenths_of_a_gib() {
    let job = job(
        1,
        &[json!({"machineSpec": {"machineType": "n1-highcpu-16"}})],
        3600.0,
    );
    assert_figure(
        &bill(&[job])["compute_usd"],
        16.0 * (0.03635265 + 0.9 * 0.00487255),
    );
}

#[test]
fn every_replica_has_a_boot_disk() {
    let mut workers = t4(1, 2);
    workers["diskSpec"] = json!({"bootDiskType": "pd-ssd", "bootDiskSizeGb": 250});
    let bill = bill(&[job(1, &[t4(1, 1), workers], 3600.0)]);
    assert_figure(&bill["disk_usd"], 6.0 * DISK);
    assert_figure(&bill["total_usd"], 3.0 * (HOST + T4) + 6.0 * DISK);
}

#[test]
fn another_region_and_spot_have_prices_of_their_own() {
    let [mut abroad, mut spot] = [1, 2].map(|id| job(id, &[t4(1, 1)], 3600.0));
    abroad["name"] = json!("projects/123/locations/europe-west4/customJobs/1");
    spot["jobSpec"]["scheduling"] = json!({"strategy": "SPOT"});
    let jobs = [abroad, spot];
    let unknown = bill(&jobs);
    assert!(unknown["total_usd"].is_null() && unknown["complete"] == false);
    assert_eq!(unknown["unpriced"].as_array().unwrap().len(), 2);
    let list = "provider,machine,gpu,region,price,spot_price\nvertex,n1-standard-4,T4,europe-west4,0.7,\nvertex,n1-standard-4,T4,us-central1,,0.2";
    assert_figure(
        &bill_with(&jobs, &[("list", list)], " --prices list").unwrap()["compute_usd"],
        0.9,
    );
}

#[test]
fn the_larger_a100_is_not_priced_as_the_smaller() {
    let jobs = [job(
        1,
        &[pool("a2-ultragpu-1g", "NVIDIA_A100_80GB", 1, 1)],
        3600.0,
    )];
    assert!(bill(&jobs)["compute_usd"].is_null());
    let parts = "resource,of,region,usd_per_hour\ngpu,A100-80GB,us-central1,4.5";
    let bill = bill_with(&jobs, &[("parts", parts)], " --prices parts").unwrap();
    assert_figure(
        &bill["compute_usd"],
        12.0 * 0.03635265 + 170.0 * 0.00487255 + 4.5,
    );
}

#[test]
fn a_later_tier_is_read() {
    let tiers = json!([{"unitPrice": {"units": "2"}}, {"startUsageAmount": 1, "unitPrice": {"nanos": 500_000_000}}]);
    let sku = json!({
        "description": "Vertex AI: Training/Pipelines on Nvidia Tesla T4 GPU running in Iowa", "serviceRegions": ["us-central1"],
        "pricingInfo": [{"pricingExpression": {"usageUnit": "h", "tieredRates": tiers}}],
    });
    let bill = bill_with(
        &[job(1, &[t4(4, 1)], 3600.0)],
        &[("sku", &sku.to_string())],
        " --prices sku",
    )
    .unwrap();
    assert_figure(&bill["compute_usd"], HOST + 2.0 + 3.0 * 0.5);
}

#[test]
fn a_pipeline_counts_retries_once_has_cache_hits_free_and_lists_the_rest() {
    // It names its project by id, where the jobs have its number.
    let named = |id| name("customJobs", id).replace("123", "ours");
    let task = |id: u32, state: &str, executor: Value| json!({"taskId": id.to_string(), "parentTaskId": "1", "taskName": format!("task {id}"), "state": state, "executorDetail": executor});
    let tasks = [
        json!({"taskId": "1", "taskName": "root", "state": "SUCCEEDED"}),
        task(
            2,
            "SUCCEEDED",
            json!({"containerDetail": {"mainJob": named(1), "failedMainJobs": [named(2)]}}),
        ),
        task(
            3,
            "SUCCEEDED",
            json!({"customJobDetail": {"job": named(3), "failedJobs": [named(4)]}}),
        ),
        task(
            4,
            "SKIPPED",
            json!({"containerDetail": {"mainJob": named(8)}}),
        ),
        task(5, "NOT_TRIGGERED", json!({})),
    ];
    let pipeline = json!({"name": name("pipelineJobs", 1), "state": "PIPELINE_STATE_SUCCEEDED", "jobDetail": {"taskDetails": tasks}});
    let bill = bill(&[
        json!({"customJobs": ([1, 2, 3].map(|id| job(id, &[t4(1, 1)], 3600.0)))}),
        pipeline,
    ]);
    assert_figure(&bill["total_usd"], 3.0 * (HOST + T4 + DISK));
    assert_eq!(bill["parts"].as_array().unwrap().len(), 1);
    assert_eq!(bill["parts"][0]["parts"][2]["total_usd"], 0.0);
    assert_eq!(
        bill["unpriced"],
        json!(["4, as no file has this job of the task task 3"])
    );
}

#[test]
fn a_pending_job_has_not_started_and_a_later_copy_replaces_it() {
    let pending = json!({"name": name("customJobs", 1), "state": "JOB_STATE_PENDING", "jobSpec": {"workerPoolSpecs": [t4(1, 1)]}});
    let line = &bill(std::slice::from_ref(&pending))["parts"][0];
    assert!(line["note"] == "has not started" && line["total_usd"].is_null());
    assert_figure(&line["compute_usd_per_hour"], HOST + T4);
    assert_figure(
        &bill(&[job(1, &[t4(1, 1)], 3600.0), pending])["compute_usd"],
        HOST + T4,
    );
}

#[test]
fn loose_trials_take_their_jobs_machine_or_one_that_is_named() {
    let (loose, job) = (
        [1, 7].map(|id| trial(id, "SUCCEEDED", Some(300.0))),
        tuning(&[t4(2, 1)], &[]),
    );
    assert_eq!(bill(&[json!(loose), job])["parts"][0]["finished_trials"], 7);
    assert!(
        bill(&loose)["unpriced"][0]
            .as_str()
            .unwrap()
            .contains("give --machine")
    );
    for machine in ["n1-standard-4", "n1-standard-4:us-central1"] {
        let bill = bill_with(&loose, &[], &format!(" --machine {machine}")).unwrap();
        assert_figure(&bill["compute_usd"], HOST / 6.0);
    }
}

#[test]
fn trials_of_one_number_are_told_apart_by_their_start() {
    let later =
        json!({"id": "1", "state": "SUCCEEDED", "startTime": at(3600.0), "endTime": at(7200.0)});
    let trials = [trial(1, "SUCCEEDED", Some(3600.0)), later.clone(), later];
    assert_figure(
        &bill_with(&trials, &[], " --machine n1-standard-4").unwrap()["compute_usd"],
        2.0 * HOST,
    );
}

#[test]
fn a_gpu_with_no_count_is_not_free() {
    let bill = bill(&[job(1, &[t4(0, 1)], 3600.0)]);
    assert!(bill["compute_usd"].is_null() && bill["complete"] == false);
}

#[test]
fn pythons_names_and_numbers_are_read_and_anything_else_is_refused() {
    let machine =
        json!({"machine_type": "n1-standard-4", "accelerator_type": 5, "accelerator_count": 1});
    let job = json!({
        "name": name("customJobs", 1), "state": 3, "start_time": "2026-01-02T04:59:00.000000000+01:00", "end_time": null,
        "job_spec": {"worker_pool_specs": [{"machine_spec": machine, "replica_count": 2}], "scheduling": {"strategy": 3}},
    });
    assert_figure(&bill(&[job])["compute_usd"], 2.0 * (HOST + T4));
    for (text, cause) in [
        ("name: job", "--format=json"),
        ("[]", "no job"),
        ("{\"a\": 1}", "no custom job"),
        ("{\"id\": \"x\"}", "not a whole number"),
    ] {
        assert!(
            answer(&[("jobs", text)], "cost --vertex jobs")
                .unwrap_err()
                .contains(cause),
            "{text}"
        );
    }
}

#[test]
fn a_list_is_billed_only_with_its_last_page_and_a_page_may_be_empty() {
    let page = |id, token: &str| json!({"customJobs": [job(id, &[t4(1, 1)], 3600.0)], "nextPageToken": token});
    let empty = json!({"nextPageToken": "c"});
    for pages in [
        vec![page(1, "b")],
        vec![page(1, "b"), empty.clone()],
        vec![empty.clone()],
        vec![page(1, "b"), json!({"unit": "1"})],
    ] {
        assert!(
            bill_with(&pages, &[], "")
                .unwrap_err()
                .contains("last page is missing")
        );
    }
    for pages in [
        [page(2, ""), empty.clone(), page(1, "b")],
        [page(1, "b"), page(2, "c"), json!({})],
        [page(1, ""), page(2, ""), json!({"unit": "1"})],
    ] {
        assert_figure(&bill(&pages)["total_usd"], 2.0 * (HOST + T4 + DISK));
    }
}
