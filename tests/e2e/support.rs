use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var};
use candle_meter::summary::LayerSummary;
use candle_meter::{Detail, Meter, MeterBuilder, Summary};
use candle_meter_record::{Record, RunReader, Step, find_run_files};
use candle_nn::{Linear, VarBuilder, VarMap};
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

    /// Quiet, with every step detailed and none of them warm-up.
    pub(crate) fn builder(&self) -> MeterBuilder {
        let builder = Meter::builder("test").dir(self.dir.path()).vars(&self.vars);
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
        let mut steps = Vec::new();
        let mut keep = |record: &Record| {
            if let Record::Step(step) = record {
                steps.push(step.clone());
            }
        };
        let file = &find_run_files(self.dir.path()).unwrap()[0];
        RunReader::open(file).unwrap().replay(&mut keep).unwrap();
        steps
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
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return test();
    }
    let mut process = Command::new(std::env::current_exe().unwrap());
    let output = process
        .args(["--exact", std::thread::current().name().unwrap()])
        .env("TEST_IS_ALONE", "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
}

/// Takes 32 bytes.
pub(crate) fn input() -> Tensor {
    Tensor::ones((2, 4), DType::F32, &Device::Cpu).unwrap()
}

pub(crate) fn variable() -> Var {
    Var::from_tensor(&input()).unwrap()
}

pub(crate) fn nap(millis: u64) {
    sleep(Duration::from_millis(millis));
}

/// Gives up after a minute, which only a hang takes.
#[track_caller]
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came");
        nap(2);
    }
}

#[track_caller]
pub(crate) fn assert_close(found: Option<f64>, truth: f64, tolerance: f64) {
    let is_close = found.is_some_and(|found| (found - truth).abs() <= tolerance * truth.abs());
    assert!(is_close, "{found:?} is not {truth}");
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

/// The findings' codes. Tests share a process, so one's layers may be strays to another's meter,
/// and one may slow another down, take memory, or ask for spans.
pub(crate) fn warnings(summary: &Summary) -> Vec<&str> {
    let codes = summary.findings.iter().map(|finding| &*finding.code);
    codes
        .filter(|code| {
            ![
                "stray-layers",
                "slowdown",
                "input-bound",
                "graph-growth",
                "no-spans",
            ]
            .contains(code)
        })
        .collect()
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
