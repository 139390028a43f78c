//! Parses a user's own list of layers, in which each layer takes the output of the one before.

use candle_meter_input::{Error, excerpt, invalid, plain, require};
use serde_json::Value;

use super::fields::Fields;
use super::keys::{ENTRIES, FUNCTION, HEADS, INPUTS, KERNEL, KIND, Kind, OUTPUTS, REPEAT};
use super::layer::{
    Activation, Architecture, Attention, Cell, Convolution, Extent, Layer, LayerKind,
};
use super::sizes::{MAX_SIZE, check_sizes};
use super::workload::Workload;

const MAX_LAYERS: usize = 10_000;

/// The shape of one sample between two layers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SampleShape {
    /// The list gives no input, and no layer has fixed the shape yet.
    Unknown,
    /// A vector of this width, or one for each token.
    Vector(f64),
    /// `[channels, height, width]`.
    Image([f64; 3]),
}

impl SampleShape {
    /// Parses the list's key `input`.
    fn parse(input: &Value) -> Result<Self, Error> {
        let sizes = input
            .as_array()
            .map_or(std::slice::from_ref(input), Vec::as_slice);
        let sizes: Vec<_> = sizes
            .iter()
            .map(|size| size.as_f64().unwrap_or(0.0))
            .collect();
        for &size in &sizes {
            check_sizes([("input", size)])?;
        }
        match sizes[..] {
            [width] => Ok(Self::Vector(width)),
            [channels, height, width] => Ok(Self::Image([channels, height, width])),
            _ => Err(invalid!(
                "its input must be a width, or [channels, height, width]"
            )),
        }
    }

    /// Its rows and their width, if it is seen as a matrix.
    fn matrix(self) -> Option<(f64, f64)> {
        match self {
            Self::Unknown => None,
            Self::Vector(width) => Some((1.0, width)),
            Self::Image([channels, height, width]) => Some((height * width, channels)),
        }
    }
}

/// A parsed list, with its layers sized for one sample of one token.
#[derive(Clone, Debug)]
pub(super) struct LayerList {
    layers: Vec<Layer>,
    /// The output of the last layer so far.
    sample: SampleShape,
    /// The product of the `repeat`s around the entry that is being parsed.
    repeats: f64,
}

impl LayerList {
    pub(super) fn parse(json: &Value) -> Result<Self, Error> {
        let input = Fields(json).get(&["input"]);
        let sample = input.map_or(Ok(SampleShape::Unknown), SampleShape::parse)?;
        let mut list = Self {
            layers: Vec::new(),
            sample,
            repeats: 1.0,
        };
        list.add_all(Fields(json).get(&["layers"]).unwrap_or(json), "")?;
        require!(!list.layers.is_empty(), "it has no layers");
        Ok(list)
    }

    pub(super) fn takes_sequences(&self) -> bool {
        let is_sequential = |layer: &Layer| {
            matches!(
                layer.kind,
                LayerKind::Attention(_) | LayerKind::Recurrent { .. }
            )
        };
        self.layers.iter().any(is_sequential)
    }

    pub(super) fn lay_out(&self, workload: &Workload) -> Vec<Layer> {
        let (mut layers, tokens) = (self.layers.clone(), workload.batch * workload.seq);
        for layer in &mut layers {
            layer.rows *= tokens;
            if let LayerKind::Add { rows } = &mut layer.kind {
                *rows *= tokens;
            }
            if layer.extent == Extent::Rows && workload.seq > 1.0 {
                layer.extent = Extent::Sequence(workload.seq);
            }
        }
        layers
    }

    fn add_all(&mut self, entries: &Value, prefix: &str) -> Result<(), Error> {
        let entries = entries
            .as_array()
            .ok_or_else(|| invalid!("its layers must be a list"))?;
        for (index, entry) in entries.iter().enumerate() {
            let name = Fields(entry).get(&["name"]).and_then(Value::as_str);
            let path = format!("{prefix}{}", name.map_or(index.to_string(), excerpt));
            self.add_repeated(Fields(entry), &path)
                .map_err(|error| match error {
                    inner @ Error::At { .. } => inner,
                    error => error.at(format_args!("layer {path:?}")),
                })?;
        }
        Ok(())
    }

