//! Records a model's `tracing` spans as layers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::span::{Attributes, Id};
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::local::{self, ENTERED_SPANS, TEMPORARY_SPAN};
use super::site::Site;

/// The field that marks a span of `#[instrument_layer(span)]`, whose layer is recorded already.
const ATTRIBUTE_FIELD: &str = "candle_meter";

static IS_SET_UP: AtomicBool = AtomicBool::new(false);
static HAS_SEEN_A_SPAN: AtomicBool = AtomicBool::new(false);

/// A [`tracing_subscriber`] layer that turns a model's spans into the meter's layers, so that the
/// models of candle-transformers need no change.
///
/// A span is a layer if it is at the level `TRACE`, has no fields, and makes a tensor. Set the
/// subscriber up before the model is built, as a model makes its spans then.
///
/// ```
/// use tracing_subscriber::filter::LevelFilter;
/// use tracing_subscriber::prelude::*;
///
/// # let logger = tracing_subscriber::layer::Identity::new();
/// tracing_subscriber::registry()
///     .with(candle_meter::tracing_layer())
///     // On the logger alone: on the whole subscriber, it would hide the spans from the meter too.
///     .with(logger.with_filter(LevelFilter::INFO))
///     .init();
/// ```
///
/// # Panics
///
/// `tracing_subscriber::fmt().finish()` panics if it is given a layer that has a filter, as this
/// one has. Start from `registry()`, and add `fmt::layer()` to that.
pub fn tracing_layer<S>() -> impl Layer<S> + Send + Sync + 'static
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    tracing_layer_for(|span| *span.level() == Level::TRACE && span.fields().is_empty())
}

/// Like [`tracing_layer`], for the spans that `is_layer` chooses.
///
/// ```
/// # use tracing_subscriber::prelude::*;
/// let layers = candle_meter::tracing_layer_for(|span| span.target().starts_with("my_model"));
/// tracing_subscriber::registry().with(layers).init();
/// ```
pub fn tracing_layer_for<S>(
    is_layer: impl Fn(&Metadata<'_>) -> bool + Send + Sync + 'static,
) -> impl Layer<S> + Send + Sync + 'static
where
    S: Subscriber + for<'span> LookupSpan<'span>,
{
    IS_SET_UP.store(true, Relaxed);
    SpanLayer.with_filter(filter_fn(move |span| {
        span.is_span() && span.fields().field(ATTRIBUTE_FIELD).is_none() && is_layer(span)
    }))
}

/// Whether the program has asked for spans, and none has come.
pub(crate) fn spans_are_missing() -> bool {
    IS_SET_UP.load(Relaxed) && !HAS_SEEN_A_SPAN.load(Relaxed)
}

struct SpanLayer;

impl<S: Subscriber + for<'span> LookupSpan<'span>> Layer<S> for SpanLayer {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, _: Context<'_, S>) {
        HAS_SEEN_A_SPAN.store(true, Relaxed);
        if local::is_recording() {
            TEMPORARY_SPAN.set(id.into_u64());
        }
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        // Any crate's span may be entered on any thread, so spans never count as stray layers.
        if !local::wants_layers() {
            return;
        }
        let Some(span) = context.metadata(id) else {
            return;
        };
        let lasting_id = Some(id.into_u64()).filter(|&id| TEMPORARY_SPAN.take() != id);
        if let Some(call) = local::enter(|| Site::span(span.name(), lasting_id)) {
            let _ = ENTERED_SPANS.try_with(|entered| entered.borrow_mut().push((id.clone(), call)));
        }
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let _ = ENTERED_SPANS.try_with(|entered| {
            let mut entered = entered.borrow_mut();
            // Spans may be left in any order. The layers inside this one end with it.
            let index = entered.iter().rposition(|(open, _)| open == id);
            while index.is_some_and(|index| entered.len() > index) {
                entered.pop();
            }
        });
    }
}
