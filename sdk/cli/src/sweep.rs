use std::path::PathBuf;
use std::time::Duration;

use candle_meter_analysis::cell;
use candle_meter_trials::sweep::{self, Axis, Design, Progress, Ramp, formats};
use clap::{ArgGroup, Args, ValueEnum, value_parser};
use indicatif::ProgressBar;

use crate::error::Error;
use crate::output::{by_ending, check, deliver_text, file, json, protect_named};
use crate::tell::tell;
use crate::values::{duration, gpu_uuid, runner, share};

const HARDWARE: &str = "Changing the GPU, for all its users";

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Tables that fit 100 columns
    Text,
    /// An array with a row for each setting
    Json,
    /// The same rows
    Csv,
    /// A chart of energy against time
    Html,
}

/// A number, or the GPU's own setting.
#[derive(Clone, Copy)]
struct Level(Option<u32>);

#[derive(Args)]
#[command(group(ArgGroup::new("hardware").multiple(true).requires("change_hardware")))]
pub(crate) struct Sweep {
    /// Gives {NAME} in the command each of these values. Several are combined
    #[arg(long, value_name = "NAME=A,B,C")]
    vary: Vec<Axis>,
    /// How often to run each setting [default: as in the sweep's folder, else 3]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
    repeats: Option<u16>,
    /// Measure the idle machine for this long before and after each trial
    #[arg(long, value_name = "TIME", value_parser = duration)]
    idle: Option<Duration>,
    /// How much slower than the fastest the best setting may be [default: any]
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    slowdown: Option<f64>,
    /// After how long a trial is killed [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// Where to keep the trials and the results [default: a folder in meter-sweeps]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// The GPU to read and to set, if there are several
    #[arg(long, value_name = "UUID", value_parser = gpu_uuid)]
    gpu: Option<String>,
    /// How to print the results [default: by the ending of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Allows the next three
    #[arg(long, help_heading = HARDWARE)]
    change_hardware: bool,
    /// Power limits. `none` is the one that is set now
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "WATTS,...", value_delimiter = ',', value_parser = level)]
    power_cap: Vec<Level>,
    /// Clocks to lock the multiprocessors at. `none` is no lock
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "MHZ,...", value_delimiter = ',', value_parser = level)]
    clock_lock: Vec<Level>,
    /// Power limits that move during a trial
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "FROM..TO,...", value_delimiter = ',')]
    power_ramp: Vec<Ramp>,
    /// How long a ramp takes
    #[arg(long, help_heading = HARDWARE, value_name = "TIME", default_value = "60s", value_parser = duration)]
    ramp_time: Duration,
    /// Only put back what a killed sweep left changed
    #[arg(long, help_heading = HARDWARE, exclusive = true)]
    restore: bool,

    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Sweep {
    pub(crate) fn run(self) -> Result<(), Error> {
        let restored = sweep::restore()?;
        for gpu in &restored {
            tell!("{} is back as it was before a sweep that was killed", gpu);
        }
        if self.restore {
            if restored.is_empty() {
                tell!("there is nothing to put back");
            }
            return Ok(());
        }
        protect_named(self.command.iter().map(String::as_str));
        file(&self.output).map(check).transpose()?;
        let levels = |levels: Vec<Level>| levels.into_iter().map(|it| it.0).collect();
        let sweep = sweep::Sweep {
            design: Design {
                command: self.command,
                axes: self.vary,
                power_caps: levels(self.power_cap),
                clock_locks: levels(self.clock_lock),
                ramps: self.power_ramp,
                ramp_time: self.ramp_time,
                idle: self.idle.unwrap_or_default(),
            },
            repeats: self.repeats.map(usize::from),
            slowdown: self.slowdown,
            folder: self.dir,
            gpu: self.gpu,
            runner: runner(self.timeout.unwrap_or(Duration::MAX))?,
        };
        let bar = ProgressBar::no_length();
        let study = sweep.run(|progress| show(&bar, progress));
        bar.finish_and_clear();
        let study = study?;
        let text = match self.format.or_else(|| by_ending(&self.output)) {
            Some(Format::Text) | None => study.to_string(),
            Some(Format::Json) => json(&formats::json(&study))?,
            Some(Format::Csv) => formats::csv(&study)?,
            Some(Format::Html) => formats::html(&study),
        };
        deliver_text(file(&self.output), &text)
    }
}

/// Lines as well as a bar, as a sweep often runs into a log.
fn show(bar: &ProgressBar, progress: Progress<'_>) {
    let line = match progress {
        Progress::Began {
            folder,
            trials,
            done,
        } => {
            bar.set_length(trials as u64);
            bar.set_position(done as u64);
            format!(
                "{done} of {trials} trials are done. They and the results go in {}",
                folder.display()
            )
        }
        Progress::Trying(setting) => {
            let setting = cell::printable(&setting.to_string());
            format!(
                "trial {} of {}: {setting}",
                bar.position() + 1,
                bar.length().unwrap_or(0)
            )
        }
        Progress::Tried(failure) => {
            bar.inc(1);
            let Some(error) = failure else { return };
            format!("warning: {error}")
        }
    };
    bar.suspend(|| tell!("{line}"));
}

fn level(text: &str) -> Result<Level, &'static str> {
    match text
        .trim()
        .to_lowercase()
        .trim_end_matches("mhz")
        .trim_end_matches('w')
        .trim()
    {
        "none" | "default" | "off" => Ok(Level(None)),
        number => number
            .parse()
            .map(Some)
            .map(Level)
            .or(Err("it must be a whole number, or `none`")),
    }
}
