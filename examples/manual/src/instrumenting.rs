//! `docs/instrumenting.md`

use candle_core::backprop::GradStore;
use candle_core::{Device, Module, Result, Tensor};
use candle_meter::{Meter, Metered};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use candle_transformers::models::bert::{BertModel, Config};

use crate::stubs::Model;

#[rustfmt::skip]
fn training_loop(
    device: Device,
    varmap: VarMap,
    params: ParamsAdamW,
    model: Model,
    batches: Vec<Tensor>,
) -> Result<()> {
    use candle_meter::{Meter, Metered};
    use candle_nn::{AdamW, Optimizer};

    let meter = Meter::builder("bert").device(&device).vars(&varmap).start()?;
    let mut optimizer = Metered::<AdamW>::new(varmap.all_vars(), params)?;
    for batch in meter.data(batches) {
        let step = meter.step();
        let loss = model.loss(&batch)?;
        optimizer.backward_step(&loss)?;
        step.samples(batch.dim(0)?).loss(loss.to_scalar::<f32>()?); // optional
    }
    meter.finish()?;
    Ok(())
}

struct Block {
    dense: Linear,
}

#[candle_meter::instrument_layer]
impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.dense.forward(x)?.gelu()
    }
}

#[rustfmt::skip]
fn spans(weights: VarBuilder, config: Config) -> Result<()> {
    use candle_meter::tracing_subscriber::{self, prelude::*};

    // This must come before the model is built.
    tracing_subscriber::registry().with(candle_meter::tracing_layer()).init();
    let model = BertModel::load(weights, &config)?;
    Ok(())
}

fn accumulation(model: Model, mut optimizer: Metered<AdamW>, batches: Vec<Tensor>) -> Result<()> {
    let mut sum = GradStore::default();
    for batch in batches {
        sum.extend(candle_meter::backward(&model.loss(&batch)?)?)?;
    }
    optimizer.step(&sum)?;
    Ok(())
}

fn validation(meter: Meter, model: Model, held_out: Vec<Tensor>) -> Result<()> {
    let _phase = meter.phase("validation");
    for batch in meter.data(held_out) {
        let _step = meter.step();
        model.loss(&batch)?;
    }
    Ok(())
}
