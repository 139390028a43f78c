//! Walks a graph in the order of candle's backward pass, and follows what that allocates and frees.
//!
//! A node's gradient is freed once it has been passed on. That of a variable or a constant stays,
//! with all that its tracked [terms](super::backward::Term) keep alive.

use serde::{Deserialize, Serialize};

use super::backward::{Term, gradient_terms};
use super::{Graph, Node, Operator};

/// The pixels that a CPU's `conv2d` unfolds at a time, in `cpu_backend/conv2d.rs`.
const TILE_PIXELS: f64 = 512.0;

/// Which of candle's kernels run a graph. They need different buffers of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    /// With so many threads.
    Cpu(usize),
    /// CUDA without cuDNN, or Metal.
    Gpu,
}

/// The memory of a backward pass, on top of that of its graph.
pub(crate) struct Walk {
    /// One for each node whose backward pass runs, in order.
    pub(crate) levels: Vec<Level>,
    /// For each node of the graph, what its backward pass leaves behind besides variables' gradients.
    pub(crate) leftover_bytes: Vec<f64>,
}

pub(crate) struct Level {
    pub(crate) node: usize,
    /// The most that the pass holds during this node.
    pub(crate) bytes: f64,
    /// The part of that which is the gradients of variables.
    pub(crate) variable_bytes: f64,
}

/// A node's gradient so far.
#[derive(Clone, Default)]
struct Sum {
    is_tracked: bool,
    /// The nodes that have added to it.
    sources: Vec<Source>,
}

#[derive(Clone, Copy)]
struct Source {
    node: usize,
    /// The tensors of that node's backward pass that only this sum keeps alive.
    kept_bytes: f64,
    keeps_gradient: bool,
}

struct Walker<'a> {
    graph: &'a Graph,
    backend: Backend,
    sums: Vec<Option<Sum>>,
    /// How many sums keep each node's gradient alive.
    holders: Vec<usize>,
    bytes: f64,
    highest_bytes: f64,
    variable_bytes: f64,
}

impl Graph {
    pub(crate) fn walk(&self, backend: Backend) -> Walk {
        let mut walker = Walker {
            graph: self,
            backend,
            sums: vec![None; self.nodes.len()],
            holders: vec![0; self.nodes.len()],
            bytes: 0.0,
            highest_bytes: 0.0,
            variable_bytes: 0.0,
        };
        let levels = self
            .differentiated()
            .map(|(index, node)| walker.differentiate(index, node));
        Walk {
            levels: levels.collect(),
            leftover_bytes: walker.leftovers(),
        }
    }
}

