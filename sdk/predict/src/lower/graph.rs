//! A stand-in for candle's graph that has shapes but no data. Each operation records the operators
//! that it runs forward, and those that candle's `backprop.rs` runs for it.
//!
//! The backward pass runs more than the derivative. Every node's gradient starts as a tensor of
//! zeros, and each use of the node adds to it, even if the node is only a view or needs no
//! gradient.

use candle_meter_analysis::Dtype;

use super::cost::LayerCost;
use crate::operator::Family::{
    self, Add, AddScalar, Broadcast, Copy, Div, Fill, Gather, MaxRows, Mul, SumColumns, SumRows,
    Transposed,
};
use crate::operator::Operator;

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    pub(super) shape: [f64; 2],
    pub(super) dtype: Dtype,
    is_broadcast: bool,
}

impl Tensor {
    /// An input or a variable, whose zeros are counted where it is made.
    pub(super) fn new(shape: [f64; 2], dtype: Dtype) -> Self {
        Self {
            shape,
            dtype,
            is_broadcast: false,
        }
    }

    pub(super) fn shaped(self, shape: [f64; 2]) -> Self {
        Self::new(shape, self.dtype)
    }

    fn bytes(self) -> f64 {
        self.shape[0] * self.shape[1] * self.dtype.bytes()
    }

    /// The family to count for an operator that reads this tensor. Reading a broadcast is slower.
    fn reading(self, family: Family) -> Family {
        if self.is_broadcast { Broadcast } else { family }
    }
}

pub(super) struct Graph {
    pub(super) cost: LayerCost,
    /// How many times each operation that is recorded next runs.
    pub(super) times: f64,
}

impl Graph {
    pub(super) fn forward(&mut self, families: &[Family], over: Tensor) {
        for &family in families {
            let operator = Operator::elementwise(family, over.dtype, over.shape);
            self.cost.forward.add(operator, self.times);
        }
    }

    pub(super) fn backward(&mut self, families: &[Family], over: Tensor) {
        for &family in families {
            let operator = Operator::elementwise(family, over.dtype, over.shape);
            self.cost.backward.add(operator, self.times);
        }
    }

    /// Records a node that has its own storage.
    pub(super) fn result(&mut self, tensor: Tensor) -> Tensor {
        self.cost.activation_bytes += self.times * tensor.bytes();
        self.node(tensor)
    }

    fn node(&mut self, tensor: Tensor) -> Tensor {
        self.cost.nodes += self.times;
        self.cost.largest_bytes = self.cost.largest_bytes.max(tensor.bytes());
        self.backward(&[Fill], tensor);
        tensor.shaped(tensor.shape)
    }

    /// Records an operand that needs no gradient. candle still gives it one, which lives to the end
    /// of the pass.
    pub(super) fn constant(&mut self, like: Tensor, is_broadcast: bool) -> Tensor {
        self.cost.other_bytes += self.times * like.bytes() * if is_broadcast { 1.0 } else { 2.0 };
        self.backward(&[Fill], like);
        Tensor {
            is_broadcast,
            ..like
        }
    }

    pub(super) fn reshape(&mut self, x: Tensor) -> Tensor {
        self.backward(&[Add], x);
        self.node(x)
    }

    pub(super) fn transpose(&mut self, x: Tensor) -> Tensor {
        self.backward(&[Transposed], x);
        self.node(x)
    }

    /// Slices `width` columns out of `x`. The gradient is padded with zeros on one or two `sides`.
    pub(super) fn narrow(&mut self, x: Tensor, width: f64, sides: usize) -> Tensor {
        let padding = x.shaped([x.shape[0], (x.shape[1] - width) / sides as f64]);
        let part = x.shaped([x.shape[0], width]);
        (0..sides).for_each(|_| self.backward(&[Fill, Copy], padding));
        self.backward(&[Copy], part);
        self.backward(&[Add], x);
        self.node(part)
    }

    /// Concatenates `count` tensors of the shape of `x`.
    pub(super) fn concat(&mut self, x: Tensor, count: f64) -> Tensor {
        let once = self.times;
        self.times *= count;
        self.forward(&[Copy], x);
        self.backward(&[Broadcast], x);
        self.times = once;
        self.result(x.shaped([x.shape[0], count * x.shape[1]]))
    }

    pub(super) fn unary(&mut self, family: Family, x: Tensor, derivative: &[Family]) -> Tensor {
        self.forward(&[family], x);
        self.backward(derivative, x);
        self.backward(&[Add], x);
        self.result(x)
    }

    pub(super) fn affine(&mut self, x: Tensor) -> Tensor {
        self.unary(AddScalar, x, &[AddScalar])
    }

    pub(super) fn cast(&mut self, x: Tensor, dtype: Dtype) -> Tensor {
        if x.dtype == dtype {
            x
        } else {
            self.affine(Tensor { dtype, ..x })
        }
    }

    /// Records an `Add`, `Mul` or `Div`, with `y` broadcast if it is smaller.
    pub(super) fn binary(&mut self, family: Family, x: Tensor, y: Tensor) -> Tensor {
        let y = if x.shape == y.shape {
            y
        } else {
            self.broadcast(y, x)
        };
        self.forward(&[y.reading(family)], x);
        match family {
            Mul => self.backward(&[y.reading(Mul), Mul], x),
            Div => self.backward(&[y.reading(Div), Mul, y.reading(AddScalar), Div], x),
            _ => {}
        }
        self.backward(&[Add, Add], x);
        self.result(x)
    }

    fn broadcast(&mut self, small: Tensor, like: Tensor) -> Tensor {
        let [rows, width] = small.shape;
        if width == 1.0 {
            self.backward(&[SumRows], like);
        } else {
            let by_repeat = like.shaped([like.shape[0] / rows, rows * width]);
            self.backward(&[SumColumns], by_repeat);
        }
        self.backward(&[Add], small);
        Tensor {
            is_broadcast: true,
            ..self.node(like)
        }
    }

    /// Records a `SumRows` or a `MaxRows`.
    pub(super) fn reduce(&mut self, family: Family, x: Tensor) -> Tensor {
        self.forward(&[family], x);
        match family {
            MaxRows => self.backward(&[Broadcast, AddScalar, Broadcast, Add], x),
            _ => self.backward(&[Broadcast], x),
        }
        self.result(x.shaped([x.shape[0], 1.0]))
    }

    /// Selects rows or elements of a table. The backward pass copies the table's whole gradient,
    /// and adds to it with `scatter`.
    pub(super) fn select(&mut self, table: Tensor, shape: [f64; 2], scatter: Family) -> Tensor {
        self.forward(&[Gather], table.shaped(shape));
        self.backward(&[Copy], table);
        self.backward(&[scatter], table.shaped(shape));
        self.result(table.shaped(shape))
    }

    pub(super) fn matmul(&mut self, family: Family, dtype: Dtype, sizes: [f64; 4]) -> Tensor {
        let (product, [b, m, k, n]) = (Operator::product(family, dtype, sizes), sizes);
        self.cost.forward.add(product, self.times);
        self.cost.backward.add_gradients_of(product, self.times);
        self.backward(&[Add], Tensor::new([b * m, k], dtype));
        self.backward(&[Add], Tensor::new([b * k, n], dtype));
        self.result(Tensor::new([b * m, n], dtype))
    }
}
