//! Measures each variable's gradient, weights and update, on their own device and with no wait.
//!
//! A copy of the weights would double their memory, so the update is measured on a regular *subset*
//! of each variable's elements.

use std::collections::BTreeMap;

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
    before: Tensor,
    /// The sum of the gradient's squares, and how many in its subset are not zero.
    gradient: Option<[Tensor; 2]>,
}

/// A finished measurement, whose figures may still be on their device.
#[derive(Clone)]
pub(crate) struct NormSample {
    variables: Vec<VariableNorms>,
    figures: Readback,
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
    /// How many elements each one in the subset stands for.
    scale: f64,
}

impl OpenNormSample {
    pub(crate) fn variables(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values().map(|entry| &entry.variable)
    }

    /// Includes a variable, unless it has it already.
    pub(crate) fn add(&mut self, variable: &Tensor) -> Result<()> {
        if !self.0.contains_key(&tensor_id(variable)) {
            let entry = Entry {
                variable: variable.clone(),
                before: subset(variable)?,
                gradient: None,
            };
            self.0.insert(tensor_id(variable), entry);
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
                entry.gradient = Some([
                    sum_of_squares(gradient)?,
                    count_non_zero(&subset(gradient)?)?,
                ]);
            }
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<NormSample> {
        let (mut variables, mut figures) = (Vec::new(), Vec::new());
        for (tensor_id, entry) in self.0 {
            let update = (subset(&entry.variable)? - entry.before)?;
            let elements = entry.variable.elem_count();
            variables.push(VariableNorms {
                tensor_id,
                elements,
                dtype: entry.variable.dtype(),
                gradient: entry.gradient.as_ref().map(|_| 0.0),
                weights: 0.0,
                update: 0.0,
                with_gradient: 0.0,
                changed: 0.0,
                scale: elements as f64 / update.elem_count() as f64,
            });
            figures.extend([
                sum_of_squares(&entry.variable)?,
                sum_of_squares(&update)?,
                count_non_zero(&update)?,
            ]);
            figures.extend(entry.gradient.into_iter().flatten());
        }
        let figures = Readback::new(&Tensor::stack(&figures, 0)?)?;
        Ok(NormSample { variables, figures })
    }
}

impl NormSample {
    /// For the worker, once the device has done the step.
    pub(crate) fn read(&self) -> Option<Vec<VariableNorms>> {
        let mut figures = self.figures.values()?.into_iter().map(f64::from);
        let read = |&(mut norms): &VariableNorms| {
            norms.weights = figures.next()?;
            norms.update = norms.scale * figures.next()?;
            norms.changed = norms.scale * figures.next()?;
            if norms.gradient.is_some() {
                norms.gradient = Some(figures.next()?);
                norms.with_gradient = norms.scale * figures.next()?;
            }
            Some(norms)
        };
        self.variables.iter().map(read).collect()
    }
}

/// A copy. Its stride is odd, so that it does not keep to one column of a matrix.
fn subset(tensor: &Tensor) -> Result<Tensor> {
    let stride = (tensor.elem_count() / SUBSET) | 1;
    let count = tensor.elem_count() / stride;
    let all = tensor
        .detach()
        .flatten_all()?
        .narrow(0, 0, count * stride)?;
    all.reshape((count, stride))?
        .narrow(1, 0, 1)?
        .force_contiguous()?
        .flatten_all()
}

/// In chunks, so that the squares do not raise the peak memory.
fn sum_of_squares(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.detach();
    let limit = if tensor.device().is_cpu() {
        CPU_CHUNK
    } else {
        GPU_CHUNK
    };
    if tensor.elem_count() <= limit {
        return sum_of_squares_in(&tensor);
    }
    let chunks = tensor.chunk(tensor.elem_count().div_ceil(limit), 0)?;
    let sums: Result<Vec<_>> = chunks.iter().map(sum_of_squares_in).collect();
    Tensor::stack(&sums?, 0)?.sum_all()
}

/// Row by row, as one long sum is slow on a GPU.
fn sum_of_squares_in(chunk: &Tensor) -> Result<Tensor> {
    let squares = chunk.to_dtype(DType::F32)?.sqr()?;
    match squares.rank() {
        2.. => squares.flatten_from(1)?.sum(1)?.sum_all(),
        _ => squares.sum_all(),
    }
}

fn count_non_zero(tensor: &Tensor) -> Result<Tensor> {
    tensor
        .ne(&tensor.zeros_like()?)?
        .to_dtype(DType::F32)?
        .sum_all()
}
