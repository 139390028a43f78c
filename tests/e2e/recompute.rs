//! Recomputed blocks give the gradients of kept ones, or an error.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_meter::{Dropout, Recompute, RecomputeT, backward, layer, replayed};
use candle_meter_tests::{elements, gradient_bits};
use candle_nn::ops;

use crate::support::{Bench, calls, nap, row};

type Body = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type Pass = fn(&Tensor) -> Result<GradStore>;

/// Runs a closure as a block that is recomputed, or as one that is kept.
#[derive(Clone, Copy)]
struct Mode(bool);

impl Mode {
    fn run(
        self,
        inputs: &[&Tensor],
        body: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let block = Recompute::from_fn("block", body);
        if self.0 {
            block.always()
        } else {
            block.never()
        }
        .call(inputs)
    }

    fn dense(self, x: &Tensor, weight: &Var) -> Result<Tensor> {
        let weight = weight.clone();
        self.run(&[x], move |x| x[0].matmul(&weight.t()?)?.tanh())
    }
}

fn random() -> Tensor {
    Tensor::randn(0f32, 1.0, (4, 4), &Device::Cpu).unwrap()
}

/// With a metered backward pass, an unmetered one, and a plain one.
#[track_caller]
fn assert_same(gradients: impl Fn(Mode, &[Var; 2], Pass) -> Result<GradStore>) {
    let weights = [(); 2].map(|()| Var::from_tensor(&random()).unwrap());
    let bits =
        |mode, pass| gradient_bits(&gradients(mode, &weights, pass).unwrap(), &weights).unwrap();
    let kept = bits(Mode(false), Tensor::backward);
    assert!(kept[0].is_some());
    assert_eq!(bits(Mode(true), Tensor::backward), kept);
    assert_eq!(bits(Mode(true), backward), kept);
    let bench = Bench::new();
    let meter = bench.meter();
    let _step = meter.step();
    assert_eq!(bits(Mode(true), backward), kept);
    assert_eq!(bits(Mode(true), Tensor::backward), kept);
}

#[test]
fn the_first_block_trains_although_its_input_is_not_tracked() {
    let x = random();
    assert_same(|mode, [a, b], pass| pass(&mode.dense(&mode.dense(&x, a)?, b)?));
}

#[test]
fn a_weight_may_be_tied_between_blocks_and_to_a_layer_outside() {
    let x = random();
    assert_same(|mode, [tied, _], pass| {
        let hidden = (0..3).try_fold(x.matmul(tied)?, |x, _| mode.dense(&x, tied))?;
        pass(&hidden.matmul(&tied.t()?)?)
    });
}

#[test]
fn gradients_accumulate_over_passes_in_any_order_and_a_graph_may_go_backward_twice() {
    let batches = [random(), random()];
    assert_same(|mode, [a, b], pass| {
        let [first, second] = batches
            .each_ref()
            .map(|x| mode.dense(&mode.dense(x, a)?, b));
        let (first, second) = (first?, second?);
        let mut sum = pass(&second)?;
        sum.extend(pass(&first)?)?;
        sum.extend(pass(&first)?)?;
        Ok(sum)
    });
}

#[test]
fn arguments_may_be_masks_indices_variables_views_repeats_or_unused() {
    let (mask, ids) = (
        random(),
        Tensor::new(&[3u32, 0, 0, 1], &Device::Cpu).unwrap(),
    );
    assert_same(|mode, [a, b], pass| {
        let (view, unused) = (a.sqr()?.t()?, a.exp()?);
        let output = mode.run(&[&view, &mask, &ids, b, &view, &unused], |args| {
            assert!(!args[0].is_contiguous());
            let picked = args[3].index_select(&args[2], 0)?;
            ((&args[0] + &args[1])? * picked)?.matmul(&args[4])?.t()
        })?;
        assert!(!output.is_contiguous());
        pass(&(output * &mask)?)
    });
}

#[test]
fn a_closure_may_own_a_tracked_tensor_and_a_block_may_pass_its_input_on() {
    let x = random();
    assert_same(|mode, [a, b], pass| {
        let captured = mode.dense(&x, a)?;
        let product = mode.run(&[&b.sqr()?], move |x| &x[0] * &captured)?;
        pass(&mode.run(&[&product], |x| Ok(x[0].clone()))?)
    });
}

