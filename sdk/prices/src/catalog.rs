//! The prices of machines: built in, and from users' files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use candle_meter_energy::is_region;
use candle_meter_input::{Error, in_file, invalid, read_file, require, unknown};

use crate::rate::{Item, Rate, Resource};
use crate::replies::MAX_MIB;
use crate::shape::region_name;
use crate::{Quote, Replies, Shape, machines, skus, table};

const HOME_REGIONS: [&str; 3] = ["us-central1", "us-east-1", "eastus"];

/// Every price that is known. A later file's come before an earlier one's, and those before the built-in.
pub struct Prices {
    rates: BTreeMap<Item, Rate>,
    files: usize,
}

impl Default for Prices {
    fn default() -> Self {
        let whole = machines::built_in_prices()
            .map(|(shape, usd, origin)| (Item::whole(&shape), Rate::flat(usd, origin)));
        let parts = table::read(include_str!("../data/parts.csv"), Path::new(""));
        Self {
            rates: whole.chain(parts.unwrap_or_default()).collect(),
            files: 0,
        }
    }
}

impl Prices {
    /// With the files' on top of the built-in. `is_empty` is told of each file that had none.
    pub fn with_files(files: &[PathBuf], mut is_empty: impl FnMut(&Path)) -> Result<Self, Error> {
        let mut prices = Self::default();
        for path in files {
            if prices.add_file(path)? == 0 {
                is_empty(path);
            }
        }
        Ok(prices)
    }

    /// Adds a CSV file of the user's or of SkyPilot's, or saved pages of Cloud Billing's SKUs. Returns
    /// how many prices it had.
    pub fn add_file(&mut self, path: &Path) -> Result<usize, Error> {
        let rates = in_file(path, || {
            let text = read_file(path, MAX_MIB)?;
            match text.trim_start().starts_with(['{', '[']) {
                true => skus::read(Replies::default().parse(&text, path)?),
                false => table::read(&text, path),
            }
        })?;
        let count = rates.len();
        self.files += 1;
        let edition = self.files;
        self.rates.extend(
            rates
                .into_iter()
                .map(|(item, rate)| (item, Rate { edition, ..rate })),
        );
        Ok(count)
    }

    /// The shape that a user's name stands for. With no region it is in `region`, or else in its
    /// cloud's usual one.
    pub fn find(&self, name: &str, region: Option<&str>, spot: bool) -> Result<Shape, Error> {
        self.find_at("", name, region, spot)
    }

    /// The same, where a name with no provider is of this one.
    pub fn find_at(
        &self,
        provider: &str,
        name: &str,
        region: Option<&str>,
        spot: bool,
    ) -> Result<Shape, Error> {
        let mut shape = Shape::parse(name, |name| {
            self.rates.keys().any(|item| item.provider == name)
        })?;
        if shape.provider.is_empty() {
            shape.provider = provider.to_owned();
        }
        shape.spot |= spot;
        let listed = self.rates.keys().filter_map(|item| match &item.resource {
            Resource::Machine(name, ..) | Resource::Host(name) => Some((item, &**name)),
            _ => None,
        });
        let listed: Vec<_> = listed.collect();
        if shape.provider.is_empty() {
            let own = listed
                .iter()
                .find(|(_, name)| *name == shape.machine)
                .map(|(item, _)| &*item.provider);
            shape.provider = machines::provider_of(&shape.machine)
                .or(own)
                .unwrap_or_default()
                .to_owned();
        }
        let is_own = |(item, name): &&(&Item, &str)| {
            item.provider == shape.provider && *name == shape.machine
        };
        let own: Vec<_> = listed
            .iter()
            .filter(is_own)
            .map(|(item, _)| *item)
            .collect();
        let is_made_of_parts = shape.is_googles() && machines::size_of(&shape.machine).is_some();
        if own.is_empty() && !is_made_of_parts {
            let names: BTreeSet<_> = listed
                .iter()
                .map(|(item, name)| format!("{}:{name}", item.provider))
                .collect();
            let key = format!("{}:{}", shape.provider, shape.machine);
            let advice = ". An hourly price or a file of prices can stand in";
            return Err(unknown(
                "machine",
                (name, &key),
                names.iter().map(|it| (&**it, it.clone())),
                advice,
            ));
        }

        let named = shape.clone();
        shape = shape.with_own_gpus();
        require!(
            named.gpu.is_none() || named == shape,
            "{} comes only as {shape}",
            shape.machine
        );
        if shape.gpu.is_none() && !is_made_of_parts {
            let fittings: BTreeSet<_> = own.iter().map(|item| &item.resource).collect();
            if let [Resource::Machine(_, gpu, gpus)] = fittings.into_iter().collect::<Vec<_>>()[..]
            {
                (shape.gpu, shape.gpus) = (gpu.clone(), *gpus);
            }
        }
        self.check_gpus(&shape)?;
        self.check_region(&shape, &shape.region)?;
        if shape.region.is_empty() {
            let regions = || own.iter().map(|item| &*item.region);
            let home = regions()
                .find(|it| HOME_REGIONS.contains(it))
                .or(shape.is_googles().then_some(HOME_REGIONS[0]));
            shape.region = region_name(region.or(home).or(regions().next()).unwrap_or_default());
        }
        Ok(shape)
    }

