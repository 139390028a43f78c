//! Which steps get a trace.

mod describe;
pub(crate) mod provider;

use candle_meter_analysis::{Span, Tracer};
use candle_meter_record::{Basis, Nanos, Record, Run, Sink, Step};
use jiff::Timestamp;
use uuid::Uuid;

pub(crate) use self::describe::Describer;
use crate::Config;
use crate::queue::Load;

/// The budget starts with this much time's spans, and saves up no more. A short run so goes whole.
const SAVINGS_S: f64 = 60.0;
/// Stores refuse a trace of over about 5 MB. A larger one loses its innermost layers.
const MAX_SPANS: usize = 8000;

/// One step and the spans inside it.
pub(crate) struct StepTrace {
    /// It follows from the run and the step, so a run that is sent again has the same traces.
    pub(crate) id: u128,
    step: Step,
    energy: Option<(f64, Basis)>,
    spans: Vec<Span>,
    pruned_spans: usize,
}

impl Load for StepTrace {
    fn weight(&self) -> usize {
        1 + self.spans.len()
    }
}

pub(crate) struct Traces {
    tracer: Tracer,
    /// With its start, so that a run which is moved in time has other traces.
    run_id: String,
    sampling: f64,
    spans_per_second: f64,
    /// Spans that may still be sent. It goes below zero, so that no trace is too large ever to go.
    allowance: f64,
    earned_until: Nanos,
    /// Whether a slow step has gone without detail, and none with detail has gone since.
    owes_detail: bool,
    /// Detailed steps that the budget left out, since this was last taken.
    pub(crate) skipped: u64,
}

impl Sink for Traces {
    fn record(&mut self, record: &Record) {
        if !matches!(record, Record::Step(step) if !self.admits(step)) {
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
            allowance: SAVINGS_S * spans_per_second,
            earned_until: Nanos::ZERO,
            owes_detail: false,
            skipped: 0,
        }
    }

    pub(crate) fn end(&mut self) {
        self.tracer.end();
    }

    pub(crate) fn next_ready(&mut self) -> Option<StepTrace> {
        let traced = self.tracer.next_ready()?;
        let (energy, mut spans) = (traced.energy(), traced.spans());
        let mut step = traced.step;
        let pruned_spans = prune(&mut spans);
        self.allowance += expected_spans(&step) - (1 + spans.len()) as f64;
        step.timeline = Vec::new();
        step.values.named = step
            .values
            .named
            .into_iter()
            .take(describe::MAX_LABELS)
            .collect();
        Some(StepTrace {
            id: self.trace_id(&step),
            step,
            energy,
            spans,
            pruned_spans,
        })
    }

    fn admits(&mut self, step: &Step) -> bool {
        let earned = self.spans_per_second * (step.start_ns - self.earned_until).as_secs();
        self.allowance = (self.allowance + earned).min(SAVINGS_S * self.spans_per_second);
        self.earned_until = self.earned_until.max(step.start_ns);

        // What explains a slow step is the detailed one after it, so that goes too.
        let is_owed = step.slow || (self.owes_detail && !step.calls.is_empty());
        if is_owed {
            self.owes_detail = step.calls.is_empty();
        }
        let is_sampled = || (self.trace_id(step) as u32 as f64) < self.sampling * 2f64.powi(32);
        let is_wanted = !step.calls.is_empty() && is_sampled();
        let goes = is_owed || (is_wanted && self.allowance > 0.0);
        if goes {
            self.allowance -= expected_spans(step);
        }
        self.skipped += u64::from(is_wanted && !goes);
        goes
    }

    fn trace_id(&self, step: &Step) -> u128 {
        let name = format!(
            "{} {} {} {}",
            self.run_id, step.start_ns.0, step.index, step.phase
        );
        Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).as_u128()
    }
}

/// The true number is known only once the step has its energy.
fn expected_spans(step: &Step) -> f64 {
    (3 + 2 * step.calls.len()).min(MAX_SPANS) as f64
}

/// Keeps as many whole levels as fit, and returns how many spans that leaves out.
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
