//! The table of GPU specifications, and the lookup of a GPU by name. The forecast starts from these
//! figures before it has measured anything.

use std::path::Path;
use std::sync::LazyLock;

use candle_meter_input::{Error, Row, Sheet, gpu_key, in_file, invalid, require, unknown};
use candle_meter_record::GpuSpecs;
use serde::{Deserialize, Serialize};

use crate::{Dtype, quantile};

/// The name under which the CPU is listed among the GPUs.
pub const CPU: &str = "cpu";

const MIB: f64 = (1 << 20) as f64;
const MAX_ADDED: usize = 1000;
/// GDDR memory keeps its ECC bits among the data, which takes a sixteenth of its size.
const SIZE_WITH_INLINE_ECC: f64 = 0.94;
/// The share of its bandwidth that is then left. The CUDA best practices guide gives about 80%, and the
/// P4, T4 and L4 each keep 85%.
const BANDWIDTH_WITH_INLINE_ECC: f64 = 0.85;
/// The voltage falls with the clock, so the clock falls less than the power. This fits the P4, T4, L4 and A100.
const THROTTLING_EXPONENT: f64 = 0.85;
static BUILT_IN: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let sheet = Sheet::parse(include_str!("../data/gpus.csv"), is_header);
    let devices = |sheet: Sheet| sheet.each(Device::of_row).ok();
    sheet.ok().flatten().and_then(devices).unwrap_or_default()
});

/// A device's published specifications. Rates are for dense matrices at the boost clock, with
/// 32-bit accumulation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Its name in the table.
    pub name: String,
    aliases: Vec<String>,
    /// CUDA's compute capability.
    pub capability: Option<f64>,
    /// The number of streaming multiprocessors.
    pub sms: f64,
    fp32_tflops: f64,
    fp64_tflops: Option<f64>,
    tf32_tflops: Option<f64>,
    fp16_tensor_tflops: Option<f64>,
    /// The advertised memory, in units of 2^30 bytes.
    mem_gb: Option<f64>,
    /// The memory that the driver reports, where that is known to be less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    usable_mib: Option<f64>,
    /// The memory bandwidth, in GB/s.
    pub bw_gbs: f64,
    /// The size of the L2 cache, in MiB.
    pub l2_mb: f64,
    /// The thermal design power. It is `None` for a GPU that is known only from its driver, which
    /// reports neither this nor the tensor cores' rates.
    pub tdp_w: Option<f64>,
}

impl Device {
    /// The CPU. It has no useful specifications, so these round figures are only the units in which
    /// its measurements are fitted.
    pub fn cpu() -> Self {
        Self {
            name: CPU.to_owned(),
            aliases: Vec::new(),
            capability: None,
            sms: 1.0,
            fp32_tflops: 0.05,
            fp64_tflops: None,
            tf32_tflops: None,
            fp16_tensor_tflops: None,
            mem_gb: None,
            usable_mib: None,
            bw_gbs: 10.0,
            l2_mb: 1.0,
            tdp_w: Some(0.0),
        }
    }

