//! The meter's marks, each behind a switch, so that one model can run with and without them.

use std::cell::Cell;

use candle_core::{Module, ModuleT, Result, Tensor};

/// Which of a model's marks are in force.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marks {
    All,
    NoAttributes,
    None,
}

thread_local! {
    pub(crate) static MARKS: Cell<Marks> = const { Cell::new(Marks::All) };
}

/// What the attribute's expansion calls.
pub(crate) mod private {
    pub(crate) use meter::__private::{Returned, Site, WithTensors, WithoutTensors, run_once};

    use super::{MARKS, Marks};

    pub(crate) fn enter<'a>(site: impl FnOnce() -> Site<'a>) -> Option<impl Sized> {
        (MARKS.get() == Marks::All).then(|| meter::__private::enter(site))?
    }
}

pub(crate) fn layer<T>(name: &str, body: impl FnOnce() -> T) -> T {
    match MARKS.get() {
        Marks::None => body(),
        _ => meter::layer(name, body),
    }
}

pub(crate) struct Instrumented<M>(meter::Instrumented<M>);

impl<M: Module> Instrumented<M> {
    pub(crate) fn new(name: &str, module: M) -> Self {
        Self(meter::Instrumented::new(name, module))
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match MARKS.get() {
            Marks::None => self.0.inner().forward(x),
            _ => self.0.forward(x),
        }
    }
}

pub(crate) struct RecomputeT<M>(meter::RecomputeT<M>);

impl<M: ModuleT + Send + Sync + 'static> RecomputeT<M> {
    pub(crate) fn new(name: String, module: M) -> Self {
        Self(meter::RecomputeT::new(name, module))
    }

    pub(crate) fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        match MARKS.get() {
            Marks::None => self.0.inner().forward_t(x, train),
            _ => self.0.forward_t(x, train),
        }
    }
}

/// The meter's dropout always marks itself, so a model with no marks must have a rate of 0.
pub(crate) struct Dropout(Option<meter::Dropout>);

impl Dropout {
    pub(crate) fn seeded(rate: f32, seed: u64) -> Self {
        Self((rate > 0.0).then(|| meter::Dropout::seeded(rate, seed)))
    }

    pub(crate) fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        (self.0.as_ref()).map_or_else(|| Ok(x.clone()), |dropout| dropout.forward_t(x, train))
    }
}
