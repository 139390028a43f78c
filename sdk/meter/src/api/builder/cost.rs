//! The builder's methods for the cost of a run.

use std::path::PathBuf;

use candle_meter_prices::{PRICE_FORMAT, dollars};

use super::MeterBuilder;

/// Cost. A run has a cost only if one of these is set.
impl MeterBuilder {
    /// The rented machine (`CANDLE_METER_MACHINE`), such as `aws:g5.xlarge` or, in full,
    /// `gcp:n1-standard-8+2xT4:europe-west4:spot`.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").machine("aws:g5.xlarge");
    /// ```
    pub fn machine(mut self, name: impl Into<String>) -> Self {
        self.settings.prices.machine = Some(name.into());
        self
    }

    /// The hourly price of one machine (`CANDLE_METER_USD_PER_HOUR`). It overrides the price that
    /// is known for [`machine`](Self::machine).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").usd_per_hour(1.25);
    /// ```
    pub fn usd_per_hour(mut self, usd: impl Into<f64>) -> Self {
        self.settings.prices.usd_per_hour = self.price("usd_per_hour", usd.into());
        self
    }

    /// The price of electricity (`CANDLE_METER_USD_PER_KWH`). It is charged on the energy times the
    /// PUE.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").usd_per_kwh(0.18);
    /// ```
    pub fn usd_per_kwh(mut self, usd: impl Into<f64>) -> Self {
        self.settings.prices.usd_per_kwh = self.price("usd_per_kwh", usd.into());
        self
    }

    /// A file of machine prices, which override the built-in ones (`CANDLE_METER_PRICES`).
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").prices("prices.csv");
    /// ```
    pub fn prices(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.prices.files.push(path.into());
        self
    }

    fn price(&mut self, setting: &str, usd: f64) -> Option<f64> {
        dollars(&usd.to_string()).or_else(|| {
            self.refuse(setting, usd, PRICE_FORMAT);
            None
        })
    }
}
