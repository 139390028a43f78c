//! Finds the RAPL zones in Linux's powercap tree, and groups them so that no energy counts twice.
//!
//! `psys` includes the packages, and a package includes its `core` and `uncore` but not its `dram`.
//! The `mmio` zones are a second interface to the same counters.

use std::fs;
use std::path::{Path, PathBuf};

use candle_meter_record::sort;

/// Two zones that show the same counter differ only by its increase between the two reads.
const SAME_COUNTER_TOLERANCE_UJ: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Powercap {
    pub(super) packages: Vec<Zone>,
    pub(super) dram: Vec<Zone>,
    pub(super) platform: Vec<Zone>,
    /// A counter that exists, but that this process may not read.
    pub(super) unreadable: Option<PathBuf>,
    /// The packages' total thermal design power, which every user may read.
    pub(super) tdp_w: Option<f64>,
}

pub(super) struct Zone {
    pub(super) name: String,
    /// The value at which the zone's counter wraps around.
    pub(super) range_uj: Option<u64>,
    folder: PathBuf,
}

impl Zone {
    fn open(folder: PathBuf) -> Option<Self> {
        let name = fs::read_to_string(folder.join("name")).ok()?;
        Some(Self {
            name: name.trim().to_owned(),
            range_uj: read_number(&folder.join("max_energy_range_uj")),
            folder,
        })
    }

    pub(super) fn energy_uj(&self) -> Option<u64> {
        read_number(&self.counter())
    }

    /// A file of the zone that every user may open.
    pub(super) fn name_file(&self) -> PathBuf {
        self.folder.join("name")
    }

    fn counter(&self) -> PathBuf {
        self.folder.join("energy_uj")
    }

    /// The zone's socket, such as `package-0` for `package-0-die-1`.
    fn socket(&self) -> &str {
        self.name.split("-die-").next().unwrap_or(&self.name)
    }

    /// Whether two zones show one counter, as the dies of a socket do on some AMD processors.
    fn has_same_counter(&self, other: &Self) -> bool {
        let counters = || self.energy_uj().zip(other.energy_uj());
        self.socket() == other.socket()
            && counters().is_some_and(|(a, b)| a.abs_diff(b) <= SAME_COUNTER_TOLERANCE_UJ)
    }
}

impl Powercap {
    pub(super) fn scan(root: &Path) -> Self {
        let mut zones = zones_of(root, "intel-rapl:");
        if zones.is_empty() {
            zones = zones_of(root, "intel-rapl-mmio:");
        }
        let mut found = Self::default();
        let mut socket_tdps_uw = Vec::<(String, Option<u64>)>::new();
        for zone in zones {
            match &*zone.name {
                "psys" => found.platform.push(zone),
                "dram" => found.dram.push(zone),
                name if name.starts_with("package-") => {
                    let tdp_uw = read_number(&zone.folder.join("constraint_0_max_power_uw"));
                    // Each die of a socket reports the whole socket's TDP.
                    socket_tdps_uw.retain(|(socket, _)| socket != zone.socket());
                    socket_tdps_uw.push((zone.socket().to_owned(), tdp_uw.filter(|&tdp| tdp > 0)));
                    if !found
                        .packages
                        .iter()
                        .any(|kept| kept.has_same_counter(&zone))
                    {
                        found.packages.push(zone);
                    }
                }
                _ => {}
            }
        }
        let tdps_w = socket_tdps_uw
            .into_iter()
            .map(|(_, tdp_uw)| Some(tdp_uw? as f64 / 1e6));
        found.tdp_w = tdps_w.sum::<Option<f64>>().filter(|&tdp_w| tdp_w > 0.0);

        // If one zone is unreadable, the rest must not be reported as the whole machine.
        for set in [&mut found.packages, &mut found.dram, &mut found.platform] {
            if let Some(zone) = set.iter().find(|zone| zone.energy_uj().is_none()) {
                found.unreadable.get_or_insert(zone.counter());
                set.clear();
            }
        }
        found
    }

    /// Drops counters that are still at zero, as they always are in some virtual machines.
    pub(super) fn drop_unused(&mut self) {
        for set in [&mut self.packages, &mut self.dram, &mut self.platform] {
            if set.iter().all(|zone| zone.energy_uj() == Some(0)) {
                set.clear();
            }
        }
    }
}

/// The zones whose folder starts with `prefix`, in order. `root` links to every zone, nested or
/// not.
fn zones_of(root: &Path, prefix: &str) -> Vec<Zone> {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    sort::by(&mut folders, Ord::cmp);
    folders.into_iter().filter_map(Zone::open).collect()
}

fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}
