//! [`MeasuredRun`], what a stored run of the requested work showed. It replaces the prediction for
//! the machine that it ran on.

use candle_meter_analysis::{CPU, Component, Device, Gpus};
use candle_meter_prices::Shape;
use candle_meter_report::StoredRun;

pub(super) struct MeasuredRun {
    gpu: Device,
    gpu_count: u32,
    /// The machine in its tariff, if it has one.
    machine: Option<Shape>,
    pub(super) step_s: f64,
    /// The share of the time in which its GPUs were busy.
    pub(super) busy_share: Option<f64>,
    /// The power of all its GPUs together.
    pub(super) watts: Option<f64>,
}

impl MeasuredRun {
    /// Returns `None` unless the run was on known GPUs in a single host.
    pub(super) fn new(run: &StoredRun, spec_sheets: &Gpus) -> Option<Self> {
        let (header, summary) = (&run.first().run, run.summary());
        let ranks = &summary.job.ranks;
        if header.device == CPU || ranks.iter().any(|rank| rank.host != ranks[0].host) {
            return None;
        }
        let components = summary.energy.components.iter();
        let gpus: Vec<_> = components.filter(|part| part.gpu.is_some()).collect();
        let sum = |figure: fn(&Component) -> Option<f64>| {
            let sum: Option<f64> = gpus.iter().copied().map(figure).sum();
            sum.filter(|_| !gpus.is_empty())
        };
        let machine = header
            .tariff
            .as_ref()
            .and_then(|tariff| tariff.machine.as_ref());
        Some(Self {
            gpu: spec_sheets.find(header.device_name.as_ref()?).ok()?,
            gpu_count: header.job.ranks,
            machine: machine.and_then(|name| Shape::parse(name, |_| true).ok()),
            step_s: summary.training.step_ms.mean? / 1e3,
            busy_share: sum(|part| part.gpu.as_ref()?.utilization_percent)
                .map(|percent| percent / 100.0 / gpus.len() as f64),
            watts: sum(|part| part.power_avg_w),
        })
    }

    /// Whether it ran on `shape`, whose GPU is `gpu`. A run that names no machine matches every
    /// machine with its GPUs.
    pub(super) fn ran_on(&self, shape: &Shape, gpu: &Device) -> bool {
        let is_same = |own: &Shape| own.provider == shape.provider && own.machine == shape.machine;
        self.gpu == *gpu
            && self.gpu_count == shape.gpus
            && self.machine.as_ref().is_none_or(is_same)
    }
}
