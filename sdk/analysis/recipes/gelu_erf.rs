/// `x.apply_op1(GeluErf)` equals `x.gelu_erf()`, in f32 on a CPU.
struct GeluErf;
impl CustomOp1 for GeluErf {
    fn name(&self) -> &'static str { "fused_gelu" }
    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        use candle_core::{backend::BackendStorage, op};
        Ok((x.unary_impl::<op::GeluErf>(layout)?, layout.shape().clone()))
    }
    fn bwd(&self, input: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let [x, y, gradient] = [input, y, gradient].map(|all| all.flatten_all()?.to_vec1::<f32>());
        let values = x?.into_iter().zip(y?).zip(gradient?).map(|((x, y), gradient)| {
            let share = if x.abs() < 1e-20 { 0.5 } else { y / x };
            gradient * (share + 0.398_942_3 * x * (-0.5 * x * x).exp())
        });
        Tensor::from_vec(values.collect(), input.shape(), input.device()).map(Some)
    }
}
