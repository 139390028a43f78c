//! [`Metered`], the wrapper that times an optimizer.

use std::any::TypeId;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use candle_meter_record::clock;
use candle_nn::{AdamW, Optimizer, SGD};

use super::backward::{begin_pass, inspect_pass, timed_backward};
use crate::capture::{self, OptimizerParams, Update};
use crate::graph::GradientSource;
use crate::recompute::WatchGuard;

/// An [`Optimizer`] whose backward passes and updates are timed.
///
/// Each method runs the inner optimizer's own, so one that clips or scales in its `backward_step`
/// still does. That method gets a copy of the loss, with the same value and the same gradients.
///
/// ```
/// # use candle_core::{Device, Var};
/// use candle_meter::Metered;
/// use candle_nn::{Optimizer, SGD};
///
/// let weight = Var::new(3f32, &Device::Cpu)?;
/// let mut optimizer = Metered::<SGD>::new(vec![weight.clone()], 0.25)?;
/// optimizer.backward_step(&weight.sqr()?)?;
/// assert_eq!(weight.to_scalar::<f32>()?, 1.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Metered<O> {
    inner: O,
    params: Arc<OptimizerParams>,
    /// Has recomputed blocks check the optimizer's variables for changes.
    _watched: Option<WatchGuard>,
    /// A variable on the loss's device, for the probe that marks the end of a backward pass.
    end: Option<Var>,
    /// How many calls of `backward_step` it has metered.
    passes: u64,
    /// How long candle takes to sort the graph of a loss.
    sort_time: Duration,
}

impl<O> Metered<O> {
    /// Meters an optimizer that exists already. Prefer [`Optimizer::new`], which also tells the
    /// meter which variables are meant to train.
    ///
    /// ```
    /// # use candle_nn::{Optimizer, SGD};
    /// let optimizer = candle_meter::Metered::wrap(SGD::new(Vec::new(), 0.1)?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn wrap(optimizer: O) -> Self {
        Self::with_variables(optimizer, None)
    }

    fn with_variables(inner: O, variables: Option<&[Var]>) -> Self {
        let params = Arc::new(OptimizerParams::new::<O>(variables));
        capture::register_optimizer(&params);
        Self {
            inner,
            params,
            _watched: variables.map(WatchGuard::variables),
            end: None,
            passes: 0,
            sort_time: Duration::ZERO,
        }
    }

    /// The wrapped optimizer.
    ///
    /// ```
    /// # fn example(optimizer: candle_meter::Metered<candle_nn::AdamW>) {
    /// let weight_decay = optimizer.inner().params().weight_decay;
    /// # }
    /// ```
    pub fn inner(&self) -> &O {
        &self.inner
    }

    /// The wrapped optimizer, mutably.
    ///
    /// ```
    /// # fn example(mut optimizer: candle_meter::Metered<candle_nn::AdamW>) {
    /// optimizer.inner_mut().set_params(Default::default());
    /// # }
    /// ```
    pub fn inner_mut(&mut self) -> &mut O {
        &mut self.inner
    }

    /// Unwraps the optimizer.
    ///
    /// ```
    /// # fn example(optimizer: candle_meter::Metered<candle_nn::AdamW>) {
    /// let plain: candle_nn::AdamW = optimizer.into_inner();
    /// # }
    /// ```
    pub fn into_inner(self) -> O {
        self.inner
    }

    /// Timing the sort means doing it twice, so it is timed only in passes 1, 2, 4, 8 and so on.
    fn sort_time(&mut self, loss: &Tensor) -> Option<Duration> {
        if !capture::is_any_meter_running() {
            return None;
        }
        self.passes += 1;
        if self.passes.is_power_of_two() {
            let _meter = capture::begin_overhead();
            let start = clock::now();
            black_box(loss.sorted_nodes());
            self.sort_time = clock::since(start);
        }
        Some(self.sort_time)
    }
}

impl<O: Optimizer> Metered<O> {
    /// Notes that it makes an update, and describes that.
    fn update(&self) -> Update {
        self.params.note_step();
        Update {
            params: self.params.clone(),
            learning_rate: self.inner.learning_rate(),
        }
    }
}

impl<O: Optimizer> Optimizer for Metered<O> {
    type Config = O::Config;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        let inner = O::new(vars.clone(), config)?;
        Ok(Self::with_variables(inner, Some(&vars)))
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let _update = capture::begin_update(grads, &self.update());
        self.inner.step(grads).inspect_err(capture::note_error)
    }

    fn learning_rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.inner.set_learning_rate(learning_rate);
    }

    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        // candle's own optimizers use the trait's default method, which is just this. Calling its
        // two halves needs no probe, and so saves each step that probe's kernel launches.
        if [TypeId::of::<SGD>(), TypeId::of::<AdamW>()].contains(&typeid::of::<O>()) {
            return self.step(&timed_backward(loss)?);
        }
        let device = loss.device();
        self.end.take_if(|end| !end.device().same_device(device));
        if self.end.is_none() && capture::is_any_meter_running() {
            self.end = Var::zeros((), DType::F32, device).ok();
        }
        let sort_time = self.sort_time(loss);
        let (pass, probed) = begin_pass(loss, self.end.as_deref());
        if let (Some(sort_time), Some(_)) = (sort_time, &probed) {
            capture::begin_backward_step(sort_time);
        }
        let outcome = self.inner.backward_step(probed.as_ref().unwrap_or(loss));
        outcome.inspect_err(capture::note_error)?;
        if probed.is_some() {
            capture::end_backward_step();
        }
        inspect_pass(&pass, loss, probed, GradientSource::Implied(loss));
        capture::note_update(&self.update());
        Ok(())
    }
}
