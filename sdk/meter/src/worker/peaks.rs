//! Records the measured peak of the memory whenever it has risen.

use std::time::Duration;

use candle_core::Device;
use candle_meter_record::Record;
use candle_meter_record::clock::{self, Instant};

use super::Output;
use crate::gauge;

const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Peaks {
    device: Device,
    read: Option<Instant>,
    bytes: u64,
}

impl Peaks {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            read: None,
            bytes: 0,
        }
    }

    pub(super) fn now_and_then(&mut self, output: &mut Output) {
        if self.read.is_none_or(|read| clock::since(read) >= PERIOD) {
            self.now(output);
        }
    }

    pub(super) fn now(&mut self, output: &mut Output) {
        self.read = Some(clock::now());
        if let Some(peak) = gauge::peak(&self.device).filter(|peak| peak.bytes > self.bytes) {
            self.bytes = peak.bytes;
            output.record(&Record::Peak(peak));
        }
    }
}
