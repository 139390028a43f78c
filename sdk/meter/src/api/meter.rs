//! [`Meter`], the handle to a run. It starts the worker and the capture session, and stops them.

use std::fmt::{self, Debug};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use candle_core::Device;
use candle_meter_analysis::{Progress, Summary};
use candle_meter_record::{FindingCode, Record, Reference, clock, file_name};
use candle_nn::VarMap;
use jiff::Timestamp;

use super::guards::{Data, Phase, Step};
use crate::capture::{self, Instruments, Session, truncate_name};
use crate::config::Settings;
use crate::device::DeviceClock;
use crate::error::Error;
use crate::recompute::{PolicyGuard, WatchGuard};
use crate::warning::{Logger, Warning};
use crate::worker::{Destinations, Ending, Output, Worker, header};

/// Long enough for a sensor that averages over a second to settle, and then to be read.
const CALIBRATION: Duration = Duration::from_secs(2);

/// Records one run. It does not own the loop: the program tells it where steps and phases are.
///
/// Dropping it writes out what is left, as [`finish`](Self::finish) does, and prints nothing.
///
/// ```no_run
/// # use candle_meter::Meter;
/// let meter = Meter::builder("bert").start()?;
/// for _ in 0..100 {
///     let _step = meter.step();
///     // The forward pass, the backward pass and the update go here.
/// }
/// let summary = meter.finish()?;
/// # Ok::<(), candle_meter::Error>(())
/// ```
#[must_use = "the run ends when the meter is dropped"]
pub struct Meter {
    name: String,
    running: Option<Running>,
    /// The policy applies even if the meter is off.
    pub(super) memory_policy: Option<PolicyGuard>,
    /// Has recomputed blocks check the meter's variables for changes.
    pub(super) watched: Option<WatchGuard>,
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
    /// A meter that records nothing.
    pub(super) fn off(name: String) -> Self {
        Self {
            name,
            running: None,
            memory_policy: None,
            watched: None,
        }
    }

    /// A worker that cannot start costs a warning, and leaves the meter off.
    pub(super) fn start(
        settings: Settings,
        destinations: Destinations,
        device: &Device,
        vars: Vec<VarMap>,
    ) -> Self {
        let running = Running::start(&settings, destinations, device, vars)
            .map_err(|error| Logger::new(false).log(&Warning::NoThread(error).finding()))
            .ok();
        let idle_time = settings.energy.idle_baseline;
        if let Some(running) = &running
            && running.reads_power
            && !idle_time.is_zero()
        {
            // If the device has failed, the program's next call to it reports that.
            let _ = running.device.synchronize();
            let _phase = Phase::open(Some(&running.session), "idle", Some(Reference::Idle));
            clock::sleep(idle_time);
        }
        let mut meter = Self::off(settings.name);
        meter.running = running;
        meter
    }

    /// Opens a step on this thread, until the guard is dropped or another step opens in its phase.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// for _ in 0..100 {
    ///     let step = meter.step();
    ///     step.samples(32);
    /// }
    /// # }
    /// ```
    pub fn step(&self) -> Step {
        if let Some(watched) = &self.watched {
            watched.register();
        }
        Step::open(self.session())
    }

    /// Opens a phase on this thread, until the guard is dropped. Phases nest. A phase may also be
    /// inside a step, whose time then does not include it.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let _phase = meter.phase("evaluate");
    /// for _ in 0..10 {
    ///     let _step = meter.step();
    /// }
    /// # }
    /// ```
    pub fn phase(&self, name: impl AsRef<str>) -> Phase {
        Phase::open(self.session(), name.as_ref(), None)
    }

    /// Wraps the batches, so that the wait for each is measured as the data part of its step.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// # let batches = [1, 2, 3];
    /// for batch in meter.data(batches) {
    ///     let _step = meter.step();
    /// }
    /// # }
    /// ```
    pub fn data<I: IntoIterator>(&self, batches: I) -> Data<I::IntoIter> {
        Data::new(self.session().cloned(), batches.into_iter())
    }

    /// Measures the power draw of the layers of one `kind`, by repeating `work` for two seconds in
    /// a phase of its own. Their share of each step's energy is then weighted by that power as well
    /// as by time.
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
        let kind = truncate_name(kind.as_ref());
        device.synchronize()?;
        let reference = Some(Reference::Kind(kind.to_owned()));
        let _phase = Phase::open(Some(session), &format!("calibrate {kind}"), reference);
        // The repeats are the meter's own work, and must not count as calls of the model's layers.
        let _repeats = capture::begin_overhead_in(session);
        let began = clock::now();
        while clock::since(began) < CALIBRATION {
            work()?;
        }
        device.synchronize()
    }

    /// The run so far and its forecast, at most about a second old. It is cheap enough to call at
    /// every step.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// let progress = meter.progress();
    /// if progress.steps % 100 == 0 {
    ///     println!("{progress}");
    /// }
    /// # }
    /// ```
    pub fn progress(&self) -> Progress {
        self.running
            .as_ref()
            .map(|running| running.worker.progress(running.session.has_backlog()))
            .unwrap_or_default()
    }

    /// The folder that this run is written to, unless the meter is off.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) {
    /// if let Some(folder) = meter.run_dir() {
    ///     println!("Recording to {}", folder.display());
    /// }
    /// # }
    /// ```
    pub fn run_dir(&self) -> Option<&Path> {
        self.running.as_ref().map(|running| &*running.folder)
    }

    /// Closes this thread's open steps and phases, waits for the device and the run file, prints
    /// the summary to standard output and returns it. A meter that is off returns an empty summary.
    /// In a job with several ranks, each returns its own summary and only rank 0 prints it.
    ///
    /// ```
    /// # fn example(meter: candle_meter::Meter) -> Result<(), candle_meter::Error> {
    /// let summary = meter.finish()?;
    /// println!("{} steps", summary.training.steps);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the run has a finding that was chosen with [`fail_on`](crate::MeterBuilder::fail_on).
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

    /// Adds a record that is written when the run ends.
    pub(super) fn add_final_record(&self, record: Record) {
        if let Some(running) = &self.running {
            running.worker.add_final_record(record);
        }
    }

    fn session(&self) -> Option<&Arc<Session>> {
        self.running.as_ref().map(|running| &running.session)
    }
}

impl Running {
    fn start(
        settings: &Settings,
        destinations: Destinations,
        device: &Device,
        vars: Vec<VarMap>,
    ) -> io::Result<Self> {
        let started = Timestamp::now();
        let folder = header::folder(settings, started);
        let clock = DeviceClock::new(device);
        let header = header::describe(settings, device, clock.as_ref(), started, &folder);
        let sends_traces = destinations.export.sends_traces();
        let output = Output::new(folder.clone(), settings, destinations);
        let has_variables = !vars.is_empty();
        let run_file = folder.join(file_name(settings.job.job.rank));
        let instruments = Instruments::start(device, clock, &run_file);
        let worker = Worker::spawn(
            header,
            output,
            instruments.clone(),
            settings,
            device,
            has_variables,
        );
        let (worker, queue) = worker.inspect_err(|_| instruments.stop())?;
        let session = Session::new(settings, sends_traces, device, instruments, vars, queue);
        Ok(Self {
            session: capture::start_session(session),
            worker,
            folder,
            // A launcher would interleave the summaries of all the ranks.
            prints_summary: !settings.quiet && settings.job.job.rank == 0,
            fail_on: settings.fail_on.clone(),
            device: device.clone(),
            reads_power: settings.energy.enabled,
        })
    }

    fn stop(self, ending: Ending) -> Summary {
        capture::stop_session(&self.session);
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
