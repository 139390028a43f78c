//! The prices that a run is charged: machine rent and electricity.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use crate::JOULES_PER_KWH;

/// The prices that apply to a run, in US dollars. The machine's and the electricity's add up.
///
/// ```
/// # use candle_meter_record::Tariff;
/// fn usd_per_gpu_hour(tariff: &Tariff) -> Option<f64> {
///     let gpus = tariff.gpus.filter(|&gpus| gpus > 0)?;
///     Some(tariff.usd_per_hour? / f64::from(gpus))
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tariff {
    /// The machine's full name, such as `gcp:a2-highgpu-1g:us-central1`.
    pub machine: Option<String>,
    /// How many GPUs it has.
    pub gpus: Option<u32>,
    /// The hourly price of one machine.
    pub usd_per_hour: Option<f64>,
    /// Where the hourly price is from, unless the user gave it.
    pub price_origin: Option<PriceOrigin>,
    /// Why the machine has no price.
    pub unpriced: Option<String>,
    /// The price of electricity. It applies to the energy times the PUE.
    pub usd_per_kwh: Option<f64>,
}

/// Where a price is from.
///
/// ```
/// # use candle_meter_record::PriceOrigin;
/// fn warn_if_uncertain(origin: &PriceOrigin) {
///     if origin.inferred || origin.as_of.is_none() {
///         eprintln!("check the price from {}", origin.source);
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PriceOrigin {
    /// The day or month in which the price applied.
    pub as_of: Option<String>,
    /// Who published it, or the user's file.
    pub source: String,
    /// Whether it was worked out from other prices.
    pub inferred: bool,
}

impl Tariff {
    /// The cost of one machine for `seconds`.
    #[doc(hidden)]
    pub fn machine_usd(&self, seconds: f64) -> Option<f64> {
        Some(self.usd_per_hour? * seconds / 3600.0)
    }

    /// The cost of `joules` of electricity.
    #[doc(hidden)]
    pub fn electricity_usd(&self, joules: f64) -> Option<f64> {
        Some(self.usd_per_kwh? * joules / JOULES_PER_KWH)
    }

    /// The cost of the machine plus the electricity. Unknown if either applies and is unknown.
    #[doc(hidden)]
    pub fn usd(&self, machine_seconds: f64, joules: Option<f64>) -> Option<f64> {
        let machine = self.machine_usd(machine_seconds);
        match self.usd_per_kwh {
            _ if self.unpriced.is_some() => None,
            Some(_) => Some(machine.unwrap_or(0.0) + self.electricity_usd(joules?)?),
            None => machine,
        }
    }
}

impl PriceOrigin {
    /// The origin of a price that was published, not inferred.
    #[doc(hidden)]
    pub fn new(source: impl Into<String>, as_of: Option<String>) -> Self {
        Self {
            as_of,
            source: source.into(),
            inferred: false,
        }
    }
}

impl Display for PriceOrigin {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.as_of {
            Some(date) => write!(f, "as of {date}")?,
            None => f.write_str("undated")?,
        }
        let how = if self.inferred {
            "partly inferred, "
        } else {
            ""
        };
        write!(f, ", {how}from {}", self.source)
    }
}
