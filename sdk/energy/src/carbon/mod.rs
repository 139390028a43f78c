//! From the user's settings to the carbon intensity and the PUE of a run.

mod columns;
mod hourly;
mod places;
mod times;

use std::path::Path;

use candle_meter_record::{Grid, Intensity};
use jiff::Timestamp;

/// Burning lignite gives about 1,200. Anything above this is in another unit.
const MAX_G_PER_KWH: f64 = 5000.0;
/// Real buildings are below 3. Anything above this is a percentage or a slip.
const MAX_PUE: f64 = 10.0;

/// A value as the user gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The method, variable, flag or key, as an error should name it.
    pub origin: String,
    /// Its text.
    pub value: String,
}

impl Setting {
    /// A `value` from `origin`.
    pub fn new(origin: impl Into<String>, value: impl ToString) -> Self {
        Self {
            origin: origin.into(),
            value: value.to_string().trim().to_owned(),
        }
    }

    /// Its value as an intensity, where that must be a number.
    pub fn g_per_kwh(&self) -> Result<f64, GridError> {
        let number = self.number();
        let number = number.filter(|grams| (0.0..=MAX_G_PER_KWH).contains(grams));
        number.ok_or_else(|| {
            self.refuse(format!(
                "must be grams of CO2e per kWh from 0 to {MAX_G_PER_KWH}"
            ))
        })
    }

    fn refuse(&self, problem: impl Into<String>) -> GridError {
        GridError {
            setting: self.clone(),
            problem: problem.into(),
        }
    }

    /// A decimal comma is taken too, unless it could be a separator of thousands.
    fn number(&self) -> Option<f64> {
        let is_ambiguous = hourly::may_group_thousands(&self.value);
        let number = self.value.replace(',', ".").parse().ok();
        number.filter(|_| !is_ambiguous)
    }
}

/// A setting that names no known place, or holds no possible figure.
#[derive(Debug, thiserror::Error)]
#[error("{} is {:?}, but {problem}", setting.origin, setting.value)]
pub struct GridError {
    /// The setting.
    pub setting: Setting,
    /// What is wrong with it.
    pub problem: String,
}

/// What one source of settings says about the electricity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GridChoice {
    /// A country's name or ISO code.
    pub country: Option<Setting>,
    /// A cloud's region, a state or a province. It wins over the country.
    pub region: Option<Setting>,
    /// Grams per kWh, or the path of a CSV file of them over time. It wins over both.
    pub intensity: Option<Setting>,
    /// The building's energy over its computers'.
    pub pue: Option<Setting>,
}

impl GridChoice {
    /// Fills in from a source of lower rank. A place here hides that one's place and its intensity.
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

    /// The grid of a run that starts at `started`. What is not chosen stays as in `stored`, or is
    /// the world's average and a PUE of 1.
    pub fn resolve(&self, started: Timestamp, stored: Option<&Grid>) -> Result<Grid, GridError> {
        let country = place(
            self.country.as_ref(),
            places::country,
            (places::region, "region"),
        )?;
        let region = place(
            self.region.as_ref(),
            places::region,
            (places::country, "country"),
        )?;
        let of_place = (region.or(country))
            .or_else(|| stored.map(|grid| grid.intensity.clone()))
            .unwrap_or_else(places::world);
        Ok(Grid {
            intensity: match &self.intensity {
                Some(own) => own_intensity(own, of_place, started)?,
                None => of_place,
            },
            pue: match &self.pue {
                Some(pue) => (pue.number().filter(|pue| (1.0..=MAX_PUE).contains(pue)))
                    .ok_or_else(|| {
                        pue.refuse(format!("must be a number from 1 to {MAX_PUE}, such as 1.2"))
                    })?,
                None => stored.map_or(1.0, |grid| grid.pue),
            },
        })
    }
}

type Lookup = fn(&Setting) -> Result<Intensity, GridError>;

/// A name that is only known as the `other` sort of place is refused as that.
fn place(
    setting: Option<&Setting>,
    lookup: Lookup,
    (other, sort): (Lookup, &str),
) -> Result<Option<Intensity>, GridError> {
    let explain = |error: GridError| match other(&error.setting) {
        Ok(_) => error
            .setting
            .refuse(format!("that is a {sort}: give it as the {sort}")),
        Err(_) => error,
    };
    setting.map(lookup).transpose().map_err(explain)
}

/// Whether there is a figure for a region of this name.
pub fn is_region(name: &str) -> bool {
    places::region(&Setting::new("", name)).is_ok()
}

fn own_intensity(
    own: &Setting,
    of_place: Intensity,
    started: Timestamp,
) -> Result<Intensity, GridError> {
    match own.g_per_kwh() {
        Ok(g_per_kwh) => Ok(Intensity {
            g_per_kwh,
            source: format!("the setting {}", own.origin),
            place: of_place.place,
            ..Intensity::default()
        }),
        Err(_) if own.number().is_none() && Path::new(&own.value).exists() => {
            let hourly = hourly::read(Path::new(&own.value), started);
            Ok(Intensity {
                hourly: Some(hourly.map_err(|fault| own.refuse(fault.to_string()))?),
                ..of_place
            })
        }
        Err(error) => Err(own.refuse(error.problem + ", or a CSV file that exists")),
    }
}

#[cfg(test)]
mod tests;
