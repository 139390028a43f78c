//! All the settings of a run in one struct, and the variables for the general ones.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use candle_meter_input::Variables;
use candle_meter_prices::PriceSettings;
use candle_meter_record::{FindingCode, Grid, Tariff};

use super::cost;
use super::detail::Detail;
use super::energy::EnergySettings;
use super::export::ExportSettings;
use super::job::JobSettings;
use super::parse::{
    EXPECTED_COUNT, EXPECTED_DETAIL, EXPECTED_TAGS, parse_codes, parse_detail, parse_tags,
};
use crate::error::Error;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) enabled: bool,
    pub(crate) quiet: bool,
    pub(crate) dir: PathBuf,
    pub(crate) detail: Detail,
    pub(crate) first_step: u64,
    pub(crate) total_steps: Option<u64>,
    pub(crate) warmup_steps: u64,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) predictor: Option<PathBuf>,
    /// The codes of the findings that make `finish` fail.
    pub(crate) fail_on: Vec<FindingCode>,
    pub(crate) prices: PriceSettings,
    /// The tariff that `prices` come to, after [`resolve`](Self::resolve).
    pub(crate) tariff: Option<Tariff>,
    /// The carbon intensity and the PUE, after [`resolve`](Self::resolve).
    pub(crate) grid: Option<Grid>,
    pub(crate) job: JobSettings,
    pub(crate) energy: EnergySettings,
    pub(crate) export: ExportSettings,
}

