//! The settings for energy and emissions.

use std::path::PathBuf;
use std::time::Duration;

use candle_meter_energy::{GridChoice, SensorChoice, Setting, is_region};
use candle_meter_formats::codecarbon::Config;
use candle_meter_record::Grid;
use jiff::Timestamp;
use uuid::Uuid;

use super::variables::{A_SWITCH, Variables, switch};
use crate::Error;

pub(crate) const A_PERIOD: &str = "from 10 to 1000 milliseconds";
pub(crate) const A_BASELINE: &str = "0, or from 2 to 3600 seconds";
pub(crate) const A_TDP: &str = "from 1 to 10000 watts";
pub(crate) const UUIDS: &str =
    "GPU UUIDs as `nvidia-smi -L` shows them; CUDA's and NVML's indices differ";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EnergySettings {
    pub(crate) enabled: bool,
    pub(crate) sensors: SensorChoice,
    /// In place of those that the process uses.
    pub(crate) gpus: Option<Vec<String>>,
    pub(crate) idle_baseline: Duration,
    pub(crate) grid: GridChoice,
    pub(crate) project: Option<String>,
    pub(crate) emissions_csv: Option<PathBuf>,
}

impl Default for EnergySettings {
    fn default() -> Self {
        Self {
            enabled: true,
            sensors: SensorChoice::default(),
            gpus: None,
            idle_baseline: Duration::ZERO,
            grid: GridChoice::default(),
            project: None,
            emissions_csv: None,
        }
    }
}

/// Faster reading learns nothing from sensors that move every 20 to 100 ms, and costs a core.
pub(crate) fn period(period: Duration) -> Option<Duration> {
    (10..=1000).contains(&period.as_millis()).then_some(period)
}

/// The slowest sensors take more than a second to settle.
pub(crate) fn baseline(time: Duration) -> Option<Duration> {
    (time.is_zero() || (2..=3600).contains(&time.as_secs())).then_some(time)
}

pub(crate) fn tdp(watts: f64) -> Option<f64> {
    (1.0..=1e4).contains(&watts).then_some(watts)
}

/// In NVML's spelling, with any separator between them.
pub(crate) fn uuids(text: &str) -> Option<Vec<String>> {
    let text = text.to_lowercase();
    let names = text.split([',', ';', ' ']).filter(|name| !name.is_empty());
    let uuid = |name: &str| {
        let bare = name.trim_start_matches("gpu-").trim_start_matches("mig-");
        Some(format!("GPU-{}", Uuid::try_parse(bare).ok()?))
    };
    names.map(uuid).collect()
}

