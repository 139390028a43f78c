//! [`MeterBuilder`], which collects a run's settings and starts its [`Meter`].

mod cost;
mod energy;
#[cfg(feature = "otlp")]
mod export;

use std::fmt::{self, Debug, Display};
use std::path::PathBuf;
use std::sync::Mutex;

use candle_core::Device;
use candle_nn::VarMap;

use super::meter::Meter;
use crate::config::{Detail, EXPECTED_COUNT, EXPECTED_DETAIL, MemoryPolicy, Settings, parse_codes};
use crate::error::Error;
use crate::recompute::{Policy, WatchGuard};
use crate::sink::Sink;
use crate::sync::lock;
use crate::worker::{Destinations, Export, ExportOptions, LiveForecast};

/// The settings of a [`Meter`]. The `CANDLE_METER*` variable that a method names overrides that
/// method.
///
/// ```no_run
/// # use candle_meter::Meter;
/// let meter = Meter::builder("bert").total_steps(10_000).tag("batch", 32).start()?;
/// # Ok::<(), candle_meter::Error>(())
/// ```
#[must_use = "nothing is recorded until `start` is called"]
pub struct MeterBuilder {
    settings: Settings,
    device: Device,
    vars: Vec<VarMap>,
    export: ExportOptions,
    memory: Option<MemoryPolicy>,
    /// The mutex only keeps the builder `Sync` and unwind-safe, whatever the sinks are.
    sinks: Mutex<Vec<Box<dyn Sink>>>,
    /// The first invalid setting, which `start` returns.
    error: Option<Error>,
}

impl Meter {
    /// Begins to set up a run of this name (`CANDLE_METER_NAME`).
    ///
    /// ```
    /// let builder = candle_meter::Meter::builder("bert");
    /// ```
    pub fn builder(name: impl Into<String>) -> MeterBuilder {
        MeterBuilder {
            settings: Settings::new(name.into()),
            device: Device::Cpu,
            vars: Vec::new(),
            export: ExportOptions::default(),
            memory: None,
            sinks: Mutex::default(),
            error: None,
        }
    }
}

