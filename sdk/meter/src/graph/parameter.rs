//! A description of a trainable variable that does not keep its tensor alive.

use candle_core::Tensor;

use super::ids::tensor_id;
use super::storage::bytes;

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// Empty if it is in none of the user's maps.
    pub(crate) name: String,
    pub(crate) tensor_id: usize,
    pub(crate) dims: Vec<usize>,
    pub(crate) bytes: u64,
}

impl Parameter {
    /// `None` for a tensor of integers, which cannot train.
    pub(crate) fn new(name: &str, tensor: &Tensor) -> Option<Self> {
        tensor.dtype().is_float().then(|| Self {
            name: name.to_owned(),
            tensor_id: tensor_id(tensor),
            dims: tensor.dims().to_vec(),
            bytes: bytes(tensor),
        })
    }

    pub(crate) fn elements(&self) -> u64 {
        self.dims.iter().map(|&size| size as u64).product()
    }
}
