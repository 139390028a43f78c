//! What the clouds' machines are made of, and the built-in prices of whole ones.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use candle_meter_record::PriceOrigin;
use serde::Deserialize;

use crate::Shape;
use crate::shape::gpu_name;

static CLOUDS: LazyLock<Vec<Cloud>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../data/machines.json")).unwrap_or_default()
});
static GOOGLES: LazyLock<BTreeMap<String, Host>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/google.json")).unwrap_or_default());

// From Compute Engine's documentation.
const N1_CORES: &[u8] = &[1, 2, 4, 8, 16, 32, 64, 96];
const N2_CORES: &[u8] = &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 224];
/// The most cores that an N1 machine may have beside 1, 2, 4 and 8 of each GPU.
const N1_GPUS: [(&str, &[u8]); 5] = [
    ("K80", &[8, 16, 32, 64]),
    ("P4", &[24, 48, 96]),
    ("P100", &[16, 32, 96]),
    ("T4", &[48, 48, 96]),
    ("V100", &[12, 24, 48, 96]),
];

#[derive(Deserialize)]
struct Cloud {
    provider: String,
    as_of: String,
    source: String,
    machines: BTreeMap<String, Machine>,
}

/// One that always comes with the same GPUs.
#[derive(Deserialize)]
struct Machine {
    gpu: String,
    gpus: u32,
    /// The spec sheet, where the GPU's name would find another.
    card: Option<String>,
    #[serde(default)]
    on_demand: BTreeMap<String, f64>,
    #[serde(default)]
    spot: BTreeMap<String, f64>,
}

#[derive(Deserialize)]
struct Host {
    cores: f64,
    ram_gib: f64,
    /// The counts in which it takes each GPU.
    takes: BTreeMap<String, Vec<u32>>,
}

pub(crate) fn built_in_prices() -> impl Iterator<Item = (Shape, f64, PriceOrigin)> {
    CLOUDS.iter().flat_map(|cloud| {
        cloud.machines.iter().flat_map(move |(name, machine)| {
            let terms = [(false, &machine.on_demand), (true, &machine.spot)];
            terms.into_iter().flat_map(move |(spot, prices)| {
                prices.iter().map(move |(region, &usd)| {
                    let (gpu, gpus) = (Some(gpu_name(&machine.gpu)), machine.gpus);
                    let shape = Shape {
                        gpu,
                        gpus,
                        spot,
                        ..Shape::new(&cloud.provider, name, region)
                    };
                    (
                        shape,
                        usd,
                        PriceOrigin::new(&*cloud.source, Some(cloud.as_of.clone())),
                    )
                })
            })
        })
    })
}

fn listed(provider: &str, machine: &str) -> Option<&'static Machine> {
    let cloud = CLOUDS.iter().find(|cloud| cloud.provider == provider)?;
    let found = cloud
        .machines
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(machine));
    found.map(|(_, machine)| machine)
}

/// The cloud that has a machine of this name.
pub(crate) fn provider_of(machine: &str) -> Option<&'static str> {
    let google = size_of(machine).map(|_| "gcp");
    google.or_else(|| {
        ["aws", "azure"]
            .into_iter()
            .find(|it| listed(it, machine).is_some())
    })
}

