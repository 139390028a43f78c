//! The settings for cost: reading their variables, and looking up the machine's price.

use candle_meter_energy::{GridChoice, Setting, is_region};
use candle_meter_input::Variables;
use candle_meter_prices::{PRICE_FORMAT, PriceSettings, Prices, dollars};
use candle_meter_record::Tariff;

use crate::error::Error;

const MACHINE: &str = "CANDLE_METER_MACHINE";

pub(super) fn apply_variables(
    settings: &mut PriceSettings,
    variables: &Variables<'_>,
) -> Result<(), Error> {
    if let Some(machine) = variables.text(MACHINE) {
        // A price that the program set was for the program's machine, so it no longer applies.
        (settings.machine, settings.usd_per_hour) = (Some(machine), None);
    }
    settings.files.extend(variables.path("CANDLE_METER_PRICES"));
    let price = |text: &str| dollars(text).map(Some);
    for (name, setting) in [
        ("CANDLE_METER_USD_PER_HOUR", &mut settings.usd_per_hour),
        ("CANDLE_METER_USD_PER_KWH", &mut settings.usd_per_kwh),
    ] {
        variables.read(name, PRICE_FORMAT, price, setting)?;
    }
    Ok(())
}

/// Looks up the tariff. A cloud's region need be given only once, so this copies it from the
/// machine's name to the `grid`, or the other way.
pub(super) fn resolve_tariff(
    settings: &mut PriceSettings,
    grid: &mut GridChoice,
) -> Result<Option<Tariff>, Error> {
    if *settings == PriceSettings::default() {
        return Ok(None);
    }
    let name = settings.machine.clone().unwrap_or_default();
    let refuse = |error| Error::Setting {
        setting: "the machine".to_owned(),
        value: name.clone(),
        problem: format!("it cannot be priced: {error}"),
    };
    let prices = Prices::with_files(&settings.files, |_| {}).map_err(|error| {
        let file = settings.files.last().cloned().unwrap_or_default();
        let expected = format!("one that can be read ({error})");
        Error::expected("the file of prices", file.display(), &expected)
    })?;
    if let Ok(shape) = prices.find(&name, Some(""), false) {
        let cloud = format!("{}:", shape.cloud());
        let own = Some(Setting::new(MACHINE, format!("{cloud}{}", shape.region)));
        let given = grid.region.as_ref().filter(|_| shape.region.is_empty());
        let given = given.map(|region| region.value.to_lowercase());
        settings.region = given.and_then(|region| region.strip_prefix(&cloud).map(String::from));
        if grid.region.is_none() && grid.country.is_none() {
            grid.region = own.filter(|own| !shape.region.is_empty() && is_region(&own.value));
        }
    }
    settings.tariff(&prices, None).map_err(refuse)
}
