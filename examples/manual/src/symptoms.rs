//! `docs/symptoms/`

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_meter::{Meter, Metered};
use candle_nn::{AdamW, Linear, Optimizer, VarBuilder, VarMap};

use crate::stubs::Model;

fn split_a_layer(up: Linear, down: Linear, x: &Tensor) -> Result<Tensor> {
    let x = candle_meter::layer("up", || up.forward(x))?;
    let x = candle_meter::layer("gelu", || x.gelu())?;
    candle_meter::layer("down", || down.forward(&x))
}

fn prefetch(
    meter: Meter,
    device: Device,
    model: Model,
    mut optimizer: Metered<AdamW>,
    batches: impl Iterator<Item = Result<Tensor>> + Send + 'static,
) -> Result<()> {
    let (sender, receiver) = std::sync::mpsc::sync_channel(4);
    std::thread::spawn(move || {
        for batch in batches {
            if sender.send(batch).is_err() {
                break; // training has ended
            }
        }
    });
    for batch in meter.data(receiver) {
        let _step = meter.step();
        let batch = batch?.to_device(&device)?;
        optimizer.backward_step(&model.loss(&batch)?)?;
    }
    Ok(())
}

fn keep_no_graph(loss: Tensor, mut total_loss: f32, new_state: Tensor) -> Result<f32> {
    total_loss += loss.to_scalar::<f32>()?; // a number, not a sum of tensors
    let state = new_state.detach(); // the same values, without the graph
    Ok(total_loss)
}

#[rustfmt::skip]
fn weights_for_evaluation(varmap: &VarMap, device: Device) {
    let variables = varmap.data().lock().unwrap().clone();
    let detached = variables.into_iter().map(|(name, var)| (name, var.as_detached_tensor()));
    let vb = VarBuilder::from_tensors(detached.collect(), DType::F32, &device);
}

struct TrainableLayerNorm {
    weight: Tensor,
    bias: Tensor,
}

impl Module for TrainableLayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::layer_norm_slow(x, &self.weight, &self.bias, 1e-5)
    }
}

fn check_every_gradient(varmap: VarMap, model: Model, batch: Tensor) -> Result<()> {
    let check = candle_meter::check_gradients(&varmap, || model.loss(&batch))?;
    assert!(check.passed(), "{check}");
    Ok(())
}
