//! Sends traces to the program's own tracer provider, instead of to a collector.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry::Context;
use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::{Link, Span, SpanContext, TraceContextExt, Tracer};

use super::spans::SpanFactory;
use super::step_trace::StepTrace;
use crate::queue::{Queue, QueueItem};

/// The SDK's batch processor holds 2,048 spans and drops the rest. A pause after this many gives it
/// time to export.
const BURST_SPANS: usize = 256;
const BURST_PAUSE: Duration = Duration::from_millis(5);

/// Forwards the queue's traces until it ends. It runs on its own thread, because a provider may
/// block to export each span as it ends.
pub(crate) fn run(queue: &Queue<StepTrace>, tracer: &BoxedTracer, factory: &SpanFactory) {
    let mut sent = 0_usize;
    while let Some(traces) = queue.take(1, Duration::ZERO) {
        for trace in traces {
            let mut contexts = Vec::<SpanContext>::with_capacity(trace.size());
            for span_data in factory.spans(&trace) {
                let parent = span_data.parent.map_or_else(Context::new, |parent| {
                    Context::new().with_remote_span_context(contexts[parent].clone())
                });
                let [start, end] = [span_data.start, span_data.end]
                    .map(|time| time.try_into().unwrap_or(UNIX_EPOCH));
                let links = span_data.links.into_iter().map(Link::with_context);
                let mut span = tracer
                    .span_builder(span_data.name)
                    .with_start_time(start)
                    .with_attributes(span_data.attributes)
                    .with_links(links.collect())
                    .start_with_context(tracer, &parent);
                contexts.push(span.span_context().clone());
                span.end_with_timestamp(end);
                queue.count_sent(1, 0);
                sent += 1;
                if sent.is_multiple_of(BURST_SPANS) {
                    std::thread::sleep(BURST_PAUSE);
                }
            }
        }
    }
}
