//! The price of one thing.

use candle_meter_record::PriceOrigin;

use crate::Shape;

/// Something that is billed by the hour.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// A machine of this name, with these GPUs.
    Machine(String, Option<String>, u32),
    /// One of Google's without its GPUs.
    Host(String),
    /// Of this family of machines.
    Core(String),
    /// A GiB, likewise.
    Ram(String),
    Gpu(String),
    /// A GiB of this type.
    Disk(String),
    /// What Vertex AI adds for managing one of the others.
    Fee(Box<Resource>),
}

/// A resource in a place and on some terms.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Item {
    pub(crate) provider: String,
    pub(crate) resource: Resource,
    pub(crate) region: String,
    pub(crate) spot: bool,
}

impl Item {
    pub(crate) fn new(shape: &Shape, resource: Resource) -> Self {
        Self {
            provider: shape.provider.clone(),
            resource,
            region: shape.region.clone(),
            spot: shape.spot,
        }
    }

    pub(crate) fn whole(shape: &Shape) -> Self {
        Self::new(
            shape,
            Resource::Machine(shape.machine.clone(), shape.gpu.clone(), shape.gpus),
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rate {
    /// The hours of use from which each price holds, in order.
    pub(crate) tiers: Vec<[f64; 2]>,
    pub(crate) origin: PriceOrigin,
    /// 0 if it is built in, and else the number of its file.
    pub(crate) edition: usize,
}

impl Rate {
    pub(crate) fn flat(usd: f64, origin: PriceOrigin) -> Self {
        Self {
            tiers: vec![[0.0, usd]],
            origin,
            edition: 0,
        }
    }

    /// The first price that is paid. A free allowance is soon used up.
    pub(crate) fn listed(&self) -> Option<f64> {
        self.tiers
            .iter()
            .map(|[_, usd]| *usd)
            .find(|&usd| usd > 0.0)
    }

    /// Each tier's price is paid for the hours that fall in it.
    pub(crate) fn between(&self, used: f64, more: f64) -> f64 {
        let ends = self
            .tiers
            .iter()
            .skip(1)
            .map(|[start, _]| *start)
            .chain([f64::INFINITY]);
        let paid = |(&[start, usd], end): (&[f64; 2], f64)| {
            usd * ((end - used).min(more) - (start - used).max(0.0)).max(0.0)
        };
        self.tiers.iter().zip(ends).map(paid).sum()
    }
}
