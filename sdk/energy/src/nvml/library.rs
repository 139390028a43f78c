//! Loads and unloads NVML.

use std::mem::ManuallyDrop;
use std::path::Path;

use nvml_wrapper::Nvml;

use super::error::ControlError;

/// A loaded NVML.
pub(crate) enum Library {
    Complete(Nvml),
    /// The library lacks `nvmlShutdown`. Dropping it would panic in nvml-wrapper, so it stays loaded.
    WithoutShutdown(ManuallyDrop<Nvml>),
}

impl Library {
    /// Loads the library at `path`, or else the system's.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, ControlError> {
        let mut builder = Nvml::builder();
        if let Some(path) = path {
            builder.lib_path(path.as_os_str());
        }
        let nvml = builder.init().map_err(ControlError::NoLibrary)?;
        Ok(match nvml.lib().nvmlShutdown {
            Ok(_) => Self::Complete(nvml),
            Err(_) => Self::WithoutShutdown(ManuallyDrop::new(nvml)),
        })
    }

    pub(crate) fn nvml(&self) -> &Nvml {
        match self {
            Self::Complete(nvml) => nvml,
            Self::WithoutShutdown(nvml) => nvml,
        }
    }
}
