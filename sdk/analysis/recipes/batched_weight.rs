/// Equals `x.broadcast_matmul(matrix)`.
fn matmul_rows(x: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    let shape = [&x.dims()[..x.rank() - 1], &[matrix.dim(1)?]].concat();
    x.flatten_to(x.rank() - 2)?.matmul(matrix)?.reshape(shape)
}
