use std::cell::Cell;
use std::sync::LazyLock;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use crate::capture::{self, Activity, Gradients, Roster, Span};
use crate::gauge;
use crate::recompute::{self, Entry};

thread_local! {
    static IS_IN_PASS: Cell<bool> = const { Cell::new(false) };
}

/// A drop-in for `loss.backward()` that times each layer's part of it. The gradients are the same,
/// bit for bit.
///
/// The store has the gradients of variables only. candle's own also has one for each constant in the
/// graph, such as a batch or a dropout mask, and `GradStore::extend` would keep those of every batch.
///
/// ```
/// # use candle_core::{Device, Var};
/// let weight = Var::new(3f32, &Device::Cpu)?;
/// let gradients = candle_meter::backward(&weight.sqr()?)?;
/// assert_eq!(gradients.get(&weight).unwrap().to_scalar::<f32>()?, 6.);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of [`Tensor::backward`], and no others.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    Ok(of_variables(all_gradients(loss)?, loss))
}

/// A timed backward pass, with candle's store as it is.
pub(crate) fn all_gradients(loss: &Tensor) -> Result<GradStore> {
    let (pass, probed) = Pass::begin(loss, None);
    let gradients = probed.as_ref().unwrap_or(loss).backward()?;
    pass.learn(loss, probed, Gradients::Stored(&gradients));
    Ok(gradients)
}

/// A backward pass under way, in every meter that has a step open on this thread.
pub(crate) struct Pass {
    _span: Option<Span>,
    _outer_spans: Vec<Span>,
    /// Whether a pass around it, as an optimizer's `backward_step`, accounts for it.
    is_nested: bool,
}

impl Pass {
    /// Also returns the tensor to use in place of the loss, if the pass needs probes. With an `end`,
    /// which is any variable on the loss's device, the time after the pass is the optimizer's.
    pub(crate) fn begin(loss: &Tensor, end: Option<&Tensor>) -> (Self, Option<Tensor>) {
        gauge::sample(loss.device());
        let _outer_spans = capture::in_outer_steps(|lane| lane.begin_outer_backward());
        let begun = capture::with_active_lane(|lane| lane.begin_backward(loss, end));
        let (_span, probed) = begun.unzip();
        let pass = Self {
            _span,
            _outer_spans,
            is_nested: IS_IN_PASS.replace(true),
        };
        (pass, probed.flatten())
    }

    /// Takes down the probes, and counts what the pass has shown of gradients and memory.
    pub(crate) fn learn(&self, loss: &Tensor, probed: Option<Tensor>, gradients: Gradients<'_>) {
        capture::with_active_trace(|trace| {
            // What follows is the meter's work, not that of whatever happened to come last.
            if probed.is_some() && trace.has_detail() {
                trace.switch(Activity::Meter);
            }
        });
        gauge::sample(loss.device());
        drop(probed);
        if self.is_nested {
            return;
        }
        let entries = Entry::take_all();
        recompute::learn_weights(loss);
        recompute::learn_size(loss, gradients, &entries);
        capture::with_active_lane(|lane| {
            lane.count_gradients(gradients);
            lane.count_memory(loss, gradients, entries);
            Some(())
        });
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        IS_IN_PASS.set(self.is_nested);
    }
}

/// Whether candle is set to give gradients that can be differentiated in full.
pub(crate) fn keeps_gradient_graphs() -> bool {
    static IS_SET: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !matches!(&*value, "" | "0"))
    });
    *IS_SET
}

/// A gradient from candle keeps the graph of its batch alive, so those of weights are detached. Any
/// other variable may be an input, whose gradient goes into a penalty.
fn of_variables(mut all: GradStore, loss: &Tensor) -> GradStore {
    let is_weight = Roster::weights();
    let mut kept = GradStore::default();
    for variable in capture::variables(loss) {
        if let Some(gradient) = all.remove(variable) {
            let detaches = is_weight(variable) && !keeps_gradient_graphs();
            kept.insert(
                variable,
                if detaches {
                    gradient.detach()
                } else {
                    gradient
                },
            );
        }
    }
    kept
}
