//! [`Cost`], the nominal time of some kernels in each [`Term`], and what they allocate.

use crate::least_squares::add_scaled;

/// glibc's default thresholds for trimming, and its largest for mapping. See mallopt(3).
const SMALL_BYTES: f64 = (128 << 10) as f64;
pub(super) const MAPPED_BYTES: f64 = (32 << 20) as f64;

/// A part of a kernel's time that has a rate of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// Making a tensor, or on a GPU starting a kernel.
    Call,
    /// Moving bytes.
    Traffic,
    /// The extra time of a kernel whose tensors exceed a core's own cache.
    CoreCacheMisses,
    /// That of one whose tensors exceed the shared cache.
    SharedCacheMisses,
    /// Running a GPU's thread for each element.
    Elements,
    /// Starting each row of a view.
    Rows,
    /// Reading across rows.
    Strides,
    /// Working out each element's place from its index.
    Indices,
    /// Comparisons, selections and conversions.
    Masks,
    /// The calls of `exp` and its like.
    Exp,
    /// Those of `tanh`.
    Tanh,
    /// Those of `erf`.
    Erf,
    /// Those of `powf`.
    Pow,
    /// Random numbers.
    Random,
    /// The work of custom operations.
    Custom,
    /// Converting 16-bit floats in software.
    Halves,
    /// Reductions along rows.
    RowReductions,
    /// Reductions across rows.
    ColumnReductions,
    /// Matrix products.
    Products,
    /// Copying their factors into the order that the kernel reads.
    Packing,
    /// Counting the cores, as candle does for each product unless it has been given their number.
    CoreCounting,
    /// Waking threads for a product.
    ProductThreads,
    /// Joining them after each part of it.
    PanelJoins,
    /// Waking threads for a function of each element.
    MapThreads,
    /// Unfolding a convolution's windows into rows.
    Unfolding,
    /// Transposed convolutions.
    TransposedConvolutions,
    /// Pooling, gathering and scattering.
    Lookups,
}

pub(super) const TERMS: usize = Term::Lookups as usize + 1;

/// The nominal time of some kernels, and what they allocate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub(super) seconds: [f64; TERMS],
    /// The host's time to launch them on a GPU. It [overlaps](super::Overlap) with the terms, which are the GPU's.
    pub launches_s: f64,
    /// It is counted only on a CPU.
    pub allocations: Allocations,
}

impl Cost {
    /// Whether candle's pool of threads runs any of the kernels.
    pub(crate) fn uses_pool(&self) -> bool {
        self[Term::MapThreads] + self[Term::ProductThreads] > 0.0
    }

    /// Adds `other` so many `times`.
    pub fn add(&mut self, other: &Self, times: f64) {
        add_scaled(&mut self.seconds, &other.seconds, times);
        self.launches_s += times * other.launches_s;
        self.allocations.add(other.allocations, times);
    }
}

impl std::ops::Index<Term> for Cost {
    type Output = f64;

    fn index(&self, term: Term) -> &f64 {
        &self.seconds[term as usize]
    }
}

impl std::ops::IndexMut<Term> for Cost {
    fn index_mut(&mut self, term: Term) -> &mut f64 {
        &mut self.seconds[term as usize]
    }
}

/// Allocated bytes, by the size of their tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocations {
    small: f64,
    pub(super) medium: f64,
    pub(super) mapped: f64,
}

impl Allocations {
    pub(super) fn of(bytes: f64) -> Self {
        let mut all = Self::default();
        *match bytes {
            ..SMALL_BYTES => &mut all.small,
            MAPPED_BYTES.. => &mut all.mapped,
            _ => &mut all.medium,
        } = bytes;
        all
    }

    /// Adds `other` so many `times`.
    pub fn add(&mut self, other: Self, times: f64) {
        self.small += times * other.small;
        self.medium += times * other.medium;
        self.mapped += times * other.mapped;
    }

    /// All of them.
    pub fn bytes(self) -> f64 {
        self.small + self.medium + self.mapped
    }

    /// The part of a step's peak that is tensors which make the heap grow and shrink.
    pub(super) fn medium_part_of(self, peak_bytes: f64) -> f64 {
        peak_bytes * self.medium / self.bytes().max(1.0)
    }
}
