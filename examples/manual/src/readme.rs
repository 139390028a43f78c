//! `README.md`

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{Linear, ParamsAdamW, VarMap};

use crate::stubs::Model;

#[rustfmt::skip]
fn training_loop(
    device: Device,
    varmap: VarMap,
    params: ParamsAdamW,
    model: Model,
    batches: Vec<Tensor>,
) -> Result<()> {
    struct Block {
        dense: Linear,
    }

    #[candle_meter::instrument_layer] // on an impl block, or on any fn
    impl Module for Block {
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            self.dense.forward(x)?.gelu()
        }
    }

    use candle_meter::{Meter, Metered};
    use candle_nn::{AdamW, Optimizer};

    let meter = Meter::builder("bert").device(&device).vars(&varmap).start()?;
    let mut optimizer = Metered::<AdamW>::new(varmap.all_vars(), params)?;
    for batch in meter.data(batches) {
        let _step = meter.step();
        let loss = model.loss(&batch)?;
        optimizer.backward_step(&loss)?;
    }
    meter.finish()?; // prints the report, and returns it as a `Summary`
    Ok(())
}
