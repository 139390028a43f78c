//! Runs one trial: starts a command in a fresh process, waits for it, and reads the run that it
//! recorded.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

use crate::output_log::OutputLog;
use crate::process_group::ProcessGroup;
use crate::{Error, Trial};

const POLL: Duration = Duration::from_millis(5);
const OUTPUT: &str = "output.txt";
/// An empty, locked file that a trial inherits as its standard input. If this process is killed,
/// the file stays locked until the trial has exited too.
pub(crate) const LOCK: &str = "running.lock";
/// A command that prints in a loop must not fill the disk.
const MAX_OUTPUT_MIB: u64 = 256;

/// Runs commands as trials.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    /// A command that runs longer than this is killed.
    pub timeout: Duration,
    /// Setting this kills the running command, as for Ctrl-C.
    pub interrupted: &'a AtomicBool,
}

/// A trial that is ready to start.
pub(crate) struct TrialCommand<'a> {
    pub(crate) process: Command,
    /// The command line, for error messages.
    pub(crate) text: &'a str,
    /// The credentials to redact from the command line and the output.
    pub(crate) secrets: &'a Secrets,
    /// Where the trial's meter writes its run.
    pub(crate) runs: &'a Path,
    /// Where to keep the trial's output and lock file, if they are kept.
    pub(crate) folder: Option<&'a Path>,
}

impl Runner<'_> {
    /// Runs a shell command as a trial of the gate, with every step in detail. Its run is left in
    /// `keep`, if that is given.
    pub fn run(&self, command: &str, keep: Option<&Path>) -> Result<Trial, Error> {
        let scratch = tempfile::tempdir()?;
        let runs = keep.map_or(Ok(scratch.path().join("runs")), std::path::absolute)?;
        let mut secrets = Secrets::of_this_process();
        secrets.add_from_text(command);
        let mut trial = TrialCommand {
            process: shell(command),
            text: command,
            secrets: &secrets,
            runs: &runs,
            folder: None,
        };
        trial.process.env("CANDLE_METER_DETAIL", "all");
        self.run_trial(trial, |_| Ok(ControlFlow::Continue(())), Trial::read)
    }

    /// Runs `trial` with its meter on and export off, and returns what `read` makes of its runs.
    /// While it runs, `on_poll` is called regularly with the elapsed time, and may end it early.
    pub(crate) fn run_trial<T>(
        &self,
        mut trial: TrialCommand<'_>,
        on_poll: impl FnMut(Duration) -> Result<ControlFlow<()>, Error>,
        read: impl FnOnce(&Path) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let scratch = tempfile::tempdir()?;
        let scratch = scratch.path();
        fs::create_dir_all(trial.runs)?;
        let output = trial.folder.map(|folder| folder.join(OUTPUT));
        let mut log = OutputLog::new(output.as_deref(), trial.secrets)?;
        let lock = trial.folder.unwrap_or(scratch).join(LOCK);
        let lock = File::create(&lock).and_then(|_| File::open(&lock))?;
        trial
            .process
            .env("CANDLE_METER", "on")
            .env("CANDLE_METER_EXPORT", "off")
            .env("CANDLE_METER_QUIET", "on")
            .env("CANDLE_METER_DIR", trial.runs)
            // A trial must not add itself to the files that the user's real runs share.
            .env("CANDLE_METER_EMISSIONS_CSV", scratch.join("emissions.csv"))
            .env("CANDLE_METER_PREDICTOR", scratch.join("predictor.json"))
            .stdin(lock.try_clone()?)
            .stdout(log.writer()?)
            .stderr(log.writer()?);
        let failure = match ProcessGroup::spawn(&mut trial.process, lock) {
            Ok(mut group) => self.wait(&mut group, &mut log, on_poll)?,
            Err(error) => Some(format!("could not start: {error}")),
        };
        log.finish()?;
        let result = match failure {
            Some(failure) => Err(failure),
            None => read(trial.runs).map_err(|error| format!("left no usable run: {error}")),
        };
        result.map_err(|failure| Error::Command {
            command: cell::printable(&trial.secrets.hide(trial.text)),
            failure,
            output: log.tail(),
        })
    }

    /// Waits for the trial to end. Returns how it failed, or `None` if it succeeded.
    fn wait(
        &self,
        group: &mut ProcessGroup,
        log: &mut OutputLog<'_>,
        mut on_poll: impl FnMut(Duration) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Option<String>, Error> {
        let start = Instant::now();
        loop {
            if on_poll(start.elapsed())?.is_break() {
                return Ok(None);
            }
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(Error::Interrupted);
            }
            if let Some(status) = group.try_wait()? {
                return Ok((!status.success()).then(|| format!("failed, with {status}")));
            }
            if start.elapsed() > self.timeout {
                let time = cell::duration(self.timeout.as_secs_f64());
                return Ok(Some(format!(
                    "had not ended after {time}, and was killed (--timeout allows more)"
                )));
            }
            if log.poll()? > MAX_OUTPUT_MIB << 20 {
                return Ok(Some(format!(
                    "printed over {MAX_OUTPUT_MIB} MiB, and was killed"
                )));
            }
            std::thread::sleep(POLL);
        }
    }
}

#[cfg(unix)]
fn shell(command: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(command);
    shell
}

#[cfg(windows)]
fn shell(command: &str) -> Command {
    use std::os::windows::process::CommandExt;
    let mut shell = Command::new("cmd");
    shell.arg("/C").raw_arg(command);
    shell
}
