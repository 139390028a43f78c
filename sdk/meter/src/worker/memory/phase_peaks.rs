//! Keeps the most that was allocated in each phase, and records it when it has risen.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{Part, PhasePeak, Record};

use crate::worker::output::Output;

/// A peak is recorded again once it has risen by this share, so that a leak writes only so many.
const MIN_RISE: f64 = 0.002;

#[derive(Default)]
pub(super) struct PhasePeaks {
    /// By the phase, and whether it is about its training steps.
    peaks: BTreeMap<(Arc<str>, bool), u64>,
    unrecorded: BTreeMap<(Arc<str>, bool), PhasePeak>,
    training_bytes: u64,
}

impl PhasePeaks {
    pub(super) fn add(&mut self, phase: &Arc<str>, training: bool, bytes: u64, part: Part) {
        let key = (phase.clone(), training);
        let known = self.peaks.entry(key.clone()).or_default();
        if bytes as f64 > (1.0 + MIN_RISE) * *known as f64 {
            *known = bytes;
            self.training_bytes = self.training_bytes.max(u64::from(training) * bytes);
            let phase = phase.clone();
            self.unrecorded.insert(
                key,
                PhasePeak {
                    phase,
                    training,
                    bytes,
                    part,
                },
            );
        }
    }

    /// The peak of all training steps.
    pub(super) fn of_training(&self) -> u64 {
        self.training_bytes
    }

    pub(super) fn record(&mut self, output: &mut Output) {
        for peak in std::mem::take(&mut self.unrecorded).into_values() {
            output.record(&Record::PhasePeak(peak));
        }
    }
}
