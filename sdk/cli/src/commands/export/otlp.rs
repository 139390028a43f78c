//! `export --to otlp`: replays stored runs to an OpenTelemetry collector.

use std::ffi::OsString;

use candle_meter_otlp::{Config, ExportOptions, ExportReport, Exporter, Mode, is_endpoint};
use candle_meter_report::{StoredRank, StoredRun};
use clap::Args;
use jiff::{SignedDuration, Timestamp};

use crate::error::Error;
use crate::stderr::log;

const HEADING: &str = "With --to otlp, in addition to the OTEL_* variables";
/// Prometheus and similar stores drop older samples by default, and a collector does not report
/// that.
const OLDEST_SAMPLE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Args)]
pub(super) struct OtlpArgs {
    /// The collector's URL, such as http://localhost:4318
    #[arg(long, help_heading = HEADING, value_name = "URL")]
    #[allow(rustdoc::bare_urls, reason = "it is the flag's help")]
    endpoint: Option<String>,
    /// Shift the timestamps so that the run ends now, for a backend that rejects old data
    #[arg(long, help_heading = HEADING)]
    now: bool,
    /// The maximum number of spans to send per second of the run [default: 500]
    #[arg(long, help_heading = HEADING, value_name = "N")]
    spans_per_second: Option<u32>,
}

impl OtlpArgs {
    /// The first of these flags that was given, if any.
    pub(super) fn given_flag(&self) -> Option<&'static str> {
        (self.endpoint.as_ref().map(|_| "--endpoint"))
            .or(self.now.then_some("--now"))
            .or(self.spans_per_second.map(|_| "--spans-per-second"))
    }

    /// Sends every rank of every run. It stops early only if nothing of a rank was accepted.
    pub(super) fn send(&self, runs: &[StoredRun]) -> Result<(), Error> {
        let (config, mut first_problem) = (self.config()?, None);
        for run in runs {
            let label = run.first().run.label();
            let age = Timestamp::now().duration_since(run.started());
            let length = SignedDuration::try_from_secs_f64(run.summary().duration_s).unwrap_or(age);
            let (shift, hint) = match self.now {
                true => (age.saturating_sub(length), ""),
                false => (SignedDuration::ZERO, ", or shift the run with --now"),
            };
            if age.saturating_sub(shift) > OLDEST_SAMPLE {
                log!(
                    "warning: {label} starts over an hour ago, and a metrics store may silently drop \
                     such old samples: widen its out-of-order time window{hint}"
                );
            }
            for rank in run.ranks() {
                let outcome = send_rank(&config, rank, shift)?;
                match outcome.problem {
                    Some(problem) if outcome.sent_spans + outcome.sent_points == 0 => {
                        return Err(problem.into());
                    }
                    problem => first_problem = first_problem.or(problem),
                }
            }
        }
        first_problem.map_or(Ok(()), |problem| Err(problem.into()))
    }

    fn config(&self) -> Result<Config, Error> {
        if let Some(url) = &self.endpoint
            && !is_endpoint(url)
        {
            let problem = "--endpoint must be a URL such as http://localhost:4318";
            return Err(Error::NoCollector(problem));
        }
        let choice = ExportOptions {
            endpoint: self.endpoint.clone(),
            spans_per_second: self.spans_per_second,
            ..ExportOptions::default()
        };
        // --endpoint overrides the variables. If they name another collector, their headers may
        // hold that collector's token, so they must not be sent to this one.
        let names_other_collector = |(name, url): (OsString, OsString)| {
            let name = name.to_string_lossy();
            let flag = self.endpoint.as_deref().filter(|_| !url.is_empty());
            name.starts_with("OTEL_EXPORTER_OTLP_")
                && name.ends_with("_ENDPOINT")
                && flag.is_some_and(|flag| !origin(flag).eq(origin(&url.to_string_lossy())))
        };
        let has_other_collector = std::env::vars_os().any(names_other_collector);
        if has_other_collector {
            log!(
                "note: the OTEL_* variables name another collector, so their headers are not sent"
            );
        }
        let is_overridden = |name: &str| {
            (self.endpoint.is_some() && name.ends_with("_ENDPOINT"))
                || (has_other_collector && name.ends_with("_HEADERS"))
        };
        let lookup = |name: &str| std::env::var(name).ok().filter(|_| !is_overridden(name));
        let (config, mistakes) = Config::read(choice, &lookup);
        if let Some(mistake) = mistakes.iter().find(|mistake| mistake.is_fatal()) {
            return Err(mistake.clone().into());
        }
        for mistake in &mistakes {
            log!("warning: {mistake}");
        }
        config.ok_or(Error::NoCollector(
            "no collector is configured: give --endpoint or set OTEL_EXPORTER_OTLP_ENDPOINT, and \
             check that OTEL_SDK_DISABLED and OTEL_*_EXPORTER do not turn export off",
        ))
    }
}

/// A URL's scheme, host and port.
fn origin(url: &str) -> impl Iterator<Item = &str> {
    url.trim().split('/').take(3)
}

fn send_rank(
    config: &Config,
    rank: &StoredRank,
    shift: SignedDuration,
) -> Result<ExportReport, Error> {
    let (label, number) = (rank.run.label(), rank.run.job.rank);
    log!(
        "{label}, rank {number}: sending, and waiting up to two minutes whenever the collector is busy"
    );
    let mut exporter = Exporter::start(config, &rank.run, Mode::Stored { shift });
    rank.replay(&mut exporter)?;
    let outcome = exporter.finish();
    let (spans, points) = (outcome.sent_spans, outcome.sent_points);
    log!("{label}, rank {number}: sent {spans} spans and {points} metric points");
    if outcome.problem.is_some() {
        let (spans, points) = (outcome.dropped_spans, outcome.dropped_points);
        log!("warning: {spans} spans and {points} metric points were not accepted");
    }
    if outcome.skipped_steps > 0 {
        let steps = outcome.skipped_steps;
        log!("note: detailed steps skipped to stay within --spans-per-second: {steps}");
    }
    Ok(outcome)
}