    fn add_repeated(&mut self, entry: Fields<'_>, path: &str) -> Result<(), Error> {
        let (before, outer_repeats) = (self.sample, self.repeats);
        let repeats = entry.size(REPEAT)?.unwrap_or(1.0);
        self.repeats *= repeats;
        require!(
            self.repeats <= MAX_SIZE,
            "it is repeated over a billion times"
        );
        match entry.get(&["layers"]) {
            Some(inner) => self.add_all(inner, &format!("{path}."))?,
            None => self.add(entry, path)?,
        }
        let stated = entry
            .size(INPUTS)?
            .filter(|_| before == SampleShape::Unknown);
        let before = stated.map_or(before, SampleShape::Vector);
        let keeps_shape = before == self.sample || before == SampleShape::Unknown;
        require!(
            repeats == 1.0 || keeps_shape,
            "it is repeated, but its output does not have the shape of its input"
        );
        require!(
            self.layers.len() <= MAX_LAYERS,
            "it is over the limit of {MAX_LAYERS} layers: use `repeat`"
        );
        self.repeats = outer_repeats;
        Ok(())
    }

    fn add(&mut self, entry: Fields<'_>, path: &str) -> Result<(), Error> {
        let kind: Kind = entry
            .name(KIND)?
            .ok_or_else(|| invalid!("it has no kind"))?;
        kind.check_keys(entry)?;
        let bias = entry.flag(&["bias"])?.unwrap_or(true);
        match kind {
            Kind::Embedding => {
                self.sample = SampleShape::Vector(entry.required_size(OUTPUTS)?);
                let entries = entry.required_size(ENTRIES)?;
                self.push(path, LayerKind::Embedding { entries });
            }
            Kind::Dense => {
                let inputs = self.project(entry)?;
                self.push(path, LayerKind::dense(inputs, bias));
            }
            Kind::Recurrent => {
                let inputs = self.project(entry)?;
                // A kind such as `gru` also names the cell.
                let cell = entry.name(&["cell"])?.or(entry.name(KIND).unwrap_or(None));
                let cell = cell.unwrap_or(Cell::Lstm);
                self.push(path, LayerKind::Recurrent { cell, inputs });
            }
            Kind::Attention => self.add_attention(entry, path)?,
            Kind::Convolution | Kind::Pool | Kind::MeanPool => {
                self.add_sliding_window(entry, path, kind, bias)?
            }
            Kind::Flatten => self.flatten(),
            _ => return self.add_shape_preserving(entry, path, kind),
        }
        if let Some(function) = entry.name::<Activation>(FUNCTION)? {
            self.push(
                &format!("{path}.{function}"),
                LayerKind::Activation(function),
            );
        }
        Ok(())
    }

    /// Flattens the sample and maps it to the entry's outputs. Returns the width of the input.
    fn project(&mut self, entry: Fields<'_>) -> Result<f64, Error> {
        self.flatten();
        let inputs = self.input_width(entry.size(INPUTS)?)?;
        self.sample = SampleShape::Vector(entry.required_size(OUTPUTS)?);
        Ok(inputs)
    }

    fn add_shape_preserving(
        &mut self,
        entry: Fields<'_>,
        path: &str,
        kind: Kind,
    ) -> Result<(), Error> {
        self.input_width(entry.size(INPUTS)?.or(entry.size(OUTPUTS)?))?;
        // A kind such as `relu` also names the function.
        let function = entry.name(FUNCTION)?.or(entry.name(KIND).unwrap_or(None));
        let rows = self.sample.matrix().map_or(1.0, |(rows, _)| rows);
        let kind = match kind {
            Kind::LayerNorm => LayerKind::LayerNorm,
            Kind::RmsNorm => LayerKind::RmsNorm,
            Kind::BatchNorm => LayerKind::BatchNorm,
            Kind::Dropout => LayerKind::Dropout,
            Kind::Residual => LayerKind::Add { rows },
            _ => LayerKind::Activation(function.ok_or_else(|| invalid!("it has no function"))?),
        };
        self.push(path, kind);
        Ok(())
    }

