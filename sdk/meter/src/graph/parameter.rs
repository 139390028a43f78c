//! A description of a trainable variable that does not keep its tensor alive.

use candle_core::{DType, Tensor};

use super::ids::tensor_id;
use super::storage::bytes;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parameter {
    /// Empty if it is in none of the user's maps.
    pub(crate) name: String,
    /// The index of the map that it is in.
    pub(crate) map: Option<usize>,
    pub(crate) tensor_id: usize,
    pub(crate) dtype: DType,
    pub(crate) dims: Vec<usize>,
    pub(crate) bytes: u64,
}

impl Parameter {
    /// `None` for a tensor of integers, which cannot train.
    pub(crate) fn new(name: &str, tensor: &Tensor) -> Option<Self> {
        tensor.dtype().is_float().then(|| Self {
            name: name.to_owned(),
            map: None,
            tensor_id: tensor_id(tensor),
            dtype: tensor.dtype(),
            dims: tensor.dims().to_vec(),
            bytes: bytes(tensor),
        })
    }

    pub(crate) fn elements(&self) -> u64 {
        self.dims.iter().map(|&size| size as u64).product()
    }
}

/// Whether it names a batch norm's running statistic, which is a variable but is not trained.
pub(crate) fn is_statistic(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}
