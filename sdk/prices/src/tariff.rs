//! Turns a user's price settings into the [`Tariff`] of a run. The meter calls it when a run
//! starts, and the `cost` command when it prices a stored run again.

use std::path::PathBuf;

use candle_meter_input::{Error, invalid, require};
use candle_meter_record::Tariff;

use crate::catalog::Prices;
use crate::names::region_name;
use crate::shape::Shape;

/// Describes what [`dollars`] accepts, for error messages.
pub const PRICE_FORMAT: &str = "US dollars, such as 3.67, from 0 to a million";

/// Parses a price in US dollars, with or without the `$`.
pub fn dollars(text: &str) -> Option<f64> {
    let usd = text.trim().trim_matches('$').trim().parse().ok();
    usd.filter(|usd| (0.0..=1e6).contains(usd))
}

/// A user's settings for the prices of a run.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct PriceSettings {
    pub machine: Option<String>,
    /// The region, if the machine's name has none.
    pub region: Option<String>,
    pub spot: bool,
    /// Overrides the machine's list price.
    pub usd_per_hour: Option<f64>,
    pub usd_per_kwh: Option<f64>,
    pub files: Vec<PathBuf>,
}

impl PriceSettings {
    /// Applies these settings on top of a run's `stored` tariff. An unknown machine is an error,
    /// unless an hourly price is given too. A known machine with no price is not.
    pub fn tariff(
        &self,
        prices: &Prices,
        stored: Option<&Tariff>,
    ) -> Result<Option<Tariff>, Error> {
        let mut tariff = stored.cloned().unwrap_or_default();
        match self.shape(prices, &tariff) {
            Ok(Some(shape)) => {
                let quote = prices.quote(&shape);
                (tariff.machine, tariff.gpus) = (Some(shape.to_string()), Some(shape.gpus));
                tariff.usd_per_hour = quote.as_ref().ok().map(|quote| quote.usd_per_hour());
                tariff.price_origin = quote.as_ref().ok().map(|quote| quote.origin());
                tariff.unpriced = quote.err().map(|error| error.to_string());
            }
            Ok(None) => {}
            Err(_) if self.usd_per_hour.is_some() && self.machine.is_some() => {
                (tariff.machine, tariff.gpus) = (self.machine.clone(), None)
            }
            Err(error) => return Err(error),
        }
        if self.usd_per_hour.is_some() {
            (tariff.usd_per_hour, tariff.price_origin, tariff.unpriced) =
                (self.usd_per_hour, None, None);
        }
        tariff.usd_per_kwh = self.usd_per_kwh.or(tariff.usd_per_kwh);
        Ok(Some(tariff).filter(|tariff| *tariff != Tariff::default()))
    }

    /// The machine whose price must be looked up, or `None` to keep the stored price. That is
    /// replaced only if the machine, region or spot setting is given, or if a price file lists the
    /// stored machine.
    fn shape(&self, prices: &Prices, stored: &Tariff) -> Result<Option<Shape>, Error> {
        let region = self.region.as_deref().map(region_name);
        let Some(name) = &self.machine else {
            let found = stored
                .machine
                .as_ref()
                .map(|name| prices.find(name, None, self.spot));
            if region.is_none() && !self.spot {
                let is_listed =
                    |shape: &Shape| prices.quote(shape).is_ok_and(|quote| quote.is_from_file());
                return Ok(found.and_then(Result::ok).filter(is_listed));
            }
            let shape = found
                .ok_or_else(|| invalid!("a region or a spot price needs a machine's name"))??;
            prices.check_region(&shape, region.as_deref().unwrap_or_default())?;
            return Ok(Some(Shape {
                region: region.unwrap_or(shape.region),
                ..shape
            }));
        };
        let shape = prices.find(name, region.as_deref(), self.spot)?;
        prices.check_region(&shape, region.as_deref().unwrap_or_default())?;
        require!(
            region.is_none_or(|region| region == shape.region),
            "{shape} is not in the region that was given separately"
        );
        Ok(Some(shape))
    }
}
