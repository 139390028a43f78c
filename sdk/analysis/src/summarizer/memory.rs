//! Splits the memory of a training step into parameters, gradients, activations and the rest.

use candle_meter_record::{Memory, Peak};

use crate::MemorySummary;

impl MemorySummary {
    pub(super) fn new(memory: &Memory, measured: Option<Peak>, device: &str) -> Self {
        let on_gpu = if device.starts_with("metal") {
            "metal"
        } else {
            "cuda-pool"
        };
        let recomputed = memory.stages.iter().filter(|stage| stage.recomputed);
        let level = memory.level(|stage| stage.recomputed);
        Self {
            parameter_bytes: memory.parameter_bytes,
            gradient_bytes: memory.gradient_bytes,
            optimizer_bytes: memory.optimizer_bytes,
            other_bytes: memory.other_bytes,
            activation_bytes: level.retained_bytes,
            transient_bytes: level.peak_bytes.saturating_sub(level.retained_bytes),
            peak_bytes: memory.peak_bytes(|stage| stage.recomputed),
            unplanned_peak_bytes: memory.peak_bytes(|_| false),
            recomputed_blocks: recomputed.count(),
            measured_peak_bytes: measured.map(|peak| peak.bytes),
            measured_peak_of: measured.map(|peak| {
                if peak.is_device_memory {
                    on_gpu
                } else {
                    "process"
                }
                .into()
            }),
        }
    }
}