    /// A user's own price of a machine with its GPUs shows that there is such a one.
    fn check_gpus(&self, shape: &Shape) -> Result<(), Error> {
        let whole = Item::whole(shape).resource;
        let is_listed = (self.rates.keys())
            .any(|item| item.provider == shape.provider && item.resource == whole);
        let Some(gpu) = shape.gpu.as_ref().filter(|_| !is_listed) else {
            return Ok(());
        };
        let priced = self.rates.keys().filter_map(|item| match &item.resource {
            Resource::Gpu(gpu) | Resource::Machine(_, Some(gpu), _) => Some(gpu.clone()),
            _ => None,
        });
        let known: BTreeSet<_> = priced
            .chain(machines::pairings().map(|(_, gpu, _)| gpu))
            .collect();
        if !known.contains(gpu) {
            return Err(unknown(
                "GPU",
                (gpu, gpu),
                known.iter().map(|gpu| (&**gpu, gpu.clone())),
                "",
            ));
        }
        match shape.possible_gpu_counts() {
            Some(counts) if counts.is_empty() => Err(invalid!("{} takes no {gpu}", shape.machine)),
            Some(counts) if !counts.contains(&shape.gpus) => {
                let counts: Vec<_> = counts.iter().map(u32::to_string).collect();
                Err(invalid!(
                    "{} takes {} of the {gpu}, but not {}",
                    shape.machine,
                    counts.join(" or "),
                    shape.gpus
                ))
            }
            _ => Ok(()),
        }
    }

    /// A region may have no price, but a mistyped word must not pass for one.
    pub(crate) fn check_region(&self, shape: &Shape, region: &str) -> Result<(), Error> {
        let items = self
            .rates
            .keys()
            .filter(|item| [&*shape.provider, shape.cloud()].contains(&&*item.provider));
        let known: BTreeSet<_> = items.map(|item| &*item.region).collect();
        if region.is_empty()
            || known.contains(region)
            || is_region(&format!("{}:{region}", shape.cloud()))
        {
            return Ok(());
        }
        let words = known
            .into_iter()
            .filter(|word| !word.is_empty())
            .chain(["spot"]);
        Err(unknown(
            "region",
            (region, region),
            words.map(|word| (word, word.to_owned())),
            "",
        ))
    }

