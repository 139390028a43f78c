//! The table of known GPUs, built in or from a user's file, and the lookup of a GPU by name.

use std::path::Path;
use std::sync::LazyLock;

use candle_meter_input::{Error, Row, Sheet, gpu_key, in_file, invalid, require, unknown};
use serde::{Deserialize, Serialize};

use super::{CPU, Device};
use crate::quantile;

const MAX_ADDED: usize = 1000;
/// The voltage falls with the clock, so the clock falls less than the power. This fits the P4, T4, L4 and A100.
const THROTTLING_EXPONENT: f64 = 0.85;
static BUILT_IN: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let sheet = Sheet::parse(include_str!("../../data/gpus.csv"), is_header);
    let devices = |sheet: Sheet| sheet.each(Device::of_row).ok();
    sheet.ok().flatten().and_then(devices).unwrap_or_default()
});

impl Device {
    /// By how much its power limit slows matrix products. A GPU's architecture sets the energy of a FLOP,
    /// and its typical card has just the power for its boost clock. A card with less must lower its clock.
    pub fn throttling(&self) -> f64 {
        let per_watt = |gpu: &Self| Some(gpu.fp32_tflops / gpu.tdp_w?);
        let peers = BUILT_IN
            .iter()
            .filter(|gpu| gpu.capability == self.capability);
        let typical = quantile(peers.filter_map(per_watt).collect(), 0.5);
        per_watt(self).zip(typical).map_or(1.0, |(own, typical)| {
            (own / typical).max(1.0).powf(THROTTLING_EXPONENT)
        })
    }

    fn of_row(row: &Row<'_>) -> Result<Self, Error> {
        let needed = |column| {
            row.positive(column)?
                .ok_or_else(|| invalid!("it has no {column}"))
        };
        let (name, sms) = (row.required("gpu")?.to_owned(), needed("sms")?);
        require!(
            !gpu_key(&name).is_empty() && gpu_key(&name) != CPU,
            "{name:?} cannot be a GPU's name"
        );
        let aliases = row
            .text("aliases")
            .into_iter()
            .flat_map(|list| list.split('|'));
        Ok(Self {
            name,
            aliases: aliases.map(String::from).collect(),
            capability: row.positive("capability")?,
            sms,
            fp32_tflops: needed("fp32_tflops")?,
            fp64_tflops: row.positive("fp64_tflops")?,
            tf32_tflops: row.positive("tf32_tflops")?,
            fp16_tensor_tflops: row.positive("fp16_tensor_tflops")?,
            mem_gb: row.positive("mem_gb")?,
            usable_mib: row.positive("usable_mib")?,
            bw_gbs: needed("bw_gbs")?,
            l2_mb: needed("l2_mb")?,
            tdp_w: Some(needed("tdp_w")?),
        })
    }

    fn keys(&self) -> impl Iterator<Item = String> {
        std::iter::once(&self.name)
            .chain(&self.aliases)
            .map(|name| gpu_key(name))
    }
}

/// The known GPUs: those that a user has added, and then the built-in ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Gpus(Vec<Device>);

impl Gpus {
    /// Adds the GPUs of a CSV file, replacing any of the same names.
    pub fn add_file(&mut self, path: &Path) -> Result<(), Error> {
        in_file(path, || {
            let columns = "gpu, sms, fp32_tflops, bw_gbs, l2_mb and tdp_w";
            let added = Sheet::read(path, is_header, columns)?.each(Device::of_row)?;
            require!(
                added.len() <= MAX_ADDED,
                "it is over the limit of {MAX_ADDED} GPUs"
            );
            for mut device in added {
                // These two tell its architecture and its memory's ECC, and a user's file may lack them.
                if let Some(listed) = BUILT_IN
                    .iter()
                    .find(|listed| listed.name == device.name && listed.mem_gb == device.mem_gb)
                {
                    device.capability = device.capability.or(listed.capability);
                    device.usable_mib = device.usable_mib.or(listed.usable_mib);
                }
                self.0.retain(|known| known.name != device.name);
                self.0.insert(0, device);
            }
            Ok(())
        })
    }

    /// Adds the user's GPUs from `other`, except those whose names are already here.
    pub fn add_missing(&mut self, mut other: Self) {
        other
            .0
            .retain(|device| self.0.iter().all(|known| known.name != device.name));
        self.0.append(&mut other.0);
    }

    /// Every known GPU.
    pub fn all(&self) -> impl Iterator<Item = &Device> {
        self.0.iter().chain(&*BUILT_IN)
    }

    /// Finds a GPU by its name as a person or NVML writes it. `cpu` gives the CPU.
    pub fn find(&self, name: &str) -> Result<Device, Error> {
        let wanted = gpu_key(name);
        if wanted == CPU {
            return Ok(Device::cpu());
        }
        let has_key = |device: &Device, wanted: &str| device.keys().any(|key| key == wanted);
        // NVML appends the memory size even to the name of a GPU that comes in only one size.
        let has_key_with_size = |device: &&Device| {
            let size = device.mem_gb.map(|size| format!("{size}"));
            let unsized_key = size.and_then(|size| wanted.strip_suffix(&size));
            unsized_key.is_some_and(|wanted| has_key(device, wanted))
        };
        let exact = self.all().find(|device| has_key(device, &wanted));
        let found = exact.or_else(|| self.all().find(has_key_with_size));
        found.cloned().ok_or_else(|| {
            let known = self
                .all()
                .flat_map(|device| device.keys().map(|key| (&*device.name, key)));
            let advice = ". --gpus FILE.csv adds another";
            unknown("GPU", (name, &wanted), known, advice)
        })
    }
}

