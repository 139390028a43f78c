/// Over the last dimension. `cross_entropy(x, y)` equals `candle_nn::loss::nll(&log_softmax(x)?, y)`.
fn log_softmax(x: &Tensor) -> Result<Tensor> {
    let shifted = x.broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)
}
