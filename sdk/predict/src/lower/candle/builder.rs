//! Builds the graph that candle would, from shapes alone. Each method follows one of `Tensor`.

use candle_meter_analysis::Dtype;
use candle_meter_record::{Graph, LayerId, Node, Operator, contiguous_strides};

/// A node of the graph that is being built.
#[derive(Clone, Copy)]
pub(super) struct Tensor {
    index: u32,
    pub(super) dtype: Dtype,
}

#[derive(Default)]
pub(super) struct GraphBuilder {
    nodes: Vec<Node>,
    /// How often each node runs in one pass of its layer.
    calls: Vec<f64>,
    /// These two apply to the nodes that are added next.
    pub(super) layer: u32,
    pub(super) times: f64,
}

impl GraphBuilder {
    /// The graph, and how often each of its nodes runs.
    pub(super) fn finish(self) -> (Graph, Vec<f64>) {
        // What is computed from constants alone has no backward pass.
        let mut is_tracked: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let has_tracked_input = node.inputs.iter().any(|&input| is_tracked[input as usize]);
            is_tracked.push(
                has_tracked_input || matches!(node.op, Operator::Variable | Operator::Unknown),
            );
        }
        let backward = (0..self.nodes.len())
            .rev()
            .filter(|&index| is_tracked[index] && !self.nodes[index].op.is_leaf())
            .map(|index| index as u32)
            .collect();
        (
            Graph {
                id: 0,
                nodes: self.nodes,
                backward,
            },
            self.calls,
        )
    }

    pub(super) fn dims(&self, x: Tensor) -> Vec<usize> {
        self.node(x).dims.clone()
    }

    pub(super) fn elements(&self, x: Tensor) -> f64 {
        self.node(x).elements()
    }

    fn node(&self, x: Tensor) -> &Node {
        &self.nodes[x.index as usize]
    }

    /// Adds a node with a storage of its own.
    pub(super) fn add(
        &mut self,
        op: Operator,
        inputs: &[Tensor],
        dims: &[usize],
        dtype: Dtype,
    ) -> Tensor {
        let index = self.nodes.len() as u32;
        self.nodes.push(Node {
            op,
            inputs: inputs.iter().map(|input| input.index).collect(),
            dims: dims.into(),
            strides: Vec::new(),
            dtype: dtype.candle_name().into(),
            storage: index,
            layer: LayerId(self.layer),
        });
        self.calls.push(self.times);
        Tensor { index, dtype }
    }

    /// A variable, a constant, or a tensor from another layer.
    pub(super) fn source(&mut self, op: Operator, dims: &[usize], dtype: Dtype) -> Tensor {
        self.add(op, &[], dims, dtype)
    }

    /// A view of a constant is a constant, with no inputs.
    fn view(&mut self, op: Operator, x: Tensor, dims: &[usize], strides: Vec<usize>) -> Tensor {
        let view = match self.node(x).op {
            Operator::Constant => self.source(Operator::Constant, dims, x.dtype),
            _ => self.add(op, &[x], dims, x.dtype),
        };
        let expected = contiguous_strides(dims);
        let is_contiguous =
            (0..dims.len()).all(|dim| dims[dim] == 1 || strides[dim] == expected[dim]);
        let storage = self.node(x).storage;
        let node = &mut self.nodes[view.index as usize];
        (node.storage, node.strides) = (storage, if is_contiguous { Vec::new() } else { strides });
        view
    }

    pub(super) fn reshape(&mut self, x: Tensor, dims: &[usize]) -> Tensor {
        match self.node(x).strides.is_empty() {
            true => self.view(Operator::Reshape, x, dims, contiguous_strides(dims)),
            false => self.add(Operator::Reshape, &[x], dims, x.dtype),
        }
    }

    pub(super) fn transpose(&mut self, x: Tensor, a: usize, b: usize) -> Tensor {
        let (mut dims, mut strides) = (self.dims(x), self.node(x).all_strides());
        dims.swap(a, b);
        strides.swap(a, b);
        self.view(Operator::Transpose, x, &dims, strides)
    }

    pub(super) fn narrow(&mut self, x: Tensor, dim: usize, start: usize, length: usize) -> Tensor {
        let mut dims = self.dims(x);
        dims[dim] = length;
        self.view(
            Operator::Narrow { dim, start },
            x,
            &dims,
            self.node(x).all_strides(),
        )
    }

    pub(super) fn contiguous(&mut self, x: Tensor) -> Tensor {
        match self.node(x).strides.is_empty() {
            true => x,
            false => self.unary(Operator::Copy, x),
        }
    }

    pub(super) fn cast(&mut self, x: Tensor, dtype: Dtype) -> Tensor {
        match x.dtype == dtype {
            true => x,
            false => self.add(Operator::ToDtype, &[x], &self.dims(x), dtype),
        }
    }

    pub(super) fn unary(&mut self, op: Operator, x: Tensor) -> Tensor {
        self.add(op, &[x], &self.dims(x), x.dtype)
    }

    /// `y` is broadcast to the shape of `x`.
    pub(super) fn binary(&mut self, op: Operator, x: Tensor, mut y: Tensor) -> Tensor {
        let (dims, own_dims) = (self.dims(x), self.dims(y));
        if dims != own_dims {
            let mut strides = vec![0; dims.len()];
            let own = own_dims.into_iter().zip(self.node(y).all_strides()).rev();
            for (stride, (size, own_stride)) in strides.iter_mut().rev().zip(own) {
                *stride = if size == 1 { 0 } else { own_stride };
            }
            y = self.view(Operator::Broadcast, y, &dims, strides);
        }
        self.add(op, &[x, y], &dims, x.dtype)
    }

    /// Reduces the last dimension, and keeps it.
    pub(super) fn reduce(&mut self, op: Operator, x: Tensor) -> Tensor {
        let mut dims = self.dims(x);
        dims.last_mut().into_iter().for_each(|last| *last = 1);
        self.add(op, &[x], &dims, x.dtype)
    }

    pub(super) fn mean(&mut self, x: Tensor) -> Tensor {
        let sum = self.reduce(Operator::Sum, x);
        self.unary(Operator::Affine, sum)
    }

    pub(super) fn matmul(&mut self, x: Tensor, y: Tensor) -> Tensor {
        let mut dims = self.dims(x);
        dims.pop();
        dims.extend(self.node(y).dims.last());
        self.add(Operator::Matmul, &[x, y], &dims, x.dtype)
    }

    /// The `parts` have the same shape.
    pub(super) fn cat(&mut self, parts: &[Tensor], dim: usize) -> Tensor {
        let mut dims = self.dims(parts[0]);
        dims[dim] = dims[dim].saturating_mul(parts.len());
        self.add(Operator::Cat { dim }, parts, &dims, parts[0].dtype)
    }

    /// `op` is `IndexSelect` or `Gather`, with so many indices.
    pub(super) fn select(&mut self, op: Operator, x: Tensor, dims: [usize; 2]) -> Tensor {
        // Indices have as many bytes as this type.
        let indices = self.source(Operator::Constant, &dims[..1], Dtype::F32);
        self.add(op, &[x, indices], &dims, x.dtype)
    }
}
