//! ViT and ResNet, which classify images. A missing key has the default of the model's class in
//! `transformers`.

use candle_meter_input::{Error, require};

use super::fields::Fields;
use super::layer::{Activation, Convolution, Extent, Layer, LayerKind};
use super::stack::{Block, LayerStack};

/// A ResNet's file has no size of image. It is trained on this one.
const IMAGE_SIZE: f64 = 224.0;
/// The inner convolutions of a bottleneck have this share of its channels.
const BOTTLENECK: f64 = 0.25;
const MAX_STAGES: usize = 100;

/// The images that a model takes, and its classes.
#[derive(Clone, Copy, Debug)]
struct Images {
    size: [f64; 2],
    channels: f64,
    labels: f64,
}

impl Images {
    fn parse(config: Fields<'_>) -> Result<Self, Error> {
        Ok(Self {
            size: config.pair(&["image_size"])?.unwrap_or([IMAGE_SIZE; 2]),
            channels: config.size(&["num_channels"])?.unwrap_or(3.0),
            labels: config.labels()?,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Vit {
    images: Images,
    patch: f64,
    block: Block,
    layers: f64,
}

impl Vit {
    pub(super) fn parse(config: Fields<'_>) -> Result<Self, Error> {
        let hidden = config.required_size(&["hidden_size"])?;
        let mut block = Block::plain(
            hidden,
            config.required_size(&["num_attention_heads"])?,
            config.size(&["intermediate_size"])?.unwrap_or(4.0 * hidden),
            config.name(&["hidden_act"])?.unwrap_or(Activation::Gelu),
        );
        block.dropout = config.is_positive(&["hidden_dropout_prob"], false)?;
        block.attention.dropout = config.is_positive(&["attention_probs_dropout_prob"], false)?;
        Ok(Self {
            images: Images::parse(config)?,
            patch: config.size(&["patch_size"])?.unwrap_or(16.0),
            block: block.check()?,
            layers: config.required_size(&["num_hidden_layers"])?,
        })
    }

    pub(super) fn name(&self) -> String {
        let [height, width] = self.images.size;
        format!(
            "vit of {} blocks, on images of {height} by {width}",
            self.layers
        )
    }

    pub(super) fn lay_out(&self, batch: f64) -> Result<Vec<Layer>, Error> {
        let (
            Images {
                size,
                channels,
                labels,
            },
            hidden,
        ) = (self.images, self.block.hidden);
        let mut layers = LayerStack::new(batch, Extent::Rows, true);
        layers.begin("embeddings.", 1.0);
        layers.table("class", 1.0, hidden);
        let conv = Convolution {
            input: size,
            input_channels: channels,
            kernel: [self.patch; 2],
            stride: self.patch,
            padding: 0.0,
            bias: true,
        };
        layers.convolution("patches", conv, hidden)?;
        let tokens = layers.extent.positions() + 1.0;
        layers.reshape(Extent::Sequence(tokens));
        layers.positions(tokens, hidden);
        layers.begin("blocks.*.", self.layers);
        self.block.lay_out(&mut layers, None);
        layers.begin("head.", 1.0);
        layers.add("norm", LayerKind::LayerNorm, hidden);
        layers.select(batch, hidden);
        layers.dense("classifier", hidden, labels);
        Ok(layers.all)
    }
}

#[derive(Clone, Debug)]
pub(super) struct ResNet {
    images: Images,
    stem_channels: f64,
    /// Each stage's blocks and channels.
    stages: Vec<(f64, f64)>,
    has_bottlenecks: bool,
    downsamples_first: bool,
    activation: Activation,
}

impl ResNet {
    pub(super) fn parse(config: Fields<'_>) -> Result<Self, Error> {
        let depths = config
            .sizes(&["depths"])?
            .unwrap_or(vec![3.0, 4.0, 6.0, 3.0]);
        let channels = config
            .sizes(&["hidden_sizes"])?
            .unwrap_or(vec![256.0, 512.0, 1024.0, 2048.0]);
        require!(
            depths.len() == channels.len() && (1..=MAX_STAGES).contains(&depths.len()),
            "its depths and hidden_sizes must be as many, from 1 to {MAX_STAGES}"
        );
        let kind = config
            .text(&["layer_type"])?
            .unwrap_or("bottleneck")
            .to_lowercase();
        require!(
            kind == "basic" || kind == "bottleneck",
            "its layer_type must be basic or bottleneck"
        );
        Ok(Self {
            images: Images::parse(config)?,
            stem_channels: config.size(&["embedding_size"])?.unwrap_or(64.0),
            stages: depths.into_iter().zip(channels).collect(),
            has_bottlenecks: kind == "bottleneck",
            downsamples_first: config
                .flag(&["downsample_in_first_stage"])?
                .unwrap_or(false),
            activation: config.name(&["hidden_act"])?.unwrap_or(Activation::Relu),
        })
    }

    pub(super) fn name(&self) -> String {
        let (blocks, [height, width]) = (
            self.stages.iter().map(|(blocks, _)| blocks).sum::<f64>(),
            self.images.size,
        );
        format!("resnet of {blocks} blocks, on images of {height} by {width}")
    }

    pub(super) fn lay_out(&self, batch: f64) -> Result<Vec<Layer>, Error> {
        let (mut layers, mut channels) = (
            LayerStack::new(batch, Extent::Image(self.images.size), true),
            self.stem_channels,
        );
        layers.begin("stem.", 1.0);
        convolve(
            &mut layers,
            "conv",
            [self.images.channels, channels],
            7.0,
            2.0,
        )?;
        layers.add(
            "activation",
            LayerKind::Activation(self.activation),
            channels,
        );
        // candle differentiates pooling only if its windows do not overlap.
        let input = layers.extent.image();
        layers.reshape(Extent::Image(input.map(|size| (size / 2.0).ceil())));
        layers.add(
            "pool",
            LayerKind::Pool {
                input,
                kernel: [2.0; 2],
                is_mean: false,
            },
            channels,
        );
        for (index, &(blocks, width)) in self.stages.iter().enumerate() {
            layers.begin(&format!("stage{}.first.", index + 1), 1.0);
            let stride = if index > 0 || self.downsamples_first {
                2.0
            } else {
                1.0
            };
            self.add_block(&mut layers, [channels, width], stride)?;
            if blocks > 1.0 {
                layers.begin(&format!("stage{}.*.", index + 1), blocks - 1.0);
                self.add_block(&mut layers, [width; 2], 1.0)?;
            }
            channels = width;
        }
        layers.begin("head.", 1.0);
        let input = layers.extent.image();
        layers.reshape(Extent::Image([1.0; 2]));
        layers.add(
            "pool",
            LayerKind::Pool {
                input,
                kernel: input,
                is_mean: true,
            },
            channels,
        );
        layers.reshape(Extent::Rows);
        layers.dense("classifier", channels, self.images.labels);
        Ok(layers.all)
    }

    fn add_block(
        &self,
        layers: &mut LayerStack,
        [inputs, width]: [f64; 2],
        stride: f64,
    ) -> Result<(), Error> {
        if inputs != width || stride > 1.0 {
            let extent = layers.extent;
            convolve(layers, "shortcut", [inputs, width], 1.0, stride)?;
            layers.reshape(extent);
        }
        let inner = (BOTTLENECK * width).floor().max(1.0);
        let convolutions = match self.has_bottlenecks {
            true => &[
                ([inputs, inner], 1.0, 1.0),
                ([inner; 2], 3.0, stride),
                ([inner, width], 1.0, 1.0),
            ][..],
            false => &[([inputs, width], 3.0, stride), ([width; 2], 3.0, 1.0)],
        };
        for (count, &(channels, kernel, stride)) in (1..).zip(convolutions) {
            convolve(layers, &format!("conv{count}"), channels, kernel, stride)?;
            if count == convolutions.len() {
                layers.residual("residual", width);
            }
            layers.add(
                &format!("activation{count}"),
                LayerKind::Activation(self.activation),
                channels[1],
            );
        }
        Ok(())
    }
}

/// A padded convolution, and its batch norm.
fn convolve(
    layers: &mut LayerStack,
    name: &str,
    [inputs, outputs]: [f64; 2],
    kernel: f64,
    stride: f64,
) -> Result<(), Error> {
    let (input, padding) = (layers.extent.image(), (kernel / 2.0).floor());
    let conv = Convolution {
        input,
        input_channels: inputs,
        kernel: [kernel; 2],
        stride,
        padding,
        bias: false,
    };
    layers.convolution(name, conv, outputs)?;
    layers.add(&format!("{name}.norm"), LayerKind::BatchNorm, outputs);
    Ok(())
}
