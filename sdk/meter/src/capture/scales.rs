//! Decides which backward passes get an account of their memory: the first, and any that is larger.

use std::cmp::Ordering;

use candle_core::Tensor;
use candle_meter_record::Memory;

use super::{CallId, Gradients, Session, Trace};
use crate::gauge::held_bytes;
use crate::recompute::{Entry, account};

/// Kernels and the meter itself take their lasting buffers in the first steps. Later ones pay nothing.
const TARES: u32 = 4;

/// An account, with the call of each of its stages.
pub(crate) struct Weighing {
    pub(crate) memory: Memory,
    pub(crate) calls: Vec<CallId>,
}

#[derive(Default)]
pub(super) struct Scales {
    /// The most that was in use when one of the first steps began.
    held_bytes: Option<u64>,
    tares: u32,
    /// Whether that has risen since the last account.
    is_stale: bool,
    /// The most tensors' bytes in a pass so far, and how many blocks it recomputed.
    heaviest: Option<(usize, usize)>,
}

impl Scales {
    /// For the start of a step.
    pub(super) fn tare(&mut self, session: &Session) {
        if self.tares < TARES {
            self.tares += 1;
            let held = held_bytes(&session.device);
            if held > self.held_bytes {
                self.held_bytes = held;
                self.is_stale = true;
            }
        }
    }

    /// Returns nothing if this pass would tell nothing new.
    pub(super) fn weigh(
        &mut self,
        (trace, session): (&Trace, &Session),
        loss: &Tensor,
        gradients: Gradients<'_>,
        mut entries: Vec<Entry>,
    ) -> Option<Weighing> {
        let recomputed = entries.iter().filter(|entry| entry.is_recomputed()).count();
        let dropped = trace.dropped_surveys.iter().rev().take(recomputed);
        let graphs = trace.surveys.iter().next_back().into_iter().chain(dropped);
        let bytes = graphs
            .flat_map(|graph| graph.nodes)
            .map(|node| node.bytes)
            .sum();
        // A recomputed block's result is in both graphs, so another plan weighs a little less or more.
        // One that recomputes more has a lower peak, and the account is of the highest.
        let is_news = self
            .heaviest
            .is_none_or(|(most, blocks)| match recomputed.cmp(&blocks) {
                Ordering::Greater => bytes > most / 10 * 11,
                Ordering::Equal if !self.is_stale => bytes > most,
                _ => bytes > most / 10 * 9,
            });
        if !is_news || trace.surveys.is_empty() {
            return None;
        }
        (self.heaviest, self.is_stale) = (Some((bytes, recomputed)), false);

        if entries.is_empty() {
            let blocks = trace.calls.blocks().into_iter();
            entries.extend(blocks.map(|(call, made)| Entry::of_layer(call, made)));
        }
        let mapped = session.variables().parameters().unwrap_or_default();
        let known = (self.held_bytes, mapped.iter().map(|it| it.bytes).sum());
        let (memory, calls) = account(loss, gradients, &entries, known);
        Some(Weighing { memory, calls })
    }
}
