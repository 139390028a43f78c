//! Everything that runs on the training thread. It only notes what the thread is doing and since
//! when; the [worker](crate::worker) turns those notes into records.
//!
//! The main files, each of which calls only those below it:
//!
//! | File | Job |
//! |---|---|
//! | [`backward`], [`update`], [`replay`] | Time backward passes, optimizer updates and recomputed blocks |
//! | [`health`] | Looks for NaN and gradient cuts, and samples norms |
//! | [`probe`] | Graph nodes that write a mark when the backward pass reaches them |
//! | [`local`] | The thread-local state, and [`enter`], which opens a layer |
//! | [`thread_state`] | One thread's open steps and phases, for one meter |
//! | [`session`], [`queue`] | What a meter's threads share, and the queue to the worker |
//! | [`id_sampler`], [`burst`], [`reruns`] | Time forward operators, on a CPU and on a GPU |
//! | [`marking`], [`trace`], [`mark`] | One step as a list of timestamped marks |

mod backward;
mod burst;
mod calls;
mod coverage;
mod health;
mod health_notes;
mod id_sampler;
mod loaders;
mod local;
mod mark;
mod marking;
mod memory;
mod optimizers;
mod phase;
mod probe;
mod queue;
mod replay;
mod reruns;
mod results;
mod sampler;
mod scope_id;
mod session;
mod site;
mod slow_steps;
#[cfg(feature = "tracing")]
mod spans;
mod step;
mod steps;
mod thread_state;
mod trace;
mod update;

pub(crate) use backward::{BackwardGuard, begin_backward, begin_probe_cleanup, inspect_gradients};
pub(crate) use calls::CallSite;
pub(crate) use health::COVERED_STEPS;
pub(crate) use health_notes::{Sample, Update};
pub(crate) use id_sampler::{IdSample, IdSampler, PassStart};
pub(crate) use loaders::LoaderId;
pub use local::enter;
pub(crate) use local::{
    activate_state, begin_fetch, begin_overhead, begin_overhead_in, is_any_meter_running,
    optimizers, register_optimizer, start_session, stop_session, stray_layer_calls, warn,
    with_state,
};
pub(crate) use mark::{Activity, Mark, Position};
pub(crate) use memory::note_error;
pub(crate) use optimizers::OptimizerParams;
pub(crate) use queue::{TraceReceiver, TraceSender, trace_queue};
pub(crate) use replay::{
    BlockPosition, attach_inner_probes, begin_replay, block_position, snapshot_dropped_graph,
};
pub(crate) use results::observe;
pub use results::{Returned, WithTensors, WithoutTensors, run_once};
pub(crate) use scope_id::ScopeId;
pub(crate) use session::{Instruments, Session};
pub use site::Site;
pub(crate) use site::{Identity, Origin, truncate_name};
pub(crate) use slow_steps::SlowStepDetector;
#[cfg(feature = "tracing")]
pub(crate) use spans::spans_are_missing;
#[cfg(feature = "tracing")]
pub use spans::{tracing_layer, tracing_layer_for};
pub(crate) use step::{OpenStep, StepInfo};
pub(crate) use thread_state::ThreadState;
pub(crate) use trace::{Trace, TraceKind};
pub(crate) use update::{begin_backward_step, begin_update, end_backward_step, note_update};

/// Without the feature `tracing`, a program cannot have asked for spans.
#[cfg(not(feature = "tracing"))]
pub(crate) fn spans_are_missing() -> bool {
    false
}
