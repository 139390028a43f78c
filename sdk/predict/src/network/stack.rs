//! [`LayerStack`], which the parsers of `config.json` lay their layers out in, and the [`Block`] that all
//! their transformers repeat.

use candle_meter_input::{Error, require};

use super::layer::{Activation, Architecture, Attention, Convolution, Extent, Layer, LayerKind};

/// Collects layers. Its other fields apply to each layer that is added next.
pub(super) struct LayerStack {
    pub(super) all: Vec<Layer>,
    pub(super) prefix: String,
    pub(super) repeats: f64,
    pub(super) bias: bool,
    pub(super) rows: f64,
    pub(super) extent: Extent,
    batch: f64,
}

impl LayerStack {
    pub(super) fn new(batch: f64, extent: Extent, bias: bool) -> Self {
        let rows = batch * extent.positions();
        Self {
            all: Vec::new(),
            prefix: String::new(),
            repeats: 1.0,
            bias,
            rows,
            extent,
            batch,
        }
    }

    /// Begins a part of the model, which comes so many times.
    pub(super) fn begin(&mut self, prefix: &str, repeats: f64) {
        (self.prefix, self.repeats) = (prefix.to_owned(), repeats);
    }

    /// Gives each sample another shape.
    pub(super) fn reshape(&mut self, extent: Extent) {
        (self.rows, self.extent) = (self.batch * extent.positions(), extent);
    }

    pub(super) fn add(&mut self, name: &str, kind: LayerKind, width: f64) {
        self.all.push(Layer {
            path: format!("{}{name}", self.prefix),
            kind,
            rows: self.rows,
            width,
            extent: self.extent,
            repeats: self.repeats,
        });
    }

    pub(super) fn dense(&mut self, name: &str, inputs: f64, width: f64) {
        self.add(name, LayerKind::dense(inputs, self.bias), width);
    }

    pub(super) fn residual(&mut self, name: &str, width: f64) {
        self.add(name, LayerKind::Add { rows: self.rows }, width);
    }

    /// A table with a row for each of so many positions, of which the sequence's are looked up.
    pub(super) fn table(&mut self, name: &str, entries: f64, width: f64) {
        self.lookup(name, self.extent.positions(), entries, width);
    }

    /// A table of which so many `rows` are looked up, once for the whole batch.
    pub(super) fn lookup(&mut self, name: &str, rows: f64, entries: f64, width: f64) {
        let extent = self.extent;
        (self.rows, self.extent) = (rows, Extent::Rows);
        self.add(name, LayerKind::Embedding { entries }, width);
        self.reshape(extent);
    }

    /// Such a table, and its sum with the tokens.
    pub(super) fn positions(&mut self, entries: f64, width: f64) {
        self.table("positions", entries, width);
        self.add(
            "sum",
            LayerKind::Add {
                rows: self.extent.positions(),
            },
            width,
        );
    }

    /// Keeps so many of the tokens.
    pub(super) fn select(&mut self, rows: f64, width: f64) {
        let from = std::mem::replace(&mut self.rows, rows);
        self.extent = Extent::Rows;
        self.add("select", LayerKind::Select { from }, width);
    }

    /// The convolution's `input` is the samples' present extent.
    pub(super) fn convolution(
        &mut self,
        name: &str,
        conv: Convolution,
        width: f64,
    ) -> Result<(), Error> {
        self.reshape(Extent::Image(conv.output()?));
        self.add(name, LayerKind::Convolution(conv), width);
        Ok(())
    }
}

/// The sizes of a transformer's block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub(super) attention: Attention,
    pub(super) hidden: f64,
    pub(super) head_size: f64,
    pub(super) ffn: f64,
    pub(super) activation: Activation,
    /// Whether the activation is multiplied by a second projection.
    pub(super) is_gated: bool,
    pub(super) norm: LayerKind,
    /// Whether it normalises after each residual connection, and not before the sublayer.
    pub(super) is_post_norm: bool,
    pub(super) has_key_bias: bool,
    pub(super) dropout: bool,
}

impl Block {
    /// A block with layer norms before its sublayers, and no mask or dropout.
    pub(super) fn plain(hidden: f64, heads: f64, ffn: f64, activation: Activation) -> Self {
        let attention = Attention {
            style: Architecture::Bert,
            heads,
            key_heads: heads,
            is_fused: false,
            is_masked: false,
            keys: None,
            dropout: false,
        };
        Self {
            attention,
            hidden,
            head_size: hidden / heads,
            ffn,
            activation,
            is_gated: false,
            norm: LayerKind::LayerNorm,
            is_post_norm: false,
            has_key_bias: true,
            dropout: false,
        }
    }

    pub(super) fn check(self) -> Result<Self, Error> {
        let (hidden, heads) = (self.hidden, self.attention.heads);
        require!(
            self.head_size.fract() == 0.0,
            "a hidden size of {hidden} cannot be split among {heads} heads"
        );
        Ok(self)
    }

    /// The same block with a mask on its scores.
    pub(super) fn masked(mut self) -> Self {
        self.attention.is_masked = true;
        self
    }

    /// A decoder's block also attends to the `encoded` positions.
    pub(super) fn lay_out(&self, layers: &mut LayerStack, encoded: Option<f64>) {
        self.add_attention(layers, "attention", self.attention);
        if encoded.is_some() {
            let attention = Attention {
                is_masked: false,
                keys: encoded,
                ..self.attention
            };
            self.add_attention(layers, "cross_attention", attention);
        }
        let (hidden, ffn) = (self.hidden, self.ffn);
        self.add_sublayer(layers, "mlp", |layers| {
            layers.dense("mlp.up", hidden, ffn);
            layers.add(
                "mlp.activation",
                LayerKind::Activation(self.activation),
                ffn,
            );
            if self.is_gated {
                layers.dense("mlp.gate", hidden, ffn);
                layers.add("mlp.product", LayerKind::Gate, ffn);
            }
            layers.dense("mlp.down", ffn, hidden);
        });
    }

    fn add_attention(&self, layers: &mut LayerStack, name: &str, attention: Attention) {
        let [width, key_width] =
            [attention.heads, attention.key_heads].map(|heads| heads * self.head_size);
        let (hidden, part) = (self.hidden, |part: &str| format!("{name}.{part}"));
        self.add_sublayer(layers, name, |layers| {
            if attention.is_fused {
                layers.dense(&part("qkv"), hidden, width + 2.0 * key_width);
            } else {
                let extent = layers.extent;
                layers.dense(&part("query"), hidden, width);
                layers.reshape(attention.keys.map_or(extent, Extent::Sequence));
                layers.add(
                    &part("key"),
                    LayerKind::dense(hidden, layers.bias && self.has_key_bias),
                    key_width,
                );
                layers.dense(&part("value"), hidden, key_width);
                layers.reshape(extent);
            }
            layers.add(name, LayerKind::Attention(attention), width);
            layers.dense(&part("output"), width, hidden);
        });
    }

    fn add_sublayer(
        &self,
        layers: &mut LayerStack,
        name: &str,
        body: impl FnOnce(&mut LayerStack),
    ) {
        let norm = format!("{name}.norm");
        if !self.is_post_norm {
            layers.add(&norm, self.norm, self.hidden);
        }
        body(layers);
        if self.dropout {
            layers.add(&format!("{name}.dropout"), LayerKind::Dropout, self.hidden);
        }
        layers.residual(&format!("{name}.residual"), self.hidden);
        if self.is_post_norm {
            layers.add(&norm, self.norm, self.hidden);
        }
    }
}
