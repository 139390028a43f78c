//! Eleven small models of different kinds, on which predictions are checked.

use std::time::{Duration, Instant};

use advice_benchmark::{Layers, Size, cases};
use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_meter::MeterBuilder;
use candle_meter::summary::Estimate;
use candle_meter_predict::{Network, PredictionRequest, Predictor, Prior, TimeModels};
use candle_nn::VarBuilder;

use crate::described;

const WARMUP_STEPS: usize = 3;
const MIN_STEPS: usize = 6;
const DURATION: Duration = Duration::from_secs(1);

/// One of them.
pub struct Model {
    /// What kind it is.
    pub name: &'static str,
    /// Its batch, and its sequence or 1.
    pub shape: [usize; 2],
    /// What `predict --model` would be given.
    pub description: Option<&'static str>,
}

/// All of them.
pub fn all() -> Vec<Model> {
    let description = |name| match name {
        "mlp" => Some(
            r#"{"input": 784, "layers": [{"kind": "dense", "out": 256, "activation": "relu"},
            {"kind": "dense", "out": 256, "activation": "relu"}, {"kind": "dense", "out": 10}]}"#,
        ),
        "convnet" => Some(
            r#"{"input": [3, 32, 32], "layers": [
            {"kind": "conv", "out": 16, "kernel": 3, "padding": 1, "activation": "relu"}, {"kind": "avg_pool", "size": 2},
            {"kind": "conv", "out": 32, "kernel": 3, "padding": 1, "activation": "relu"}, {"kind": "avg_pool", "size": 2},
            {"kind": "dense", "out": 10}]}"#,
        ),
        "gpt" => Some(
            r#"{"model_type": "gpt2", "n_embd": 96, "n_head": 4, "n_layer": 2, "vocab_size": 512,
            "resid_pdrop": 0, "attn_pdrop": 0, "tie_word_embeddings": false}"#,
        ),
        _ => None,
    };
    let common = cases()
        .into_iter()
        .filter(|case| case.is_common)
        .map(|case| Model {
            name: case.name,
            shape: [case.size.batch, case.size.seq],
            description: description(case.name),
        });
    let described = described::MODELS.iter().map(|model| Model {
        name: model.name,
        shape: model.shape,
        description: Some(model.description),
    });
    common.chain(described).collect()
}

/// Records a run of a second, and returns a stopwatch's mean step in milliseconds.
pub fn train(
    name: &str,
    shape @ [batch, seq]: [usize; 2],
    device: &Device,
    meter: MeterBuilder,
) -> Result<f64> {
    let layers = Layers::new(Default::default()).on(device);
    let loss = match cases().into_iter().find(|case| case.name == name) {
        Some(case) => (case.model)(&layers, Size { batch, seq })?,
        None => {
            let model = described::MODELS
                .iter()
                .find(|model| model.name == name)
                .context("there is no such model")?;
            (model.build)(
                &VarBuilder::from_varmap(&layers.variables, DType::F32, device),
                shape,
            )?
        }
    };
    let mut update = layers.optimizer()?;
    let meter = meter
        .device(device)
        .vars(&layers.variables)
        .warmup_steps(WARMUP_STEPS as u64)
        .start()?;
    let mut train = || {
        let step = meter.step();
        step.samples(batch).tokens(batch * seq);
        let loss = loss()?;
        update(&loss)?;
        // On a GPU this waits for the step, as most training loops do.
        loss.to_scalar::<f32>().map(drop)
    };
    (0..WARMUP_STEPS).try_for_each(|_| train())?;
    let (start, mut steps) = (Instant::now(), 0);
    while steps < MIN_STEPS || start.elapsed() < DURATION {
        train()?;
        steps += 1;
    }
    let step_ms = 1e3 * start.elapsed().as_secs_f64() / steps as f64;
    meter.finish()?;
    Ok(step_ms)
}

/// The shapes with 4 times the batch, and with 4 times any sequence.
pub fn grown([batch, seq]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    [[4 * batch, seq], [batch, 4 * seq]]
        .into_iter()
        .take(if seq > 1 { 2 } else { 1 })
}

/// The step of a described model, or else of the model that has run, on the device of the predictor's run.
pub fn predict(
    predictor: &Predictor,
    description: Option<&str>,
    [batch, seq]: [usize; 2],
) -> Result<Estimate> {
    let request = PredictionRequest {
        model: description.map(Network::parse).transpose()?,
        batch: Some(batch as u64),
        seq: (seq > 1).then_some(seq as u64),
        ..PredictionRequest::default()
    };
    Ok(request
        .answer(&mut TimeModels::new(predictor, Prior::built_in()), None)?
        .step_ms)
}
