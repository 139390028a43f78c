//! Whether a block did the same when it ran again.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Error, Result, Tensor};

/// Blocks beyond so many names get a fingerprint on every call.
const MAX_PROVEN: usize = 10_000;

pub(super) fn refusal(name: &str, problem: &str) -> Error {
    Error::msg(format!("the recomputed block {name:?} {problem}"))
}

/// Bit for bit, but for the sign of a zero and the sort of a NaN. This waits for the device.
pub(super) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    let is_any = |flags: &Tensor| Ok::<_, Error>(flags.max_all()?.to_scalar::<u8>()? > 0);
    if (a.shape(), a.dtype()) != (b.shape(), b.dtype()) {
        return Ok(false);
    }
    let (a, b) = (a.detach(), b.detach());
    let differs = a.ne(&b)?;
    if a.elem_count() == 0 || !is_any(&differs)? {
        return Ok(true);
    }
    let is_a_number = a.eq(&a)?.maximum(&b.eq(&b)?)?;
    Ok(!is_any(&(differs * is_a_number)?)?)
}

/// The sum of each tensor inside a block. A draw can change a gradient and not the result, as in an
/// adapter whose second matrix starts at zero.
pub(super) struct Fingerprint {
    name: String,
    sums: Tensor,
}

/// The blocks whose insides have come out the same once, which is enough to rule out a draw.
fn proven() -> MutexGuard<'static, BTreeSet<String>> {
    static PROVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    PROVEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Fingerprint {
    pub(super) fn on_first_call(name: &str, nodes: &[&Tensor]) -> Result<Option<Self>> {
        if proven().contains(name) {
            return Ok(None);
        }
        let name = name.to_owned();
        Ok(sums(nodes)?.map(|sums| Self { name, sums }))
    }

    pub(super) fn matches(&self, nodes: &[&Tensor]) -> Result<bool> {
        let is_same = sums(nodes)?.map_or(Ok(false), |sums| are_equal(&sums, &self.sums))?;
        let mut proven = proven();
        if is_same && proven.len() < MAX_PROVEN {
            proven.insert(self.name.clone());
        }
        Ok(is_same)
    }
}

/// Of the results only. Variables and their views are the same, or else the block's result is not.
fn sums(nodes: &[&Tensor]) -> Result<Option<Tensor>> {
    let results = nodes
        .iter()
        .filter(|it| !it.is_variable() && it.is_contiguous() && it.elem_count() > 0);
    let sums = results.map(|node| node.detach().to_dtype(DType::F32)?.sum_all());
    let sums = sums.collect::<Result<Vec<_>>>()?;
    (!sums.is_empty())
        .then(|| Tensor::stack(&sums, 0))
        .transpose()
}
