//! [`Prices`], the table of all known rates, built in or read from a user's files. It quotes a
//! machine either from its own rate or as the sum of its cores, memory and GPUs.

use std::path::{Path, PathBuf};

use candle_meter_input::{Error, in_file, invalid, read_file};

use crate::google_json::{MAX_FILE_MIB, parse_messages};
use crate::machines::{built_in_rates, google_machine_size};
use crate::pagination::Pagination;
use crate::quote::{Quote, QuotePart};
use crate::rate::{Item, Rate, Rates, Resource};
use crate::shape::Shape;
use crate::{price_list, skus};

/// Every known price. A later file overrides an earlier one, and any file overrides the built-in
/// prices.
pub struct Prices {
    rates: Rates,
    file_count: usize,
}

impl Default for Prices {
    /// The built-in prices.
    fn default() -> Self {
        let mut prices = Self {
            rates: built_in_rates(),
            file_count: 0,
        };
        let parts = price_list::read(include_str!("../data/parts.csv"), Path::new(""));
        prices.insert(parts.unwrap_or_default());
        prices
    }
}

impl Prices {
    /// The built-in prices, overridden by those in `files`. `on_empty` is called for each file that
    /// has no usable price.
    pub fn with_files(files: &[PathBuf], mut on_empty: impl FnMut(&Path)) -> Result<Self, Error> {
        let (mut prices, mut pagination) = (Self::default(), Pagination::default());
        for path in files {
            if prices.add_file(path, &mut pagination)? == 0 {
                on_empty(path);
            }
        }
        pagination.check_complete()?;
        Ok(prices)
    }

    /// Adds a user's CSV file, a SkyPilot catalog or saved pages of Cloud Billing's SKUs. Returns
    /// the number of prices in it.
    fn add_file(&mut self, path: &Path, pagination: &mut Pagination) -> Result<usize, Error> {
        let rates = in_file(path, || {
            let text = read_file(path, MAX_FILE_MIB)?;
            match text.trim_start().starts_with(['{', '[']) {
                true => skus::read(parse_messages(&text, path, pagination)?),
                false => price_list::read(&text, path),
            }
        })?;
        let count = rates.len();
        self.file_count += 1;
        self.insert(rates);
        Ok(count)
    }

    fn insert(&mut self, rates: Rates) {
        for (item, mut rate) in rates {
            rate.file_number = self.file_count;
            self.rates.insert(item, rate);
        }
    }

    /// Everything that has a rate, in sorted order.
    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.rates.keys()
    }

    /// The price of one machine, or an error that says that it is unknown.
    pub fn quote(&self, shape: &Shape) -> Result<Quote<'_>, Error> {
        let whole = self.quote_item(&Item::new(shape, Resource::whole(shape)), 1.0);
        let from_parts = shape.is_google().then(|| self.sum_parts(shape)).flatten();
        newer(from_parts, whole).ok_or_else(|| invalid!("no price is known for {shape}"))
    }

    /// Prices a Google machine as its host plus its GPUs.
    fn sum_parts(&self, shape: &Shape) -> Option<Quote<'_>> {
        let family = shape.machine.split('-').next()?;
        let cores_and_ram = google_machine_size(&shape.machine).and_then(|[cores, gib]| {
            let cores = self.quote_resource(shape, Resource::Core(family.into()), cores)?;
            Some(cores.plus(self.quote_resource(shape, Resource::Ram(family.into()), gib)?))
        });
        let host = self.quote_resource(shape, Resource::Host(shape.machine.clone()), 1.0);
        let host = newer(cores_and_ram, host)?;
        let Some(gpu) = shape.gpu.clone() else {
            return Some(host);
        };
        Some(host.plus(self.quote_resource(shape, Resource::Gpu(gpu), shape.gpus.into())?))
    }

    /// The price of `count` units of a resource, with the provider, region and terms of `shape`.
    ///
    /// Vertex AI bills some resources as one SKU, and others as a management fee on top of its own
    /// SKU or Compute Engine's. A price from any other source already includes that fee.
    pub fn quote_resource(
        &self,
        shape: &Shape,
        resource: Resource,
        count: f64,
    ) -> Option<Quote<'_>> {
        let mut fee = Item::new(shape, Resource::Fee(resource.clone().into()));
        fee.spot = false;
        let mut item = Item::new(shape, resource);
        let is_sku = |quote: &Quote<'_>| quote.origin().source == skus::SOURCE;
        match (self.quote_item(&item, count), self.quote_item(&fee, count)) {
            (Some(own), Some(fee)) if is_sku(&own) => Some(own.plus(fee)),
            (own, Some(fee)) if !own.as_ref().is_some_and(Quote::is_from_file) => {
                item.provider = "gcp".into();
                let compute_engine = self.quote_item(&item, count);
                compute_engine.map(|quote| quote.plus(fee)).or(own)
            }
            (own, _) => own,
        }
    }

    /// Looks up one rate. A rate with no region applies in every region.
    fn quote_item(&self, item: &Item, count: f64) -> Option<Quote<'_>> {
        let mut in_any_region = item.clone();
        in_any_region.region.clear();
        let (item, rate): (&Item, &Rate) = [&in_any_region, item]
            .into_iter()
            .filter_map(|item| self.rates.get_key_value(item))
            .max_by_key(|(_, rate)| rate.file_number)?;
        let parts = vec![QuotePart { item, rate, count }];
        rate.list_price().map(|_| Quote { parts })
    }
}

/// The quote from the later file, or `second` if both are from the same one.
fn newer<'a>(first: Option<Quote<'a>>, second: Option<Quote<'a>>) -> Option<Quote<'a>> {
    let quotes = first.into_iter().chain(second);
    quotes.max_by_key(Quote::file_number)
}
