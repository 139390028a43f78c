fn add_channel_bias(x: &Tensor, bias: &Tensor) -> Result<Tensor> {
    let (samples, channels, ..) = x.dims4()?;
    let bias = bias.reshape((1, channels, 1, 1))?;
    x.broadcast_add(&bias.broadcast_as((samples, channels, 1, 1))?)
}
