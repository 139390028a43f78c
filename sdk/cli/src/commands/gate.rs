//! `gate`: gets the trials of the base and the head, from commands or from stored runs. It hands
//! them to `candle_meter_trials::gate`, and writes the outcome in each requested format.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use candle_meter_record::{files, find_run_files};
use candle_meter_trials::gate::{
    self, Baseline, Limits, MIN_PAIRS, Outcome, Rules, Verdict, formats,
};
use candle_meter_trials::{Runner, Trial};
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::parse;
use crate::error::Error;
use crate::output;
use crate::signals::interruptible_runner;
use crate::stderr::log;

const COMPARISON: &str = "Comparing with a base";
const PROGRESS: &str = "{bar:20} {pos} of at most {len} pairs, {elapsed}";
const REGRESSION: u8 = 1;
const INCONCLUSIVE: u8 = 3;

#[derive(Args)]
#[command(group(ArgGroup::new("old").args(["base", "base_runs"])))]
#[command(group(ArgGroup::new("new").args(["head", "head_runs", "run"]).required(true)))]
#[command(group(ArgGroup::new("against").args(["base", "base_runs", "baseline", "config"]).required(true).multiple(true)))]
pub(crate) struct Gate {
    /// A stored run to check against --baseline or --config, instead of running --head
    #[arg(value_name = "RUN", conflicts_with = "old")]
    run: Option<PathBuf>,
    /// The shell command that runs the program before the change
    #[arg(long, value_name = "COMMAND")]
    base: Option<String>,
    /// The shell command that runs the program after the change
    #[arg(long, value_name = "COMMAND")]
    head: Option<String>,
    /// Check each layer's parameters, activation bytes and graph nodes against this file
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write the --baseline file from the head, instead of checking against it
    #[arg(long, requires = "baseline", conflicts_with = "old")]
    update_baseline: bool,
    /// A TOML file of thresholds and budgets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Kill a command that runs longer than this
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse::duration)]
    timeout: Duration,
    /// The slowdown, in percent, that counts as a regression [default: 5]
    #[arg(long, help_heading = COMPARISON, value_name = "PERCENT", requires = "old", value_parser = parse::percent)]
    threshold: Option<f64>,
    /// Accept the time of this new or replaced layer. * and ? are wildcards. Can be repeated
    #[arg(long, help_heading = COMPARISON, value_name = "LAYER", requires = "old")]
    accept: Vec<String>,
    /// The maximum number of pairs to run. A pair is one run of the base and one of the head
    #[arg(long, help_heading = COMPARISON, value_name = "N", requires = "old", default_value_t = 200, value_parser = RangedU64ValueParser::<usize>::new().range(MIN_PAIRS as u64..=100_000))]
    pairs: usize,
    /// Stop running pairs after about this long, such as 90s or 10m
    #[arg(long, help_heading = COMPARISON, value_name = "TIME", requires = "old", default_value = "3m", value_parser = parse::duration)]
    time_limit: Duration,
    /// Keep every run, in DIR/base and DIR/head
    #[arg(long, help_heading = COMPARISON, value_name = "DIR", requires = "old", conflicts_with = "head_runs")]
    keep: Option<PathBuf>,
    /// Use the stored runs in DIR instead of running --base. Each must come from a separate process
    #[arg(long, help_heading = COMPARISON, value_name = "DIR")]
    base_runs: Option<PathBuf>,
    /// Use the stored runs in DIR instead of running --head
    #[arg(long, help_heading = COMPARISON, value_name = "DIR", requires = "old")]
    head_runs: Option<PathBuf>,
    /// The output format [default: from the extension of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also write another format to a file, such as junit=gate.xml. Can be repeated
    #[arg(long, value_name = "FORMAT=FILE", value_parser = format_and_file)]
    also: Vec<(Format, PathBuf)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Plain text, for a terminal
    Text,
    /// JSON, for scripts
    Json,
    /// Markdown, for a pull request or a CI step summary
    #[value(alias = "md")]
    Markdown,
    /// JUnit XML, with a test case for each metric
    #[value(alias = "xml")]
    Junit,
    /// Bencher Metric Format
    Bencher,
    /// The customSmallerIsBetter format of github-action-benchmark
    #[value(alias = "github-action-benchmark")]
    GithubBenchmark,
}

