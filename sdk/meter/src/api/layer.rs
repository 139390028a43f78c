//! Ways to mark a layer without the attribute: a function for any expression, and wrappers for
//! modules from other crates.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use candle_core::{Module, ModuleT, Result, Tensor};

use crate::capture::{Site, enter, observe};

static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);

/// Times `body` as a layer of this thread's open step or phase, and returns what it returns.
///
/// Calls of one name within one parent are one row, unless they use different parameters.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
/// let y = candle_meter::layer("activation", || x.relu())?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[inline]
pub fn layer<T>(name: impl AsRef<str>, body: impl FnOnce() -> T) -> T {
    let call = enter(|| Site::expression(name.as_ref()));
    observe(&call, body())
}

// candle makes every `Module` a `ModuleT`, so one type cannot forward both.
macro_rules! wrapper {
    ($(#[$doc:meta])* $wrapper:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $wrapper<M> {
            name: String,
            module: M,
            serial: u32,
        }

        impl<M> $wrapper<M> {
            /// Makes `module` a layer of this name.
            ///
            /// ```
            #[doc = concat!("# use candle_meter::", stringify!($wrapper), ";")]
            #[doc = concat!("let relu = ", stringify!($wrapper), "::new(\"relu\", candle_nn::Activation::Relu);")]
            /// ```
            pub fn new(name: impl Into<String>, module: M) -> Self {
                let (name, serial) = (name.into(), NEXT_SERIAL.fetch_add(1, Relaxed));
                Self { name, module, serial }
            }

            /// The wrapped module.
            ///
            /// ```
            #[doc = concat!("# let relu = candle_meter::", stringify!($wrapper), "::new(\"relu\", candle_nn::Activation::Relu);")]
            /// assert_eq!(*relu.inner(), candle_nn::Activation::Relu);
            /// ```
            pub fn inner(&self) -> &M {
                &self.module
            }

            /// The wrapped module, mutably.
            ///
            /// ```
            #[doc = concat!("# let mut relu = candle_meter::", stringify!($wrapper), "::new(\"relu\", candle_nn::Activation::Relu);")]
            /// *relu.inner_mut() = candle_nn::Activation::Relu6;
            /// ```
            pub fn inner_mut(&mut self) -> &mut M {
                &mut self.module
            }

            /// Unwraps the module.
            ///
            /// ```
            #[doc = concat!("# let relu = candle_meter::", stringify!($wrapper), "::new(\"relu\", candle_nn::Activation::Relu);")]
            /// let plain: candle_nn::Activation = relu.into_inner();
            /// ```
            pub fn into_inner(self) -> M {
                self.module
            }

            fn site(&self) -> Site<'_> {
                Site::wrapper(&self.name, &self.module).serial(self.serial)
            }
        }
    };
}

wrapper! {
    /// A [`Module`] from another crate, as a layer.
    ///
    /// ```
    /// # use candle_core::{Device, Module, Tensor};
    /// # let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
    /// let gelu = candle_meter::Instrumented::new("gelu", candle_nn::Activation::Gelu);
    /// let y = gelu.forward(&x)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    Instrumented
}

wrapper! {
    /// A [`ModuleT`] from another crate, such as a dropout or a batch norm, as a layer.
    ///
    /// ```
    /// # use candle_core::{Device, ModuleT, Tensor};
    /// # let x = Tensor::new(&[1f32, -1.], &Device::Cpu)?;
    /// let dropout = candle_meter::InstrumentedT::new("dropout", candle_nn::Dropout::new(0.1));
    /// let y = dropout.forward_t(&x, true)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    InstrumentedT
}

impl<M: Module> Module for Instrumented<M> {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let call = enter(|| self.site());
        observe(&call, self.module.forward(xs))
    }
}

impl<M: ModuleT> ModuleT for InstrumentedT<M> {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        let call = enter(|| self.site());
        observe(&call, self.module.forward_t(xs, train))
    }
}
