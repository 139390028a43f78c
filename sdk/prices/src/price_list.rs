//! Reads prices from CSV files: a user's own list of whole machines or of their parts, the built-in
//! `parts.csv`, and SkyPilot's catalogs.

use std::path::Path;

use candle_meter_input::{Error, Row, Sheet, excerpt, invalid, plain, require};
use candle_meter_record::PriceOrigin;

use crate::dates::normalize_date;
use crate::machines::provider_of;
use crate::names::gpu_name;
use crate::rate::{Item, Rate, Rates, Resource};
use crate::shape::Shape;
use crate::unit::{Unit, names_another_period};

/// The accepted names of a column.
type Column = &'static [&'static str];
const PROVIDER: Column = &["provider", "cloud"];
const MACHINE: Column = &["machine", "instance", "instance_type", "machine_type"];
const GPU: Column = &["gpu", "accelerator", "accelerator_name", "accelerator_type"];
const COUNT: Column = &["gpus", "count", "gpu_count", "accelerator_count"];
const ON_DEMAND: Column = &[
    "usd_per_hour",
    "on_demand_usd_h",
    "price",
    "price_per_hour",
    "hourly_price",
];
const SPOT: Column = &["spot_usd_per_hour", "spot_usd_h", "spot_price"];
const UNIT: Column = &[
    "unit",
    "units",
    "per",
    "period",
    "price_unit",
    "pricing_unit",
    "billing_unit",
    "billing_period",
    "usage_unit",
    "unit_of_measure",
    "time_unit",
    "uom",
    "price_per",
];
const DATE: Column = &["as_of", "date"];
const PART: Column = &["of", "family", "accelerator_type"];

/// The clouds to look for in the path of a SkyPilot catalog, whose rows do not name theirs.
const CLOUDS: [&str; 12] = [
    "aws",
    "azure",
    "gcp",
    "lambda",
    "runpod",
    "oci",
    "ibm",
    "cudo",
    "fluidstack",
    "paperspace",
    "nebius",
    "vast",
];

/// What is known of a file as a whole, for reading its rows.
struct PriceList<'a> {
    /// The provider of a row that names none, and whose machine is not a known one.
    default_provider: &'static str,
    /// Whether it is a SkyPilot catalog, which lists Google's GPUs in rows of their own.
    is_skypilot: bool,
    /// Whether an item may be listed once for each zone. The cheapest then counts.
    has_zones: bool,
    /// Text in the file that mentions a period other than an hour. It may as well be the length of
    /// a commitment, so it is not taken as a unit, but it makes a price with no unit ambiguous.
    other_period: Option<&'a str>,
}

pub(crate) fn read(text: &str, path: &Path) -> Result<Rates, Error> {
    let is_header = |has: &dyn Fn(&str) -> bool| {
        let any = |column: Column| column.iter().any(|name| has(name));
        (any(MACHINE) || has("resource")) && (any(ON_DEMAND) || any(SPOT))
    };
    let sheet = Sheet::parse(text, is_header)?
        .ok_or_else(|| invalid!("it has no header with the columns machine and usd_per_hour"))?;
    let is_skypilot = sheet.has("gpu_info");
    let list = PriceList {
        default_provider: default_provider(&sheet, path, is_skypilot)?,
        is_skypilot,
        has_zones: is_skypilot || sheet.has("availability_zone"),
        other_period: sheet
            .cells()
            .filter(|(column, _)| !["source", "basis"].contains(&&*plain(column)))
            .map(|(_, cell)| cell)
            .chain(sheet.title.lines())
            .find(|text| names_another_period(text)),
    };
    let mut rates = Rates::new();
    sheet.each(|row| list.add_row(row, &mut rates))?;
    Ok(rates)
}

fn default_provider(sheet: &Sheet, path: &Path, is_skypilot: bool) -> Result<&'static str, Error> {
    if sheet.has("resource") {
        return Ok("vertex");
    }
    let by_machine = sheet
        .each(|row| Ok(text(row, MACHINE).and_then(|name| provider_of(&name.to_lowercase()))))?;
    let by_path = path.iter().rev().take(2).find_map(|name| {
        let name = name.to_string_lossy().to_lowercase();
        let words = || name.split(|c: char| !c.is_alphanumeric());
        CLOUDS
            .into_iter()
            .find(|cloud| words().any(|word| word == *cloud))
    });
    let cloud = by_machine.into_iter().flatten().next().or(by_path);
    Ok(cloud.filter(|_| is_skypilot).unwrap_or("own"))
}

