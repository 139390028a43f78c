//! One row of a trial.

use std::collections::BTreeMap;

use candle_meter_analysis::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
use candle_meter_record::{RESERVED_KIND, UNOWNED_PATH};
use serde::{Deserialize, Serialize};

// The indices of the reserved rows, with which every trial begins.
pub(crate) const DATA: usize = 0;
pub(crate) const OPTIMIZER: usize = 1;
pub(crate) const OTHER: usize = 2;
pub(crate) const UNOWNED: usize = 3;
pub(super) const RESERVED: [&str; 4] = [DATA_PATH, OPTIMIZER_PATH, OTHER_PATH, UNOWNED_PATH];

/// A layer without its children, or a reserved part of the step. The counts come from the first
/// training step, and have no noise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) path: String,
    pub(crate) kind: String,
    /// An inferred layer that is in no other has `(unowned)` as its parent.
    #[serde(skip)]
    pub(crate) parent: Option<usize>,
    /// The parent's path, if this layer is inferred.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) inferred_in: Option<String>,
    pub(crate) parameters: u64,
    pub(crate) nodes: u64,
    /// What it retains at one time, with its constants.
    pub(crate) activation_bytes: u64,
    /// The results of its operators in all passes, which is what a baseline of release 0.1 has.
    #[serde(skip)]
    pub(crate) result_bytes: u64,
    /// Empty if it is unknown.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) nodes_by_operator: BTreeMap<String, u64>,
    /// The same for the activation bytes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) bytes_by_operator: BTreeMap<String, u64>,
}

impl Row {
    pub(crate) fn is_inferred(&self) -> bool {
        self.inferred_in.is_some()
    }

    /// If this differs between the sides, the layer was replaced and not just reimplemented.
    pub(crate) fn identity(&self) -> (&str, &str, u64) {
        (&self.path, &self.kind, self.parameters)
    }

    pub(crate) fn reserved() -> Vec<Self> {
        Vec::from(RESERVED.map(|path| Self {
            path: path.into(),
            kind: RESERVED_KIND.into(),
            ..Self::default()
        }))
    }
}