/// Where one side's trials come from.
enum Source<'a> {
    /// A shell command, and the folder in which to keep its runs.
    Command(&'a str, Option<PathBuf>),
    /// A stored run for each trial.
    Stored(Vec<PathBuf>),
}

impl Gate {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        let mut rules = match &self.config {
            Some(path) => Rules::read(path)?,
            None => Rules::default(),
        };
        rules.threshold_percent = self.threshold.or(rules.threshold_percent);
        rules.accepted.clone_from(&self.accept);
        let baseline = self.baseline.as_deref().filter(|_| !self.update_baseline);
        let baseline = baseline.map(Baseline::read).transpose()?;
        let files = self.checked_output_files()?;

        let outcome = self.evaluate(&rules, baseline.as_ref()).inspect_err(|_| {
            // Empty the outputs, so that an earlier verdict is not taken for this run's.
            for path in files.iter().filter(|path| path.is_file()) {
                let _ = output::write_text(Some(path), "");
            }
        })?;
        let format = output::format(self.format, &self.output).unwrap_or(Format::Text);
        output::write_text(output::file(&self.output), &format.render(&outcome)?)?;
        for (format, path) in self.also.iter().rev() {
            output::write_text(Some(path), &format.render(&outcome)?)?;
        }
        Ok(match outcome.verdict {
            Verdict::Pass => ExitCode::SUCCESS,
            Verdict::Regression => REGRESSION.into(),
            Verdict::Inconclusive => INCONCLUSIVE.into(),
        })
    }

    /// The output files. It fails if one cannot be written, or would replace an input or another.
    fn checked_output_files(&self) -> Result<Vec<&Path>, Error> {
        self.baseline.iter().for_each(|path| files::protect(path));
        let commands = self.base.iter().chain(&self.head);
        output::protect_files_in_command(commands.flat_map(|command| command.split_whitespace()));
        let mut paths: Vec<_> = self.also.iter().map(|(_, path)| &**path).collect();
        paths.extend(output::file(&self.output));
        for (index, &path) in paths.iter().enumerate() {
            output::check_writable(path)?;
            let is_same = |other: &&Path| files::is_same(path, other);
            if paths[..index].iter().any(is_same) {
                return Err(Error::WouldOverwrite(path.into(), "another output too"));
            }
        }
        Ok(paths)
    }

    /// Compares the head with the base if there is one, and otherwise checks one trial of the head.
    fn evaluate(&self, rules: &Rules, baseline: Option<&Baseline>) -> Result<Outcome, Error> {
        let runner = interruptible_runner(self.timeout)?;
        let head = self.source("head", &self.head, &self.head_runs)?;
        let base = self.source("base", &self.base, &self.base_runs)?;
        let trial = match (base, head) {
            (Some(base), Some(head)) => return self.compare([base, head], runner, baseline, rules),
            (None, Some(head)) => head.trial(0, runner)?,
            (_, None) => Trial::read(&newest_run(self.run.as_deref().unwrap_or(".".as_ref()))?)?,
        };
        if let Some(path) = self.baseline.as_deref().filter(|_| self.update_baseline) {
            Baseline::of(&trial)?.write(path)?;
            log!("wrote {}", path.display());
        }
        let outcome = gate::check(&trial, baseline, rules)?;
        match self.update_baseline || !outcome.measurements.is_empty() {
            true => Ok(outcome),
            false => Err(Error::NothingToCheck),
        }
    }

    /// The source that the flags of one `side` give, if any.
    fn source<'a>(
        &self,
        side: &str,
        command: &'a Option<String>,
        runs: &Option<PathBuf>,
    ) -> Result<Option<Source<'a>>, Error> {
        let keep = self.keep.as_ref().map(|folder| folder.join(side));
        match (runs, command, keep) {
            (_, Some(_), Some(keep)) if keep.exists() => Err(Error::KeepFolderExists(keep)),
            (Some(folder), ..) => Ok(Some(Source::Stored(stored_runs(folder)?))),
            (None, Some(command), keep) => Ok(Some(Source::Command(command, keep))),
            (None, None, _) => Ok(None),
        }
    }

    fn compare(
        &self,
        sources: [Source<'_>; 2],
        runner: Runner<'_>,
        baseline: Option<&Baseline>,
        rules: &Rules,
    ) -> Result<Outcome, Error> {
        let stored_counts: Vec<_> = sources.iter().filter_map(Source::stored_count).collect();
        let limits = Limits {
            pairs: stored_counts.iter().copied().fold(self.pairs, usize::min),
            time: self.time_limit,
        };
        let style = ProgressStyle::with_template(PROGRESS).unwrap_or(ProgressStyle::default_bar());
        let progress = ProgressBar::new(limits.pairs as u64).with_style(style);
        let (mut index, mut baseline_check) = (0_usize, None);
        let outcome = gate::compare(rules, limits, || {
            // The order is random, so that going first favours neither side.
            let (start, first) = (Instant::now(), fastrand::usize(..2));
            let mut pair = [
                sources[first].trial(index, runner)?,
                sources[1 - first].trial(index, runner)?,
            ];
            pair.swap(0, first);
            if baseline.is_some() && baseline_check.is_none() {
                baseline_check = Some(gate::check(&pair[1], baseline, rules)?);
            }
            index += 1;
            progress.inc(1);
            if progress.is_hidden() && (index == 1 || index.is_multiple_of(10)) {
                log!("{index} of at most {} pairs", limits.pairs);
            }
            Ok((pair, start.elapsed()))
        });
        progress.finish_and_clear();
        let mut outcome = outcome?.merge(baseline_check.unwrap_or_default());
        if stored_counts.len() == 1 {
            outcome.notes.push("One side's runs were stored earlier. If the machine's speed has changed since then, that looks like a change in step time.".into());
        }
        Ok(outcome)
    }
}

