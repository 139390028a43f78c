//! A step's time, in the order in which it passed.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// What a stretch of a step went on. [`Parts`](crate::Parts) has the sum of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the fields of `Parts` say what they are")]
pub enum Part {
    Data,
    Forward,
    Backward,
    Optimizer,
    Meter,
    /// Not the step's time, but that of a phase inside it.
    Away,
    #[serde(other)]
    Other,
}

impl Part {
    /// Its name in every file and export.
    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Meter => "meter",
            Self::Away => "away",
            Self::Other => "other",
        }
    }
}

/// A time in which a step did one thing. It begins where the one before it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Segment {
    /// What it went on.
    pub part: Part,
    /// The innermost call that it belongs to, by its place among the step's. 0 is no layer's.
    pub call: usize,
    /// Its length on the run's clock.
    pub duration_ns: Nanos,
    /// The same on the host's clock, if the run's is the device's.
    pub host_ns: Option<Nanos>,
}

/// An array, as a step has a few stretches for every call and their keys would double its line.
#[derive(Serialize, Deserialize)]
struct Stored(
    Part,
    usize,
    Nanos,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<Nanos>,
);

impl From<Stored> for Segment {
    fn from(Stored(part, call, duration_ns, host_ns): Stored) -> Self {
        Self {
            part,
            call,
            duration_ns,
            host_ns,
        }
    }
}

impl From<Segment> for Stored {
    fn from(stretch: Segment) -> Self {
        Self(
            stretch.part,
            stretch.call,
            stretch.duration_ns,
            stretch.host_ns,
        )
    }
}
