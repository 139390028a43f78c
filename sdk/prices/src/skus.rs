//! Cloud Billing's catalog, in which only a SKU's description says what it is for.

use candle_meter_input::{Error, invalid, require};
use candle_meter_record::PriceOrigin;
use serde::Deserialize;
use serde_json::Value;

use crate::rate::{Item, Rate, Resource};
use crate::{Shape, Whole, gpu_name};

pub(crate) const SOURCE: &str = "Cloud Billing";
const HOURS_PER_MONTH: f64 = 730.0;
/// Words of SKUs that are for the same hardware on other terms.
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
    /// In order of time.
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
    units: Whole,
    nanos: Whole,
}

pub(crate) fn read(messages: Vec<Value>) -> Result<Vec<(Item, Rate)>, Error> {
    let mut rates = Vec::new();
    for message in messages {
        let sku = Sku::deserialize(message)
            .map_err(|error| invalid!("it is not a list of Cloud Billing's SKUs: {error}"))?;
        let description = sku.description.to_lowercase();
        let spot = match &*sku.category.usage_type {
            "Preemptible" => true,
            "OnDemand" | "" => description.contains("preemptible") || description.contains("spot"),
            _ => continue,
        };
        let Some((provider, resource)) = billed_for(&description) else {
            continue;
        };
        let Some(rate) = sku.pricing_info.last().map(rate).transpose()?.flatten() else {
            continue;
        };
        for region in &sku.service_regions {
            let shape = Shape {
                spot,
                ..Shape::new(provider, "", if region == "global" { "" } else { region })
            };
            rates.push((Item::new(&shape, resource.clone()), rate.clone()));
        }
    }
    Ok(rates)
}

/// From a description such as "Vertex AI: Training/Pipelines on NVIDIA H100 80GB in Iowa", or
/// "N1 Predefined Instance Core running in Americas".
fn billed_for(description: &str) -> Option<(&'static str, Resource)> {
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
    let family = || {
        let is_family = |word: &&&str| {
            matches!(
                word.as_bytes(),
                [b'a'..=b'z', b'1'..=b'9'] | [b'a'..=b'z', b'1'..=b'9', b'a'..=b'z']
            )
        };
        words
            .iter()
            .find(is_family)
            .filter(|_| has("instance"))
            .map(|word| (*word).to_owned())
    };
    let resource = match DISKS
        .iter()
        .find(|(phrase, _)| description.contains(phrase))
    {
        Some((_, sort)) => Resource::Disk((*sort).to_owned()),
        None if has("core") => Resource::Core(family()?),
        None if has("ram") => Resource::Ram(family()?),
        None => {
            let name = words[words.iter().position(|word| *word == "nvidia")?..].iter();
            let name = name.take_while(|word| {
                !["gpu", "running", "attached", "in", "accelerator"].contains(word)
            });
            Resource::Gpu(gpu_name(&name.copied().collect::<Vec<_>>().join(" ")))
        }
    };
    Some((
        provider,
        if has("fee") {
            Resource::Fee(resource.into())
        } else {
            resource
        },
    ))
}

/// Nothing for a unit that is not one of time.
fn rate(pricing: &Pricing) -> Result<Option<Rate>, Error> {
    let Expression {
        usage_unit,
        tiered_rates,
    } = &pricing.pricing_expression;
    let hours = match usage_unit.rsplit('.').next() {
        Some("h") => 1.0,
        Some("mo") => HOURS_PER_MONTH,
        _ => return Ok(None),
    };
    let mut tiers = Vec::new();
    for Tier {
        start_usage_amount,
        unit_price,
    } in tiered_rates
    {
        let currency = unit_price.currency_code.as_deref().unwrap_or("USD");
        require!(
            currency == "USD",
            "its prices are in {currency:?}: ask for them with currencyCode=USD"
        );
        let usd = unit_price.units.0 as f64 + unit_price.nanos.0 as f64 / 1e9;
        tiers.push([start_usage_amount.max(0.0) * hours, usd.max(0.0) / hours]);
    }
    tiers.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let day = pricing
        .effective_time
        .as_ref()
        .and_then(|time| time.get(..10))
        .map(String::from);
    Ok(Some(Rate {
        tiers,
        origin: PriceOrigin::new(SOURCE, day),
        edition: 0,
    }))
}
