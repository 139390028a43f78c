//! The size of a step, and the sizes that a layer's time can go with.

use candle_meter_record::Step;
use serde::{Deserialize, Serialize};

/// 1, the batch, the sequence, the tokens, and the pairs of tokens that attention scores.
pub type Sizes = [f64; 5];
pub(super) const FIXED: usize = 0;
pub(super) const TOKENS: usize = 3;
pub(super) const PAIRS: usize = 4;

/// What nothing tells is 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub batch: f64,
    pub seq: f64,
}

impl Shape {
    /// By what the program says of the step, or else by its graph, or else as `usual`. A program may
    /// count only the tokens that are not `padding`, which a graph with attention then shows.
    pub(super) fn of(step: &Step, usual: Option<Self>, padding: &mut f64) -> Self {
        let outputs = || {
            step.calls
                .iter()
                .filter_map(|call| Some(&*call.graph.as_ref()?.shape))
        };
        let shown = outputs()
            .find(|shape| shape.len() == 3)
            .or_else(|| outputs().find(|shape| shape.len() > 1));
        let shown = shown.map(|shape| Self {
            batch: shape[0] as f64,
            seq: if let [_, seq, _] = *shape {
                seq as f64
            } else {
                1.0
            },
        });
        let fallback = shown.or(usual).unwrap_or(Self {
            batch: 1.0,
            seq: 1.0,
        });
        let count = |count: Option<u64>| count.filter(|&count| count > 0).map(|count| count as f64);
        let batch = count(step.values.samples)
            .unwrap_or(fallback.batch)
            .max(1.0);
        let counted = count(step.values.tokens).map(|tokens| tokens / batch);
        let has_attention = step.calls.iter().any(|call| {
            call.graph
                .as_ref()
                .is_some_and(|graph| graph.square_bytes > 0)
        });
        if let Some((shown, counted)) = shown.zip(counted).filter(|_| has_attention) {
            *padding = (shown.seq / counted).max(1.0);
        }
        let seq = counted.map_or(fallback.seq, |counted| *padding * counted);
        Self {
            batch,
            seq: seq.max(1.0),
        }
    }

    /// The mean of the steps that `sizes` are the sum of.
    pub fn mean(sizes: &Sizes) -> Self {
        Self {
            batch: sizes[1] / sizes[FIXED],
            seq: sizes[TOKENS] / sizes[1],
        }
    }

    pub fn sizes(self) -> Sizes {
        let tokens = self.batch * self.seq;
        [1.0, self.batch, self.seq, tokens, tokens * self.seq]
    }
}

/// What a layer's rows go with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rows {
    Samples = 1,
    Positions = 2,
    #[default]
    Tokens = 3,
}

impl Rows {
    pub(super) fn of(output: &[usize], shape: Shape) -> Self {
        match *output {
            [rows, _] | [rows, 1, _] if rows as f64 == shape.batch && shape.seq > 1.0 => {
                Self::Samples
            }
            [rows, _] | [1, rows, _] if rows as f64 == shape.seq && shape.batch > 1.0 => {
                Self::Positions
            }
            _ => Self::Tokens,
        }
    }
}

/// The least and the most of each size that has been seen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub least: Sizes,
    pub most: Sizes,
}

impl Range {
    pub(super) fn with(range: Option<Self>, sizes: Sizes) -> Self {
        let Self { least, most } = range.unwrap_or(Self {
            least: sizes,
            most: sizes,
        });
        Self {
            least: std::array::from_fn(|index| least[index].min(sizes[index])),
            most: std::array::from_fn(|index| most[index].max(sizes[index])),
        }
    }

    /// The log of the factor by which a step's sequence or tokens lie outside it.
    pub fn distance(&self, sizes: &Sizes) -> f64 {
        let beyond =
            |index: usize| (sizes[index] / self.most[index]).max(self.least[index] / sizes[index]);
        beyond(Rows::Positions as usize)
            .max(beyond(TOKENS))
            .max(1.0)
            .ln()
    }
}
