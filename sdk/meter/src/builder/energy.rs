use std::path::PathBuf;
use std::time::Duration;

use candle_meter_energy::{GpuChoice, SensorChoice, Setting};

use super::MeterBuilder;
use crate::settings::energy::{self, A_BASELINE};

/// Energy and emissions.
impl MeterBuilder {
    /// Whether to read the power sensors (`CANDLE_METER_ENERGY=on|off`); on by default.
    pub fn energy(mut self, enabled: bool) -> Self {
        self.settings.energy.enabled = enabled;
        self
    }

    /// Where the machine is (`CANDLE_METER_COUNTRY`), such as `FR`, `FRA` or `France`. With no
    /// place, emissions are at the world's average.
    pub fn country(mut self, country: impl AsRef<str>) -> Self {
        self.settings.energy.grid.country = Some(Setting::new("country", country.as_ref()));
        self
    }

    /// A cloud's region, a state or a province (`CANDLE_METER_REGION`), such as `gcp:europe-west9`,
    /// `aws:eu-west-3`, `azure:francecentral` or `usa:texas`. It wins over the country.
    pub fn region(mut self, region: impl AsRef<str>) -> Self {
        self.settings.energy.grid.region = Some(Setting::new("region", region.as_ref()));
        self
    }

    /// Grams of CO2e per kWh (`CANDLE_METER_INTENSITY`), in place of the built-in figure.
    pub fn intensity(mut self, g_per_kwh: impl Into<f64>) -> Self {
        self.settings.energy.grid.intensity = Some(Setting::new("intensity", g_per_kwh.into()));
        self
    }

    /// A CSV file of times and grams of CO2e per kWh (`CANDLE_METER_INTENSITY`), in place of the
    /// built-in figure. It must cover the start of the run.
    pub fn intensity_file(mut self, path: impl Into<PathBuf>) -> Self {
        let path = Setting::new("intensity_file", path.into().display());
        self.settings.energy.grid.intensity = Some(path);
        self
    }

    /// The building's energy over its computers' (`CANDLE_METER_PUE`); 1 by default. It multiplies
    /// the emissions, and leaves the energy as it was read.
    pub fn pue(mut self, pue: impl Into<f64>) -> Self {
        self.settings.energy.grid.pue = Some(Setting::new("pue", pue.into()));
        self
    }

    /// How long [`start`](Self::start) rests to learn the machine's idle power
    /// (`CANDLE_METER_IDLE_SECONDS`), from two seconds up. By default it does not.
    pub fn idle_baseline(mut self, time: Duration) -> Self {
        match energy::baseline(time) {
            Some(time) => self.settings.energy.idle_baseline = time,
            None => self.refuse("idle_baseline", format_args!("{time:?}"), A_BASELINE),
        }
        self
    }

    /// A file in codecarbon's format to which the run adds one row as it ends
    /// (`CANDLE_METER_EMISSIONS_CSV`).
    pub fn emissions_csv(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.emissions_csv = Some(path.into());
        self
    }

    /// The project's name in that row (`CANDLE_METER_PROJECT`); codecarbon's setting by default, or
    /// else the run's name.
    pub fn project(mut self, project: impl Into<String>) -> Self {
        self.settings.energy.project = Some(project.into());
        self
    }

    /// The UUIDs of the GPUs to bill the run for (`CANDLE_METER_GPUS`), in place of those that the
    /// process uses.
    pub fn gpus(mut self, uuids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let list = uuids
            .into_iter()
            .map(Into::into)
            .collect::<Vec<_>>()
            .join(",");
        match GpuChoice::parse(&list) {
            Some(gpus) => self.settings.energy.sensors.gpus = gpus,
            None => self.refuse("gpus", list, GpuChoice::UUIDS),
        }
        self
    }

    /// The thermal design power of all the machine's processors, for the model that stands in for
    /// RAPL (`CANDLE_METER_CPU_TDP`).
    pub fn cpu_tdp(mut self, watts: impl Into<f64>) -> Self {
        let watts = watts.into();
        match SensorChoice::check_tdp(watts) {
            Some(watts) => self.settings.energy.sensors.cpu_tdp_w = Some(watts),
            None => self.refuse("cpu_tdp", watts, SensorChoice::A_TDP),
        }
        self
    }

    /// How often power is read (`CANDLE_METER_SAMPLE_MS`), from 10 ms to a second; every 100 ms by
    /// default.
    pub fn sample_period(mut self, period: Duration) -> Self {
        match SensorChoice::check_period(period) {
            Some(period) => self.settings.energy.sensors.period = period,
            None => self.refuse(
                "sample_period",
                format_args!("{period:?}"),
                SensorChoice::A_PERIOD,
            ),
        }
        self
    }

    /// NVIDIA's management library, if not the system's (`CANDLE_METER_NVML_LIB`).
    pub fn nvml_lib(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.sensors.nvml_library = Some(path.into());
        self
    }

    /// Where the RAPL zones are, if a container has them elsewhere than in `/sys/class/powercap`
    /// (`CANDLE_METER_POWERCAP_DIR`).
    pub fn powercap_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.sensors.powercap = path.into();
        self
    }
}
