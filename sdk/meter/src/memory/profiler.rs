//! Decides which backward passes get a memory breakdown: the first, and any that is larger.

use std::cmp::Ordering;

use candle_core::{Device, Tensor};

use super::account::{Baseline, BlockCall, MemorySnapshot};
use super::gauge::allocated_bytes;
use crate::graph::{GradientSource, Parameter, Role, SnapshotList};

/// Kernels and the meter allocate their lasting buffers in the first steps, so only these are
/// sampled.
const BASELINE_STEPS: u32 = 4;

#[derive(Default)]
pub(crate) struct MemoryProfiler {
    /// The most that was allocated when one of the first steps began.
    baseline_bytes: Option<u64>,
    baseline_samples: u32,
    /// Whether the baseline has risen since the last snapshot.
    is_stale: bool,
    /// The graph size in bytes of the last pass that got a snapshot, and how many blocks it
    /// recomputed.
    largest_pass: Option<(u64, usize)>,
}

impl MemoryProfiler {
    /// To be called at the start of each step.
    pub(crate) fn sample_baseline(&mut self, device: &Device) {
        if self.baseline_samples < BASELINE_STEPS {
            self.baseline_samples += 1;
            let allocated = allocated_bytes(device);
            if allocated > self.baseline_bytes {
                self.baseline_bytes = allocated;
                self.is_stale = true;
            }
        }
    }

    /// Whether the pass of the last of the `graphs` should get a snapshot. If so, later passes are
    /// compared with it. `dropped` has the graphs of its recomputed `blocks`.
    pub(crate) fn is_new_peak(
        &mut self,
        graphs: &SnapshotList,
        dropped: &SnapshotList,
        blocks: &[BlockCall],
    ) -> bool {
        let Some(last) = graphs.iter().next_back() else {
            return false;
        };
        let recomputed = blocks.iter().filter(|block| block.is_recomputed()).count();
        let graphs = dropped.iter().rev().take(recomputed).chain([last]);
        let bytes = graphs
            .flat_map(|graph| graph.with_role(Role::Differentiated))
            .map(|node| node.bytes)
            .sum();
        // A recomputed block's result is in both graphs, so the same pass under another plan has a
        // slightly different size. A plan that recomputes more has a lower peak, and the snapshot
        // should be of the highest.
        let is_larger = |(most, blocks): (u64, usize)| match recomputed.cmp(&blocks) {
            Ordering::Greater => bytes > most / 10 * 11,
            Ordering::Equal if !self.is_stale => bytes > most,
            _ => bytes > most / 10 * 9,
        };
        let is_new_peak = self.largest_pass.is_none_or(is_larger);
        if is_new_peak {
            (self.largest_pass, self.is_stale) = (Some((bytes, recomputed)), false);
        }
        is_new_peak
    }

    /// `mapped` are the variables in the meter's maps.
    pub(crate) fn snapshot(
        &self,
        loss: &Tensor,
        gradients: GradientSource<'_>,
        blocks: &[BlockCall],
        mapped: &[Parameter],
        optimizer_moments: Option<u64>,
    ) -> MemorySnapshot {
        let baseline = Baseline {
            allocated_bytes: self.baseline_bytes,
            mapped_bytes: mapped.iter().map(|parameter| parameter.bytes).sum(),
            optimizer_moments,
        };
        MemorySnapshot::new(loss, gradients, blocks, baseline)
    }
}
