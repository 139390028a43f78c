//! Gives traces to a program's own provider.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry::Context;
use opentelemetry::global::BoxedTracer;
use opentelemetry::trace::{Link, Span, SpanContext, TraceContextExt, Tracer};

use super::{Describer, StepTrace};
use crate::queue::{Load, Queue};

/// The SDK's batch processor holds 2,048 spans and drops the rest, so it gets time to send between
/// this many.
const BURST: usize = 256;
const REST: Duration = Duration::from_millis(5);

/// It needs a thread of its own, as a provider may export each span as it ends.
pub(crate) fn run(queue: &Queue<StepTrace>, tracer: &BoxedTracer, describer: &Describer) {
    let mut given = 0_usize;
    while let Some(traces) = queue.take(1, Duration::ZERO) {
        for trace in traces {
            let mut contexts = Vec::<SpanContext>::with_capacity(trace.weight());
            for described in describer.describe(&trace) {
                let parent = described.parent.map_or_else(Context::new, |parent| {
                    Context::new().with_remote_span_context(contexts[parent].clone())
                });
                let [start, end] = [described.start, described.end]
                    .map(|time| time.try_into().unwrap_or(UNIX_EPOCH));
                let mut span = tracer
                    .span_builder(described.name)
                    .with_start_time(start)
                    .with_attributes(described.attributes)
                    .with_links(
                        described
                            .links
                            .into_iter()
                            .map(Link::with_context)
                            .collect(),
                    )
                    .start_with_context(tracer, &parent);
                contexts.push(span.span_context().clone());
                span.end_with_timestamp(end);
                queue.settle(1, 0);
                given += 1;
                if given.is_multiple_of(BURST) {
                    std::thread::sleep(REST);
                }
            }
        }
    }
}
