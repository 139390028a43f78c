//! A user's own list of layers, each of which takes the output of the one before.

use candle_meter_input::{Error, excerpt, invalid, plain, require};
use serde_json::Value;

use super::keys::{ENTRIES, FUNCTION, HEADS, INPUTS, KERNEL, KIND, Kind, OUTPUTS, REPEAT};
use super::{
    Activation, Architecture, Attention, Cell, Convolution, Fields, Layer, MAX_SIZE, Piece,
    Workload, check_sizes,
};

const MAX_LAYERS: usize = 10_000;

/// What one sample is, between two layers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sample {
    /// Not yet known.
    Input,
    /// A vector, or one for each token.
    Vector(f64),
    Image {
        channels: f64,
        height: f64,
        width: f64,
    },
}

impl Sample {
    /// Its rows and their width.
    fn matrix(self) -> Option<(f64, f64)> {
        match self {
            Self::Input => None,
            Self::Vector(width) => Some((1.0, width)),
            Self::Image {
                channels,
                height,
                width,
            } => Some((height * width, channels)),
        }
    }
}

/// Its layers are sized for a batch of one token.
#[derive(Clone, Debug)]
pub(super) struct List {
    layers: Vec<Layer>,
    sample: Sample,
    repeats: f64,
}

impl List {
    pub(super) fn parse(json: &Value) -> Result<Self, Error> {
        let input = Fields(json).get(&["input"]).map(|input| match input {
            Value::Array(sizes) => sizes
                .iter()
                .map(|size| size.as_f64().unwrap_or(0.0))
                .collect::<Vec<_>>(),
            size => vec![size.as_f64().unwrap_or(0.0)],
        });
        input
            .iter()
            .flatten()
            .try_for_each(|&size| check_sizes([("input", size)]))?;
        let sample = match input.as_deref() {
            None => Sample::Input,
            Some(&[width]) => Sample::Vector(width),
            Some(&[channels, height, width]) => Sample::Image {
                channels,
                height,
                width,
            },
            Some(_) => {
                return Err(invalid!(
                    "its input must be a width, or [channels, height, width]"
                ));
            }
        };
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
        let is_sequential =
            |layer: &Layer| matches!(layer.piece, Piece::Attention(_) | Piece::Recurrent { .. });
        self.layers.iter().any(is_sequential)
    }

    pub(super) fn lay_out(&self, workload: &Workload) -> Vec<Layer> {
        let (mut layers, tokens) = (self.layers.clone(), workload.batch * workload.seq);
        for layer in &mut layers {
            layer.rows *= tokens;
            if let Piece::Add { rows }
            | Piece::Convolution(Convolution {
                input_rows: rows, ..
            }) = &mut layer.piece
            {
                *rows *= tokens;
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
        let (before, outer, repeats) = (
            self.sample,
            self.repeats,
            entry.size(REPEAT)?.unwrap_or(1.0),
        );
        self.repeats *= repeats;
        require!(
            self.repeats <= MAX_SIZE,
            "it is repeated over a billion times"
        );
        match entry.get(&["layers"]) {
            Some(inner) => self.add_all(inner, &format!("{path}."))?,
            None => self.add(entry, path)?,
        }
        let stated = entry.size(INPUTS)?.filter(|_| before == Sample::Input);
        let before = stated.map_or(before, Sample::Vector);
        let keeps_shape = before == self.sample || before == Sample::Input;
        require!(
            repeats == 1.0 || keeps_shape,
            "it is repeated, but its output has not the shape of its input"
        );
        require!(
            self.layers.len() <= MAX_LAYERS,
            "it is over the limit of {MAX_LAYERS} layers: use `repeat`"
        );
        self.repeats = outer;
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
                self.sample = Sample::Vector(entry.needed_size(OUTPUTS)?);
                self.push(
                    path,
                    Piece::Embedding {
                        entries: entry.needed_size(ENTRIES)?,
                    },
                );
            }
            Kind::Dense | Kind::Recurrent => {
                self.flatten();
                let inputs = self.width(entry.size(INPUTS)?)?;
                self.sample = Sample::Vector(entry.needed_size(OUTPUTS)?);
                let cell = entry.name(&["cell"])?.or(entry.name(KIND).unwrap_or(None));
                self.push(
                    path,
                    match kind {
                        Kind::Dense => Piece::Dense {
                            inputs,
                            bias,
                            tied: false,
                        },
                        _ => Piece::Recurrent {
                            cell: cell.unwrap_or(Cell::Lstm),
                            inputs,
                        },
                    },
                );
            }
            Kind::Attention => self.add_attention(entry, path)?,
            Kind::Convolution | Kind::Pool => self.add_window(entry, path, kind, bias)?,
            Kind::Flatten => self.flatten(),
            _ => {
                self.width(entry.size(INPUTS)?.or(entry.size(OUTPUTS)?))?;
                let function = entry.name(FUNCTION)?.or(entry.name(KIND).unwrap_or(None));
                self.push(
                    path,
                    match kind {
                        Kind::LayerNorm => Piece::LayerNorm,
                        Kind::RmsNorm => Piece::RmsNorm,
                        Kind::Dropout => Piece::Dropout,
                        Kind::Residual => Piece::Add {
                            rows: self.sample.matrix().map_or(1.0, |(rows, _)| rows),
                        },
                        _ => Piece::Activation(
                            function.ok_or_else(|| invalid!("it has no function"))?,
                        ),
                    },
                );
                return Ok(());
            }
        }
        if let Some(function) = entry.name::<Activation>(FUNCTION)? {
            self.push(&format!("{path}.{function}"), Piece::Activation(function));
        }
        Ok(())
    }

