use std::path::PathBuf;

use candle_meter_prices::{A_PRICE, dollars};

use super::MeterBuilder;

/// Cost. With none of these, a run has none.
impl MeterBuilder {
    /// The rented machine (`CANDLE_METER_MACHINE`), such as `aws:g5.xlarge` or, in full,
    /// `gcp:n1-standard-8+2xT4:europe-west4:spot`.
    pub fn machine(mut self, name: impl Into<String>) -> Self {
        self.settings.terms.machine = Some(name.into());
        self
    }

    /// The price of one machine (`CANDLE_METER_USD_PER_HOUR`). It wins over that of its name.
    pub fn usd_per_hour(mut self, usd: impl Into<f64>) -> Self {
        self.settings.terms.usd_per_hour = self.price("usd_per_hour", usd.into());
        self
    }

    /// The price of electricity (`CANDLE_METER_USD_PER_KWH`), which is paid for the energy times the PUE.
    pub fn usd_per_kwh(mut self, usd: impl Into<f64>) -> Self {
        self.settings.terms.usd_per_kwh = self.price("usd_per_kwh", usd.into());
        self
    }

    /// A file of machines' prices, which come before the built-in ones (`CANDLE_METER_PRICES`).
    pub fn prices(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.terms.files.push(path.into());
        self
    }

    fn price(&mut self, setting: &str, usd: f64) -> Option<f64> {
        dollars(&usd.to_string()).or_else(|| {
            self.refuse(setting, usd, A_PRICE);
            None
        })
    }
}
