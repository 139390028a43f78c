//! Training comes out the same with the meter as in a program that has never heard of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_meter::{
    Detail, Dropout, InstrumentedT, Meter, Metered, Recompute, RecomputeT, Summary,
};
use candle_meter_tests::allocations::stack_bytes_in;
use candle_meter_tests::elements;
use candle_nn::{AdamW, BatchNormConfig, Init, Optimizer, SGD, VarBuilder, VarMap, func_t};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::support::{Bench, alone, input, paths, seeded};

const WIDTH: usize = 4;

#[derive(Clone, Debug)]
enum Layer {
    Linear,
    Tanh,
    /// A leaky ReLU, made of a comparison and `where_cond`.
    Leaky,
    /// Swaps the halves of its input with `narrow` and `cat`.
    Swap,
    Dropout,
    BatchNorm {
        affine: bool,
    },
    /// Keeps a moving mean of its input, and subtracts it.
    Centre,
    Block(Wrapper, Vec<Layer>),
    /// Starts with a linear layer, so that its input has two gradients, whose order cannot matter.
    Residual(Vec<Layer>),
}

#[derive(Clone, Copy, Debug)]
enum Wrapper {
    Instrumented,
    Planned,
    Recomputed,
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    Sgd,
    AdamW,
    /// These four have a `backward_step` of their own.
    Clip,
    ScaleLoss,
    RateFromLoss,
    TwoPasses,
}

#[derive(Clone, Debug)]
struct Program {
    layers: Vec<Layer>,
    /// If not, its blocks have no wrappers, and the meter knows only the names of its variables.
    is_marked: bool,
    rule: Rule,
    /// For each step, how many batches it accumulates, and whether an evaluation follows.
    steps: Vec<(usize, bool)>,
    detail: Detail,
    memory: &'static str,
}

fn programs() -> impl Strategy<Value = Program> {
    use {Layer::*, Rule::*, Wrapper::*};
    let norm = |affine| BatchNorm { affine };
    let leaves = vec![
        Linear,
        Linear,
        Tanh,
        Leaky,
        Swap,
        Dropout,
        norm(true),
        norm(false),
        Centre,
    ];
    let layer = select(leaves).prop_recursive(3, 12, 3, |inner| {
        let (wrappers, body) = (vec![Instrumented, Planned, Recomputed], vec(inner, 1..4));
        prop_oneof![
            3 => (select(wrappers), body.clone()).prop_map(|(wrapper, body)| Block(wrapper, body)),
            1 => body.prop_map(Residual),
        ]
    });
    (
        vec(layer, 1..5),
        prop::bool::weighted(0.75),
        select(vec![Sgd, AdamW, Clip, ScaleLoss, RateFromLoss, TwoPasses]),
        vec((select(vec![1, 1, 2, 3]), any::<bool>()), 4..8),
        select(vec![Detail::Auto, Detail::All, Detail::Every(3)]),
        select(vec!["off", "all", "60%"]),
    )
        .prop_map(|(layers, is_marked, rule, steps, detail, memory)| Program {
            layers,
            is_marked,
            rule,
            steps,
            detail,
            memory,
        })
}

fn numbers(seed: usize, dims: &[usize]) -> Result<Tensor> {
    let count: usize = dims.iter().product();
    let values = (0..count).map(|index| ((seed * 131 + index * 7) as f32).sin());
    Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)
}

type Model = Arc<dyn ModuleT + Send + Sync>;

fn sequence(layers: &[Layer], vb: VarBuilder, has_wrappers: bool) -> Result<Model> {
    let built = layers.iter().enumerate();
    let built = built.map(|(index, layer)| build(layer, vb.pp(index), has_wrappers));
    let layers = built.collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(func_t(move |x, train| {
        (layers.iter()).try_fold(x.clone(), |x, layer| layer.forward_t(&x, train))
    })))
}

fn build(layer: &Layer, vb: VarBuilder, has_wrappers: bool) -> Result<Model> {
    Ok(match *layer {
        Layer::Linear => Arc::new(candle_nn::linear(WIDTH, WIDTH, vb)?),
        Layer::Tanh => Arc::new(candle_nn::func(Tensor::tanh)),
        Layer::Leaky => Arc::new(candle_nn::func(|x| x.gt(0.)?.where_cond(x, &(x * 0.1)?))),
        Layer::Swap => Arc::new(candle_nn::func(|x| x.roll(WIDTH as i32 / 2, 1))),
        Layer::Dropout => Arc::new(Dropout::seeded(0.25, vb.prefix().len() as u64)),
        Layer::BatchNorm { affine } => {
            let config = BatchNormConfig {
                affine,
                ..BatchNormConfig::default()
            };
            Arc::new(candle_nn::batch_norm(WIDTH, config, vb)?)
        }
        Layer::Centre => {
            let mean = Var::from_tensor(&vb.get_with_hints(WIDTH, "running", Init::Const(0.))?)?;
            Arc::new(func_t(move |x, train| {
                if train {
                    mean.set(&((mean.as_tensor() + x.mean(0)?)? * 0.5)?)?;
                }
                x.broadcast_sub(&mean.as_detached_tensor().copy()?)
            }))
        }
        Layer::Residual(ref body) => {
            let body = sequence(&[&[Layer::Linear], &body[..]].concat(), vb, has_wrappers)?;
            Arc::new(func_t(move |x, train| x + body.forward_t(x, train)?))
        }
        Layer::Block(wrapper, ref body) => {
            let body = sequence(body, vb, has_wrappers)?;
            let body = func_t(move |x, train| body.forward_t(x, train));
            match wrapper {
                _ if !has_wrappers => Arc::new(body),
                Wrapper::Instrumented => Arc::new(InstrumentedT::new("block", body)),
                Wrapper::Planned => Arc::new(RecomputeT::new("block", body)),
                Wrapper::Recomputed => Arc::new(RecomputeT::new("block", body).always()),
            }
        }
    })
}