impl Settings {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            enabled: true,
            quiet: false,
            dir: "meter-runs".into(),
            detail: Detail::Auto,
            first_step: 0,
            total_steps: None,
            warmup_steps: 3,
            tags: BTreeMap::new(),
            predictor: None,
            fail_on: Vec::new(),
            prices: PriceSettings::default(),
            tariff: None,
            grid: None,
            job: JobSettings::default(),
            energy: EnergySettings::default(),
            export: ExportSettings::default(),
        }
    }

    /// Lets each variable that is set, and not empty, replace the program's choice.
    pub(crate) fn apply_variables(
        &mut self,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<(), Error> {
        let variables = Variables(&lookup);
        variables.switch("CANDLE_METER", &mut self.enabled)?;
        if !self.enabled {
            return Ok(());
        }
        if let Some(dir) = variables.path("CANDLE_METER_DIR") {
            self.dir = dir;
        }
        self.predictor = variables
            .path("CANDLE_METER_PREDICTOR")
            .or(self.predictor.take());
        let name = |text: &str| Some(text.to_owned());
        let count = |text: &str| text.parse().ok();
        let total = |text: &str| count(text).map(Some);
        let mut more_tags = Vec::new();
        variables.read("CANDLE_METER_NAME", "text", name, &mut self.name)?;
        variables.switch("CANDLE_METER_QUIET", &mut self.quiet)?;
        let (detail, first, warmup) = (
            &mut self.detail,
            &mut self.first_step,
            &mut self.warmup_steps,
        );
        variables.read("CANDLE_METER_DETAIL", EXPECTED_DETAIL, parse_detail, detail)?;
        variables.read("CANDLE_METER_FIRST_STEP", EXPECTED_COUNT, count, first)?;
        variables.read(
            "CANDLE_METER_TOTAL_STEPS",
            EXPECTED_COUNT,
            total,
            &mut self.total_steps,
        )?;
        variables.read("CANDLE_METER_WARMUP_STEPS", EXPECTED_COUNT, count, warmup)?;
        variables.read(
            "CANDLE_METER_TAGS",
            EXPECTED_TAGS,
            parse_tags,
            &mut more_tags,
        )?;
        self.tags.extend(more_tags);
        if let Some(codes) = variables.text("CANDLE_METER_FAIL_ON") {
            self.fail_on = parse_codes("CANDLE_METER_FAIL_ON", &codes)?;
        }
        cost::apply_variables(&mut self.prices, &variables)?;
        self.job.apply_variables(&variables)?;
        self.export.apply_variables(&variables)?;
        self.energy.apply_variables(&variables)
    }

    /// Looks up the tariff and the grid, which may read files.
    pub(crate) fn resolve(&mut self) -> Result<(), Error> {
        self.tariff = cost::resolve_tariff(&mut self.prices, &mut self.energy.grid)?;
        self.grid = self.energy.resolve()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Settings, Error> {
        let mut settings = Settings::new("program".into());
        settings.tags.insert("kept".into(), "1".into());
        settings.tags.insert("team".into(), "program".into());
        let variables: BTreeMap<_, _> = variables.iter().copied().collect();
        settings.apply_variables(|name| variables.get(name).map(OsString::from))?;
        Ok(settings)
    }

    #[test]
    fn every_variable_wins_over_the_program() {
        let settings = with(&[
            ("CANDLE_METER_NAME", "shell"),
            ("CANDLE_METER_QUIET", "Yes"),
            ("CANDLE_METER_DIR", "elsewhere"),
            ("CANDLE_METER_DETAIL", " 25 "),
            ("CANDLE_METER_FIRST_STEP", "100"),
            ("CANDLE_METER_TOTAL_STEPS", "900"),
            ("CANDLE_METER_WARMUP_STEPS", "0"),
            ("CANDLE_METER_TAGS", "team = shell, query=a=b,"),
            ("CANDLE_METER_FAIL_ON", "Gradient_Cut, slowdown"),
        ]);
        let tags = [("kept", "1"), ("team", "shell"), ("query", "a=b")];
        let expected = Settings {
            name: "shell".into(),
            enabled: true,
            quiet: true,
            dir: "elsewhere".into(),
            detail: Detail::Every(25),
            first_step: 100,
            total_steps: Some(900),
            warmup_steps: 0,
            fail_on: vec![FindingCode::GradientCut, FindingCode::Slowdown],
            tags: tags.map(|(key, value)| (key.into(), value.into())).into(),
            ..with(&[]).unwrap()
        };
        assert_eq!(settings.unwrap(), expected);
    }

    #[test]
    fn an_empty_variable_is_unset() {
        let settings = with(&[("CANDLE_METER", ""), ("CANDLE_METER_DIR", "")]);
        assert_eq!(settings.unwrap(), with(&[]).unwrap());
    }

    #[test]
    fn off_is_a_way_out_of_any_other_wrong_variable() {
        let settings = with(&[("CANDLE_METER", "OFF"), ("CANDLE_METER_DETAIL", "?")]);
        assert!(!settings.unwrap().enabled);
    }

    #[test]
    fn a_wrong_value_is_refused_by_name() {
        for (name, value) in [
            ("CANDLE_METER", "maybe"),
            ("CANDLE_METER_DETAIL", "0"),
            ("CANDLE_METER_DETAIL", "some"),
            ("CANDLE_METER_FIRST_STEP", "-1"),
            ("CANDLE_METER_TAGS", "team"),
            ("CANDLE_METER_TAGS", "=x"),
            ("CANDLE_METER_FAIL_ON", "gradient-cut,slow"),
            ("CANDLE_METER_FAIL_ON", "gradient-cut,straggler"),
            ("CANDLE_METER_ENERGY", "some"),
            ("CANDLE_METER_SAMPLE_MS", "0"),
            ("CANDLE_METER_IDLE_SECONDS", "0.1"),
            ("CANDLE_METER_IDLE_SECONDS", "-5"),
            ("CANDLE_METER_CPU_TDP", "NaN"),
            ("CANDLE_METER_GPUS", "0,1"),
            ("CANDLE_METER_RANK", "first"),
            ("CANDLE_METER_EXPORT", "otlp"),
            ("CANDLE_METER_SPANS_PER_SECOND", "-1"),
        ] {
            let message = with(&[(name, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} is {value:?}, but must be")));
        }
    }
}
