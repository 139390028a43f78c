//! Runs a command in a fresh process, and reads what it recorded.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_meter_analysis::cell;
use candle_meter_record::Secrets;

use crate::log::Log;
use crate::process_group::ProcessGroup;
use crate::{Error, Trial};

const POLL: Duration = Duration::from_millis(5);
const OUTPUT: &str = "output.txt";
/// An empty file that a trial inherits as its input. After a kill it stays locked until the trial has gone.
pub(crate) const LOCK: &str = "running.lock";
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
        let mut secrets = Secrets::of_this_process();
        secrets.learn(command);
        self.record(
            process,
            (command, &secrets),
            (&runs, None),
            |_| Ok(()),
            Trial::read,
        )
    }

    /// Has `process` record into `runs`, and then has `read` look at them. A `folder` gets its output.
    /// While it lasts, `watch` is told for how long it has.
    pub(crate) fn record<T>(
        &self,
        mut process: Command,
        (name, secrets): (&str, &Secrets),
        (runs, folder): (&Path, Option<&Path>),
        watch: impl FnMut(Duration) -> Result<(), Error>,
        read: impl FnOnce(&Path) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let scratch = tempfile::tempdir()?;
        fs::create_dir_all(runs)?;
        let mut log = Log::new(folder.map(|folder| folder.join(OUTPUT)).as_deref(), secrets)?;
        let lock = folder.unwrap_or(scratch.path()).join(LOCK);
        let lock = File::create(&lock).and_then(|_| File::open(&lock))?;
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
            .stdin(lock.try_clone()?)
            .stdout(log.writer()?)
            .stderr(log.writer()?);
        let fault = match ProcessGroup::spawn(&mut process, lock) {
            Ok(mut group) => self.wait(&mut group, &mut log, watch)?,
            Err(error) => Some(format!("could not start: {error}")),
        };
        log.finish()?;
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
            output: log.tail(),
        })
    }

    /// Returns what went wrong, if anything did.
    fn wait(
        &self,
        group: &mut ProcessGroup,
        log: &mut Log<'_>,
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
            if log.follow()? > MAX_OUTPUT_MIB << 20 {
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
