//! Times each family of candle's operators over a range of shapes, for the predictor to learn from.
//! The `predict` command runs it on the CPU, and the real-GPU checks run it on a GPU.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::hint::black_box;
use std::time::Instant;

pub use candle_core::Error;
pub use candle_core::utils::get_num_threads as threads;
use candle_core::{DType, Device, Result, Tensor};
use candle_meter_analysis::Dtype;
use candle_meter_predict::Family::{self, *};
use candle_meter_predict::Operator;

const FAMILIES: [Family; 23] = [
    Linear,
    Bmm,
    Conv,
    ConvTransposed,
    Add,
    Mul,
    Div,
    AddScalar,
    PowScalar,
    Relu,
    Gelu,
    Tanh,
    Exp,
    Fill,
    Copy,
    Random,
    Gather,
    Broadcast,
    Transposed,
    SumRows,
    MaxRows,
    SumColumns,
    IndexAdd,
];
const WIDTHS: [usize; 5] = [64, 256, 32, 1024, 128];
const KERNEL_SIDE: usize = 3;
/// `index_add` takes its rows one by one on a GPU, so more would take seconds.
const MAX_ADDED_ROWS: usize = 1 << 16;
const TABLE_ROWS: u32 = 64;
/// The timed calls of each shape, after one warm-up call. Their results stay alive, as in a graph.
const CALLS: usize = 3;
/// After a block of up to 32 MiB is freed, glibc keeps twice as much on its heap. See `M_MMAP_THRESHOLD` in mallopt(3).
const MMAP_THRESHOLD_BYTES: usize = 31 << 20;

/// The size of a sweep.
#[derive(Clone, Copy, Debug)]
pub struct SweepSize {
    /// The number of shapes for each family.
    pub shapes: u32,
    /// The number of elements in the largest result.
    pub elements: usize,
}

impl SweepSize {
    /// A sweep up to the size of a large batch's tensors.
    pub const GPU: Self = Self {
        shapes: 40,
        elements: 1 << 26,
    };
}

/// Runs a sweep of a few seconds on this machine's CPU. One in a 16-bit type stops glibc from trimming the
/// heap, also for later sweeps in this process.
pub fn sweep_cpu(dtype: Dtype) -> Result<Vec<(Operator, f64)>> {
    let size = SweepSize {
        shapes: 25,
        elements: 1 << 21,
    };
    // Conversions are fitted relative to the other speeds, which page faults would make look slower.
    if dtype != dtype.widened() {
        drop(black_box(Vec::<u8>::with_capacity(MMAP_THRESHOLD_BYTES)));
    }
    sweep(&Device::Cpu, dtype, size, |calls| {
        let start = Instant::now();
        let _results = calls()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    })
}

/// A few calls of one operator, which return their results.
pub type Calls<'a> = &'a dyn Fn() -> Result<Vec<Tensor>>;

