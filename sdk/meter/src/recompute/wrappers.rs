//! [`Recompute`] and [`RecomputeT`], the public wrappers that make a module or a closure a block.

use std::fmt::{self, Debug};
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor};

use super::block::Body;
use super::forward::run_block;
use super::name::BlockName;
use crate::capture::{Site, enter, observe};

// candle makes every `Module` a `ModuleT`, so one type cannot forward both.
macro_rules! wrapper {
    ($(#[$doc:meta])* $wrapper:ident) => {
        $(#[$doc])*
        pub struct $wrapper<M> {
            name: Arc<BlockName>,
            module: Arc<M>,
            choice: Option<bool>,
        }

        impl<M> $wrapper<M> {
            /// Makes `module` a layer that a plan may recompute, and refers to by this name. If
            /// blocks share a name, the second is `name#1`, and so on.
            ///
            /// ```
            #[doc = concat!("# use candle_meter::", stringify!($wrapper), ";")]
            #[doc = concat!("let block = ", stringify!($wrapper), "::new(\"gelu\", candle_nn::Activation::Gelu);")]
            /// ```
            pub fn new(name: impl AsRef<str>, module: M) -> Self {
                Self {
                    name: BlockName::register(name.as_ref()).into(),
                    module: module.into(),
                    choice: None,
                }
            }

            /// Recomputes the block whatever the policy, unless it changes state.
            ///
            /// ```
            #[doc = concat!("# let block = candle_meter::", stringify!($wrapper), "::new(\"gelu\", candle_nn::Activation::Gelu);")]
            /// let block = block.always();
            /// ```
            #[must_use]
            pub fn always(self) -> Self {
                Self { choice: Some(true), ..self }
            }

            /// Keeps the block's activations, whatever the policy.
            ///
            /// ```
            #[doc = concat!("# let block = candle_meter::", stringify!($wrapper), "::new(\"gelu\", candle_nn::Activation::Gelu);")]
            /// let block = block.never();
            /// ```
            #[must_use]
            pub fn never(self) -> Self {
                Self { choice: Some(false), ..self }
            }

            /// The wrapped module.
            ///
            /// ```
            #[doc = concat!("# let block = candle_meter::", stringify!($wrapper), "::new(\"gelu\", candle_nn::Activation::Gelu);")]
            /// assert_eq!(*block.inner(), candle_nn::Activation::Gelu);
            /// ```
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
    /// [`MeterBuilder::memory`](crate::MeterBuilder::memory) or `CANDLE_METER_MEMORY` decides
    /// whether it does, with a meter running or without. With neither, it is a plain layer. Any
    /// backward pass gets its gradients, also a plain `loss.backward()`.
    ///
    /// The block must compute the same when it runs again, or the backward pass returns an error.
    /// So use this crate's [`Dropout`](crate::Dropout), and put any other random draw in
    /// [`replayed`](crate::replayed). A block that changes a variable, as a batch norm does in
    /// training, is not recomputed, and gives the finding `block-kept`.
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
    ///
    /// ```
    /// # use candle_core::{Device, ModuleT, Var};
    /// # use candle_meter::{Dropout, RecomputeT};
    /// # let x = Var::new(&[1f32, -1.], &Device::Cpu)?;
    /// let block = RecomputeT::new("dropout", Dropout::new(0.1)).always();
    /// let y = block.forward_t(&x, true)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    RecomputeT
}

impl<M: Module + Send + Sync + 'static> Module for Recompute<M> {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let call = enter(|| Site::wrapper(self.name.given(), &*self.module));
        let module = self.module.clone();
        let body: Body = Box::new(move |inputs| module.forward(&inputs[0]));
        observe(&call, run_block(&self.name, true, self.choice, &[xs], body))
    }
}

impl<M: ModuleT + Send + Sync + 'static> ModuleT for RecomputeT<M> {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        let call = enter(|| Site::wrapper(self.name.given(), &*self.module));
        let module = self.module.clone();
        let body: Body = Box::new(move |inputs| module.forward_t(&inputs[0], train));
        observe(
            &call,
            run_block(&self.name, train, self.choice, &[xs], body),
        )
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
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # let x = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
    /// let product = candle_meter::Recompute::from_fn("product", |args| &args[0] * &args[1]);
    /// assert_eq!(product.call(&[&x, &x])?.to_vec1::<f32>()?, [1., 4.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The closure's, or if `CANDLE_METER_MEMORY` is wrong.
    pub fn call(&self, arguments: &[&Tensor]) -> Result<Tensor> {
        let call = enter(|| Site::expression(self.name.key()));
        let closure = self.module.clone();
        let body: Body = Box::new(move |inputs| closure(inputs));
        observe(
            &call,
            run_block(&self.name, true, self.choice, arguments, body),
        )
    }
}