    /// Placeholder figures for a GPU of which nothing is known.
    pub(crate) fn unknown_gpu(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            fp32_tflops: 10.0,
            bw_gbs: 500.0,
            tdp_w: None,
            ..Self::cpu()
        }
    }

    /// A GPU or MIG slice as its driver describes it. Returns `None` if that leaves a figure at
    /// zero.
    pub fn of_driver(name: &str, specs: &GpuSpecs) -> Option<Self> {
        let [major, minor] = specs.capability.map(f64::from);
        let mut device = Self {
            capability: Some(major + minor / 10.0),
            sms: specs.sms.into(),
            usable_mib: Some(specs.memory_bytes as f64 / MIB),
            bw_gbs: 2.0 * f64::from(specs.memory_clock_khz) * f64::from(specs.bus_bits) / 8e6,
            l2_mb: f64::from(specs.l2_bytes) / MIB,
            ..Self::unknown_gpu(name)
        };
        device.fp32_tflops = 2.0 * device.sms * device.lanes() * f64::from(specs.clock_khz) / 1e9;
        (device.fp32_tflops * device.bw_gbs * device.l2_mb > 0.0).then_some(device)
    }

    /// The 32-bit multiply-adds of a multiprocessor in one cycle, from CUDA's programming guide.
    pub fn lanes(&self) -> f64 {
        match self.capability {
            Some(6.0 | 7.0..=8.0) => 64.0,
            _ => 128.0,
        }
    }

    /// The memory that programs can have.
    pub fn usable_bytes(&self) -> Option<f64> {
        let by_name = self.mem_gb.map(|gb| 1024.0 * gb);
        Some(self.usable_mib.or(by_name)? * MIB)
    }

    /// Whether its matrix rate for `dtype` is known, and not only that of its plain cores.
    pub fn has_rate_for(&self, dtype: Dtype) -> bool {
        dtype == Dtype::F32 || self.tdp_w.is_some()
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

    /// Whether this is the CPU.
    pub fn is_cpu(&self) -> bool {
        self.name == CPU
    }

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

    /// The bandwidth that is left for data, in GB/s.
    pub fn usable_gbs(&self) -> f64 {
        let sizes = self.usable_mib.zip(self.mem_gb);
        match sizes.is_some_and(|(usable, gb)| usable < SIZE_WITH_INLINE_ECC * 1024.0 * gb) {
            true => BANDWIDTH_WITH_INLINE_ECC * self.bw_gbs,
            false => self.bw_gbs,
        }
    }

    /// Whether the two differ only in memory size, so that the timings of one apply to the other.
    pub fn has_same_speed(&self, other: &Self) -> bool {
        let speed = |device: &Self| (device.sms, device.fp32_tflops, device.bw_gbs, device.tdp_w);
        speed(self) == speed(other)
    }

    /// Whether matrix products in `dtype` run on tensor cores.
    pub fn has_tensor_cores_for(&self, dtype: Dtype) -> bool {
        self.tensor_tflops(dtype).is_some()
    }

    /// The peak rate of matrix products in `dtype`.
    pub fn tflops(&self, dtype: Dtype) -> f64 {
        match dtype {
            Dtype::F64 => self.fp64_tflops.unwrap_or(self.fp32_tflops / 2.0),
            _ => self.tensor_tflops(dtype).unwrap_or(self.fp32_tflops),
        }
    }

    /// Fails if the device does not support `dtype`, or if its rate for it is not known.
    pub fn check(&self, dtype: Dtype) -> Result<(), Error> {
        let is_before_ampere = self.capability.is_some_and(|capability| capability < 8.0);
        let is_unsupported = match dtype {
            Dtype::Bf16 => is_before_ampere,
            Dtype::Tf32 => is_before_ampere || self.is_cpu(),
            _ => false,
        };
        require!(
            !is_unsupported,
            "{} has no {dtype}: use f16 or f32",
            self.name
        );
        let is_unknown = dtype == Dtype::F64 && self.fp64_tflops.is_none() && !self.is_cpu();
        require!(!is_unknown, "f64 needs the fp64_tflops of {}", self.name);
        Ok(())
    }

    fn tensor_tflops(&self, dtype: Dtype) -> Option<f64> {
        match dtype {
            Dtype::F16 | Dtype::Bf16 => self.fp16_tensor_tflops,
            Dtype::Tf32 => self.tf32_tflops,
            Dtype::F32 | Dtype::F64 => None,
        }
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
            include_str!("../data/gpus.csv").lines().count() - 1
        );
        for device in &*BUILT_IN {
            for name in device.aliases.iter().chain([&device.name]) {
                assert_eq!(&Gpus::default().find(name).unwrap(), device);
            }
        }
    }

    #[test]
    fn every_rate_agrees_with_its_cores_and_clock() {
        let sheet = Sheet::parse(include_str!("../data/gpus.csv"), is_header)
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
