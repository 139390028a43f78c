fn softmax(x: &Tensor, dim: impl shape::Dim + Copy) -> Result<Tensor> {
    let exp = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?.exp()?;
    exp.broadcast_mul(&exp.sum_keepdim(dim)?.recip()?)
}
