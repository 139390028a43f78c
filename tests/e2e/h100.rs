//! Reports and predictions against the measurements of a real GPU in `tests/h100`.

use std::path::{Path, PathBuf};

use candle_meter_predict::{
    Framework, Network, Prediction, PredictionRequest, Predictor, Prior, Table, TimeModels,
};
use candle_meter_report::{StoredRun, summarize};
use candle_meter_tests::prediction_errors::Errors;
use candle_meter_tests::small_models::{self, predict};

use crate::support::assert_close;

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("h100")
        .join(name)
}

fn learnt(run: &str) -> Predictor {
    let mut predictor = Predictor::default();
    predictor
        .learn_run(&StoredRun::open(&file(run)).unwrap())
        .unwrap();
    predictor
}

/// Each shape of the model, with a stopwatch's step.
fn steps_of(model: &str) -> Vec<([usize; 2], f64)> {
    let mut reader = csv::Reader::from_path(file("small-models.csv")).unwrap();
    let rows = reader
        .deserialize::<(String, usize, usize, f64)>()
        .map(Result::unwrap);
    rows.filter(|row| row.0 == model)
        .map(|(_, batch, seq, ms)| ([batch, seq], ms))
        .collect()
}

#[test]
fn only_the_small_batch_is_launch_bound_and_both_reports_agree_with_a_stopwatch() {
    for (batch, is_launch_bound) in [(8, true), (768, false)] {
        let summary = summarize(&file(&format!("gpt-{batch}.jsonl"))).unwrap();
        let (_, stopwatch_ms) = steps_of("gpt")
            .into_iter()
            .find(|step| step.0 == [batch, 64])
            .unwrap();
        assert_close(
            Some(summary.training.breakdown_ms.total()),
            stopwatch_ms,
            0.01,
        );
        let codes: Vec<_> = summary
            .findings
            .iter()
            .map(|finding| &*finding.code)
            .collect();
        assert_eq!(codes, ["launch-bound"][..usize::from(is_launch_bound)]);
    }
}

/// The step is level up to a batch of 64, and then grows with the tokens.
#[test]
fn either_run_predicts_the_steps_that_wait_for_the_host_and_those_that_do_not() {
    for run in ["gpt-8.jsonl", "gpt-768.jsonl"] {
        let (predictor, mut errors) = (learnt(run), Errors::default());
        for (shape, ms) in steps_of("gpt") {
            let error = errors.add(predict(&predictor, None, shape).unwrap(), ms);
            assert!(error.abs() < 15.0, "{run}, {shape:?}: {error}%");
        }
        assert_eq!(errors.coverage(), 1.0);
    }
}

#[test]
fn two_runs_in_either_order_give_their_own_steps_and_those_between() {
    for [first, second] in [
        ["gpt-8.jsonl", "gpt-768.jsonl"],
        ["gpt-768.jsonl", "gpt-8.jsonl"],
    ] {
        let mut predictor = learnt(first);
        predictor
            .learn_run(&StoredRun::open(&file(second)).unwrap())
            .unwrap();
        for (shape, ms) in steps_of("gpt") {
            let tolerance = if [[8, 64], [768, 64]].contains(&shape) {
                0.02
            } else {
                0.12
            };
            assert_close(
                Some(predict(&predictor, None, shape).unwrap().value),
                ms,
                tolerance,
            );
        }
    }
}

fn answer(run: &str, request: PredictionRequest) -> Prediction {
    request
        .answer(&mut TimeModels::new(&learnt(run), Prior::built_in()), None)
        .unwrap()
}

#[test]
fn a_launch_bound_forward_pass_takes_the_same_time_around_the_runs_batch() {
    let [smaller, own, larger] = [7, 8, 9].map(|batch| {
        let request = PredictionRequest {
            batch: Some(batch),
            is_forward_only: true,
            ..PredictionRequest::default()
        };
        answer("gpt-8.jsonl", request).step_ms.value
    });
    assert!(
        smaller <= own && own <= larger && larger < 1.02 * smaller,
        "{smaller}, {own}, {larger}"
    );
}

#[test]
fn on_another_gpu_sgd_saves_the_launches_of_adamw() {
    let [sgd, adamw] = ["sgd", "adamw"].map(|name| {
        let request = PredictionRequest {
            device: Some("H200".to_owned()),
            optimizer: name.parse().ok(),
            ..PredictionRequest::default()
        };
        answer("gpt-8.jsonl", request).step_ms.value
    });
    let optimizer_ms = summarize(&file("gpt-8.jsonl"))
        .unwrap()
        .training
        .breakdown_ms
        .optimizer
        .unwrap();
    // SGD has 3 kernels for each variable, and AdamW 18.
    assert_close(Some(adamw - sgd), optimizer_ms * 15.0 / 18.0, 0.1);
}

#[test]
fn the_power_follows_how_busy_the_gpu_is() {
    for (run, other, batch) in [
        ("gpt-8.jsonl", "gpt-768.jsonl", 768),
        ("gpt-768.jsonl", "gpt-8.jsonl", 8),
    ] {
        let request = || PredictionRequest {
            batch: Some(batch),
            steps: Some(100),
            ..PredictionRequest::default()
        };
        let [predicted, measured] =
            [run, other].map(|run| answer(run, request()).energy_j.unwrap());
        assert!(
            predicted.covers(measured.value),
            "{predicted:?} against {measured:?}"
        );
        assert_close(Some(predicted.value), measured.value, 0.35);
    }
}

#[test]
fn other_models_are_predicted_from_a_run_or_from_the_spec_sheet_alone() {
    for predictor in [
        learnt("gpt-8.jsonl"),
        learnt("gpt-768.jsonl"),
        Predictor::default(),
    ] {
        let (mut time_models, mut errors) = (
            TimeModels::new(&predictor, Prior::built_in()),
            Errors::default(),
        );
        for model in small_models::all() {
            let Some(description) = model.description else {
                continue;
            };
            for ([batch, seq], ms) in steps_of(model.name) {
                let request = PredictionRequest {
                    model: Some(Network::parse(description).unwrap()),
                    device: Some("H100".to_owned()),
                    batch: Some(batch as u64),
                    seq: (seq > 1).then_some(seq as u64),
                    ..PredictionRequest::default()
                };
                errors.add(request.answer(&mut time_models, None).unwrap().step_ms, ms);
            }
        }
        assert!(
            errors.mean_percent() < 12.0 && errors.coverage() > 0.85,
            "{errors}"
        );
    }
}

#[test]
fn single_operators_are_predicted_from_the_spec_sheet() {
    let (predictor, mut errors) = (Predictor::default(), Errors::default());
    let table = Table::read(
        &file("candle-operators.csv"),
        &predictor.gpus,
        Framework::Candle,
    )
    .unwrap();
    let predicted = table
        .predict(&mut TimeModels::new(&predictor, Prior::built_in()))
        .unwrap();
    for (predicted, timing) in predicted.into_iter().zip(table.timings().unwrap()) {
        errors.add(predicted, timing.ms);
    }
    assert!(errors.mean_percent() < 20.0, "{errors}");
}

#[test]
fn a_faster_gpu_does_not_help_a_step_that_waits_for_the_host() {
    let speedup = |run| {
        let [slower, faster] = ["A100-80GB", "H200"].map(|gpu| {
            let request = PredictionRequest {
                device: Some(gpu.to_owned()),
                ..PredictionRequest::default()
            };
            answer(run, request).step_ms.value
        });
        slower / faster
    };
    assert!(speedup("gpt-8.jsonl") < 1.02 && speedup("gpt-768.jsonl") > 1.4);
}
