/// Use it as `x.broadcast_matmul(&weight)`. `FanOut` keeps the scale that `linear` starts with.
fn transposed_weight(inputs: usize, outputs: usize, vb: VarBuilder<'_>) -> Result<Tensor> {
    use candle_nn::init::{FanInOut::FanOut, Init, NonLinearity::ReLU, NormalOrUniform::Normal};
    let init = Init::Kaiming { dist: Normal, fan: FanOut, non_linearity: ReLU };
    vb.get_with_hints((inputs, outputs), "weight", init)
}
