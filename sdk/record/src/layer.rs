//! Layers, their calls within a step, and sums of those calls.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// A layer's number within one run file. A parent's is lower than its children's.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct LayerId(pub u32);

impl LayerId {
    /// Stands for the forward and backward work that is outside every layer.
    pub const UNOWNED: Self = Self(0);
}

/// The path of [`LayerId::UNOWNED`].
pub const UNOWNED_PATH: &str = "(unowned)";
/// The kind of every row that is not a layer.
pub const RESERVED_KIND: &str = "reserved";

/// One layer instance. It is declared before its first call, and again if a later graph reveals
/// more of its parameters; the last declaration holds for the whole run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// The number by which calls refer to it.
    pub id: LayerId,
    /// The layer that calls it, if any.
    pub parent: Option<LayerId>,
    /// Its dot-separated name, unique in the run.
    pub path: String,
    /// What sort of layer it is.
    pub kind: String,
    /// Elements in its own trainable parameters. Unknown until a backward pass has been seen.
    pub parameters: Option<u64>,
    /// The shapes of those parameters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameter_shapes: Vec<Vec<usize>>,
    /// Whether it was found from the graph and the variables' names, and not marked by the program.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inferred: bool,
}

/// One call of a layer. Its figures leave out the calls inside it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The layer that was called.
    pub layer: LayerId,
    /// How many calls enclose it. Calls are stored in order of entry, so this gives the tree.
    pub depth: u16,
    /// Its own time, on the run's clock.
    pub own: Times,
    /// The same on the host's clock, if the run's is the device's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Times>,
    /// What it added to the graph, if a backward pass went through it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graph: Option<CallGraph>,
}

/// A layer's time in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// Time in the forward pass.
    pub forward_ns: Nanos,
    /// Time in the backward pass. Unknown if there was none, or if it could not be split by layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backward_ns: Option<Nanos>,
    /// The part of the backward time spent recomputing the forward pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recompute_ns: Option<Nanos>,
}

impl std::ops::Mul<u64> for Times {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self {
            forward_ns: self.forward_ns * factor,
            backward_ns: self.backward_ns.map(|time| time * factor),
            recompute_ns: self.recompute_ns.map(|time| time * factor),
        }
    }
}

impl std::ops::AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.forward_ns += other.forward_ns;
        if let Some(backward) = other.backward_ns {
            *self.backward_ns.get_or_insert_default() += backward;
        }
        if let Some(recompute) = other.recompute_ns {
            *self.recompute_ns.get_or_insert_default() += recompute;
        }
    }
}

/// A call's part of candle's graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallGraph {
    /// Tensor operations that lead to the loss.
    pub nodes: u64,
    /// Bytes that their results keep alive until the backward pass ends, each storage once.
    pub activation_bytes: u64,
    /// The same with the constants that it made, such as masks. A step's passes hold theirs one
    /// after another, so it is 0 in all but the layer's largest. `None` if it is `activation_bytes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retained_bytes: Option<u64>,
    /// Bytes that the results would have kept alive without recomputation.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub dropped_bytes: u64,
    /// The part of those two figures that is attention scores.
    #[serde(rename = "square_bytes", default, skip_serializing_if = "is_zero")]
    pub score_bytes: u64,
    /// The floating-point operations of its products and convolutions, in both passes. NaN if they
    /// are unknown.
    #[serde(default = "unknown")]
    pub flops: f64,
    /// The rows, inputs and outputs of those products, except attention's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub products: Vec<[f64; 3]>,
    /// The rows, sequence length and width of its attention. Each of attention's two products has
    /// rows × length × width terms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attention: Option<[f64; 3]>,
    /// The shape of the last operation's result, which is usually the layer's output.
    pub shape: Vec<usize>,
    /// Its element type, as candle names it.
    pub dtype: std::borrow::Cow<'static, str>,
}

impl CallGraph {
    /// What the call adds to the memory that its layer holds at one time.
    pub fn retained(&self) -> u64 {
        self.retained_bytes.unwrap_or(self.activation_bytes)
    }
}

fn is_zero(bytes: &u64) -> bool {
    *bytes == 0
}

fn unknown() -> f64 {
    f64::NAN
}

/// The sum of many calls of one layer, leaving out the calls inside them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerCost {
    /// How many calls.
    pub calls: u64,
    /// Their time, on the run's clock.
    pub own: Times,
    /// The same on the host's clock, if the run's is the device's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Times>,
    /// The sum of [`CallGraph::nodes`].
    pub nodes: u64,
    /// The sum of [`CallGraph::retained`].
    pub activation_bytes: u64,
    /// The sum of [`CallGraph::flops`].
    #[serde(default)]
    pub flops: f64,
    /// What release 0.1 stored in place of `flops`: the elements in the calls' results, and the
    /// second and last dimensions of the latest. Only the migration reads them.
    #[serde(rename = "outputs", default, skip_serializing)]
    pub(crate) released_outputs: u64,
    #[serde(rename = "widths", default, skip_serializing)]
    pub(crate) released_widths: [usize; 2],
}

impl From<&Call> for LayerCost {
    fn from(call: &Call) -> Self {
        let graph = call.graph.as_ref();
        Self {
            calls: 1,
            own: call.own,
            host: call.host,
            nodes: graph.map_or(0, |graph| graph.nodes),
            activation_bytes: graph.map_or(0, CallGraph::retained),
            flops: graph.map_or(0.0, |graph| graph.flops),
            ..Self::default()
        }
    }
}

impl std::ops::Mul<u64> for LayerCost {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self {
            calls: self.calls.saturating_mul(factor),
            own: self.own * factor,
            host: self.host.map(|host| host * factor),
            nodes: self.nodes.saturating_mul(factor),
            activation_bytes: self.activation_bytes.saturating_mul(factor),
            flops: self.flops * factor as f64,
            ..self
        }
    }
}

impl std::ops::AddAssign for LayerCost {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.own += other.own;
        if let Some(host) = other.host {
            *self.host.get_or_insert_default() += host;
        }
        self.nodes = self.nodes.saturating_add(other.nodes);
        self.activation_bytes = self.activation_bytes.saturating_add(other.activation_bytes);
        self.flops += other.flops;
    }
}
