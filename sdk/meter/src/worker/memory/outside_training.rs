//! Detects a peak outside training steps that is well above theirs, and gives the finding
//! `unused-graph` or `memory-outside-training`.

use std::sync::Arc;

use candle_meter_analysis::cell;
use candle_meter_record::{DEFAULT_PHASE, Finding, FindingCode, Memory, Part};
use rustc_hash::FxHashMap;

use crate::capture::Trace;

/// The peak must exceed that of training by both this size and this share of it.
const MIN_EXCESS_BYTES: u64 = 32 << 20;
const MIN_EXCESS_SHARE: f64 = 0.1;

#[derive(Default)]
pub(super) struct OutsideTraining {
    /// The highest reading since the last training step.
    highest: Option<Reading>,
    /// The peak of training before that reading, and what was held between its steps.
    training: Option<(u64, u64)>,
    /// The size of each phase's largest graph that had no backward pass, and its largest layer.
    graphs: FxHashMap<Arc<str>, (u64, Option<String>)>,
}

struct Reading {
    phase: Arc<str>,
    bytes: u64,
    part: Part,
    layer: Option<String>,
}

impl OutsideTraining {
    pub(super) fn add_reading(
        &mut self,
        phase: &Arc<str>,
        bytes: u64,
        part: Part,
        layer: Option<&str>,
    ) {
        if self
            .highest
            .as_ref()
            .is_none_or(|highest| bytes > highest.bytes)
        {
            let (phase, layer) = (phase.clone(), layer.map(String::from));
            self.highest = Some(Reading {
                phase,
                bytes,
                part,
                layer,
            });
        }
    }

    pub(super) fn add_graph<'a>(&mut self, trace: &Trace, path: impl Fn(usize) -> Option<&'a str>) {
        let Some(observed) = trace.observed.as_ref().filter(|_| trace.passes == 0) else {
            return;
        };
        let (bytes, layer) = self.graphs.entry(trace.phase.clone()).or_default();
        if observed.largest_bytes > *bytes {
            let calls = observed.bytes_of_call.iter();
            let largest = calls
                .filter_map(|(&call, &bytes)| Some((bytes, path(call)?)))
                .max();
            (*bytes, *layer) = (
                observed.largest_bytes,
                largest.map(|(_, path)| path.to_owned()),
            );
        }
    }

    /// Compares the readings so far with the training before them, or else with the first after.
    pub(super) fn check(&mut self, training_bytes: u64, account: &Memory) -> Option<Finding> {
        let now = (training_bytes, account.held_bytes());
        let (training_bytes, held_bytes) = self.training.replace(now).unwrap_or(now);
        let Reading {
            phase,
            bytes,
            part,
            layer,
        } = self.highest.take()?;
        let excess = bytes.saturating_sub(training_bytes);
        if excess < MIN_EXCESS_BYTES || (excess as f64) < MIN_EXCESS_SHARE * training_bytes as f64 {
            return None;
        }
        let place = match (&*phase, part) {
            (_, Part::Data) => "while data was loaded".to_owned(),
            (DEFAULT_PHASE, _) => "outside training steps".to_owned(),
            (phase, _) => format!("in the phase `{phase}`"),
        };
        let [peak, training] = [bytes, training_bytes].map(|bytes| cell::bytes(Some(bytes)));
        let facts = format!("Memory reached {peak} {place}, where training needed {training}");
        let graph = self
            .graphs
            .get(&phase)
            .filter(|graph| 2 * graph.0 >= bytes.saturating_sub(held_bytes));
        Some(match graph {
            Some((graph_bytes, layer)) => {
                let most = layer
                    .as_ref()
                    .map(|layer| format!(", most of all in `{layer}`"));
                let message = format!(
                    "{facts}. The model built a graph of {} there{}, and no backward pass used it. \
                     Evaluate a copy of the model whose weights are `var.as_detached_tensor()`, \
                     which share their memory and build no graph, or use a smaller batch.",
                    cell::bytes(Some(*graph_bytes)),
                    most.unwrap_or_default(),
                );
                Finding::new(FindingCode::UnusedGraph, message).in_layer(layer.clone())
            }
            None => {
                let running = layer
                    .as_ref()
                    .map(|layer| format!(" `{layer}` was running then."));
                let message = format!(
                    "{facts}.{} If that is loading or saving, do it in smaller parts. If it is an \
                     evaluation, use a smaller batch, or weights from `var.as_detached_tensor()`, \
                     which build no graph.",
                    running.unwrap_or_default(),
                );
                Finding::new(FindingCode::MemoryOutsideTraining, message).in_layer(layer)
            }
        })
    }
}
