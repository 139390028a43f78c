//! The two modes of an export: while a run trains, or afterwards from its file.

use jiff::SignedDuration;

/// Whether the run is live or stored, which decides the timestamps and how a slow collector is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The export never blocks, and drops what the collector does not accept in time.
    Live,
    /// The export waits for the collector, and gives up only if the collector accepts nothing.
    Stored {
        /// Added to every timestamp.
        shift: SignedDuration,
    },
}
