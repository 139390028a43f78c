//! [`Quote`], the result of a price lookup: the rates that apply to a machine or a disk, and where
//! they come from.

use candle_meter_record::PriceOrigin;

use crate::names::sorted_unique;
use crate::rate::{Item, Rate};

/// The price of a machine or a disk.
pub struct Quote<'a> {
    /// The items that are billed separately.
    pub parts: Vec<QuotePart<'a>>,
}

/// One billed item of a [`Quote`].
pub struct QuotePart<'a> {
    /// What is billed.
    pub item: &'a Item,
    /// The price of one unit.
    pub rate: &'a Rate,
    /// The number of units, such as cores or GiB.
    pub count: f64,
}

impl Quote<'_> {
    /// The hourly price, with each part in its first tier that is not free.
    pub fn usd_per_hour(&self) -> f64 {
        let usd = |part: &QuotePart<'_>| part.count * part.rate.list_price().unwrap_or(0.0);
        self.parts.iter().map(usd).sum()
    }

    /// The sources of all parts, and the date of the oldest. It is inferred if any part is.
    pub fn origin(&self) -> PriceOrigin {
        let origins = || self.parts.iter().map(|part| &part.rate.origin);
        let sources = sorted_unique(origins().map(|origin| origin.source.clone()).collect());
        let oldest = origins().map(|origin| origin.as_of.clone()).min();
        let mut combined = PriceOrigin::new(sources.join(" and "), oldest.flatten());
        combined.inferred = origins().any(|origin| origin.inferred);
        combined
    }

    /// Whether any part is from a user's file.
    pub fn is_from_file(&self) -> bool {
        self.file_number() > 0
    }

    /// The latest [`Rate::file_number`] among its parts.
    pub(crate) fn file_number(&self) -> usize {
        let numbers = self.parts.iter().map(|part| part.rate.file_number);
        numbers.max().unwrap_or(0)
    }

    pub(crate) fn plus(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        self
    }
}
