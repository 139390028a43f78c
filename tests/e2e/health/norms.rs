//! Each layer's norms against its own tensors, and what the verdict says was checked.

use candle_core::{Result, Tensor};
use candle_meter::{Metered, backward, layer};
use candle_meter_report::summarize;
use candle_nn::{Optimizer, SGD};

use super::parts::{Identity, error, linears, random};
use super::{adamw, parts};
use crate::support::{Bench, assert_close, on_manual_clock, row, warnings};

fn norm<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    let squares = |tensor: &Tensor| {
        tensor
            .sqr()
            .unwrap()
            .sum_all()
            .unwrap()
            .to_scalar::<f32>()
            .unwrap()
    };
    f64::from(tensors.into_iter().map(squares).sum::<f32>()).sqrt()
}

#[test]
fn the_norms_are_those_of_the_gradient_that_is_applied() -> Result<()> {
    let bench = Bench::new();
    let wide = candle_nn::linear(256, 64, bench.vb().pp("net.wide"))?;
    let narrow = candle_nn::linear(64, 2, bench.vb().pp("net.narrow"))?;
    let mut optimizer = Metered::<SGD>::new(bench.vars.all_vars(), 0.1)?;
    let meter = bench.meter();
    let step = meter.step();
    let pass = |seed| {
        backward(&error(&layer("net", || {
            random((2, 256), seed).apply(&wide)?.apply(&narrow)
        })?)?)
    };
    let mut gradients = pass(1)?;
    gradients.extend(pass(2)?)?;
    optimizer.step(&gradients)?;
    drop(step);
    let summary = meter.finish()?;
    assert_eq!(
        summarize(bench.dir.path()).unwrap().training.layers,
        summary.training.layers
    );

    // The update of a large variable is estimated from some of its elements.
    for (path, layers, tolerance) in [
        ("net.narrow", vec![&narrow], 1e-4),
        ("net.wide", vec![&wide], 0.15),
        ("net", vec![&wide, &narrow], 0.15),
    ] {
        let weights: Vec<_> = layers
            .iter()
            .flat_map(|own| [own.weight(), own.bias().unwrap()])
            .collect();
        let (gradient, row) = (
            norm(weights.iter().map(|own| gradients.get(own).unwrap())),
            row(&summary, path),
        );
        assert_close(row.gradient_norm, gradient, 1e-4);
        assert_close(row.weight_norm, norm(weights.clone()), 1e-4);
        assert_close(row.update_ratio, 0.1 * gradient / norm(weights), tolerance);
    }
    assert!(summary.to_string().contains("update ratio"));
    Ok(())
}

#[test]
fn a_head_that_is_created_after_the_optimizer_is_named() {
    let bench = Bench::new();
    let [body] = linears(&bench.vb(), ["body"]);
    let mut update = adamw(&bench.vars, "").unwrap();
    let [head] = linears(&bench.vb(), ["head"]);
    let meter = bench.meter();
    let step = meter.step();
    update(&error(&parts::batch(0).apply(&body).unwrap().apply(&head).unwrap()).unwrap()).unwrap();
    drop(step);
    let summary = meter.finish().unwrap();
    assert_eq!(
        summary.finding("not-training").unwrap().layer.as_deref(),
        Some("head")
    );
    assert_eq!(row(&summary, "head").update_ratio, Some(0.0));
}

#[test]
fn the_verdict_says_what_was_checked() {
    on_manual_clock(|| {
        let verdict = |steps, has_optimizer: bool| {
            let bench = Bench::new();
            let [dense] = linears(&bench.vb(), ["dense"]);
            let mut update = has_optimizer.then(|| adamw(&bench.vars, "").unwrap());
            let meter = bench.meter();
            for index in 0..steps {
                let _step = meter.step();
                let loss = error(&parts::batch(index).apply(&dense).unwrap()).unwrap();
                match &mut update {
                    Some(update) => update(&loss).unwrap(),
                    None => drop(backward(
                        &loss.apply_op1(Identity(|own| Ok(own.clone()))).unwrap(),
                    )),
                }
            }
            let summary = meter.finish().unwrap();
            assert_eq!(warnings(&summary), [""; 0]);
            summary
                .verdict
                .split_once(" Checked: ")
                .unwrap()
                .1
                .to_owned()
        };
        assert_eq!(
            verdict(20, true),
            "gradient cuts, candle's wrong gradients, NaN, updates, divergence."
        );
        assert_eq!(
            verdict(2, false),
            "gradient cuts, candle's wrong gradients, NaN. Not checked: updates (no `Metered` optimizer made one), \
             divergence (too few steps), custom operations (use `check_gradients`)."
        );
    });
}

#[test]
fn an_optimizer_that_is_never_called_is_found_at_the_end() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let [dense] = linears(&bench.vb(), ["dense"]);
        let (_idle, meter) = (adamw(&bench.vars, "").unwrap(), bench.meter());
        for _ in 0..300 {
            let _step = meter.step();
            backward(&error(&parts::batch(0).apply(&dense).unwrap()).unwrap()).unwrap();
        }
        assert_eq!(warnings(&meter.finish().unwrap()), ["not-training"]);
    });
}
