//! The meter beside a program's own use of `tracing`.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use candle_core::{Module, Result, Tensor};
use candle_meter::{instrument_layer, tracing_layer, tracing_layer_for};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::subscriber::with_default;
use tracing::{Event, Subscriber, info_span, trace_span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, registry};

use crate::support::{
    Bench, alone, calls, input, nap, on_backward, on_manual_clock, row, variable, with_spans,
};

/// A logger that keeps the names of spans and the fields of events.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn lines(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        self.0.lock().unwrap().push(span.metadata().name().into());
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = event.metadata().level().to_string();
        event
            .record(&mut |field: &Field, value: &dyn Debug| line += &format!(" {field}={value:?}"));
        self.0.lock().unwrap().push(line);
    }
}

fn mixed_spans() -> Result<Tensor> {
    let _request = info_span!("request").entered();
    let _batch = trace_span!("batch", size = 2).entered();
    trace_span!("poll").in_scope(|| ());
    let x = variable().sqr()?;
    let x = trace_span!("square").in_scope(|| x.sqr())?;
    trace_span!("square")
        .in_scope(|| on_backward(&x, || nap(3)))?
        .sum_all()
}

#[test]
fn only_plain_trace_spans_that_make_tensors_are_layers_and_the_logger_keeps_its_filter() {
    on_manual_clock(|| {
        let log = Log::default();
        let logger = log.clone().with_filter(LevelFilter::INFO);
        let subscriber = registry().with(tracing_layer()).with(logger);
        let summary = with_default(subscriber, || Bench::new().train(mixed_spans));
        assert_eq!(
            calls(&summary.training.layers),
            [("square.0", 1.0), ("square.1", 1.0)]
        );
        assert_eq!(row(&summary, "square.1").backward_ms, Some(3.0));
        assert_eq!(log.lines(), ["request", "request"]);
    });
}

#[test]
fn a_program_can_choose_its_own_spans_or_filter_ours() {
    let chosen = registry().with(tracing_layer_for(|span| span.name() == "request"));
    let summary = with_default(chosen, || Bench::new().train(mixed_spans));
    assert_eq!(calls(&summary.training.layers), [("request", 1.0)]);
    let filtered = registry().with(tracing_layer().with_filter(LevelFilter::DEBUG));
    let summary = with_default(filtered, || Bench::new().train(mixed_spans));
    assert_eq!(calls(&summary.training.layers), []);
}

#[test]
fn spans_that_are_left_out_of_order_or_outlive_their_step_leave_no_layer_open() {
    let summary = with_spans(|| {
        let mut kept = Vec::new();
        Bench::new().train(|| {
            kept.clear();
            let (outer, inner) = (
                trace_span!("outer").entered(),
                trace_span!("inner").entered(),
            );
            let x = variable().sqr()?;
            drop((outer, inner));
            kept.push(trace_span!("last").entered());
            x.sum_all()
        })
    });
    let expected = [("outer", 1.0), ("outer.inner", 1.0), ("last", 1.0)];
    assert_eq!(calls(&summary.training.layers), expected);
}

#[test]
fn a_layer_that_also_emits_a_span_is_one_row() {
    struct TwoFold;
    #[instrument_layer(span)]
    impl Module for TwoFold {
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            x * 2.0
        }
    }
    let log = Log::default();
    let subscriber = registry()
        .with(tracing_layer_for(|_| true))
        .with(log.clone());
    let train = || Bench::new().train(|| TwoFold.forward(&variable())?.sum_all());
    let summary = with_default(subscriber, train);
    assert_eq!(calls(&summary.training.layers), [("two_fold", 1.0)]);
    assert_eq!(
        log.lines()
            .iter()
            .filter(|line| *line == "two_fold")
            .count(),
        2
    );
}

#[test]
fn a_warning_goes_once_to_the_subscriber_of_the_thread_that_started_the_meter() {
    alone(|| {
        let (log, bench) = (Log::default(), Bench::new());
        let meter = with_default(registry().with(log.clone()), || bench.meter());
        for _ in 0..3 {
            let step = meter.step();
            candle_meter::backward(&(variable().as_tensor() + input()).unwrap()).unwrap();
            step.loss(f32::NAN);
        }
        meter.finish().unwrap();
        let lines = log.lines();
        assert_eq!(lines.len(), 1, "{lines:?}");
        assert!(lines[0].starts_with("WARN") && lines[0].contains(r#"code="non-finite-loss""#));
    });
}
