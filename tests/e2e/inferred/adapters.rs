//! Frozen layers with adapters, as in LoRA.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Linear;

use super::own;
use crate::operators::{Planted, train};
use crate::support::{Bench, assert_close, on_manual_clock, row};

fn ones(dims: &[usize]) -> Result<Tensor> {
    Tensor::ones(dims, DType::F32, &Device::Cpu)
}

/// The two factors of each of three blocks.
fn adapters(bench: &Bench) -> [[Linear; 2]; 3] {
    [0, 1, 2].map(|block| {
        [("a", 4, 2), ("b", 2, 4)].map(|(name, inputs, outputs)| {
            let vb = bench.vb().pp(format!("layers.{block}.q.{name}"));
            candle_nn::linear_no_bias(inputs, outputs, vb).unwrap()
        })
    })
}

#[test]
fn a_frozen_product_is_in_the_layer_of_its_adapter() -> Result<()> {
    let bench = Bench::new();
    let frozen = Linear::new(ones(&[4, 4])?, Some(ones(&[4])?));
    let (stem, adapters) = (bench.linear("stem"), adapters(&bench));
    let summary = bench.train(|| {
        let mut x = ones(&[2, 3, 4])?.apply(&stem)?;
        for [a, b] in &adapters {
            x = (x.apply(&frozen)? + (x.apply(a)?.apply(b)? * 0.5)?)?;
        }
        x.sum_all()
    });
    for block in 0..3 {
        let path = format!("layers.{block}.q");
        assert_eq!(
            own(&summary, &path),
            "add*2 affine matmul reshape*2",
            "{path}"
        );
    }
    Ok(())
}

#[test]
fn the_first_frozen_product_is_in_its_layer_though_it_is_not_tracked() {
    on_manual_clock(|| {
        for is_frozen_first in [true, false] {
            let bench = Bench::new();
            let adapters = adapters(&bench);
            let (weight, bias) = (ones(&[4, 4]).unwrap(), ones(&[4]).unwrap());
            let frozen = |x: &Tensor| {
                let product = x
                    .flatten_to(1)?
                    .matmul(&weight)?
                    .apply_op1(Planted("product", 10, 0))?;
                product.reshape((2, 3, 4))?.broadcast_add(&bias)
            };
            let summary = train(&bench, || {
                let mut x = ones(&[2, 3, 4])?.apply_op1(Planted("embedding", 6, 0))?;
                for [a, b] in &adapters {
                    x = match is_frozen_first {
                        true => frozen(&x)? + x.apply(a)?.apply(b)?,
                        false => x.apply(a)?.apply(b)? + frozen(&x)?,
                    }?;
                }
                x.sum_all()
            });
            for block in 0..3 {
                let layer = row(&summary, &format!("layers.{block}.q"));
                assert_close(Some(layer.forward_ms), 10.0, 0.04);
            }
            assert_close(Some(row(&summary, "(unowned)").forward_ms), 6.0, 0.04);
        }
    });
}

#[test]
fn a_residual_sum_is_no_frozen_product() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let [[a, b], ..] = adapters(&bench);
        let input = || ones(&[2, 3, 4])?.apply_op1(Planted("embedding", 6, 0));
        let linear = train(&bench, || {
            let x = input()?;
            (x.apply(&a)?.apply(&b)? + x)?.sum_all()
        });
        let normed = train(&bench, || {
            let x = input()?;
            (x.tanh()?.apply(&a)?.relu()?.apply(&b)? + x)?.sum_all()
        });
        for summary in [linear, normed] {
            assert_close(Some(row(&summary, "(unowned)").forward_ms), 6.0, 0.04);
        }
    });
}

#[test]
fn a_merged_weight_is_in_the_layer_of_its_adapter_and_is_no_attention() -> Result<()> {
    let bench = Bench::new();
    let (frozen, bias) = (ones(&[4, 4])?, ones(&[4])?);
    let (stem, adapters) = (bench.linear("stem"), adapters(&bench));
    let summary = bench.train(|| {
        let mut x = ones(&[2, 3, 4])?.apply(&stem)?;
        for [a, b] in &adapters {
            let weight = (&frozen + (b.weight().matmul(a.weight())? * 0.5)?)?;
            x = x.apply(&Linear::new(weight, Some(bias.clone())))?;
        }
        x.sum_all()
    });
    for block in 0..3 {
        let path = format!("layers.{block}.q");
        let expected = "add*2 affine matmul*2 reshape*2 transpose";
        assert_eq!(own(&summary, &path), expected, "{path}");
    }
    for call in &bench.stored_steps()[0].calls {
        assert!(call.graph.iter().all(|graph| graph.attention.is_none()));
    }
    Ok(())
}
