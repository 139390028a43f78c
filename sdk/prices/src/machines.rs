//! The built-in tables of cloud machines: their cores, memory and GPUs, and the prices of those
//! that are sold whole. `data/README.md` describes the files.
//!
//! The tables are read as plain JSON values, because typed deserializers for them would be compiled
//! in every user's release build.

use std::sync::LazyLock;

use candle_meter_record::PriceOrigin;
use serde_json::Value;

use crate::names::gpu_name;
use crate::rate::{Item, Rate, Rates, Resource};
use crate::shape::Shape;

/// `[{provider, as_of, source, machines: {NAME: {gpu, gpus, card, on_demand, spot}}}]`, where the
/// last two map a region to a price.
static CLOUDS: LazyLock<Value> = LazyLock::new(|| parse(include_str!("../data/machines.json")));
/// `{NAME: {cores, ram_gib, takes: {GPU: [COUNT]}}}`.
static GOOGLE: LazyLock<Value> = LazyLock::new(|| parse(include_str!("../data/google.json")));

// From Compute Engine's documentation.
const N1_CORES: &[u8] = &[1, 2, 4, 8, 16, 32, 64, 96];
const N2_CORES: &[u8] = &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 224];
/// The most cores that an N1 machine may have with 1, 2, 4 and 8 of each GPU.
const N1_MAX_CORES: [(&str, &[u8]); 5] = [
    ("K80", &[8, 16, 32, 64]),
    ("P4", &[24, 48, 96]),
    ("P100", &[16, 32, 96]),
    ("T4", &[48, 48, 96]),
    ("V100", &[12, 24, 48, 96]),
];

/// The built-in prices of whole machines.
pub(crate) fn built_in_rates() -> Rates {
    let mut rates = Rates::new();
    for cloud in elements(&CLOUDS) {
        let as_of = text(&cloud["as_of"]).to_owned();
        let origin = PriceOrigin::new(text(&cloud["source"]), Some(as_of));
        for (name, machine) in fields(&cloud["machines"]) {
            for (terms, spot) in [("on_demand", false), ("spot", true)] {
                for (region, usd) in fields(&machine[terms]) {
                    let shape = Shape {
                        gpu: Some(gpu_name(text(&machine["gpu"]))),
                        gpus: count(&machine["gpus"]),
                        spot,
                        ..Shape::new(text(&cloud["provider"]), name, region)
                    };
                    let rate = Rate::flat(usd.as_f64().unwrap_or_default(), origin.clone());
                    rates.insert(Item::new(&shape, Resource::whole(&shape)), rate);
                }
            }
        }
    }
    rates
}

/// A machine's entry in [`CLOUDS`].
fn find_machine(provider: &str, machine: &str) -> Option<&'static Value> {
    let cloud = elements(&CLOUDS).find(|cloud| cloud["provider"] == provider)?;
    let found = fields(&cloud["machines"]).find(|(name, _)| name.eq_ignore_ascii_case(machine));
    found.map(|(_, entry)| entry)
}

/// The cloud that has a machine of this name.
pub(crate) fn provider_of(machine: &str) -> Option<&'static str> {
    if google_machine_size(machine).is_some() {
        return Some("gcp");
    }
    let mut others = ["aws", "azure"].into_iter();
    others.find(|provider| find_machine(provider, machine).is_some())
}

