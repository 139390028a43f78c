//! Two custom operations that a block's own backward pass needs.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Error, Layout, MetalStorage, Result,
    Shape, Tensor,
};

use crate::graph::{copy_of_second, copy_storage, zeros_of_shape};

/// A scalar whose backward pass starts by giving `output` this gradient.
pub(super) fn seed_gradient(output: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    output.apply_op1(SeedGradient(gradient.clone()))
}

struct SeedGradient(Tensor);

impl CustomOp1 for SeedGradient {
    zeros_of_shape!((););

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

/// A copy of `value` that depends on `input`, and whose backward pass fails with this message.
pub(super) fn fail_on_backward(input: &Tensor, value: &Tensor, message: String) -> Result<Tensor> {
    input.apply_op2(value, FailOnBackward(message))
}

struct FailOnBackward(String);

impl CustomOp2 for FailOnBackward {
    copy_of_second!("a gradient of a recomputed block");

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Err(Error::msg(self.0.clone()))
    }
}
