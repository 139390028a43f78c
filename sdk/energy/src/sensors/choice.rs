//! The settings that decide which sensors a run reads, and their environment variables.

use std::path::PathBuf;
use std::time::Duration;

use candle_meter_input::{SettingError, Variables};
use uuid::Uuid;

pub(super) const SYSTEM_POWERCAP: &str = "/sys/class/powercap";

/// Which sensors to read, and how.
#[derive(Clone, Debug, PartialEq)]
pub struct SensorChoice {
    /// How often power is read. It must not be zero.
    pub period: Duration,
    /// The GPUs whose energy is attributed to the run.
    pub gpus: GpuChoice,
    /// The UUID of the GPU that the run trains on, if known.
    pub training_gpu: Option<String>,
    /// The path of NVML, if the system's is not to be used.
    pub nvml_library: Option<PathBuf>,
    /// Where Linux lists its RAPL zones.
    pub powercap: PathBuf,
    /// The thermal design power of all the machine's processors together.
    pub cpu_tdp_w: Option<f64>,
    /// An upper bound on the run's ranks on this machine, which all read the same counters.
    pub max_local_ranks: u32,
}

/// The GPUs whose energy is attributed to a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuChoice {
    /// Only these UUIDs. If the list is empty, NVML is not loaded.
    Exactly(Vec<String>),
    /// The training device, and any other GPU that the process uses.
    InUse,
    /// An Apple GPU, for which there is no sensor.
    Apple,
}

impl Default for SensorChoice {
    fn default() -> Self {
        Self {
            period: Duration::from_millis(100),
            gpus: GpuChoice::Exactly(Vec::new()),
            training_gpu: None,
            nvml_library: None,
            powercap: SYSTEM_POWERCAP.into(),
            cpu_tdp_w: None,
            max_local_ranks: 1,
        }
    }
}

impl SensorChoice {
    /// Overrides each field whose `CANDLE_METER_*` variable is set.
    pub fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), SettingError> {
        let millis = |text: &str| Self::check_period(Duration::from_millis(text.parse().ok()?));
        let watts = |text: &str| Self::check_tdp(text.parse().ok()?).map(Some);
        variables.read(
            "CANDLE_METER_SAMPLE_MS",
            Self::VALID_PERIODS,
            millis,
            &mut self.period,
        )?;
        variables.read(
            "CANDLE_METER_CPU_TDP",
            Self::VALID_TDPS,
            watts,
            &mut self.cpu_tdp_w,
        )?;
        variables.read(
            "CANDLE_METER_GPUS",
            GpuChoice::UUIDS,
            GpuChoice::parse,
            &mut self.gpus,
        )?;
        if let Some(library) = variables.path("CANDLE_METER_NVML_LIB") {
            self.nvml_library = Some(library);
        }
        if let Some(powercap) = variables.path("CANDLE_METER_POWERCAP_DIR") {
            self.powercap = powercap;
        }
        Ok(())
    }

    /// The range that [`check_period`](Self::check_period) accepts, for error messages.
    pub const VALID_PERIODS: &str = "from 10 to 1000 milliseconds";

    /// Returns `period` if it is in range. Sensors update only every 20 to 100 ms, so faster
    /// sampling would use a core for nothing.
    pub fn check_period(period: Duration) -> Option<Duration> {
        (10..=1000).contains(&period.as_millis()).then_some(period)
    }

    /// The range that [`check_tdp`](Self::check_tdp) accepts, for error messages.
    pub const VALID_TDPS: &str = "from 1 to 10000 watts";

    /// Returns `watts` if it is a plausible thermal design power.
    pub fn check_tdp(watts: f64) -> Option<f64> {
        (1.0..=1e4).contains(&watts).then_some(watts)
    }
}

impl GpuChoice {
    /// The format that [`parse`](Self::parse) accepts, for error messages.
    pub const UUIDS: &str =
        "GPU UUIDs as `nvidia-smi -L` shows them; CUDA's and NVML's indices differ";

    /// Parses UUIDs separated by commas, semicolons or spaces, and converts them to NVML's format.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        let names = text.split([',', ';', ' ']).filter(|name| !name.is_empty());
        let uuid = |name: &str| {
            let bare = name.trim_start_matches("gpu-").trim_start_matches("mig-");
            Some(format!("GPU-{}", Uuid::try_parse(bare).ok()?))
        };
        names.map(uuid).collect::<Option<_>>().map(Self::Exactly)
    }
}
