//! What capture tells of memory: the account of a pass, and where memory ran out.

use candle_core::{Error, Tensor};
use candle_meter_record::{OutOfMemory, Shortage};

use super::local;
use super::thread_state::ThreadState;
use crate::memory::{Blocks, HeldOutside, MemorySnapshot};

/// In the errors of CUDA's driver, and of cuBLAS.
const OUT_OF_MEMORY: [&str; 2] = ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"];

/// Gives the step a snapshot of the pass that is about to run, if that is the largest so far. It is
/// taken now because the pass may fail.
pub(super) fn take_snapshot(state: &mut ThreadState, loss: &Tensor, blocks: &Blocks) -> Option<()> {
    state.frame.step.as_ref()?;
    let (session, trace) = (&state.session, &mut state.frame.trace);
    let graph = trace.snapshots.iter().next_back()?;
    let peak = state.memory.new_peak(graph, &session.memory)?;
    let mapped = session.variables().parameters().unwrap_or_default();
    let held = HeldOutside {
        allocated_bytes: peak.allocated_bytes,
        mapped_bytes: mapped.iter().map(|parameter| parameter.bytes).sum(),
        optimizers: local::optimizers().memory(),
        is_accumulating: trace.passes > 1,
    };
    trace.memory = Some(MemorySnapshot::new(graph, loss.device(), blocks, held).into());
    Some(())
}

/// Notes where the thread is, if the error is the first that says that a GPU's memory is full.
#[cold]
pub(crate) fn note_error(error: &Error) {
    local::with_active(|state| {
        let (text, noted) = (error.to_string(), &state.frame.trace.out_of_memory);
        let is_device = |known: &OutOfMemory| known.shortage == Shortage::Device;
        if !noted.as_deref().is_some_and(is_device)
            && OUT_OF_MEMORY.iter().any(|code| text.contains(code))
        {
            state.note_shortage(Shortage::Device);
        }
        Some(())
    });
}
