//! The nodes that stand for a recomputed block in candle's graph.
//!
//! An operation has at most three inputs, so the block's result hangs from a chain of empty nodes, each
//! of which has one of its targets as an input. The result's backward pass works out all their
//! gradients, and each link then hands over its own. So they reach candle's store as any others do.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Error, Layout, MetalStorage, Result,
    Shape, Storage, Tensor,
};

use super::block::Block;
use crate::capture::{copy_of_second, copy_storage, zeros_of_shape};

/// The gradients that links have yet to hand over, the last link's last. Two threads may take one
/// graph backward at once.
type Pending = Arc<Mutex<HashMap<ThreadId, Vec<Tensor>>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of `result` that depends on the block's targets.
pub(super) fn tie(result: Tensor, block: Block) -> Result<Tensor> {
    let pending = Pending::default();
    let mut chain = None::<Tensor>;
    for target in block.targets() {
        let link = Link(pending.clone());
        chain = Some(match chain {
            None => target.apply_op1(link)?,
            Some(chain) => chain.apply_op2(target, link)?,
        });
    }
    let Some(chain) = chain else {
        return Ok(result);
    };
    chain.apply_op1(Output {
        result: Mutex::new(Some(result)),
        block,
        pending,
    })
}

/// A scalar whose backward pass starts by giving `output` this gradient.
pub(super) fn seed(output: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    output.apply_op1(Seed(gradient.clone()))
}

/// A copy of `value` that depends on `anchor`, and whose backward pass fails with this message.
pub(super) fn refuse_backward(anchor: &Tensor, value: &Tensor, message: String) -> Result<Tensor> {
    anchor.apply_op2(value, Refusal(message))
}

struct Refusal(String);

impl CustomOp2 for Refusal {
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

struct Output {
    /// Until it has been copied.
    result: Mutex<Option<Tensor>>,
    block: Block,
    pending: Pending,
}

impl Output {
    fn copy<S: BackendStorage<Device: BackendDevice<Storage = S>>>(
        &self,
        own: fn(&Storage) -> Option<&S>,
    ) -> Result<(S, Shape)> {
        let elsewhere = || Error::msg("a recomputed block must keep to one device");
        let result = lock(&self.result).take().ok_or_else(elsewhere)?;
        let (storage, layout) = result.storage_and_layout();
        copy_storage(own(&storage).ok_or_else(elsewhere)?, layout)
    }
}

impl CustomOp1 for Output {
    fn name(&self) -> &'static str {
        "candle-meter recomputation"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.copy(|storage| match storage {
            Storage::Cpu(storage) => Some(storage),
            _ => None,
        })
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.copy(|storage| match storage {
            Storage::Cuda(storage) => Some(storage),
            _ => None,
        })
    }

    fn metal_fwd(&self, _: &MetalStorage, _: &Layout) -> Result<(MetalStorage, Shape)> {
        self.copy(|storage| match storage {
            Storage::Metal(storage) => Some(storage),
            _ => None,
        })
    }

    fn bwd(&self, chain: &Tensor, result: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let gradients = self.block.backward(result, gradient)?;
        lock(&self.pending).insert(thread::current().id(), gradients);
        Ok(Some(chain.detach()))
    }
}

struct Link(Pending);

impl Link {
    fn gradient(&self) -> Result<Option<Tensor>> {
        let gradient = lock(&self.0)
            .get_mut(&thread::current().id())
            .and_then(Vec::pop);
        gradient
            .map(Some)
            .ok_or_else(|| Error::msg("a recomputed block's gradient is missing"))
    }
}

impl CustomOp1 for Link {
    zeros_of_shape!(0;);

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        self.gradient()
    }
}

impl CustomOp2 for Link {
    zeros_of_shape!(0; _);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        empty: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(empty.clone()), self.gradient()?))
    }
}

struct Seed(Tensor);

impl CustomOp1 for Seed {
    zeros_of_shape!((););

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}