    fn add_attention(&mut self, entry: Fields<'_>, path: &str) -> Result<(), Error> {
        require!(
            !matches!(self.sample, Sample::Image { .. }),
            "attention takes a sequence, not an image"
        );
        let inputs = self.width(entry.size(INPUTS)?.or(entry.size(OUTPUTS)?))?;
        let heads = entry.needed_size(HEADS)?;
        require!(
            inputs % heads == 0.0,
            "a width of {inputs} cannot be split among {heads} heads"
        );
        let dense = Piece::Dense {
            inputs,
            bias: true,
            tied: false,
        };
        for name in ["query", "key", "value"] {
            self.push(&format!("{path}.{name}"), dense);
        }
        let is_causal = entry.flag(&["causal"])? == Some(true);
        self.push(
            path,
            Piece::Attention(Attention {
                style: if is_causal {
                    Architecture::Gpt2
                } else {
                    Architecture::TorchMha
                },
                heads,
                key_heads: heads,
                dropout: entry.number(&["dropout"])?.is_some_and(|rate| rate > 0.0),
            }),
        );
        self.push(&format!("{path}.output"), dense);
        Ok(())
    }

    fn add_window(
        &mut self,
        entry: Fields<'_>,
        path: &str,
        kind: Kind,
        bias: bool,
    ) -> Result<(), Error> {
        let Sample::Image {
            channels,
            height,
            width,
        } = self.sample
        else {
            return Err(invalid!(
                "it needs an image: give the list an input such as [3, 224, 224]"
            ));
        };
        self.width(entry.size(INPUTS)?)?;
        let (kernel, is_pool) = (entry.needed_size(KERNEL)?, kind == Kind::Pool);
        let stride = entry
            .size(&["stride"])?
            .unwrap_or(if is_pool { kernel } else { 1.0 });
        let padding = match entry
            .get(&["padding"])
            .and_then(Value::as_str)
            .map(plain)
            .as_deref()
        {
            Some("same") => (kernel - 1.0) / 2.0,
            Some("valid") => 0.0,
            _ => entry.number(&["padding"])?.unwrap_or(0.0),
        };
        require!(
            (0.0..=kernel).contains(&padding),
            "its padding must be from 0 to its kernel"
        );
        let [rows, columns] =
            [height, width].map(|side| ((side + 2.0 * padding - kernel) / stride).floor() + 1.0);
        require!(
            rows.min(columns) >= 1.0,
            "a kernel of {kernel} does not fit an image of {height} by {width}"
        );
        let (window, outputs) = (
            kernel * kernel,
            if is_pool {
                channels
            } else {
                entry.needed_size(OUTPUTS)?
            },
        );
        self.sample = Sample::Image {
            channels: outputs,
            height: rows,
            width: columns,
        };
        self.push(
            path,
            match is_pool {
                true => Piece::Pool { window },
                false => Piece::Convolution(Convolution {
                    input_rows: height * width,
                    input_channels: channels,
                    window,
                    bias,
                }),
            },
        );
        Ok(())
    }

    fn flatten(&mut self) {
        if let Some((rows, width)) = self.sample.matrix() {
            self.sample = Sample::Vector(rows * width);
        }
    }

    /// Of what a layer is given, which it may have `stated` too.
    fn width(&mut self, stated: Option<f64>) -> Result<f64, Error> {
        match (self.sample.matrix(), stated) {
            (Some((_, given)), Some(stated)) if given != stated => Err(invalid!(
                "it takes a width of {stated}, but is given {given}"
            )),
            (Some((_, given)), _) => Ok(given),
            (None, Some(stated)) => {
                self.sample = Sample::Vector(stated);
                Ok(stated)
            }
            (None, None) => Err(invalid!(
                "the width of its input is not known: give it `inputs`"
            )),
        }
    }

    fn push(&mut self, path: &str, piece: Piece) {
        let (rows, width) = self.sample.matrix().unwrap_or_default();
        self.layers.push(Layer {
            path: path.to_owned(),
            piece,
            rows,
            width,
            repeats: self.repeats,
        });
    }
}
