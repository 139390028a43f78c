use std::fmt::{self, Debug};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::Device;
use candle_meter_record::run_folder_name;
use candle_nn::VarMap;
use jiff::Timestamp;

use crate::capture::Session;
use crate::device::DeviceClock;
use crate::settings::Settings;
use crate::warning::Warning;
use crate::worker::{Ending, Worker};
use crate::{Data, Error, MeterBuilder, Phase, Step, Summary, header};

/// Records one run. It does not own the loop: the program tells it where steps and phases are.
///
/// Dropping it writes out what is left, as [`finish`](Self::finish) does, and prints nothing.
#[must_use = "the run ends when the meter is dropped"]
pub struct Meter {
    name: String,
    running: Option<Running>,
}

struct Running {
    session: Arc<Session>,
    worker: Worker,
    folder: PathBuf,
    quiet: bool,
}

impl Meter {
    /// Begins to set up a run of this name (`CANDLE_METER_NAME`).
    pub fn builder(name: impl Into<String>) -> MeterBuilder {
        MeterBuilder::new(name.into())
    }

    pub(crate) fn start(settings: Settings, device: &Device, vars: Vec<VarMap>) -> Self {
        let start = || {
            let running = Running::start(&settings, device, vars);
            running
                .map_err(|error| Warning::NoThread(error).print())
                .ok()
        };
        Self {
            running: settings.enabled.then(start).flatten(),
            name: settings.name,
        }
    }

    /// Opens a step on this thread, until the guard is dropped or another step opens in its phase.
    pub fn step(&self) -> Step {
        Step::open(self.session())
    }

    /// Opens a phase on this thread, until the guard is dropped. Phases nest, also inside a step,
    /// whose time then leaves the phase out.
    pub fn phase(&self, name: impl AsRef<str>) -> Phase {
        Phase::open(self.session(), name.as_ref())
    }

    /// Wraps the batches, so that the wait for each is measured as the data part of its step.
    pub fn data<I: IntoIterator>(&self, batches: I) -> Data<I::IntoIter> {
        Data::new(self.session().cloned(), batches.into_iter())
    }

    /// The folder that this run is written to, unless the meter is off.
    pub fn run_dir(&self) -> Option<&Path> {
        self.running.as_ref().map(|running| &*running.folder)
    }

    /// Closes this thread's open steps and phases, waits for the device and the run file, prints
    /// the summary to standard output and returns it. A meter that is off returns an empty one.
    ///
    /// # Errors
    ///
    /// None with today's settings: whatever went wrong is among the summary's findings.
    pub fn finish(mut self) -> Result<Summary, Error> {
        let Some(running) = self.running.take() else {
            let mut empty = Summary::default();
            empty.name = std::mem::take(&mut self.name);
            return Ok(empty);
        };
        let quiet = running.quiet;
        let summary = running.stop(Ending::Finished);
        if !quiet {
            // `print!` would panic on a closed pipe.
            let _ = io::stdout().write_all(summary.to_string().as_bytes());
        }
        Ok(summary)
    }

    fn session(&self) -> Option<&Arc<Session>> {
        self.running.as_ref().map(|running| &running.session)
    }
}

impl Running {
    fn start(settings: &Settings, device: &Device, vars: Vec<VarMap>) -> io::Result<Self> {
        let started = Timestamp::now();
        let folder = settings.dir.join(run_folder_name(&settings.name, started));
        // The program may change its directory before the worker gets to the disk.
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        let clock = DeviceClock::new(device);
        let header = header::describe(settings, device, clock.as_ref(), started);
        let (worker, outbox) = Worker::spawn(
            header,
            folder.clone(),
            clock.clone(),
            settings,
            !vars.is_empty(),
        )?;
        Ok(Self {
            session: Session::start(settings, device, clock, vars, outbox),
            worker,
            folder,
            quiet: settings.quiet,
        })
    }

    fn stop(self, ending: Ending) -> Summary {
        self.session.stop();
        self.worker.stop(ending)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(running) = self.running.take() {
            running.stop(match std::thread::panicking() {
                true => Ending::Panic,
                false => Ending::Dropped,
            });
        }
    }
}

impl Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter")
            .field("name", &self.name)
            .field("run_dir", &self.run_dir())
            .finish_non_exhaustive()
    }
}