/// The cores and GiB of one of Google's.
pub(crate) fn size_of(machine: &str) -> Option<[f64; 2]> {
    if let Some(host) = GOOGLES.get(machine) {
        return Some([host.cores, host.ram_gib]);
    }
    let [family, sort, cores] = machine.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (gib_per_core, sizes): (f64, &[u8]) = match (family, sort) {
        ("n1", "standard") => (3.75, N1_CORES),
        ("n1", "highmem") => (6.5, &N1_CORES[1..]),
        ("n1", "highcpu") => (0.9, &N1_CORES[1..]),
        ("n2", "standard") => (4.0, &N2_CORES[..10]),
        ("n2", "highmem") => (8.0, &N2_CORES[..10]),
        ("n2", "highcpu") => (1.0, &N2_CORES[..9]),
        ("n2d", "standard") => (4.0, N2_CORES),
        ("n2d", "highmem") => (8.0, &N2_CORES[..9]),
        ("n2d", "highcpu") => (1.0, N2_CORES),
        ("e2", "standard") => (4.0, &N2_CORES[..5]),
        ("e2", "highmem") => (8.0, &N2_CORES[..4]),
        ("e2", "highcpu") => (1.0, &N2_CORES[..5]),
        ("c2", "standard") => (4.0, &[4, 8, 16, 30, 60]),
        _ => return None,
    };
    let cores = f64::from(
        cores
            .parse()
            .ok()
            .filter(|cores: &u8| sizes.contains(cores))?,
    );
    Some([cores, cores * gib_per_core])
}

/// Every machine of Google's with each GPU and count that it takes.
pub(crate) fn pairings() -> impl Iterator<Item = (&'static str, String, u32)> {
    GOOGLES.iter().flat_map(|(name, host)| {
        let counts = move |(gpu, counts): (&'static String, &'static Vec<u32>)| {
            counts
                .iter()
                .map(move |&count| (&**name, gpu_name(gpu), count))
        };
        host.takes.iter().flat_map(counts)
    })
}

impl Shape {
    /// With the GPUs that its machine always has, whatever it says.
    pub fn with_own_gpus(mut self) -> Self {
        let host = GOOGLES
            .get(&self.machine)
            .filter(|host| self.is_googles() && host.takes.len() == 1);
        let of_host = host.and_then(|host| {
            host.takes
                .iter()
                .find_map(|(gpu, counts)| Some((gpu, *counts.first()?)))
        });
        let of_cloud = || listed(&self.provider, &self.machine).map(|it| (&it.gpu, it.gpus));
        if let Some((gpu, gpus)) = of_host.or_else(of_cloud) {
            (self.gpu, self.gpus) = (Some(gpu_name(gpu)), gpus);
        }
        self
    }

    /// How many of its GPU its machine can have, if it is one of Google's that has none of its own.
    pub(crate) fn possible_gpu_counts(&self) -> Option<Vec<u32>> {
        let has_own = GOOGLES
            .get(&self.machine)
            .is_some_and(|host| host.takes.len() == 1);
        let [cores, _] = size_of(&self.machine).filter(|_| self.is_googles() && !has_own)?;
        let limits = (N1_GPUS.iter())
            .filter(|(gpu, _)| self.machine.starts_with("n1-") && self.gpu.as_deref() == Some(gpu))
            .flat_map(|(_, most_cores)| most_cores.iter().zip([1, 2, 4, 8]));
        Some(
            limits
                .filter(|(most, _)| cores <= f64::from(**most))
                .map(|(_, count)| count)
                .collect(),
        )
    }

    /// Whether its cloud takes that many of that GPU on that machine.
    pub(crate) fn is_allowed(&self) -> bool {
        let takes = |host: &Host| {
            let own = host
                .takes
                .iter()
                .find(|(gpu, _)| Some(gpu_name(gpu)) == self.gpu);
            own.is_some_and(|(_, counts)| counts.contains(&self.gpus))
        };
        match GOOGLES.get(&self.machine) {
            _ if !self.is_googles() => true,
            Some(host) => takes(host),
            None => size_of(&self.machine).is_none(),
        }
    }

    /// The name of its GPU's spec sheet.
    pub fn card(&self) -> Option<&str> {
        let own = listed(&self.provider, &self.machine).and_then(|machine| machine.card.as_deref());
        own.or(match self.gpu.as_deref()? {
            "V100" if self.is_googles() || self.provider == "aws" => Some("V100-SXM2"),
            "H100-MEGA" => Some("H100"),
            gpu => Some(gpu),
        })
    }
}
