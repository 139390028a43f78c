//! The settings for energy and emissions, and their variables.

use std::path::PathBuf;
use std::time::Duration;

use candle_meter_codecarbon::Config;
use candle_meter_energy::{GpuChoice, GridChoice, SensorChoice, Setting};
use candle_meter_input::Variables;
use candle_meter_record::Grid;
use jiff::Timestamp;

use super::codecarbon;
use crate::error::Error;

pub(crate) const EXPECTED_IDLE_TIME: &str = "0, or from 2 to 3600 seconds";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct EnergySettings {
    pub(crate) enabled: bool,
    pub(crate) sensors: SensorChoice,
    pub(crate) idle_baseline: Duration,
    pub(crate) grid: GridChoice,
    pub(crate) project: Option<String>,
    pub(crate) emissions_csv: Option<PathBuf>,
    /// The codecarbon settings that `resolve` skipped, each with the reason.
    pub(crate) skipped: Vec<String>,
}

impl Default for EnergySettings {
    fn default() -> Self {
        Self {
            enabled: true,
            sensors: SensorChoice {
                gpus: GpuChoice::InUse,
                ..SensorChoice::default()
            },
            idle_baseline: Duration::ZERO,
            grid: GridChoice::default(),
            project: None,
            emissions_csv: None,
            skipped: Vec::new(),
        }
    }
}

/// Accepts 0, or a time that lets the slowest sensors settle, which takes over a second.
pub(crate) fn check_idle_time(time: Duration) -> Option<Duration> {
    (time.is_zero() || (2..=3600).contains(&time.as_secs())).then_some(time)
}

impl EnergySettings {
    pub(super) fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), Error> {
        variables.switch("CANDLE_METER_ENERGY", &mut self.enabled)?;
        if !self.enabled {
            return Ok(());
        }
        self.sensors.apply_variables(variables)?;
        let seconds =
            |text: &str| check_idle_time(Duration::try_from_secs_f64(text.parse().ok()?).ok()?);
        let idle = &mut self.idle_baseline;
        variables.read(
            "CANDLE_METER_IDLE_SECONDS",
            EXPECTED_IDLE_TIME,
            seconds,
            idle,
        )?;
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
    /// for any of ours that are not set, including the project.
    pub(crate) fn resolve(&mut self) -> Result<Option<Grid>, Error> {
        if !self.enabled {
            return Ok(None);
        }
        self.skipped = codecarbon::fill_in(&mut self.grid, &mut self.project, &Config::load());
        let grid = self.grid.resolve(Timestamp::now(), None);
        grid.map(Some).map_err(Error::of_grid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The place, the intensity, the PUE and the project, and then a line for each skipped setting.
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
        let config = Config::read(paths, variables);
        let skipped = codecarbon::fill_in(&mut settings.grid, &mut settings.project, &config);
        let Grid { pue, intensity } = settings.grid.resolve(Timestamp::UNIX_EPOCH, None).unwrap();
        let place = (intensity.place).map_or("world".into(), |place| place.to_string());
        let project = settings.project.unwrap_or_default();
        let taken = format!("{place} {} {pue} {project}", intensity.g_per_kwh);
        let mut lines = [vec![taken], skipped].concat().join("\n");
        for (folder, name) in folders.iter().zip(["HOME", "LOCAL"]) {
            let file = folder.path().join(".codecarbon.config");
            lines = lines.replace(file.to_str().unwrap(), name);
        }
        lines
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
    fn a_wrong_value_of_codecarbons_is_skipped_by_name_and_the_next_in_rank_is_taken() {
        let long_name = format!("project_name={}", "x".repeat(2000));
        for (line, cause) in [
            ("pue=0.5", "must be a number from 1 to 10"),
            ("pue=nan", "must be a number from 1 to 10"),
            ("country_iso_code=XYZ", "no country has that name"),
            ("force_carbon_intensity_g_co2e_kwh=-1", "from 0 to 5000"),
            // A file that exists, as our own setting could name.
            (
                "force_carbon_intensity_g_co2e_kwh=Cargo.toml",
                "from 0 to 5000",
            ),
            ("project_name=caf\u{fffd}", "of UTF-8"),
            (&long_name, "at most 1000 bytes"),
        ] {
            let (key, value) = line.split_once('=').unwrap();
            let (local, variable) = (format!("[codecarbon]\n{line}"), format!("CODECARBON_{key}"));
            let in_file = outcome(GridChoice::default(), [HOME, &local], &[]);
            let in_variable = outcome(GridChoice::default(), [HOME, ""], &[(&variable, value)]);
            let good = outcome(GridChoice::default(), [HOME, ""], &[]);
            for (found, origin) in [
                (in_file, format!("{key} in LOCAL")),
                (in_variable, variable),
            ] {
                assert!(
                    found.starts_with(&format!("{good}\n{origin} is \"")),
                    "{found}"
                );
                assert!(found.contains(cause) && found.len() < 300, "{found}");
            }
        }
    }

    #[test]
    fn a_wrong_line_costs_no_other_and_is_not_quoted() {
        let local = "[codecarbon]\napi_key secret\n= 3\npue = 1.5 # ours\n[other\npue=9\n";
        assert_eq!(
            outcome(
                GridChoice::default(),
                ["country_iso_code='FRA' ; here", local],
                &[]
            ),
            "France 41.44 1.5 \n\
             line 2 of LOCAL is neither `[section]` nor `key = value`, and so are 2 more"
        );
        let cloud = "[codecarbon]\ncloud_provider=ovh\ncloud_region=gra\npue=2";
        let found = outcome(GridChoice::default(), [cloud, ""], &[]);
        assert!(
            found.starts_with("world 457.9 2 \ncloud_region in HOME is \"gra\", but no single")
        );
    }

    #[test]
    fn a_value_may_go_on_in_indented_lines() {
        let home = "[codecarbon]\ngpu_ids = 0,\n  1\npue =\n\t1.5\n  country_iso_code = FRA";
        assert_eq!(
            outcome(GridChoice::default(), [home, ""], &[]),
            "France 41.44 1.5 "
        );
    }

    #[test]
    fn a_wrong_value_of_codecarbons_that_ours_hides_is_not_mentioned() {
        let wrong = "[codecarbon]\ncountry_iso_code=XYZ\npue=0.5";
        let ours = [("CANDLE_METER_PUE", "1"), ("CANDLE_METER_COUNTRY", "FR")];
        assert_eq!(
            outcome(GridChoice::default(), [wrong, ""], &ours),
            "France 41.44 1 "
        );
    }
}
