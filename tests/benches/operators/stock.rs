//! How much of a model with no marks is left outside every layer.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_meter_tests::judge;
use candle_meter_tests::models::plain_convnet;
use candle_nn::{VarBuilder, VarMap, loss};
use candle_transformers::models::mamba;

const BATCH: usize = 16;

pub(crate) fn run(scratch: &Path) -> Result<()> {
    println!();
    let labels = Tensor::arange(0, BATCH as u32, &Device::Cpu)?.clamp(0u32, 9u32)?;
    unowned(scratch, "convnet", |vb| {
        let model = plain_convnet(&vb)?;
        let (images, labels) = (
            Tensor::randn(0f32, 1.0, (BATCH, 1, 28, 28), &Device::Cpu)?,
            labels.clone(),
        );
        Ok(move || loss::cross_entropy(&model(&images)?, &labels))
    })?;
    unowned(scratch, "Mamba", |vb| {
        let config = mamba::Config {
            d_model: 64,
            n_layer: 4,
            vocab_size: 256,
            pad_vocab_size_multiple: 8,
        };
        let model = mamba::Model::new(&config, vb)?;
        // It takes one token of one sequence at a time.
        Ok(move || {
            let mut state = mamba::State::new(1, &config, DType::F32, &Device::Cpu)?;
            let logits = (0..BATCH).map(|at| model.forward(&labels.narrow(0, at, 1)?, &mut state));
            let logits = Tensor::cat(&logits.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
            loss::cross_entropy(&logits, &labels)
        })
    })
}

fn unowned<L: Fn() -> candle_core::Result<Tensor>>(
    scratch: &Path,
    name: &str,
    build: impl FnOnce(VarBuilder<'static>) -> Result<L>,
) -> Result<()> {
    let variables = VarMap::new();
    let loss = build(VarBuilder::from_varmap(
        &variables,
        DType::F32,
        &Device::Cpu,
    ))?;
    let meter = crate::start(scratch, &variables)?;
    for _ in 0..50 {
        let _step = meter.step();
        meter::backward(&loss()?)?;
    }
    let steps = meter.finish()?.training;
    let percent = |ms: f64| 100.0 * ms / steps.breakdown_ms.total();
    let outside = ["(unowned)", "(other)", "(meter)"]
        .map(|path| steps.layer(path).map_or(0.0, |row| row.self_ms));
    judge(
        &format!("{name}, outside every layer"),
        percent(outside.iter().sum()),
        "%",
        10.0,
    );
    let rows = steps.layers.iter().filter(|row| row.inferred);
    let rows: Vec<_> = rows
        .map(|row| format!("{} {:.0}%", row.path, percent(row.self_ms)))
        .collect();
    println!("  {}", rows.join(", "));
    Ok(())
}