fn is_header(has: &dyn Fn(&str) -> bool) -> bool {
    has("gpu") && has("fp32_tflops")
}

#[cfg(test)]
mod tests {
    use candle_meter_record::GpuSpecs;

    use super::*;

    #[test]
    fn a_card_is_found_by_the_names_that_people_and_nvml_use() {
        for (names, expected) in [
            (
                "a100|NVIDIA A100-SXM4-40GB|nvidia-tesla-a100",
                "A100-SXM-40",
            ),
            ("NVIDIA A100 80GB PCIe|a100_pcie_80", "A100-PCIE-80"),
            ("A100-80GB|A100 80 GB|a100-80g", "A100-SXM-80"),
            ("H100|NVIDIA H100 80GB HBM3|H100 SXM5", "H100-SXM"),
            ("NVIDIA H100 PCIe", "H100-PCIE"),
            ("Tesla V100-SXM2-16GB", "V100-SXM2"),
            ("Tesla V100-PCIE-32GB", "V100-PCIE"),
            ("Tesla P100-PCIE-16GB", "P100"),
            ("Tesla T4|t4 16gb", "T4"),
            ("NVIDIA GeForce RTX 4090|4090|rtx4090", "RTX-4090"),
            ("GeForce RTX 3080 Ti|3080ti", "RTX-3080-Ti"),
            ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
            ("NVIDIA A10G", "A10G"),
            ("NVIDIA GB10", "GB10"),
            ("NVIDIA GB200", "GB200"),
            ("NVIDIA B300 SXM6 AC", "B300"),
            ("NVIDIA H20", "H20"),
            ("NVIDIA H800", "H800-SXM"),
            ("NVIDIA H800 PCIe", "H800-PCIE"),
            ("NVIDIA GH200 120GB|NVIDIA GH200 480GB", "GH200"),
            (
                "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
                "RTX-PRO-6000",
            ),
            (
                "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
                "RTX-PRO-6000-Max-Q",
            ),
            (
                "NVIDIA RTX PRO 6000 Blackwell Server Edition",
                "RTX-PRO-6000-Server",
            ),
            ("NVIDIA GeForce RTX 5060 Ti", "RTX-5060-Ti"),
            ("NVIDIA GeForce RTX 3060 Ti", "RTX-3060-Ti"),
            ("CPU", "cpu"),
        ] {
            for name in names.split('|') {
                assert_eq!(Gpus::default().find(name).unwrap().name, expected, "{name}");
            }
        }
    }

    #[test]
    fn every_name_in_the_table_finds_its_own_row() {
        assert_eq!(
            BUILT_IN.len(),
            include_str!("../../data/gpus.csv").lines().count() - 1
        );
        for device in &*BUILT_IN {
            for name in device.aliases.iter().chain([&device.name]) {
                assert_eq!(&Gpus::default().find(name).unwrap(), device);
            }
        }
    }

    #[test]
    fn every_rate_agrees_with_its_cores_and_clock() {
        let sheet = Sheet::parse(include_str!("../../data/gpus.csv"), is_header)
            .unwrap()
            .unwrap();
        let lanes = |row: &Row<'_>| {
            let figure = |column| row.positive(column).unwrap().unwrap();
            let lanes = 1e6 * figure("fp32_tflops") / (2.0 * figure("sms") * figure("boost_mhz"));
            Ok((lanes, Device::of_row(row)?))
        };
        for (lanes, device) in sheet.each(lanes).unwrap() {
            assert!(
                (lanes / device.lanes() - 1.0).abs() < 0.005,
                "{}: {lanes}",
                device.name
            );
        }
    }

    #[test]
    fn a_drivers_attributes_give_the_rates_of_the_makers_sheet() {
        let specs = GpuSpecs {
            capability: [8, 0],
            sms: 108,
            clock_khz: 1_410_000,
            memory_clock_khz: 1_215_000,
            bus_bits: 5120,
            l2_bytes: 40 << 20,
            memory_bytes: 39 << 30,
        };
        let read = Device::of_driver("a card", &specs).unwrap();
        let listed = Gpus::default().find("A100").unwrap();
        assert!((read.fp32_tflops / listed.fp32_tflops - 1.0).abs() < 1e-3);
        assert!((read.bw_gbs / listed.bw_gbs - 1.0).abs() < 1e-3);
        assert_eq!(read.l2_mb, listed.l2_mb);
        let no_bus = GpuSpecs {
            bus_bits: 0,
            ..specs
        };
        assert_eq!(Device::of_driver("a card", &no_bus), None);
    }

    #[test]
    fn only_cards_with_little_power_for_their_architecture_are_throttled() {
        let card = |name| Gpus::default().find(name).unwrap();
        for (name, range) in [
            ("V100", 1.0..1.01),
            ("H100", 1.0..1.01),
            ("T4", 1.7..2.1),
            ("L4", 2.1..2.7),
        ] {
            assert!(range.contains(&card(name).throttling()), "{name}");
        }
        let share = |name| card(name).usable_gbs() / card(name).bw_gbs;
        assert_eq!(["L4", "H100", "RTX-4090"].map(share), [0.85, 1.0, 1.0]);
    }

    #[test]
    fn a_slice_is_not_taken_for_its_card() {
        for name in [
            "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
            "NVIDIA A100-SXM4-40GB MIG 7g.40gb",
        ] {
            assert!(Gpus::default().find(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_laptops_card_is_not_taken_for_the_desktops() {
        let error = Gpus::default()
            .find("GeForce RTX 4090 Laptop GPU")
            .unwrap_err();
        assert!(
            error.to_string().contains("The nearest are RTX-4090"),
            "{error}"
        );
    }
}
