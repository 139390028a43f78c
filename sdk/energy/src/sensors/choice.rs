//! Which sensors to read, and the environment variables that choose them.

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
    /// The GPUs that the run is billed for.
    pub gpus: GpuChoice,
    /// The UUID of the one that it trains on, if that is known.
    pub training_gpu: Option<String>,
    /// NVIDIA's management library, if not the system's.
    pub nvml_library: Option<PathBuf>,
    /// Where Linux lists its RAPL zones.
    pub powercap: PathBuf,
    /// The thermal design power of all the machine's processors together.
    pub cpu_tdp_w: Option<f64>,
    /// At most this many processes of the run are on this machine, and read the same counters.
    pub most_local_ranks: u32,
}

/// The GPUs that a run is billed for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuChoice {
    /// These UUIDs and no other. With none, the driver is not even loaded.
    Exactly(Vec<String>),
    /// The training device, and any other that the process runs on.
    InUse,
    /// A Mac's, which has no sensor here.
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
            most_local_ranks: 1,
        }
    }
}

impl SensorChoice {
    /// Lets each `CANDLE_METER_*` variable that is set replace its field.
    pub fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), SettingError> {
        let millis = |text: &str| Self::check_period(Duration::from_millis(text.parse().ok()?));
        let watts = |text: &str| Self::check_tdp(text.parse().ok()?).map(Some);
        variables.read(
            "CANDLE_METER_SAMPLE_MS",
            Self::A_PERIOD,
            millis,
            &mut self.period,
        )?;
        variables.read(
            "CANDLE_METER_CPU_TDP",
            Self::A_TDP,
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

    /// What [`check_period`](Self::check_period) accepts.
    pub const A_PERIOD: &str = "from 10 to 1000 milliseconds";

    /// Faster reading learns nothing from sensors that update every 20 to 100 ms, and costs a core.
    pub fn check_period(period: Duration) -> Option<Duration> {
        (10..=1000).contains(&period.as_millis()).then_some(period)
    }

    /// What [`check_tdp`](Self::check_tdp) accepts.
    pub const A_TDP: &str = "from 1 to 10000 watts";

    /// The thermal design power, if it is plausible.
    pub fn check_tdp(watts: f64) -> Option<f64> {
        (1.0..=1e4).contains(&watts).then_some(watts)
    }
}

impl GpuChoice {
    /// What [`parse`](Self::parse) accepts.
    pub const UUIDS: &str =
        "GPU UUIDs as `nvidia-smi -L` shows them; CUDA's and NVML's indices differ";

    /// UUIDs with any separator between them. They come out in NVML's spelling.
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
