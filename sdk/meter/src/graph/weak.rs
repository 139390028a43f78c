//! A reference to a tensor that does not keep it, or its graph, alive.

use std::mem::transmute;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use candle_core::Tensor;

type Body = <Tensor as Deref>::Target;

pub(crate) struct WeakTensor(Weak<Body>);

impl WeakTensor {
    pub(crate) fn new(tensor: &Tensor) -> Self {
        // SAFETY: a `Tensor` is a struct whose only field is the `Arc` that it dereferences, and
        // `transmute` compiles only while the two have the same size.
        Self(Arc::downgrade(&unsafe {
            transmute::<Tensor, Arc<Body>>(tensor.clone())
        }))
    }

    pub(crate) fn upgrade(&self) -> Option<Tensor> {
        // SAFETY: as above.
        Some(unsafe { transmute::<Arc<Body>, Tensor>(self.0.upgrade()?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_tensor_only_while_that_lives() {
        let tensor = Tensor::new(3f32, &candle_core::Device::Cpu).unwrap();
        let weak = WeakTensor::new(&tensor);
        assert_eq!(weak.upgrade().map(|same| same.id()), Some(tensor.id()));
        drop(tensor);
        assert!(weak.upgrade().is_none());
    }
}
