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
    Ok(optional_map(input)?.unwrap_or_default())
}

/// Like [`map`], for a map that may itself be `null`.
pub(super) fn optional_map<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<BTreeMap<String, f64>>, D::Error> {
    let or_nan = |(key, value): (String, Option<f64>)| (key, value.unwrap_or(f64::NAN));
    let entries = Option::<BTreeMap<_, _>>::deserialize(input)?;
    Ok(entries.map(|entries| entries.into_iter().map(or_nan).collect()))
}

/// Reads a `null` value or bound of an estimate as NaN.
pub(super) fn estimate<'de, D: Deserializer<'de>>(input: D) -> Result<Estimate, D::Error> {
    Ok(optional_estimate(input)?.unwrap_or(Estimate::new(f64::NAN, f64::NAN, f64::NAN)))
}

/// Like [`estimate`], for an estimate that may itself be `null`.
pub(super) fn optional_estimate<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Estimate>, D::Error> {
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
