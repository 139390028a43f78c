//! Reads back NaN and infinity, which `serde_json` writes as `null`. An `Option<f64>` needs no
//! help.

use std::collections::BTreeMap;

use candle_meter_record::Estimate;
use serde::{Deserialize, Deserializer};

/// Reads `null` as NaN.
pub(super) fn float<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or(f64::NAN))
}

/// Reads a `null` value of a map as NaN.
pub(super) fn map<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, f64>, D::Error> {
    let entries = BTreeMap::<String, Option<f64>>::deserialize(input)?.into_iter();
    Ok(entries
        .map(|(key, value)| (key, value.unwrap_or(f64::NAN)))
        .collect())
}

/// Reads a `null` value or bound of an estimate as NaN.
pub(super) fn estimate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Estimate>, D::Error> {
    #[derive(Deserialize)]
    struct Nullable {
        value: Option<f64>,
        low: Option<f64>,
        high: Option<f64>,
    }

    Ok(
        Option::deserialize(input)?.map(|Nullable { value, low, high }| {
            let [value, low, high] = [value, low, high].map(|figure| figure.unwrap_or(f64::NAN));
            Estimate::new(value, low, high)
        }),
    )
}
