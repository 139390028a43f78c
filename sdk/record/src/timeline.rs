//! A step's timeline: its time as a sequence of segments.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::Nanos;

/// What a segment of a step was spent on. [`Parts`](crate::Parts) has the sum for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    /// Waiting for data.
    Data,
    /// The forward pass.
    Forward,
    /// A metered backward pass.
    Backward,
    /// A metered optimizer.
    Optimizer,
    /// The meter's own work.
    Meter,
    /// A phase inside the step. Its time does not count towards the step.
    Away,
    /// Everything else.
    #[serde(other)]
    Other,
}

impl Part {
    /// Its name in every file and export.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A period in which a step did one thing. It begins where the previous segment ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Segment {
    /// What the time was spent on.
    pub part: Part,
    /// The index in the step's `calls` of the innermost call. 0 means outside every layer.
    pub call: usize,
    /// Its length on the run's clock.
    pub duration_ns: Nanos,
    /// The same on the host's clock, if the run's is the device's.
    pub host_ns: Option<Nanos>,
}

/// The stored form is an array: a step has several segments for each call, and field names would
/// double its line.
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
    fn from(segment: Segment) -> Self {
        Self(
            segment.part,
            segment.call,
            segment.duration_ns,
            segment.host_ns,
        )
    }
}
