/// Equals `AdamW`, in f32 on a CPU.
struct FusedAdamW { all: Vec<(Var, Vec<[f32; 2]>)>, params: ParamsAdamW, steps: i32 }
impl Optimizer for FusedAdamW {
    type Config = ParamsAdamW;
    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let all = vars.iter().map(|var| (var.clone(), vec![[0.0; 2]; var.elem_count()]));
        Ok(Self { all: all.collect(), params, steps: 0 })
    }
    fn learning_rate(&self) -> f64 { self.params.lr }
    fn set_learning_rate(&mut self, lr: f64) { self.params.lr = lr }
    fn step(&mut self, gradients: &candle_core::backprop::GradStore) -> Result<()> {
        self.steps += 1;
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let [s1, s2] = [beta1, beta2].map(|beta| (1.0 / (1.0 - beta.powi(self.steps))) as f32);
        let [lr, eps, decay] = [lr, eps, weight_decay].map(|x| x as f32);
        let [a, b] = [beta1, beta2].map(|beta| (1.0 - beta) as f32);
        for (var, moments) in &mut self.all {
            let Some(gradient) = gradients.get(var) else { continue };
            let mut weights = var.flatten_all()?.to_vec1::<f32>()?;
            let gradient = gradient.flatten_all()?.to_vec1::<f32>()?;
            for ((w, g), [m, v]) in weights.iter_mut().zip(gradient).zip(moments) {
                (*m, *v) = (*m + a * (g - *m), *v + b * (g * g - *v));
                *w -= lr * (decay * *w + *m * s1 / ((*v * s2).sqrt() + eps));
            }
            var.set(&Tensor::from_vec(weights, var.shape(), var.device())?)?;
        }
        Ok(())
    }
}
