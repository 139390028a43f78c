//! Linux's tree of RAPL zones, and one set of them that counts nothing twice.
//!
//! `psys` contains the packages, and a package its `core` and `uncore`. `dram` is apart from its
//! package. The `mmio` zones are a second way to the same counters.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Two views of one counter differ only by what it gained between the two reads.
const MIRROR_WITHIN_UJ: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Powercap {
    pub(super) packages: Vec<Zone>,
    pub(super) dram: Vec<Zone>,
    pub(super) platform: Vec<Zone>,
    /// A counter that is there, and that this process may not read.
    pub(super) unreadable: Option<PathBuf>,
    /// The packages' thermal design power, which anyone may read.
    pub(super) tdp_w: Option<f64>,
}

pub(super) struct Zone {
    pub(super) name: String,
    /// Where its counter wraps.
    pub(super) range_uj: Option<u64>,
    folder: PathBuf,
}

impl Zone {
    fn open(folder: PathBuf) -> Option<Self> {
        Some(Self {
            name: fs::read_to_string(folder.join("name"))
                .ok()?
                .trim()
                .to_owned(),
            range_uj: number(&folder.join("max_energy_range_uj")),
            folder,
        })
    }

    pub(super) fn energy_uj(&self) -> Option<u64> {
        number(&self.counter())
    }

    /// A file of the zone that anyone may open.
    pub(super) fn name_file(&self) -> PathBuf {
        self.folder.join("name")
    }

    fn counter(&self) -> PathBuf {
        self.folder.join("energy_uj")
    }

    /// `package-0` of `package-0-die-1`.
    fn socket(&self) -> &str {
        self.name.split("-die-").next().unwrap_or(&self.name)
    }

    /// The dies of some AMD processors all show their socket's counter.
    fn mirrors(&self, other: &Self) -> bool {
        let counters = || self.energy_uj().zip(other.energy_uj());
        self.socket() == other.socket()
            && counters().is_some_and(|(a, b)| a.abs_diff(b) <= MIRROR_WITHIN_UJ)
    }
}

impl Powercap {
    pub(super) fn scan(root: &Path) -> Self {
        let mut zones = zones_of(root, "intel-rapl:");
        if zones.is_empty() {
            zones = zones_of(root, "intel-rapl-mmio:");
        }
        let (mut found, mut tdps_uw) = (Self::default(), BTreeMap::new());
        for zone in zones {
            match &*zone.name {
                "psys" => found.platform.push(zone),
                "dram" => found.dram.push(zone),
                name if name.starts_with("package-") => {
                    let tdp_uw = number(&zone.folder.join("constraint_0_max_power_uw"));
                    tdps_uw.insert(zone.socket().to_owned(), tdp_uw.filter(|&tdp| tdp > 0));
                    if !found.packages.iter().any(|kept| kept.mirrors(&zone)) {
                        found.packages.push(zone);
                    }
                }
                _ => {}
            }
        }
        let tdps_w = tdps_uw
            .into_values()
            .map(|tdp_uw| Some(tdp_uw? as f64 / 1e6));
        found.tdp_w = tdps_w.sum::<Option<f64>>().filter(|&tdp_w| tdp_w > 0.0);

        // One socket of two must not pass for the whole machine.
        for set in [&mut found.packages, &mut found.dram, &mut found.platform] {
            if let Some(zone) = set.iter().find(|zone| zone.energy_uj().is_none()) {
                found.unreadable.get_or_insert(zone.counter());
                set.clear();
            }
        }
        found
    }

    /// Leaves out counters that have not moved since the boot, as in some virtual machines.
    pub(super) fn drop_unused(&mut self) {
        for set in [&mut self.packages, &mut self.dram, &mut self.platform] {
            if set.iter().all(|zone| zone.energy_uj() == Some(0)) {
                set.clear();
            }
        }
    }
}

/// The class folder links to every zone, at any depth.
fn zones_of(root: &Path, prefix: &str) -> Vec<Zone> {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut folders: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    folders.sort();
    folders.into_iter().filter_map(Zone::open).collect()
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}
