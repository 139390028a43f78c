use std::collections::{BTreeMap, BTreeSet};

use candle_meter_record::PriceOrigin;

use crate::rate::{Item, Rate};

/// The price of a machine or a disk, in the parts that are billed.
pub struct Quote<'a>(pub(crate) Vec<(&'a Item, &'a Rate, f64)>);

/// How much of each thing has been billed, which decides its tier.
#[derive(Default)]
pub struct Usage(BTreeMap<Item, f64>);

impl Quote<'_> {
    /// In the first tier that is not free.
    pub fn usd_per_hour(&self) -> f64 {
        self.0
            .iter()
            .map(|(_, rate, count)| count * rate.listed().unwrap_or(0.0))
            .sum()
    }

    /// It is as old as its oldest part, and inferred if any is.
    pub fn origin(&self) -> PriceOrigin {
        let origins = || self.0.iter().map(|(_, rate, _)| &rate.origin);
        let sources: Vec<_> = origins()
            .map(|it| &*it.source)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let mut origin = PriceOrigin::new(
            sources.join(" and "),
            origins().map(|it| it.as_of.clone()).min().flatten(),
        );
        origin.inferred = origins().any(|it| it.inferred);
        origin
    }

    /// The price of so many more hours.
    pub fn charge(&self, hours: f64, usage: &mut Usage) -> f64 {
        let charge = |&(item, rate, count): &(&Item, &Rate, f64)| {
            let used = usage.0.entry(item.clone()).or_default();
            let usd = rate.between(*used, count * hours);
            *used += count * hours;
            usd
        };
        self.0.iter().map(charge).sum()
    }

    /// Whether any of it is from a user's file.
    pub fn is_from_a_file(&self) -> bool {
        self.edition() > 0
    }

    pub(crate) fn edition(&self) -> usize {
        self.0
            .iter()
            .map(|(_, rate, _)| rate.edition)
            .max()
            .unwrap_or(0)
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}
