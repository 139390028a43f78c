//! Profiles candle-transformers' unmodified BERT through the `tracing` spans that it already has.
//! The report shows that most of its parameters get no gradient.

use candle_core::{DType, Device, Tensor};
use candle_meter::{Meter, Metered};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss};
use candle_transformers::models::bert::{BertForMaskedLM, Config};
use tracing_subscriber::prelude::*;

fn main() -> anyhow::Result<()> {
    // This must come before the model is built, because that is when the model creates its spans.
    tracing_subscriber::registry()
        .with(candle_meter::tracing_layer())
        .init();

    let (device, variables) = (Device::cuda_if_available(0)?, VarMap::new());
    let config = Config {
        vocab_size: 1000,
        hidden_size: 96,
        intermediate_size: 384,
        num_hidden_layers: 4,
        ..Config::default()
    };
    let weights = VarBuilder::from_varmap(&variables, DType::F32, &device);
    let model = BertForMaskedLM::load(weights, &config)?;
    let mut optimizer = Metered::<AdamW>::new(variables.all_vars(), Default::default())?;

    let meter = Meter::builder("stock-bert")
        .device(&device)
        .vars(&variables)
        .start()?;
    for _ in 0..20 {
        let _step = meter.step();
        let tokens = Tensor::rand(0f32, 999.0, (8, 32), &device)?.to_dtype(DType::U32)?;
        let logits = model.forward(&tokens, &tokens.zeros_like()?, None)?;
        let loss = loss::cross_entropy(&logits.flatten_to(1)?, &tokens.flatten_all()?)?;
        optimizer.backward_step(&loss)?;
    }
    meter.finish()?;
    Ok(())
}
