//! A block that changes state runs once, and one whose gradients would differ is refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Device, IndexOp, ModuleT, Result, Tensor, Var};
use candle_meter::{Recompute, RecomputeT, backward, replayed};
use candle_meter_tests::elements;
use candle_nn::{BatchNorm, func_t, ops};

use crate::support::{Bench, input, row, variable};

fn batch() -> Tensor {
    Tensor::new(&[[9f32, 1.], [11., 3.]], &Device::Cpu).unwrap()
}

#[test]
fn a_batch_norm_that_no_map_has_is_updated_once_for_each_call() -> Result<()> {
    for is_affine in [true, false] {
        let [zeros, ones] = [0f32, 1.].map(|value| Tensor::new(&[value; 2], &Device::Cpu).unwrap());
        let [weight, bias] =
            [&ones, &zeros].map(|tensor| Var::from_tensor(tensor).unwrap().into_inner());
        let norm = Arc::new(match is_affine {
            true => BatchNorm::new(2, zeros, ones, weight, bias, 1e-5),
            false => BatchNorm::new_no_bias(2, zeros, ones, 1e-5),
        }?);
        let own = norm.clone();
        let inner =
            RecomputeT::new("norm", func_t(move |x, train| own.forward_t(x, train))).always();
        let block = func_t(move |x, train| inner.forward_t(x, train)?.tanh());
        let (block, x) = (
            RecomputeT::new("block", block).always(),
            Var::from_tensor(&batch())?,
        );
        for _ in 0..5 {
            assert!(block.forward_t(&x, true)?.backward()?.get(&x).is_some());
        }
        let mean = elements(norm.running_mean())?[0];
        assert!((mean - 10. * (1. - 0.9f64.powi(5))).abs() < 1e-5, "{mean}");
    }
    Ok(())
}

#[test]
fn a_frozen_batch_norm_on_the_input_batch_is_updated_once_for_each_call() -> Result<()> {
    let [zeros, ones] = [0f32, 1.].map(|value| Tensor::new(&[value; 2], &Device::Cpu).unwrap());
    let norm = Arc::new(BatchNorm::new(
        2,
        zeros.clone(),
        ones.clone(),
        ones,
        zeros,
        1e-5,
    )?);
    let (own, head) = (norm.clone(), Var::from_tensor(&batch())?);
    let weight = head.clone();
    let block = func_t(move |x, train| own.forward_t(x, train)?.matmul(&weight));
    let block = RecomputeT::new("stem", block).always();
    for _ in 0..5 {
        assert!(
            block
                .forward_t(&batch(), true)?
                .backward()?
                .get(&head)
                .is_some()
        );
    }
    let mean = elements(norm.running_mean())?[0];
    assert!((mean - 10. * (1. - 0.9f64.powi(5))).abs() < 1e-5, "{mean}");
    Ok(())
}

#[test]
fn noise_that_is_drawn_onto_the_input_batch_is_drawn_once() -> Result<()> {
    let (weight, draws) = (variable(), Arc::new(AtomicUsize::new(0)));
    let (own, counter) = (weight.clone(), draws.clone());
    let block = Recompute::from_fn("noisy", move |x| {
        replayed(|| &x[0] + counter.fetch_add(1, Relaxed) as f64)?.mul(&own)
    });
    let block = block.always();
    for expected in [1., 2., 3.] {
        let gradients = block.call(&[&input()])?.backward()?;
        assert_eq!(elements(gradients.get(&weight).unwrap())?, [expected; 8]);
    }
    Ok(())
}

#[test]
fn one_element_of_a_large_variable_is_noticed_on_a_thread_other_than_the_meters() -> Result<()> {
    let bench = Bench::new();
    let dense = bench.linear("dense");
    let usage = Var::from_tensor(&bench.vb().get(100_000, "usage")?)?;
    let own = usage.clone();
    let block = Recompute::from_fn("codebook", move |x| {
        let code = Tensor::new(&[4242u32], &Device::Cpu)?;
        own.set(&own.index_add(&code, &Tensor::new(&[1f32], &Device::Cpu)?, 0)?)?;
        x[0].apply(&dense)
    });
    let (block, meter) = (block.always(), bench.meter());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..6 {
                let _step = meter.step();
                backward(&block.call(&[&variable()]).unwrap()).unwrap();
            }
        });
    });
    assert_eq!(elements(&usage.sum_all()?)?, [6.]);
    Ok(())
}

#[test]
fn a_gradient_penalty_through_a_recomputed_block_is_refused() -> Result<()> {
    let critic = Bench::new().linear("critic");
    let block = Recompute::new("critic", critic).always();
    let x = variable();
    let gradients = x.apply(&block)?.sum_all()?.backward()?;
    let penalty = gradients.get(&x).unwrap().sqr()?.sum_all()?;
    let message = penalty.backward().unwrap_err().to_string();
    assert!(message.contains("gradients of gradients"), "{message}");
    Ok(())
}

