//! Prices in CSV: the user's own, of whole machines or of their parts, and SkyPilot's catalogs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_meter_input::{Error, Row, Sheet, excerpt, invalid, plain, require};
use candle_meter_record::PriceOrigin;
use jiff::civil::Date;

use crate::rate::{Item, Rate, Resource};
use crate::unit::{Unit, names_another_period};
use crate::{Shape, gpu_name, machines};

/// Each column by the names that it goes by.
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

/// SkyPilot's catalogs name their cloud only in their path.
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
const DATES: [&str; 12] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%Y%m%d",
];

pub(crate) fn read(text: &str, path: &Path) -> Result<Vec<(Item, Rate)>, Error> {
    let is_header = |has: &dyn Fn(&str) -> bool| {
        let any = |column: Column| column.iter().any(|name| has(name));
        (any(MACHINE) || has("resource")) && (any(ON_DEMAND) || any(SPOT))
    };
    let sheet = Sheet::parse(text, is_header)?
        .ok_or_else(|| invalid!("it has no header with the columns machine and usd_per_hour"))?;
    let (cloud, has_zones) = (cloud_of(&sheet, path)?, sheet.has("availability_zone"));
    let has_gpu_rows = sheet.has("gpu_info");
    // Such a column may as well hold a commitment's length, so it is no unit, but it leaves one in doubt.
    let cells = sheet
        .cells()
        .filter(|(column, _)| !["source", "basis"].contains(&&*plain(column)));
    let other_period = (cells.map(|(_, cell)| cell).chain(sheet.title.lines()))
        .find(|text| names_another_period(text));
    let mut rates = BTreeMap::<Item, Rate>::new();
    sheet.each(|row| {
        let Some((shape, resource)) = billed_for(row, &cloud, has_gpu_rows)? else {
            return Ok(());
        };
        let currency = row.text("currency").unwrap_or("USD");
        require!(
            matches!(&*plain(currency), "usd" | "us") || currency == "$",
            "its price is in {:?}, but must be in USD",
            excerpt(currency)
        );
        let unit = Unit::of(UNIT.iter().filter_map(|name| row.text(name)))?;
        let gpus = f64::from(shape.gpus.max(1));
        let each = match (matches!(resource, Resource::Gpu(_)), unit.is_per_gpu) {
            (true, false) => gpus,
            (false, true) if shape.gpus == 0 => {
                return Err(invalid!("its price is for each GPU, but it names none"));
            }
            (false, true) => 1.0 / gpus,
            _ => 1.0,
        };
        let hours = unit.hours.unwrap_or(1.0);
        for (column, spot) in [(ON_DEMAND, row.is_yes("spot")), (SPOT, true)] {
            // Catalogs write 0 for a price that they do not know.
            let usd = named(row, column)
                .map(|name| row.dollars(name))
                .transpose()?
                .flatten();
            let Some(usd) = usd.filter(|&usd| usd > 0.0) else {
                continue;
            };
            let name = named(row, column).unwrap_or_default();
            let is_hourly = !name.ends_with("price") || name.starts_with("hourly");
            if let Some(text) = other_period.filter(|_| !is_hourly && unit.hours.is_none()) {
                return Err(invalid!(
                    "its price has no unit, and the file says {:?}: give it one in a column `unit`",
                    excerpt(text)
                ));
            }
            require!(
                hours == 1.0 || !is_hourly,
                "its unit is not an hour, but its column {name} is: call that price or spot_price"
            );
            let (item, rate) = (
                Item {
                    spot,
                    ..Item::new(&shape, resource.clone())
                },
                Rate::flat(usd / each / hours, origin(row)?),
            );
            let known = rates.entry(item).or_insert_with(|| rate.clone());
            require!(
                has_zones || has_gpu_rows || known.tiers == rate.tiers,
                "an earlier line has another price for the same thing"
            );
            if rate.listed() < known.listed() {
                *known = rate;
            }
        }
        Ok(())
    })?;
    Ok(rates.into_iter().collect())
}

