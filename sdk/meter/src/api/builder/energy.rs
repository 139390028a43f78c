//! The builder's methods for energy and emissions.

use std::path::PathBuf;
use std::time::Duration;

use candle_meter_energy::{GpuChoice, SensorChoice, Setting};

use super::MeterBuilder;
use crate::config::{EXPECTED_IDLE_TIME, check_idle_time};

/// Energy and emissions.
impl MeterBuilder {
    /// Whether to read the power sensors (`CANDLE_METER_ENERGY=on|off`); on by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").energy(false);
    /// ```
    pub fn energy(mut self, enabled: bool) -> Self {
        self.settings.energy.enabled = enabled;
        self
    }

    /// Where the machine is (`CANDLE_METER_COUNTRY`), such as `FR`, `FRA` or `France`. With no
    /// place, emissions are at the world's average.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").country("FR");
    /// ```
    pub fn country(mut self, country: impl AsRef<str>) -> Self {
        self.settings.energy.grid.country = Some(Setting::new("country", country.as_ref()));
        self
    }

    /// A cloud's region, a state or a province (`CANDLE_METER_REGION`), such as `gcp:europe-west9`,
    /// `aws:eu-west-3`, `azure:francecentral` or `usa:texas`. It wins over the country.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").region("gcp:europe-west9");
    /// ```
    pub fn region(mut self, region: impl AsRef<str>) -> Self {
        self.settings.energy.grid.region = Some(Setting::new("region", region.as_ref()));
        self
    }

    /// Grams of CO2e per kWh (`CANDLE_METER_INTENSITY`), in place of the built-in figure.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").intensity(56.0);
    /// ```
    pub fn intensity(mut self, g_per_kwh: impl Into<f64>) -> Self {
        self.settings.energy.grid.intensity = Some(Setting::new("intensity", g_per_kwh.into()));
        self
    }

    /// A CSV file of times and grams of CO2e per kWh (`CANDLE_METER_INTENSITY`), in place of the
    /// built-in figure. It must cover the start of the run.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").intensity_file("hourly.csv");
    /// ```
    pub fn intensity_file(mut self, path: impl Into<PathBuf>) -> Self {
        let path = Setting::new("intensity_file", path.into().display());
        self.settings.energy.grid.intensity = Some(path);
        self
    }

    /// The data centre's power usage effectiveness (`CANDLE_METER_PUE`): its total energy over that
    /// of its computers; 1 by default. It multiplies the emissions, but not the reported energy.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").pue(1.2);
    /// ```
    pub fn pue(mut self, pue: impl Into<f64>) -> Self {
        self.settings.energy.grid.pue = Some(Setting::new("pue", pue.into()));
        self
    }

    /// How long [`start`](Self::start) waits in order to measure the machine's idle power
    /// (`CANDLE_METER_IDLE_SECONDS`), from two seconds up. By default it does not wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").idle_baseline(Duration::from_secs(5));
    /// ```
    pub fn idle_baseline(mut self, time: Duration) -> Self {
        match check_idle_time(time) {
            Some(time) => self.settings.energy.idle_baseline = time,
            None => self.refuse(
                "idle_baseline",
                format_args!("{time:?}"),
                EXPECTED_IDLE_TIME,
            ),
        }
        self
    }

    /// A file in codecarbon's format to which the run adds one row as it ends
    /// (`CANDLE_METER_EMISSIONS_CSV`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").emissions_csv("emissions.csv");
    /// ```
    pub fn emissions_csv(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.emissions_csv = Some(path.into());
        self
    }

    /// The project's name in the row for [`emissions_csv`](Self::emissions_csv)
    /// (`CANDLE_METER_PROJECT`); codecarbon's setting by default, or else the run's name.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").project("search");
    /// ```
    pub fn project(mut self, project: impl Into<String>) -> Self {
        self.settings.energy.project = Some(project.into());
        self
    }

    /// The UUIDs of the GPUs to bill the run for (`CANDLE_METER_GPUS`), in place of those that the
    /// process uses.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").gpus(["GPU-8f6c1c2e-5d3b-4a7e-9c1f-2b6e0d4a7c55"]);
    /// ```
    pub fn gpus(mut self, uuids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let uuids: Vec<String> = uuids.into_iter().map(Into::into).collect();
        let list = uuids.join(",");
        match GpuChoice::parse(&list) {
            Some(gpus) => self.settings.energy.sensors.gpus = gpus,
            None => self.refuse("gpus", list, GpuChoice::UUIDS),
        }
        self
    }

    /// The thermal design power of all the machine's processors, in watts (`CANDLE_METER_CPU_TDP`).
    /// It is used to model their energy where RAPL cannot be read.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").cpu_tdp(280);
    /// ```
    pub fn cpu_tdp(mut self, watts: impl Into<f64>) -> Self {
        let watts = watts.into();
        match SensorChoice::check_tdp(watts) {
            Some(watts) => self.settings.energy.sensors.cpu_tdp_w = Some(watts),
            None => self.refuse("cpu_tdp", watts, SensorChoice::VALID_TDPS),
        }
        self
    }

    /// How often power is read (`CANDLE_METER_SAMPLE_MS`), from 10 ms to a second; every 100 ms by
    /// default.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").sample_period(Duration::from_millis(50));
    /// ```
    pub fn sample_period(mut self, period: Duration) -> Self {
        match SensorChoice::check_period(period) {
            Some(period) => self.settings.energy.sensors.period = period,
            None => {
                let period = format!("{period:?}");
                self.refuse("sample_period", period, SensorChoice::VALID_PERIODS);
            }
        }
        self
    }

    /// NVIDIA's management library, if not the system's (`CANDLE_METER_NVML_LIB`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").nvml_lib("/opt/nvidia/libnvidia-ml.so.1");
    /// ```
    pub fn nvml_lib(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.sensors.nvml_library = Some(path.into());
        self
    }

    /// Where the RAPL zones are, if a container has them elsewhere than in `/sys/class/powercap`
    /// (`CANDLE_METER_POWERCAP_DIR`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").powercap_dir("/host/sys/class/powercap");
    /// ```
    pub fn powercap_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.energy.sensors.powercap = path.into();
        self
    }
}
