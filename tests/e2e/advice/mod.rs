//! Advice. The graphs are real and the times are invented, so that no test depends on a machine's speed.

mod causes;
mod code;
mod settings;

use advice_benchmark::{Case, Layers, cases};
use candle_meter::Summary;
use candle_meter::summary::Advice;
use candle_meter_analysis::Summarizer;
use candle_meter_record::{
    CpuCosts, Host, LayerId, Nanos, Parts, Record, RecordSink, Run, Runtime, Step, ThreadTotals,
    ThreadUsage,
};

use crate::support::Bench;

const MS: u64 = 1_000_000;
/// Every step takes this long, and the operators that a test calls slow take this much of it.
const STEP_MS: u64 = 100;
const SLOW_MS: u64 = 60;

fn case(name: &str) -> Case {
    cases().into_iter().find(|case| case.name == name).unwrap()
}

fn layers(changes: &[&str]) -> Layers {
    Layers::new(changes.iter().map(|&code| code.to_owned()).collect())
}

struct Recording(Vec<Record>);

impl Recording {
    fn of(case: Case, changes: &[&str]) -> Self {
        let (layers, mut bench) = (layers(changes), Bench::new());
        let (training, evaluation) = case.build(&layers).unwrap();
        bench.vars = layers.variables.clone();
        let (mut update, meter) = (layers.optimizer().unwrap(), bench.meter());
        for _ in 0..2 {
            let step = meter.step();
            update(&training().unwrap()).unwrap();
            drop(step);
            if let Some(evaluation) = &evaluation {
                let (_phase, _step) = (meter.phase("evaluation"), meter.step());
                evaluation().unwrap();
            }
        }
        meter.finish().unwrap();
        Self(bench.stored(|record| Some(record)))
    }

    /// The run on two cores that are set up well. `slow` is an operator, or `optimizer`.
    fn summary(
        &self,
        slow: &str,
        header: impl Fn(&mut Run),
        totals: impl Fn(&mut Runtime),
    ) -> Summary {
        let mut summarizer = Summarizer::default();
        for mut record in self.0.iter().cloned() {
            match &mut record {
                Record::Run(run) => {
                    run.host = Host {
                        os: "linux".into(),
                        threads: 2,
                        allowed_cpus: Some(2.0),
                        ..Host::default()
                    };
                    run.host.variables.insert("RAYON_NUM_THREADS".into(), 2);
                    (run.build.allocator, run.build.candle_features) =
                        (Some("glibc".into()), Vec::new());
                    header(run);
                }
                Record::Step(step) if step.training => retime(step, slow),
                Record::Limits(limits) => limits.flops_per_s = Some(1e11),
                Record::Runtime(runtime) => {
                    runtime.training = steps_with(0, 0);
                    runtime.evaluation.usage = None;
                    runtime.is_off_main_thread = false;
                    runtime.costs = CpuCosts {
                        exp_ns: 3.0,
                        ..CpuCosts::default()
                    };
                    totals(runtime);
                }
                // The real ones depend on the real times.
                Record::Finding(finding) if finding.message != "added" => continue,
                _ => {}
            }
            summarizer.record(&record);
        }
        summarizer.summary()
    }
}

/// Ten steps, each with so many page faults and milliseconds of system time.
fn steps_with(page_faults: u64, system_ms: u64) -> ThreadTotals {
    let usage = ThreadUsage {
        page_faults: 10 * page_faults,
        system_ns: Nanos(10 * system_ms * MS),
    };
    ThreadTotals {
        steps: 10,
        duration_ns: Nanos(10 * STEP_MS * MS),
        usage: Some(usage),
    }
}

/// Divides [`SLOW_MS`] among the backward passes of the operator `slow`, by their bytes. All else takes no time.
fn retime(step: &mut Step, slow: &str) {
    let sums = &mut std::sync::Arc::make_mut(step.operators.as_mut().unwrap())
        .sums
        .by_layer;
    let bytes: f64 = sums
        .iter()
        .filter(|((_, op), _)| op == slow)
        .map(|(_, cost)| cost.bytes)
        .sum();
    let mut by_layer = std::collections::BTreeMap::<LayerId, Nanos>::new();
    for ((layer, op), cost) in sums {
        let share = if op == slow { cost.bytes / bytes } else { 0.0 };
        (cost.forward_ns, cost.backward_ns, cost.page_faults) = (
            Nanos::ZERO,
            Nanos((share * (SLOW_MS * MS) as f64) as u64),
            0,
        );
        *by_layer.entry(*layer).or_default() += cost.backward_ns;
    }
    let backward: Nanos = by_layer.values().copied().sum();
    for call in &mut step.calls {
        (call.own.forward_ns, call.own.backward_ns) = (
            Nanos::ZERO,
            Some(by_layer.remove(&call.layer).unwrap_or_default()),
        );
    }
    let optimizer = Nanos(if slow == "optimizer" { SLOW_MS * MS } else { 0 });
    step.parts = Parts {
        forward_ns: Some(Nanos::ZERO),
        backward_ns: Some(backward),
        optimizer_ns: Some(optimizer),
        other_ns: Nanos(STEP_MS * MS) - backward - optimizer,
        ..Parts::default()
    };
}

fn find<'a>(summary: &'a Summary, code: &str) -> Option<&'a Advice> {
    summary.advice.iter().find(|advice| advice.code == code)
}

fn codes(summary: &Summary) -> Vec<&str> {
    summary.advice.iter().map(|advice| &*advice.code).collect()
}