impl Source<'_> {
    fn trial(&self, index: usize, runner: Runner<'_>) -> Result<Trial, candle_meter_trials::Error> {
        match self {
            Self::Command(command, keep) => {
                let keep = keep.as_ref().map(|keep| keep.join(format!("{index:05}")));
                runner.run(command, keep.as_deref())
            }
            Self::Stored(runs) => Trial::read(&runs[index]),
        }
    }

    fn stored_count(&self) -> Option<usize> {
        match self {
            Self::Command(..) => None,
            Self::Stored(runs) => Some(runs.len()),
        }
    }
}

impl Format {
    fn render(self, outcome: &Outcome) -> Result<String, Error> {
        match self {
            Self::Text => Ok(formats::text(outcome)),
            Self::Json => output::json(outcome),
            Self::Markdown => Ok(formats::markdown(outcome)),
            Self::Junit => Ok(formats::junit(outcome)),
            Self::Bencher => output::json(&formats::bencher(outcome)),
            Self::GithubBenchmark => output::json(&formats::github_benchmark(outcome)),
        }
    }
}

/// The subfolders of `folder`, sorted by name.
fn stored_runs(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let unreadable = |error| Error::ReadFolder(folder.into(), error);
    let entries = folder.read_dir().map_err(unreadable)?.flatten();
    let mut runs: Vec<_> = entries.map(|entry| entry.path()).collect();
    runs.retain(|path| path.is_dir());
    runs.sort();
    match runs.len() >= MIN_PAIRS {
        true => Ok(runs),
        false => Err(Error::TooFewRuns(folder.into())),
    }
}

/// Resolves a folder of runs to its newest run, as every other command does.
fn newest_run(path: &Path) -> Result<PathBuf, Error> {
    let files = find_run_files(path)?;
    let folder = files.first().and_then(|file| file.parent());
    Ok(folder.filter(|_| path.is_dir()).unwrap_or(path).to_owned())
}

fn format_and_file(text: &str) -> Result<(Format, PathBuf), String> {
    let Some((format, file)) = text.split_once('=') else {
        return Err("it must be a format and a file, as in junit=gate.xml".into());
    };
    Ok((Format::from_str(format, true)?, file.into()))
}
