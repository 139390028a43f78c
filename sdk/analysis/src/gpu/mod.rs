//! A device's specifications, and the speeds that follow from them. The forecast starts from these
//! figures before it has measured anything.

mod table;

use candle_meter_input::{Error, require};
use candle_meter_record::GpuSpecs;
use serde::{Deserialize, Serialize};

pub use self::table::Gpus;
use crate::Dtype;

/// The name under which the CPU is listed among the GPUs.
pub const CPU: &str = "cpu";

const MIB: f64 = (1 << 20) as f64;
/// GDDR memory keeps its ECC bits among the data, which takes a sixteenth of its size.
const SIZE_WITH_INLINE_ECC: f64 = 0.94;
/// The share of its bandwidth that is then left. The CUDA best practices guide gives about 80%, and the
/// P4, T4 and L4 each keep 85%.
const BANDWIDTH_WITH_INLINE_ECC: f64 = 0.85;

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

    /// Whether this is the CPU.
    pub fn is_cpu(&self) -> bool {
        self.name == CPU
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
}
