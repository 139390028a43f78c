//! The nodes that stand for a recomputed block in candle's graph.
//!
//! An operation has at most three inputs, so the block's result is attached to a chain of empty
//! nodes, or links, each of which has one of its targets as an input. The result's backward pass
//! computes all their gradients, and each link then returns its own. So they reach candle's store
//! as any others do.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Error, Layout, MetalStorage, Result,
    Shape, Storage, Tensor,
};

use super::block::Block;
use crate::graph::{RECOMPUTATION, copy_storage, zeros_of_shape};
use crate::sync::lock;

/// The gradients that links have yet to return, in the order of the chain. They are kept by thread,
/// as two threads may run backward passes on one graph at once.
type PendingGradients = Arc<Mutex<HashMap<ThreadId, Vec<Tensor>>>>;

/// A copy of `result` that depends on the block's targets.
pub(super) fn attach(result: Tensor, block: Block) -> Result<Tensor> {
    let pending = PendingGradients::default();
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
    chain.apply_op1(BlockOutput {
        result: Mutex::new(Some(result)),
        block,
        pending,
    })
}

/// The node that has the block's result, and runs its backward pass.
struct BlockOutput {
    /// Taken when the forward method copies it.
    result: Mutex<Option<Tensor>>,
    block: Block,
    pending: PendingGradients,
}

impl BlockOutput {
    fn copy<S: BackendStorage<Device: BackendDevice<Storage = S>>>(
        &self,
        own: fn(&Storage) -> Option<&S>,
    ) -> Result<(S, Shape)> {
        let elsewhere = || {
            Error::msg(
                "a recomputed block must have its inputs, variables and result on one device",
            )
        };
        let result = lock(&self.result).take().ok_or_else(elsewhere)?;
        let (storage, layout) = result.storage_and_layout();
        copy_storage(own(&storage).ok_or_else(elsewhere)?, layout)
    }
}

impl CustomOp1 for BlockOutput {
    fn name(&self) -> &'static str {
        RECOMPUTATION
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

struct Link(PendingGradients);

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
