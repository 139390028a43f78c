//! Migrates the memory record of release 0.1, which has no graph. In its place it has each stage's
//! largest tensors, from which that release estimated the working memory.

use serde::Deserialize;

use super::{Footprint, Memory, Stage, VariableSizes, sum};

const WORKING_TENSORS: u64 = 13;
const WORKING_WEIGHTS: u64 = 4;
/// It added the peak divided by this, for kernels' buffers.
const HEADROOM: u64 = 32;

#[derive(Deserialize)]
pub(crate) struct ReleasedMemory {
    parameter_bytes: u64,
    gradient_bytes: u64,
    optimizer_bytes: Option<u64>,
    other_bytes: Option<u64>,
    update_bytes: u64,
    samples: Option<u64>,
    stages: Vec<ReleasedStage>,
}

#[derive(Deserialize)]
struct ReleasedStage {
    name: Option<String>,
    path: Option<String>,
    recomputed: bool,
    output_bytes: u64,
    saved_bytes: u64,
    leftover_bytes: u64,
    largest_bytes: u64,
    largest_parameter_bytes: u64,
}

impl From<ReleasedMemory> for Memory {
    fn from(old: ReleasedMemory) -> Self {
        let stage = |stage: ReleasedStage| Stage {
            name: stage.name,
            path: stage.path,
            recomputed: stage.recomputed,
            drawn_bytes: 0,
            footprint: Footprint {
                saved_bytes: stage.saved_bytes,
                input_bytes: 0,
                output_bytes: stage.output_bytes,
                leftover_bytes: stage.leftover_bytes,
                working_bytes: sum([
                    stage.leftover_bytes,
                    stage.largest_bytes.saturating_mul(WORKING_TENSORS),
                ]),
                gradient_bytes: sum([
                    old.gradient_bytes,
                    stage
                        .largest_parameter_bytes
                        .saturating_mul(WORKING_WEIGHTS),
                ]),
            },
        };
        let largest = old.stages.iter().map(|stage| stage.largest_parameter_bytes);
        let mut memory = Self {
            optimized: VariableSizes {
                bytes: old.gradient_bytes,
                largest_bytes: largest.max().unwrap_or(0),
            },
            parameter_bytes: old.parameter_bytes,
            gradient_bytes: old.gradient_bytes,
            optimizer_bytes: old.optimizer_bytes,
            other_bytes: old.other_bytes,
            update_bytes: old.update_bytes,
            samples: old.samples,
            stages: old.stages.into_iter().map(stage).collect(),
            ..Self::default()
        };
        let peak_bytes = memory.level(|stage| stage.recomputed).peak_bytes;
        let headroom = peak_bytes.saturating_sub(old.gradient_bytes) / HEADROOM;
        let working = memory
            .stages
            .iter_mut()
            .map(|stage| &mut stage.footprint.working_bytes);
        for bytes in working.chain([&mut memory.update_bytes]) {
            *bytes = bytes.saturating_add(headroom);
        }
        memory
    }
}
