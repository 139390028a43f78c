//! Predicts steps with 16-bit activations from a run in f32, and compares with a stopwatch on real ones.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor, Var};
use candle_meter::{Meter, Metered, layer};
use candle_meter_analysis::Dtype;
use candle_meter_predict::{PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::Host;
use candle_meter_report::StoredRun;
use candle_meter_tests::prediction_errors::Errors;
use candle_nn::ops::{silu, softmax};
use candle_nn::{Optimizer, SGD};

const WARMUP_STEPS: usize = 3;
const DURATION: Duration = Duration::from_secs(1);

/// Three blocks of one kind. Each has a weight in f32, which it casts.
struct Model {
    name: &'static str,
    input: &'static [usize],
    weight: &'static [usize],
    block: fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>,
}

const MODELS: [Model; 5] = [
    Model {
        name: "mlp",
        input: &[128, 256],
        weight: &[256, 256],
        block: |x, weight| x.matmul(&weight.t()?)?.relu(),
    },
    Model {
        name: "gated",
        input: &[256, 96],
        weight: &[96, 96],
        block: |x, weight| silu(&x.matmul(&weight.t()?)?)? * x.tanh()?,
    },
    Model {
        name: "normed",
        input: &[384, 64],
        weight: &[64, 64],
        block: |x, weight| {
            let norm = (x.sqr()?.mean_keepdim(D::Minus1)? + 1e-3)?.sqrt()?;
            x + x.broadcast_div(&norm)?.matmul(&weight.t()?)?.gelu()?
        },
    },
    Model {
        name: "attention",
        input: &[8, 48, 64],
        weight: &[64, 64],
        block: |x, weight| {
            let scores = (x.broadcast_matmul(weight)?.matmul(&x.t()?)? / 8.0)?;
            softmax(&scores, D::Minus1)?.matmul(x)
        },
    },
    Model {
        name: "convnet",
        input: &[4, 16, 16, 16],
        weight: &[16, 16, 3, 3],
        block: |x, weight| x.conv2d(weight, 1, 1, 1, 1)?.relu(),
    },
];

pub(crate) fn dtypes(scratch: &Path) -> Result<()> {
    for dtype in [Dtype::F16, Dtype::Bf16] {
        let calibration = candle_meter_calibrate::sweep_cpu(dtype)?;
        let (mut plain, mut calibrated) = (Errors::default(), Errors::default());
        let request = PredictionRequest {
            dtype: Some(dtype),
            ..PredictionRequest::default()
        };
        let predict = |predictor: &Predictor| {
            request.answer(&mut TimeModels::new(predictor, Prior::built_in()), None)
        };
        // candle has no convolution in bf16 on a CPU.
        let can_run = |model: &&Model| model.name != "convnet" || dtype != Dtype::Bf16;
        for model in MODELS.iter().filter(can_run) {
            let real_ms = model.train(dtype.candle_name().parse()?)?;
            let f32_ms = model.train(DType::F32)?;
            let mut predictor = Predictor::default();
            predictor.host = Some(Host::here(candle_meter_calibrate::threads()));
            predictor.learn_run(&StoredRun::open(scratch)?)?;
            let before = plain.add(predict(&predictor)?.step_ms, real_ms);
            predictor.learn_calibration(&calibration);
            let after = calibrated.add(predict(&predictor)?.step_ms, real_ms);
            println!(
                "  {:10} {f32_ms:5.1} ms in f32, {real_ms:5.1} ms in {dtype}: {before:+.0}%, calibrated {after:+.0}%",
                model.name
            );
        }
        println!("{dtype} from a run in f32: {plain}");
        println!("  and with a calibration: {calibrated}");
    }
    Ok(())
}

impl Model {
    /// Records a run, and returns a stopwatch's mean step in milliseconds.
    fn train(&self, dtype: DType) -> Result<f64> {
        let new_weight = |_| Var::randn(0.0_f32, 0.1, self.weight, &Device::Cpu);
        let weights: Vec<_> = (0..3).map(new_weight).collect::<Result<_, _>>()?;
        let input = Tensor::randn(0.0_f32, 1.0, self.input, &Device::Cpu)?.to_dtype(dtype)?;
        let mut optimizer = Metered::<SGD>::new(weights.clone(), 1e-9)?;
        let meter = Meter::builder(self.name)
            .warmup_steps(WARMUP_STEPS as u64)
            .start()?;
        let mut train = || {
            let step = meter.step();
            step.samples(self.input[0]);
            let output = weights.iter().try_fold(input.clone(), |x, weight| {
                layer("block", || (self.block)(&x, &weight.to_dtype(dtype)?))
            })?;
            optimizer.backward_step(&output.to_dtype(DType::F32)?.sum_all()?)
        };
        (0..WARMUP_STEPS).try_for_each(|_| train())?;
        let (start, mut steps) = (Instant::now(), 0);
        while start.elapsed() < DURATION {
            train()?;
            steps += 1;
        }
        let step_ms = 1e3 * start.elapsed().as_secs_f64() / f64::from(steps);
        meter.finish()?;
        Ok(step_ms)
    }
}
