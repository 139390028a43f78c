//! How a figure is known.

use serde::{Deserialize, Serialize};

/// How a figure is known. The variants are ordered from the most reliable to the least.
///
/// ```
/// # use candle_meter_record::Basis;
/// /// How a sum of figures is known: as well as its least reliable part.
/// fn basis_of_sum(parts: &[Basis]) -> Option<Basis> {
///     parts.iter().copied().max()
/// }
/// assert_eq!(basis_of_sum(&[Basis::Measured, Basis::Modelled]), Some(Basis::Modelled));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Basis {
    /// Read from a clock or a sensor.
    #[default]
    Measured,
    /// A share of a measured total, assigned by a rule such as time.
    Apportioned,
    /// Computed, wholly or in part, from a model of the hardware.
    Modelled,
}

impl Basis {
    /// Its name in every report and export.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Apportioned => "apportioned",
            Self::Modelled => "modelled",
        }
    }
}
