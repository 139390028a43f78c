//! The account of memory, against a counting allocator.

mod findings;
mod out_of_memory;

use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_meter::{Metered, Recompute, Summary, backward, layer};
use candle_meter_analysis::plan::Cap;
use candle_meter_predict::{Plan, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::{MemoryPoint, Part};
use candle_meter_report::{StoredRun, summarize};
use candle_meter_tests::capped::{live_bytes, peak_bytes_in};
use candle_meter_tests::memory_cases::{Case, Pause, cases, predicted_peaks};
use candle_nn::{AdamW, Optimizer, SGD, ops};

use crate::support::{Bench, alone, assert_close, nap, on_manual_clock, row};

const MIB: u64 = 1 << 20;

/// Narrow, as products are slow in a debug build.
const WIDTH: usize = 8;

/// A tensor of so many MiB.
fn ones(mib: usize) -> Tensor {
    Tensor::ones(((mib << 18) / WIDTH, WIDTH), DType::F32, &Device::Cpu).unwrap()
}

/// Returns the summary and the real peak.
fn run(case: Case, bench: &Bench, shape: [usize; 2]) -> (Summary, f64) {
    let (before, pause) = (live_bytes(), Pause(Duration::from_millis(200)));
    let (summary, peak) =
        peak_bytes_in(|| case.run(bench.builder().energy(false), &Device::Cpu, shape, pause));
    (summary.unwrap(), (before + peak) as f64)
}

/// On the manual clock, memory is read only in a pause. So a peak that is in the graph comes from the
/// account alone.
fn check(name: &str, shape: [usize; 2], factors: &[[usize; 2]]) {
    on_manual_clock(|| {
        let (case, bench) = (
            cases().into_iter().find(|case| case.name == name).unwrap(),
            Bench::new(),
        );
        // These come first, as a thread's first product allocates a buffer of its cache's size for good.
        let run_larger = |&[batch, seq]: &[usize; 2]| {
            run(case, &Bench::new(), [batch * shape[0], seq * shape[1]]).1
        };
        let larger: Vec<_> = factors.iter().map(run_larger).collect();
        let (summary, real) = run(case, &bench, shape);
        let memory = summary.memory.clone().unwrap();
        assert_close(Some(memory.peak_bytes as f64), real, 0.05);
        if case.is_in_graph {
            assert_close(
                Some((memory.peak_bytes - memory.unexplained_bytes) as f64),
                real,
                0.05,
            );
        }
        assert_eq!(summarize(bench.dir.path()).unwrap().memory, summary.memory);
        assert_eq!(
            predicted_peaks(bench.dir.path(), [1, 1]).unwrap(),
            [memory.training_peak_bytes; 2]
        );
        for (&factors, real) in factors.iter().zip(larger) {
            let [plan, predict] = predicted_peaks(bench.dir.path(), factors).unwrap();
            assert_close(Some(plan as f64), real, 0.05);
            assert_eq!(predict, plan);
        }
    });
}

#[test]
fn a_gpt_has_its_peak_also_at_a_longer_sequence() {
    check("GPT", [4, 64], &[[1, 2]]);
}

#[test]
fn a_convnet_has_its_peak() {
    check("convnet with batch norm", [32, 1], &[]);
}

#[test]
fn an_lstm_has_its_peak_also_at_a_longer_sequence() {
    check("LSTM", [1024, 6], &[[1, 2]]);
}

#[test]
fn lora_over_variables_has_its_peak() {
    check("LoRA over variables", [8, 1], &[]);
}

#[test]
fn lora_over_tensors_has_its_peak_also_at_a_larger_batch() {
    check("LoRA over tensors", [8, 1], &[[2, 1]]);
}

#[test]
fn accumulation_has_its_peak() {
    check("16 accumulated batches", [2, 1], &[[2, 1]]);
}

#[test]
fn a_model_behind_a_cut_has_its_peak_also_at_a_larger_batch() {
    check("a cut gradient", [16384, 1], &[[2, 1]]);
}

#[test]
fn a_larger_evaluation_has_the_runs_peak() {
    check("a larger evaluation", [1024, 1], &[]);
}

#[test]
fn a_layer_retains_its_mask_and_one_batch_at_a_time() -> Result<()> {
    let (bench, weight) = (Bench::new(), Var::from_tensor(&ones(1))?);
    let (frozen, meter) = (
        Tensor::ones((WIDTH, WIDTH), DType::F32, &Device::Cpu)?,
        bench.meter(),
    );
    let step = meter.step();
    for _ in 0..3 {
        let dropped = layer("dropout", || ops::dropout(&weight, 0.1))?;
        backward(&layer("frozen", || dropped.matmul(&frozen.t()?))?.sum_all()?)?;
    }
    drop(step);
    let summary = meter.finish()?;
    let retained = ["dropout", "frozen"].map(|path| row(&summary, path).activation_bytes);
    assert_eq!(retained, [Some(2 * MIB), Some(MIB)]);
    let memory = summary.memory.unwrap();
    assert_eq!(
        (memory.activation_bytes, memory.frozen_bytes),
        (3 * MIB + 4, 256)
    );
    Ok(())
}

#[test]
fn an_optimizers_state_and_update_are_those_of_the_variables_that_it_holds() {
    fn check<O: Optimizer>(config: O::Config, state_mib: u64) {
        let (held, frozen) = (
            Var::from_tensor(&ones(8)).unwrap(),
            Var::from_tensor(&ones(9)).unwrap(),
        );
        let (bench, mut optimizer) = (
            Bench::new(),
            Metered::<O>::new(vec![held.clone()], config).unwrap(),
        );
        let meter = bench.meter();
        let step = meter.step();
        let gradients =
            backward(&(held.sum_all().unwrap() + frozen.sum_all().unwrap()).unwrap()).unwrap();
        let (_, update_bytes) = peak_bytes_in(|| optimizer.step(&gradients));
        drop(step);
        assert_eq!(
            meter.finish().unwrap().memory.unwrap().optimizer_bytes,
            Some(state_mib * MIB)
        );
        let run = StoredRun::open(bench.dir.path()).unwrap();
        assert_close(
            Some(run.first().memory.as_ref().unwrap().update_bytes as f64),
            update_bytes as f64,
            0.03,
        );
    }
    on_manual_clock(|| {
        check::<SGD>(0.1, 0);
        check::<AdamW>(Default::default(), 16);
    });
}

/// Trains one of two variables, whose update needs more than the pass. Returns the real peak.
fn train_one_of_two(
    bench: &Bench,
    dtype: DType,
    mut update: impl FnMut(&Var, &Tensor) -> Result<()>,
) -> f64 {
    let before = live_bytes();
    let ((), peak) = peak_bytes_in(|| {
        let [held, frozen] =
            [8, 4].map(|mib| Var::from_tensor(&ones(mib).to_dtype(dtype).unwrap()).unwrap());
        let meter = bench.builder().warmup_steps(1).start().unwrap();
        for _ in 0..3 {
            let step = meter.step();
            step.samples(1);
            nap(200);
            let sum = |all: &Var| layer("sum", || all.sum_keepdim((0, 1))).unwrap();
            update(&held, &(sum(&held) + sum(&frozen)).unwrap()).unwrap();
        }
    });
    (before + peak) as f64
}

fn train_with<O: Optimizer<Config: Clone>>(bench: &Bench, dtype: DType, config: O::Config) -> f64 {
    let mut optimizer = None;
    train_one_of_two(bench, dtype, |held, loss| {
        let new = || Metered::<O>::new(vec![held.clone()], config.clone()).unwrap();
        optimizer.get_or_insert_with(new).backward_step(loss)
    })
}

fn predicted(bench: &Bench, request: PredictionRequest) -> Option<f64> {
    let mut predictor = Predictor::default();
    predictor
        .learn_run(&StoredRun::open(bench.dir.path()).unwrap())
        .unwrap();
    let answer = request.answer(&mut TimeModels::new(&predictor, Prior::built_in()), None);
    Some(answer.unwrap().memory.peak_bytes as f64)
}

#[test]
fn the_peak_is_predicted_for_another_optimizer_and_from_weights_of_16_bits() {
    on_manual_clock(|| {
        let [sgd, adamw, half] = [(); 3].map(|()| Bench::new());
        let sgd_peak = train_with::<SGD>(&sgd, DType::F32, 0.1);
        let adamw_peak = train_with::<AdamW>(&adamw, DType::F32, Default::default());
        train_with::<AdamW>(&half, DType::BF16, Default::default());
        let with = |name: &str| PredictionRequest {
            optimizer: name.parse().ok(),
            ..Default::default()
        };
        assert_close(predicted(&sgd, with("adamw")), adamw_peak, 0.05);
        assert_close(predicted(&adamw, with("sgd")), sgd_peak, 0.05);
        let request = PredictionRequest {
            dtype: "f32".parse().ok(),
            device: Some("A100-80GB".into()),
            ..Default::default()
        };
        assert_close(predicted(&half, request), adamw_peak, 0.05);
    });
}

/// Trains dense layers whose weights are in f32 and whose activations are in `dtype`. Returns the real peak.
fn train_in(bench: &Bench, dtype: DType, [batch, width]: [usize; 2]) -> f64 {
    let before = live_bytes();
    let (trained, peak) = peak_bytes_in(|| -> Result<()> {
        let new_weight = |_| Var::zeros((width, width), DType::F32, &Device::Cpu);
        let weights: Vec<_> = (0..3).map(new_weight).collect::<Result<_>>()?;
        let mut optimizer = Metered::<SGD>::new(weights.clone(), 0.1)?;
        let meter = bench.builder().energy(false).warmup_steps(1).start()?;
        for _ in 0..2 {
            let step = meter.step();
            step.samples(batch);
            nap(200);
            let mut x = Tensor::ones((batch, width), dtype, &Device::Cpu)?;
            for weight in &weights {
                x = layer("dense", || x.matmul(&weight.to_dtype(dtype)?.t()?)?.relu())?;
            }
            optimizer.backward_step(&x.sum_all()?)?;
        }
        Ok(())
    });
    trained.unwrap();
    (before + peak) as f64
}

#[test]
fn another_dtype_has_the_casts_of_its_weights_and_the_buffers_of_its_products() {
    on_manual_clock(|| {
        // The weights set the first peak, and the activations the second.
        for shape in [[2, 1024], [1 << 16, WIDTH]] {
            let dtypes = [DType::F32, DType::F16, DType::BF16];
            // A thread's first product allocates a buffer for good.
            train_in(&Bench::new(), DType::F32, shape);
            let runs = dtypes.map(|dtype| {
                let bench = Bench::new();
                (train_in(&bench, dtype, shape), bench)
            });
            for (dtype, (real, _)) in dtypes.iter().zip(&runs) {
                for (_, bench) in &runs {
                    let request = PredictionRequest {
                        dtype: dtype.as_str().parse().ok(),
                        ..Default::default()
                    };
                    assert_close(predicted(bench, request), *real, 0.05);
                }
            }
        }
    });
}

#[test]
fn the_update_of_an_optimizer_that_is_not_metered_does_not_grow_with_the_batch() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let real = train_one_of_two(&bench, DType::F32, |_, loss| {
            let _held = (backward(loss)?, ones(100));
            nap(200);
            Ok(())
        });
        let request = PredictionRequest {
            batch: Some(4),
            ..Default::default()
        };
        assert_close(predicted(&bench, request), real, 0.05);
    });
}

