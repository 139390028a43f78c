//! The finished program of `docs/quickstart.md`: a small network that trains under the meter.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_meter::{Meter, Metered};
use candle_nn::{AdamW, Linear, Optimizer, Sequential, VarBuilder, VarMap, linear, loss};

const STEPS: usize = 200;
const BATCH: usize = 64;

struct Block {
    up: Linear,
    down: Linear,
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x + x.apply(&self.up)?.relu()?.apply(&self.down)?
    }
}

fn build_model(weights: VarBuilder) -> Result<Sequential> {
    let mut model = candle_nn::seq();
    for index in 0..4 {
        let weights = weights.pp("blocks").pp(index);
        let up = linear(64, 256, weights.pp("up"))?;
        let down = linear(256, 64, weights.pp("down"))?;
        model = model.add(Block { up, down });
    }
    let head = linear(64, 1, weights.pp("head"))?;
    Ok(model.add(head))
}

/// Random inputs, with the sum of each row as its target.
fn make_batch(device: &Device) -> Result<(Tensor, Tensor)> {
    let inputs = Tensor::randn(0f32, 1.0, (BATCH, 64), device)?;
    let targets = inputs.sum_keepdim(1)?;
    Ok((inputs, targets))
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let varmap = VarMap::new();
    let model = build_model(VarBuilder::from_varmap(&varmap, DType::F32, &device))?;
    let mut optimizer = Metered::<AdamW>::new(varmap.all_vars(), Default::default())?;
    let batches = (0..STEPS).map(|_| make_batch(&device));

    let meter = Meter::builder("quickstart")
        .device(&device)
        .vars(&varmap)
        .total_steps(STEPS)
        .start()?;
    for batch in meter.data(batches) {
        let step = meter.step();
        let (inputs, targets) = batch?;
        let loss = loss::mse(&model.forward(&inputs)?, &targets)?;
        optimizer.backward_step(&loss)?;
        step.samples(BATCH).loss(loss.to_scalar::<f32>()?);
    }
    meter.finish()?;
    Ok(())
}
