//! What turns energy into emissions.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// The electricity that a run was on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// The building's energy over its computers', 1 or more.
    pub pue: f64,
    /// The carbon in that energy.
    pub intensity: Intensity,
}

/// Grams of CO2e per kWh, and where the figure is from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Intensity {
    /// The figure for any time that [`hourly`](Self::hourly) does not cover.
    pub g_per_kwh: f64,
    /// Who published it.
    pub source: String,
    /// The year that it describes.
    pub year: Option<u16>,
    /// Whether it is the world's average, for want of anything better.
    pub assumed: bool,
    /// The place that the user named.
    pub place: Option<Place>,
    /// The user's own figures over time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hourly: Option<Hourly>,
}

/// A country, or a region in one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Place {
    /// The country's name.
    pub country: String,
    /// Its three-letter ISO code.
    pub country_code: String,
    /// `gcp`, `aws` or `azure`.
    pub cloud: Option<String>,
    /// The id of that cloud's region, or else a state or province.
    pub region: Option<String>,
}

/// Intensities that each hold from their time on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hourly {
    /// The file that they were read from.
    pub source: String,
    /// How long a row holds if no other follows it sooner.
    pub holds: SignedDuration,
    /// In order of time.
    pub rows: Vec<(Timestamp, f64)>,
}

impl Hourly {
    /// The intensity at `time`, if a row covers it.
    pub fn at(&self, time: Timestamp) -> Option<f64> {
        let earlier = self.rows.partition_point(|(from, _)| *from <= time);
        let (from, g_per_kwh) = self.rows[..earlier].last()?;
        (time.duration_since(*from) < self.holds).then_some(*g_per_kwh)
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.cloud, &self.region) {
            (Some(cloud), Some(region)) => write!(f, "{cloud}:{region}"),
            (None, Some(region)) => write!(f, "{region}, {}", self.country),
            (_, None) => f.write_str(&self.country),
        }
    }
}
