use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

use crate::capture::{self, Activity, Parameter, Roster};

/// An [`Optimizer`] whose backward passes and updates are timed.
///
/// Its `backward_step` is [`backward`](crate::backward()) and then the inner `step`. If the inner
/// optimizer has a `backward_step` of its own, that one is reached only through
/// [`inner_mut`](Self::inner_mut).
#[derive(Clone, Debug)]
pub struct Metered<O> {
    inner: O,
    /// Tells the parameters that are frozen on purpose from those whose gradient is cut.
    roster: Arc<Roster>,
}

impl<O> Metered<O> {
    /// Meters an optimizer that exists already.
    pub fn wrap(optimizer: O) -> Self {
        Self {
            inner: optimizer,
            roster: Roster::register::<O>(None),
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
}

impl<O: Optimizer> Optimizer for Metered<O> {
    type Config = O::Config;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        let parameters = vars
            .iter()
            .filter_map(|var| Parameter::new("", var))
            .collect();
        Ok(Self {
            inner: O::new(vars, config)?,
            roster: Roster::register::<O>(Some(parameters)),
        })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let _optimizer = capture::with_active_lane(|lane| {
            lane.count_gradients(grads);
            (lane.trace_mut().census.iter_mut()).for_each(|census| census.note_step(&self.roster));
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
        self.step(&crate::backward(loss)?)
    }
}
