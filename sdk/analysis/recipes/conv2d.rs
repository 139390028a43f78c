/// Equals `x.conv2d(kernel, padding, 1, 1, 1)`.
fn conv2d(x: &Tensor, kernel: &Tensor, padding: usize) -> Result<Tensor> {
    let (channels, _, rows, columns) = kernel.dims4()?;
    let x = x.pad_with_zeros(2, padding, padding)?.pad_with_zeros(3, padding, padding)?;
    let (n, h, w) = (x.dim(0)?, x.dim(2)? + 1 - rows, x.dim(3)? + 1 - columns);
    let x = x.transpose(0, 1)?.contiguous()?;
    let shifted = |tap| x.narrow(2, tap / columns, h)?.narrow(3, tap % columns, w)?.contiguous();
    let taps = (0..rows * columns).map(shifted).collect::<Result<Vec<_>>>()?;
    let patches = Tensor::cat(&taps, 0)?.reshape(((), n * h * w))?;
    let y = kernel.permute((0, 2, 3, 1))?.flatten_from(1)?.matmul(&patches)?;
    y.reshape((channels, n, h, w))?.transpose(0, 1)?.contiguous()
}
