//! What can be wrong with a user's CSV file of carbon intensities.

use std::io;

use jiff::Timestamp;

/// Each message completes the sentence "SETTING is PATH, but ...". A `u64` is a line number.
#[derive(Debug, thiserror::Error)]
pub(super) enum FileError {
    #[error("it cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("it is not valid CSV: {0}")]
    Csv(#[from] csv::Error),
    #[error("it is over the limit of 32 MiB or 500,000 rows: keep only the dates of the run")]
    TooLarge,
    #[error(
        "it has no header that names a starting time and an intensity, as `timestamp,g_co2e_per_kwh` does"
    )]
    NoHeader,
    #[error("more than one of its columns could be the intensity: keep one of {0:?}")]
    SeveralColumns(Vec<String>),
    #[error("the unit of its column {0:?} is unclear: name one such as g/kWh, kg/MWh or lb/MWh")]
    Unit(String),
    #[error(
        "line {0} has the unit {1:?}, which is unclear or not the header's: name one such as g/kWh"
    )]
    RowUnit(u64, String),
    #[error(
        "a line above its header names a unit: put it in the header, as in `intensity (lb/MWh)`"
    )]
    UnitInTitle,
    #[error(
        "its times are in a local zone: give their offset, as in `Time (UTC+1)` or 14:00+01:00"
    )]
    Zone,
    #[error("line {0} has {1:?} for a time: write it as 2026-03-01T14:00Z")]
    Time(u64, String),
    #[error("line {0} has {1:?}, whose day and month could be either way round: write 2026-03-01")]
    DayOrMonth(u64, String),
    #[error("line {0} has {1:?} for an intensity, which must be from 0 to 5000 g per kWh")]
    Value(u64, String),
    #[error("line {0} has {1:?}, whose comma could mark decimals or thousands: write a point")]
    Comma(u64, String),
    #[error("line {0} has more cells than the header: put a number with a comma in quotes")]
    ExtraCells(u64),
    #[error(
        "it has two intensities for {0}: keep the rows of one grid zone only, and give local times their offset"
    )]
    DuplicateTime(Timestamp),
    #[error("it has no rows")]
    Empty,
    #[error("none of its rows, from {first} to {last}, covers the run's start at {started:.0}")]
    StartNotCovered {
        first: Timestamp,
        last: Timestamp,
        started: Timestamp,
    },
}