    /// The price of one machine, or why it is unknown.
    pub fn quote(&self, shape: &Shape) -> Result<Quote<'_>, Error> {
        let whole = self.rate(&Item::whole(shape), 1.0);
        let parts = shape.is_googles().then(|| self.of_parts(shape)).flatten();
        let newest = parts.into_iter().chain(whole).max_by_key(Quote::edition);
        newest.ok_or_else(|| invalid!("no price is known for {shape}"))
    }

    /// The price of so many GiB of disk beside it. Disks have no spot price.
    pub fn quote_disk(&self, shape: &Shape, sort: &str, gib: f64) -> Result<Quote<'_>, Error> {
        let (shape, disk) = (
            Shape {
                spot: false,
                ..shape.clone()
            },
            Resource::Disk(sort.to_lowercase()),
        );
        self.part(&shape, disk, gib)
            .ok_or_else(|| invalid!("no price is known for {sort} disks in {}", shape.region))
    }

    /// Every shape with a GPU that has a price, and that its cloud allows.
    pub fn offers(&self) -> Vec<(Shape, Quote<'_>)> {
        let (mut shapes, mut places) = (BTreeSet::new(), BTreeSet::new());
        let shape = |item: &Item, machine: &str, gpu, gpus| Shape {
            gpu,
            gpus,
            spot: item.spot,
            ..Shape::new(&item.provider, machine, &item.region)
        };
        for item in self.rates.keys() {
            match &item.resource {
                Resource::Machine(name, gpu @ Some(_), gpus) => {
                    shapes.insert(shape(item, name, gpu.clone(), *gpus));
                }
                Resource::Gpu(_) | Resource::Fee(_) => {
                    places.insert((&item.provider, &item.region, item.spot));
                }
                _ => {}
            }
        }
        for (provider, region, spot) in places {
            for (machine, gpu, gpus) in machines::pairings() {
                // A fee is all that Vertex AI lists for its spot machines.
                let terms = [spot, spot || provider == "vertex"];
                shapes.extend(terms.map(|spot| Shape {
                    gpu: Some(gpu.clone()),
                    gpus,
                    spot,
                    ..Shape::new(provider, machine, region)
                }));
            }
        }
        let priced = |shape: Shape| self.quote(&shape).ok().map(|quote| (shape, quote));
        shapes
            .into_iter()
            .filter(Shape::is_allowed)
            .filter_map(priced)
            .collect()
    }

    fn of_parts(&self, shape: &Shape) -> Option<Quote<'_>> {
        let family = shape.machine.split('-').next()?;
        let built = machines::size_of(&shape.machine).and_then(|[cores, gib]| {
            let cores = self.part(shape, Resource::Core(family.into()), cores)?;
            Some(cores.and(self.part(shape, Resource::Ram(family.into()), gib)?))
        });
        let host = self.part(shape, Resource::Host(shape.machine.clone()), 1.0);
        let host = built.into_iter().chain(host).max_by_key(Quote::edition)?;
        match &shape.gpu {
            Some(gpu) => {
                Some(host.and(self.part(shape, Resource::Gpu(gpu.clone()), shape.gpus.into())?))
            }
            None => Some(host),
        }
    }

    /// Vertex AI bills some things as one SKU, and others as a fee beside its own or Compute Engine's.
    /// Any other price has that fee in it.
    fn part(&self, shape: &Shape, resource: Resource, count: f64) -> Option<Quote<'_>> {
        let fee = Item {
            spot: false,
            ..Item::new(shape, Resource::Fee(resource.clone().into()))
        };
        let item = Item::new(shape, resource);
        let own = self.rate(&item, count);
        let is_a_sku = |quote: &Quote<'_>| quote.origin().source == skus::SOURCE;
        match (own, self.rate(&fee, count)) {
            (Some(own), Some(fee)) if is_a_sku(&own) => Some(own.and(fee)),
            (own, Some(fee)) if !own.as_ref().is_some_and(Quote::is_from_a_file) => {
                let on_compute_engine = self.rate(
                    &Item {
                        provider: "gcp".into(),
                        ..item
                    },
                    count,
                );
                on_compute_engine.map(|it| it.and(fee)).or(own)
            }
            (own, _) => own,
        }
    }

    /// A price that names no region holds in all.
    fn rate(&self, item: &Item, count: f64) -> Option<Quote<'_>> {
        let anywhere = Item {
            region: String::new(),
            ..item.clone()
        };
        let found = [&anywhere, item]
            .into_iter()
            .filter_map(|item| self.rates.get_key_value(item));
        let (item, rate) = found.max_by_key(|(_, rate)| rate.edition)?;
        rate.listed().map(|_| Quote(vec![(item, rate, count)]))
    }
}
