//! The settings for cost.

use candle_meter_energy::{Setting, is_region};
use candle_meter_input::Variables;
use candle_meter_prices::{A_PRICE, Prices, Terms, dollars};

use super::Settings;
use crate::Error;

const MACHINE: &str = "CANDLE_METER_MACHINE";

pub(super) fn apply_variables(terms: &mut Terms, variables: &Variables<'_>) -> Result<(), Error> {
    if let Some(machine) = variables.text(MACHINE) {
        // The program's price was for the program's machine.
        (terms.machine, terms.usd_per_hour) = (Some(machine), None);
    }
    terms.files.extend(variables.path("CANDLE_METER_PRICES"));
    let price = |text: &str| dollars(text).map(Some);
    variables.read(
        "CANDLE_METER_USD_PER_HOUR",
        A_PRICE,
        price,
        &mut terms.usd_per_hour,
    )?;
    variables.read(
        "CANDLE_METER_USD_PER_KWH",
        A_PRICE,
        price,
        &mut terms.usd_per_kwh,
    )?;
    Ok(())
}

impl Settings {
    /// Finds the tariff. A cloud's region need be given only once, for the price or for the carbon.
    pub(crate) fn resolve_tariff(&mut self) -> Result<(), Error> {
        let (terms, grid) = (&mut self.terms, &mut self.energy.grid);
        if *terms == Terms::default() {
            return Ok(());
        }
        let name = terms.machine.clone().unwrap_or_default();
        let refuse = |error| Error::Setting {
            setting: "the machine".to_owned(),
            value: name.clone(),
            problem: format!("it cannot be priced: {error}"),
        };
        let prices = Prices::with_files(&terms.files, |_| {}).map_err(|error| {
            let file = terms.files.last().cloned().unwrap_or_default();
            Error::expected(
                "the file of prices",
                file.display(),
                &format!("one that can be read ({error})"),
            )
        })?;
        if let Ok(shape) = prices.find(&name, Some(""), false) {
            let cloud = format!("{}:", shape.cloud());
            let own = Some(Setting::new(MACHINE, format!("{cloud}{}", shape.region)));
            let given = grid
                .region
                .as_ref()
                .filter(|_| shape.region.is_empty())
                .map(|it| it.value.to_lowercase());
            terms.region = given.and_then(|it| it.strip_prefix(&cloud).map(String::from));
            if grid.region.is_none() && grid.country.is_none() {
                grid.region = own.filter(|it| !shape.region.is_empty() && is_region(&it.value));
            }
        }
        self.tariff = terms.tariff(&prices, None).map_err(refuse)?;
        Ok(())
    }
}
