mod cost;
mod energy;
#[cfg(feature = "otlp")]
mod export;

use std::fmt::{self, Debug, Display};
use std::path::PathBuf;

use candle_core::Device;
use candle_nn::VarMap;

use crate::export::{Choice, Export};
use crate::recompute::{Policy, Watched};
use crate::settings::{self, A_COUNT, A_DETAIL, Settings};
use crate::worker::Prediction;
use crate::{Detail, Error, Meter};

/// The settings of a [`Meter`]. The `CANDLE_METER*` variable beside each one wins over it.
#[must_use = "nothing is recorded until `start` is called"]
pub struct MeterBuilder {
    settings: Settings,
    device: Device,
    vars: Vec<VarMap>,
    export: Choice,
    memory: Option<String>,
    mistake: Option<Error>,
}

impl MeterBuilder {
    pub(crate) fn new(name: String) -> Self {
        Self {
            settings: Settings::new(name),
            device: Device::Cpu,
            vars: Vec::new(),
            export: Choice::default(),
            memory: None,
            mistake: None,
        }
    }

    /// The device that trains; the CPU by default.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = device.clone();
        self
    }

    /// The model's variables, so that layers are named after their parameters. Call it once for
    /// each map. Variables that are added to a map later count too.
    pub fn vars(mut self, vars: &VarMap) -> Self {
        self.vars.push(vars.clone());
        self
    }

    /// Whether to record anything (`CANDLE_METER=on|off`); on by default.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.settings.enabled = enabled;
        self
    }

    /// Whether to print nothing (`CANDLE_METER_QUIET`). The summary has the warnings regardless, and
    /// so has a `tracing` subscriber that wants them.
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.settings.quiet = quiet;
        self
    }

    /// Where run folders go (`CANDLE_METER_DIR`); `meter-runs` by default.
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.settings.dir = dir.into();
        self
    }

    /// Which steps are timed layer by layer (`CANDLE_METER_DETAIL`).
    pub fn detail(mut self, detail: Detail) -> Self {
        if detail == Detail::Every(0) {
            self.refuse("detail", 0, A_DETAIL);
        }
        self.settings.detail = detail;
        self
    }

    /// The run's planned length, counting the steps before a resume (`CANDLE_METER_TOTAL_STEPS`).
    pub fn total_steps(mut self, steps: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.total_steps = Some(self.count("total_steps", steps));
        self
    }

    /// The number of a resumed run's first step (`CANDLE_METER_FIRST_STEP`); 0 by default.
    pub fn first_step(mut self, step: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.first_step = self.count("first_step", step);
        self
    }

    /// How many steps to keep out of the medians and means (`CANDLE_METER_WARMUP_STEPS`); 3 by
    /// default.
    pub fn warmup_steps(mut self, steps: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.warmup_steps = self.count("warmup_steps", steps);
        self
    }

    /// A label for the run (`CANDLE_METER_TAGS=key=value,key=value`).
    pub fn tag(mut self, key: impl Into<String>, value: impl Display) -> Self {
        self.settings.tags.insert(key.into(), value.to_string());
        self
    }

    /// A file that keeps what runs learn of their own speed (`CANDLE_METER_PREDICTOR`). A run of the
    /// same name on the same device then has a forecast from its first step.
    pub fn predictor(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.predictor = Some(file.into());
        self
    }

    /// Makes [`finish`](Meter::finish) return an error if the run has a finding with one of these
    /// codes, or any with `"all"` (`CANDLE_METER_FAIL_ON=gradient-cut,non-finite-loss`). Training
    /// is not stopped.
    pub fn fail_on(mut self, codes: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for code in codes {
            match settings::codes(code.as_ref()) {
                Some(codes) => self.settings.fail_on.extend(codes),
                None => self.refuse("fail_on", code.as_ref(), &settings::some_codes()),
            }
        }
        self
    }

    /// Which [`Recompute`](crate::Recompute) blocks are recomputed (`CANDLE_METER_MEMORY`): `off`, `all`,
    /// as few as keep to a cap such as `8GiB` or `60%`, or those of a file from `candle-meter plan`.
    /// It holds on every thread for as long as the meter exists, even if that is off.
    pub fn memory(mut self, setting: impl Into<String>) -> Self {
        self.memory = Some(setting.into());
        self
    }

    /// Which of how many processes this is (`CANDLE_METER_RANK`, `CANDLE_METER_RANKS`). Under Slurm,
    /// Open MPI or torchrun it is known already.
    pub fn rank(
        mut self,
        rank: impl TryInto<u64> + Display + Copy,
        ranks: impl TryInto<u64> + Display + Copy,
    ) -> Self {
        self.settings.job.chosen = Some((self.count("rank", rank), self.count("rank", ranks)));
        self
    }

    /// A name that the processes of one run share (`CANDLE_METER_JOB`); the launcher's by default.
    pub fn job(mut self, id: impl Into<String>) -> Self {
        self.settings.job.job.id = Some(id.into());
        self
    }

    /// Starts recording.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. A folder that cannot be written, or a sensor that cannot be read, is
    /// a warning.
    pub fn start(self) -> Result<Meter, Error> {
        if let Some(mistake) = self.mistake {
            return Err(mistake);
        }
        let policy = Policy::read(self.memory.as_deref())?;
        let watched = Watched::maps(&self.vars);
        let mut meter = self.start_recording()?;
        meter.watched = Some(watched);
        meter.memory_policy = policy.map(Policy::install);
        Ok(meter)
    }

    /// A benchmark has a warm-up of its own, and no backward pass to learn names from.
    pub(crate) fn for_inference(mut self) -> (Self, Device) {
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
        self.settings.resolve_tariff()?;
        let grid = self.settings.energy.resolve()?;
        let prediction = Prediction::new(&self.settings)?;
        let export = Export::new(self.export, &self.settings.export);
        Ok(Meter::start(
            self.settings,
            grid,
            export,
            prediction,
            &self.device,
            self.vars,
        ))
    }

    fn count<T>(&mut self, setting: &'static str, value: impl TryInto<u64> + Display + Copy) -> T
    where
        T: TryFrom<u64> + Default,
    {
        let count = value
            .try_into()
            .ok()
            .and_then(|count| count.try_into().ok());
        count.unwrap_or_else(|| {
            self.refuse(setting, value, A_COUNT);
            T::default()
        })
    }

    fn refuse(&mut self, setting: &str, value: impl Display, expected: &str) {
        self.mistake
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