#[test]
fn dropout_gets_its_mask_again_also_in_a_block_inside_a_block() {
    let x = random();
    assert_same(|mode, [a, b], pass| {
        let (dropout, b) = (Dropout::seeded(0.5, 7), b.clone());
        let output = mode.run(&[&x.matmul(a)?], move |x| {
            let (inner, x) = (dropout.clone(), dropout.forward_t(&x[0], true)?);
            let x = mode.run(&[&x], move |x| inner.forward_t(&x[0].exp()?, true))?;
            dropout.forward_t(&x.matmul(&b)?, true)
        });
        pass(&output?)
    });
}

#[test]
fn dropout_drops_its_share_and_keeps_the_mean() {
    let ones = Tensor::ones(20_000, DType::F32, &Device::Cpu).unwrap();
    let output = elements(&Dropout::seeded(0.2, 1).forward_t(&ones, true).unwrap()).unwrap();
    assert!(output.iter().all(|value| [0.0, 1.25].contains(value)));
    assert!((output.iter().sum::<f64>() / 20_000.0 - 1.0).abs() < 0.02);
    assert!(Dropout::new(1.0).forward_t(&ones, true).is_err());
}

#[test]
fn a_block_that_does_something_else_the_second_time_is_an_error() {
    let weight = Var::from_tensor(&Tensor::randn(0f32, 1.0, 256, &Device::Cpu).unwrap()).unwrap();
    let refusal = |name: &str, body: Body| {
        let output = Recompute::from_fn(name, move |x| body(&x[0]))
            .always()
            .call(&[&weight]);
        output.unwrap().backward().unwrap_err().to_string()
    };
    let calls = Arc::new(AtomicUsize::new(0));
    for message in [
        refusal("candle's dropout", Box::new(|x| ops::dropout(x, 0.5))),
        refusal(
            "a counter",
            Box::new(move |x| x + calls.fetch_add(1, Relaxed) as f64),
        ),
    ] {
        assert!(
            message.contains("did not do the same") && message.contains("Dropout"),
            "{message}"
        );
    }
    let overflowing = Recompute::from_fn("nan", |x| (&x[0] * 1e30)?.sqr()? * 0.0 + &x[0]).always();
    assert!(overflowing.call(&[&weight]).unwrap().backward().is_ok());
}

#[test]
fn a_hidden_draw_is_found_after_a_namesake_or_an_evaluation_and_behind_a_frozen_input() {
    let zeros = Var::zeros((64, 64), DType::F32, &Device::Cpu).unwrap();
    let adapter = |rate: f32| {
        let (zeros, dropout) = (zeros.clone(), candle_nn::Dropout::new(rate));
        let body =
            move |x: &Tensor, train| x + dropout.forward(x, train && rate > 0.0)?.matmul(&zeros)?;
        RecomputeT::new("adapter", candle_nn::func_t(body)).always()
    };
    let x = Var::randn(0f32, 1.0, (8, 64), &Device::Cpu).unwrap();
    for x in [x.as_tensor().clone(), x.detach()] {
        let passes =
            |block: &dyn ModuleT, train| block.forward_t(&x, train).unwrap().backward().is_ok();
        assert!(passes(&adapter(0.0), true));
        let block = adapter(0.5);
        assert_eq!(
            [true, false, true].map(|train| passes(&block, train)),
            [false, true, false]
        );
    }
}

#[test]
fn a_draw_may_be_made_of_others() {
    assert_same(|mode, [weight, _], pass| {
        let dropout = Dropout::seeded(0.5, 1);
        let body =
            move |x: &[Tensor]| &x[0] * replayed(|| dropout.forward_t(&x[0].ones_like()?, true))?;
        pass(&mode.run(&[weight], body)?)
    });
}

#[test]
fn the_layers_inside_keep_their_names_and_show_their_second_run() {
    let bench = Bench::new();
    let (first, second) = (bench.linear("block.first"), bench.linear("block.second"));
    let block = Recompute::from_fn("block", move |x| {
        let x = layer("slow", || (nap(5), first.forward(&x[0])).1)?;
        layer("quick", || second.forward(&x))
    });
    let block = block.always();
    let summary = bench.train(|| block.call(&[&random()]));
    assert_eq!(
        calls(&summary.training.layers),
        [("block", 1.0), ("block.first", 1.0), ("block.second", 1.0)]
    );
    let (slow, whole) = (row(&summary, "block.first"), row(&summary, "block"));
    assert!(slow.recompute_ms >= Some(5.0) && slow.backward_ms > slow.recompute_ms);
    assert_eq!(
        (
            whole.parameters,
            whole.activation_bytes,
            slow.activation_bytes
        ),
        (Some(40), Some(64), Some(0))
    );
    assert!(summary.to_string().contains(" recompute "));
}
