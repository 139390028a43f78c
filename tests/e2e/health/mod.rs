//! Training that is silently broken, and training that only looks so.

mod broken;
mod check;
mod cuts;
mod healthy;
mod non_finite;
mod norms;
mod operators;
mod parts;
mod stock;

use candle_core::{DType, Device, Result, Tensor};
use candle_meter::summary::Finding;
use candle_meter::{Detail, GradientCheck, Meter, Metered, Summary, check_gradients};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder, VarMap};

use self::parts::random;
use crate::support::{Bench, on_manual_clock, paths};

const STEPS: usize = 24;

/// The loss of a step.
type Loss = Box<dyn FnMut(usize) -> Result<Tensor>>;
type Update = Box<dyn FnMut(&Tensor) -> Result<()>>;

/// A model, and how it is trained. With `true`, either follows the advice about its fault.
#[derive(Clone, Copy)]
struct Program {
    name: &'static str,
    model: fn(&VarBuilder<'static>, bool) -> Result<Loss>,
    optimizer: fn(&VarMap, bool) -> Result<Update>,
    /// The type of its weights, without and with the advice.
    dtypes: [DType; 2],
}

fn program(name: &'static str, model: fn(&VarBuilder<'static>, bool) -> Result<Loss>) -> Program {
    Program {
        name,
        model,
        optimizer: |vars, _| adamw(vars, ""),
        dtypes: [DType::F32; 2],
    }
}

/// It holds the variables whose names contain `part`.
fn adamw(vars: &VarMap, part: &str) -> Result<Update> {
    let mut all = vars.data().lock().unwrap().clone();
    all.retain(|name, _| name.contains(part));
    let params = ParamsAdamW {
        lr: 3e-3,
        ..Default::default()
    };
    update::<AdamW>(all.into_values().collect(), params)
}

fn update<O: Optimizer + 'static>(
    vars: Vec<candle_core::Var>,
    config: O::Config,
) -> Result<Update> {
    let mut optimizer = Metered::<O>::new(vars, config)?;
    Ok(Box::new(move |loss| optimizer.backward_step(loss)))
}

impl Program {
    /// candle's generator has no seed on a CPU, so the weights are drawn again.
    fn build(&self, bench: &Bench, is_fixed: bool) -> Loss {
        let vb = bench.vb().to_dtype(self.dtypes[usize::from(is_fixed)]);
        let loss = (self.model)(&vb, is_fixed).unwrap();
        for (name, variable) in bench.vars.data().lock().unwrap().iter() {
            let seed = name
                .bytes()
                .fold(0_u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
            let fan_in = (variable.elem_count() / variable.dims().first().unwrap_or(&1)) as f64;
            let values = match variable.rank() {
                // Like candle-nn's. The others stand for weights that were loaded.
                2.. if name.starts_with("new_") => {
                    random(variable.dims(), seed) * (2.0 / fan_in).sqrt()
                }
                2.. => random(variable.dims(), seed) / fan_in.sqrt(),
                _ if name.ends_with("bias") => random(variable.dims(), seed) * 0.1,
                _ => (random(variable.dims(), seed) * 0.1).and_then(|noise| noise + 1.0),
            };
            variable
                .set(&values.unwrap().to_dtype(variable.dtype()).unwrap())
                .unwrap();
        }
        loss
    }

    /// With default settings, and without `step.loss`.
    fn train(&self, is_fixed: bool) -> Summary {
        let bench = Bench::new();
        let mut loss = self.build(&bench, is_fixed);
        let mut update = (self.optimizer)(&bench.vars, is_fixed).unwrap();
        let meter: Meter = bench
            .builder()
            .detail(Detail::Auto)
            .warmup_steps(3)
            .start()
            .unwrap();
        for index in 0..STEPS {
            let _step = meter.step();
            update(&loss(index).unwrap()).unwrap();
        }
        meter.finish().unwrap()
    }

    fn check(&self, is_fixed: bool) -> GradientCheck {
        let bench = Bench::new();
        let mut loss = self.build(&bench, is_fixed);
        check_gradients(&bench.vars, || loss(0)).unwrap()
    }
}

/// A program with a fault, and what should be said of it.
struct Broken {
    program: Program,
    code: &'static str,
    layer: Option<&'static str>,
    /// What the message says and, after a `!`, what it must not.
    words: &'static [&'static str],
    /// The layer that `check_gradients` names, if the gradients of the first step are wrong.
    last_wrong: Option<&'static str>,
}

