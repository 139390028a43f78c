//! Measures each variable's gradient, weights and update, on their own device and with no wait.
//!
//! A copy of the weights would double their memory, so the update is measured on a regular *subset*
//! of each variable's elements. The worker does the sums over subsets, which saves most launches.

use std::collections::{BTreeMap, btree_map};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};

use crate::device::Readback;
use crate::graph::tensor_id;

/// A subset has about this many elements, which gives a dense update's norm to about 2%.
const SUBSET: usize = 1024;
/// The elements that are squared at a time: what fits a CPU's cache, and what is worth a GPU's launches.
const CPU_CHUNK: usize = 1 << 14;
const GPU_CHUNK: usize = 1 << 22;

/// A measurement that has begun before an update.
#[derive(Default)]
pub(crate) struct OpenNormSample(BTreeMap<usize, Entry>);

struct Entry {
    variable: Tensor,
    /// Its subset before the update.
    before: Tensor,
    gradient: Option<Gradient>,
}

#[derive(Clone)]
struct Gradient {
    subset: Readback,
    /// The sum of its squares, unless the subset is all of it.
    squares: Option<Readback>,
}

/// A finished measurement, whose values may still be on their device.
#[derive(Clone)]
pub(crate) struct NormSample(Vec<Measured>);

#[derive(Clone)]
struct Measured {
    tensor_id: usize,
    elements: usize,
    dtype: DType,
    gradient: Option<Gradient>,
    weights: Weights,
    /// The change in the subset.
    update: Readback,
}

#[derive(Clone)]
enum Weights {
    /// All those of a small variable.
    BeforeUpdate(Readback),
    SumOfSquares(Readback),
}

#[derive(Clone, Copy)]
pub(crate) struct VariableNorms {
    pub(crate) tensor_id: usize,
    pub(crate) elements: usize,
    pub(crate) dtype: DType,
    /// The sums of squares.
    pub(crate) gradient: Option<f64>,
    pub(crate) weights: f64,
    pub(crate) update: f64,
    /// How many of its elements have a gradient other than zero, if it has one, and how many changed.
    pub(crate) with_gradient: f64,
    pub(crate) changed: f64,
}

impl OpenNormSample {
    pub(crate) fn variables(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values().map(|entry| &entry.variable)
    }

    /// Includes a variable, unless it has it already.
    pub(crate) fn add(&mut self, variable: &Tensor) -> Result<()> {
        if let btree_map::Entry::Vacant(vacant) = self.0.entry(tensor_id(variable)) {
            vacant.insert(Entry {
                variable: variable.clone(),
                before: subset(variable)?.force_contiguous()?,
                gradient: None,
            });
        }
        Ok(())
    }

    /// A gradient replaces an earlier one only if it `is_applied`.
    pub(crate) fn add_gradients(
        &mut self,
        store: &GradStore,
        is_applied: impl Fn(usize) -> bool,
    ) -> Result<()> {
        for (&id, entry) in &mut self.0 {
            if let Some(gradient) = store.get(&entry.variable)
                && (entry.gradient.is_none() || is_applied(id))
            {
                entry.gradient = Some(Gradient {
                    subset: Readback::new(&subset(gradient)?)?,
                    squares: sum_of_squares(gradient)?,
                });
            }
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<NormSample> {
        let measure = |(
            tensor_id,
            Entry {
                variable,
                before,
                gradient,
            },
        )| {
            let weights = match sum_of_squares(&variable)? {
                Some(squares) => Weights::SumOfSquares(squares),
                None => Weights::BeforeUpdate(Readback::of_result(&before)?),
            };
            Ok(Measured {
                tensor_id,
                elements: variable.elem_count(),
                dtype: variable.dtype(),
                gradient,
                weights,
                update: Readback::of_result(&(subset(&variable)? - before)?)?,
            })
        };
        self.0
            .into_iter()
            .map(measure)
            .collect::<Result<_>>()
            .map(NormSample)
    }
}

impl NormSample {
    /// For the worker, once the device has done the step.
    pub(crate) fn read(&self) -> Option<Vec<VariableNorms>> {
        self.0.iter().map(Measured::read).collect()
    }
}

impl Measured {
    fn read(&self) -> Option<VariableNorms> {
        let square = |value: &f32| f64::from(*value).powi(2);
        let scalar = |sum: &Readback| sum.values()?.first().copied().map(f64::from);
        let update = self.update.values()?;
        let scale = self.elements as f64 / update.len().max(1) as f64;
        let non_zero =
            |subset: &[f32]| scale * subset.iter().filter(|&&own| own != 0.0).count() as f64;
        let (mut gradient, mut with_gradient) = (None, 0.0);
        if let Some(Gradient { subset, squares }) = &self.gradient {
            let subset = subset.values()?;
            with_gradient = non_zero(&subset);
            gradient = Some(match squares {
                Some(squares) => scalar(squares)?,
                None => subset.iter().map(square).sum(),
            });
        }
        let weights = match &self.weights {
            Weights::SumOfSquares(squares) => scalar(squares)?,
            Weights::BeforeUpdate(before) => (before.values()?.iter().zip(&update))
                .map(|(before, update)| square(&(before + update)))
                .sum(),
        };
        Some(VariableNorms {
            tensor_id: self.tensor_id,
            elements: self.elements,
            dtype: self.dtype,
            gradient,
            weights,
            update: scale * update.iter().map(square).sum::<f64>(),
            with_gradient,
            changed: non_zero(&update),
        })
    }
}

/// It is odd, so that a subset does not keep to one column of a matrix.
fn stride(tensor: &Tensor) -> usize {
    (tensor.elem_count() / SUBSET) | 1
}

/// A view, in one column.
fn subset(tensor: &Tensor) -> Result<Tensor> {
    let stride = stride(tensor);
    let count = tensor.elem_count() / stride;
    let all = tensor
        .detach()
        .flatten_all()?
        .narrow(0, 0, count * stride)?;
    all.reshape((count, stride))?.narrow(1, 0, 1)
}

/// `None` if the subset has every element. It works in chunks, so that the squares do not raise the peak memory.
fn sum_of_squares(tensor: &Tensor) -> Result<Option<Readback>> {
    if stride(tensor) == 1 {
        return Ok(None);
    }
    let tensor = tensor.detach();
    let limit = if tensor.device().is_cpu() {
        CPU_CHUNK
    } else {
        GPU_CHUNK
    };
    if tensor.elem_count() <= limit {
        return Readback::of_result(&sum_of_squares_in(&tensor)?).map(Some);
    }
    let chunks = tensor.chunk(tensor.elem_count().div_ceil(limit), 0)?;
    let sums: Result<Vec<_>> = chunks.iter().map(sum_of_squares_in).collect();
    Readback::of_result(&Tensor::stack(&sums?, 0)?.sum_all()?).map(Some)
}

/// Row by row, as one long sum is slow on a GPU.
fn sum_of_squares_in(chunk: &Tensor) -> Result<Tensor> {
    let squares = chunk.to_dtype(DType::F32)?.sqr()?;
    match squares.rank() {
        2.. => squares.flatten_from(1)?.sum(1)?.sum_all(),
        _ => squares.sum_all(),
    }
}
