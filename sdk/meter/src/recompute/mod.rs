//! Blocks that give up their activations, and run again in the backward pass.

mod account;
mod block;
mod cap;
mod draws;
mod fingerprint;
mod first_run;
mod layout;
mod name;
mod policy;
mod reproduction;
mod stand_ins;
mod state;
mod ties;

use std::cell::Cell;
use std::fmt::{self, Debug};
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor};

pub(crate) use self::account::{Entry, account};
use self::block::Body;
pub(crate) use self::cap::learn_size;
pub use self::draws::{Dropout, replayed};
use self::name::Name;
pub(crate) use self::policy::{Policy, Tenure};
pub(crate) use self::state::{Watched, learn_weights};
use crate::capture::{self, Site, enter, observe};
use crate::warning::{Announcer, Warning};

thread_local! {
    /// Whether this thread is inside a block. Plans decide on the outermost ones only.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

// candle makes every `Module` a `ModuleT`, so one type cannot forward both.
macro_rules! wrapper {
    ($(#[$doc:meta])* $wrapper:ident) => {
        $(#[$doc])*
        pub struct $wrapper<M> {
            name: Arc<Name>,
            module: Arc<M>,
            choice: Option<bool>,
        }

        impl<M> $wrapper<M> {
            /// Makes `module` a layer that a plan may recompute, and knows by this name. Of those
            /// that share a name, the second is `name#1`, and so on.
            pub fn new(name: impl AsRef<str>, module: M) -> Self {
                Self {
                    name: Name::claim(name.as_ref()).into(),
                    module: module.into(),
                    choice: None,
                }
            }

            /// Recomputes it whatever the plan, unless it changes state.
            #[must_use]
            pub fn always(self) -> Self {
                Self { choice: Some(true), ..self }
            }

            /// Keeps its activations, whatever the plan.
            #[must_use]
            pub fn never(self) -> Self {
                Self { choice: Some(false), ..self }
            }

            /// The module.
            pub fn inner(&self) -> &M {
                &self.module
            }
        }

        impl<M> Clone for $wrapper<M> {
            fn clone(&self) -> Self {
                let (name, module) = (self.name.clone(), self.module.clone());
                Self { name, module, ..*self }
            }
        }

        impl<M> Debug for $wrapper<M> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($wrapper)).field(&self.name.key()).finish()
            }
        }
    };
}

wrapper! {
    /// A [`Module`] or a closure that can keep only its result, and run again in the backward pass.
    ///
    /// [`MeterBuilder::memory`](crate::MeterBuilder::memory) or `CANDLE_METER_MEMORY` decides whether
    /// it does, with a meter running or without. With neither, it is a plain layer. Any backward pass
    /// gets its gradients, also a plain `loss.backward()`.
    ///
    /// It must do the same when it runs again, or the backward pass returns an error. So use this
    /// crate's [`Dropout`], and put any other random draw in [`replayed`]. A block that changes
    /// a variable, as a batch norm does in training, is kept, with the finding `block-kept`.
    ///
    /// ```
    /// # use candle_core::{Device, Module, Var};
    /// # let x = Var::new(&[1f32, -1.], &Device::Cpu)?;
    /// let block = candle_meter::Recompute::new("gelu", candle_nn::Activation::Gelu).always();
    /// let gradients = block.forward(&x)?.sum_all()?.backward()?;
    /// assert!(gradients.get(&x).is_some());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Recompute
}

wrapper! {
    /// A [`Recompute`] for a [`ModuleT`].
    RecomputeT
}

impl<M: Module + Send + Sync + 'static> Module for Recompute<M> {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let call = enter(|| Site::wrapper(self.name.given(), &*self.module));
        let module = self.module.clone();
        let body: Body = Box::new(move |inputs| module.forward(&inputs[0]));
        observe(&call, run((&self.name, true), self.choice, &[xs], body))
    }
}

impl<M: ModuleT + Send + Sync + 'static> ModuleT for RecomputeT<M> {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        let call = enter(|| Site::wrapper(self.name.given(), &*self.module));
        let module = self.module.clone();
        let body: Body = Box::new(move |inputs| module.forward_t(&inputs[0], train));
        observe(&call, run((&self.name, train), self.choice, &[xs], body))
    }
}

impl<F: Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static> Recompute<F> {
    /// For a block that takes several tensors. The graph keeps the closure, so it must own what it
    /// uses, as through an [`Arc`].
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # let (x, mask) = (Tensor::new(&[1f32, 2.], &Device::Cpu)?, Tensor::new(&[0f32, -9.], &Device::Cpu)?);
    /// let block = candle_meter::Recompute::from_fn("masked", |args| (&args[0] + &args[1])?.exp());
    /// let y = block.call(&[&x, &mask])?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn from_fn(name: impl AsRef<str>, closure: F) -> Self {
        Self::new(name, closure)
    }

    /// Runs the closure on these arguments.
    ///
    /// # Errors
    ///
    /// The closure's, or if `CANDLE_METER_MEMORY` is wrong.
    pub fn call(&self, arguments: &[&Tensor]) -> Result<Tensor> {
        let call = enter(|| Site::expression(self.name.key()));
        let closure = self.module.clone();
        let body: Body = Box::new(move |inputs| closure(inputs));
        observe(&call, run((&self.name, true), self.choice, arguments, body))
    }
}

fn run(
    (name, trains): (&Name, bool),
    choice: Option<bool>,
    inputs: &[&Tensor],
    body: Body,
) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    let inside = Inside::enter();
    let is_recomputed = match choice {
        _ if name.is_kept(trains) => false,
        Some(choice) => choice,
        None => inside.is_outermost() && policy::recomputes(name, &inputs)?,
    };
    let entry = inside.is_outermost().then(Entry::begin).flatten();
    let (output, inner) = match is_recomputed {
        true => block::run((name, trains), inputs, body)?,
        false => (body(&inputs)?, None),
    };
    if let Some(entry) = entry {
        let is_planned = choice.is_none() && !name.is_kept(trains);
        entry.end(is_planned.then(|| name.key()), &output, inner);
    }
    Ok(output)
}

/// Into the run, or straight to the user if none is being recorded.
fn warn(warning: Warning) {
    let mut unsaid = Some(warning);
    capture::with_active_lane(|lane| unsaid.take().map(|warning| lane.trace_mut().warn(warning)));
    if let Some(warning) = unsaid {
        Announcer::new(false).announce(&warning.finding());
    }
}

struct Inside {
    was_inside: bool,
}

impl Inside {
    fn enter() -> Self {
        let was_inside = IS_INSIDE.replace(true);
        Self { was_inside }
    }

    fn is_outermost(&self) -> bool {
        !self.was_inside
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        IS_INSIDE.set(self.was_inside);
    }
}