/// SGD, with a rule of its own in `backward_step`.
struct Custom(SGD, Vec<Var>, Rule);

impl Optimizer for Custom {
    type Config = Rule;

    fn new(vars: Vec<Var>, rule: Rule) -> Result<Self> {
        Ok(Self(SGD::new(vars.clone(), 0.05)?, vars, rule))
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        self.0.step(gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.0.set_learning_rate(rate);
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let scale = if let Rule::ScaleLoss = self.2 {
            1000.
        } else {
            1.
        };
        let mut gradients = (loss * scale)?.backward()?;
        match self.2 {
            Rule::RateFromLoss => self.set_learning_rate(0.05 / (1. + elements(loss)?[0])),
            Rule::TwoPasses => gradients.extend(loss.sqr()?.backward()?)?,
            _ => {}
        }
        for variable in &self.1 {
            if let Some(gradient) = gradients.get(variable) {
                gradients.insert(variable, (gradient / scale)?.clamp(-0.1f32, 0.1f32)?);
            }
        }
        self.step(&gradients)
    }
}

type Bits = BTreeMap<String, Vec<u64>>;

fn bits(vars: &VarMap) -> Bits {
    let of = |variable| elements(variable).unwrap().into_iter().map(f64::to_bits);
    let variables = vars.data().lock().unwrap();
    (variables
        .iter()
        .map(|(name, variable)| (name.clone(), of(variable).collect())))
    .collect()
}

impl Program {
    /// Every weight and running statistic, before and after, and the meter's summary.
    fn run(&self, is_metered: bool) -> Result<([Bits; 2], Option<Summary>)> {
        let bench = Bench::new();
        let layers = [&self.layers[..], &[Layer::Linear]].concat();
        let model = sequence(&layers, bench.vb(), is_metered && self.is_marked)?;
        for (seed, name) in bits(&bench.vars).keys().enumerate() {
            let variable = &bench.vars.data().lock().unwrap()[name];
            if !name.contains("running") {
                variable.set(&numbers(seed, variable.dims())?)?;
            }
        }
        let before = bits(&bench.vars);
        let builder = bench.builder().detail(self.detail).memory(self.memory);
        let meter = is_metered.then(|| builder.start()).transpose()?;
        let setup = (&model, &bench.vars, meter.as_ref());
        match self.rule {
            Rule::Sgd => self.train_with::<SGD>(setup, 0.05),
            Rule::AdamW => self.train_with::<AdamW>(setup, Default::default()),
            rule => self.train_with::<Custom>(setup, rule),
        }?;
        let summary = meter.map(Meter::finish).transpose()?;
        Ok(([before, bits(&bench.vars)], summary))
    }

    fn train_with<O: Optimizer>(
        &self,
        (model, vars, meter): (&Model, &VarMap, Option<&Meter>),
        config: O::Config,
    ) -> Result<()> {
        match meter {
            Some(_) => self.train(model, Metered::<O>::new(vars.all_vars(), config)?, meter),
            None => self.train(model, O::new(vars.all_vars(), config)?, None),
        }
    }

