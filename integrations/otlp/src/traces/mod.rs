//! Chooses the steps that get a trace. Slow steps always do. Other detailed steps are sampled, and
//! then limited by a token bucket of spans per second.

pub(crate) mod provider;
mod spans;
mod step_trace;

use candle_meter_analysis::{Span, Tracer};
use candle_meter_record::{Nanos, Record, RecordSink, Run, Step};
use jiff::Timestamp;
use uuid::Uuid;

pub(crate) use self::spans::SpanFactory;
pub(crate) use self::step_trace::StepTrace;
use crate::config::Config;

/// The token bucket starts full and holds this many seconds of spans, so a short run is sent whole.
const BURST_SECONDS: f64 = 60.0;
/// Backends reject a trace of over about 5 MB, so a larger one loses its innermost layers.
const MAX_SPANS: usize = 8000;

pub(crate) struct Traces {
    tracer: Tracer,
    /// The run's id and start time, so that a run that is shifted in time gets different trace ids.
    run_id: String,
    sampling: f64,
    spans_per_second: f64,
    /// The spans that may still be sent. It can go negative, so that a large trace is not blocked
    /// for ever.
    tokens: f64,
    refilled_until: Nanos,
    /// Whether the last slow step had no detail, and no detailed step has been traced since.
    awaits_detail: bool,
    /// Detailed steps that the rate limit left out.
    skipped: u64,
}

impl RecordSink for Traces {
    fn record(&mut self, record: &Record) {
        if !matches!(record, Record::Step(step) if !self.should_trace(step)) {
            self.tracer.record(record);
        }
    }
}

impl Traces {
    pub(crate) fn new(run: &Run, started: Timestamp, config: &Config) -> Self {
        let spans_per_second = f64::from(config.spans_per_second);
        Self {
            tracer: Tracer::default(),
            run_id: format!("{} {started}", run.id),
            sampling: config.sampling,
            spans_per_second,
            tokens: BURST_SECONDS * spans_per_second,
            refilled_until: Nanos::ZERO,
            awaits_detail: false,
            skipped: 0,
        }
    }

    pub(crate) fn end(&mut self) {
        self.tracer.end();
    }

    /// The detailed steps that the rate limit has left out since the last call.
    pub(crate) fn take_skipped(&mut self) -> u64 {
        std::mem::take(&mut self.skipped)
    }

    pub(crate) fn next_ready(&mut self) -> Option<StepTrace> {
        let traced = self.tracer.next_ready()?;
        let (energy, mut spans) = (traced.energy(), traced.spans());
        let mut step = traced.step;
        let pruned_spans = prune(&mut spans);
        self.tokens += expected_spans(&step) - (1 + spans.len()) as f64;
        step.timeline = Vec::new();
        let values = step.values.named.into_iter();
        step.values.named = values.take(spans::MAX_LABELS).collect();
        Some(StepTrace {
            id: self.trace_id(&step),
            step,
            energy,
            spans,
            pruned_spans,
        })
    }

    fn should_trace(&mut self, step: &Step) -> bool {
        let refill = self.spans_per_second * (step.start_ns - self.refilled_until).as_secs();
        self.tokens = (self.tokens + refill).min(BURST_SECONDS * self.spans_per_second);
        self.refilled_until = self.refilled_until.max(step.start_ns);

        // The next detailed step after a slow one helps to explain it, so it is always traced too.
        let is_forced = step.slow || (self.awaits_detail && !step.calls.is_empty());
        if is_forced {
            self.awaits_detail = step.calls.is_empty();
        }
        let is_sampled = || (self.trace_id(step) as u32 as f64) < self.sampling * 2f64.powi(32);
        let is_wanted = !step.calls.is_empty() && is_sampled();
        let is_traced = is_forced || (is_wanted && self.tokens > 0.0);
        if is_traced {
            self.tokens -= expected_spans(step);
        }
        self.skipped += u64::from(is_wanted && !is_traced);
        is_traced
    }

    fn trace_id(&self, step: &Step) -> u128 {
        let name = format!(
            "{} {} {} {}",
            self.run_id, step.start_ns.0, step.index, step.phase
        );
        Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).as_u128()
    }
}

/// An estimate. The exact number of spans is known only once the step's energy has arrived.
fn expected_spans(step: &Step) -> f64 {
    (3 + 2 * step.calls.len()).min(MAX_SPANS) as f64
}

/// Drops the deepest levels of spans until the rest fit, and returns how many spans it dropped.
fn prune(spans: &mut Vec<Span>) -> usize {
    let all = spans.len();
    if all > MAX_SPANS {
        let mut depths: Vec<_> = spans.iter().map(|span| span.depth).collect();
        let too_deep = *depths.select_nth_unstable(MAX_SPANS).1;
        spans.retain(|span| span.depth < too_deep);
        spans.shrink_to_fit();
    }
    all - spans.len()
}