impl Walker<'_> {
    fn differentiate(&mut self, index: usize, node: &Node) -> Level {
        // The loss has no sum, and starts from ones.
        let own = self.sums[index].take().unwrap_or_else(|| {
            self.bytes += node.bytes();
            Sum::default()
        });
        self.highest_bytes = self.bytes;
        self.holders[index] += 1;
        let terms = gradient_terms(self.graph, node);
        let temporary_bytes: f64 = terms
            .map(|(input, term)| self.add(index, input, term))
            .sum();
        self.bytes -= temporary_bytes;
        self.release_gradient(index);
        for source in own.sources {
            self.bytes -= source.kept_bytes;
            if source.keeps_gradient {
                self.release_gradient(source.node);
            }
        }
        Level {
            node: index,
            bytes: self.highest_bytes,
            variable_bytes: self.variable_bytes,
        }
    }

    /// Adds a term to the sum of the `input`. Returns the bytes that are freed when the node is done.
    fn add(&mut self, node: usize, input: usize, term: Term) -> f64 {
        let (graph, work) = (self.graph, term.work);
        let sum_bytes = graph.nodes[input].bytes();
        let new_sum_bytes = if term.is_new_sum { sum_bytes } else { 0.0 };
        let term_bytes = (work.allocated_bytes - work.freed_bytes - new_sum_bytes).max(0.0);
        let buffer_bytes = buffer_bytes(graph, &graph.nodes[node], term.position, self.backend);
        let while_computing =
            self.bytes + work.allocated_bytes.min(term_bytes + sum_bytes) + buffer_bytes;
        let sum = self.sums[input].get_or_insert_with(|| {
            self.bytes += sum_bytes;
            self.variable_bytes +=
                f64::from(graph.nodes[input].op == Operator::Variable) * sum_bytes;
            Sum::default()
        });
        self.bytes += term_bytes;
        self.highest_bytes = (self.highest_bytes)
            .max(while_computing)
            .max(self.bytes + sum_bytes);

        // A tracked sum keeps both of its operands, so the old sum is not freed either.
        let is_view = work.tensors == 0 || term.is_new_sum;
        sum.is_tracked |= term.is_tracked;
        let (kept_term_bytes, keeps_gradient) = match (term.is_tracked, sum.is_tracked) {
            (true, _) => (term_bytes, true),
            (false, true) => (term_bytes.min(sum_bytes), is_view),
            (false, false) => (0.0, false),
        };
        let old_sum_bytes = f64::from(sum.is_tracked) * sum_bytes;
        sum.sources.push(Source {
            node,
            kept_bytes: kept_term_bytes + old_sum_bytes,
            keeps_gradient,
        });
        self.holders[node] += usize::from(keeps_gradient);
        self.bytes += old_sum_bytes;
        term_bytes - kept_term_bytes
    }

    fn release_gradient(&mut self, node: usize) {
        self.holders[node] -= 1;
        if self.holders[node] == 0 {
            self.bytes -= self.graph.nodes[node].bytes();
        }
    }

    /// A constant's gradient that several nodes have added to stays whichever of them is left out,
    /// so it is no leftover of any.
    fn leftovers(&self) -> Vec<f64> {
        let nodes = &self.graph.nodes;
        let held = nodes.iter().zip(&self.holders);
        let mut bytes: Vec<_> = held
            .map(|(node, &holders)| f64::from(holders > 0) * node.bytes())
            .collect();
        for (node, Sum { sources, .. }) in nodes
            .iter()
            .zip(&self.sums)
            .filter_map(|(node, sum)| Some((node, sum.as_ref()?)))
        {
            for source in sources {
                bytes[source.node] += source.kept_bytes;
            }
            if let ([only], false) = (&sources[..], node.op == Operator::Variable) {
                bytes[only.node] += node.bytes();
            }
        }
        bytes
    }
}

/// What the kernel of a product's term allocates for itself, and frees before it returns.
fn buffer_bytes(graph: &Graph, node: &Node, position: usize, backend: Backend) -> f64 {
    use Operator::*;
    let &[input, kernel] = &graph.inputs(node)[..] else {
        return 0.0;
    };
    if node.op == Matmul {
        return match backend {
            Backend::Cpu(_) if node.dtype == "bf16" => widened_bytes(graph, node, position),
            _ => 0.0,
        };
    }
    // The side that is convolved, with each of its windows as a row.
    let (narrow, wide) = match node.op {
        ConvTranspose2d(_) => (input, node),
        _ => (node, input),
    };
    let channel_bytes = narrow.bytes() / narrow.dim(1).max(1.0);
    let taps = kernel.spatial_size();
    let unfolded_bytes = channel_bytes * wide.dim(1) * taps;
    match (&node.op, position, backend) {
        (Conv2d(_), 0, Backend::Cpu(_)) => node.bytes(),
        (Conv1d(settings), 0, _) if settings.padding == 0 && settings.dilation == 1 => {
            unfolded_bytes
        }
        (ConvTranspose2d(_), 0, Backend::Cpu(_)) => node.bytes(),
        (ConvTranspose2d(_), 0, Backend::Gpu) => unfolded_bytes + input.bytes(),
        (Conv2d(_) | ConvTranspose2d(_), 1, Backend::Cpu(threads)) => {
            let tiles = (threads as f64).min(wide.dim(1));
            wide.bytes() + narrow.bytes() + tiles * channel_bytes * taps.min(TILE_PIXELS)
        }
        (Conv1d(_) | Conv2d(_) | ConvTranspose2d(_), 1, _) => {
            unfolded_bytes + narrow.bytes() + kernel.bytes()
        }
        _ => 0.0,
    }
}

/// A CPU has no product in bf16. candle copies the whole storage of both factors to f32, and computes
/// the result in f32.
fn widened_bytes(graph: &Graph, product: &Node, position: usize) -> f64 {
    let inputs = graph.inputs(product);
    let (input, other) = (inputs[position], inputs[position ^ 1]);
    let storage = graph.nodes.get(other.storage as usize).unwrap_or(other);
    2.0 * (product.bytes() + storage.distinct_bytes() + input.bytes())
}
