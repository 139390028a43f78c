//! A memory cap as users write it: a size, or a percentage.

use std::str::FromStr;

use bytesize::ByteSize;
use candle_meter_input::{Error, excerpt, invalid};

/// The most memory that a step may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    /// An absolute size.
    Bytes(u64),
    /// A percentage of the peak with nothing recomputed.
    Percent(f64),
}

impl Cap {
    /// The cap in bytes, rounded down. `baseline_bytes` is the peak with nothing recomputed.
    pub fn bytes(self, baseline_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (baseline_bytes as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Cap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let cap = match text.strip_suffix('%') {
            Some(percent) => {
                let percent = percent.trim().parse().ok();
                percent
                    .filter(|percent| (1e-9..=1e6).contains(percent))
                    .map(Self::Percent)
            }
            // A bare `0.6` is surely meant as a share and not as bytes, so refuse it.
            None if text.parse::<f64>().is_ok_and(|bytes| bytes.fract() != 0.0) => None,
            None => text.parse().ok().map(|ByteSize(bytes)| Self::Bytes(bytes)),
        };
        cap.ok_or_else(|| {
            invalid!(
                "{:?} is not a size such as 8GiB or 500MB, nor a share such as 60%",
                excerpt(text)
            )
        })
    }
}
