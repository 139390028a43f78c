//! Tensor ids as numbers. candle takes all ids from one rising counter, so they also give the order
//! in which tensors were created.

use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor, TensorId, Var};

/// A tensor's id, as a number.
#[inline]
pub(crate) fn tensor_id(tensor: &Tensor) -> usize {
    id_value(tensor.id())
}

/// The number inside an id, or 0 if candle no longer hashes it as one `usize`.
#[inline]
pub(super) fn id_value(id: TensorId) -> usize {
    /// Keeps the number that it is asked to hash, which is the only way to read it.
    struct Extractor(usize);

    impl Hasher for Extractor {
        fn write(&mut self, _: &[u8]) {}

        fn write_usize(&mut self, number: usize) {
            self.0 = number;
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    let mut extractor = Extractor(0);
    id.hash(&mut extractor);
    extractor.0
}

/// Reads candle's counter, by taking an id from it.
#[derive(Clone)]
pub(crate) struct IdSource(Var);

impl IdSource {
    /// `None` if ids do not behave as this module assumes.
    pub(crate) fn new() -> Option<Self> {
        let source = Self(Var::zeros((), DType::U8, &Device::Cpu).ok()?);
        let before = source.next();
        let between = tensor_id(&Tensor::zeros((), DType::U8, &Device::Cpu).ok()?);
        (before < between && between < source.next()).then_some(source)
    }

    /// Detaching a scalar variable is candle's cheapest way to a new id: one allocation.
    #[inline]
    pub(crate) fn next(&self) -> usize {
        tensor_id(&self.0.as_tensor().detach())
    }
}

/// An id above that of every tensor so far.
pub(crate) fn next_tensor_id() -> Option<usize> {
    static SOURCE: LazyLock<Option<IdSource>> = LazyLock::new(IdSource::new);
    SOURCE.as_ref().map(IdSource::next)
}
