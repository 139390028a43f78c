use std::process::Command;
use std::time::{Duration, Instant};

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var};
use candle_meter::summary::LayerSummary;
use candle_meter::{Detail, Meter, MeterBuilder, Metered, Summary};
use candle_meter_record::{Graph, Record, RunReader, Step, clock, find_run_files};
use candle_meter_tests::manual_clock;
use candle_nn::{Linear, Optimizer, VarBuilder, VarMap};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;
use tracing_subscriber::prelude::*;

/// A folder for one run, and the variables of its model.
pub(crate) struct Bench {
    pub(crate) dir: TempDir,
    pub(crate) vars: VarMap,
}

impl Bench {
    pub(crate) fn new() -> Self {
        Self {
            dir: tempfile::tempdir().unwrap(),
            vars: VarMap::new(),
        }
    }

    /// Quiet, with every step detailed and none of them warm-up. It leaves out the machine's RAPL
    /// counters, which would not keep to a manual clock.
    pub(crate) fn builder(&self) -> MeterBuilder {
        let builder = Meter::builder("test").dir(self.dir.path()).vars(&self.vars);
        let builder = builder.powercap_dir("absent");
        builder.quiet(true).detail(Detail::All).warmup_steps(0)
    }

    pub(crate) fn meter(&self) -> Meter {
        self.builder().start().unwrap()
    }

    pub(crate) fn vb(&self) -> VarBuilder<'static> {
        VarBuilder::from_varmap(&self.vars, DType::F32, &Device::Cpu)
    }

    /// Has 20 parameters.
    pub(crate) fn linear(&self, name: &str) -> Linear {
        candle_nn::linear(4, 4, self.vb().pp(name)).unwrap()
    }

    /// The summary of two steps that take `loss` backward.
    pub(crate) fn train(&self, mut loss: impl FnMut() -> Result<Tensor>) -> Summary {
        let meter = self.meter();
        for _ in 0..2 {
            let _step = meter.step();
            candle_meter::backward(&loss().unwrap()).unwrap();
        }
        meter.finish().unwrap()
    }

    pub(crate) fn stored_steps(&self) -> Vec<Step> {
        self.stored(|record| match record {
            Record::Step(step) => Some(step),
            _ => None,
        })
    }

    pub(crate) fn stored_graphs(&self) -> Vec<Graph> {
        self.stored(|record| match record {
            Record::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    pub(crate) fn stored<T: Clone>(&self, pick: impl Fn(&Record) -> Option<&T>) -> Vec<T> {
        let mut picked = Vec::new();
        let mut keep = |record: &Record| picked.extend(pick(record).cloned());
        let file = &find_run_files(self.dir.path()).unwrap()[0];
        RunReader::open(file).unwrap().replay(&mut keep).unwrap();
        picked
    }
}

/// Runs `body` with its spans as layers.
pub(crate) fn with_spans<T>(body: impl FnOnce() -> T) -> T {
    let subscriber = tracing_subscriber::registry().with(candle_meter::tracing_layer());
    tracing::subscriber::with_default(subscriber, body)
}

/// Runs the calling test in a process of its own, where no other test makes tensors, takes
/// memory or sets up a subscriber.
pub(crate) fn alone(test: impl FnOnce()) {
    alone_with(&[], test);
}

/// [`alone`], with these environment variables.
pub(crate) fn alone_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return test();
    }
    let mut process = Command::new(std::env::current_exe().unwrap());
    let output = process
        .args(["--exact", std::thread::current().name().unwrap()])
        .env("TEST_IS_ALONE", "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("ok. 1 passed"), "{said}{errors}");
}

/// [`alone`], for a test that returns a `Result`.
pub(crate) fn try_alone<E>(
    test: impl FnOnce() -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let mut outcome = Ok(());
    alone(|| outcome = test());
    outcome
}

/// Runs the calling test [`alone`], on a clock that only [`nap`] and the meter's own waits move.
/// All else takes no time. A nap returns when the meter's threads have done all that fell due in it.
pub(crate) fn on_manual_clock(test: impl FnOnce()) {
    alone(|| {
        manual_clock::install();
        test();
    });
}

/// [`on_manual_clock`], for a test that returns a `Result`.
pub(crate) fn try_on_manual_clock<E>(
    test: impl FnOnce() -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let mut outcome = Ok(());
    on_manual_clock(|| outcome = test());
    outcome
}

/// Takes 32 bytes.
pub(crate) fn input() -> Tensor {
    Tensor::ones((2, 4), DType::F32, &Device::Cpu).unwrap()
}

pub(crate) fn variable() -> Var {
    Var::from_tensor(&input()).unwrap()
}

/// Moves the manual clock, or else sleeps.
pub(crate) fn nap(millis: u64) {
    clock::sleep(Duration::from_millis(millis));
}

/// Naps until then. Gives up after a real minute, which only a hang takes.
#[track_caller]
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came");
        nap(2);
        // A manual clock must not race ahead of what happens in real time, as on a socket.
        std::thread::sleep(Duration::from_micros(500));
    }
}

