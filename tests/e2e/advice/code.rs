//! The advice that changes a model's code.

use advice_benchmark::{Case, Size, cases};
use candle_core::Tensor;

use super::{Recording, SLOW_MS, case, codes, find, layers};
use crate::support::assert_close;

/// Each rule, a case that has its pattern, and the operator that the pattern makes slow.
const RULES: [(&str, &str, &str); 15] = [
    ("broadcast-bias", "bert", "broadcast"),
    ("channel-bias", "convnet", "broadcast"),
    ("batched-weight", "batched", "broadcast"),
    ("transposed-weight", "lstm", "transpose"),
    ("frozen-variables", "frozen", "transpose"),
    ("constant-weight", "constant", "matmul"),
    ("needless-copy", "copies", "copy"),
    ("round-trip", "copies", "to_dtype"),
    ("gelu", "gpt", "gelu"),
    ("gelu-erf", "bert", "gelu_erf"),
    ("small-power", "powers", "powf"),
    ("softmax", "softmax", "div"),
    ("log-softmax", "vocabulary", "max"),
    ("conv2d", "convnet", "conv2d"),
    ("optimizer", "mlp", "optimizer"),
];

fn small(case: Case) -> Case {
    Case {
        size: Size {
            batch: 2,
            ..case.size
        },
        ..case
    }
}

#[test]
fn each_rule_finds_its_pattern_and_is_quiet_once_followed_or_if_that_is_fast() {
    for (code, name, slow) in RULES {
        let (plain, followed) = (
            Recording::of(small(case(name)), &[]),
            Recording::of(small(case(name)), &[code]),
        );
        let summary = plain.summary(slow, |_| (), |_| ());
        let saving = find(&summary, code).and_then(|advice| advice.saving_percent);
        assert!(
            saving > Some(5.0) && saving < Some(SLOW_MS as f64 + 1e-6),
            "{code}: {:?}",
            summary.advice
        );
        assert_eq!(find(&followed.summary(slow, |_| (), |_| ()), code), None);
        assert_eq!(codes(&plain.summary("nothing", |_| (), |_| ())), [""; 0]);
    }
}

#[test]
fn the_copies_that_attention_needs_and_the_norms_divisions_get_no_advice() {
    let bert = Recording::of(small(case("bert")), &["softmax"]);
    for slow in ["copy", "div", "matmul"] {
        assert_eq!(
            codes(&bert.summary(slow, |_| (), |_| ())),
            [""; 0],
            "{slow}"
        );
    }
}

#[test]
fn advice_names_its_layer_and_leads_the_verdict_with_figures_from_the_tables() {
    let summary = Recording::of(small(case("mlp")), &[]).summary("transpose", |_| (), |_| ());
    assert_eq!(
        (codes(&summary), summary.advice[0].layer.as_deref()),
        (vec!["transposed-weight"], Some("fc1"))
    );
    assert_close(summary.advice[0].saving_percent, SLOW_MS as f64, 1e-6);
    assert!(
        summary
            .verdict
            .starts_with("About 60% of the time can be saved"),
        "{}",
        summary.verdict
    );

    let report = summary.to_string();
    let tables: Vec<_> = report
        .split_once("\n\n")
        .unwrap()
        .1
        .split_whitespace()
        .collect();
    let figures: Vec<_> = summary
        .verdict
        .split_whitespace()
        .filter(|word| word.starts_with(char::is_numeric))
        .collect();
    assert!(
        figures.len() == 4 && figures.iter().all(|figure| tables.contains(figure)),
        "{report}"
    );
}

#[test]
fn following_all_advice_changes_no_gradient_and_no_later_loss() {
    for case in cases().into_iter().map(small) {
        let [(plain, plain_loss), (changed, changed_loss)] =
            [&[][..], &RULES.map(|(code, ..)| code)].map(|changes| {
                let layers = layers(changes);
                let (loss, mut update) =
                    (case.build(&layers).unwrap().0, layers.optimizer().unwrap());
                let store = loss().unwrap().backward().unwrap();
                let variables = layers.variables.data().lock().unwrap().clone();
                let gradients = variables
                    .into_iter()
                    .map(|(name, own)| (name, store.get(&own).unwrap().clone()));
                let gradients: std::collections::HashMap<_, _> = gradients.collect();
                (0..3).for_each(|_| update(&loss().unwrap()).unwrap());
                (
                    gradients,
                    f64::from(loss().unwrap().to_scalar::<f32>().unwrap()),
                )
            });
        let norm = |x: &Tensor| {
            x.sqr()
                .unwrap()
                .sum_all()
                .unwrap()
                .to_scalar::<f32>()
                .unwrap()
                .sqrt()
        };
        for (name, gradient) in changed {
            let layouts = [Some(gradient.clone()), gradient.t().ok()];
            let errors = layouts
                .into_iter()
                .flatten()
                .filter_map(|own| (own - &plain[&name]).ok());
            let error = errors.map(|error| norm(&error)).reduce(f32::min).unwrap();
            assert!(
                error < 1e-3 * norm(&plain[&name]) + 1e-6,
                "{} {name}: {error}",
                case.name
            );
        }
        assert_close(Some(changed_loss), plain_loss, 2e-3);
    }
}

#[test]
fn a_transposed_weight_starts_at_the_scale_of_a_linear_layers() {
    let bench = crate::support::Bench::new();
    let usual = candle_nn::linear(16, 4000, bench.vb().pp("usual")).unwrap();
    let transposed = advice_benchmark::TRANSPOSED_WEIGHT(16, 4000, bench.vb()).unwrap();
    let variance = |x: &Tensor| {
        f64::from(
            x.sqr()
                .unwrap()
                .mean_all()
                .unwrap()
                .to_scalar::<f32>()
                .unwrap(),
        )
    };
    assert_close(Some(variance(&transposed)), variance(usual.weight()), 0.1);
}
