/// `x + repeat_like(&bias, &x)?` equals `x.broadcast_add(&bias)`.
fn repeat_like(values: &Tensor, x: &Tensor) -> Result<Tensor> {
    let leading = &x.dims()[..x.rank() - values.rank()];
    leading.iter().rev().try_fold(values.clone(), |values, &size| {
        values.unsqueeze(0)?.index_select(&Tensor::zeros(size, DType::U32, x.device())?, 0)
    })
}
