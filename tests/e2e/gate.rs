//! The gate on real runs: inferred layers, the operators that it names, and older baselines.

use std::time::Duration;

use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
use candle_meter::layer;
use candle_meter_trials::Trial;
use candle_meter_trials::gate::{self, Baseline, Limits, Outcome, Rules, Verdict, formats};

use crate::support::{Bench, alone, input, nap, on_manual_clock};

/// What release 0.1 wrote for [`mlp`] with a `relu`, with no marks and inside a marked block.
const UNMARKED_0_1: &str = r#"
{"path":"(unowned)","kind":"reserved","parameters":40,"nodes":10,"activation_bytes":164}"#;
const IN_BLOCK_0_1: &str = r#"
{"path":"(unowned)","kind":"reserved","parameters":0,"nodes":1,"activation_bytes":4},
{"path":"mlp","kind":"block","parameters":40,"nodes":9,"activation_bytes":160}"#;
/// The same with a `detach`, where it named the block after its last layer.
const CUT_0_1: &str = r#"
{"path":"(unowned)","kind":"reserved","parameters":0,"nodes":1,"activation_bytes":4},
{"path":"mlp.fc2","kind":"block","parameters":20,"nodes":4,"activation_bytes":64}"#;

type Activation = fn(&Tensor) -> Result<Tensor>;

/// A run of two linear layers, with one activation between them and one after them.
fn mlp(is_marked: bool, [between, after]: [Activation; 2]) -> Trial {
    let (bench, x) = (Bench::new(), input());
    let [fc1, fc2] = ["mlp.fc1", "mlp.fc2"].map(|name| bench.linear(name));
    let forward = || after(&between(&x.apply(&fc1)?)?.apply(&fc2)?);
    bench.train(|| match is_marked {
        true => layer("block", forward)?.sum_keepdim((0, 1)),
        false => forward()?.sum_keepdim((0, 1)),
    });
    Trial::read(bench.dir.path()).unwrap()
}

fn same(x: &Tensor) -> Result<Tensor> {
    Ok(x.clone())
}

fn cut(x: &Tensor) -> Result<Tensor> {
    Ok(x.detach())
}

fn from_file<T>(text: &str, read: impl Fn(&std::path::Path) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    read(file.path())
}

