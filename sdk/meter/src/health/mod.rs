//! Reads the values of a graph, its gradients and its weights, for signs that training is broken.
//! Capture decides when, and the [worker](crate::worker) draws the conclusions.

mod cuts;
mod finite;
mod non_finite;
mod norms;
mod origin;
mod wrong_gradient;

pub(crate) use cuts::{AttentionCut, NormKind, Suspect, SuspectValues, find_suspects};
pub(crate) use finite::scalar;
pub(crate) use non_finite::NonFiniteWatch;
pub(crate) use norms::{NormSample, OpenNormSample, VariableNorms};
pub(crate) use origin::{Cause, NodePosition, Origin};
pub(crate) use wrong_gradient::{WrongGradient, conv1d_error, wrong_gradients};
