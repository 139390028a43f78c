//! T5 and Whisper: an encoder, and a decoder that attends to its result. A missing key has the default of
//! the model's class in `transformers`.

use candle_meter_input::{Error, invalid, require};

use super::fields::Fields;
use super::layer::{Activation, Convolution, Extent, Layer, LayerKind};
use super::stack::{Block, LayerStack};
use super::workload::Workload;

#[derive(Clone, Debug)]
pub(super) struct EncoderDecoder {
    input: Input,
    /// The block of each half, and how many it has. `T5EncoderModel` has no decoder.
    encoder: (Block, f64),
    decoder: Option<(Block, f64)>,
    vocab: f64,
    is_tied: bool,
}

#[derive(Clone, Copy, Debug)]
enum Input {
    /// T5's tokens. Their distances fall in so many buckets, each with a bias for the scores.
    Text { buckets: f64 },
    /// Whisper's spectrogram, which is padded to a fixed length. `positions` are those of each half.
    Audio { bins: f64, positions: [f64; 2] },
}

impl EncoderDecoder {
    pub(super) fn t5(config: Fields<'_>) -> Result<Self, Error> {
        let projection = config.text(&["feed_forward_proj"])?.unwrap_or("relu");
        let activation = match projection.trim_start_matches("gated-") {
            _ if projection == "gated-gelu" => Activation::GeluNew,
            name => name
                .parse()
                .map_err(|_| invalid!("its feed_forward_proj is not a known activation"))?,
        };
        let (hidden, heads) = (
            config.required_size(&["d_model"])?,
            config.required_size(&["num_heads"])?,
        );
        let mut block = Block {
            head_size: config.size(&["d_kv"])?.unwrap_or(64.0),
            is_gated: projection.starts_with("gated-"),
            norm: LayerKind::RmsNorm,
            dropout: config.is_positive(&["dropout_rate"], true)?,
            ..Block::plain(hidden, heads, config.required_size(&["d_ff"])?, activation).masked()
        };
        block.attention.dropout = block.dropout;
        let layers = config.required_size(&["num_layers"])?;
        let has_decoder = config
            .class()
            .is_none_or(|class| !class.ends_with("EncoderModel"));
        Ok(Self {
            input: Input::Text {
                buckets: config
                    .size(&["relative_attention_num_buckets"])?
                    .unwrap_or(32.0),
            },
            encoder: (block, layers),
            decoder: has_decoder.then_some((
                block,
                config.size(&["num_decoder_layers"])?.unwrap_or(layers),
            )),
            vocab: config.required_size(&["vocab_size"])?,
            is_tied: config.flag(&["tie_word_embeddings"])?.unwrap_or(true),
        })
    }

    pub(super) fn whisper(config: Fields<'_>) -> Result<Self, Error> {
        let half = |name: &str| {
            let size = |key: &str| config.required_size(&[&format!("{name}_{key}")]);
            let activation = config
                .name(&["activation_function"])?
                .unwrap_or(Activation::Gelu);
            let mut block = Block::plain(
                config.required_size(&["d_model"])?,
                size("attention_heads")?,
                size("ffn_dim")?,
                activation,
            );
            block.has_key_bias = false;
            block.dropout = config.is_positive(&["dropout"], false)?;
            block.attention.dropout = config.is_positive(&["attention_dropout"], false)?;
            Ok::<_, Error>((block.check()?, size("layers")?))
        };
        let (encoder, (decoder, layers)) = (half("encoder")?, half("decoder")?);
        let size = |key, default| Ok::<_, Error>(config.size(&[key])?.unwrap_or(default));
        Ok(Self {
            input: Input::Audio {
                bins: size("num_mel_bins", 80.0)?,
                positions: [
                    size("max_source_positions", 1500.0)?,
                    size("max_target_positions", 448.0)?,
                ],
            },
            encoder,
            decoder: Some((decoder.masked(), layers)),
            vocab: config.required_size(&["vocab_size"])?,
            is_tied: config.flag(&["tie_word_embeddings"])?.unwrap_or(true),
        })
    }

    pub(super) fn name(&self) -> String {
        let family = if matches!(self.input, Input::Text { .. }) {
            "t5"
        } else {
            "whisper"
        };
        let decoder = self.decoder.map_or(0.0, |(_, layers)| layers);
        format!(
            "{family} of {} encoder and {decoder} decoder blocks",
            self.encoder.1
        )
    }

    /// The sequence is the decoder's, and T5's encoder has as many tokens.
    pub(super) fn lay_out(
        &self,
        &Workload { batch, seq, .. }: &Workload,
    ) -> Result<Vec<Layer>, Error> {
        let (hidden, is_audio) = (
            self.encoder.0.hidden,
            matches!(self.input, Input::Audio { .. }),
        );
        let mut layers = LayerStack::new(batch, Extent::Sequence(seq), is_audio);
        layers.begin("encoder.", 1.0);
        match self.input {
            Input::Text { .. } => layers.add(
                "words",
                LayerKind::Embedding {
                    entries: self.vocab,
                },
                hidden,
            ),
            Input::Audio {
                bins,
                positions: [positions, longest],
            } => {
                require!(
                    seq <= longest,
                    "a sequence of {seq} is longer than the model's {longest} positions"
                );
                for (name, channels, stride) in [("conv1", bins, 1.0), ("conv2", hidden, 2.0)] {
                    let input = [1.0, 2.0 * positions];
                    let conv = Convolution {
                        input,
                        input_channels: channels,
                        kernel: [1.0, 3.0],
                        stride,
                        padding: 1.0,
                        bias: true,
                    };
                    layers.convolution(name, conv, hidden)?;
                    layers.add(
                        &format!("{name}.activation"),
                        LayerKind::Activation(Activation::Gelu),
                        hidden,
                    );
                }
                layers.reshape(Extent::Sequence(positions));
                layers.positions(positions, hidden);
            }
        }
        let encoded = layers.extent.positions();
        self.add_half(&mut layers, "encoder", self.encoder, None);
        let Some(decoder) = self.decoder else {
            return Ok(layers.all);
        };
        layers.begin("decoder.", 1.0);
        layers.reshape(Extent::Sequence(seq));
        match self.input {
            Input::Text { .. } => {
                layers.add("words", LayerKind::Select { from: self.vocab }, hidden)
            }
            Input::Audio {
                positions: [_, longest],
                ..
            } => {
                layers.add(
                    "words",
                    LayerKind::Embedding {
                        entries: self.vocab,
                    },
                    hidden,
                );
                layers.positions(longest, hidden);
            }
        }
        self.add_half(&mut layers, "decoder", decoder, Some(encoded));
        layers.begin("head.", 1.0);
        layers.add(
            "decoder",
            LayerKind::Dense {
                inputs: hidden,
                bias: false,
                tied: self.is_tied,
            },
            self.vocab,
        );
        Ok(layers.all)
    }

    fn add_half(
        &self,
        layers: &mut LayerStack,
        name: &str,
        (block, count): (Block, f64),
        encoded: Option<f64>,
    ) {
        if let Input::Text { buckets } = self.input {
            let pairs = layers.extent.positions().powi(2);
            layers.lookup("distances", pairs, buckets, block.attention.heads);
        }
        layers.begin(&format!("{name}.blocks.*."), count);
        block.lay_out(layers, encoded);
        layers.begin(&format!("{name}."), 1.0);
        layers.add("norm", block.norm, block.hidden);
    }
}
