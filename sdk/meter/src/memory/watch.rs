//! All that watches a run's memory, as one handle.

use std::path::Path;
use std::sync::Arc;

use candle_core::Device;

use super::abort::on_failed_allocation;
use super::crash_file::{CrashFile, TensorCounter};
use super::gauge;
use super::running::RunningWork;
use super::sampler::MemorySampler;

#[derive(Clone)]
pub(crate) struct MemoryWatch {
    pub(crate) running: Arc<RunningWork>,
    /// `None` if its thread could not start. Only accounts then tell the peaks.
    pub(crate) sampler: Option<MemorySampler>,
    crash_file: Arc<CrashFile>,
    device: Device,
}

impl MemoryWatch {
    pub(crate) fn start(device: &Device, run_file: &Path, tensors: TensorCounter) -> Self {
        let running = Arc::<RunningWork>::default();
        let crash_file = CrashFile::new(run_file, running.clone(), tensors);
        on_failed_allocation(&crash_file);
        Self {
            sampler: MemorySampler::spawn(device, crash_file.clone()).ok(),
            running,
            crash_file,
            device: device.clone(),
        }
    }

    /// Takes a reading, and returns what is allocated now.
    pub(crate) fn read(&self) -> Option<u64> {
        match &self.sampler {
            Some(sampler) => sampler.read(),
            None => gauge::allocated_bytes(&self.device),
        }
    }

    /// For the start of work that has not run often, whose peak is yet to be found.
    pub(crate) fn expect_rise(&self) {
        let allocated = self.read();
        self.running
            .update(|work| work.initial_bytes = work.initial_bytes.or(allocated));
        self.sampler.iter().for_each(MemorySampler::expect_rise);
    }

    /// For the end of a pass, an update, a step or a phase, so that a new peak of a CUDA pool counts towards that.
    #[inline]
    pub(crate) fn end_of_work(&self) {
        if self.device.is_cuda() {
            self.read();
        }
    }

    pub(crate) fn stop(&self) {
        self.sampler.iter().for_each(MemorySampler::stop);
        self.crash_file.close();
    }
}