#[track_caller]
pub(crate) fn assert_close(found: Option<f64>, truth: f64, tolerance: f64) {
    let is_close = found.is_some_and(|found| (found - truth).abs() <= tolerance * truth.abs());
    assert!(is_close, "{found:?} is not {truth}");
}

/// But for the rounding of floats.
#[track_caller]
pub(crate) fn assert_exact(found: impl Into<Option<f64>>, truth: f64) {
    assert_close(found.into(), truth, 1e-9);
}

/// The identity, with `action` run in its backward pass.
pub(crate) fn on_backward(x: &Tensor, action: impl Fn() + Send + Sync + 'static) -> Result<Tensor> {
    struct Hook<F>(F);
    impl<F: Fn()> CustomOp1 for Hook<F> {
        fn name(&self) -> &'static str {
            "hook"
        }
        fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }
        fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
            self.0();
            Ok(Some(gradient.clone()))
        }
    }
    x.apply_op1(Hook(action))
}

/// Its update takes so long, and changes nothing.
pub(crate) fn slow_optimizer(weight: &Var, millis: u64) -> impl Optimizer + use<> {
    struct Slow(u64);
    impl Optimizer for Slow {
        type Config = u64;
        fn new(_: Vec<Var>, millis: u64) -> Result<Self> {
            Ok(Self(millis))
        }
        fn step(&mut self, _: &GradStore) -> Result<()> {
            nap(self.0);
            Ok(())
        }
        fn learning_rate(&self) -> f64 {
            0.0
        }
        fn set_learning_rate(&mut self, _: f64) {}
    }
    Metered::<Slow>::new(vec![weight.clone()], millis).unwrap()
}

/// Each layer's path and calls, in order of first call.
pub(crate) fn calls(rows: &[LayerSummary]) -> Vec<(&str, f64)> {
    let layers = rows.iter().filter(|row| row.kind != "reserved");
    layers.map(|row| (&*row.path, row.calls)).collect()
}

pub(crate) fn paths(rows: &[LayerSummary]) -> Vec<&str> {
    calls(rows).into_iter().map(|(path, _)| path).collect()
}

#[track_caller]
pub(crate) fn row<'a>(summary: &'a Summary, path: &str) -> &'a LayerSummary {
    let missing = || panic!("no {path} in {:?}", paths(&summary.training.layers));
    summary.layer(path).unwrap_or_else(missing)
}

/// The codes of all the findings. A test that asserts on them runs [`alone`]: another test's layers
/// would be strays to its meter, and its memory and subscriber would show too. With four training
/// steps or more it runs [`on_manual_clock`], or a busy machine could make it `input-bound`.
pub(crate) fn warnings(summary: &Summary) -> Vec<&str> {
    let codes = summary.findings.iter().map(|finding| &*finding.code);
    codes.collect()
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
