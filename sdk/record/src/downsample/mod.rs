//! Keeps the file of a long run small. A short run passes through unchanged.
//!
//! Every step's totals are passed on at once. Only a small part of the run so far is ever held
//! back, so little is lost if the process is killed.

mod detail;
mod windows;

use self::detail::DetailAggregator;
use self::windows::WindowMerger;
use crate::{Forecast, Nanos, Record, RecordSink, Run};

/// A forecast is stored once the last stored one is older than the run so far divided by this.
const RUN_TO_FORECAST_AGE: u64 = 500;
/// A forecast is always stored once the last stored one is this old.
const MAX_FORECAST_AGE: Nanos = Nanos(600_000_000_000);

/// Passes records on to a sink, aggregating or skipping those that a long run has too many of.
#[derive(Default)]
pub(crate) struct Downsampler {
    run: Run,
    detail: DetailAggregator,
    windows: WindowMerger,
    kept_forecast: Forecast,
    held_forecast: Option<Forecast>,
}

impl Downsampler {
    pub(crate) fn add(&mut self, record: &Record, sink: &mut impl RecordSink) {
        match record {
            Record::Step(step) => {
                self.windows.count_interval();
                return self.detail.add_step(step, record, sink);
            }
            Record::OutOfStepCalls(calls) => {
                return self.detail.add_out_of_step_calls(calls, record, sink);
            }
            Record::Window(window) => {
                self.detail.advance(window.start_ns, sink);
                return self.windows.add(window, sink);
            }
            Record::Forecast(forecast) => return self.add_forecast(*forecast, sink),
            Record::Phase(phase) => {
                self.windows.count_interval();
                let end = phase.start_ns + phase.duration_ns;
                self.detail.advance(end, sink);
            }
            Record::Run(run) => self.run = Run::clone(run),
            Record::End(_) => self.flush(sink),
            _ => {}
        }
        sink.record(record);
    }

    /// Passes on whatever is held back.
    pub(crate) fn flush(&mut self, sink: &mut impl RecordSink) {
        self.detail.flush(sink);
        self.windows.flush(sink);
        self.flush_forecast(sink);
    }

    /// Always keeps the first forecast in each tenth of the run, because the report checks those.
    fn add_forecast(&mut self, forecast: Forecast, sink: &mut impl RecordSink) {
        let kept = self.kept_forecast;
        let tenths = |of: Forecast| of.duration_s.and(self.run.tenths_done(of.steps_done));
        let age = Nanos(kept.at_ns.0 / RUN_TO_FORECAST_AGE).min(MAX_FORECAST_AGE);
        self.held_forecast = Some(forecast);
        if forecast.at_ns >= kept.at_ns + age || tenths(forecast) != tenths(kept) {
            self.flush_forecast(sink);
        }
    }

    fn flush_forecast(&mut self, sink: &mut impl RecordSink) {
        if let Some(forecast) = self.held_forecast.take() {
            self.kept_forecast = forecast;
            sink.record(&Record::Forecast(forecast));
        }
    }
}

#[cfg(test)]
mod tests;
