//! Gives the account of the same pass at another batch size or sequence length.

use super::{Footprint, Memory, Pass};
use crate::{Dimensions, SecondShape};

/// Resizes one account any number of times.
pub struct MemoryResizer<'a> {
    memory: &'a Memory,
    graph: Option<(&'a Pass, Dimensions)>,
}

impl<'a> MemoryResizer<'a> {
    /// Looks for the batch and the sequence in the account's graph.
    pub fn new(memory: &'a Memory) -> Self {
        Self::with_second_shape(memory, None)
    }

    /// The same, with another graph of the model to tell its dimensions apart.
    pub fn with_second_shape(memory: &'a Memory, second: Option<SecondShape<'_>>) -> Self {
        let sequence = memory
            .sequence()
            .map_or(0, |length| length.round() as usize);
        let graph = memory
            .pass
            .as_deref()
            .zip(memory.samples)
            .and_then(|(pass, batch)| {
                Some((
                    pass,
                    Dimensions::find(&pass.graph, batch.max(1) as usize, sequence, second)?
                        .for_memory(),
                ))
            });
        Self { memory, graph }
    }

    /// Whether it resizes the graph. If not, all activations are taken to grow with the tokens.
    pub fn has_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// The account at this batch size and sequence length, as in [`Memory::growth`].
    pub fn resize(&self, batch: Option<u64>, sequence: Option<u64>) -> Memory {
        let (old, factors) = (self.memory, self.memory.growth(batch, sequence));
        let (mut new, growth) = (old.clone(), factors[0] * factors[1]);
        if factors == [1.0; 2] {
            return new;
        }
        new.samples = old.samples.map(|samples| scale(samples, factors[0]));
        new.tokens = old.tokens.map(|tokens| scale(tokens, growth));
        (new.pass, new.curve) = (None, None);
        for stage in &mut new.stages {
            stage.footprint.scale_activations(growth);
        }
        if let Some((pass, dimensions)) = &self.graph {
            let resized = Pass {
                graph: dimensions.resize(&pass.graph, factors),
                stages: pass.stages.clone(),
                backend: pass.backend,
            };
            resized.measure(&mut new.stages);
            new.pass = Some(resized.into());
        }
        for (stage, before) in new.stages.iter_mut().zip(&old.stages) {
            // The masks of attention grow faster than the tokens, and are its block's largest draws.
            let saved_growth =
                stage.footprint.saved_bytes as f64 / before.footprint.saved_bytes.max(1) as f64;
            stage.drawn_bytes = scale(before.drawn_bytes, saved_growth);
        }
        new.unexplained_bytes = match old.peaks_in_forward && old.unexplained_bytes > 0 {
            true => {
                let in_forward = scale(old.own_peak_bytes() - old.held_bytes(), growth);
                in_forward.saturating_sub(new.level(|stage| stage.recomputed).peak_bytes)
            }
            false => scale(old.unexplained_bytes, growth),
        };
        new
    }
}

impl Footprint {
    pub(super) fn scale_activations(&mut self, factor: f64) {
        for bytes in [
            &mut self.saved_bytes,
            &mut self.input_bytes,
            &mut self.output_bytes,
            &mut self.leftover_bytes,
            &mut self.working_bytes,
        ] {
            *bytes = scale(*bytes, factor);
        }
    }
}

pub(super) fn scale(bytes: u64, factor: f64) -> u64 {
    (bytes as f64 * factor).ceil() as u64
}
