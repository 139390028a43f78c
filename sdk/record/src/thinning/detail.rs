//! Folds layer detail into sums, a stretch of the run at a time.
//!
//! A stretch keeps one usual step whole, and any that is much slower than that and those before it.
//! That is decided as each step comes, so steps stay in order and none waits for the stretch's end.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    AggregatedDetail, DetailSums, LayerCost, LayerId, Nanos, OutOfStepCalls, Record, Sink, Step,
    StepGroup,
};

/// So many calls are stored whole before any is folded. One takes about 250 bytes.
const WHOLE_CALLS: usize = 50_000;
/// A stretch ends once it has had so many steps for each call or sum that it stores,
const STEPS_PER_ENTRY: usize = 12;
/// or once the run is older than at its start by one part in so many, and by at least this.
const AGE_OVER_LENGTH: u64 = 10;
const LEAST_LENGTH: Nanos = Nanos(10_000_000_000);
/// A step is kept if it takes this many times as long as the slowest that was.
const SLOWER: f64 = 1.2;

#[derive(Default)]
pub(super) struct Detail {
    whole_calls: usize,
    now: Nanos,
    /// The mean of each sort in the last stretch that folded any.
    usual: BTreeMap<StepGroup, Nanos>,
    stretch: Stretch,
}

#[derive(Default)]
struct Stretch {
    start: Nanos,
    steps: usize,
    /// Calls in the steps that were kept, and sums.
    entries: usize,
    sorts: BTreeMap<StepGroup, Group>,
    loose: BTreeMap<Arc<str>, BTreeMap<LayerId, LayerCost>>,
}

#[derive(Default)]
struct Group {
    has_a_usual_step: bool,
    slowest_kept: Nanos,
    folded: DetailSums,
}

impl Detail {
    /// `record` is the step's.
    pub(super) fn take_step(&mut self, step: &Step, record: &Record, sink: &mut impl Sink) {
        if step.calls.is_empty() || self.has_room(step.calls.len()) || self.keeps(step) {
            sink.record(record);
        } else {
            sink.record(&Record::Step(without_detail(step)));
        }
        self.stretch.steps += 1;
        self.advance(step.start_ns, sink);
    }

    pub(super) fn take_loose(
        &mut self,
        loose: &OutOfStepCalls,
        record: &Record,
        sink: &mut impl Sink,
    ) {
        if self.has_room(loose.costs.len()) {
            return sink.record(record);
        }
        let sums = self.stretch.loose.entry(loose.phase.clone()).or_default();
        let known = sums.len();
        for &(layer, cost) in &loose.costs {
            *sums.entry(layer).or_default() += cost;
        }
        self.stretch.entries += sums.len() - known;
    }

    pub(super) fn advance(&mut self, now: Nanos, sink: &mut impl Sink) {
        self.now = self.now.max(now);
        let Stretch {
            start,
            steps,
            entries,
            ..
        } = self.stretch;
        let length = Nanos(start.0 / AGE_OVER_LENGTH).max(LEAST_LENGTH);
        if steps >= STEPS_PER_ENTRY * entries || self.now - start > length {
            self.release(sink);
        }
    }

    pub(super) fn release(&mut self, sink: &mut impl Sink) {
        let Stretch { sorts, loose, .. } = std::mem::take(&mut self.stretch);
        self.stretch.start = self.now;
        for (sort, Group { folded: sums, .. }) in sorts {
            if let Some(mean) = sums.parts.total().0.checked_div(sums.steps) {
                self.usual.insert(sort.clone(), Nanos(mean));
            }
            if sums.count() > 0 {
                sink.record(&Record::AggregatedDetail(
                    AggregatedDetail { sort, sums }.into(),
                ));
            }
        }
        for (phase, costs) in loose {
            let costs = costs.into_iter().collect();
            sink.record(&Record::OutOfStepCalls(OutOfStepCalls { phase, costs }));
        }
    }

    fn has_room(&mut self, calls: usize) -> bool {
        let has_room = self.whole_calls < WHOLE_CALLS;
        self.whole_calls += if has_room { calls } else { 0 };
        has_room
    }

    /// Folds the step in, unless it is to be kept whole.
    fn keeps(&mut self, step: &Step) -> bool {
        let (sort, time) = (step.sort(), step.parts.total());
        let usual = self.usual.get(&sort).copied();
        let group = self.stretch.sorts.entry(sort).or_default();
        let is_first_usual = usual.map_or(!step.slow, |usual| time <= usual)
            && !std::mem::replace(&mut group.has_a_usual_step, true);
        let is_slowest =
            time.as_secs() > SLOWER * group.slowest_kept.max(usual.unwrap_or_default()).as_secs();
        if is_first_usual || is_slowest {
            group.slowest_kept = group.slowest_kept.max(time);
            self.stretch.entries += step.calls.len();
            return true;
        }
        let known = group.folded.costs.len();
        group.folded.add(step);
        self.stretch.entries += group.folded.costs.len() - known;
        false
    }
}

fn without_detail(step: &Step) -> Step {
    Step {
        phase: step.phase.clone(),
        ran: step.ran.clone(),
        values: step.values.clone(),
        calls: Vec::new(),
        timeline: Vec::new(),
        detail_cost_ns: None,
        detail_weight: None,
        traceparent: step.traceparent.clone().filter(|_| step.slow),
        ..*step
    }
}