impl MeterBuilder {
    /// The device that trains; the CPU by default.
    ///
    /// ```
    /// # use candle_core::Device;
    /// let device = Device::cuda_if_available(0)?;
    /// let builder = candle_meter::Meter::builder("bert").device(&device);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn device(mut self, device: &Device) -> Self {
        self.device = device.clone();
        self
    }

    /// The model's variables, from whose names the meter finds and names its layers. Call it once for
    /// each map. Variables that are added to a map later count too.
    ///
    /// ```
    /// let varmap = candle_nn::VarMap::new();
    /// let builder = candle_meter::Meter::builder("bert").vars(&varmap);
    /// ```
    pub fn vars(mut self, vars: &VarMap) -> Self {
        self.vars.push(vars.clone());
        self
    }

    /// Whether to record anything (`CANDLE_METER=on|off`); on by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").enabled(false);
    /// ```
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.settings.enabled = enabled;
        self
    }

    /// Whether to print nothing (`CANDLE_METER_QUIET`). Warnings are still in the summary, and
    /// still go to a `tracing` subscriber that wants them.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").quiet(true);
    /// ```
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.settings.quiet = quiet;
        self
    }

    /// Where run folders go (`CANDLE_METER_DIR`); `meter-runs` by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").dir("runs");
    /// ```
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.settings.dir = dir.into();
        self
    }

    /// Which steps are timed layer by layer (`CANDLE_METER_DETAIL`).
    ///
    /// ```
    /// # use candle_meter::{Detail, Meter};
    /// let builder = Meter::builder("bert").detail(Detail::All);
    /// ```
    pub fn detail(mut self, detail: Detail) -> Self {
        if detail == Detail::Every(0) {
            self.refuse("detail", 0, EXPECTED_DETAIL);
        }
        self.settings.detail = detail;
        self
    }

    /// The run's planned length, counting the steps before a resume (`CANDLE_METER_TOTAL_STEPS`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").total_steps(10_000);
    /// ```
    pub fn total_steps(mut self, steps: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.total_steps = Some(self.count("total_steps", steps));
        self
    }

    /// The number of a resumed run's first step (`CANDLE_METER_FIRST_STEP`); 0 by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").first_step(5000);
    /// ```
    pub fn first_step(mut self, step: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.first_step = self.count("first_step", step);
        self
    }

    /// How many steps to keep out of the medians and means (`CANDLE_METER_WARMUP_STEPS`); 3 by
    /// default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").warmup_steps(10);
    /// ```
    pub fn warmup_steps(mut self, steps: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.warmup_steps = self.count("warmup_steps", steps);
        self
    }

    /// A label for the run (`CANDLE_METER_TAGS=key=value,key=value`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").tag("lr", 3e-4);
    /// ```
    pub fn tag(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.settings.tags.insert(key.into(), value.to_string());
        self
    }

    /// A file in which runs save their measured speed (`CANDLE_METER_PREDICTOR`). A later run of
    /// the same name on the same device then has a forecast from its first step.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").predictor("predictor.json");
    /// ```
    pub fn predictor(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.predictor = Some(file.into());
        self
    }

    /// Makes [`finish`](Meter::finish) return an error if the run has a finding with one of these
    /// codes, or any with `"all"` (`CANDLE_METER_FAIL_ON=gradient-cut,non-finite-loss`). Training
    /// is not stopped.
    ///
    /// [`start`](Self::start) refuses `Straggler`, `MissingRanks`, `RanksApart` and `DamagedFile`,
    /// because only `candle-meter report` on the stored run can find them.
    ///
    /// ```
    /// # use candle_meter::{FindingCode, Meter};
    /// let codes = [FindingCode::GradientCut, FindingCode::NonFiniteLoss];
    /// let builder = Meter::builder("bert").fail_on(codes);
    ///
    /// // The same as text, in which a typo is an error only at `start`.
    /// let builder = Meter::builder("bert").fail_on(["gradient-cut", "non-finite-loss"]);
    /// ```
    pub fn fail_on(mut self, codes: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for code in codes {
            match parse_codes("fail_on", code.as_ref()) {
                Ok(codes) => self.settings.fail_on.extend(codes),
                Err(error) => self.error = self.error.or(Some(error)),
            }
        }
        self
    }

    /// Which [`Recompute`](crate::Recompute) blocks are recomputed (`CANDLE_METER_MEMORY`). It
    /// takes a [`MemoryPolicy`], or text: `off`, `all`, a cap such as `8GiB` or `60%`, or the path
    /// of a file from `candle-meter plan`. It applies on every thread for as long as the meter
    /// exists, even if the meter is off.
    ///
    /// ```
    /// # use candle_meter::{MemoryPolicy, Meter};
    /// let builder = Meter::builder("bert").memory(MemoryPolicy::Percent(60.0));
    /// let builder = Meter::builder("bert").memory("8GiB");
    /// ```
    pub fn memory(mut self, policy: impl Into<MemoryPolicy>) -> Self {
        self.memory = Some(policy.into());
        self
    }

    /// Adds a [`Sink`], which receives each step, each finding and the end of the run on a thread
    /// of its own. Call it once for each sink.
    ///
    /// ```
    /// # use candle_meter::{Meter, sink::Event};
    /// let builder = Meter::builder("bert").sink(|event: Event| println!("{event:?}"));
    /// ```
    pub fn sink(self, sink: impl Sink) -> Self {
        lock(&self.sinks).push(Box::new(sink));
        self
    }

    /// This process's rank, and the number of ranks (`CANDLE_METER_RANK`, `CANDLE_METER_RANKS`).
    /// Under Slurm, Open MPI or torchrun they are detected.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").rank(1, 4);
    /// ```
    pub fn rank(
        mut self,
        rank: impl TryInto<u64> + Display + Copy,
        ranks: impl TryInto<u64> + Display + Copy,
    ) -> Self {
        self.settings.job.chosen = Some((self.count("rank", rank), self.count("rank", ranks)));
        self
    }

    /// A name that the processes of one run share (`CANDLE_METER_JOB`); the launcher's by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").job("sweep-7");
    /// ```
    pub fn job(mut self, id: impl Into<String>) -> Self {
        self.settings.job.job.id = Some(id.into());
        self
    }

    /// Starts recording.
    ///
    /// ```no_run
    /// let meter = candle_meter::Meter::builder("bert").start()?;
    /// # Ok::<(), candle_meter::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a setting is wrong. A folder that cannot be written, or a sensor that cannot be read, is
    /// a warning.
    pub fn start(self) -> Result<Meter, Error> {
        if let Some(error) = self.error {
            return Err(error);
        }
        let policy = Policy::resolve(self.memory.as_ref())?;
        let watched = WatchGuard::maps(&self.vars);
        let mut meter = self.start_recording()?;
        meter.watched = Some(watched);
        meter.memory_policy = policy.map(Policy::install);
        Ok(meter)
    }

    /// Adapts the settings for a benchmark, which has a warm-up of its own and no backward pass to
    /// get parameter names from.
    pub(super) fn for_inference(mut self) -> (Self, Device) {
        self.vars.clear();
        let device = self.device.clone();
        (self.warmup_steps(0), device)
    }

    fn start_recording(mut self) -> Result<Meter, Error> {
        self.settings
            .apply_variables(|name| std::env::var_os(name))?;
        if !self.settings.enabled {
            return Ok(Meter::off(self.settings.name));
        }
        self.settings.resolve()?;
        let destinations = Destinations {
            forecast: LiveForecast::new(&self.settings)?,
            export: Export::new(self.export, &self.settings.export),
            sinks: std::mem::take(&mut lock(&self.sinks)),
        };
        Ok(Meter::start(
            self.settings,
            destinations,
            &self.device,
            self.vars,
        ))
    }

    fn count<T>(&mut self, setting: &'static str, value: impl TryInto<u64> + Display + Copy) -> T
    where
        T: TryFrom<u64> + Default,
    {
        let count: Option<u64> = value.try_into().ok();
        let count = count.and_then(|count| count.try_into().ok());
        count.unwrap_or_else(|| {
            self.refuse(setting, value, EXPECTED_COUNT);
            T::default()
        })
    }

    /// Notes an invalid setting, for `start` to return.
    fn refuse(&mut self, setting: &str, value: impl Display, expected: &str) {
        self.error
            .get_or_insert(Error::expected(setting, value, expected));
    }
}

impl Debug for MeterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MeterBuilder")
            .field("settings", &self.settings)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
