//! The electricity grid that a run was on, which converts its energy to emissions.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// The factors that convert a run's energy to emissions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// Power usage effectiveness: the data centre's energy divided by that of its computers. At
    /// least 1.
    pub pue: f64,
    /// The grid's carbon intensity.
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
    /// Whether it is the world average, used because nothing better is known.
    pub assumed: bool,
    /// The place that the user named.
    pub place: Option<Place>,
    /// The user's own figures over time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hourly: Option<Hourly>,
}

/// A country, or a region in one.
///
/// ```
/// # use candle_meter_record::Place;
/// fn is_on_aws_in_sweden(place: &Place) -> bool {
///     place.cloud.as_deref() == Some("aws") && place.country_code == "SWE"
/// }
/// ```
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

/// A time series of carbon intensities. Each applies from its timestamp on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hourly {
    /// The file that they were read from.
    pub source: String,
    /// The longest that a row applies, if no other row follows sooner.
    pub holds: SignedDuration,
    /// Timestamps and g per kWh, in order of time.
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
