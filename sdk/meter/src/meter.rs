use std::fmt::{self, Debug};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use candle_core::Device;
use candle_meter_record::{FindingCode, Grid, Record, Reference, clock};
use candle_nn::VarMap;
use jiff::Timestamp;

use crate::capture::{self, Activity, Session};
use crate::device::DeviceClock;
use crate::export::Export;
use crate::recompute::{Tenure, Watched};
use crate::settings::Settings;
use crate::warning::{Announcer, Warning};
use crate::worker::{Ending, Output, Prediction, Worker};
use crate::{Data, Error, MeterBuilder, Phase, Progress, Step, Summary, header};

/// Long enough for a sensor that averages over a second to settle, and then to be read.
const CALIBRATION: Duration = Duration::from_secs(2);

/// Records one run. It does not own the loop: the program tells it where steps and phases are.
///
/// Dropping it writes out what is left, as [`finish`](Self::finish) does, and prints nothing.
#[must_use = "the run ends when the meter is dropped"]
pub struct Meter {
    name: String,
    running: Option<Running>,
    /// It also holds for a meter that is off.
    pub(crate) memory_policy: Option<Tenure>,
    /// Its maps, in which recomputed blocks look for state.
    pub(crate) watched: Option<Watched>,
}

struct Running {
    session: Arc<Session>,
    worker: Worker,
    folder: PathBuf,
    prints_summary: bool,
    fail_on: Vec<FindingCode>,
    device: Device,
    reads_power: bool,
}

impl Meter {
    /// Begins to set up a run of this name (`CANDLE_METER_NAME`).
    pub fn builder(name: impl Into<String>) -> MeterBuilder {
        MeterBuilder::new(name.into())
    }

    pub(crate) fn off(name: String) -> Self {
        Self {
            name,
            running: None,
            memory_policy: None,
            watched: None,
        }
    }

    pub(crate) fn start(
        settings: Settings,
        grid: Option<Grid>,
        export: Export,
        prediction: Prediction,
        device: &Device,
        vars: Vec<VarMap>,
    ) -> Self {
        let running = Running::start(&settings, grid, export, prediction, device, vars);
        let running = running
            .map_err(|error| Announcer::new(false).announce(&Warning::NoThread(error).finding()))
            .ok();
        let rest = settings.energy.idle_baseline;
        if let Some(running) = &running
            && running.reads_power
            && !rest.is_zero()
        {
            // A fault of the device is for the program's next call to report.
            let _ = running.device.synchronize();
            let _phase = Phase::open(Some(&running.session), "idle", Some(Reference::Idle));
            clock::sleep(rest);
        }
        Self {
            running,
            name: settings.name,
            memory_policy: None,
            watched: None,
        }
    }

    /// Opens a step on this thread, until the guard is dropped or another step opens in its phase.
    pub fn step(&self) -> Step {
        if let Some(watched) = &self.watched {
            watched.on_this_thread();
        }
        Step::open(self.session())
    }

    /// Opens a phase on this thread, until the guard is dropped. Phases nest, also inside a step,
    /// whose time then leaves the phase out.
    pub fn phase(&self, name: impl AsRef<str>) -> Phase {
        Phase::open(self.session(), name.as_ref(), None)
    }

    /// Wraps the batches, so that the wait for each is measured as the data part of its step.
    pub fn data<I: IntoIterator>(&self, batches: I) -> Data<I::IntoIter> {
        Data::new(self.session().cloned(), batches.into_iter())
    }

