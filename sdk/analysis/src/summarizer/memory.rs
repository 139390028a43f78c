//! Splits a run's peak memory into parameters, gradients, activations and the rest.

use candle_meter_record::{HeldTensor, MemoryPoint, Part, Peak};

use crate::layer_rows::{Layers, path_of};
use crate::memory_tracker::MemoryTracker;
use crate::{MemorySummary, TensorSummary};

impl MemorySummary {
    pub(super) fn new(
        tracker: &MemoryTracker,
        layers: &Layers,
        measured: Option<Peak>,
        device: &str,
    ) -> Option<Self> {
        let memory = tracker.account()?;
        let source = |peak: Peak| match peak.is_device_memory {
            false => "process",
            true if device.starts_with("metal") => "metal",
            true => "cuda-pool",
        };
        let [activation_bytes, gradient_bytes, transient_bytes] = memory.parts_of_peak();
        // A pool knows its peak exactly. With cuDNN, convolutions need less than the account has.
        let exact = measured.filter(|&peak| source(peak) == "cuda-pool" && memory.curve.is_some());
        let excess = exact
            .map_or(0, |peak| memory.own_peak_bytes().saturating_sub(peak.bytes))
            .min(transient_bytes);
        let training_peak_bytes = memory.own_peak_bytes() - excess;
        let outside = tracker
            .highest(|peak| !peak.training)
            .map_or(0, |peak| peak.bytes);

        let curve = memory.curve.as_deref();
        let tensor = |held: &HeldTensor| TensorSummary {
            layer: path_of(layers, held.layer),
            op: held.op.clone(),
            shape: held.shape.clone(),
            count: held.count,
            bytes: held.bytes,
        };
        let peak_layer = match curve.and_then(|curve| curve.peak()) {
            Some(MemoryPoint(_, Part::Forward | Part::Backward, layer, _)) => {
                Some(path_of(layers, layer))
            }
            _ => None,
        };
        Some(Self {
            parameter_bytes: memory.parameter_bytes,
            frozen_bytes: memory.frozen_bytes,
            gradient_bytes,
            optimizer_bytes: memory.optimizer_bytes,
            optimizer_is_counted: memory.optimizer_is_counted,
            other_bytes: memory.other_bytes,
            activation_bytes,
            transient_bytes: transient_bytes - excess,
            unexplained_bytes: memory.unexplained_bytes,
            outside_training_bytes: outside.saturating_sub(training_peak_bytes),
            peak_bytes: training_peak_bytes.max(outside),
            training_peak_bytes,
            peak_layer,
            peak_operator: curve.and_then(|curve| curve.peak_operator.clone()),
            largest_tensors: curve
                .iter()
                .flat_map(|curve| &curve.largest)
                .map(tensor)
                .collect(),
            unplanned_peak_bytes: memory.peak_bytes(|_| false).saturating_sub(excess),
            recomputed_blocks: memory
                .stages
                .iter()
                .filter(|stage| stage.recomputed)
                .count(),
            measured_peak_bytes: measured.map(|peak| peak.bytes),
            measured_peak_of: measured.map(|peak| source(peak).to_owned()),
        })
    }
}
