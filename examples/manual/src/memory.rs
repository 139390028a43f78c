//! `docs/memory.md`

use candle_core::{Module, Result, Tensor};
use candle_meter::{MemoryPolicy, Meter};

use crate::stubs::Attention;

#[rustfmt::skip]
fn wrap(
    index: usize,
    block: impl Module,
    attention: Attention,
    x: Tensor,
    mask: Tensor,
) -> Result<()> {
    use candle_meter::Recompute;

    // A `Module`. For a `ModuleT`, use `RecomputeT`.
    let block = Recompute::new(format!("block.{index}"), block);

    // A closure, for a block that takes several tensors.
    let attention = Recompute::from_fn("attention", move |args| attention.forward(&args[0], &args[1]));
    let y = attention.call(&[&x, &mask])?;
    Ok(())
}

#[rustfmt::skip]
fn cap() -> Result<()> {
    let meter = Meter::builder("bert").memory(MemoryPolicy::Percent(60.0)).start()?;
    Ok(())
}