    /// Learns the power of the layers of one `kind`, by repeating `work` for two seconds in a phase
    /// of its own. Their share of each step's energy then goes by that power as well as by time.
    ///
    /// Call it outside steps, with a layer and an input like those of training. As `work` runs an
    /// unknown number of times, and not at all if the meter or its energy is off, it should change
    /// no weight and draw none of the run's random numbers. This waits for the device.
    ///
    /// ```no_run
    /// # use candle_core::{Module, Result, Tensor};
    /// # fn example(meter: candle_meter::Meter, dense: candle_nn::Linear, x: Tensor) -> Result<()> {
    /// meter.calibrate("dense", || dense.forward(&x)?.sum_all()?.backward())?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// The first error of `work` or of the device.
    pub fn calibrate<T>(
        &self,
        kind: impl AsRef<str>,
        mut work: impl FnMut() -> candle_core::Result<T>,
    ) -> candle_core::Result<()> {
        let Some(Running {
            session,
            device,
            reads_power: true,
            ..
        }) = &self.running
        else {
            return Ok(());
        };
        let kind = capture::shortened(kind.as_ref());
        device.synchronize()?;
        let reference = Some(Reference::Kind(kind.to_owned()));
        let _phase = Phase::open(Some(session), &format!("calibrate {kind}"), reference);
        // The repeats are the meter's doing, and must not show up as calls of the model's layers.
        let _repeats = capture::with_lane(session, |lane| lane.begin(Activity::Meter));
        let began = clock::now();
        while clock::since(began) < CALIBRATION {
            work()?;
        }
        device.synchronize()
    }

    /// The run so far and its forecast, at most about a second old. It is cheap enough to ask for at every step.
    pub fn progress(&self) -> Progress {
        self.running
            .as_ref()
            .map(|running| running.worker.progress())
            .unwrap_or_default()
    }

    /// The folder that this run is written to, unless the meter is off.
    pub fn run_dir(&self) -> Option<&Path> {
        self.running.as_ref().map(|running| &*running.folder)
    }

    /// Closes this thread's open steps and phases, waits for the device and the run file, prints
    /// the summary to standard output and returns it. A meter that is off returns an empty one.
    /// Of several ranks, each returns its own and only the first prints it.
    ///
    /// # Errors
    ///
    /// If the run has a finding that was chosen with [`fail_on`](MeterBuilder::fail_on).
    pub fn finish(mut self) -> Result<Summary, Error> {
        let Some(running) = self.running.take() else {
            let mut empty = Summary::default();
            empty.name = std::mem::take(&mut self.name);
            return Ok(empty);
        };
        let (prints_summary, fail_on) = (running.prints_summary, running.fail_on.clone());
        let summary = running.stop(Ending::Finished);
        if prints_summary {
            // `print!` would panic on a closed pipe.
            let _ = io::stdout().write_all(summary.to_string().as_bytes());
        }
        let mut findings = summary.findings.clone();
        findings.retain(|finding| fail_on.iter().any(|code| finding.code == *code));
        match findings.is_empty() {
            true => Ok(summary),
            false => Err(Error::Findings {
                findings,
                summary: summary.into(),
            }),
        }
    }

    /// It is written when the run ends.
    pub(crate) fn add_record(&self, record: Record) {
        if let Some(running) = &self.running {
            running.worker.add_record(record);
        }
    }

    fn session(&self) -> Option<&Arc<Session>> {
        self.running.as_ref().map(|running| &running.session)
    }
}

impl Running {
    fn start(
        settings: &Settings,
        grid: Option<Grid>,
        export: Export,
        prediction: Prediction,
        device: &Device,
        vars: Vec<VarMap>,
    ) -> io::Result<Self> {
        let started = Timestamp::now();
        let folder = header::folder(settings, started);
        let clock = DeviceClock::new(device);
        let header = header::describe(settings, grid, device, clock.as_ref(), started, &folder);
        let sends_traces = export.sends_traces();
        let output = Output::new(folder.clone(), settings, export, prediction);
        let (worker, outbox) = Worker::spawn(
            header,
            output,
            clock.clone(),
            settings,
            (device, !vars.is_empty()),
        )?;
        Ok(Self {
            session: Session::start(settings, sends_traces, device, clock, vars, outbox),
            worker,
            folder,
            // A launcher would interleave those of all the ranks.
            prints_summary: !settings.quiet && settings.job.job.rank == 0,
            fail_on: settings.fail_on.clone(),
            device: device.clone(),
            reads_power: settings.energy.enabled,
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
