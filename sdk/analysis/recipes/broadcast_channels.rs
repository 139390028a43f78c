/// One of the `values` for each channel of the images `x`, as in `x + per_channel(&bias, &x)?`.
fn per_channel(values: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (samples, channels, ..) = x.dims4()?;
    let values = values.reshape((1, channels, 1, 1))?;
    values.broadcast_as((samples, channels, 1, 1))?.broadcast_as(x.shape())
}