impl PriceList<'_> {
    /// Adds the row's on-demand price and its spot price, if it has them.
    fn add_row(&self, row: &Row<'_>, rates: &mut Rates) -> Result<(), Error> {
        let Some((mut shape, resource)) = self.billed_resource(row)? else {
            return Ok(());
        };
        let currency = row.text("currency").unwrap_or("USD");
        require!(
            matches!(&*plain(currency), "usd" | "us") || currency == "$",
            "its price is in {:?}, but must be in USD",
            excerpt(currency)
        );
        let unit = Unit::parse(UNIT.iter().filter_map(|name| row.text(name)))?;
        let gpus = f64::from(shape.gpus.max(1));
        // How many units of the resource the row's price pays for.
        let units = match (matches!(resource, Resource::Gpu(_)), unit.is_per_gpu) {
            (true, false) => gpus,
            (false, true) if shape.gpus == 0 => {
                return Err(invalid!("its price is for each GPU, but it names none"));
            }
            (false, true) => 1.0 / gpus,
            _ => 1.0,
        };
        for (column, spot) in [(ON_DEMAND, row.is_yes("spot")), (SPOT, true)] {
            let Some(name) = filled_name(row, column) else {
                continue;
            };
            // Catalogs write 0 for a price that they do not know.
            let Some(usd) = row.dollars(name)?.filter(|&usd| usd > 0.0) else {
                continue;
            };
            let rate = Rate::flat(usd / units / self.hours(name, unit)?, origin(row)?);
            shape.spot = spot;
            let item = Item::new(&shape, resource.clone());
            let earlier = rates.get(&item);
            require!(
                self.has_zones || earlier.is_none_or(|earlier| earlier.tiers == rate.tiers),
                "an earlier line has another price for the same thing"
            );
            if earlier.is_none_or(|earlier| rate.list_price() < earlier.list_price()) {
                rates.insert(item, rate);
            }
        }
        Ok(())
    }

    /// The hours that a price in `column` pays for.
    fn hours(&self, column: &str, unit: Unit) -> Result<f64, Error> {
        let is_hourly = !column.ends_with("price") || column.starts_with("hourly");
        match (unit.hours, self.other_period) {
            (None, Some(text)) if !is_hourly => Err(invalid!(
                "its price has no unit, and the file says {:?}: give it one in a column `unit`",
                excerpt(text)
            )),
            (Some(hours), _) if is_hourly && hours != 1.0 => Err(invalid!(
                "its unit is not an hour, but the column {column} is for hourly prices: rename \
                 that column to price or spot_price"
            )),
            (hours, _) => Ok(hours.unwrap_or(1.0)),
        }
    }

    /// What the row gives a price for. `None` for a TPU, or for a fraction of a GPU, which no run
    /// has to itself.
    fn billed_resource(&self, row: &Row<'_>) -> Result<Option<(Shape, Resource)>, Error> {
        let machine = text(row, MACHINE).unwrap_or_default();
        let provider = text(row, PROVIDER)
            .or_else(|| provider_of(&machine.to_lowercase()))
            .unwrap_or(self.default_provider);
        let shape = Shape::new(provider, machine, row.text("region").unwrap_or_default());
        if let Some(kind) = row.text("resource") {
            return Ok(Some((shape, part(row, kind)?)));
        }
        let count_column = filled_name(row, COUNT);
        let count = count_column.map_or(Ok(None), |name| row.number(name))?;
        let count = count.unwrap_or(1.0);
        let gpu = text(row, GPU);
        let is_tpu = self.is_skypilot && gpu.is_some_and(|name| name.starts_with("tpu"));
        if count.fract() != 0.0 || is_tpu {
            return Ok(None);
        }
        let has_gpu = gpu.is_some() || shape.clone().with_fixed_gpus().gpu.is_some();
        require!(
            has_gpu || count == 0.0 || count_column.is_none(),
            "it counts GPUs, but names none"
        );
        let shape = shape.with_gpus(gpu, count)?;
        let whole = shape.clone().with_fixed_gpus();
        let resource = match shape.gpu.clone() {
            Some(gpu) if machine.is_empty() && shape.is_google() => Resource::Gpu(gpu),
            _ if machine.is_empty() => return Err(invalid!("it has no machine")),
            // SkyPilot lists even a machine that always has GPUs without them.
            None if shape.is_google() && (self.is_skypilot || whole == shape) => {
                Resource::Host(shape.machine.clone())
            }
            _ => return Ok(Some((whole.clone(), Resource::whole(&whole)))),
        };
        Ok(Some((shape, resource)))
    }
}

/// The resource of a row that prices one part of a machine. `kind` is its cell `resource`.
fn part(row: &Row<'_>, kind: &str) -> Result<Resource, Error> {
    let kind_shown = excerpt(kind);
    let name = text(row, PART).ok_or_else(|| {
        invalid!("it does not say which {kind_shown} it prices: name that in a column `of`")
    });
    match &*plain(kind) {
        "core" => Ok(Resource::Core(name?.to_lowercase())),
        "ram" | "ramgib" => Ok(Resource::Ram(name?.to_lowercase())),
        "gpu" => Ok(Resource::Gpu(gpu_name(name?))),
        "disk" => Ok(Resource::Disk(name?.to_lowercase())),
        "pdssdgib" => Ok(Resource::Disk("pd-ssd".to_owned())),
        _ => Err(invalid!(
            "its resource is {kind_shown:?}, but must be core, ram, gpu or disk"
        )),
    }
}

fn origin(row: &Row<'_>) -> Result<PriceOrigin, Error> {
    let source = row.text("source").or(row.text("basis"));
    let source = source.unwrap_or("your price list");
    let mut origin = PriceOrigin::new(source, text(row, DATE).map(normalize_date).transpose()?);
    origin.inferred = row.is_yes("inferred") || source.contains("inferred");
    Ok(origin)
}

/// The first of the column's names under which the row has a value.
fn filled_name(row: &Row<'_>, column: Column) -> Option<&'static str> {
    column.iter().copied().find(|name| row.text(name).is_some())
}

fn text<'a>(row: &'a Row<'_>, column: Column) -> Option<&'a str> {
    row.text(filled_name(row, column)?)
}
