//! `check_gradients` by itself.

use candle_core::{DType, Device, ModuleT, Result, Tensor};
use candle_meter::check_gradients;
use candle_meter_tests::models::bert;
use candle_nn::{Init, VarMap, ops};

use super::parts::{Identity, batch, conv, error, images, linears};
use crate::support::Bench;

fn bits(bench: &Bench) -> std::collections::BTreeMap<String, Vec<u32>> {
    let values = |variable: &Tensor| variable.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let all = bench.vars.data().lock().unwrap();
    all.iter()
        .map(|(name, own)| {
            (
                name.clone(),
                values(own).into_iter().map(f32::to_bits).collect(),
            )
        })
        .collect()
}

#[test]
fn a_custom_backward_pass_that_is_a_tenth_off_is_placed() -> Result<()> {
    let bench = Bench::new();
    let [first, second, third] = linears(&bench.vb(), ["first", "second", "third"]);
    let loss = || {
        let x = batch(0).apply(&first)?.tanh()?.apply(&second)?;
        error(
            &x.apply_op1(Identity(|gradient| gradient * 1.1))?
                .apply(&third)?,
        )
    };
    let check = check_gradients(&bench.vars, loss)?;
    assert_eq!(
        (check.passed(), check.layer(), check.wrong().count()),
        (false, Some("second"), 4)
    );
    assert!(check.to_string().contains("10% off"), "{check}");
    Ok(())
}

#[test]
fn weights_and_statistics_are_left_as_they_were_even_after_an_error() -> Result<()> {
    let bench = Bench::new();
    let (first, norm) = (
        conv(&bench.vb(), "conv")?,
        candle_nn::batch_norm(2, 1e-5, bench.vb().pp("norm"))?,
    );
    let loss = || error(&norm.forward_t(&images(4, 0).apply(&first)?, true)?);
    let (before, mut calls) = (bits(&bench), 0);
    let check = check_gradients(&bench.vars, loss)?;
    assert!(check.passed(), "{check}");
    assert_eq!(bits(&bench), before);
    let failing = || {
        calls += 1;
        if calls == 9 {
            candle_core::bail!("no more")
        } else {
            loss()
        }
    };
    assert!(check_gradients(&bench.vars, failing).is_err());
    assert_eq!(bits(&bench), before);
    Ok(())
}

#[test]
fn dropout_leaves_it_unsure_and_an_empty_map_is_an_error() -> Result<()> {
    let bench = Bench::new();
    assert!(check_gradients(&bench.vars, || error(&batch(0))).is_err());
    let [dense] = linears(&bench.vb(), ["dense"]);
    let check = check_gradients(&bench.vars, || {
        error(&ops::dropout(&batch(0).apply(&dense)?, 0.5)?)
    })?;
    assert_eq!(
        (
            check.passed(),
            check.wrong().count(),
            check.unsure().count()
        ),
        (false, 0, 2)
    );
    assert!(check.to_string().contains("dropout"), "{check}");
    Ok(())
}

#[test]
fn a_relu_at_exactly_zero_is_not_wrong() -> Result<()> {
    for seed in 0..100 {
        let bench = Bench::new();
        let (bias, head) = (
            bench.vb().get(8, "bias")?,
            super::parts::random((8, 8), seed),
        );
        let x = batch(seed as usize).relu()?;
        let check = check_gradients(&bench.vars, || {
            error(&x.broadcast_add(&bias)?.relu()?.matmul(&head)?)
        })?;
        assert_eq!(check.wrong().count(), 0, "{seed}: {check}");
    }
    Ok(())
}

#[test]
fn the_trainers_bert_passes_under_a_meter_that_records_none_of_it() -> anyhow::Result<()> {
    let mut trainer = bert("--batch 1 --seq 4")?;
    let (bench, batch) = (Bench::new(), trainer.batches.draw()?);
    let some = VarMap::new();
    let all = trainer.variables.data().lock().unwrap().clone();
    let is_checked = |name: &str| name.contains("layer.0.attention.self") && name.ends_with("bias");
    some.data()
        .lock()
        .unwrap()
        .extend(all.into_iter().filter(|(name, _)| is_checked(name)));
    let meter = bench.meter();
    let step = meter.step();
    let check = check_gradients(&some, || trainer.model.loss(&batch, true))?;
    drop(step);
    assert!(check.passed(), "{check}");
    assert!(meter.finish()?.layer("bert.embeddings").is_none());
    Ok(())
}

#[test]
fn a_loss_too_large_for_its_differences_does_not_pass() -> Result<()> {
    let vars = VarMap::new();
    let weights = vars.get(8, "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
    let half_detached = || (&weights + weights.detach())?.sum_all()? + 1e12;
    assert!(!check_gradients(&vars, half_detached)?.passed());
    Ok(())
}
