//! A fingerprint of all that a block's gradients depend on, to check that its two runs did the
//! same. Comparing results is not enough: behind a weight that is still zero, another dropout mask
//! gives the same result and another gradient.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::LazyLock;

use candle_core::op::Op;
use candle_core::{DType, Result, Tensor};
use rustc_hash::{FxHashMap, FxHasher};

use super::compare::are_equal;
use super::layout::{order_in_memory, permuted};
use crate::graph::{inputs, operator, tensor_id};

/// This many elements go into one weighted sum.
const CHUNK: usize = 256;
/// Elements are clamped to this, because an infinite one in a mask would hide the others in its
/// sum.
const MAX_MAGNITUDE: f32 = 1e18;

static WEIGHTS: LazyLock<[f32; CHUNK]> = LazyLock::new(|| {
    let mut generator = fastrand::Rng::with_seed(0);
    std::array::from_fn(|_| 1.0 + generator.f32())
});

pub(super) struct Fingerprint {
    /// The ids of the variables, except the copies of inputs.
    pub(super) variables: Vec<usize>,
    /// A hash of the operators, their parameters and how they are connected.
    structure: u64,
    /// Checksums of the constants that enter the graph, and of custom operators' results.
    checksums: Vec<Tensor>,
}

impl Fingerprint {
    /// `None` if the graph has an operator that cannot be read.
    pub(super) fn of(
        nodes: &[&Tensor],
        block_inputs: &[Tensor],
        proxies: &[usize],
    ) -> Result<Option<Self>> {
        let given = block_inputs.iter().chain(nodes.iter().copied());
        let mut indices: FxHashMap<_, _> = given.map(Tensor::id).zip(0usize..).collect();
        let mut next_index = block_inputs.len() + nodes.len();
        let (mut variables, mut checksums) = (Vec::new(), Vec::new());
        let mut hasher = FxHasher::default();
        for node in nodes {
            node.dims().hash(&mut hasher);
            if node.is_variable() {
                variables.extend(Some(tensor_id(node)).filter(|id| !proxies.contains(id)));
                continue;
            }
            let Some((op, inputs)) = operator(node).and_then(|op| Some((op, inputs(op)?))) else {
                return Ok(None);
            };
            hash_parameters(op, &mut hasher);
            for input in inputs {
                let index = *indices.entry(input.id()).or_insert(next_index);
                if index == next_index {
                    next_index += 1;
                    checksums.extend(checksum(input, !matches!(op, Op::Matmul(..)))?);
                }
                index.hash(&mut hasher);
            }
            // A custom operator may draw random numbers of its own, as a fused dropout does.
            if let Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) = op {
                checksums.extend(checksum(node, true)?);
            }
        }
        Ok(Some(Self {
            variables,
            structure: hasher.finish(),
            checksums: concatenate(&checksums)?,
        }))
    }

    /// This waits for the device.
    pub(super) fn matches(&self, other: &Self) -> Result<bool> {
        if (self.structure, self.checksums.len()) != (other.structure, other.checksums.len()) {
            return Ok(false);
        }
        for (own, other) in self.checksums.iter().zip(&other.checksums) {
            if !are_equal(own, other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Hashes the operator, and those of its parameters that the shapes do not imply.
fn hash_parameters(op: &Op, hasher: &mut FxHasher) {
    discriminant(op).hash(hasher);
    match op {
        Op::Unary(_, kind) => discriminant(kind).hash(hasher),
        Op::Binary(.., kind) => discriminant(kind).hash(hasher),
        Op::Reduce(_, kind, dims) => (discriminant(kind), dims).hash(hasher),
        Op::Affine { mul, add, .. } => [mul.to_bits(), add.to_bits()].hash(hasher),
        Op::Elu(_, value) | Op::Powf(_, value) => value.to_bits().hash(hasher),
        Op::Narrow(_, dim, position, _) | Op::Transpose(_, dim, position) => {
            (dim, position).hash(hasher)
        }
        Op::Permute(_, dims) => dims.hash(hasher),
        Op::Cat(_, index)
        | Op::Gather(.., index)
        | Op::IndexSelect(.., index)
        | Op::IndexAdd(.., index)
        | Op::Scatter(.., index)
        | Op::ScatterAdd(.., index)
        | Op::SliceScatter0(.., index) => index.hash(hasher),
        _ => {}
    }
}

/// One weighted sum for each chunk of elements, and then the elements that are left over.
pub(super) fn checksum(tensor: &Tensor, may_be_infinite: bool) -> Result<Vec<Tensor>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    let mut distinct = tensor.detach();
    for dim in (0..tensor.rank()).filter(|&dim| tensor.stride()[dim] == 0) {
        distinct = distinct.narrow(dim, 0, 1)?;
    }
    let repeated = (0..tensor.rank()).filter(|&dim| distinct.dims()[dim] == 1);
    let distinct = repeated
        .rev()
        .try_fold(distinct.clone(), |rest, dim| rest.squeeze(dim))?;
    let elements = permuted(&distinct, &order_in_memory(&distinct))?.flatten_all()?;
    let mut elements = elements.to_dtype(DType::F32)?;

    let (chunks, rest) = (elements.elem_count() / CHUNK, elements.elem_count() % CHUNK);
    let mut sums = Vec::new();
    if rest > 0 {
        let left_over = elements.narrow(0, chunks * CHUNK, rest)?;
        sums.push(left_over.force_contiguous()?);
    }
    if chunks > 0 {
        if may_be_infinite && tensor.dtype().is_float() {
            // `clamp` is generic, and would compile candle's kernels once more in this crate.
            let bound = |value: f32| Tensor::new(value, tensor.device());
            elements = elements
                .broadcast_maximum(&bound(-MAX_MAGNITUDE)?)?
                .broadcast_minimum(&bound(MAX_MAGNITUDE)?)?;
        }
        let weights = Tensor::from_slice(&*WEIGHTS, (CHUNK, 1), tensor.device())?;
        let rows = elements.narrow(0, 0, chunks * CHUNK)?;
        let weighted = rows.reshape((chunks, CHUNK))?.matmul(&weights)?;
        sums.push(weighted.flatten_all()?);
    }
    Ok(sums)
}

/// Concatenates consecutive checksums that are on one device, so that a comparison waits for it
/// only once.
fn concatenate(checksums: &[Tensor]) -> Result<Vec<Tensor>> {
    let groups = checksums.chunk_by(|a, b| a.device().same_device(b.device()));
    groups.map(|group| Tensor::cat(group, 0)).collect()
}
