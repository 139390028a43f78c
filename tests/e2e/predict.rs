//! The predictor beside real candle.

use candle_core::Module;
use candle_meter::{Detail, Instrumented, Meter, backward, layer};
use candle_meter_analysis::Dtype;
use candle_meter_predict::{
    Framework, Optimizer, Pass, PredictionRequest, Predictor, Prior, TimeModels, Workload, count,
};
use candle_meter_report::{StoredRun, summarize};
use candle_meter_tests::models::{bert, description};

use crate::support::{Bench, assert_exact, input, nap, on_manual_clock, warnings};

fn train(bench: &Bench, meter: &Meter, steps: usize) {
    let dense = Instrumented::new("dense", bench.linear("dense"));
    for _ in 0..steps {
        let _step = meter.step();
        layer("nap", || nap(10));
        backward(&dense.forward(&input()).unwrap()).unwrap();
    }
}

#[test]
fn the_described_bert_has_the_graph_of_the_real_one_and_both_predict_alike() {
    let (bench, mut trainer) = (Bench::new(), bert("--batch 3 --seq 20").unwrap());
    let builder = bench.builder().vars(&trainer.variables).warmup_steps(0);
    let (meter, batch) = (builder.start().unwrap(), trainer.batches.draw().unwrap());
    let step = meter.step();
    step.loss(trainer.learn_from(&batch).unwrap());
    drop(step);
    let layers = meter.finish().unwrap().training.layers;
    let real = |figure: fn(&candle_meter::summary::LayerSummary) -> Option<u64>| {
        layers
            .iter()
            .filter(|row| row.parent.is_none())
            .filter_map(figure)
            .sum::<u64>() as f64
    };
    let workload = Workload {
        batch: 3.0,
        seq: 20.0,
        dtype: Dtype::F32,
        framework: Framework::Candle,
        pass: Pass::Step,
        optimizer: Optimizer::AdamW,
    };
    let calls = bench.stored_steps().remove(0).calls;
    let graphs = calls.iter().filter_map(|call| call.graph.as_ref());
    let counts = count(&description("tiny").unwrap(), &workload).unwrap();
    // The trainer follows the meter's advice. That adds two views to each of its 46 biases and scales, and
    // takes one node from each of its 4 softmaxes.
    assert_eq!(
        [
            counts.parameters,
            counts.nodes + 2.0 * 46.0 - 4.0,
            counts.activation_bytes
        ],
        [
            real(|row| row.parameters),
            real(|row| row.nodes),
            graphs.map(|graph| graph.activation_bytes as f64).sum()
        ]
    );

    // On another device the run has only its graph to go by, so no timing enters into this.
    let mut predictor = Predictor::default();
    predictor
        .learn_run(&StoredRun::read(bench.dir.path(), |_| anyhow::Ok(None)).unwrap())
        .unwrap();
    let [recorded, described] = [None, description("tiny").ok()].map(|model| {
        let question = PredictionRequest {
            model,
            device: Some("T4".into()),
            batch: Some(256),
            seq: Some(128),
            ..PredictionRequest::default()
        };
        let prediction = question
            .answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)
            .unwrap();
        let layers = prediction.layers.iter().filter(|row| row.path != "(data)");
        [
            layers.map(|row| row.total_ms.value).sum(),
            prediction.memory.peak_bytes as f64,
        ]
    });
    for (recorded, described) in recorded.into_iter().zip(described) {
        assert!(
            (recorded / described - 1.0).abs() < 0.25,
            "{recorded} against {described}"
        );
    }
}

#[test]
fn a_run_has_a_forecast_while_it_goes_and_its_errors_when_it_is_done() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench
            .builder()
            .detail(Detail::Auto)
            .total_steps(40)
            .start()
            .unwrap();
        assert_eq!(meter.progress().remaining_s, None);
        nap(1000);
        train(&bench, &meter, 15);
        // The worker looks at the steps only every 100 ms. The time left is still right to one step.
        for steps_left in (20..25).rev() {
            train(&bench, &meter, 1);
            let left_s = meter.progress().remaining_s.unwrap().value;
            let error_s = left_s - 0.01 * f64::from(steps_left);
            assert!((-1e-9..0.0101).contains(&error_s), "{steps_left}: {left_s}");
        }
        nap(100);
        let progress = meter.progress();
        assert_eq!(progress.steps, 20);
        assert_exact(progress.remaining_s.map(|left| left.value), 0.2);
        assert!(progress.to_string().contains(" left, "));
        let checks = summarize(bench.dir.path()).unwrap().forecast.checks;
        let errors = checks
            .iter()
            .map(|check| (check.steps_done, check.duration_error_percent));
        assert_eq!(
            errors.collect::<Vec<_>>(),
            [1, 4, 8, 12, 16, 20].map(|steps| (steps, None))
        );

        train(&bench, &meter, 20);
        let summary = meter.finish().unwrap();
        let forecast = &summary.forecast;
        assert_eq!(
            (forecast.remaining_s, forecast.scored_steps),
            (None, 40 - summary.training.warmup_steps - 1)
        );
        let check = forecast
            .checks
            .iter()
            .find(|check| check.steps_done == 20)
            .unwrap();
        // It could not know of the pause in the middle.
        assert_exact(check.duration_s.value, 1.4);
        assert_exact(summary.duration_s, 1.5);
        assert_exact(check.duration_error_percent, 100.0 * (1.4 / 1.5 - 1.0));
        assert!(
            summary
                .to_string()
                .contains("the run was predicted to take")
        );
    });
}

#[test]
fn a_predictor_file_gives_the_next_run_a_forecast_from_its_first_step() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let file = bench.dir.path().join("new folder/predictor.json");
        let builder = || {
            bench
                .builder()
                .predictor(&file)
                .warmup_steps(3)
                .total_steps(10)
        };
        let first_forecast = || {
            let meter = builder().start().unwrap();
            train(&bench, &meter, 10);
            meter.finish().unwrap().forecast.checks[0].steps_done
        };
        assert_eq!([first_forecast(), first_forecast()], [4, 1]);

        let meter = builder().start().unwrap();
        train(&bench, &meter, 10);
        std::fs::write(&file, "a diary").unwrap();
        assert_eq!(warnings(&meter.finish().unwrap()), ["predictor-file"]);
        assert!(
            builder()
                .start()
                .unwrap_err()
                .to_string()
                .contains("is not a saved predictor")
        );
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "a diary");
    });
}
