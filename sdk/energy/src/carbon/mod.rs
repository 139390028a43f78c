//! Resolves the user's settings into the carbon intensity and the PUE of a run. The intensity comes
//! from a built-in table of places, a number, or a CSV file of values over time.

mod columns;
mod file_error;
mod hourly;
mod places;
mod setting;
mod times;

use std::path::Path;

use candle_meter_record::{Grid, Intensity};
use jiff::Timestamp;

pub use self::setting::{GridError, Setting};

/// Real data centres are below 3. A value above this is a percentage or a typo.
const MAX_PUE: f64 = 10.0;

/// The electricity settings from one source, such as the builder or the environment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GridChoice {
    /// A country's name or ISO code.
    pub country: Option<Setting>,
    /// A cloud region, a state or a province. It overrides the country.
    pub region: Option<Setting>,
    /// Grams per kWh, or the path of a CSV file of them over time. It overrides the region and
    /// country.
    pub intensity: Option<Setting>,
    /// Power usage effectiveness: the building's energy divided by its computers' energy.
    pub pue: Option<Setting>,
}

impl GridChoice {
    /// Fills unset fields from a source of lower priority. If this source names a place, the
    /// other's place and intensity are ignored.
    #[must_use]
    pub fn or(self, lower: Self) -> Self {
        let pue = self.pue.clone().or(lower.pue.clone());
        if self.country.is_some() || self.region.is_some() {
            return Self { pue, ..self };
        }
        let intensity = self.intensity.or(lower.intensity.clone());
        Self {
            intensity,
            pue,
            ..lower
        }
    }

    /// The grid of a run that starts at `started`. Anything unset is taken from `stored`, or else
    /// defaults to the world's average and a PUE of 1.
    pub fn resolve(&self, started: Timestamp, stored: Option<&Grid>) -> Result<Grid, GridError> {
        let country = self.country.as_ref().map(look_up_country).transpose()?;
        let region = self.region.as_ref().map(look_up_region).transpose()?;
        let of_place = (region.or(country))
            .or_else(|| stored.map(|grid| grid.intensity.clone()))
            .unwrap_or_else(places::world);
        Ok(Grid {
            intensity: match &self.intensity {
                Some(setting) => custom_intensity(setting, of_place, started)?,
                None => of_place,
            },
            pue: match &self.pue {
                Some(pue) => parse_pue(pue)?,
                None => stored.map_or(1.0, |grid| grid.pue),
            },
        })
    }
}

fn parse_pue(setting: &Setting) -> Result<f64, GridError> {
    let pue = setting.number().filter(|pue| (1.0..=MAX_PUE).contains(pue));
    pue.ok_or_else(|| setting.invalid(format!("must be a number from 1 to {MAX_PUE}, such as 1.2")))
}

fn look_up_country(setting: &Setting) -> Result<Intensity, GridError> {
    places::country(setting).map_err(|error| match places::region(setting) {
        Ok(_) => setting.invalid("that is a region: give it as the region"),
        Err(_) => error,
    })
}

fn look_up_region(setting: &Setting) -> Result<Intensity, GridError> {
    places::region(setting).map_err(|error| match places::country(setting) {
        Ok(_) => setting.invalid("that is a country: give it as the country"),
        Err(_) => error,
    })
}

/// Whether `name` is a region in the built-in table.
pub fn is_region(name: &str) -> bool {
    places::region(&Setting::new("", name)).is_ok()
}

/// The intensity from the user's own number or CSV file.
fn custom_intensity(
    setting: &Setting,
    of_place: Intensity,
    started: Timestamp,
) -> Result<Intensity, GridError> {
    match setting.g_per_kwh() {
        Ok(g_per_kwh) => Ok(Intensity {
            g_per_kwh,
            source: format!("the setting {}", setting.origin),
            place: of_place.place,
            ..Intensity::default()
        }),
        Err(_) if setting.number().is_none() && Path::new(&setting.value).exists() => {
            let hourly = hourly::read(Path::new(&setting.value), started);
            Ok(Intensity {
                hourly: Some(hourly.map_err(|error| setting.invalid(error.to_string()))?),
                ..of_place
            })
        }
        Err(error) => Err(setting.invalid(error.problem + ", or a CSV file that exists")),
    }
}

#[cfg(test)]
mod tests;