/// Returns each operator with its milliseconds, launch included. `time_ms` must run the calls, and
/// return how long the device took.
pub fn sweep(
    device: &Device,
    dtype: Dtype,
    size: SweepSize,
    time_ms: impl Fn(Calls<'_>) -> Result<f64>,
) -> Result<Vec<(Operator, f64)>> {
    let mut timings = Vec::new();
    // The families are interleaved, so that a slow moment of the machine does not fall on just one.
    for shape in 0..size.shapes {
        let progress = f64::from(shape + 1) / f64::from(size.shapes);
        let elements = (256.0 * (size.elements as f64 / 256.0).powf(progress)) as usize;
        // candle has no convolution in bf16 on a CPU.
        let can_run =
            |&family: &Family| !(family == Conv && dtype == Dtype::Bf16 && device.is_cpu());
        for family in FAMILIES.into_iter().filter(can_run) {
            let width = WIDTHS[shape as usize % WIDTHS.len()];
            let (operator, call) = prepare(family, elements, width, dtype, device)?;
            let _warm_up = call()?;
            let ms = time_ms(&|| (0..CALLS).map(|_| call()).collect())?;
            timings.push((operator, (ms / CALLS as f64).max(1e-6)));
        }
    }
    Ok(timings)
}

type Call = Box<dyn Fn() -> Result<Tensor>>;

/// An operator whose result has about `elements` elements, and a closure that runs it.
fn prepare(
    family: Family,
    elements: usize,
    width: usize,
    dtype: Dtype,
    device: &Device,
) -> Result<(Operator, Call)> {
    let candle_dtype = match dtype {
        Dtype::F32 | Dtype::Tf32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::Bf16 => DType::BF16,
        Dtype::F64 => DType::F64,
    };
    // One random row is repeated, which is quick. Its values are far from subnormal numbers.
    let filled = |dims: &[usize]| {
        let row = Tensor::rand(0.5f32, 1.5, dims.last().copied().unwrap_or(1), device)?;
        row.to_dtype(candle_dtype)?.broadcast_as(dims)?.contiguous()
    };
    let product =
        |sizes: [usize; 4]| Operator::product(family, dtype, sizes.map(|size| size as f64));
    let rows = (elements / width).max(2);
    Ok(match family {
        Linear => {
            let (rows, inputs) = ((rows / 4).max(2), (elements.isqrt() / 64).clamp(1, 64) * 32);
            let (x, weight) = (filled(&[rows, inputs])?, filled(&[width, inputs])?.t()?);
            let operator = product([1, rows, inputs, width]);
            (operator, Box::new(move || x.matmul(&weight)))
        }
        Bmm => {
            let (count, size) = ((elements / 2 / (width * width)).max(1), (width / 2).min(64));
            let side = width.min(elements.isqrt());
            let x = filled(&[count, side, size])?;
            let y = filled(&[count, side, size])?.t()?;
            let operator = product([count, side, size, side]);
            (operator, Box::new(move || x.matmul(&y)))
        }
        Conv | ConvTransposed => {
            let (channels, side) = ((width / 8).min(64), 16);
            let images = (elements / 16 / (channels * side * side)).max(1);
            let x = filled(&[images, channels, side, side])?;
            let kernel = filled(&[channels, channels, KERNEL_SIDE, KERNEL_SIDE])?;
            let call = move || match family {
                Conv => x.conv2d(&kernel, 1, 1, 1, 1),
                _ => x.conv_transpose2d(&kernel, 1, 0, 1, 1),
            };
            let (positions, inputs) = (images * side * side, channels * KERNEL_SIDE.pow(2));
            (product([1, positions, inputs, channels]), Box::new(call))
        }
        IndexAdd => {
            let rows = rows.min(MAX_ADDED_ROWS);
            let ids = Tensor::from_iter((0..TABLE_ROWS).cycle().take(rows), device)?;
            let table = filled(&[TABLE_ROWS as usize, width])?;
            let added = filled(&[rows, width])?;
            let operator = Operator::elementwise(family, dtype, [rows as f64, width as f64]);
            (operator, Box::new(move || table.index_add(&ids, &added, 0)))
        }
        // These tensors have three dimensions, like a layer's, since each one slows candle's
        // strided loops.
        _ => {
            let (half, rows) = (rows / 2, rows / 2 * 2);
            let x = filled(&[2, half, width])?;
            let other = match family {
                Gather => Tensor::from_iter((0..half as u32).rev(), device)?,
                Broadcast if width.is_multiple_of(128) => filled(&[width])?,
                Broadcast => filled(&[2, half, 1])?,
                Transposed => filled(&[2, width, half])?.t()?,
                _ => x.force_contiguous()?,
            };
            let operator = Operator::elementwise(family, dtype, [rows as f64, width as f64]);
            (operator, Box::new(move || run(family, &x, &other)))
        }
    })
}

fn run(family: Family, x: &Tensor, other: &Tensor) -> Result<Tensor> {
    match family {
        Add | Transposed => x + other,
        Mul => x * other,
        Div => x / other,
        AddScalar => x.affine(0.5, 1.0),
        PowScalar => x.powf(3.0),
        Relu => x.relu(),
        Gelu => x.gelu_erf(),
        Tanh => x.tanh(),
        Exp => x.exp(),
        Fill => x.zeros_like(),
        Copy => x.force_contiguous(),
        Random => Tensor::rand(0f32, 1.0, x.shape(), x.device()),
        Gather => x.index_select(other, 1),
        Broadcast => x.broadcast_mul(other),
        SumRows => x.sum_keepdim(2),
        MaxRows => x.max_keepdim(2),
        SumColumns => x.sum_keepdim((0, 1)),
        other => Err(Error::msg(format!("{other} is not swept"))),
    }
}
