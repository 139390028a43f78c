//! Holds work outside steps that belongs to the next step of its phase: marked data loading, and
//! optimizer updates.

use std::sync::Arc;

use candle_meter_record::{Part, Parts};
use rustc_hash::FxHashMap;

use super::timelines::Timelines;
use crate::capture::{Activity, LoaderId, Trace, TraceKind};

/// Further loaders before one step count as that step's own.
const MAX_LOADERS: usize = 1000;

/// The time so far by phase and loader, on the run's clock and on the host's.
#[derive(Default)]
pub(super) struct PendingTime(FxHashMap<Arc<str>, FxHashMap<LoaderId, [Parts; 2]>>);

impl PendingTime {
    pub(super) fn add(&mut self, trace: &Trace, timelines: &Timelines) {
        let by_loader = self.0.entry(trace.phase.clone()).or_default();
        for (index, marks) in trace.marks.windows(2).enumerate() {
            let (part, loader) = match marks[0].activity {
                Activity::Data(loader) if by_loader.len() < MAX_LOADERS => (Part::Data, loader),
                Activity::Data(_) => (Part::Data, LoaderId::IN_STEP),
                Activity::Optimizer => (Part::Optimizer, LoaderId::IN_STEP),
                _ => continue,
            };
            let [run, host] = by_loader.entry(loader).or_default();
            run.add(part, timelines.run.between(index, index + 1));
            if let Some(timeline) = &timelines.host {
                host.add(part, timeline.between(index, index + 1));
            }
        }
    }

    /// Takes all that a phase has gathered, except the fetches of `unrelated` loaders.
    pub(super) fn take(&mut self, phase: &str, unrelated: &[LoaderId]) -> [Parts; 2] {
        let mut sums = [Parts::default(); 2];
        for (loader, [run, host]) in self.0.remove(phase).unwrap_or_default() {
            if !unrelated.contains(&loader) {
                sums[0] += run;
                sums[1] += host;
            }
        }
        sums
    }
}

/// Gives the time of fetches that were not for the step to the activity around them.
pub(super) fn unmark_unrelated_fetches(trace: &mut Trace) {
    let TraceKind::Step(info) = &trace.kind else {
        return;
    };
    let mut around = Activity::Suspended;
    for mark in &mut trace.marks {
        match mark.activity {
            Activity::Suspended | Activity::Gap => around = mark.activity,
            Activity::Data(loader) if info.unrelated_loaders.contains(&loader) => {
                mark.activity = around;
            }
            _ => {}
        }
    }
}
