//! Findings, which are warnings about a run, and which of its parameters get a gradient.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::FindingCode;

/// A warning about the training, or about how far the run's figures can be trusted.
///
/// ```
/// # use candle_meter_record::{Finding, FindingCode};
/// fn cut_layer(findings: &[Finding]) -> Option<&str> {
///     let cut = findings.iter().find(|finding| finding.code == FindingCode::GradientCut)?;
///     cut.layer.as_deref()
/// }
/// ```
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

    /// Sets the layer that the finding is about.
    #[doc(hidden)]
    pub fn in_layer(self, layer: Option<impl Into<String>>) -> Self {
        let layer = layer.map(Into::into);
        Self { layer, ..self }
    }

    /// Sets the step at which the problem began.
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

/// Which of the model's parameters have had a gradient. The counts are of
/// elements, not tensors.
///
/// ```
/// # use candle_meter_record::Gradients;
/// fn check_fine_tuning(gradients: &Gradients) {
///     assert_eq!(gradients.lost, 0, "some parameters are cut off from the loss");
///     println!("{} parameters train, and {:?} are frozen", gradients.trained, gradients.frozen_names);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gradients {
    /// Parameters that got a gradient.
    pub trained: u64,
    /// Parameters that got none, because an operation after them has no backward pass.
    pub lost: u64,
    /// Parameters that no optimizer has, or whose result the program detached.
    pub frozen: u64,
    /// Parameters that the loss does not depend on.
    pub unused: u64,
    /// The first few name prefixes of the frozen parameters.
    pub frozen_names: Vec<String>,
    /// The first few name prefixes of the unused parameters.
    pub unused_names: Vec<String>,
}
