//! Trains a small convolutional net to tell horizontal stripes from vertical ones, under the meter.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, ModuleT, Result, Tensor};
use candle_meter::{Instrumented, Meter, Metered, instrument_layer};
use candle_nn::{AdamW, BatchNorm, Conv2d, Linear, Optimizer, VarBuilder, VarMap, loss};

const STEPS: usize = 40;
const BATCHES_PER_STEP: usize = 4;
const BATCH: usize = 8;
const SIDE: usize = 22;

struct Block(Conv2d, BatchNorm);

#[instrument_layer]
impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let x = x.apply(&self.0)?.apply_t(&self.1, train)?;
        x.relu()?.avg_pool2d(2)
    }
}

struct Net([Block; 2], Instrumented<Linear>);

impl Net {
    fn new(weights: &VarBuilder<'_>) -> Result<Self> {
        let block = |name: &str, from: usize, to: usize| -> Result<Block> {
            let weights = weights.pp(name);
            let conv = candle_nn::conv2d(from, to, 3, Default::default(), weights.pp("conv"))?;
            let norm = candle_nn::batch_norm(to, 1e-5, weights.pp("norm"))?;
            Ok(Block(conv, norm))
        };
        let blocks = [block("blocks.0", 1, 8)?, block("blocks.1", 8, 16)?];
        let head = candle_nn::linear(16 * 4 * 4, 2, weights.pp("head"))?;
        Ok(Self(blocks, Instrumented::new("head", head)))
    }

    fn loss(&self, (images, labels): &(Tensor, Tensor), train: bool) -> Result<Tensor> {
        let Self([first, second], head) = self;
        let features = images.apply_t(first, train)?.apply_t(second, train)?;
        loss::cross_entropy(&features.flatten_from(1)?.apply(head)?, labels)
    }
}

/// Noisy images and their labels. The first half have horizontal stripes.
fn batch(device: &Device) -> Result<(Tensor, Tensor)> {
    let rows =
        Tensor::randn(0f32, 1.0, (BATCH / 2, 1, SIDE, 1), device)?.repeat((1, 1, 1, SIDE))?;
    let stripes = Tensor::cat(&[&rows, &rows.t()?], 0)?;
    let labels = Tensor::from_iter((0..BATCH).map(|i| u32::from(i >= BATCH / 2)), device)?;
    Ok(((stripes.randn_like(0.0, 2.0)? + stripes)?, labels))
}

fn main() -> Result<()> {
    let (device, varmap) = (Device::cuda_if_available(0)?, VarMap::new());
    let net = Net::new(&VarBuilder::from_varmap(&varmap, DType::F32, &device))?;
    let mut optimizer = Metered::<AdamW>::new(varmap.all_vars(), Default::default())?;

    let builder = Meter::builder("convnet").device(&device).vars(&varmap);
    let meter = builder.total_steps(STEPS).start()?;
    for _ in 0..STEPS {
        let step = meter.step();
        let mut gradients = GradStore::default();
        for _ in 0..BATCHES_PER_STEP {
            let loss = net.loss(&step.data(|| batch(&device))?, true)?;
            gradients.extend(candle_meter::backward(&(&loss / BATCHES_PER_STEP as f64)?)?)?;
            step.samples(BATCH).loss(loss.to_scalar::<f32>()?);
        }
        optimizer.step(&gradients)?;
    }

    let _validation = meter.phase("validation");
    for _ in 0..5 {
        let step = meter.step();
        let loss = net.loss(&step.data(|| batch(&device))?, false)?;
        step.samples(BATCH).loss(loss.to_scalar::<f32>()?);
    }
    meter.finish()?;
    Ok(())
}
