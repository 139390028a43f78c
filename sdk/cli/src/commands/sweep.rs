//! `sweep`: turns the flags into a design, runs it with `candle_meter_trials::sweep`, and prints
//! the progress and the results.

use std::path::PathBuf;
use std::time::Duration;

use candle_meter_analysis::cell;
use candle_meter_trials::sweep::{self, Axis, Design, Objective, Progress, Ramp, formats};
use clap::{ArgGroup, Args, ValueEnum, value_parser};
use indicatif::ProgressBar;

use crate::args::parse;
use crate::error::Error;
use crate::output;
use crate::signals::interruptible_runner;
use crate::stderr::log;

const HARDWARE: &str = "GPU settings, which affect everyone who uses the GPU";

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Plain text tables, at most 100 columns wide
    Text,
    /// A JSON array with an object for each setting
    Json,
    /// A CSV table with a row for each setting
    Csv,
    /// An HTML page with a chart of energy against time
    Html,
}

/// A power limit or a clock. `None` leaves the GPU's own setting.
#[derive(Clone, Copy)]
struct Level(Option<u32>);

#[derive(Args)]
#[command(group(ArgGroup::new("hardware").multiple(true).requires("change_hardware")))]
pub(crate) struct Sweep {
    /// Replace {NAME} in the command with each of these values. Repeat it to run every combination
    #[arg(long, value_name = "NAME=A,B,C")]
    vary: Vec<Axis>,
    /// The number of trials of each setting [default: that of the resumed sweep, else 3]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
    repeats: Option<u16>,
    /// Measure the idle machine for this long before and after each trial
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    idle: Option<Duration>,
    /// Rank by the last of this recorded value, such as validation/loss, or by energy
    /// [default: energy, or the loss if the learning rate varies]
    #[arg(long, group = "objective", value_name = "NAME")]
    minimize: Option<String>,
    /// Rank by the last of this recorded value, such as accuracy
    #[arg(long, group = "objective", value_name = "NAME")]
    maximize: Option<String>,
    /// Rank by the energy until the validation loss, or else the training loss, is at most this
    #[arg(
        long,
        group = "objective",
        value_name = "LOSS",
        allow_negative_numbers = true, value_parser = loss
    )]
    target_loss: Option<f64>,
    /// Pick the best setting among those at most this much slower than the fastest [default: no limit]
    #[arg(long, value_name = "PERCENT", value_parser = parse::percent_as_fraction)]
    slowdown: Option<f64>,
    /// Kill a trial that runs longer than this [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Where to keep the trials and the results [default: a folder in meter-sweeps]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// The GPU to train on, measure and set, if the machine has several
    #[arg(long, value_name = "UUID", value_parser = parse::gpu_uuid)]
    gpu: Option<String>,
    /// The output format [default: from the extension of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Allow changing the GPU's settings. Required for --power-cap, --clock-lock and --power-ramp
    #[arg(long, help_heading = HARDWARE)]
    change_hardware: bool,
    /// The power limits to try. `none` keeps the current limit
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "WATTS,...", value_delimiter = ',', value_parser = level)]
    power_cap: Vec<Level>,
    /// The SM clock frequencies to try. `none` leaves the clock unlocked
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "MHZ,...", value_delimiter = ',', value_parser = level)]
    clock_lock: Vec<Level>,
    /// Power limits to try that move from FROM to TO watts during each trial
    #[arg(long, group = "hardware", help_heading = HARDWARE, value_name = "FROM..TO,...", value_delimiter = ',')]
    power_ramp: Vec<Ramp>,
    /// How long a power ramp takes
    #[arg(long, help_heading = HARDWARE, value_name = "TIME", default_value = "60s", value_parser = parse::duration)]
    ramp_time: Duration,
    /// Restore the GPU settings that a killed sweep left changed, and exit
    #[arg(long, help_heading = HARDWARE, exclusive = true)]
    restore: bool,

    /// The program and its arguments. They are run directly, not through a shell
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Sweep {
    pub(crate) fn run(self) -> Result<(), Error> {
        let restored = sweep::restore_gpus()?;
        for gpu in &restored {
            log!("restored the settings of {gpu}, which a killed sweep had left changed");
        }
        if self.restore {
            if restored.is_empty() {
                log!("there is nothing to restore");
            }
            return Ok(());
        }
        output::protect_files_in_command(self.command.iter().map(String::as_str));
        output::file(&self.output)
            .map(output::check_writable)
            .transpose()?;
        let levels = |levels: Vec<Level>| levels.into_iter().map(|level| level.0).collect();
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
            objective: (self.minimize.map(lowest))
                .or(self.maximize.map(Objective::Highest))
                .or(self.target_loss.map(Objective::EnergyToLoss)),
            max_slowdown: self.slowdown,
            folder: self.dir,
            gpu: self.gpu,
            runner: interruptible_runner(self.timeout.unwrap_or(Duration::MAX))?,
        };
        let bar = ProgressBar::no_length();
        let results = sweep.run(|progress| show_progress(&bar, progress));
        bar.finish_and_clear();
        let results = results?;
        let text = match output::format(self.format, &self.output) {
            Some(Format::Text) | None => results.to_string(),
            Some(Format::Json) => output::json(&formats::json(&results))?,
            Some(Format::Csv) => formats::csv(&results),
            Some(Format::Html) => formats::html(&results),
        };
        output::write_text(output::file(&self.output), &text)
    }
}

/// Updates the bar and also prints a line, because a sweep's output often goes to a log file.
fn show_progress(bar: &ProgressBar, progress: Progress<'_>) {
    let line = match progress {
        Progress::Started {
            folder,
            trials,
            done,
        } => {
            bar.set_length(trials as u64);
            bar.set_position(done as u64);
            let folder = folder.display();
            format!("{done} of {trials} trials are done. Trials and results are saved in {folder}")
        }
        Progress::TrialStarted(setting) => {
            let setting = cell::printable(&setting.to_string());
            let (number, total) = (bar.position() + 1, bar.length().unwrap_or(0));
            format!("trial {number} of {total}: {setting}")
        }
        Progress::TrialEnded(failure) => {
            bar.inc(1);
            let Some(error) = failure else { return };
            format!("warning: {error}")
        }
    };
    bar.suspend(|| log!("{line}"));
}

fn loss(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|loss: &f64| loss.is_finite())
        .ok_or("it must be a number")
}

fn lowest(name: String) -> Objective {
    match name.eq_ignore_ascii_case("energy") {
        true => Objective::Energy,
        false => Objective::Lowest(name),
    }
}

fn level(text: &str) -> Result<Level, &'static str> {
    let text = text.trim().to_lowercase();
    match text.trim_end_matches("mhz").trim_end_matches('w').trim() {
        "none" | "default" | "off" => Ok(Level(None)),
        number => match number.parse() {
            Ok(number) => Ok(Level(Some(number))),
            Err(_) => Err("it must be a whole number, or `none`"),
        },
    }
}