impl EnergySettings {
    pub(super) fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), Error> {
        variables.read("CANDLE_METER_ENERGY", A_SWITCH, switch, &mut self.enabled)?;
        if !self.enabled {
            return Ok(());
        }
        let millis = |text: &str| period(Duration::from_millis(text.parse().ok()?));
        let seconds = |text: &str| baseline(Duration::try_from_secs_f64(text.parse().ok()?).ok()?);
        let watts = |text: &str| tdp(text.parse().ok()?).map(Some);
        let gpus = |text: &str| uuids(text).map(Some);
        let sensors = &mut self.sensors;
        variables.read(
            "CANDLE_METER_SAMPLE_MS",
            A_PERIOD,
            millis,
            &mut sensors.period,
        )?;
        variables.read("CANDLE_METER_CPU_TDP", A_TDP, watts, &mut sensors.cpu_tdp_w)?;
        variables.read(
            "CANDLE_METER_IDLE_SECONDS",
            A_BASELINE,
            seconds,
            &mut self.idle_baseline,
        )?;
        variables.read("CANDLE_METER_GPUS", UUIDS, gpus, &mut self.gpus)?;

        sensors.nvml_library = variables
            .path("CANDLE_METER_NVML_LIB")
            .or(sensors.nvml_library.take());
        if let Some(powercap) = variables.path("CANDLE_METER_POWERCAP_DIR") {
            sensors.powercap = powercap;
        }
        self.project = variables
            .text("CANDLE_METER_PROJECT")
            .or(self.project.take());
        self.emissions_csv = variables
            .path("CANDLE_METER_EMISSIONS_CSV")
            .or(self.emissions_csv.take());

        let setting = |name| Some(Setting::new(name, variables.text(name)?));
        let grid = GridChoice {
            country: setting("CANDLE_METER_COUNTRY"),
            region: setting("CANDLE_METER_REGION"),
            intensity: setting("CANDLE_METER_INTENSITY"),
            pue: setting("CANDLE_METER_PUE"),
        };
        self.grid = grid.or(std::mem::take(&mut self.grid));
        Ok(())
    }

    /// The grid of a run that starts now, or `None` if energy is off. codecarbon's settings fill in
    /// for ours, here and for the project.
    pub(crate) fn resolve(&mut self) -> Result<Option<Grid>, Error> {
        if !self.enabled {
            return Ok(None);
        }
        self.fill_in_from(&Config::load().map_err(Error::of_codecarbon)?);
        let grid = self.grid.resolve(Timestamp::now(), None);
        grid.map(Some).map_err(Error::of_grid)
    }

    fn fill_in_from(&mut self, codecarbon: &Config) {
        let setting = |key| {
            codecarbon
                .get(key)
                .map(|value| Setting::new(&value.origin, &value.text))
        };
        let within = |group: Option<Setting>, region: Option<Setting>| {
            let group = group.map(|group| group.value + ":").unwrap_or_default();
            region.map(|region| Setting::new(region.origin, group + &region.value))
        };
        let country = setting("country_iso_code").or_else(|| setting("country_2letter_iso_code"));
        // codecarbon takes any text for a region, and goes by the country unless it has a figure.
        let cloud = within(setting("cloud_provider"), setting("cloud_region"));
        let cloud = cloud.filter(|cloud| country.is_none() || is_region(&cloud.value));
        let province = within(setting("country_iso_code"), setting("region"));
        let province = province.filter(|province| is_region(&province.value));
        let theirs = GridChoice {
            country,
            region: cloud.or(province),
            intensity: setting("force_carbon_intensity_g_co2e_kwh"),
            pue: setting("pue"),
        };
        self.grid = std::mem::take(&mut self.grid).or(theirs);
        self.project = self
            .project
            .take()
            .or(setting("project_name").map(|name| name.value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The place, the intensity, the PUE and the project.
    fn outcome(program: GridChoice, files: [&str; 2], variables: &[(&str, &str)]) -> String {
        let folders = files.map(|text| {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(".codecarbon.config"), text).unwrap();
            folder
        });
        let mut settings = EnergySettings {
            grid: program,
            ..EnergySettings::default()
        };
        let lookup = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.into());
        settings.apply_variables(&Variables(&lookup)).unwrap();
        let paths = folders.iter().map(|folder| folder.path().to_owned());
        let variables = variables
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        settings.fill_in_from(&Config::read(paths, variables).unwrap());
        match settings.grid.resolve(Timestamp::UNIX_EPOCH, None) {
            Ok(Grid { pue, intensity }) => {
                let (place, project) = (
                    intensity.place.unwrap(),
                    settings.project.unwrap_or_default(),
                );
                format!("{place} {} {pue} {project}", intensity.g_per_kwh)
            }
            Err(error) => error.to_string(),
        }
    }

    const HOME: &str = "[codecarbon]\ncountry_iso_code = SWE\npue = 1.1\nproject_name = home # 1";

    #[test]
    fn codecarbons_settings_rank_as_it_ranks_them() {
        let none = GridChoice::default;
        let local = "\u{feff}# Ours\r\n[other]\r\npue=9\r\n[codecarbon]\r\nCountry_ISO_Code: FRA\r\nregion=île-de-france\r\n";
        assert_eq!(
            outcome(none(), [HOME, local], &[]),
            "France 41.44 1.1 home # 1"
        );
        let variables = [
            ("codecarbon_pue", "1.3"),
            ("CODECARBON_PROJECT_NAME", "shell"),
        ];
        assert_eq!(
            outcome(none(), [HOME, local], &variables),
            "France 41.44 1.3 shell"
        );
        let cloud = "[codecarbon]\ncloud_provider=aws\ncloud_region=eu-west-3";
        assert_eq!(outcome(none(), [cloud, ""], &[]), "aws:eu-west-3 51.1 1 ");
        let other_cloud =
            "[codecarbon]\ncloud_provider=ovh\ncloud_region=gra\ncountry_iso_code=FRA";
        assert_eq!(outcome(none(), [other_cloud, ""], &[]), "France 41.44 1 ");
        let province = "[codecarbon]\ncountry_iso_code=CAN\nregion=British Columbia";
        assert_eq!(
            outcome(none(), [province, ""], &[]),
            "british-columbia, Canada 18 1 "
        );
    }

    #[test]
    fn our_variables_beat_the_program_and_both_beat_codecarbon() {
        let program = || GridChoice {
            region: Some(Setting::new("region", "gcp:europe-west9")),
            ..GridChoice::default()
        };
        let theirs = [("CODECARBON_FORCE_CARBON_INTENSITY_G_CO2E_KWH", "700")];
        assert_eq!(
            outcome(program(), [HOME, ""], &theirs),
            "gcp:europe-west9 16.3 1.1 home # 1"
        );
        let ours = [
            ("CANDLE_METER_COUNTRY", "fr"),
            ("CANDLE_METER_PUE", "2"),
            ("CANDLE_METER_PROJECT", "ours"),
        ];
        assert_eq!(outcome(program(), [HOME, ""], &ours), "France 41.44 2 ours");
    }

    #[test]
    fn a_wrong_value_of_codecarbons_is_refused_with_its_file_unless_ours_hides_it() {
        let wrong = "[codecarbon]\ncountry_iso_code=FRA\npue=0.5";
        let message = outcome(GridChoice::default(), [wrong, ""], &[]);
        assert!(
            message.starts_with("pue in ") && message.contains(".codecarbon.config is \"0.5\"")
        );
        let ours = [("CANDLE_METER_PUE", "1")];
        assert_eq!(
            outcome(GridChoice::default(), [wrong, ""], &ours),
            "France 41.44 1 "
        );
    }
}
