//! Programs whose peak memory is hard to get right, on any device and at any shape.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_meter::{Meter, MeterBuilder, Metered, Summary, backward};
use candle_meter_analysis::plan::Cap;
use candle_meter_predict::{Plan, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::clock;
use candle_meter_report::StoredRun;
use candle_nn::{AdamW, Init, Linear, Optimizer, RNN, VarBuilder, VarMap, loss, ops};

const WIDTH: usize = 64;
const VOCABULARY: usize = 200;
const STEPS: usize = 3;

/// The loss for a batch size and a sequence length.
type Model = Box<dyn Fn(usize, usize) -> Result<Tensor>>;

/// A model, and how it is trained.
#[derive(Clone, Copy)]
pub struct Case {
    /// What it is.
    pub name: &'static str,
    /// Its usual batch size and sequence length. The latter is 1 if it has no sequence.
    pub shape: [usize; 2],
    /// Whether the graph of its loss has all that is held at the peak.
    pub is_in_graph: bool,
    build: fn(VarBuilder<'static>, Pause) -> Result<Model>,
    passes: usize,
    /// How many times as large an evaluation batch is, if there is one.
    evaluation: Option<usize>,
}

/// A wait at the start of each step, and at a peak that no graph shows. On a manual clock, steps
/// would otherwise take no time, and memory would not be read.
#[derive(Clone, Copy)]
pub struct Pause(pub Duration);

/// All the cases.
pub fn cases() -> [Case; 8] {
    let case = |name, shape, build| Case {
        name,
        shape,
        is_in_graph: true,
        build,
        passes: 1,
        evaluation: None,
    };
    [
        // Its sequence is as long as the model is wide, and its batch is its number of heads.
        case("GPT", [4, WIDTH], |vb, _| gpt(&vb)),
        case("convnet with batch norm", [32, 1], |vb, _| convnet(&vb)),
        case("LSTM", [1024, 12], |vb, _| lstm(&vb)),
        case("LoRA over variables", [256, 1], |vb, _| lora(&vb, true)),
        case("LoRA over tensors", [256, 1], |vb, _| lora(&vb, false)),
        Case {
            passes: 16,
            ..case("16 accumulated batches", [1024, 1], |vb, pause| {
                mlp(&vb, 512, None, pause)
            })
        },
        Case {
            is_in_graph: false,
            ..case("a cut gradient", [32768, 1], |vb, pause| {
                mlp(&vb, 32, Some(Tensor::detach), pause)
            })
        },
        Case {
            is_in_graph: false,
            evaluation: Some(16),
            ..case("a larger evaluation", [2048, 1], |vb, pause| {
                mlp(&vb, 32, None, pause)
            })
        },
    ]
}

impl Case {
    /// Trains for a few steps under the meter that `builder` starts.
    pub fn run(
        &self,
        builder: MeterBuilder,
        device: &Device,
        [batch, seq]: [usize; 2],
        pause: Pause,
    ) -> anyhow::Result<Summary> {
        let variables = VarMap::new();
        let at_peak = if self.is_in_graph {
            Pause(Duration::ZERO)
        } else {
            pause
        };
        let model = (self.build)(
            VarBuilder::from_varmap(&variables, DType::F32, device),
            at_peak,
        )?;
        let mut optimizer = Metered::<AdamW>::new(trained(&variables), Default::default())?;
        let meter: Meter = builder.vars(&variables).warmup_steps(1).start()?;
        for _ in 0..STEPS {
            let step = meter.step();
            clock::sleep(pause.0);
            step.samples(self.passes * batch)
                .tokens(self.passes * batch * seq);
            if self.passes == 1 {
                optimizer.backward_step(&model(batch, seq)?)?;
                continue;
            }
            let mut sum = backward(&model(batch, seq)?)?;
            for _ in 1..self.passes {
                sum.extend(backward(&model(batch, seq)?)?)?;
            }
            optimizer.step(&sum)?;
        }
        if let Some(times) = self.evaluation {
            let _phase = meter.phase("validation");
            model(times * batch, seq)?;
        }
        Ok(meter.finish()?)
    }
}

/// The peak that `plan` and `predict` each give for a stored run, with its batch and its sequence
/// multiplied by these factors.
pub fn predicted_peaks(runs: &Path, factors: [usize; 2]) -> anyhow::Result<[u64; 2]> {
    let (run, mut predictor) = (StoredRun::open(runs)?, Predictor::default());
    predictor.learn_run(&run)?;
    let mut time_models = TimeModels::new(&predictor, Prior::built_in());
    let usual = PredictionRequest::default().answer(&mut time_models, None)?;
    let [batch, seq] = factors.map(|factor| Some(factor as u64).filter(|&factor| factor > 1));
    let seq = seq.map(|factor| factor * usual.seq);
    let request = PredictionRequest {
        batch: batch.map(|factor| factor * usual.batch),
        seq,
        ..PredictionRequest::default()
    };
    let plan = Plan::for_run(run.first(), Cap::Percent(100.0), request.batch, seq)?;
    Ok([
        plan.baseline_peak_bytes,
        request.answer(&mut time_models, None)?.memory.peak_bytes,
    ])
}

fn trained(variables: &VarMap) -> Vec<Var> {
    let all: HashMap<_, _> = variables
        .data()
        .lock()
        .map(|all| all.clone())
        .unwrap_or_default();
    let is_trained = |name: &str| !name.contains("base") && !name.contains("running");
    all.into_iter()
        .filter_map(|(name, variable)| is_trained(&name).then_some(variable))
        .collect()
}

fn gpt(vb: &VarBuilder<'static>) -> Result<Model> {
    const HEADS: usize = 4;
    let tokens = candle_nn::embedding(VOCABULARY, WIDTH, vb.pp("wte"))?;
    let positions = vb.get_with_hints((512, WIDTH), "wpe.weight", Init::Const(0.1))?;
    let block = |index| {
        let vb = vb.pp(format!("h.{index}"));
        let norm = |name| {
            Ok::<_, candle_core::Error>([
                vb.pp(name).get(WIDTH, "weight")?,
                vb.pp(name).get(WIDTH, "bias")?,
            ])
        };
        let linear =
            |name, inputs, outputs| candle_nn::linear(inputs * WIDTH, outputs * WIDTH, vb.pp(name));
        Ok((
            [norm("ln1")?, norm("ln2")?],
            [
                linear("qkv", 1, 3)?,
                linear("out", 1, 1)?,
                linear("up", 1, 4)?,
                linear("down", 4, 1)?,
            ],
        ))
    };
    let (blocks, device) = (
        (0..6).map(block).collect::<Result<Vec<_>>>()?,
        vb.device().clone(),
    );
    Ok(Box::new(move |batch, seq| {
        let ids = Tensor::zeros((batch, seq), DType::U32, &device)?;
        let mask = Tensor::zeros((seq, seq), DType::F32, &device)?;
        let mut x = tokens
            .forward(&ids)?
            .broadcast_add(&positions.narrow(0, 0, seq)?)?;
        for ([first, second], [qkv, out, up, down]) in &blocks {
            let norm = |x: &Tensor, [weight, bias]: &[Tensor; 2]| {
                ops::layer_norm_slow(x, weight, bias, 1e-5)
            };
            let all = norm(&x, first)?.apply(qkv)?;
            let heads = |index| {
                let own = all.narrow(2, index * WIDTH, WIDTH)?;
                own.reshape((batch, seq, HEADS, WIDTH / HEADS))?
                    .transpose(1, 2)?
                    .contiguous()
            };
            let scores = (heads(0)?.matmul(&heads(1)?.t()?)? * 0.25)?.broadcast_add(&mask)?;
            let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&heads(2)?)?;
            x = (mixed
                .transpose(1, 2)?
                .reshape((batch, seq, WIDTH))?
                .apply(out)?
                + x)?;
            x = (norm(&x, second)?.apply(up)?.gelu()?.apply(down)? + x)?;
        }
        let logits = x.flatten_to(1)?.matmul(&tokens.embeddings().t()?)?;
        loss::cross_entropy(&logits, &ids.flatten_all()?)
    }))
}

fn convnet(vb: &VarBuilder<'static>) -> Result<Model> {
    let padded = candle_nn::Conv2dConfig {
        padding: 1,
        ..Default::default()
    };
    let stage = |(index, [inputs, outputs]): (usize, [usize; 2])| {
        let vb = vb.pp(format!("stage.{index}"));
        let convolution = candle_nn::conv2d(inputs, outputs, 3, padded, vb.pp("conv"))?;
        Ok((
            convolution,
            candle_nn::batch_norm(outputs, 1e-5, vb.pp("norm"))?,
        ))
    };
    let stages = [[3, 16], [16, 32]]
        .into_iter()
        .enumerate()
        .map(stage)
        .collect::<Result<Vec<_>>>()?;
    let (head, device) = (
        candle_nn::linear(32 * 8 * 8, 10, vb.pp("head"))?,
        vb.device().clone(),
    );
    Ok(Box::new(move |batch, _| {
        let mut x = Tensor::ones((batch, 3, 32, 32), DType::F32, &device)?;
        for (convolution, norm) in &stages {
            x = norm
                .forward_t(&x.apply(convolution)?, true)?
                .relu()?
                .max_pool2d(2)?;
        }
        loss::cross_entropy(
            &x.flatten_from(1)?.apply(&head)?,
            &Tensor::zeros(batch, DType::U32, &device)?,
        )
    }))
}

fn lstm(vb: &VarBuilder<'static>) -> Result<Model> {
    let cell = candle_nn::lstm(8, 32, Default::default(), vb.pp("lstm"))?;
    let (head, device) = (
        candle_nn::linear(32, 10, vb.pp("head"))?,
        vb.device().clone(),
    );
    Ok(Box::new(move |batch, seq| {
        let states = cell.seq(&Tensor::ones((batch, seq, 8), DType::F32, &device)?)?;
        cell.states_to_tensor(&states)?
            .apply(&head)?
            .sqr()?
            .mean_all()
    }))
}

fn lora(vb: &VarBuilder<'static>, has_variables: bool) -> Result<Model> {
    const WIDE: usize = 512;
    let block = |index| {
        let vb = vb.pp(format!("block.{index}"));
        let base = match has_variables {
            true => candle_nn::linear_no_bias(WIDE, WIDE, vb.pp("base"))?,
            false => Linear::new(Tensor::ones((WIDE, WIDE), DType::F32, vb.device())?, None),
        };
        Ok([
            base,
            candle_nn::linear_no_bias(WIDE, 4, vb.pp("a"))?,
            candle_nn::linear_no_bias(4, WIDE, vb.pp("b"))?,
        ])
    };
    let (blocks, device) = (
        (0..10).map(block).collect::<Result<Vec<_>>>()?,
        vb.device().clone(),
    );
    Ok(Box::new(move |batch, _| {
        let layer = |x: Tensor, [base, a, b]: &[Linear; 3]| {
            (x.apply(base)? + x.apply(a)?.apply(b)?)?.tanh()
        };
        blocks
            .iter()
            .try_fold(Tensor::ones((batch, WIDE), DType::F32, &device)?, layer)?
            .sqr()?
            .mean_all()
    }))
}

/// `cut` is applied before the last layer.
fn mlp(
    vb: &VarBuilder<'static>,
    width: usize,
    cut: Option<fn(&Tensor) -> Tensor>,
    pause: Pause,
) -> Result<Model> {
    let layers = (0..5).map(|index| candle_nn::linear(width, width, vb.pp(format!("mlp.{index}"))));
    let (layers, device) = (layers.collect::<Result<Vec<_>>>()?, vb.device().clone());
    let head = candle_nn::linear(width, 1, vb.pp("head"))?;
    Ok(Box::new(move |batch, _| {
        let mut x = Tensor::ones((batch, width), DType::F32, &device)?;
        for layer in &layers {
            x = x.apply(layer)?.relu()?;
        }
        clock::sleep(pause.0);
        x = cut.map_or(x.clone(), |cut| cut(&x));
        x.apply(&head)?.sqr()?.mean_all()
    }))
}