/// The first of its names under which the row has a value.
fn named(row: &Row<'_>, column: Column) -> Option<&'static str> {
    column.iter().copied().find(|name| row.text(name).is_some())
}

fn text<'a>(row: &'a Row<'_>, column: Column) -> Option<&'a str> {
    row.text(named(row, column)?)
}

/// For the rows that name none, and whose machine does not tell.
fn cloud_of(sheet: &Sheet, path: &Path) -> Result<String, Error> {
    if sheet.has("resource") {
        return Ok("vertex".to_owned());
    }
    let by_machine = sheet.each(|row| {
        Ok(text(row, MACHINE).and_then(|name| machines::provider_of(&name.to_lowercase())))
    })?;
    let names = path
        .iter()
        .rev()
        .take(2)
        .map(|name| name.to_string_lossy().to_lowercase());
    let by_path = |name: String| {
        CLOUDS.into_iter().find(|cloud| {
            name.split(|c: char| !c.is_alphanumeric())
                .any(|word| word == *cloud)
        })
    };
    let cloud = by_machine
        .into_iter()
        .flatten()
        .next()
        .or_else(|| names.filter_map(by_path).next());
    Ok(cloud
        .filter(|_| sheet.has("gpu_info"))
        .unwrap_or("own")
        .to_owned())
}

/// Nothing for a part of a GPU, which no run has to itself.
fn billed_for(
    row: &Row<'_>,
    cloud: &str,
    has_gpu_rows: bool,
) -> Result<Option<(Shape, Resource)>, Error> {
    let machine = text(row, MACHINE).unwrap_or_default();
    let provider = text(row, PROVIDER)
        .or_else(|| machines::provider_of(&machine.to_lowercase()))
        .unwrap_or(cloud);
    let shape = Shape::new(provider, machine, row.text("region").unwrap_or_default());
    if let Some(sort) = row.text("resource") {
        let of = || {
            text(row, PART)
                .ok_or_else(|| invalid!("it does not say what its {} is of", excerpt(sort)))
        };
        let resource = match &*plain(sort) {
            "core" => Resource::Core(of()?.to_lowercase()),
            "ram" | "ramgib" => Resource::Ram(of()?.to_lowercase()),
            "gpu" => Resource::Gpu(gpu_name(of()?)),
            "disk" => Resource::Disk(of()?.to_lowercase()),
            "pdssdgib" => Resource::Disk("pd-ssd".to_owned()),
            _ => {
                return Err(invalid!(
                    "its resource is {:?}, but must be core, ram, gpu or disk",
                    excerpt(sort)
                ));
            }
        };
        return Ok(Some((shape, resource)));
    }
    let count = named(row, COUNT)
        .map(|name| row.number(name))
        .transpose()?
        .flatten()
        .unwrap_or(1.0);
    if count.fract() != 0.0 {
        return Ok(None);
    }
    let gpu = text(row, GPU);
    if has_gpu_rows && gpu.is_some_and(|name| name.starts_with("tpu")) {
        return Ok(None);
    }
    let is_unnamed = gpu.is_none() && shape.clone().with_own_gpus().gpu.is_none();
    require!(
        !is_unnamed || count == 0.0 || named(row, COUNT).is_none(),
        "it counts GPUs, but names none"
    );
    let shape = shape.with_gpus(gpu, count)?;
    Ok(Some(match shape.gpu.clone() {
        Some(gpu) if machine.is_empty() && shape.is_googles() => (shape, Resource::Gpu(gpu)),
        _ if machine.is_empty() => return Err(invalid!("it has no machine")),
        // SkyPilot lists even a machine that always has GPUs without them.
        None if shape.is_googles() && (has_gpu_rows || shape.clone().with_own_gpus() == shape) => {
            let host = Resource::Host(shape.machine.clone());
            (shape, host)
        }
        _ => {
            let shape = shape.with_own_gpus();
            let whole = Item::whole(&shape).resource;
            (shape, whole)
        }
    }))
}

fn origin(row: &Row<'_>) -> Result<PriceOrigin, Error> {
    let source = row
        .text("source")
        .or(row.text("basis"))
        .unwrap_or("your price list");
    let mut origin = PriceOrigin::new(source, text(row, DATE).map(date).transpose()?);
    origin.inferred = row.is_yes("inferred") || source.contains("inferred");
    Ok(origin)
}

/// As in ISO 8601. What is no day, such as a month, stays as it is written.
fn date(text: &str) -> Result<String, Error> {
    let spelt = DATES
        .iter()
        .filter_map(|format| Date::strptime(format, text).ok());
    let days: BTreeSet<_> = spelt
        .filter(|day| day.year() > 1999)
        .chain(text.parse().ok())
        .chain(of_serial(text))
        .collect();
    require!(
        days.len() <= 1,
        "its date {text} could have the day or the month first: write it as 2026-07-30"
    );
    Ok(days.first().map_or_else(|| excerpt(text), Date::to_string))
}

/// A spreadsheet's number for a day of this century, which shows if the cell has lost its format.
fn of_serial(text: &str) -> Option<Date> {
    let days = text
        .parse()
        .ok()
        .filter(|days| (36_526..73_051).contains(days))?;
    let since = jiff::Span::new().try_days::<i32>(days).ok()?;
    jiff::civil::date(1899, 12, 30).checked_add(since).ok()
}
