//! The origin of NaN in loops other than those of the collection.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_meter::{Detail, Summary, backward, layer};
use candle_nn::{Optimizer, SGD};

use super::parts::{Identity, batch, error, linears};
use super::{Update, update};
use crate::support::Bench;

/// `between` is in a marked layer, and gets whether it is the step that should fail.
fn train(
    optimizer: fn(Vec<Var>) -> Result<Update>,
    between: fn(Tensor, bool) -> Result<Tensor>,
) -> Summary {
    let bench = Bench::new();
    let [stem, head] = linears(&bench.vb(), ["stem", "head"]);
    let mut update = optimizer(bench.vars.all_vars()).unwrap();
    let meter = bench.builder().detail(Detail::Every(1000)).start().unwrap();
    for index in 0..10 {
        let _step = meter.step();
        let x = layer("between", || {
            between(batch(index).apply(&stem)?, index == 7)
        })
        .unwrap();
        update(&error(&x.apply(&head).unwrap()).unwrap()).unwrap();
    }
    meter.finish().unwrap()
}

fn sgd(variables: Vec<Var>) -> Result<Update> {
    update::<SGD>(variables, 0.01)
}

fn overflow(x: Tensor, fails: bool) -> Result<Tensor> {
    ((x * if fails { 1e3 } else { 1.0 })?.exp()? + 1.0)?.recip()
}

#[track_caller]
fn assert_found(summary: &Summary, code: &str, step: u64, words: &str) {
    let finding = summary.finding(code).unwrap();
    assert!(
        finding.step == Some(step) && finding.message.contains(words),
        "{finding:?}"
    );
    assert!(summary.layer(finding.layer.as_ref().unwrap()).is_some());
}

#[test]
fn the_loss_of_the_next_step_points_back_to_the_gradient() {
    let summary = train(sgd, overflow);
    assert_found(&summary, "non-finite-loss", 8, "At step 7");
    assert!(summary.verdict.contains("(non-finite-gradient)"));
}

#[test]
fn the_operator_is_found_behind_any_optimizer() {
    struct Own(SGD);
    impl Optimizer for Own {
        type Config = f64;
        fn new(variables: Vec<Var>, rate: f64) -> Result<Self> {
            SGD::new(variables, rate).map(Self)
        }
        fn step(&mut self, gradients: &GradStore) -> Result<()> {
            self.0.step(gradients)
        }
        fn learning_rate(&self) -> f64 {
            self.0.learning_rate()
        }
        fn set_learning_rate(&mut self, _: f64) {}
    }
    let unmetered = |variables| -> Result<Update> {
        let mut optimizer = SGD::new(variables, 0.01)?;
        Ok(Box::new(move |loss| optimizer.step(&backward(loss)?)))
    };
    for summary in [
        train(|variables| update::<Own>(variables, 0.01), overflow),
        train(unmetered, overflow),
    ] {
        assert_found(
            &summary,
            "non-finite-gradient",
            7,
            "the backward pass of `exp` made NaN",
        );
    }
}

#[test]
fn a_custom_operation_is_blamed_only_if_no_other_is_at_fault() {
    let faulty = |x: Tensor, fails| match fails {
        true => x.apply_op1(Identity(|gradient| gradient * f64::NAN)),
        false => x.apply_op1(Identity(|gradient| Ok(gradient.clone()))),
    };
    assert_found(&train(sgd, faulty), "non-finite-gradient", 7, "`mine`");
    let innocent =
        |x, fails| overflow(x, fails)?.apply_op1(Identity(|gradient| Ok(gradient.clone())));
    assert_found(&train(sgd, innocent), "non-finite-gradient", 7, "`exp`");
}

#[test]
fn a_missing_value_in_the_data_is_said_to_come_from_outside() {
    let summary = train(sgd, |x, fails| {
        x + (batch(0) * if fails { f64::NAN } else { 1.0 })?
    });
    assert_found(&summary, "non-finite-loss", 7, "NaN came into `add`");
    assert!(summary.finding("non-finite-gradient").is_none());
}
