//! Which layer made a tensor, without touching the layer's tensors.
//!
//! candle numbers all tensors from one rising counter. Minting a number at each layer boundary
//! therefore divides the numbers into ranges, and each range belongs to one call.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor, TensorId, Var};

use super::CallId;

/// A tensor's [`number`].
#[inline]
pub(crate) fn ordinal(tensor: &Tensor) -> usize {
    number(tensor.id())
}

/// The number in an id, or 0 if candle no longer hashes it as one `usize`.
#[inline]
pub(crate) fn number(id: TensorId) -> usize {
    struct Reveal(usize);

    impl Hasher for Reveal {
        fn write(&mut self, _: &[u8]) {}

        fn write_usize(&mut self, number: usize) {
            self.0 = number;
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    let mut reveal = Reveal(0);
    id.hash(&mut reveal);
    reveal.0
}

/// A source of fresh tensor numbers.
#[derive(Clone)]
pub(super) struct Mint(Var);

impl Mint {
    /// `None` if tensor numbers do not behave as this module assumes.
    pub(super) fn new() -> Option<Self> {
        let mint = Self(Var::zeros((), DType::U8, &Device::Cpu).ok()?);
        let before = mint.next();
        let between = ordinal(&Tensor::zeros((), DType::U8, &Device::Cpu).ok()?);
        (before < between && between < mint.next()).then_some(mint)
    }

    /// Detaching a scalar variable is candle's cheapest way to a new id: one allocation.
    #[inline]
    pub(super) fn next(&self) -> usize {
        ordinal(&self.0.as_tensor().detach())
    }
}

/// A number above that of every tensor so far.
pub(crate) fn next_ordinal() -> Option<usize> {
    static MINT: LazyLock<Option<Mint>> = LazyLock::new(Mint::new);
    MINT.as_ref().map(Mint::next)
}

/// From each watermark up, tensors belong to its call.
#[derive(Default)]
pub(super) struct Owners(Vec<(usize, CallId)>);

impl Owners {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Tensors up to this number are older than every call.
    pub(super) fn first(&self) -> usize {
        self.0.first().map_or(usize::MAX, |from| from.0)
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns whether no tensor was made since the last boundary.
    #[inline]
    pub(super) fn hand_over(&mut self, watermark: usize, to: CallId) -> bool {
        match self.0.last_mut() {
            Some(last) if last.0 + 1 == watermark => {
                *last = (watermark, to);
                true
            }
            _ => {
                self.0.push((watermark, to));
                false
            }
        }
    }

    /// Each call with the numbers that it had to itself at one time, which are never none.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (CallId, Range<usize>)> {
        // Nothing says how far the last one went, as of a span that outlives its step.
        let last = self
            .0
            .last()
            .map(|&(from, call)| (call, from + 1..from + 2));
        (self.0.windows(2))
            .map(|pair| (pair[0].1, pair[0].0 + 1..pair[1].0))
            .chain(last)
    }

    /// Looks up owners. It is quickest for numbers that rise slowly, as a graph walk's mostly do.
    pub(super) fn cursor(&self) -> impl FnMut(usize) -> CallId {
        let watermark = |index: usize| self.0.get(index).map_or(usize::MAX, |from| from.0);
        let (mut next, mut range, mut owner) = (0, 0..watermark(0), CallId::UNOWNED);
        move |ordinal| {
            if !range.contains(&ordinal) {
                next = match (range.end..watermark(next + 1)).contains(&ordinal) {
                    true => next + 1,
                    false => self.0.partition_point(|from| from.0 <= ordinal),
                };
                let start;
                (start, owner) = self.0[..next].last().copied().unwrap_or_default();
                range = start..watermark(next);
            }
            owner
        }
    }
}
