//! Reports and predictions against the measurements of a real GPU in `tests/h100`.

use std::path::{Path, PathBuf};

use candle_meter_predict::{
    Framework, Network, PredictionRequest, Predictor, Prior, Table, TimeModels,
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
        let predictor = learnt(run);
        let [slower, faster] = ["A100-80GB", "H200"].map(|gpu| {
            let request = PredictionRequest {
                device: Some(gpu.to_owned()),
                ..PredictionRequest::default()
            };
            request
                .answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)
                .unwrap()
                .step_ms
                .value
        });
        slower / faster
    };
    assert!(speedup("gpt-8.jsonl") < 1.02 && speedup("gpt-768.jsonl") > 1.4);
}
