//! Finds the tensors in what a layer returns, so that their variables can be
//! [observed](crate::graph::ObservedUses).

use std::any::TypeId;

use candle_core::Tensor;

use super::local::{self, SpanGuard};
use super::memory::note_error;

/// A result that may hold tensors.
pub trait Tensors {
    fn visit(&self);

    /// Notes an error that it holds. This is for every call, whether that is recorded or not.
    #[inline]
    fn check(&self) {}
}

impl Tensors for Tensor {
    #[cold]
    #[inline(never)]
    fn visit(&self) {
        if self.track_op() {
            local::with_active(|state| state.observe(self));
        }
    }
}

impl<T: Tensors, E> Tensors for Result<T, E> {
    fn visit(&self) {
        self.iter().for_each(T::visit);
    }

    #[inline]
    fn check(&self) {
        if let Some(error) = self.as_ref().err().and_then(downcast) {
            note_error(error);
        }
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn visit(&self) {
        self.iter().for_each(T::visit);
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn visit(&self) {
        self.iter().for_each(T::visit);
    }
}

// Only a tuple's first element is looked at. The others may be of any type, such as a cache.
impl<T: Tensors, B> Tensors for (T, B) {
    fn visit(&self) {
        self.0.visit();
    }
}

impl<T: Tensors, B, C> Tensors for (T, B, C) {
    fn visit(&self) {
        self.0.visit();
    }
}

/// A layer's result in the attribute's expansion, which does not know its type.
/// `(&Returned(&result)).observe(..)` resolves to [`WithTensors`] if that applies. Otherwise it takes
/// one more reference and resolves to [`WithoutTensors`].
pub struct Returned<'a, T>(pub &'a T);

/// See [`Returned`].
pub trait WithTensors {
    /// Notes an error, and observes the graphs of the result's tensors if the call is recorded.
    fn observe(&self, is_recorded: bool);
}

impl<T: Tensors> WithTensors for Returned<'_, T> {
    #[inline]
    fn observe(&self, is_recorded: bool) {
        self.0.check();
        if is_recorded {
            self.0.visit();
        }
    }
}

/// See [`Returned`].
pub trait WithoutTensors {
    /// Does nothing.
    fn observe(&self, _is_recorded: bool) {}
}

impl<T> WithoutTensors for &Returned<'_, T> {}

/// Makes the compiler infer `FnOnce` for a closure, so that its body may move and reborrow.
#[inline(always)]
pub fn run_once<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Returns `result`, which it first [observes](WithTensors::observe) if it is a tensor or an error.
#[inline]
pub(crate) fn observe<T>(call: &Option<SpanGuard>, result: T) -> T {
    if let Some(tensor) = downcast::<T, Tensor>(&result) {
        Returned(tensor).observe(call.is_some());
    } else if let Some(outcome) = downcast::<T, candle_core::Result<Tensor>>(&result) {
        Returned(outcome).observe(call.is_some());
    }
    result
}

/// `Any` would need `T: 'static`, and a layer may return a borrow.
#[inline]
fn downcast<T, U: 'static>(value: &T) -> Option<&U> {
    // SAFETY: the two types are equal but for lifetimes, and no `U` above has a lifetime.
    (typeid::of::<T>() == TypeId::of::<U>()).then(|| unsafe { &*std::ptr::from_ref(value).cast() })
}
