//! Knows what machines cost: the built-in list prices, users' price files, and the names of cloud
//! machines. A live run looks up its tariff here, and the program ranks machines with it.
//!
//! Every user compiles this crate in release mode. So what only the program needs is elsewhere: the
//! list of offers in `candle-meter-predict`, and tiered billing in `candle-meter-formats`.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod catalog;
mod dates;
mod google_json;
mod lookup;
mod machines;
mod names;
mod pagination;
mod price_list;
mod quote;
mod rate;
mod shape;
mod skus;
mod tariff;
mod unit;

pub use catalog::Prices;
pub use google_json::{Int64, MAX_FILE_MIB, parse_messages};
pub use machines::google_gpu_options;
pub use names::{gpu_name, provider_name, region_name};
pub use pagination::Pagination;
pub use quote::{Quote, QuotePart};
pub use rate::{Item, Rate, Resource};
pub use shape::Shape;
pub use tariff::{PRICE_FORMAT, PriceSettings, dollars};

#[cfg(test)]
mod tests;