#[test]
fn the_curve_has_the_accounts_peak_whatever_is_recomputed() {
    alone(|| {
        let weight = Var::from_tensor(&ones(1)).unwrap();
        let [kept, recomputed] = [false, true].map(|recomputes| {
            let block = |name| {
                let block =
                    Recompute::from_fn(name, |x| (0..8).try_fold(x[0].clone(), |x, _| x.tanh()));
                if recomputes {
                    block.always()
                } else {
                    block.never()
                }
            };
            let (bench, blocks) = (Bench::new(), ["a", "b", "c", "d"].map(block));
            let start = || weight.sqr();
            let summary = bench.train(|| {
                blocks
                    .iter()
                    .try_fold(start()?, |x, block| block.call(&[&x]))?
                    .sum_all()
            });
            let run = StoredRun::open(bench.dir.path()).unwrap();
            let account = run.first().memory.clone().unwrap();
            let curve = account.curve.as_deref().unwrap();
            let MemoryPoint(_, part, _, bytes) = curve.peak().unwrap();
            assert_eq!(
                (part, bytes),
                (
                    Part::Backward,
                    account.own_peak_bytes() - account.unexplained_bytes
                )
            );
            assert!(curve.points.is_sorted_by_key(|point| point.0));
            assert_eq!(
                summary.memory.unwrap().peak_operator.as_deref(),
                Some("tanh")
            );
            [false, true]
                .map(|recomputes| account.level(|stage| recomputes && stage.name.is_some()))
        });
        // Either run knows what the other holds.
        for (kept, recomputed) in kept.into_iter().zip(recomputed) {
            assert_eq!(kept.retained_bytes, recomputed.retained_bytes);
            assert_eq!(kept.peak_bytes, recomputed.peak_bytes);
        }
    });
}

#[test]
fn a_model_with_no_marks_is_planned_by_its_inferred_blocks() {
    let (case, bench) = (cases()[0], Bench::new());
    case.run(
        bench.builder(),
        &Device::Cpu,
        [2, 32],
        Pause(Duration::ZERO),
    )
    .unwrap();
    let run = StoredRun::open(bench.dir.path()).unwrap();
    let plan = Plan::for_run(run.first(), Cap::Percent(50.0), Some(64), Some(256)).unwrap();
    let blocks = plan.run.as_ref().unwrap();
    assert!(
        blocks.recompute.len() >= 4 && blocks.recompute.iter().all(|path| path.starts_with("h.")),
        "{plan}"
    );
    assert!(
        plan.to_string()
            .contains("for a sequence of 256, from a run at 32")
    );
}
