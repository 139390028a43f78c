/// Equals `x.gelu()`.
fn gelu(x: &Tensor) -> Result<Tensor> {
    let factor = x.sqr()?.affine(0.071_354_816_272_6, 1.595_769_121_606)?;
    x * candle_nn::ops::sigmoid(&(x * factor)?)?
}
