//! Runs a command in a fresh process, and reads what it recorded.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_meter_report::cell;

use crate::{Error, Trial};

const POLL: Duration = Duration::from_millis(5);
const SHOWN_BYTES: u64 = 4096;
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
        self.record(process, command, (&runs, &log), |_| Ok(()), Trial::read)
    }

    /// Has `process` record into `runs` and print into `log`, and then has `read` look at the runs.
    /// While it lasts, `watch` is told for how long it has.
    pub(crate) fn record<T>(
        &self,
        mut process: Command,
        name: &str,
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
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut process, 0);
        let fault = match process.spawn() {
            Ok(child) => self.wait(&mut Group(child), &log, watch)?,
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
            command: cell::printable(name),
            fault,
            output: tail(&mut log)?,
        })
    }

    /// Returns what went wrong, if anything did.
    fn wait(
        &self,
        group: &mut Group,
        log: &File,
        mut watch: impl FnMut(Duration) -> Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        let start = Instant::now();
        loop {
            watch(start.elapsed())?;
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(Error::Interrupted);
            }
            if let Some(status) = group.0.try_wait()? {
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

/// A process and its process group. What it leaves behind would slow the next, and so is killed.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        #[cfg(unix)]
        {
            use rustix::process::{Pid, Signal, kill_process_group};
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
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
fn tail(log: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    log.seek(SeekFrom::Start(
        log.metadata()?.len().saturating_sub(SHOWN_BYTES),
    ))?;
    log.take(SHOWN_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes)
        .lines()
        .map(|line| format!("| {}\n", cell::printable(line)))
        .collect())
}
