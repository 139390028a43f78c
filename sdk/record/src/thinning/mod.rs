//! Keeps the file of a long run small. A short run passes through whole.
//!
//! Every step's totals are passed on at once. What is held back is a small part of the run so far,
//! so a kill changes no figure by much.

mod detail;
mod windows;

use self::detail::Detail;
use self::windows::Windows;
use crate::{Forecast, Nanos, Record, Run, Sink};

/// A forecast is kept once the last one is this part of the run old,
const FORECAST_AGE: u64 = 500;
/// or this old.
const MAX_FORECAST_AGE: Nanos = Nanos(600_000_000_000);

#[derive(Default)]
pub(crate) struct Downsampler {
    run: Run,
    detail: Detail,
    windows: Windows,
    kept_forecast: Forecast,
    held_forecast: Option<Forecast>,
}

impl Downsampler {
    pub(crate) fn take(&mut self, record: &Record, sink: &mut impl Sink) {
        match record {
            Record::Step(step) => {
                self.windows.count_interval();
                return self.detail.take_step(step, record, sink);
            }
            Record::OutOfStepCalls(loose) => return self.detail.take_loose(loose, record, sink),
            Record::Window(window) => {
                self.detail.advance(window.start_ns, sink);
                return self.windows.take(window, sink);
            }
            Record::Forecast(forecast) => return self.take_forecast(*forecast, sink),
            Record::Phase(stay) => {
                self.windows.count_interval();
                self.detail.advance(stay.start_ns + stay.duration_ns, sink);
            }
            Record::Run(run) => self.run = Run::clone(run),
            Record::End(_) => self.release(sink),
            _ => {}
        }
        sink.record(record);
    }

    /// Passes on whatever is held back.
    pub(crate) fn release(&mut self, sink: &mut impl Sink) {
        self.detail.release(sink);
        self.windows.release(sink);
        self.release_forecast(sink);
    }

    /// The report checks the first forecast of each tenth of the run.
    fn take_forecast(&mut self, forecast: Forecast, sink: &mut impl Sink) {
        let (kept, tenths) = (self.kept_forecast, |it: Forecast| {
            it.duration_s.and(self.run.tenths_done(it.steps_done))
        });
        let age = Nanos(kept.at_ns.0 / FORECAST_AGE).min(MAX_FORECAST_AGE);
        self.held_forecast = Some(forecast);
        if forecast.at_ns >= kept.at_ns + age || tenths(forecast) != tenths(kept) {
            self.release_forecast(sink);
        }
    }

    fn release_forecast(&mut self, sink: &mut impl Sink) {
        if let Some(forecast) = self.held_forecast.take() {
            self.kept_forecast = forecast;
            sink.record(&Record::Forecast(forecast));
        }
    }
}

#[cfg(test)]
mod tests;