fn released(layers: &str) -> Baseline {
    let header = r#""format":"candle-meter baseline","format_version":1"#;
    let text = format!(r#"{{{header},"samples":null,"tokens":null,"layers":[{layers}]}}"#);
    from_file(&text, Baseline::read).unwrap()
}

fn stored(trial: &Trial) -> Baseline {
    from_file("", |path| {
        Baseline::of(trial).unwrap().write(path).unwrap();
        Baseline::read(path).unwrap()
    })
}

fn check(head: &Trial, baseline: &Baseline, rules: &str) -> Outcome {
    gate::check(
        head,
        Some(baseline),
        &from_file(rules, Rules::read).unwrap(),
    )
    .unwrap()
}

/// Each regression's layer, measure and operators.
fn found(outcome: &Outcome) -> Vec<String> {
    let describe = |change: &gate::Change| {
        let operators = change.operators.iter();
        let operators =
            operators.map(|operator| format!(", {} {:?}", operator.op, operator.status));
        format!(
            "{} {}{}",
            change.layer,
            change.measure,
            operators.collect::<String>()
        )
    };
    outcome.regressions.iter().map(describe).collect()
}

#[track_caller]
fn assert_silent(outcome: &Outcome) {
    let expected = "PASS: Nothing was found over its threshold or its budget (one run).\n";
    assert_eq!(formats::text(outcome), expected);
}

#[test]
fn a_released_baseline_passes_silently_and_still_catches_more_work_and_a_cut() {
    alone(|| {
        for (is_marked, layers, path) in [
            (false, UNMARKED_0_1, "(unowned)"),
            (true, IN_BLOCK_0_1, "mlp"),
        ] {
            let (baseline, head) = (released(layers), mlp(is_marked, [Tensor::relu, same]));
            assert_silent(&check(&head, &baseline, ""));
            assert_silent(&check(
                &head,
                &baseline,
                "[layers.'mlp.fc1']\nmax_nodes = 4",
            ));

            let larger = mlp(is_marked, [Tensor::relu, Tensor::tanh]);
            let expected = ["activation_bytes", "nodes"].map(|count| format!("{path} {count}"));
            assert_eq!(found(&check(&larger, &baseline, "")), expected);
            for rule in ["ignore = true", "count_threshold_percent = 25"] {
                let outcome = check(&larger, &baseline, &format!("[layers.'{path}']\n{rule}"));
                assert_eq!(outcome.verdict, Verdict::Pass);
            }
            let outcome = check(&mlp(is_marked, [cut, same]), &baseline, "");
            assert_eq!(found(&outcome), [format!("{path} parameters")]);
        }
    });
}

#[test]
fn a_block_that_was_named_after_its_last_layer_is_compared_as_renamed() {
    alone(|| {
        let baseline = released(CUT_0_1);
        let outcome = check(&mlp(true, [cut, same]), &baseline, "");
        assert_eq!(outcome.verdict, Verdict::Pass);
        let larger = check(&mlp(true, [cut, Tensor::tanh]), &baseline, "");
        assert_eq!(found(&larger), ["mlp activation_bytes", "mlp nodes"]);
        for outcome in [outcome, larger] {
            let [renamed] = &*outcome.renamed else {
                panic!("{outcome:?}")
            };
            assert_eq!((&*renamed.from, &*renamed.to), ("mlp.fc2", "mlp"));
            assert!(outcome.added.is_empty() && outcome.removed.is_empty());
        }
    });
}

#[test]
fn a_new_baseline_names_the_inferred_layer_and_the_operator() {
    alone(|| {
        for is_marked in [false, true] {
            let run = |between| mlp(is_marked, [between, same]);
            let baseline = stored(&run(Tensor::relu));
            assert_silent(&check(&run(Tensor::relu), &baseline, ""));

            let outcome = check(&run(|x| x.t()?.t()?.tanh()?.tanh()), &baseline, "");
            let expected = [
                "mlp activation_bytes, tanh New, relu Vanished",
                "mlp nodes, tanh New, transpose New, relu Vanished",
            ];
            assert_eq!(found(&outcome), expected);
            assert_eq!(
                found(&check(&run(cut), &baseline, "")),
                ["mlp.fc1 parameters"]
            );
        }
    });
}

#[test]
fn an_operator_that_raises_only_the_peak_is_a_regression_in_its_layer() {
    alone(|| {
        let [relu, gelu] =
            [Tensor::relu, Tensor::gelu_erf].map(|between| mlp(true, [between, same]));
        assert_eq!(found(&check(&gelu, &stored(&relu), "")), ["mlp peak_bytes"]);
        assert_eq!(found(&check(&relu, &stored(&gelu), "")), [""; 0]);
        for rule in ["ignore = true", "count_threshold_percent = 100"] {
            let outcome = check(&gelu, &stored(&relu), &format!("[layers.mlp]\n{rule}"));
            assert_eq!(outcome.verdict, Verdict::Pass);
        }
        let within = |size| {
            found(&check(
                &relu,
                &stored(&relu),
                &format!("[step]\nmax_peak_bytes = '{size}'"),
            ))
        };
        assert_eq!(
            (within("100 B"), within("1 GiB")),
            (vec!["(step) peak_bytes".into()], vec![])
        );
    });
}

#[test]
fn marking_or_unmarking_a_model_passes_its_baseline() {
    alone(|| {
        let [unmarked, marked] =
            [false, true].map(|is_marked| mlp(is_marked, [Tensor::relu, same]));
        for (base, head) in [(&unmarked, &marked), (&marked, &unmarked)] {
            assert_eq!(found(&check(head, &stored(base), "")), [""; 0]);
        }
    });
}

/// The identity, which takes these `[forward, backward]` milliseconds.
struct Slow(&'static str, [u64; 2]);

impl CustomOp1 for Slow {
    fn name(&self) -> &'static str {
        self.0
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        nap(self.1[0]);
        Ok((x.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        nap(self.1[1]);
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn a_slower_custom_operation_is_named_in_a_model_with_no_marks() {
    on_manual_clock(|| {
        let compare = |head: Activation| {
            let base: Activation = |x| {
                x.apply_op1(Slow("big", [30, 30]))?
                    .apply_op1(Slow("small", [10, 10]))
            };
            let after: Activation = |x| x.apply_op1(Slow("last", [20, 20]));
            let pair = [base, head].map(|between| mlp(false, [between, after]));
            let limits = Limits {
                pairs: 5,
                time: Duration::MAX,
            };
            let next_pair = || Ok((pair.clone(), Duration::ZERO));
            found(&gate::compare(&Rules::default(), limits, next_pair).unwrap())
        };
        assert_eq!(
            compare(|x| x
                .apply_op1(Slow("big", [30, 30]))?
                .apply_op1(Slow("small", [10, 30]))),
            ["mlp backward, small Changed", "(step) step, small Changed"]
        );
        assert_eq!(
            compare(|x| x
                .apply_op1(Slow("big", [30, 30]))?
                .apply_op1(Slow("other", [30, 10]))),
            [
                "mlp forward, other New, small Vanished",
                "(step) step, other New, small Vanished"
            ]
        );
    });
}
