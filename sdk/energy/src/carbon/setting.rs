//! A carbon setting as the user wrote it, and the error that names it.

/// Burning lignite gives about 1,200. A value above this must be in another unit.
pub(super) const MAX_G_PER_KWH: f64 = 5000.0;

/// A value as the user gave it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The method, variable, flag or key that it came from, as an error should name it.
    pub origin: String,
    /// The value, as text.
    pub value: String,
}

impl Setting {
    /// Creates a setting, trimming white space from `value`.
    pub fn new(origin: impl Into<String>, value: impl ToString) -> Self {
        Self {
            origin: origin.into(),
            value: value.to_string().trim().to_owned(),
        }
    }

    /// Parses the value as a carbon intensity.
    pub fn g_per_kwh(&self) -> Result<f64, GridError> {
        let number = self.number();
        let number = number.filter(|grams| (0.0..=MAX_G_PER_KWH).contains(grams));
        number.ok_or_else(|| {
            self.invalid(format!(
                "must be grams of CO2e per kWh from 0 to {MAX_G_PER_KWH}"
            ))
        })
    }

    pub(super) fn invalid(&self, problem: impl Into<String>) -> GridError {
        GridError {
            setting: self.clone(),
            problem: problem.into(),
        }
    }

    /// Parses the value as a number. A decimal comma is accepted unless it could separate
    /// thousands.
    pub(super) fn number(&self) -> Option<f64> {
        let is_ambiguous = may_group_thousands(&self.value);
        let number = self.value.replace(',', ".").parse().ok();
        number.filter(|_| !is_ambiguous)
    }
}

/// A setting that names an unknown place, or whose value is invalid.
#[derive(Debug, thiserror::Error)]
#[error("{} is {:?}, but {problem}", setting.origin, setting.value)]
pub struct GridError {
    /// The setting.
    pub setting: Setting,
    /// What is wrong with it.
    pub problem: String,
}

/// Whether the comma in `number` could be a thousands separator, as in 1,234.
pub(super) fn may_group_thousands(number: &str) -> bool {
    let parts = number.split_once(',');
    parts.is_some_and(|(whole, rest)| whole.len() == 1 && whole != "0" && rest.len() == 3)
}
