//! The shape of a step, and the sizes derived from it that a layer's time can depend on.

use candle_meter_record::Step;
use serde::{Deserialize, Serialize};

/// The sizes of a step: the constant 1, the batch, the sequence length, the tokens, and the pairs
/// of tokens that attention scores.
pub type Sizes = [f64; 5];
pub(super) const CONSTANT: usize = 0;
pub(super) const TOKENS: usize = 3;
pub(super) const PAIRS: usize = 4;

/// A step's batch size and sequence length. An unknown one is 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// The number of samples.
    pub batch: f64,
    /// The number of tokens in each sample.
    pub seq: f64,
}

impl Shape {
    /// A step's shape, from the counts that the program reported, or else from its graph, or else
    /// `typical`. A program may count only the tokens that are not padding. A graph with attention
    /// shows the padded length, and then updates the ratio `padding`.
    pub(super) fn of(step: &Step, typical: Option<Self>, padding: &mut f64) -> Self {
        let graphs = || step.calls.iter().filter_map(|call| call.graph.as_ref());
        let outputs = || graphs().map(|graph| &*graph.shape);
        let from_graph = outputs()
            .find(|shape| shape.len() == 3)
            .or_else(|| outputs().find(|shape| shape.len() > 1));
        let from_graph = from_graph.map(|shape| Self {
            batch: shape[0] as f64,
            seq: if let [_, seq, _] = *shape {
                seq as f64
            } else {
                1.0
            },
        });
        let fallback = from_graph.or(typical).unwrap_or(Self {
            batch: 1.0,
            seq: 1.0,
        });
        let count = |count: Option<u64>| count.filter(|&count| count > 0).map(|count| count as f64);
        let batch = count(step.values.samples)
            .unwrap_or(fallback.batch)
            .max(1.0);
        let counted = count(step.values.tokens).map(|tokens| tokens / batch);
        let has_attention = graphs().any(|graph| graph.score_bytes > 0);
        if let Some((from_graph, counted)) = from_graph.zip(counted).filter(|_| has_attention) {
            *padding = (from_graph.seq / counted).max(1.0);
        }
        let seq = counted.map_or(fallback.seq, |counted| *padding * counted);
        Self {
            batch,
            seq: seq.max(1.0),
        }
    }

    /// The mean shape of the steps whose sizes sum to `sizes`.
    pub fn mean(sizes: &Sizes) -> Self {
        Self {
            batch: sizes[1] / sizes[CONSTANT],
            seq: sizes[TOKENS] / sizes[1],
        }
    }

    /// The sizes of one step of this shape.
    pub fn sizes(self) -> Sizes {
        let tokens = self.batch * self.seq;
        [1.0, self.batch, self.seq, tokens, tokens * self.seq]
    }
}

/// The size that a layer's number of rows grows with. Each value is its index in [`Sizes`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RowScaling {
    Samples = 1,
    Positions = 2,
    #[default]
    Tokens = 3,
}

impl RowScaling {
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

/// The minimum and maximum of each size that has been seen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SizeRange {
    #[serde(rename = "least")]
    pub(super) min: Sizes,
    #[serde(rename = "most")]
    pub(super) max: Sizes,
}

impl SizeRange {
    pub(super) fn with(range: Option<Self>, sizes: Sizes) -> Self {
        let Self { min, max } = range.unwrap_or(Self {
            min: sizes,
            max: sizes,
        });
        Self {
            min: std::array::from_fn(|index| min[index].min(sizes[index])),
            max: std::array::from_fn(|index| max[index].max(sizes[index])),
        }
    }

    /// The nearest shape whose batch and sequence are both within the range.
    pub fn nearest(&self, shape: Shape) -> Shape {
        let within = |size: f64, index: usize| size.min(self.max[index]).max(self.min[index]);
        Shape {
            batch: within(shape.batch, RowScaling::Samples as usize),
            seq: within(shape.seq, RowScaling::Positions as usize),
        }
    }

    /// How far a step's sequence length or tokens lie outside the range, as the log of the factor.
    pub fn distance(&self, sizes: &Sizes) -> f64 {
        let beyond =
            |index: usize| (sizes[index] / self.max[index]).max(self.min[index] / sizes[index]);
        beyond(RowScaling::Positions as usize)
            .max(beyond(TOKENS))
            .max(1.0)
            .ln()
    }
}
