//! The time that a refit and a prediction take.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use candle_core::Device;
use candle_meter::{Detail, Meter};
use candle_meter_analysis::forecast::Forecaster;
use candle_meter_predict::{Network, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::Record;
use candle_meter_report::StoredRun;
use candle_meter_tests::models::Stack;
use candle_meter_tests::paired::timed;
use candle_meter_tests::{judge, median};

pub(crate) fn cost(scratch: &Path) -> Result<()> {
    let mut stack = Stack::new(200, (4, 8), &Device::Cpu)?;
    let meter = Meter::builder("cost")
        .vars(&stack.variables)
        .detail(Detail::All)
        .total_steps(300)
        .start()?;
    for _ in 0..300 {
        let _step = meter.step();
        stack.train()?;
    }
    meter.finish()?;
    let stored = StoredRun::read(scratch, |_| anyhow::Ok(None))?;
    let (mut forecaster, mut refits_ms) =
        (Forecaster::new(&stored.first().run, Vec::new()), Vec::new());
    stored.first().replay(&mut |record: &Record| {
        let start = Instant::now();
        forecaster.add(record);
        refits_ms.extend(
            matches!(record, Record::Step(step) if step.operators.is_some() && !step.warmup)
                .then(|| 1e3 * start.elapsed().as_secs_f64()),
        );
    })?;
    println!(
        "the first refit, which also reads the graph: {:.2} ms",
        refits_ms[0]
    );
    judge("a refit, for 200 layers", median(refits_ms), "ms", 1.0);

    let mut predictor = Predictor::default();
    predictor.learn_run(&stored)?;
    let llama = r#"{"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32000}"#;
    let on_a_gpu = PredictionRequest {
        device: Some("H100".into()),
        ..PredictionRequest::default()
    };
    let described = PredictionRequest {
        model: Some(Network::parse(llama)?),
        device: on_a_gpu.device.clone(),
        batch: Some(4),
        seq: Some(1024),
        ..PredictionRequest::default()
    };
    let other_batch = PredictionRequest {
        batch: Some(64),
        ..PredictionRequest::default()
    };
    for (case, question) in [
        ("another batch", other_batch),
        ("another GPU", on_a_gpu),
        ("a described Llama", described),
    ] {
        let answer = |_| {
            timed(|| {
                question
                    .answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)
                    .map(drop)
            })
        };
        let ms = 1e3 * median((0..51).map(answer).collect::<Result<Vec<_>, _>>()?);
        println!("a prediction for {case}: {ms:.2} ms");
    }
    Ok(())
}