fn broken(
    program: Program,
    code: &'static str,
    layer: &'static str,
    words: &'static [&'static str],
    last_wrong: &'static str,
) -> Broken {
    let [layer, last_wrong] =
        [layer, last_wrong].map(|name| Some(name).filter(|name| !name.is_empty()));
    Broken {
        program,
        code,
        layer,
        words,
        last_wrong,
    }
}

impl Broken {
    fn is_described_by(&self, finding: &Finding) -> bool {
        let says = |words: &&str| match words.strip_prefix('!') {
            Some(words) => !finding.message.contains(words),
            None => finding.message.contains(words),
        };
        finding.layer.as_deref() == self.layer && self.words.iter().all(says)
    }

    /// What the meter and the check get wrong about it.
    fn mistakes(&self) -> Vec<String> {
        let (name, mut mistakes) = (self.program.name, Vec::new());
        let summary = self.program.train(false);
        let is_in_table = self
            .layer
            .is_none_or(|layer| summary.layer(layer).is_some());
        if !(is_in_table
            && summary
                .finding(self.code)
                .is_some_and(|finding| self.is_described_by(finding)))
        {
            mistakes.push(format!(
                "{name}: {:?} with {:?}",
                summary.findings,
                paths(&summary.training.layers)
            ));
        }
        if self.last_wrong.is_some() {
            let check = self.program.check(false);
            mistakes.extend((check.layer() != self.last_wrong).then(|| format!("{name}: {check}")));
        }
        mistakes
    }
}

fn false_alarms(program: &Program, has_true_gradients: bool) -> Vec<String> {
    let (name, summary) = (program.name, program.train(true));
    let findings = summary
        .findings
        .iter()
        .map(|finding| format!("{name}: {finding}"));
    let check = has_true_gradients
        .then(|| program.check(true))
        .filter(|check| !check.passed());
    findings
        .chain(check.map(|check| format!("{name}: {check}")))
        .collect()
}

#[track_caller]
fn assert_none(mistakes: impl Iterator<Item = String>) {
    let all: Vec<_> = mistakes.collect();
    assert!(all.is_empty(), "{}", all.join("\n"));
}

#[test]
fn each_broken_program_is_caught_at_its_layer() {
    on_manual_clock(|| assert_none(broken::all().iter().flat_map(Broken::mistakes)));
}

#[test]
fn each_stock_model_with_fused_operations_is_caught() {
    on_manual_clock(|| assert_none(stock::broken().iter().flat_map(Broken::mistakes)));
}

#[test]
fn following_the_advice_ends_the_finding_and_passes_the_check() {
    // A straight-through gradient is on purpose not that of the loss.
    let alarms = |broken: &Broken| false_alarms(&broken.program, broken.program.name != "rounding");
    on_manual_clock(|| assert_none(broken::all().iter().flat_map(alarms)));
}

#[test]
fn no_healthy_program_has_a_finding() {
    let all = || healthy::all().into_iter().chain(stock::healthy());
    on_manual_clock(|| {
        assert_none(all().flat_map(|(program, is_exact)| false_alarms(&program, is_exact)))
    });
}

fn tokens() -> Tensor {
    Tensor::new(&[[1u32, 2, 3, 4, 5], [9, 7, 3, 8, 1]], &Device::Cpu).unwrap()
}
