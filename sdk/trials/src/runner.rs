//! Runs a command in a fresh process, and reads what it recorded.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_meter_record::Secrets;
use candle_meter_report::cell;

use crate::process_group::ProcessGroup;
use crate::{Error, Trial};

const POLL: Duration = Duration::from_millis(5);
const SHOWN_BYTES: usize = 4096;
/// A command that prints in a loop must not fill the disk.
const MAX_OUTPUT_MIB: u64 = 256;

/// How commands are run.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    /// After this long a command is taken to hang.
    pub timeout: Duration,
    /// Ends the command that is running, once it is set.
    pub interrupted: &'a AtomicBool,
}

impl Runner<'_> {
    /// Runs `command` with full detail and no export. Its run is left in `keep`, if that is given.
    pub fn run(&self, command: &str, keep: Option<&Path>) -> Result<Trial, Error> {
        let scratch = tempfile::tempdir()?;
        let runs = keep.map_or(Ok(scratch.path().join("runs")), std::path::absolute)?;
        let mut process = shell(command);
        process.env("CANDLE_METER_DETAIL", "all");
        let log = scratch.path().join("output");
        let mut secrets = Secrets::of_this_process();
        secrets.learn(command);
        self.record(
            process,
            (command, &secrets),
            (&runs, &log),
            |_| Ok(()),
            Trial::read,
        )
    }

    /// Has `process` record into `runs` and print into `log`, and then has `read` look at the runs.
    /// While it lasts, `watch` is told for how long it has.
    pub(crate) fn record<T>(
        &self,
        mut process: Command,
        (name, secrets): (&str, &Secrets),
        (runs, log): (&Path, &Path),
        watch: impl FnMut(Duration) -> Result<(), Error>,
        read: impl FnOnce(&Path) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let scratch = tempfile::tempdir()?;
        fs::create_dir_all(runs)?;
        let mut log = File::options()
            .append(true)
            .read(true)
            .create(true)
            .open(log)?;
        process
            .envs([
                ("CANDLE_METER", "on"),
                ("CANDLE_METER_EXPORT", "off"),
                ("CANDLE_METER_QUIET", "on"),
            ])
            .env("CANDLE_METER_DIR", runs)
            // A trial must not add itself to the files that the user's real runs share.
            .env(
                "CANDLE_METER_EMISSIONS_CSV",
                scratch.path().join("emissions.csv"),
            )
            .env(
                "CANDLE_METER_PREDICTOR",
                scratch.path().join("predictor.json"),
            )
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?);
        let fault = match ProcessGroup::spawn(&mut process, &log) {
            Ok(mut group) => self.wait(&mut group, &log, watch)?,
            Err(error) => Some(format!("could not start: {error}")),
        };
        let fault = match fault {
            Some(fault) => fault,
            None => match read(runs) {
                Ok(outcome) => return Ok(outcome),
                Err(error) => format!("left nothing to judge: {error}"),
            },
        };
        Err(Error::Command {
            command: cell::printable(&secrets.hide(name)),
            fault,
            output: tail(&mut log, secrets)?,
        })
    }

    /// Returns what went wrong, if anything did.
    fn wait(
        &self,
        group: &mut ProcessGroup,
        log: &File,
        mut watch: impl FnMut(Duration) -> Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        let start = Instant::now();
        loop {
            watch(start.elapsed())?;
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
            if log.metadata()?.len() > MAX_OUTPUT_MIB << 20 {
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

/// Each line behind a bar, so that none of it can pass for a command to a CI runner.
fn tail(log: &mut File, secrets: &Secrets) -> io::Result<String> {
    let mut bytes = Vec::new();
    // More than is shown, so that the cut cannot leave the end of a credential.
    let start = log.metadata()?.len().saturating_sub(2 * SHOWN_BYTES as u64);
    log.seek(SeekFrom::Start(start))?;
    log.take(2 * SHOWN_BYTES as u64).read_to_end(&mut bytes)?;
    let mut text = String::from_utf8_lossy(&bytes).into_owned();
    if start > 0 {
        text.drain(..text.find(char::is_whitespace).unwrap_or(0));
    }
    let text = secrets.hide(&text);
    let shown = &text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN_BYTES))..];
    let lines = shown
        .lines()
        .map(|line| format!("| {}\n", cell::printable(line)));
    Ok(lines.collect())
}
