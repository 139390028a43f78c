//! What a block's gradients depend on. Its result alone does not show that: behind a weight that is
//! still zero, another dropout mask gives the same result and another gradient.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::LazyLock;

use candle_core::op::Op;
use candle_core::{DType, Result, Tensor};
use rustc_hash::{FxHashMap, FxHasher};

use super::layout::{order_in_memory, permuted};
use super::reproduction::are_equal;
use crate::capture::{inputs, operator, ordinal};

/// So many elements go into one weighted sum.
const CHUNK: usize = 256;
/// An infinite element of a mask would hide the others in its sum.
const LARGEST: f32 = 1e18;

static WEIGHTS: LazyLock<[f32; CHUNK]> = LazyLock::new(|| {
    let mut generator = fastrand::Rng::with_seed(0);
    std::array::from_fn(|_| 1.0 + generator.f32())
});

pub(super) struct Fingerprint {
    /// The numbers of the variables, but for those that stand in for inputs.
    pub(super) variables: Vec<usize>,
    /// A hash of the operators, their parameters and how they are connected.
    structure: u64,
    /// Of the constants that enter the graph, and of custom operators' results.
    checksums: Vec<Tensor>,
}

impl Fingerprint {
    /// `None` if the graph has an operator that cannot be read.
    pub(super) fn of(
        nodes: &[&Tensor],
        block_inputs: &[Tensor],
        stand_ins: &[usize],
    ) -> Result<Option<Self>> {
        let given = block_inputs.iter().chain(nodes.iter().copied());
        let mut places: FxHashMap<_, _> = given.map(Tensor::id).zip(0usize..).collect();
        let mut next_place = block_inputs.len() + nodes.len();
        let (mut variables, mut checksums) = (Vec::new(), Vec::new());
        let mut hasher = FxHasher::default();
        for node in nodes {
            node.dims().hash(&mut hasher);
            if node.is_variable() {
                variables.extend(Some(ordinal(node)).filter(|number| !stand_ins.contains(number)));
                continue;
            }
            let Some((op, inputs)) = operator(node).and_then(|op| Some((op, inputs(op)?))) else {
                return Ok(None);
            };
            hash_parameters(op, &mut hasher);
            for input in inputs {
                let place = *places.entry(input.id()).or_insert(next_place);
                if place == next_place {
                    next_place += 1;
                    checksums.extend(checksum(input, !matches!(op, Op::Matmul(..)))?);
                }
                place.hash(&mut hasher);
            }
            // It may draw numbers of its own, as a fused dropout does.
            if let Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) = op {
                checksums.extend(checksum(node, true)?);
            }
        }
        Ok(Some(Self {
            variables,
            structure: hasher.finish(),
            checksums: joined(&checksums)?,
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

/// Those that the shapes do not imply.
fn hash_parameters(op: &Op, hasher: &mut FxHasher) {
    discriminant(op).hash(hasher);
    match op {
        Op::Unary(_, kind) => discriminant(kind).hash(hasher),
        Op::Binary(.., kind) => discriminant(kind).hash(hasher),
        Op::Reduce(_, kind, dims) => (discriminant(kind), dims).hash(hasher),
        Op::Affine { mul, add, .. } => [mul.to_bits(), add.to_bits()].hash(hasher),
        Op::Elu(_, number) | Op::Powf(_, number) => number.to_bits().hash(hasher),
        Op::Narrow(_, dim, place, _) | Op::Transpose(_, dim, place) => (dim, place).hash(hasher),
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
        sums.push(
            elements
                .narrow(0, chunks * CHUNK, rest)?
                .force_contiguous()?,
        );
    }
    if chunks > 0 {
        if may_be_infinite && tensor.dtype().is_float() {
            elements = elements.clamp(-LARGEST, LARGEST)?;
        }
        let weights = Tensor::from_slice(&*WEIGHTS, (CHUNK, 1), tensor.device())?;
        let rows = elements.narrow(0, 0, chunks * CHUNK)?;
        sums.push(
            rows.reshape((chunks, CHUNK))?
                .matmul(&weights)?
                .flatten_all()?,
        );
    }
    Ok(sums)
}

/// One tensor for each stretch that is on one device, so that comparing waits once.
fn joined(checksums: &[Tensor]) -> Result<Vec<Tensor>> {
    let stretches = checksums.chunk_by(|a, b| a.device().same_device(b.device()));
    stretches.map(|stretch| Tensor::cat(stretch, 0)).collect()
}
