//! Aggregates layer detail into sums, one period of the run at a time.
//!
//! Each period keeps the full detail of one typical step, and of any step that is much slower than
//! those kept before it. This is decided as each step arrives, so steps stay in order and none
//! waits for the end of the period.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{
    AggregatedDetail, DetailSums, LayerCost, LayerId, Nanos, OutOfStepCalls, Record, RecordSink,
    Step, StepGroup, sort,
};

// Sizes are counted in entries of about 250 bytes, which is what a layer call takes.
const OPERATOR_SUMS_PER_ENTRY: usize = 4;
const OPERATOR_SPANS_PER_ENTRY: usize = 18;
/// Aggregation starts after this many entries have been stored.
const MAX_UNAGGREGATED_ENTRIES: usize = 15_000;
/// A period ends once it has this many steps for each entry that it stores.
const STEPS_PER_ENTRY: usize = 12;
/// A period also ends once it is longer than the run before it divided by this, and than
/// `MIN_PERIOD`.
const RUN_TO_PERIOD: u64 = 10;
const MIN_PERIOD: Nanos = Nanos(10_000_000_000);
/// A step keeps its detail if it takes this many times as long as the slowest one kept so far.
const SLOW_FACTOR: f64 = 1.2;

#[derive(Default)]
pub(super) struct DetailAggregator {
    unaggregated_entries: usize,
    now: Nanos,
    /// Each group's mean step time, from the last period that aggregated any of its steps.
    mean_times: Vec<(StepGroup, Nanos)>,
    period: Period,
}

#[derive(Default)]
struct Period {
    start: Nanos,
    steps: usize,
    /// The size of the kept steps and of the sums.
    entries: usize,
    groups: Vec<(StepGroup, GroupState)>,
    out_of_step: Vec<(Arc<str>, BTreeMap<LayerId, LayerCost>)>,
}

#[derive(Default)]
struct GroupState {
    has_typical_step: bool,
    slowest_kept: Nanos,
    aggregated: DetailSums,
}

impl DetailAggregator {
    /// `record` is the record that holds `step`.
    pub(super) fn add_step(&mut self, step: &Step, record: &Record, sink: &mut impl RecordSink) {
        if step.calls.is_empty()
            || self.fits_unaggregated(step_entries(step))
            || self.keep_or_aggregate(step)
        {
            sink.record(record);
        } else {
            sink.record(&Record::Step(without_detail(step)));
        }
        self.period.steps += 1;
        self.advance(step.start_ns, sink);
    }

    pub(super) fn add_out_of_step_calls(
        &mut self,
        out_of_step: &OutOfStepCalls,
        record: &Record,
        sink: &mut impl RecordSink,
    ) {
        if self.fits_unaggregated(out_of_step.costs.len()) {
            return sink.record(record);
        }
        let sums = sort::entry(&mut self.period.out_of_step, out_of_step.phase.clone());
        let known = sums.len();
        for &(layer, cost) in &out_of_step.costs {
            *sums.entry(layer).or_default() += cost;
        }
        self.period.entries += sums.len() - known;
    }

    pub(super) fn advance(&mut self, now: Nanos, sink: &mut impl RecordSink) {
        self.now = self.now.max(now);
        let period = &self.period;
        let length = Nanos(period.start.0 / RUN_TO_PERIOD).max(MIN_PERIOD);
        if period.steps >= STEPS_PER_ENTRY * period.entries || self.now - period.start > length {
            self.flush(sink);
        }
    }

    pub(super) fn flush(&mut self, sink: &mut impl RecordSink) {
        let period = std::mem::take(&mut self.period);
        self.period.start = self.now;
        for (group, state) in period.groups {
            let sums = state.aggregated;
            if let Some(mean) = sums.parts.total().0.checked_div(sums.steps) {
                *sort::entry(&mut self.mean_times, group.clone()) = Nanos(mean);
            }
            if sums.count() > 0 {
                let detail = AggregatedDetail { group, sums };
                sink.record(&Record::AggregatedDetail(detail.into()));
            }
        }
        for (phase, costs) in period.out_of_step {
            let costs = costs.into_iter().collect();
            sink.record(&Record::OutOfStepCalls(OutOfStepCalls { phase, costs }));
        }
    }

    fn fits_unaggregated(&mut self, entries: usize) -> bool {
        let fits = self.unaggregated_entries < MAX_UNAGGREGATED_ENTRIES;
        self.unaggregated_entries += if fits { entries } else { 0 };
        fits
    }

    /// Returns true if the step keeps its detail. Otherwise adds that detail to the sums.
    fn keep_or_aggregate(&mut self, step: &Step) -> bool {
        let (key, time) = (step.group(), step.parts.total());
        let known = self.mean_times.iter().find(|(group, _)| *group == key);
        let mean = known.map(|&(_, mean)| mean);
        let group = sort::entry(&mut self.period.groups, key);
        let is_first_typical = mean.map_or(!step.slow, |mean| time <= mean)
            && !std::mem::replace(&mut group.has_typical_step, true);
        let is_slowest = time.as_secs()
            > SLOW_FACTOR * group.slowest_kept.max(mean.unwrap_or_default()).as_secs();
        if is_first_typical || is_slowest {
            group.slowest_kept = group.slowest_kept.max(time);
            self.period.entries += step_entries(step);
            return true;
        }
        let known = sum_entries(&group.aggregated);
        group.aggregated.add(step);
        self.period.entries += sum_entries(&group.aggregated) - known;
        false
    }
}

fn step_entries(step: &Step) -> usize {
    let operators = step.operators.as_ref().map_or(0, |operators| {
        operators.sums.entries() / OPERATOR_SUMS_PER_ENTRY
            + operators.spans.len() / OPERATOR_SPANS_PER_ENTRY
    });
    step.calls.len() + operators
}

fn sum_entries(sums: &DetailSums) -> usize {
    sums.costs.len() + sums.operators.entries() / OPERATOR_SUMS_PER_ENTRY
}

fn without_detail(step: &Step) -> Step {
    Step {
        phase: step.phase.clone(),
        ran: step.ran.clone(),
        values: step.values.clone(),
        calls: Vec::new(),
        timeline: Vec::new(),
        operators: None,
        detail_cost_ns: None,
        detail_weight: None,
        traceparent: step.traceparent.clone().filter(|_| step.slow),
        ..*step
    }
}
