//! Records the measured peak of memory whenever it has risen.

use std::time::Duration;

use candle_core::Device;
use candle_meter_record::Record;
use candle_meter_record::clock::{self, Instant};

use super::output::Output;
use crate::memory::gauge;

const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct PeakRecorder {
    device: Device,
    last_read: Option<Instant>,
    bytes: u64,
}

impl PeakRecorder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            last_read: None,
            bytes: 0,
        }
    }

    pub(super) fn record_if_due(&mut self, output: &mut Output) {
        if self
            .last_read
            .is_none_or(|last_read| clock::since(last_read) >= PERIOD)
        {
            self.record(output);
        }
    }

    pub(super) fn record(&mut self, output: &mut Output) {
        self.last_read = Some(clock::now());
        if let Some(peak) = gauge::peak(&self.device).filter(|peak| peak.bytes > self.bytes) {
            self.bytes = peak.bytes;
            output.record(&Record::Peak(peak));
        }
    }
}