    fn add_attention(&mut self, entry: Fields<'_>, path: &str) -> Result<(), Error> {
        let is_image = matches!(self.sample, SampleShape::Image(_));
        require!(!is_image, "attention takes a sequence, not an image");
        let inputs = self.input_width(entry.size(INPUTS)?.or(entry.size(OUTPUTS)?))?;
        let heads = entry.required_size(HEADS)?;
        require!(
            inputs % heads == 0.0,
            "a width of {inputs} cannot be split among {heads} heads"
        );
        let is_masked = entry.flag(&["causal"])?.unwrap_or(false);
        let attention = Attention {
            style: if is_masked {
                Architecture::Gpt2
            } else {
                Architecture::TorchMha
            },
            is_fused: false,
            is_masked,
            heads,
            key_heads: heads,
            keys: None,
            dropout: entry.number(&["dropout"])?.is_some_and(|rate| rate > 0.0),
        };
        for name in ["query", "key", "value"] {
            self.push(&format!("{path}.{name}"), LayerKind::dense(inputs, true));
        }
        self.push(path, LayerKind::Attention(attention));
        self.push(&format!("{path}.output"), LayerKind::dense(inputs, true));
        Ok(())
    }

    /// Adds a convolution or a pooling layer.
    fn add_sliding_window(
        &mut self,
        entry: Fields<'_>,
        path: &str,
        kind: Kind,
        bias: bool,
    ) -> Result<(), Error> {
        let SampleShape::Image([channels, height, width]) = self.sample else {
            return Err(invalid!(
                "it needs an image: give the list an input such as [3, 224, 224]"
            ));
        };
        self.input_width(entry.size(INPUTS)?)?;
        let (kernel, is_pool) = (entry.required_size(KERNEL)?, kind != Kind::Convolution);
        let default_stride = if is_pool { kernel } else { 1.0 };
        let stride = entry.size(&["stride"])?.unwrap_or(default_stride);
        let padding_name = entry.get(&["padding"]).and_then(Value::as_str).map(plain);
        let padding = match padding_name.as_deref() {
            Some("same") => (kernel - 1.0) / 2.0,
            Some("valid") => 0.0,
            _ => entry.number(&["padding"])?.unwrap_or(0.0),
        };
        require!(
            (0.0..=kernel).contains(&padding),
            "its padding must be from 0 to the size of its kernel"
        );
        let (input, kernel) = ([height, width], [kernel; 2]);
        let conv = Convolution {
            input,
            kernel,
            input_channels: channels,
            stride,
            padding,
            bias,
        };
        let [rows, columns] = conv.output()?;
        let (outputs, kind) = match is_pool {
            true => (
                channels,
                LayerKind::Pool {
                    input,
                    kernel,
                    is_mean: kind == Kind::MeanPool,
                },
            ),
            false => (entry.required_size(OUTPUTS)?, LayerKind::Convolution(conv)),
        };
        self.sample = SampleShape::Image([outputs, rows, columns]);
        self.push(path, kind);
        Ok(())
    }

    fn flatten(&mut self) {
        if let Some((rows, width)) = self.sample.matrix() {
            self.sample = SampleShape::Vector(rows * width);
        }
    }

    /// The width of the next layer's input. If the layer has `stated` one, the two must agree.
    fn input_width(&mut self, stated: Option<f64>) -> Result<f64, Error> {
        match (self.sample.matrix(), stated) {
            (Some((_, given)), Some(stated)) if given != stated => Err(invalid!(
                "it takes a width of {stated}, but is given {given}"
            )),
            (Some((_, given)), _) => Ok(given),
            (None, Some(stated)) => {
                self.sample = SampleShape::Vector(stated);
                Ok(stated)
            }
            (None, None) => Err(invalid!(
                "the width of its input is not known: give it `inputs`"
            )),
        }
    }

    /// Adds a layer whose output is the current sample.
    fn push(&mut self, path: &str, kind: LayerKind) {
        let (rows, width) = self.sample.matrix().unwrap_or_default();
        self.layers.push(Layer {
            path: path.to_owned(),
            kind,
            rows,
            width,
            extent: match self.sample {
                SampleShape::Image([_, height, width]) => Extent::Image([height, width]),
                _ => Extent::Rows,
            },
            repeats: self.repeats,
        });
    }
}
