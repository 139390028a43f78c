//! A mark: the instant at which a thread starts to do something else.

use candle_meter_record::Part;
use candle_meter_record::clock::Instant;

use super::loaders::LoaderId;
use crate::graph::CallId;

/// What a thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Time that does not count in this trace: before its phase's first step, or in an inner phase.
    #[default]
    Suspended,
    /// Between two steps.
    Gap,
    Data(LoaderId),
    Forward(CallId),
    Backward(CallId),
    /// Running a layer's forward pass again, during a backward pass.
    Recompute(CallId),
    Optimizer,
    /// The meter's own work: attaching or removing probes, or calibrating.
    Meter,
}

/// The start of an activity.
pub(crate) struct Mark {
    pub(crate) at: Instant,
    pub(crate) activity: Activity,
    pub(crate) position: Position,
}

/// Where a mark is among the tensors. Only a detailed trace knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Position {
    Unknown,
    /// The mark took this id, so the tensors that are made after it have higher ones.
    Boundary(usize),
    /// The backward pass of the node with this id starts.
    Backward(usize),
    /// The node with this id is run again, to time it on a device.
    Rerun(usize),
}

impl Activity {
    /// The layer call that new tensors belong to.
    #[inline]
    pub(super) fn call(self) -> CallId {
        match self {
            Self::Forward(call) | Self::Recompute(call) => call,
            _ => CallId::UNOWNED,
        }
    }

    /// The part of a step that it is, and the layer call if it is in a pass.
    #[inline]
    pub(crate) fn part(self) -> (Part, CallId) {
        match self {
            Self::Forward(call) => (Part::Forward, call),
            Self::Backward(call) | Self::Recompute(call) => (Part::Backward, call),
            Self::Optimizer => (Part::Optimizer, CallId::UNOWNED),
            Self::Data(_) => (Part::Data, CallId::UNOWNED),
            Self::Gap | Self::Suspended | Self::Meter => (Part::Other, CallId::UNOWNED),
        }
    }

    #[inline]
    pub(super) fn is_outside_steps(self) -> bool {
        matches!(self, Self::Suspended | Self::Gap)
    }
}

impl Position {
    pub(crate) fn boundary(self) -> Option<usize> {
        match self {
            Self::Boundary(id) => Some(id),
            _ => None,
        }
    }
}