/// The cores and the GiB of memory of a Google machine.
pub(crate) fn google_machine_size(machine: &str) -> Option<[f64; 2]> {
    if let Some(host) = GOOGLE.get(machine) {
        return Some([host["cores"].as_f64()?, host["ram_gib"].as_f64()?]);
    }
    let (series, cores) = machine.rsplit_once('-')?;
    let (gib_per_core, sizes): (f64, &[u8]) = match series {
        "n1-standard" => (3.75, N1_CORES),
        "n1-highmem" => (6.5, &N1_CORES[1..]),
        "n1-highcpu" => (0.9, &N1_CORES[1..]),
        "n2-standard" => (4.0, &N2_CORES[..10]),
        "n2-highmem" => (8.0, &N2_CORES[..10]),
        "n2-highcpu" => (1.0, &N2_CORES[..9]),
        "n2d-standard" => (4.0, N2_CORES),
        "n2d-highmem" => (8.0, &N2_CORES[..9]),
        "n2d-highcpu" => (1.0, N2_CORES),
        "e2-standard" => (4.0, &N2_CORES[..5]),
        "e2-highmem" => (8.0, &N2_CORES[..4]),
        "e2-highcpu" => (1.0, &N2_CORES[..5]),
        "c2-standard" => (4.0, &[4, 8, 16, 30, 60]),
        _ => return None,
    };
    let cores: u8 = cores.parse().ok().filter(|cores| sizes.contains(cores))?;
    Some([cores.into(), f64::from(cores) * gib_per_core])
}

/// Every combination of machine, GPU and number of GPUs that Google offers.
pub fn google_gpu_options() -> Vec<(&'static str, String, u32)> {
    let mut options = Vec::new();
    for (machine, host) in fields(&GOOGLE) {
        for (gpu, counts) in fields(&host["takes"]) {
            for gpus in elements(counts) {
                options.push((&**machine, gpu_name(gpu), count(gpus)));
            }
        }
    }
    options
}

impl Shape {
    /// Replaces its GPUs by the machine's own, if the machine always comes with the same ones.
    pub fn with_fixed_gpus(mut self) -> Self {
        let fixed = self.fixed_google_gpus().or_else(|| {
            let machine = find_machine(&self.provider, &self.machine)?;
            Some((text(&machine["gpu"]), count(&machine["gpus"])))
        });
        if let Some((gpu, gpus)) = fixed {
            (self.gpu, self.gpus) = (Some(gpu_name(gpu)), gpus);
        }
        self
    }

    /// A Google machine that takes only one kind of GPU always comes with it.
    fn fixed_google_gpus(&self) -> Option<(&'static str, u32)> {
        let mut takes = fields(&GOOGLE[&self.machine]["takes"]);
        let (gpu, counts) = takes.next()?;
        (self.is_google() && takes.next().is_none()).then(|| (&**gpu, count(&counts[0])))
    }

    /// Whether it is a Google machine whose cores and memory are known, and can be priced
    /// separately.
    pub fn has_known_parts(&self) -> bool {
        self.is_google() && google_machine_size(&self.machine).is_some()
    }

    /// How many of its GPU can be attached to its machine. `None` unless it is a Google machine
    /// without fixed GPUs.
    pub(crate) fn attachable_gpu_counts(&self) -> Option<Vec<u32>> {
        if !self.is_google() || self.fixed_google_gpus().is_some() {
            return None;
        }
        let [cores, _] = google_machine_size(&self.machine)?;
        let counts = N1_MAX_CORES
            .iter()
            .filter(|(gpu, _)| self.machine.starts_with("n1-") && self.gpu.as_deref() == Some(gpu))
            .flat_map(|(_, max_cores)| max_cores.iter().zip([1, 2, 4, 8]))
            .filter_map(|(&max_cores, gpus)| (cores <= f64::from(max_cores)).then_some(gpus));
        Some(counts.collect())
    }

    /// The name of its GPU in the table of spec sheets, which tells apart variants that the clouds
    /// sell under one name.
    pub fn spec_sheet_name(&self) -> Option<&str> {
        let machine = find_machine(&self.provider, &self.machine);
        let listed = machine.and_then(|machine| machine["card"].as_str());
        listed.or(match self.gpu.as_deref()? {
            "V100" if self.is_google() || self.provider == "aws" => Some("V100-SXM2"),
            "H100-MEGA" => Some("H100"),
            gpu => Some(gpu),
        })
    }
}

fn parse(json: &str) -> Value {
    json.parse().unwrap_or_default()
}

fn elements(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count(value: &Value) -> u32 {
    value.as_u64().unwrap_or_default() as u32
}
