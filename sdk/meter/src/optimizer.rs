use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::Optimizer;

use crate::backward::Pass;
use crate::capture::{self, Activity, Gradients, Lane, Roster};

/// An [`Optimizer`] whose backward passes and updates are timed.
///
/// Each method runs the inner optimizer's own, so one that clips or scales in its `backward_step`
/// still does. That method gets a copy of the loss, with the same value and the same gradients.
#[derive(Clone, Debug)]
pub struct Metered<O> {
    inner: O,
    /// Tells the parameters that are frozen on purpose from those whose gradient is cut.
    roster: Arc<Roster>,
    /// A variable on the loss's device, from which hangs the probe that ends a backward pass.
    end: Option<Var>,
}

impl<O> Metered<O> {
    /// Meters an optimizer that exists already.
    pub fn wrap(optimizer: O) -> Self {
        Self {
            inner: optimizer,
            roster: Roster::register::<O>(None),
            end: None,
        }
    }

    /// The optimizer, for its own methods.
    pub fn inner(&self) -> &O {
        &self.inner
    }

    /// The optimizer, to change.
    pub fn inner_mut(&mut self) -> &mut O {
        &mut self.inner
    }

    /// Gives the optimizer back.
    pub fn into_inner(self) -> O {
        self.inner
    }

    fn note_update(&self, lane: &mut Lane) {
        lane.note_update();
        if let Some(census) = &mut lane.trace_mut().census {
            census.note_step(&self.roster);
        }
    }
}

impl<O: Optimizer> Optimizer for Metered<O> {
    type Config = O::Config;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        Ok(Self {
            roster: Roster::register::<O>(Some(&vars)),
            inner: O::new(vars, config)?,
            end: None,
        })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let _outer = capture::in_outer_steps(|lane| {
            lane.note_update();
            lane.begin(Activity::Optimizer)
        });
        let _optimizer = capture::with_active_lane(|lane| {
            lane.count_gradients(Gradients::Stored(grads));
            self.note_update(lane);
            lane.begin(Activity::Optimizer)
        });
        self.inner.step(grads)
    }

    fn learning_rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.inner.set_learning_rate(learning_rate);
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let device = loss.device();
        self.end.take_if(|end| !end.device().same_device(device));
        if self.end.is_none() && capture::is_any_meter_running() {
            self.end = Var::zeros((), DType::F32, device).ok();
        }
        let (pass, probed) = Pass::begin(loss, self.end.as_deref());
        self.inner.backward_step(probed.as_ref().unwrap_or(loss))?;
        if probed.is_some() {
            capture::with_each_lane(|lane| lane.trace_mut().end_backward_step());
        }
        pass.learn(loss, probed, Gradients::Implied(loss));
        capture::with_each_lane(|lane| self.note_update(lane));
        Ok(())
    }
}
