//! The models that the benchmark trains, each in a process of its own.

use std::time::{Duration, Instant};

use advice_benchmark::{Layers, Size, cases};
use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_meter::Meter;
use candle_meter_tests::described;
use candle_nn::VarBuilder;

const WARMUP_STEPS: usize = 3;
const MIN_STEPS: usize = 6;
const DURATION: Duration = Duration::from_secs(1);

pub(crate) struct Model {
    pub(crate) name: &'static str,
    /// Its batch, and its sequence or 1.
    pub(crate) shape: [usize; 2],
    /// What `predict --model` would be given.
    pub(crate) description: Option<&'static str>,
}

pub(crate) fn all() -> Vec<Model> {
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

/// Records a run, and prints a stopwatch's mean step in milliseconds.
pub(crate) fn train(name: &str, shape @ [batch, seq]: [usize; 2]) -> Result<()> {
    let layers = Layers::new(Default::default());
    let loss = match cases().into_iter().find(|case| case.name == name) {
        Some(case) => (case.model)(&layers, Size { batch, seq })?,
        None => {
            let model = described::MODELS
                .iter()
                .find(|model| model.name == name)
                .context("there is no such model")?;
            (model.build)(
                &VarBuilder::from_varmap(&layers.variables, DType::F32, &Device::Cpu),
                shape,
            )?
        }
    };
    let mut update = layers.optimizer()?;
    let meter = Meter::builder(name)
        .vars(&layers.variables)
        .warmup_steps(WARMUP_STEPS as u64)
        .start()?;
    let mut train = || {
        let step = meter.step();
        step.samples(batch).tokens(batch * seq);
        update(&loss()?)
    };
    (0..WARMUP_STEPS).try_for_each(|_| train())?;
    let (start, mut steps) = (Instant::now(), 0);
    while steps < MIN_STEPS || start.elapsed() < DURATION {
        train()?;
        steps += 1;
    }
    println!("{}", 1e3 * start.elapsed().as_secs_f64() / steps as f64);
    Ok(meter.finish().map(drop)?)
}
