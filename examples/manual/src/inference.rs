//! `docs/inference.md`

use candle_core::{Device, Module, Result, Tensor};

use crate::stubs::Session;

#[rustfmt::skip]
fn benchmarks(
    device: Device,
    model: impl Module,
    input: Tensor,
    mut session: Session,
    prompt: Tensor,
) -> Result<()> {
    use candle_meter::{Benchmark, Meter, Turn};

    // One forward pass for each request.
    let meter = Meter::builder("encoder").device(&device);
    Benchmark::new(meter).batch(8).requests(100).forward(|| model.forward(&input))?;

    // 32 generated tokens for each request.
    let meter = Meter::builder("llama").device(&device);
    Benchmark::new(meter).generate(32, |turn| match turn {
        Turn::Reset => session.clear_cache(), // before each request; not timed
        Turn::Prefill => session.run(&prompt), // produces the first token
        Turn::Decode => session.next_token(), // produces each of the other 31
    })?;
    Ok(())
}