#[test]
fn state_that_starts_to_change_late_is_found_and_reported() -> Result<()> {
    let bench = Bench::new();
    let dense = bench.linear("dense");
    let queue = Var::from_tensor(&bench.vb().get((2048, 4), "queue")?)?;
    let (observes, own_queue) = (Arc::new(AtomicBool::new(false)), queue.clone());
    let flag = observes.clone();
    let block = Recompute::from_fn("observed", move |x| {
        if flag.load(Relaxed) {
            let element = (own_queue.i((100..101, 1..2))? + 1.)?;
            own_queue.set(&own_queue.slice_assign(&[100..101, 1..2], &element)?)?;
        }
        x[0].apply(&dense)
    });
    let (block, meter) = (block.always(), bench.meter());
    for step in 0..6 {
        observes.store(step >= 3, Relaxed);
        let _step = meter.step();
        backward(&block.call(&[&input()])?)?;
    }
    assert_eq!(elements(&queue.get(100)?)?, [0., 3., 0., 0.]);
    let summary = meter.finish()?;
    assert!(
        summary
            .finding("block-kept")
            .unwrap()
            .message
            .contains("\"observed\"")
    );
    assert!(row(&summary, "dense").recompute_ms.is_some());
    Ok(())
}

#[test]
fn a_counter_that_is_updated_in_replayed_counts_each_call_once() -> Result<()> {
    let (weight, calls) = (variable(), Arc::new(AtomicUsize::new(0)));
    let counter = calls.clone();
    let block = Recompute::from_fn("counted", move |x| {
        replayed(|| Tensor::new(counter.fetch_add(1, Relaxed) as u32, &Device::Cpu))?;
        x[0].mul(&weight)
    });
    let block = block.always();
    for _ in 0..3 {
        block.call(&[&input()])?.backward()?;
    }
    assert_eq!(calls.load(Relaxed), 3);
    Ok(())
}

#[test]
fn a_batch_norm_with_frozen_statistics_is_still_recomputed() -> Result<()> {
    let bench = Bench::new();
    let norm = candle_nn::batch_norm(2, 1e-5, bench.vb())?;
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let counted = func_t(move |x, train| {
        counter.fetch_add(1, Relaxed);
        norm.forward_t(x, train)
    });
    let (block, _meter) = (RecomputeT::new("frozen", counted).always(), bench.meter());
    for (train, expected) in [(true, 1), (false, 2), (true, 1)] {
        block.forward_t(&batch(), train)?.backward()?;
        assert_eq!(runs.swap(0, Relaxed), expected);
    }
    Ok(())
}

/// Behind a weight of zero the result is the same whatever was drawn, and only the gradient is not.
#[test]
fn a_draw_that_begins_late_and_changes_only_a_gradient_is_refused() -> Result<()> {
    type Draw = fn(&Tensor, usize) -> Result<Tensor>;
    let draws: [Draw; 4] = [
        |x, _| ops::dropout(x, 0.5),
        |x, _| x + x.randn_like(0., 1e-3)?,
        |x, run| x * (1. + run as f64),
        |x, run| x.roll(1 + run as i32, 1),
    ];
    let x = Var::randn(0f32, 1., (30, 30), &Device::Cpu)?;
    for (draw, x) in draws
        .into_iter()
        .flat_map(|draw| [(draw, x.detach()), (draw, (*x).clone())])
    {
        let zeros = Var::zeros((30, 30), DType::F32, &Device::Cpu)?;
        let (runs, draws) = (AtomicUsize::new(0), Arc::new(AtomicBool::new(false)));
        let has_begun = draws.clone();
        let block = Recompute::from_fn("adapter", move |x| {
            let drawn = match has_begun.load(Relaxed) {
                true => draw(&x[0], runs.fetch_add(1, Relaxed))?,
                false => x[0].clone(),
            };
            &x[0] + drawn.matmul(&zeros)?
        });
        let block = block.always();
        let passes = [false, false, false, true].map(|has_begun| {
            draws.store(has_begun, Relaxed);
            block.call(&[&x]).unwrap().backward().is_ok()
        });
        assert_eq!(passes, [true, true, true, false]);
    }
    Ok(())
}

#[test]
fn a_constant_that_is_cached_in_the_first_run_is_no_difference() -> Result<()> {
    let cache = std::sync::OnceLock::new();
    let block = Recompute::from_fn("masked", move |x| {
        let mask = cache.get_or_init(|| Tensor::full(f32::NEG_INFINITY, (300, 1, 1), &Device::Cpu));
        x[0].broadcast_add(mask.as_ref().unwrap())?.exp()
    });
    let weight = variable();
    assert!(
        block
            .always()
            .call(&[&weight])?
            .backward()?
            .get(&weight)
            .is_some()
    );
    Ok(())
}
