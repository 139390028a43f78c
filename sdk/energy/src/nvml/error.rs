//! The errors of loading NVML, and of reading or changing a GPU's settings through it.

use nvml_wrapper::error::NvmlError;

/// Why a GPU could not be read or set.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ControlError {
    #[error("NVML did not start ({0}). CANDLE_METER_NVML_LIB can name its library")]
    NoLibrary(NvmlError),
    #[error("this machine has {0} GPUs: choose one with --gpu. `nvidia-smi -L` lists the UUIDs")]
    NotOneGpu(u32),
    #[error(
        "there is no permission to {0}. That needs root, and in a container also CAP_SYS_ADMIN"
    )]
    NoPermission(&'static str),
    #[error("NVML could not {0}: {1}")]
    Call(&'static str, NvmlError),
}
