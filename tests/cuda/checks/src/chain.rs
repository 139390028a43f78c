//! A model with no marks, as a chain of single operators.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::{Tensor, Var};
use candle_meter::{Meter, backward};

pub(crate) type Call<'a> = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor> + 'a>;
type Work<'a> = &'a dyn Fn() -> candle_core::Result<()>;

pub(crate) struct Chain<'a> {
    pub(crate) input: Tensor,
    /// Each operator, with its name in the report.
    pub(crate) calls: &'a [(&'a str, Call<'a>)],
}

impl<'a> Chain<'a> {
    /// Each operator's forward and backward milliseconds when it runs alone, summed by name.
    pub(crate) fn times_alone(
        &self,
        time_ms: impl Fn(Work<'_>) -> Result<f64>,
    ) -> Result<BTreeMap<&'a str, [f64; 2]>> {
        let (mut times, mut x) = (BTreeMap::<_, [f64; 2]>::new(), self.input.clone());
        for (name, call) in self.calls {
            let alone = Var::from_tensor(&x)?;
            x = call(&alone)?;
            let [forward, backward] = times.entry(*name).or_default();
            *forward += time_ms(&|| call(&alone).map(drop))?;
            // Alone, an operator's backward pass also makes the ones that it starts from.
            *backward +=
                time_ms(&|| x.backward().map(drop))? - time_ms(&|| x.ones_like().map(drop))?;
        }
        Ok(times)
    }

    pub(crate) fn train(&self, meter: &Meter, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let (_step, mut calls) = (meter.step(), self.calls.iter());
            backward(&calls.try_fold(self.input.clone(), |x, (_, call)| call(&x))?)?;
        }
        Ok(())
    }
}
