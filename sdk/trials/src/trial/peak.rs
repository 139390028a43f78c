//! The peak memory of a pass, as far as its graph alone decides it.

use candle_meter_record::{Backend, Memory, Pass};
use serde::{Deserialize, Serialize};

/// It is the same on every machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PassPeak {
    /// The activations, the gradients and the temporary tensors.
    pub(crate) bytes: u64,
    /// The last of those.
    pub(crate) transient_bytes: u64,
}

impl PassPeak {
    /// `None` if the account has no graph.
    pub(super) fn of(account: &Memory) -> Option<Self> {
        let mut own = Memory {
            gradient_bytes: account.gradient_bytes,
            stages: account.stages.clone(),
            ..Memory::default()
        };
        // A convolution's buffers depend on the device and the threads.
        let pass = Pass {
            backend: Backend::Cpu(1),
            ..account.pass.as_deref()?.clone()
        };
        pass.measure(&mut own.stages);
        let [.., transient_bytes] = own.parts_of_peak();
        Some(Self {
            bytes: own.own_peak_bytes(),
            transient_bytes,
        })
    }
}
