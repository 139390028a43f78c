use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

use crate::capture::{self, Activity};

/// An [`Optimizer`] whose backward passes and updates are timed.
///
/// Its `backward_step` is [`backward`](crate::backward()) and then the inner `step`. If the inner
/// optimizer has a `backward_step` of its own, that one is reached only through
/// [`inner_mut`](Self::inner_mut).
#[derive(Clone, Debug)]
pub struct Metered<O>(O);

impl<O> Metered<O> {
    /// Meters an optimizer that exists already.
    pub fn wrap(optimizer: O) -> Self {
        Self(optimizer)
    }

    /// The optimizer, for its own methods.
    pub fn inner(&self) -> &O {
        &self.0
    }

    /// The optimizer, to change.
    pub fn inner_mut(&mut self) -> &mut O {
        &mut self.0
    }

    /// Gives the optimizer back.
    pub fn into_inner(self) -> O {
        self.0
    }
}

impl<O: Optimizer> Optimizer for Metered<O> {
    type Config = O::Config;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        O::new(vars, config).map(Self)
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let _optimizer = capture::with_active_lane(|lane| lane.begin(Activity::Optimizer));
        self.0.step(grads)
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.0.set_learning_rate(learning_rate);
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&crate::backward(loss)?)
    }
}
