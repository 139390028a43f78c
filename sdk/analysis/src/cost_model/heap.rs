//! The page faults of a step on a CPU.
//!
//! glibc maps each very large tensor afresh. It also returns the top of its heap to the kernel when a graph
//! is freed, so a share of the step's peak is faulted in again. Small tensors are scattered among blocks that
//! stay, and keep their pages.

use candle_meter_record::Runtime;
use serde::{Deserialize, Serialize};

use super::cost::{Allocations, Cost, Term};
use super::cpu::{Allocator, Cpu};

const PAGE_BYTES: f64 = 4096.0;
/// The share of the peak that is faulted in again with glibc's defaults. It is 0.3 to 1.3 in our benchmarks.
const USUAL_SHARE: f64 = 0.55;
/// With less than this, the heap is not trimmed.
const MIN_TRIMMED_SHARE: f64 = 0.1;
/// The usual share has the weight of a run with such a peak.
const PRIOR_BYTES: f64 = (256 << 10) as f64;
/// The system time of a fault where none was measured, and the most that a measured one can take.
const USUAL_FAULT_S: f64 = 2e-6;
const MAX_FAULT_S: f64 = 10e-6;
/// Faults cost this many times their system time, as they also empty the caches. With several threads,
/// the training thread waits for the others' faults too.
pub(crate) const FAULT_FACTORS: [f64; 2] = [1.15, 1.35];
/// They take up to this many times as long when several threads have them at once.
const MAX_CONTENTION: f64 = 3.0;
/// The usual time has the weight of so many faults in a step, as few are too small a part of the system time.
const PRIOR_FAULTS: f64 = 50.0;
/// It also has that of this share of the time in counting the cores, which has to be taken from the system time.
const COUNTING_ERROR: f64 = 0.3;

/// The kernel's work for the training thread in a mean step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageFaults {
    count: f64,
    system_s: f64,
}

impl PageFaults {
    pub(crate) fn of(runtime: &Runtime) -> Option<Self> {
        let (usage, steps) = (
            runtime.training.usage?,
            runtime.training.steps.max(1) as f64,
        );
        Some(Self {
            count: usage.page_faults as f64 / steps,
            system_s: usage.system_ns.as_secs() / steps,
        })
    }
}

/// How many page faults a step has, and what they cost. The default has none, as on a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Heap {
    /// The time of one fault of the training thread, with its share of the other threads' faults.
    pub fault_s: f64,
    /// The share of the peak in medium tensors that is faulted in, and that of all mapped tensors.
    shares: [f64; 2],
}

impl Heap {
    /// The relative standard deviation of the faults' time in a step unlike any that has run.
    pub const UNCERTAINTY: f64 = 0.5;

    /// What the allocator's settings suggest.
    pub fn expected(cpu: &Cpu) -> Self {
        let Allocator { trims, maps } = cpu.allocator;
        let factor = FAULT_FACTORS[usize::from(cpu.threads > 1)];
        Self {
            fault_s: factor * USUAL_FAULT_S,
            shares: [f64::from(trims) * USUAL_SHARE, f64::from(maps)],
        }
    }

    /// Takes the training thread's `measured` faults in a step with this cost and peak. A program may have changed its
    /// allocator's settings itself.
    pub fn fitted(self, measured: PageFaults, step: &Cost, peak_bytes: f64) -> Self {
        let ([medium_share, mapped_share], all) = (self.shares, step.allocations);
        let bytes = measured.count * PAGE_BYTES;
        let mapped_share = mapped_share.min((bytes + 1.0) / all.mapped);
        let medium_bytes = (bytes - mapped_share * all.mapped).max(0.0);
        let medium_share = (medium_bytes + medium_share * PRIOR_BYTES)
            / (all.medium_part_of(peak_bytes) + PRIOR_BYTES);
        let counting_s = step[Term::CoreCounting];
        let prior_faults = PRIOR_FAULTS + COUNTING_ERROR * counting_s / USUAL_FAULT_S;
        let timed_s = ((measured.system_s - counting_s).max(0.0) + prior_faults * USUAL_FAULT_S)
            / (measured.count + prior_faults);
        Self {
            fault_s: FAULT_FACTORS[0] * timed_s.min(MAX_FAULT_S),
            shares: [medium_share.min(1.5), mapped_share],
        }
    }

    /// The heap of a step that has this `likeness`, from 0 to 1, to the measured one. Where the heap is trimmed at
    /// all, a few small blocks decide how far, so another step's share is nearer to the usual one.
    pub fn for_other_step(mut self, likeness: f64) -> Self {
        if self.shares[0] >= MIN_TRIMMED_SHARE {
            self.shares[0] = USUAL_SHARE + likeness * (self.shares[0] - USUAL_SHARE);
        }
        self
    }

    /// The most time that faults can take when several threads write these tensors.
    pub(crate) fn max_parallel_seconds(&self, part: Allocations) -> f64 {
        MAX_CONTENTION * (part.medium + part.mapped) / PAGE_BYTES * self.fault_s
    }

    /// The time of the faults in a whole step with these allocations and this peak.
    pub fn step_seconds(&self, step: Allocations, peak_bytes: f64) -> f64 {
        self.seconds(step, step, peak_bytes)
    }

    /// The time of the faults in a `part` of a step with these allocations and this peak.
    pub fn seconds(&self, part: Allocations, step: Allocations, peak_bytes: f64) -> f64 {
        let medium_bytes = peak_bytes * part.medium / step.bytes().max(1.0);
        (self.shares[0] * medium_bytes + self.shares[1] * part.mapped) / PAGE_BYTES * self.fault_s
    }
}
