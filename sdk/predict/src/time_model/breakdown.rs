//! [`TimeBreakdown`], the summed time of operators by kind. Its parts are the terms of the
//! regression that corrects a whole step.

use candle_meter_analysis::cost_model::{Allocations, Overlap};

use crate::fit::Features;
use crate::network::Workload;

/// Milliseconds of operators, by kind.
#[derive(Clone, Copy, Default)]
pub(crate) struct TimeBreakdown {
    /// Linear layers and convolutions.
    pub(crate) dense_ms: f64,
    /// Batched matrix products.
    pub(crate) batched_ms: f64,
    pub(crate) other_ms: f64,
    /// The launches of all of those.
    pub(crate) launch_ms: f64,
    /// What they allocate on a CPU.
    pub(crate) allocations: Allocations,
}

impl TimeBreakdown {
    fn parts(self) -> [f64; 4] {
        [
            self.dense_ms,
            self.batched_ms,
            self.other_ms,
            self.launch_ms,
        ]
    }

    pub(crate) fn total_ms(self) -> f64 {
        self.parts().iter().sum()
    }

    pub(crate) fn kernels_ms(self) -> f64 {
        self.dense_ms + self.batched_ms + self.other_ms
    }

    /// Only the times that add to a step with this `overlap`.
    pub(crate) fn overlapped(self, overlap: Overlap) -> Self {
        Self {
            dense_ms: overlap.gpu * self.dense_ms,
            batched_ms: overlap.gpu * self.batched_ms,
            other_ms: overlap.gpu * self.other_ms,
            launch_ms: overlap.host * self.launch_ms,
            ..self
        }
    }

    /// Adds `other` so many `times`.
    pub(crate) fn add(&mut self, other: Self, times: f64) {
        self.dense_ms += times * other.dense_ms;
        self.batched_ms += times * other.batched_ms;
        self.other_ms += times * other.other_ms;
        self.launch_ms += times * other.launch_ms;
        self.allocations.add(other.allocations, times);
    }

    /// The features of a whole step that has this breakdown.
    pub(crate) fn step_features(self, parameters: f64, workload: &Workload) -> Features {
        let [size, batch, seq] = [parameters.max(1.0), workload.batch, workload.seq].map(f64::ln);
        let (trains, bytes) = (f64::from(workload.trains()), workload.dtype.bytes());
        Features {
            terms: self.parts().into(),
            position: [
                2.0 * size,
                batch,
                2.0 * seq,
                2.0 * trains,
                bytes,
                0.0,
                0.0,
                0.0,
            ],
        }
    }
}
