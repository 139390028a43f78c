//! Where the memory of a training step goes.

use candle_meter_record::{Memory, Peak};
use serde::Serialize;

use crate::text::cell;
use crate::{Column, Page, Table};

/// The memory of the largest training step that had detail, beside the peak that was measured.
///
/// The parts add up to `peak_bytes`, which is modelled.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MemorySummary {
    /// The model's variables.
    pub parameter_bytes: u64,
    /// Their gradients.
    pub gradient_bytes: u64,
    /// The state of a metered `SGD` or `AdamW`. Any other's is in `other_bytes`.
    pub optimizer_bytes: Option<u64>,
    /// Whatever else the heap or the CUDA pool held between the first steps.
    pub other_bytes: Option<u64>,
    /// What the graph retains, with its constants.
    pub activation_bytes: u64,
    /// What the backward pass or the update needs on top of that.
    pub transient_bytes: u64,
    /// All of those.
    pub peak_bytes: u64,
    /// The same if nothing were recomputed.
    pub unplanned_peak_bytes: u64,
    /// How many blocks were recomputed.
    pub recomputed_blocks: usize,
    /// The most that the process has had at once.
    pub measured_peak_bytes: Option<u64>,
    /// `cuda-pool`, `metal` or `process`. The process's has its code, and what the allocator holds back.
    pub measured_peak_of: Option<String>,
}

impl MemorySummary {
    pub(crate) fn new(memory: &Memory, measured: Option<Peak>, device: &str) -> Self {
        let on_gpu = if device.starts_with("metal") {
            "metal"
        } else {
            "cuda-pool"
        };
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
            recomputed_blocks: memory.stages.iter().filter(|it| it.recomputed).count(),
            measured_peak_bytes: measured.map(|peak| peak.bytes),
            measured_peak_of: measured.map(|it| if it.of_pool { on_gpu } else { "process" }.into()),
        }
    }

    pub(crate) fn write(&self, page: &mut Page) {
        let activations = match self.recomputed_blocks {
            0 => "counted".to_owned(),
            blocks => format!("counted; blocks recomputed: {blocks}"),
        };
        let peak = match self.recomputed_blocks {
            0 => "modelled".to_owned(),
            _ => format!(
                "modelled, and {} unplanned",
                cell::bytes(Some(self.unplanned_peak_bytes))
            ),
        };
        let mut table = Table::new(Column::names("Memory", 14), [("", 10), ("share", 6)]);
        for (name, bytes, basis) in [
            ("parameters", Some(self.parameter_bytes), "counted"),
            ("gradients", Some(self.gradient_bytes), "counted"),
            ("optimizer", self.optimizer_bytes, "counted"),
            (
                "other",
                self.other_bytes,
                "measured between the first steps",
            ),
            ("activations", Some(self.activation_bytes), &activations),
            ("transient", Some(self.transient_bytes), "modelled"),
            ("peak", Some(self.peak_bytes), &peak),
        ] {
            let share = bytes.map(|bytes| cell::share(bytes as f64, self.peak_bytes as f64));
            let row = table.row([
                name.to_owned(),
                cell::bytes(bytes),
                share.unwrap_or_default(),
            ]);
            row.note = bytes.map_or("", |_| basis).to_owned();
        }
        if let Some(whose) = self.measured_peak_of.as_deref() {
            let cells = [
                "measured peak".to_owned(),
                cell::bytes(self.measured_peak_bytes),
                String::new(),
            ];
            table.row(cells).note = match whose {
                "process" => "of the whole process, with its code".to_owned(),
                "metal" => "the most seen on the Metal device".to_owned(),
                _ => "of the CUDA pool".to_owned(),
            };
        }
        page.section("Memory").table(table);
    }
}
