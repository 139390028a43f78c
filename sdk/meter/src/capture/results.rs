//! Finds the tensors in what a layer returns.

use std::any::TypeId;

use candle_core::Tensor;

use super::Span;

/// A result that may hold tensors.
pub trait Tensors {
    fn visit(&self);
}

impl Tensors for Tensor {
    #[cold]
    #[inline(never)]
    fn visit(&self) {
        if self.track_op() {
            super::with_active_lane(|lane| lane.observe(self));
        }
    }
}

impl<T: Tensors, E> Tensors for Result<T, E> {
    fn visit(&self) {
        self.iter().for_each(T::visit);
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

// The others may be of any type, such as a cache.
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

/// For the attribute, which knows no types. `(&Returned(&result)).observe()` resolves to [`WithTensors`]
/// where that applies, and else takes one more reference and resolves to [`WithoutTensors`].
pub struct Returned<'a, T>(pub &'a T);

/// See [`Returned`].
pub trait WithTensors {
    /// Looks at their graphs.
    fn observe(&self);
}

impl<T: Tensors> WithTensors for Returned<'_, T> {
    fn observe(&self) {
        self.0.visit();
    }
}

/// See [`Returned`].
pub trait WithoutTensors {
    /// Does nothing.
    fn observe(&self) {}
}

impl<T> WithoutTensors for &Returned<'_, T> {}

/// Makes the compiler take a closure for one that runs once, so that it may move and reborrow.
#[inline(always)]
pub fn run_once<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Returns `result`, after a look at its graph if the call is recorded and it is a tensor.
#[inline]
pub(crate) fn observe<T>(call: &Option<Span>, result: T) -> T {
    if call.is_some() {
        downcast::<T, Tensor>(&result).inspect(|tensor| tensor.visit());
        downcast::<T, candle_core::Result<Tensor>>(&result).inspect(|outcome| outcome.visit());
    }
    result
}

/// `Any` would need `T: 'static`, and a layer may return a borrow.
#[inline]
fn downcast<T, U: 'static>(value: &T) -> Option<&U> {
    // SAFETY: the two types are equal but for lifetimes, and neither `U` above has a lifetime.
    (typeid::of::<T>() == TypeId::of::<U>()).then(|| unsafe { &*std::ptr::from_ref(value).cast() })
}
