use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use candle_meter_record::files;
use candle_meter_trials::gate::{
    self, Baseline, LEAST_PAIRS, Limits, Outcome, Rules, Verdict, formats,
};
use candle_meter_trials::{Runner, Trial};
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use crate::error::Error;
use crate::output::{by_ending, check, deliver_text, file, json, protect_named};
use crate::tell::tell;
use crate::values::{duration, percent, runner};

const PAIRS: &str = "With a base";
const REGRESSION: u8 = 1;
const INCONCLUSIVE: u8 = 3;

#[derive(Args)]
#[command(group(ArgGroup::new("old").args(["base", "base_runs"])))]
#[command(group(ArgGroup::new("new").args(["head", "head_runs", "run"]).required(true)))]
#[command(group(ArgGroup::new("against").args(["base", "base_runs", "baseline", "config"]).required(true).multiple(true)))]
pub(crate) struct Gate {
    /// A stored run to hold to --baseline or --config, in place of --head
    #[arg(value_name = "RUN", conflicts_with = "old")]
    run: Option<PathBuf>,
    /// A shell command that runs the program as it was
    #[arg(long, value_name = "COMMAND")]
    base: Option<String>,
    /// And as it is now
    #[arg(long, value_name = "COMMAND")]
    head: Option<String>,
    /// A file of counts that have no noise, to hold the head to
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write that file from the head instead
    #[arg(long, requires = "baseline", conflicts_with = "old")]
    update_baseline: bool,
    /// A TOML file of thresholds and budgets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// After this long a command is taken to hang
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    timeout: Duration,
    /// How much slower counts as slower [default: 5]
    #[arg(long, help_heading = PAIRS, value_name = "PERCENT", requires = "old", value_parser = percent)]
    threshold: Option<f64>,
    /// A new or replaced layer whose time is meant, with * and ? as in a shell. It may be given several times
    #[arg(long, help_heading = PAIRS, value_name = "LAYER", requires = "old")]
    accept: Vec<String>,
    /// The most pairs of processes to run
    #[arg(long, help_heading = PAIRS, value_name = "N", requires = "old", default_value_t = 200, value_parser = RangedU64ValueParser::<usize>::new().range(LEAST_PAIRS as u64..=100_000))]
    pairs: usize,
    /// Start no pair that would end after this, such as 90s or 10m
    #[arg(long, help_heading = PAIRS, value_name = "TIME", requires = "old", default_value = "3m", value_parser = duration)]
    time_limit: Duration,
    /// Leave every run in DIR/base and DIR/head
    #[arg(long, help_heading = PAIRS, value_name = "DIR", requires = "old", conflicts_with = "head_runs")]
    keep: Option<PathBuf>,
    /// Stored runs, each of a process of its own, in place of --base
    #[arg(long, help_heading = PAIRS, value_name = "DIR")]
    base_runs: Option<PathBuf>,
    /// The same in place of --head
    #[arg(long, help_heading = PAIRS, value_name = "DIR", requires = "old")]
    head_runs: Option<PathBuf>,
    /// How to print the outcome [default: by the ending of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write another format too, such as junit=gate.xml. It may be given several times
    #[arg(long, value_name = "FORMAT=FILE", value_parser = format_and_file)]
    also: Vec<(Format, PathBuf)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// For a terminal
    Text,
    /// For programs
    Json,
    /// For a pull request or a step summary
    #[value(alias = "md")]
    Markdown,
    /// A test case for each figure
    #[value(alias = "xml")]
    Junit,
    /// Bencher Metric Format
    Bencher,
    /// github-action-benchmark's customSmallerIsBetter
    #[value(alias = "github-action-benchmark")]
    GithubBenchmark,
}

/// Where one side's trials come from.
enum Side<'a> {
    Command(&'a str, Option<PathBuf>),
    Stored(Vec<PathBuf>),
}

impl Gate {
    pub(crate) fn run(self) -> Result<ExitCode, Error> {
        let format = self.format.or_else(|| by_ending(&self.output));
        let outputs: Vec<_> = self
            .also
            .iter()
            .map(|(format, path)| (*format, Some(&**path)))
            .chain([(format.unwrap_or(Format::Text), file(&self.output))])
            .collect();
        let mut rules = self
            .config
            .as_deref()
            .map_or(Ok(Rules::default()), Rules::read)?;
        rules.threshold_percent = self.threshold.or(rules.threshold_percent);
        rules.accepted.clone_from(&self.accept);
        let baseline = self
            .baseline
            .as_deref()
            .filter(|_| !self.update_baseline)
            .map(Baseline::read)
            .transpose()?;
        self.baseline.iter().for_each(|path| files::protect(path));
        let commands = self.base.iter().chain(&self.head);
        protect_named(commands.flat_map(|command| command.split_whitespace()));
        let paths: Vec<_> = outputs.iter().filter_map(|(_, path)| *path).collect();
        for (index, path) in paths.iter().enumerate() {
            check(path)?;
            if paths[..index]
                .iter()
                .any(|other| files::is_same(path, other))
            {
                return Err(Error::WouldOverwrite(path.into(), "another output too"));
            }
        }
        // An earlier verdict must not pass for this run's.
        let outcome = self.judge(&rules, baseline.as_ref()).inspect_err(|_| {
            let earlier = paths.iter().filter(|path| path.is_file());
            earlier.for_each(|path| drop(deliver_text(Some(path), "")));
        })?;
        for (format, output) in outputs.into_iter().rev() {
            deliver_text(output, &format.render(&outcome)?)?;
        }
        Ok(match outcome.verdict {
            Verdict::Pass => ExitCode::SUCCESS,
            Verdict::Regression => REGRESSION.into(),
            Verdict::Inconclusive => INCONCLUSIVE.into(),
        })
    }

