//! Predictions from a run's graph. On a GPU that nothing ran on, they depend on no timing, so each can be
//! compared with that from a real graph of the other size.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_meter::{Detail, Metered, Recompute};
use candle_meter_predict::{Network, Prediction, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::RESERVED_KIND;
use candle_meter_report::StoredRun;
use candle_meter_tests::described::{Loss, MODELS};
use candle_nn::{AdamW, Optimizer, VarBuilder};

use crate::support::{Bench, alone, assert_close, nap, on_manual_clock};

type Build = fn(&VarBuilder<'_>, [usize; 2]) -> Result<Loss>;

/// Adds a run of two steps to the predictor.
fn learn(predictor: &mut Predictor, build: Build, shape @ [batch, seq]: [usize; 2], counts: bool) {
    let bench = Bench::new();
    let loss = build(&bench.vb(), shape).unwrap();
    let mut optimizer = Metered::<AdamW>::new(bench.vars.all_vars(), Default::default()).unwrap();
    let meter = bench
        .builder()
        .vars(&bench.vars)
        .detail(Detail::All)
        .warmup_steps(0)
        .memory("all")
        .start()
        .unwrap();
    for _ in 0..2 {
        let step = meter.step();
        if counts {
            step.samples(batch).tokens(batch * seq);
        }
        optimizer.backward_step(&loss().unwrap()).unwrap();
    }
    meter.finish().unwrap();
    predictor
        .learn_run(&StoredRun::open(bench.dir.path()).unwrap())
        .unwrap();
}

fn learnt(build: Build, shape: [usize; 2]) -> Predictor {
    let mut predictor = Predictor::default();
    learn(&mut predictor, build, shape, true);
    predictor
}

fn predict(
    predictor: &Predictor,
    model: Option<&str>,
    device: Option<&str>,
    [batch, seq]: [usize; 2],
) -> Prediction {
    let request = PredictionRequest {
        model: model.map(|text| Network::parse(text).unwrap()),
        device: device.map(String::from),
        batch: Some(batch as u64),
        seq: (seq > 1).then_some(seq as u64),
        ..PredictionRequest::default()
    };
    request
        .answer(&mut TimeModels::new(predictor, Prior::built_in()), None)
        .unwrap()
}

/// The milliseconds of both passes on a GPU, and the peak without what else was on the heap.
fn on_a_gpu(predictor: &Predictor, model: Option<&str>, shape: [usize; 2]) -> [f64; 2] {
    let prediction = predict(predictor, model, Some("P4"), shape);
    let layers = prediction
        .layers
        .iter()
        .filter(|row| row.kind != RESERVED_KIND || row.backward_ms > 0.0);
    [
        layers.map(|row| row.total_ms.value).sum(),
        (prediction.memory.peak_bytes - prediction.memory.other_bytes) as f64,
    ]
}

#[track_caller]
fn assert_near(name: &str, figures: [f64; 2], expected: [f64; 2], tolerance: f64) {
    for (figure, expected) in figures.into_iter().zip(expected) {
        assert!(
            (figure / expected - 1.0).abs() < tolerance,
            "{name}: {figures:?} against {expected}"
        );
    }
}

/// The kernels that the run's graph has in this shape, at their nominal times.
fn nominal_ms(predictor: &Predictor, [batch, seq]: [usize; 2]) -> f64 {
    use candle_meter_analysis::Dtype;
    use candle_meter_analysis::cost_model::{CostModel, Cpu, Rates};
    use candle_meter_analysis::forecast::{ScalableStep, Shape};

    let (model, shape) = (
        CostModel::Cpu(Cpu::default()),
        Shape {
            batch: batch as f64,
            seq: seq as f64,
        },
    );
    let step = ScalableStep::new(predictor.profiles().last().unwrap());
    1e3 * Rates::default().seconds(
        &step
            .cost(shape, model.backend(), |kernel| {
                model.cost(&kernel, Dtype::F32)
            })
            .total,
    )
}

#[test]
fn a_resized_graph_has_the_kernels_of_a_real_one_of_that_size() {
    for model in MODELS {
        let seq = |length: usize| if model.shape[1] > 1 { length } else { 1 };
        let (small, large) = ([2, seq(5)], [5, seq(14)]);
        let [resized, real] = [small, large].map(|shape| {
            let predictor = learnt(model.build, shape);
            let activations = predict(&predictor, None, None, large)
                .memory
                .activation_bytes;
            [nominal_ms(&predictor, large), activations as f64]
        });
        assert_near(model.name, resized, real, 0.03);
    }
}

#[test]
fn a_described_model_is_predicted_like_a_run_of_it() {
    // The measured peak of an update would include the tensors of other tests.
    alone(|| {
        for model in MODELS {
            let seq = |length: usize| if model.shape[1] > 1 { length } else { 1 };
            let (predictor, large) = (learnt(model.build, [3, seq(7)]), [96, seq(56)]);
            let [recorded, described] =
                [None, Some(model.description)].map(|text| on_a_gpu(&predictor, text, large));
            assert_near(model.name, described, recorded, 0.2);
            let described = predict(&predictor, Some(model.description), None, large);
            assert_eq!(
                described.parameters,
                predictor.profiles()[0].parameters(),
                "{}",
                model.name
            );
            assert!(
                described.basis[0].contains("the times of the operators in the run of"),
                "{:?}",
                described.basis
            );
        }
    });
}

/// Its input is `[members, batch, width]`, and the loss pools the members.
fn ensemble(vb: &VarBuilder<'_>, [batch, _]: [usize; 2]) -> Result<Loss> {
    let (x, dense) = (
        Tensor::ones((4, batch, 32), DType::F32, &Device::Cpu)?,
        candle_nn::linear(32, 32, vb.pp("dense"))?,
    );
    Ok(Box::new(move || {
        (0..20)
            .try_fold(dense.forward(&x)?.sum(0)?, |x, _| x.tanh())?
            .sum_all()
    }))
}

#[test]
fn a_batch_that_could_be_either_of_two_dimensions_is_said_to_be_a_guess_until_a_second_shape() {
    let is_guess = |predictor: &Predictor| {
        let notes = predict(predictor, None, None, [64, 1]).extrapolations;
        notes
            .iter()
            .any(|note| note.contains("A second run at another batch size settles that"))
    };
    let real = learnt(ensemble, [64, 1]);
    let mut predictor = learnt(ensemble, [2, 1]);
    let mut ambiguous = learnt(ensemble, [4, 1]);
    assert!(
        is_guess(&ambiguous) && nominal_ms(&ambiguous, [64, 1]) < 0.7 * nominal_ms(&real, [64, 1])
    );
    learn(&mut ambiguous, ensemble, [2, 1], true);
    learn(&mut predictor, ensemble, [4, 1], true);
    for predictor in [ambiguous, predictor] {
        assert!(!is_guess(&predictor));
        assert!((nominal_ms(&predictor, [64, 1]) / nominal_ms(&real, [64, 1]) - 1.0).abs() < 1e-9);
        let [resized, real] = [&predictor, &real].map(|predictor| {
            predict(predictor, None, None, [64, 1])
                .memory
                .activation_bytes as f64
        });
        assert_close(Some(resized), real, 0.05);
    }

    let mut uncounted = Predictor::default();
    learn(&mut uncounted, MODELS[0].build, [2, 5], false);
    let notes = predict(&uncounted, None, None, [8, 5]).extrapolations;
    assert!(
        notes[1].contains("did not count its samples, so its batch is taken to be 2"),
        "{notes:?}"
    );
}

#[test]
fn recomputed_blocks_grow_with_the_batch() {
    let build: Build = |vb, [batch, _]| {
        let x = Tensor::ones((batch, 16), DType::F32, &Device::Cpu)?;
        let [first, second] = ["a", "b"].map(|name| {
            Result::Ok(Recompute::new(
                name,
                candle_nn::linear(16, 16, vb.pp(name))?,
            ))
        });
        let (first, second) = (first?, second?);
        Ok(Box::new(move || {
            second.forward(&first.forward(&x)?.tanh()?)?.sum_all()
        }))
    };
    let [resized, real] = [3, 600].map(|batch| nominal_ms(&learnt(build, [batch, 1]), [600, 1]));
    assert!(
        (resized / real - 1.0).abs() < 0.03,
        "{resized} against {real}"
    );
}

#[test]
fn work_that_no_graph_shows_grows_with_the_tokens_and_is_named_on_another_device() {
    on_manual_clock(|| {
        let build: Build = |vb, [batch, _]| {
            let (x, dense) = (
                Tensor::ones((batch, 8), DType::F32, &Device::Cpu)?,
                candle_nn::linear(8, 8, vb.pp("dense"))?,
            );
            Ok(Box::new(move || {
                candle_meter::layer("frozen", || nap(100));
                dense.forward(&x)?.sum_all()
            }))
        };
        let predictor = learnt(build, [3, 1]);
        assert!((340.0..=400.0).contains(&predict(&predictor, None, None, [12, 1]).step_ms.value));
        let notes = predict(&predictor, None, Some("T4"), [12, 1]).extrapolations;
        assert!(
            notes.iter().any(|note| note.contains("outside the graph")),
            "{notes:?}"
        );
    });
}
