//! `tune`: runs `candle_meter_trials::tune`, and prints its progress and its result.

use std::time::Duration;

use candle_meter_trials::tune::{self, Progress};
use clap::Args;

use crate::args::parse;
use crate::error::Error;
use crate::output::{self, OutputArgs};
use crate::signals::interruptible_runner;
use crate::stderr::log;

#[derive(Args)]
#[command(
    after_help = "The command is started about 30 times, and is killed each time after a few steps. Send anything that it saves to a scratch folder."
)]
pub(crate) struct Tune {
    /// Give up on a trial that has not run enough steps after this long
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = parse::duration)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
    /// The program and its arguments. They are run directly, not through a shell
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Tune {
    pub(crate) fn run(self) -> Result<(), Error> {
        output::protect_files_in_command(self.command.iter().map(String::as_str));
        self.output.file().map(output::check_writable).transpose()?;
        let show = |Progress {
                        trial,
                        stage,
                        environment,
                    }: Progress<'_>| {
            log!("trial {trial}: {stage} {}", tune::summarize(environment));
        };
        self.output.print(&tune::tune(
            &self.command,
            interruptible_runner(self.timeout)?,
            show,
        )?)
    }
}
