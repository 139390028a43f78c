/// For a matrix `x` on a CPU, `x.apply_op1(Times(weight))` equals `x.matmul(&weight)`.
struct Times(Tensor);
impl CustomOp1 for Times {
    fn name(&self) -> &'static str { "frozen_matmul" }
    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        use candle_core::{Storage, backend::BackendStorage, bail};
        let ((m, k), (rows, n)) = (layout.shape().dims2()?, self.0.dims2()?);
        let (storage, own) = self.0.storage_and_layout();
        let (Storage::Cpu(weight), true) = (&*storage, rows == k) else {
            bail!("the weight must be on the CPU, and have {k} rows")
        };
        Ok((x.matmul(weight, (1, m, n, k), layout, own)?, (m, n).into()))
    }
    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        gradient.matmul(&self.0.t()?).map(Some)
    }
}
