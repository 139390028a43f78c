//! Charges for hours of use at tiered rates, whose price depends on how much was used before.

use std::collections::BTreeMap;

use candle_meter_prices::{Item, Quote};

/// The unit-hours of each item that have been charged so far.
#[derive(Default)]
pub(super) struct Usage(BTreeMap<Item, f64>);

impl Usage {
    /// Adds `hours` of use, and returns their price in US dollars.
    pub(super) fn charge(&mut self, quote: &Quote<'_>, hours: f64) -> f64 {
        let mut usd = 0.0;
        for part in &quote.parts {
            let used = self.0.entry(part.item.clone()).or_default();
            usd += tiered_price(&part.rate.tiers, *used, part.count * hours);
            *used += part.count * hours;
        }
        usd
    }
}

/// The price of `more` unit-hours after `used`. Each tier's price applies to the hours within it.
fn tiered_price(tiers: &[[f64; 2]], used: f64, more: f64) -> f64 {
    let later_starts = tiers.iter().skip(1).map(|[start, _]| *start);
    let price = |(&[start, usd], end): (&[f64; 2], f64)| {
        usd * ((end - used).min(more) - (start - used).max(0.0)).max(0.0)
    };
    let ends = later_starts.chain([f64::INFINITY]);
    tiers.iter().zip(ends).map(price).sum()
}

#[cfg(test)]
mod tests {
    use candle_meter_prices::{Prices, Resource, Shape};
    use serde_json::json;

    use super::*;

    #[test]
    fn use_runs_through_every_tier() {
        let tiers = [(30, 2), (0, 0), (100, 1)]
            .map(|(start, usd)| json!({"startUsageAmount": start, "unitPrice": {"units": usd}}));
        let sku = json!({
            "description": "SSD backed PD Capacity", "serviceRegions": ["us-central1"],
            "pricingInfo": [{"pricingExpression": {"usageUnit": "GiBy.mo", "tieredRates": tiers}}],
        });
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sku.json");
        std::fs::write(&path, sku.to_string()).unwrap();
        let prices = Prices::with_files(&[path], |_| {}).unwrap();

        let (shape, disk) = (
            Shape::new("gcp", "", "us-central1"),
            Resource::Disk("pd-ssd".into()),
        );
        let quote = prices.quote_resource(&shape, disk, 80.0).unwrap();
        let mut usage = Usage::default();
        let months = [(); 2].map(|()| usage.charge(&quote, 730.0).round());
        assert_eq!(months, [50.0 * 2.0, 20.0 * 2.0 + 60.0]);
        assert!((quote.usd_per_hour() * 730.0 - 160.0).abs() < 1e-9);
    }
}
