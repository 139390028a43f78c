//! The rows of the price table: an [`Item`] that is billed by the hour, and its [`Rate`]. Every
//! reader of prices produces these.

use std::collections::BTreeMap;

use candle_meter_record::PriceOrigin;

use crate::shape::Shape;

pub(crate) type Rates = BTreeMap<Item, Rate>;

/// Something that is billed by the hour.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// A whole machine: its name, its GPU and the number of GPUs.
    Machine(String, Option<String>, u32),
    /// A Google machine without its GPUs.
    Host(String),
    /// One core in this machine family.
    Core(String),
    /// One GiB of memory in this machine family.
    Ram(String),
    /// One GPU of this name.
    Gpu(String),
    /// One GiB of this type of disk.
    Disk(String),
    /// Vertex AI's management fee on another resource.
    Fee(Box<Resource>),
}

impl Resource {
    /// The machine of `shape` together with its GPUs.
    pub(crate) fn whole(shape: &Shape) -> Self {
        Self::Machine(shape.machine.clone(), shape.gpu.clone(), shape.gpus)
    }

    /// The machine's name, if this is a machine with or without its GPUs.
    pub(crate) fn machine(&self) -> Option<&String> {
        match self {
            Self::Machine(name, ..) | Self::Host(name) => Some(name),
            _ => None,
        }
    }
}

/// A resource as one provider sells it in one region.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    /// Such as `gcp` or `vertex`.
    pub provider: String,
    /// What is sold.
    pub resource: Resource,
    /// Empty if the price applies in every region.
    pub region: String,
    /// Whether it is sold as spot capacity, and not on demand.
    pub spot: bool,
}

impl Item {
    /// `resource` with the provider, region and terms of `shape`.
    pub(crate) fn new(shape: &Shape, resource: Resource) -> Self {
        Self {
            provider: shape.provider.clone(),
            resource,
            region: shape.region.clone(),
            spot: shape.spot,
        }
    }
}

/// The hourly price of one unit of an item.
#[derive(Clone, Debug)]
pub struct Rate {
    /// `[unit-hours of use from which it applies, USD per hour]` for each tier, in ascending order.
    pub tiers: Vec<[f64; 2]>,
    pub(crate) origin: PriceOrigin,
    /// 0 for a built-in rate, or else the number of its file, counted from 1.
    pub(crate) file_number: usize,
}

impl Rate {
    pub(crate) fn tiered(tiers: Vec<[f64; 2]>, origin: PriceOrigin) -> Self {
        Self {
            tiers,
            origin,
            file_number: 0,
        }
    }

    pub(crate) fn flat(usd: f64, origin: PriceOrigin) -> Self {
        Self::tiered(vec![[0.0, usd]], origin)
    }

    /// The price of the first tier that is not free, since a free allowance is soon used up.
    pub(crate) fn list_price(&self) -> Option<f64> {
        let mut prices = self.tiers.iter().map(|[_, usd]| *usd);
        prices.find(|&usd| usd > 0.0)
    }
}
