//! Takes what it can from codecarbon's settings. They are another tool's, so a wrong one is skipped.

use candle_meter_codecarbon::Config;
use candle_meter_energy::{GridChoice, GridError, Setting, is_region};
use candle_meter_input::excerpt;
use jiff::Timestamp;

use super::EnergySettings;

const MAX_PROJECT_BYTES: usize = 1000;

/// Fills in where `ours` are silent, and returns what was skipped, each with its cause.
pub(super) fn fill_in(ours: &mut EnergySettings, config: &Config) -> Vec<String> {
    let mut reader = Reader {
        config,
        skipped: config.problems().to_vec(),
    };
    let mut theirs = GridChoice::default();
    if ours.grid.country.is_none() && ours.grid.region.is_none() {
        theirs = reader.place();
        if ours.grid.intensity.is_none() {
            theirs.intensity = reader.first("force_carbon_intensity_g_co2e_kwh", intensity);
        }
    }
    if ours.grid.pue.is_none() {
        theirs.pue = reader.first("pue", |pue| check(pue, |grid| &mut grid.pue));
    }
    if ours.project.is_none() {
        ours.project = reader.first("project_name", project).map(|name| name.value);
    }
    ours.grid = std::mem::take(&mut ours.grid).or(theirs);
    reader.skipped
}

struct Reader<'a> {
    config: &'a Config,
    skipped: Vec<String>,
}

impl Reader<'_> {
    /// The highest in rank of the key's values that `accept` takes.
    fn first(
        &mut self,
        key: &str,
        accept: impl Fn(Setting) -> Result<Setting, String>,
    ) -> Option<Setting> {
        self.config.values(key).find_map(|value| {
            let note = |problem| {
                let (origin, text) = (&value.origin, excerpt(&value.text));
                (self.skipped).push(format!("{origin} is {text:?}, but {problem}"));
            };
            let setting = Setting::new(&value.origin, &value.text);
            accept(setting).map_err(note).ok()
        })
    }

    fn place(&mut self) -> GridChoice {
        let a_country = |name| check(name, |grid| &mut grid.country);
        let country = (self.first("country_iso_code", a_country))
            .or_else(|| self.first("country_2letter_iso_code", a_country));
        let within = |group: Option<&Setting>, region: Setting| {
            let group = group.map(|group| format!("{}:", bare(&group.value)));
            let name = group.unwrap_or_default() + bare(&region.value);
            Setting::new(region.origin, name)
        };
        let provider = self.first("cloud_provider", Ok);
        // codecarbon takes any text for a region, and goes by the country unless it has a figure.
        let cloud = self.first("cloud_region", |region| {
            let region = within(provider.as_ref(), region);
            match country {
                Some(_) => Ok(region),
                None => check(region, |grid| &mut grid.region),
            }
        });
        let province = self.first("region", |region| Ok(within(country.as_ref(), region)));
        let mut regions = cloud.into_iter().chain(province);
        GridChoice {
            region: regions.find(|region| is_region(&region.value)),
            country,
            ..GridChoice::default()
        }
    }
}

/// A place or a number without its quotes, and without a comment after it.
fn bare(text: &str) -> &str {
    let value = text.split(['#', ';']).next().unwrap_or(text);
    value.trim().trim_matches(['"', '\''])
}

/// The setting, if a grid can have it in that field.
fn check(
    setting: Setting,
    field: fn(&mut GridChoice) -> &mut Option<Setting>,
) -> Result<Setting, String> {
    let setting = Setting::new(setting.origin, bare(&setting.value));
    let mut grid = GridChoice::default();
    *field(&mut grid) = Some(setting.clone());
    let outcome = grid.resolve(Timestamp::UNIX_EPOCH, None);
    outcome.map_err(|GridError { problem, .. }| problem)?;
    Ok(setting)
}

/// Unlike ours, it never names a file.
fn intensity(setting: Setting) -> Result<Setting, String> {
    let setting = Setting::new(setting.origin, bare(&setting.value));
    setting.g_per_kwh().map_err(|error| error.problem)?;
    Ok(setting)
}

fn project(name: Setting) -> Result<Setting, String> {
    let is_text = !name.value.contains(char::REPLACEMENT_CHARACTER);
    match is_text && name.value.len() <= MAX_PROJECT_BYTES {
        true => Ok(name),
        false => Err(format!(
            "must be at most {MAX_PROJECT_BYTES} bytes of UTF-8"
        )),
    }
}
