//! What the meter has found out about a run.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::FindingCode;

/// Something that the user should know about the run or its figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// A stable name for what was found. It can be compared with a [`FindingCode`].
    pub code: String,
    /// The path of the layer concerned, if there is one.
    pub layer: Option<String>,
    /// The step at which it began, if there is one.
    pub step: Option<u64>,
    /// The evidence, and then what to do about it.
    pub message: String,
}

impl Finding {
    /// A finding about the run as a whole.
    #[doc(hidden)]
    pub fn new(code: FindingCode, message: impl Into<String>) -> Self {
        Self {
            code: code.to_string(),
            layer: None,
            step: None,
            message: message.into(),
        }
    }

    /// The same, about one layer.
    #[doc(hidden)]
    pub fn in_layer(self, layer: Option<impl Into<String>>) -> Self {
        let layer = layer.map(Into::into);
        Self { layer, ..self }
    }

    /// The same, from one step on.
    #[doc(hidden)]
    pub fn since(self, step: u64) -> Self {
        let step = Some(step);
        Self { step, ..self }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "warning[{}]: {}", self.code, self.message)
    }
}

/// What became of the model's parameters in the first training step. Each figure counts elements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gradients {
    /// They got a gradient.
    pub trained: u64,
    /// They lie behind an operation that has no backward pass.
    pub lost: u64,
    /// No optimizer has them, or the program detached their result.
    pub frozen: u64,
    /// The loss does not depend on them.
    pub unused: u64,
    /// The first few prefixes of the frozen ones' names.
    pub frozen_names: Vec<String>,
    /// And of the unused ones'.
    pub unused_names: Vec<String>,
}
