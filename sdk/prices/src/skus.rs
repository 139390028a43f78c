//! Reads prices from the SKUs of Google's Cloud Billing catalog. A SKU says only in its description
//! what it is for, so that text is parsed.

use candle_meter_input::{Error, invalid, require};
use candle_meter_record::PriceOrigin;
use serde::Deserialize;
use serde_json::Value;

use crate::google_json::Int64;
use crate::names::gpu_name;
use crate::rate::{Item, Rate, Rates, Resource};
use crate::shape::Shape;

pub(crate) const SOURCE: &str = "Cloud Billing";
const HOURS_PER_MONTH: f64 = 730.0;
/// Words that mark a SKU for the same hardware on other terms than on demand or spot.
const OTHER_TERMS: [&str; 12] = [
    "commitment",
    "custom",
    "extended",
    "sole",
    "reserved",
    "reservation",
    "calendar",
    "dws",
    "regional",
    "premium",
    "workstation",
    "confidential",
];
/// Words that end a GPU's name in a description.
const AFTER_GPU_NAME: [&str; 5] = ["gpu", "running", "attached", "in", "accelerator"];
/// The phrase in a SKU's description for each type of disk.
const DISKS: [(&str, &str); 3] = [
    ("ssd backed pd capacity", "pd-ssd"),
    ("balanced pd capacity", "pd-balanced"),
    ("storage pd capacity", "pd-standard"),
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sku {
    description: String,
    #[serde(default)]
    category: Category,
    #[serde(default)]
    service_regions: Vec<String>,
    /// Oldest first.
    #[serde(default)]
    pricing_info: Vec<Pricing>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Category {
    usage_type: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Pricing {
    effective_time: Option<String>,
    pricing_expression: Expression,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Expression {
    usage_unit: String,
    tiered_rates: Vec<Tier>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Tier {
    start_usage_amount: f64,
    unit_price: Money,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Money {
    currency_code: Option<String>,
    units: Int64,
    nanos: Int64,
}

pub(crate) fn read(messages: Vec<Value>) -> Result<Rates, Error> {
    let mut rates = Rates::new();
    for message in messages {
        let sku = Sku::deserialize(message)
            .map_err(|error| invalid!("it is not a list of Cloud Billing's SKUs: {error}"))?;
        let description = sku.description.to_lowercase();
        let spot = match &*sku.category.usage_type {
            "Preemptible" => true,
            "OnDemand" | "" => description.contains("preemptible") || description.contains("spot"),
            _ => continue,
        };
        let Some((provider, resource)) = parse_description(&description) else {
            continue;
        };
        let Some(rate) = sku
            .pricing_info
            .last()
            .map(hourly_rate)
            .transpose()?
            .flatten()
        else {
            continue;
        };
        for region in &sku.service_regions {
            let shape = Shape {
                spot,
                ..Shape::new(provider, "", if region == "global" { "" } else { region })
            };
            rates.insert(Item::new(&shape, resource.clone()), rate.clone());
        }
    }
    Ok(rates)
}

/// The provider and the resource in a description such as "N1 Predefined Instance Core running in
/// Americas" or "Vertex AI: Training/Pipelines on NVIDIA H100 80GB in Iowa", in lower case.
fn parse_description(description: &str) -> Option<(&'static str, Resource)> {
    let words: Vec<_> = description
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    let has = |word| words.contains(&word);
    let provider = match has("vertex") {
        true => has("training").then_some("vertex")?,
        false => "gcp",
    };
    if OTHER_TERMS.into_iter().any(has) {
        return None;
    }
    let family = words.iter().find(|word| is_family(word) && has("instance"));
    let disk = DISKS
        .iter()
        .find(|(phrase, _)| description.contains(phrase));
    let mut resource = match disk {
        Some(&(_, disk_type)) => Resource::Disk(disk_type.to_owned()),
        None if has("core") => Resource::Core((*family?).to_owned()),
        None if has("ram") => Resource::Ram((*family?).to_owned()),
        None => {
            let start = words.iter().position(|word| *word == "nvidia")?;
            let mut phrases = words[start..].split(|word| AFTER_GPU_NAME.contains(word));
            Resource::Gpu(gpu_name(&phrases.next()?.join(" ")))
        }
    };
    if has("fee") {
        resource = Resource::Fee(resource.into());
    }
    Some((provider, resource))
}

/// Whether `word` names a machine family, as `n1` and `n2d` do.
fn is_family(word: &str) -> bool {
    matches!(
        word.as_bytes(),
        [b'a'..=b'z', b'1'..=b'9'] | [b'a'..=b'z', b'1'..=b'9', b'a'..=b'z']
    )
}

/// Returns `None` if the SKU is not billed by time.
fn hourly_rate(pricing: &Pricing) -> Result<Option<Rate>, Error> {
    let expression = &pricing.pricing_expression;
    let hours = match expression.usage_unit.rsplit('.').next() {
        Some("h") => 1.0,
        Some("mo") => HOURS_PER_MONTH,
        _ => return Ok(None),
    };
    let mut tiers = Vec::<[f64; 2]>::new();
    for tier in &expression.tiered_rates {
        let price = &tier.unit_price;
        let currency = price.currency_code.as_deref().unwrap_or("USD");
        require!(
            currency == "USD",
            "its prices are in {currency:?}: ask for them with currencyCode=USD"
        );
        let usd = price.units.0 as f64 + price.nanos.0 as f64 / 1e9;
        let start = tier.start_usage_amount.max(0.0) * hours;
        let position = tiers.partition_point(|&[earlier, _]| earlier <= start);
        tiers.insert(position, [start, usd.max(0.0) / hours]);
    }
    let time = pricing.effective_time.as_ref();
    let day = time.and_then(|time| time.get(..10)).map(String::from);
    Ok(Some(Rate::tiered(tiers, PriceOrigin::new(SOURCE, day))))
}
