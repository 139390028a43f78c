//! Follows a run's memory records, and joins its account with its measured peaks.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{Memory, Part, PhasePeak, Record};

#[derive(Default)]
pub(crate) struct MemoryTracker {
    account: Option<Memory>,
    /// By the phase, and whether it is about its training steps.
    peaks: BTreeMap<(Arc<str>, bool), PhasePeak>,
}

impl MemoryTracker {
    pub(crate) fn add(&mut self, record: &Record) {
        match record {
            Record::Memory(memory) => {
                let earlier = self.account.take().filter(|_| memory.repeats_pass);
                self.account = Some(Memory {
                    pass: (memory.pass.clone()).or(earlier.and_then(|earlier| earlier.pass)),
                    repeats_pass: false,
                    ..memory.clone()
                });
            }
            // An account comes just before its step.
            Record::Step(step)
                if let Some(memory @ Memory { passes: None, .. }) = &mut self.account =>
            {
                let both = step.values.samples.zip(memory.samples);
                let passes = both.and_then(|(all, of_pass)| all.checked_div(of_pass));
                memory.passes = Some(passes.unwrap_or(1).max(1));
            }
            Record::PhasePeak(peak) => {
                self.peaks
                    .insert((peak.phase.clone(), peak.training), peak.clone());
            }
            _ => {}
        }
    }

    /// The account of the largest pass, raised to the measured peak of training steps.
    pub(crate) fn account(&self) -> Option<Memory> {
        let mut memory = self.account.clone()?;
        if let Some(peak) = self.highest(|peak| peak.training) {
            // An optimizer of another type has no account. Its update does not grow with the batch.
            if peak.part == Part::Optimizer && peak.bytes > memory.own_peak_bytes() {
                let missing_bytes = peak.bytes.saturating_sub(memory.bytes_in_update());
                memory.update_bytes = memory.update_bytes.saturating_add(missing_bytes);
            }
            memory.unexplained_bytes = peak.bytes.saturating_sub(memory.own_peak_bytes());
            memory.peaks_in_forward = peak.part == Part::Forward;
        }
        Some(memory)
    }

    pub(crate) fn highest(&self, is_wanted: impl Fn(&PhasePeak) -> bool) -> Option<&PhasePeak> {
        self.peaks
            .values()
            .filter(|peak| is_wanted(peak))
            .max_by_key(|peak| peak.bytes)
    }

    /// The peak of a phase, with those inside it.
    pub(crate) fn peak_bytes(&self, path: &str) -> Option<u64> {
        let later = self
            .peaks
            .range((Arc::from(path), false)..)
            .map(|(_, peak)| peak);
        let rests = later.map_while(|peak| Some((peak.phase.strip_prefix(path)?, peak.bytes)));
        let inside = rests.filter(|(rest, _)| rest.is_empty() || rest.starts_with('/'));
        inside.map(|(_, bytes)| bytes).max()
    }
}
