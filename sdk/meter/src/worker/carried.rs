//! Work outside steps that belongs to the next step of its phase: marked loading, and updates.

use std::sync::Arc;

use candle_meter_record::{Part, Parts};
use rustc_hash::FxHashMap;

use super::clocks::Clocks;
use crate::capture::{Activity, LoaderId, Subject, Trace};

/// Further loaders before one step count as that step's own.
const MAX_LOADERS: usize = 1000;

/// By phase and loader, on the run's clock and on the host's.
#[derive(Default)]
pub(super) struct Carried(FxHashMap<Arc<str>, FxHashMap<LoaderId, [Parts; 2]>>);

impl Carried {
    pub(super) fn add(&mut self, trace: &Trace, clocks: &Clocks) {
        let by_loader = self.0.entry(trace.phase.clone()).or_default();
        for (index, marks) in trace.marks.windows(2).enumerate() {
            let (part, loader) = match marks[0].activity {
                Activity::Data(loader) if by_loader.len() < MAX_LOADERS => (Part::Data, loader),
                Activity::Data(_) => (Part::Data, LoaderId::IN_STEP),
                Activity::Optimizer => (Part::Optimizer, LoaderId::IN_STEP),
                _ => continue,
            };
            let [run, host] = by_loader.entry(loader).or_default();
            run.add(part, clocks.run.between(index, index + 1));
            if let Some(timeline) = &clocks.host {
                host.add(part, timeline.between(index, index + 1));
            }
        }
    }

    /// All that a phase has gathered, less the fetches of `unrelated` loaders.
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

/// Makes the fetches that were not for a step part of what went on around them.
pub(super) fn unmark_unrelated_fetches(trace: &mut Trace) {
    let Subject::Step(facts) = &trace.subject else {
        return;
    };
    let mut around = Activity::Away;
    for mark in &mut trace.marks {
        match mark.activity {
            Activity::Away | Activity::Gap => around = mark.activity,
            Activity::Data(loader) if facts.unrelated_loaders.contains(&loader) => {
                mark.activity = around;
            }
            _ => {}
        }
    }
}
