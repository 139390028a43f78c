//! Knows what machines cost: the built-in list prices, users' price files, and the names of cloud
//! machines. A live run looks up its tariff here, and the program ranks machines with it.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod catalog;
mod machines;
mod quote;
mod rate;
mod replies;
mod shape;
mod skus;
mod table;
mod tariff;
mod unit;

pub use catalog::Prices;
pub use quote::{Quote, Usage};
pub use replies::{Replies, Whole};
pub use shape::{Shape, gpu_name, provider_name, region_name};
pub use tariff::{A_PRICE, Terms, dollars};

#[cfg(test)]
mod tests;
