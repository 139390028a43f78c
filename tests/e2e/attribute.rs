//! `#[instrument_layer]` on the ways that people write models.

#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;

use candle_core::{Module, ModuleT, Result, Tensor, bail};
use candle_meter::{
    self as renamed, Instrumented, InstrumentedT, Summary, instrument_layer, layer,
};

use crate::support::{Bench, calls, input, row};

fn one_step(body: impl FnOnce() -> Result<()>) -> Summary {
    let bench = Bench::new();
    let meter = bench.meter();
    let _step = meter.step();
    body().unwrap();
    meter.finish().unwrap()
}

struct Receivers(u8);

#[instrument_layer]
impl Receivers {
    fn new() -> Self {
        Self(0)
    }
    fn forward(&self) -> &u8 {
        &self.0
    }
    fn forward_mut(&mut self) -> &mut u8 {
        &mut self.0
    }
    fn forward_shared(self: &Rc<Self>) {}
    fn forward_pinned(self: Pin<&mut Self>) {}
    fn forward_boxed(self: Box<Self>) {}
    #[instrument_layer(name = "consumed")]
    fn forward_once(mut self) -> u8 {
        self.0 += 1;
        self.0
    }
    #[instrument_layer(name = "static")]
    fn forward_static() {}
}

#[test]
fn any_receiver_will_do() {
    let (mut boxed, shared) = (Box::new(Receivers::new()), Rc::new(Receivers::new()));
    let summary = one_step(|| {
        *boxed.forward_mut() = 7;
        assert_eq!(*boxed.forward(), 7);
        Pin::new(&mut *boxed).forward_pinned();
        shared.forward_shared();
        boxed.forward_boxed();
        assert_eq!(Receivers::new().forward_once(), 1);
        Receivers::forward_static();
        Ok(())
    });
    let expected = [
        ("receivers.0", 4.0),
        ("receivers.1", 1.0),
        ("consumed", 1.0),
        ("static", 1.0),
    ];
    assert_eq!(calls(&summary.training.layers), expected);
}

trait Block<T> {
    fn forward(&self, x: T) -> T;

    #[instrument_layer]
    fn twice(&self, x: T) -> T {
        self.forward(self.forward(x))
    }
}

struct FeedForward<const N: usize, M>(M);

#[instrument_layer(kind = "mlp")]
impl<const N: usize, T, M> Block<T> for FeedForward<N, M>
where
    M: Fn(T) -> T,
{
    fn forward(&self, x: T) -> T {
        self.0(x)
    }
}

#[instrument_layer(crate = renamed)]
fn r#loop<'a>(
    (a, _layer): (&'a [u8], usize),
    cache: &mut Option<u8>,
) -> impl Iterator<Item = &'a u8> + use<'a> {
    #![allow(clippy::needless_return)]
    *cache = Some(1);
    return a.iter().take(_layer);
}

macro_rules! generated {
    ($name:ident) => {
        struct $name(u8);
        #[instrument_layer]
        impl $name {
            fn forward(&self) -> u8 {
                self.0
            }
        }
    };
}
generated!(Generated);

#[test]
fn any_signature_will_do() {
    let step = 1;
    let summary = one_step(|| {
        let block: &dyn Block<u8> = &FeedForward::<3, _>(|x| x + step);
        assert_eq!(block.twice(1), 3);
        assert_eq!(r#loop((&[1, 2, 3], 2), &mut None).count(), 2);
        assert_eq!(Generated(5).forward(), 5);
        Ok(())
    });
    let expected = [
        ("twice", 1.0),
        ("twice.feed_forward", 2.0),
        ("loop", 1.0),
        ("generated", 1.0),
    ];
    assert_eq!(calls(&summary.training.layers), expected);
    assert_eq!(row(&summary, "twice.feed_forward").kind, "mlp");
}

#[instrument_layer]
fn leaves_early(how: &str) -> Result<()> {
    match how {
        "return" => bail!("returned"),
        "question mark" => input().reshape(3)?,
        _ => panic!("as planned"),
    };
    unreachable!()
}

#[test]
fn every_way_out_closes_the_layer() {
    for how in ["return", "question mark", "panic"] {
        let summary = one_step(|| {
            let outcome = catch_unwind(AssertUnwindSafe(|| layer("outer", || leaves_early(how))));
            assert!(!matches!(outcome, Ok(Ok(()))));
            layer("next", || Ok(()))
        });
        let expected = [("outer", 1.0), ("outer.leaves_early", 1.0), ("next", 1.0)];
        assert_eq!(calls(&summary.training.layers), expected);
    }
}

struct Scale(f64);

#[instrument_layer]
impl Scale {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x * self.0
    }
}

#[instrument_layer]
impl ModuleT for Scale {
    fn forward_t(&self, x: &Tensor, _train: bool) -> Result<Tensor> {
        self.forward(x)
    }
}

/// Has the same address as its field.
struct Newtype(Scale);

#[instrument_layer]
impl Module for Newtype {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward_t(x, true)
    }
}

#[test]
fn delegation_is_one_row_and_nesting_is_two() {
    let summary = one_step(|| Newtype(Scale(2.0)).forward(&input()).map(drop));
    assert_eq!(
        calls(&summary.training.layers),
        [("newtype", 1.0), ("newtype.scale", 1.0)]
    );
}

#[test]
fn wrappers_name_modules_from_other_crates_and_our_own() {
    let relu = Instrumented::new("relu", candle_nn::Activation::Relu);
    let dropout = InstrumentedT::new("drop", candle_nn::Dropout::new(0.5));
    let own = InstrumentedT::new("own", Scale(2.0));
    let summary = one_step(|| {
        let x = input()
            .apply(&relu)?
            .apply_t(&dropout, false)?
            .apply_t(&own, true)?;
        assert_eq!(x.sum_all()?.to_scalar::<f32>()?, 16.0);
        Ok(())
    });
    assert_eq!(
        calls(&summary.training.layers),
        [("relu", 1.0), ("drop", 1.0), ("own", 1.0)]
    );
    assert_eq!(row(&summary, "drop").kind, "dropout");
}
