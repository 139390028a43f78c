use std::any::TypeId;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use candle_meter_record::clock;
use candle_nn::{AdamW, Optimizer, SGD};

use crate::backward::{Pass, all_gradients};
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
    /// The passes that it has metered, and how long candle takes to sort one's graph.
    passes: u64,
    sort_time: Duration,
}

impl<O> Metered<O> {
    /// Meters an optimizer that exists already.
    pub fn wrap(optimizer: O) -> Self {
        Self::with_roster(optimizer, Roster::register::<O>(None))
    }

    fn with_roster(inner: O, roster: Arc<Roster>) -> Self {
        Self {
            inner,
            roster,
            end: None,
            passes: 0,
            sort_time: Duration::ZERO,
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

    /// Timing the sort means doing it twice, so that is done ever more seldom.
    fn sort_time(&mut self, loss: &Tensor) -> Option<Duration> {
        if !capture::is_any_meter_running() {
            return None;
        }
        self.passes += 1;
        if self.passes.is_power_of_two() {
            let _meter = capture::with_active_lane(|lane| lane.begin(Activity::Meter));
            let start = clock::now();
            black_box(loss.sorted_nodes());
            self.sort_time = clock::since(start);
        }
        Some(self.sort_time)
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
        let roster = Roster::register::<O>(Some(&vars));
        Ok(Self::with_roster(O::new(vars, config)?, roster))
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
        // candle's own have the trait's method, which is this. It spares each step a probe's launches.
        if [TypeId::of::<SGD>(), TypeId::of::<AdamW>()].contains(&typeid::of::<O>()) {
            return self.step(&all_gradients(loss)?);
        }
        let device = loss.device();
        self.end.take_if(|end| !end.device().same_device(device));
        if self.end.is_none() && capture::is_any_meter_running() {
            self.end = Var::zeros((), DType::F32, device).ok();
        }
        let sort_time = self.sort_time(loss);
        let (pass, probed) = Pass::begin(loss, self.end.as_deref());
        if let (Some(sort_time), Some(_)) = (sort_time, &probed) {
            capture::with_each_lane(|lane| lane.trace_mut().expect_preparation(sort_time));
        }
        self.inner.backward_step(probed.as_ref().unwrap_or(loss))?;
        if probed.is_some() {
            capture::with_each_lane(|lane| lane.trace_mut().end_backward_step());
        }
        pass.learn(loss, probed, Gradients::Implied(loss));
        capture::with_each_lane(|lane| self.note_update(lane));
        Ok(())
    }
}