    fn train(
        &self,
        model: &Model,
        mut optimizer: impl Optimizer,
        meter: Option<&Meter>,
    ) -> Result<()> {
        let backward = meter.map_or(Tensor::backward as fn(&Tensor) -> _, |_| {
            candle_meter::backward
        });
        let mut batches = 0..;
        let mut loss = |train| {
            let batch = numbers(batches.next().unwrap(), &[5, WIDTH])?;
            model.forward_t(&batch, train)?.tanh()?.sqr()?.mean_all()
        };
        for &(accumulated, evaluates) in &self.steps {
            let step = meter.map(Meter::step);
            if accumulated == 1 {
                optimizer.backward_step(&loss(true)?)?;
            } else {
                let mut sum = GradStore::default();
                for _ in 0..accumulated {
                    sum.extend(backward(&loss(true)?)?)?;
                }
                optimizer.step(&sum)?;
            }
            drop(step);
            if evaluates {
                let _phase = meter.map(|meter| meter.phase("validation"));
                loss(false)?;
            }
        }
        Ok(())
    }
}

#[test]
fn random_models_and_loops_end_with_the_same_weights_and_statistics() {
    // The memory setting holds for the whole process.
    alone(|| {
        let probed = RefCell::new(BTreeSet::new());
        let outcome = TestRunner::new(seeded(200)).run(&programs(), |program| {
            let ([before, plain], _) = program.run(false)?;
            let ([_, metered], summary) = program.run(true)?;
            let training = summary.unwrap().training;
            prop_assert_eq!(training.steps, program.steps.len() as u64);
            if !paths(&training.layers).is_empty() {
                let timed = training
                    .operators
                    .into_iter()
                    .filter(|row| row.backward_ms > 0.0);
                probed
                    .borrow_mut()
                    .extend(timed.map(|row| (program.is_marked, row.op)));
            }
            prop_assert_ne!(&plain, &before);
            prop_assert!(
                plain
                    .values()
                    .flatten()
                    .all(|&bits| f64::from_bits(bits).is_finite())
            );
            prop_assert_eq!(metered, plain);
            Ok(())
        });
        outcome.unwrap();
        // Without probes on these, the programs would prove nothing about them.
        let was_probed = |is_marked, op: &str| probed.borrow().contains(&(is_marked, op.into()));
        for op in ["matmul", "where_cond", "cat"] {
            assert!(was_probed(true, op) && was_probed(false, op), "{op}");
        }
        assert!(was_probed(true, "(recompute)"));
    });
}

#[test]
fn an_optimizer_that_clips_in_its_own_backward_step_still_does() -> Result<()> {
    let (bench, weight) = (Bench::new(), Var::new(3f32, &Device::Cpu)?);
    let meter = bench.meter();
    let mut optimizer = Metered::<Custom>::new(vec![weight.clone()], Rule::Clip)?;
    for _ in 0..10 {
        let _step = meter.step();
        optimizer.backward_step(&candle_meter::layer("steep", || weight.sqr()? * 50.)?)?;
    }
    let weight = weight.to_dtype(DType::F64)?.to_scalar::<f64>()?;
    assert!((weight - (3. - 10. * 0.05 * 0.1)).abs() < 1e-5, "{weight}");
    assert!(meter.finish()?.layer("steep").unwrap().backward_ms > Some(0.0));
    Ok(())
}

/// The stack that a step takes on a chain of 500 blocks, from its first tensor until all are freed.
fn stack_of_a_deep_step(wrapper: Option<Wrapper>, is_metered: bool) -> Result<usize> {
    let bench = Bench::new();
    let block = |index: usize| -> Box<dyn Module> {
        let linear = bench.linear(&format!("blocks.{index}"));
        let body = candle_nn::func(move |x| {
            let x = linear.forward(x)?.tanh()?.roll(2, 1)?;
            x.gt(0.)?.where_cond(&x, &x.neg()?)
        });
        match wrapper {
            None => Box::new(body),
            Some(Wrapper::Instrumented) => Box::new(candle_meter::Instrumented::new("block", body)),
            Some(Wrapper::Planned) => Box::new(Recompute::new("block", body)),
            Some(Wrapper::Recomputed) => Box::new(Recompute::new("block", body).always()),
        }
    };
    let blocks: Vec<_> = (0..500).map(block).collect();
    let meter = is_metered.then(|| bench.meter());
    let step = || {
        let _step = meter.as_ref().map(Meter::step);
        let loss = blocks
            .iter()
            .try_fold(input(), |x, block| block.forward(&x))?;
        match meter {
            Some(_) => candle_meter::backward(&loss),
            None => loss.backward(),
        }
    };
    let bytes = stack_bytes_in(|| drop(step().unwrap()));
    if let Some(meter) = meter {
        assert_eq!(
            meter.finish()?.training.operator("cat").unwrap().calls,
            500.0
        );
    }
    Ok(bytes)
}

#[test]
fn a_deep_graph_needs_no_more_stack_for_its_depth() {
    /// The meter's own frames, and a tree of probes that is a few levels high.
    const FIXED_BYTES: usize = 16 << 10;
    let compare = || {
        use Wrapper::*;
        let plain = stack_of_a_deep_step(None, false).unwrap();
        assert!(plain > 20 * FIXED_BYTES, "{plain} bytes is not deep");
        for wrapper in [None, Some(Instrumented), Some(Planned), Some(Recomputed)] {
            let metered = stack_of_a_deep_step(wrapper, true).unwrap();
            assert!(
                metered <= plain + FIXED_BYTES,
                "{wrapper:?}: {metered} bytes, not {plain}"
            );
        }
    };
    alone(|| {
        let thread = std::thread::Builder::new().stack_size(64 << 20);
        thread.spawn(compare).unwrap().join().unwrap();
    });
}
