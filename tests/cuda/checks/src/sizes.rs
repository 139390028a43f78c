//! How large the real-GPU checks are, for a card's memory.

use std::time::Duration;

use anyhow::Result;
use candle_core::Device;
use candle_meter_calibrate::SweepSize;

const GIB: f64 = (1 << 30) as f64;
/// BERT-base's weights, gradients and optimizer, with the CUDA context and room for a desktop.
const FIXED_GIB: f64 = 4.0;
/// A sequence of 128 tokens takes less than this in a training step.
const GIB_PER_SEQUENCE: f64 = 0.8;

pub(crate) struct Sizes {
    /// Arguments of the trainer.
    pub(crate) bert: String,
    /// Shares of its peak that it can train in.
    pub(crate) caps: &'static [f64],
    /// Rows and width of a stack whose kernels dwarf their launches.
    pub(crate) heavy: (usize, usize),
    /// Layers of a stack whose launches dwarf their kernels.
    pub(crate) light_depth: usize,
    /// The timed steps of the large BERT and of the tiny one.
    pub(crate) advice_steps: [usize; 2],
    pub(crate) overhead_time: Duration,
    /// More arguments of the trainer.
    pub(crate) sweep: Vec<String>,
    pub(crate) operators: SweepSize,
    /// Factors on the batch of each small model.
    pub(crate) small_model_scales: Vec<usize>,
}

impl Sizes {
    pub(crate) fn for_memory_of(device: &Device) -> Result<Self> {
        let bytes = device
            .as_cuda_device()?
            .cuda_stream()
            .context()
            .total_mem()?;
        let sequences = (bytes as f64 / GIB - FIXED_GIB) / GIB_PER_SEQUENCE;
        let batch = 1_usize << (sequences as usize).clamp(2, 64).ilog2();
        let base =
            |(batch, seq): (usize, usize)| format!("--model base --batch {batch} --seq {seq}");
        let small = (batch / 8).max(1);
        Ok(Self {
            bert: base((batch, 128)),
            caps: match batch {
                32.. => &[0.8, 0.6, 0.4],
                8.. => &[0.8],
                _ => &[0.95],
            },
            heavy: (if batch < 16 { 2048 } else { 8192 }, 4096),
            light_depth: 150,
            advice_steps: [8, 100],
            overhead_time: Duration::from_secs(20),
            sweep: [(small, 64), (small, 256), (batch / 2, 128)]
                .map(base)
                .into(),
            operators: SweepSize::GPU,
            small_model_scales: vec![2, (batch / 4).max(3), (3 * batch / 4).max(4)],
        })
    }

    pub(crate) fn rehearsal() -> Self {
        let bert = "--batch 2 --seq 8".to_owned();
        Self {
            sweep: vec![bert.clone()],
            bert,
            caps: &[0.8],
            heavy: (4, 8),
            light_depth: 4,
            advice_steps: [1, 1],
            overhead_time: Duration::ZERO,
            small_model_scales: Vec::new(),
            operators: SweepSize {
                shapes: 2,
                elements: 1024,
            },
        }
    }
}