    fn judge(&self, rules: &Rules, baseline: Option<&Baseline>) -> Result<Outcome, Error> {
        let runner = runner(self.timeout)?;

        let head = self.side("head", &self.head, &self.head_runs)?;
        match (
            self.side("base", &self.base, &self.base_runs)?,
            head,
            &self.run,
        ) {
            (Some(base), Some(head), _) => self.compare([base, head], runner, baseline, rules),
            (_, head, run) => {
                let trial = match head {
                    Some(head) => head.trial(0, runner)?,
                    None => Trial::read(&newest(run.as_deref().unwrap_or(".".as_ref()))?)?,
                };
                if let Some(path) = self.baseline.as_deref().filter(|_| self.update_baseline) {
                    Baseline::of(&trial)?.write(path)?;
                    tell!("wrote {}", path.display());
                }
                let outcome = gate::check(&trial, baseline, rules)?;
                let checks_something = self.update_baseline || !outcome.measurements.is_empty();
                checks_something.then_some(outcome).ok_or(Error::NoGate)
            }
        }
    }

    fn side<'a>(
        &self,
        name: &str,
        command: &'a Option<String>,
        runs: &Option<PathBuf>,
    ) -> Result<Option<Side<'a>>, Error> {
        let keep = self.keep.as_ref().map(|folder| folder.join(name));
        if let Some(folder) = keep
            .as_ref()
            .filter(|folder| command.is_some() && folder.exists())
        {
            return Err(Error::Kept(folder.clone()));
        }
        let stored = |folder: &PathBuf| {
            let entries = folder
                .read_dir()
                .map_err(|error| Error::Folder(folder.clone(), error))?;
            let mut runs: Vec<_> = entries
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| path.is_dir())
                .collect();
            runs.sort();
            (runs.len() >= LEAST_PAIRS)
                .then_some(Side::Stored(runs))
                .ok_or_else(|| Error::TooFewRuns(folder.clone()))
        };
        Ok(runs.as_ref().map(stored).transpose()?.or(command
            .as_deref()
            .map(|command| Side::Command(command, keep))))
    }

    fn compare(
        &self,
        sides: [Side<'_>; 2],
        runner: Runner<'_>,
        baseline: Option<&Baseline>,
        rules: &Rules,
    ) -> Result<Outcome, Error> {
        let stored = sides.iter().filter_map(|side| {
            if let Side::Stored(runs) = side {
                Some(runs.len())
            } else {
                None
            }
        });
        let limits = Limits {
            pairs: stored.fold(self.pairs, usize::min),
            time: self.time_limit,
        };
        let style =
            ProgressStyle::with_template("{bar:20} {pos} of at most {len} pairs, {elapsed}");
        let progress = ProgressBar::new(limits.pairs as u64)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let (mut index, mut check) = (0_usize, None);
        let outcome = gate::compare(rules, limits, || {
            // In a random order, so that going first favours neither.
            let (start, first) = (Instant::now(), fastrand::usize(..2));
            let mut pair = [
                sides[first].trial(index, runner)?,
                sides[1 - first].trial(index, runner)?,
            ];
            pair.swap(0, first);
            if baseline.is_some() && check.is_none() {
                check = Some(gate::check(&pair[1], baseline, rules)?);
            }
            index += 1;
            progress.inc(1);
            if progress.is_hidden() && (index == 1 || index.is_multiple_of(10)) {
                tell!("{index} of at most {} pairs", limits.pairs);
            }
            Ok((pair, start.elapsed()))
        });
        progress.finish_and_clear();
        let mut outcome = outcome?.with(check.unwrap_or_default());
        if matches!(
            sides,
            [Side::Stored(_), Side::Command(..)] | [Side::Command(..), Side::Stored(_)]
        ) {
            outcome.notes.push("One side was stored earlier, so a machine that has changed its pace since looks like a change in the step.".into());
        }
        Ok(outcome)
    }
}

impl Side<'_> {
    fn trial(&self, index: usize, runner: Runner<'_>) -> Result<Trial, candle_meter_trials::Error> {
        match self {
            Self::Command(command, keep) => runner.run(
                command,
                keep.as_ref()
                    .map(|folder| folder.join(format!("{index:05}")))
                    .as_deref(),
            ),
            Self::Stored(runs) => Trial::read(&runs[index]),
        }
    }
}

impl Format {
    fn render(self, outcome: &Outcome) -> Result<String, Error> {
        match self {
            Self::Text => Ok(formats::text(outcome)),
            Self::Json => json(outcome),
            Self::Markdown => Ok(formats::markdown(outcome)),
            Self::Junit => Ok(formats::junit(outcome)),
            Self::Bencher => json(&formats::bencher(outcome)),
            Self::GithubBenchmark => json(&formats::github_benchmark(outcome)),
        }
    }
}

/// The run that `path` stands for, as in every other command.
fn newest(path: &Path) -> Result<PathBuf, Error> {
    let files = candle_meter_record::find_run_files(path)?;
    let folder = files
        .first()
        .and_then(|file| file.parent())
        .filter(|_| path.is_dir());
    Ok(folder.unwrap_or(path).to_owned())
}

fn format_and_file(text: &str) -> Result<(Format, PathBuf), String> {
    let (format, file) = text
        .split_once('=')
        .ok_or("it must be like junit=gate.xml")?;
    Ok((Format::from_str(format, true)?, file.into()))
}
