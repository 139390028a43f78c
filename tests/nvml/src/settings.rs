//! A card's power limit and clock lock. As on a real one, they are shared between processes and outlive them.

use std::fs;
use std::io::Write;
use std::path::Path;

use crate::Status;

/// Names the file that holds the settings. With it set, the machine has one card, which has no
/// energy counter.
pub const SETTINGS: &str = "SIMULATED_NVML_SETTINGS";
/// The watts that the card would draw for this process with no limit.
pub const DEMAND: &str = "SIMULATED_NVML_DEMAND_W";
/// If it is set, there is a second card after that one, and only the second takes settings.
pub const TWO_CARDS: &str = "SIMULATED_NVML_TWO_CARDS";
/// If it is set, this process may not change the settings.
pub const UNPRIVILEGED: &str = "SIMULATED_NVML_UNPRIVILEGED";

/// What a card is set to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Its power limit.
    pub limit_mw: u32,
    /// Its locked clock, or 0.
    pub clock_mhz: u32,
}

impl Settings {
    /// Every state that the card in this file has been set to, in order.
    pub fn history(file: &Path) -> Vec<Self> {
        let parse = |line: &str| {
            let (limit, clock) = line.split_once(' ')?;
            Some(Self {
                limit_mw: limit.parse().ok()?,
                clock_mhz: clock.parse().ok()?,
            })
        };
        fs::read_to_string(file)
            .unwrap_or_default()
            .lines()
            .filter_map(parse)
            .collect()
    }

    /// Those of this process's card.
    pub fn now() -> Self {
        let last = std::env::var_os(SETTINGS).and_then(|file| Self::history(file.as_ref()).pop());
        last.unwrap_or(Self {
            limit_mw: 400_000,
            clock_mhz: 0,
        })
    }

    pub(crate) fn apply(self) -> Result<(), Status> {
        let file = std::env::var_os(SETTINGS).filter(|_| std::env::var_os(UNPRIVILEGED).is_none());
        let file = fs::File::options()
            .create(true)
            .append(true)
            .open(file.ok_or(Status::NoPermission)?);
        let line = format!("{} {}\n", self.limit_mw, self.clock_mhz);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .or(Err(Status::NoPermission))
    }
}
