//! Reads and parses W3C `traceparent` values, so that a step can link to the program's own spans.

use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;

/// The W3C `traceparent` of the span that is current on this thread, if one is.
pub fn current_traceparent() -> Option<String> {
    Context::map_current(|context| {
        let span = context.span();
        let span = Some(span.span_context()).filter(|span| span.is_valid())?;
        let (trace, id, flags) = (span.trace_id(), span.span_id(), u8::from(span.is_sampled()));
        Some(format!("00-{trace}-{id}-{flags:02x}"))
    })
}

pub(crate) fn parse(traceparent: &str, tracestate: String) -> Option<SpanContext> {
    let carrier = HashMap::from([
        ("traceparent".to_owned(), traceparent.to_owned()),
        ("tracestate".to_owned(), tracestate),
    ]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}
