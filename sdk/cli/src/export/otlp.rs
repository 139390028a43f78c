use std::ffi::OsString;

use candle_meter_otlp::{Choice, Config, Exporter, Mode, Outcome, is_endpoint};
use candle_meter_report::{StoredRank, StoredRun};
use clap::Args;
use jiff::{SignedDuration, Timestamp};

use crate::error::Error;
use crate::tell::tell;

const HEADING: &str = "With --to otlp, beside the OTEL_* variables";
/// Prometheus and its kin drop older samples by default, and a collector does not pass that on.
const OLDEST_SAMPLE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Args)]
pub(super) struct Otlp {
    /// The collector, such as http://localhost:4318
    #[arg(long, help_heading = HEADING, value_name = "URL")]
    #[allow(rustdoc::bare_urls, reason = "it is the flag's help")]
    endpoint: Option<String>,
    /// Move the run in time so that it ends now, for a store that refuses old data
    #[arg(long, help_heading = HEADING)]
    now: bool,
    /// The budget for spans, per second of the run [default: 500]
    #[arg(long, help_heading = HEADING, value_name = "N")]
    spans_per_second: Option<u32>,
}

impl Otlp {
    pub(super) fn given_flag(&self) -> Option<&'static str> {
        (self.endpoint.as_ref().map(|_| "--endpoint"))
            .or(self.now.then_some("--now"))
            .or(self.spans_per_second.map(|_| "--spans-per-second"))
    }

    pub(super) fn send(&self, runs: &[StoredRun]) -> Result<(), Error> {
        let (config, mut first_problem) = (self.config()?, None);
        for run in runs {
            let (label, age) = (
                run.first().run.label(),
                Timestamp::now().duration_since(run.started()),
            );
            let length = SignedDuration::try_from_secs_f64(run.summary().duration_s).unwrap_or(age);
            let shift = if self.now {
                age.saturating_sub(length)
            } else {
                SignedDuration::ZERO
            };
            if age.saturating_sub(shift) > OLDEST_SAMPLE {
                let or_move = if self.now {
                    ""
                } else {
                    ", or move the run with --now"
                };
                tell!(
                    "warning: {label} begins over an hour ago, and a store may drop such old metrics \
                     without a word: widen its window for late samples{or_move}"
                );
            }
            for rank in run.ranks() {
                let outcome = send(&config, rank, shift)?;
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
        if self
            .endpoint
            .as_deref()
            .is_some_and(|url| !is_endpoint(url))
        {
            return Err(Error::NoCollector(
                "--endpoint must be a URL such as http://localhost:4318",
            ));
        }
        let choice = Choice {
            endpoint: self.endpoint.clone(),
            spans_per_second: self.spans_per_second,
            ..Choice::default()
        };
        // The flag wins over a variable, whose token is then not for this collector.
        let is_rival = |(name, url): (OsString, OsString)| {
            let name = name.to_string_lossy();
            let flag = self.endpoint.as_deref().filter(|_| !url.is_empty());
            name.starts_with("OTEL_EXPORTER_OTLP_")
                && name.ends_with("_ENDPOINT")
                && flag.is_some_and(|flag| !origin(flag).eq(origin(&url.to_string_lossy())))
        };
        let has_rival = std::env::vars_os().any(is_rival);
        if has_rival {
            tell!(
                "note: the OTEL_* variables name another collector, so their headers are not sent"
            );
        }
        let is_replaced = |name: &str| {
            (self.endpoint.is_some() && name.ends_with("_ENDPOINT"))
                || (has_rival && name.ends_with("_HEADERS"))
        };
        let lookup = |name: &str| std::env::var(name).ok().filter(|_| !is_replaced(name));
        let (config, mistakes) = Config::read(choice, &lookup);
        if let Some(mistake) = mistakes.iter().find(|mistake| mistake.is_fatal()) {
            return Err(mistake.clone().into());
        }
        mistakes
            .iter()
            .for_each(|mistake| tell!("warning: {mistake}"));
        config.ok_or(Error::NoCollector(
            "there is nowhere to send it: give --endpoint or set OTEL_EXPORTER_OTLP_ENDPOINT, and \
             see that OTEL_SDK_DISABLED and OTEL_*_EXPORTER do not turn it off",
        ))
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> impl Iterator<Item = &str> {
    url.trim().split('/').take(3)
}

fn send(config: &Config, rank: &StoredRank, shift: SignedDuration) -> Result<Outcome, Error> {
    let (label, number) = (rank.run.label(), rank.run.job.rank);
    tell!(
        "{label}, rank {number}: sending, and waiting up to two minutes whenever the collector is busy"
    );
    let mut exporter = Exporter::start(config, &rank.run, Mode::Stored { shift });
    rank.replay(&mut exporter)?;
    let outcome = exporter.finish();
    let (spans, points) = (outcome.sent_spans, outcome.sent_points);
    tell!("{label}, rank {number}: sent {spans} spans and {points} points of metrics");
    if outcome.problem.is_some() {
        let (spans, points) = (outcome.dropped_spans, outcome.dropped_points);
        tell!("warning: {spans} spans and {points} points were not taken");
    }
    if outcome.skipped_steps > 0 {
        tell!(
            "note: detailed steps over the budget of --spans-per-second: {}",
            outcome.skipped_steps
        );
    }
    Ok(outcome)
}
