/// `x + repeat_like(&bias, &x)?` equals `x.broadcast_add(&bias)`, for a vector `bias`.
fn repeat_like(vector: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (rows, width) = (&x.dims()[..x.rank() - 1], vector.dim(0)?);
    let column = vector.reshape([vec![width], vec![1; rows.len()]].concat())?;
    let order: Vec<_> = (1..x.rank()).chain([0]).collect();
    column.broadcast_as([&[width], rows].concat())?.permute(order)
}
