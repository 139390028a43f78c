//! Boilerplate for the custom operations that the meter adds to graphs. candle wants a forward
//! method for each backend, and these macros write them.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{Layout, Result, Shape};

/// The name of the empty nodes that the meter adds to a graph.
pub(crate) const PLACEHOLDER: &str = "candle-meter's placeholder operation";
/// The name of the node that has a recomputed block's result.
pub(crate) const RECOMPUTATION: &str = "candle-meter recomputation";

/// The name and the forward methods of an operation that returns zeros of `$shape`. It takes one
/// `_` for each input after the first.
macro_rules! zeros_of_shape {
    ($shape:expr; $($more:tt)*) => {
        fn name(&self) -> &'static str {
            $crate::graph::PLACEHOLDER
        }

        fn cpu_fwd(&self, _: &CpuStorage, _: &Layout $(, $more: &CpuStorage, $more: &Layout)*)
        -> Result<(CpuStorage, Shape)> {
            let shape = Shape::from($shape);
            Ok((CpuStorage::F32(vec![0.0; shape.elem_count()]), shape))
        }

        // A scalar on a device without memory pools, where `cuMemAlloc` refuses a size of 0.
        fn cuda_fwd(&self, first: &CudaStorage, _: &Layout $(, $more: &CudaStorage, $more: &Layout)*)
        -> Result<(CudaStorage, Shape)> {
            let zeros = |shape: Shape| Ok((first.device().zeros_impl(&shape, DType::F32)?, shape));
            zeros(Shape::from($shape)).or_else(|_: candle_core::Error| zeros(Shape::from(())))
        }

        // Always a scalar, as Metal has no empty buffers.
        fn metal_fwd(&self, first: &MetalStorage, _: &Layout $(, $more: &MetalStorage, $more: &Layout)*)
        -> Result<(MetalStorage, Shape)> {
            let shape = Shape::from(());
            Ok((first.device().zeros_impl(&shape, DType::F32)?, shape))
        }
    };
}

pub(crate) use zeros_of_shape;

/// The name and the forward methods of a `CustomOp2` that gives a copy of its second input.
macro_rules! copy_of_second {
    ($name:literal) => {
        fn name(&self) -> &'static str {
            $name
        }

        copy_of_second!(cpu_fwd, CpuStorage);
        copy_of_second!(cuda_fwd, CudaStorage);
        copy_of_second!(metal_fwd, MetalStorage);
    };
    ($method:ident, $storage:ty) => {
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            second: &$storage,
            layout: &Layout,
        ) -> Result<($storage, Shape)> {
            copy_storage(second, layout)
        }
    };
}

pub(crate) use copy_of_second;

/// A contiguous copy, as the result of a custom operation.
pub(crate) fn copy_storage<S>(source: &S, layout: &Layout) -> Result<(S, Shape)>
where
    S: BackendStorage<Device: BackendDevice<Storage = S>>,
{
    let mut copy = source.device().zeros_impl(layout.shape(), source.dtype())?;
    source.copy_strided_src(&mut copy, 0, layout)?;
    Ok((copy, layout.shape().clone()))
}
