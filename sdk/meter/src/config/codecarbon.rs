//! Uses codecarbon's settings where the meter's are not set. They belong to another tool, so an
//! invalid one is skipped with a warning and is not an error.

use candle_meter_codecarbon::Config;
use candle_meter_energy::{GridChoice, GridError, Setting, is_region};
use candle_meter_input::excerpt;
use jiff::Timestamp;

const MAX_PROJECT_BYTES: usize = 1000;

/// Fills in what is not set in `grid` and `project`. Returns the settings that were skipped, each
/// with the reason.
pub(super) fn fill_in(
    grid: &mut GridChoice,
    project: &mut Option<String>,
    config: &Config,
) -> Vec<String> {
    let mut reader = Reader {
        config,
        skipped: config.problems().to_vec(),
    };
    let mut theirs = GridChoice::default();
    if grid.country.is_none() && grid.region.is_none() {
        theirs = reader.place();
        if grid.intensity.is_none() {
            theirs.intensity = reader.first("force_carbon_intensity_g_co2e_kwh", check_intensity);
        }
    }
    if grid.pue.is_none() {
        theirs.pue = reader.first("pue", |pue| check(pue, |grid| &mut grid.pue));
    }
    if project.is_none() {
        *project = reader
            .first("project_name", check_project)
            .map(|name| name.value);
    }
    *grid = std::mem::take(grid).or(theirs);
    reader.skipped
}

struct Reader<'a> {
    config: &'a Config,
    skipped: Vec<String>,
}

impl Reader<'_> {
    /// The first of the key's values, in order of precedence, that `accept` takes.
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
            let group = group.map(|group| format!("{}:", unquote(&group.value)));
            let name = group.unwrap_or_default() + unquote(&region.value);
            Setting::new(region.origin, name)
        };
        let provider = self.first("cloud_provider", Ok);
        // codecarbon accepts any text as a region, and uses the country if it has no figure for the
        // region.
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
fn unquote(text: &str) -> &str {
    let value = text.split(['#', ';']).next().unwrap_or(text);
    value.trim().trim_matches(['"', '\''])
}

/// Returns the setting if it is valid in that field of a grid.
fn check(
    setting: Setting,
    field: fn(&mut GridChoice) -> &mut Option<Setting>,
) -> Result<Setting, String> {
    let setting = Setting::new(setting.origin, unquote(&setting.value));
    let mut grid = GridChoice::default();
    *field(&mut grid) = Some(setting.clone());
    let outcome = grid.resolve(Timestamp::UNIX_EPOCH, None);
    outcome.map_err(|GridError { problem, .. }| problem)?;
    Ok(setting)
}

/// Unlike the meter's own setting, this one never names a file.
fn check_intensity(setting: Setting) -> Result<Setting, String> {
    let setting = Setting::new(setting.origin, unquote(&setting.value));
    setting.g_per_kwh().map_err(|error| error.problem)?;
    Ok(setting)
}

fn check_project(name: Setting) -> Result<Setting, String> {
    let is_text = !name.value.contains(char::REPLACEMENT_CHARACTER);
    match is_text && name.value.len() <= MAX_PROJECT_BYTES {
        true => Ok(name),
        false => Err(format!(
            "must be at most {MAX_PROJECT_BYTES} bytes of UTF-8"
        )),
    }
}
