//! [`check_gradients`], the exact test of a model's gradients.

mod differences;
mod progress;
mod report;
mod saved;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use self::differences::{Precision, Subject};
use self::progress::Progress;
pub use self::report::GradientCheck;
use self::report::{Checked, Outcome};
use self::saved::SavedVariables;
use crate::capture;
use crate::graph::{GraphSnapshot, Role, TensorOwners, is_statistic, tensor_id};
use crate::health::wrong_gradients;
use crate::recompute::{record_draws, replay_draws};

/// The loss is computed so many more times, to learn its noise.
const REPEATS: usize = 3;

/// Compares each variable's gradient with central differences of the `loss`, along random directions.
///
/// This finds any gradient that is wrong or missing, also behind an operation of your own. It needs
/// no running meter, and leaves all variables as they were, running statistics included.
///
/// `loss` must use the same batch each time, and runs about ten times for each variable, so keep that
/// batch small. [`Dropout`](crate::Dropout) repeats its masks. Turn any other dropout off.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_nn::{VarBuilder, VarMap, ops};
/// let varmap = VarMap::new();
/// let weights = VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu);
/// let dense = candle_nn::linear(4, 3, weights.pp("dense"))?;
/// let batch = Tensor::randn(0f32, 1., (8, 4), &Device::Cpu)?;
///
/// let slow = || ops::softmax(&batch.apply(&dense)?, 1)?.sqr()?.mean_all();
/// assert!(candle_meter::check_gradients(&varmap, slow)?.passed());
///
/// let fused = || ops::softmax_last_dim(&batch.apply(&dense)?)?.sqr()?.mean_all();
/// let check = candle_meter::check_gradients(&varmap, fused)?;
/// assert_eq!((check.passed(), check.layer()), (false, Some("dense")));
/// println!("{check}");
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of `loss` and of its backward pass, and if the loss is not finite or the map has no variable
/// that can train.
pub fn check_gradients(
    varmap: &VarMap,
    mut loss: impl FnMut() -> Result<Tensor>,
) -> Result<GradientCheck> {
    let _meter = capture::begin_overhead();
    let mut saved = SavedVariables::of(varmap)?;
    let (first, draws) = record_draws(&[], &mut loss);
    let first = first?;
    let store = first.backward()?;
    let (graph, _) = GraphSnapshot::take(&first, &TensorOwners::default(), &[]);
    let (value, loss_dtype) = (sum(&first)?, first.dtype());
    if !value.is_finite() {
        candle_core::bail!("the gradients cannot be checked, as the loss is {value}");
    }
    saved.find_state(varmap)?;

    let mut subjects = Vec::new();
    for variable in saved
        .weights()
        .filter(|variable| !is_statistic(&variable.name))
    {
        subjects.push(Subject::new(variable, store.get(&variable.variable))?);
    }
    if subjects.is_empty() {
        candle_core::bail!(
            "the gradients cannot be checked, as the `VarMap` has no variable that can train"
        );
    }
    drop((first, store));

    let mut evaluate = || {
        saved.restore_state()?;
        sum(&replay_draws(&draws, &mut loss)?)
    };
    let mut noise = 0.0_f64;
    for _ in 0..REPEATS {
        noise = noise.max((evaluate()? - value).abs());
    }
    let precision = Precision::new(value, loss_dtype, noise, &subjects);
    let (mut variables, mut progress) = (Vec::new(), Progress::new(subjects.len()));
    let (view, mut order_of_use) = (graph.view(), FxHashMap::<usize, usize>::default());
    for node in view.with_role(Role::Differentiated) {
        for input in view
            .inputs(node)
            .filter(|input| input.role == Role::Variable)
        {
            let first = order_of_use
                .entry(input.tensor_id)
                .or_insert(node.tensor_id);
            *first = node.tensor_id.min(*first);
        }
    }
    for subject in &subjects {
        progress.show(variables.len());
        let id = tensor_id(&subject.saved.variable);
        variables.push(Checked {
            name: subject.saved.name.clone(),
            order_of_use: order_of_use.get(&id).copied(),
            outcome: match precision.is_random() {
                true => Outcome::Unsure,
                false => subject.judge(&precision, &mut evaluate)?,
            },
        });
    }
    let mut faults: Vec<_> = wrong_gradients(view)
        .into_iter()
        .map(|(_, fault)| fault)
        .collect();
    faults.sort_by_key(|fault| fault.operator);
    faults.dedup();
    Ok(GradientCheck {
        variables,
        faults,
        is_random: precision.is_random(),
    })
}

/// candle differentiates the sum of a loss's elements. Metal has no f64.
fn sum(loss: &Tensor) -> Result<f64> {
    let on_host = loss.detach().to_device(&Device::Cpu)?;
    on_host.to_dtype(DType::F64)?.sum_all()?.to_scalar()
}
