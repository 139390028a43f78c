//! Activation recomputation (gradient checkpointing): blocks that drop their activations, and run
//! again in the backward pass. It works with a meter or without.
//!
//! A call goes from [`wrappers`] to [`forward`], which asks the [`policy`] and makes the
//! [`first_run`]. The [`nodes`] that stand for it in candle's graph later run the [`block`] again.

mod block;
mod cap;
mod compare;
mod dropout;
mod fingerprint;
mod first_run;
mod forward;
mod layout;
mod local;
mod mutation;
mod name;
mod nodes;
mod ops;
mod policy;
mod proxies;
mod registry;
mod rng;
mod wrappers;

pub use dropout::Dropout;
pub(crate) use local::{after_backward, with_blocks};
pub(crate) use mutation::WatchGuard;
pub(crate) use policy::{Policy, PolicyGuard};
pub use rng::replayed;
pub(crate) use rng::{record_draws, replay_draws};
pub use wrappers::{Recompute, RecomputeT};
