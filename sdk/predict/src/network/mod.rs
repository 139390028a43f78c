//! Parses a description of a model, either a Hugging Face `config.json` or a user's own list of
//! layers, and lays it out as [`Layer`]s for a [`Workload`]. The `lower` module takes those from
//! there.

mod description;
mod encoder_decoder;
mod fields;
mod hugging_face;
mod keys;
mod layer;
mod list;
mod sizes;
mod stack;
mod transformer;
mod vision;
mod workload;

use std::path::Path;

use candle_meter_input::{Error, in_file, invalid, read_file};
use serde_json::Value;

use self::description::Description;
use self::fields::Fields;
pub(crate) use self::layer::{
    Activation, Architecture, Attention, Cell, Convolution, Extent, Layer, LayerKind,
};
use self::list::LayerList;
pub(crate) use self::transformer::Head;
pub use self::transformer::Transformer;
pub use self::workload::{Framework, Optimizer, Pass, Workload};

/// A classifier's `config.json` with a hundred thousand labels is about 6 MiB.
const MAX_MIB: u64 = 16;

/// A model's description, independent of any batch size.
#[derive(Clone, Debug)]
pub struct Network(Description);

impl Network {
    /// Reads a Hugging Face `config.json`, a folder that has one, or a list of layers.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let path = if path.is_dir() {
            &path.join("config.json")
        } else {
            path
        };
        in_file(path, || Self::parse(&read_file(path, MAX_MIB)?))
    }

    /// Parses the text of such a file.
    pub fn parse(json: &str) -> Result<Self, Error> {
        let json: Value = serde_json::from_str(json)?;
        let is_list =
            json.is_array() || Fields(&json).get(&["layers"]).is_some_and(Value::is_array);
        Ok(Self(match is_list {
            true => Description::List(LayerList::parse(&json)?),
            false => hugging_face::parse(Fields(&json))?,
        }))
    }

    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Description::Transformer(model) => format!(
                "{} of {} blocks, with the head {}",
                model.architecture, model.layers, model.head
            ),
            Description::EncoderDecoder(model) => model.name(),
            Description::Vit(model) => model.name(),
            Description::ResNet(model) => model.name(),
            Description::List(_) => "a list of layers".to_owned(),
        }
    }

    pub(crate) fn takes_sequences(&self) -> bool {
        match &self.0 {
            Description::Transformer(_) | Description::EncoderDecoder(_) => true,
            Description::Vit(_) | Description::ResNet(_) => false,
            Description::List(list) => list.takes_sequences(),
        }
    }

    /// The layers that a step runs, sized for `workload`. Training adds a cross-entropy loss.
    pub(crate) fn layers(&self, workload: &Workload) -> Result<Vec<Layer>, Error> {
        workload.check()?;
        let mut layers = match &self.0 {
            Description::Transformer(model) => model.lay_out(workload)?,
            Description::EncoderDecoder(model) => model.lay_out(workload)?,
            Description::Vit(_) | Description::ResNet(_) if workload.seq > 1.0 => {
                return Err(invalid!(
                    "--seq does not apply to a model of images: their size is the file's image_size"
                ));
            }
            Description::Vit(model) => model.lay_out(workload.batch)?,
            Description::ResNet(model) => model.lay_out(workload.batch)?,
            Description::List(list) => list.lay_out(workload),
        };
        if let Some(last) = layers.last().filter(|_| workload.trains()) {
            layers.push(Layer {
                path: "loss".to_owned(),
                kind: LayerKind::CrossEntropy,
                repeats: 1.0,
                ..*last
            });
        }
        layers.retain(|layer| workload.trains() || !matches!(layer.kind, LayerKind::Dropout));
        Ok(layers)
    }
}

impl From<Transformer> for Network {
    fn from(model: Transformer) -> Self {
        Self(Description::Transformer(model))
    }
}

#[cfg(test)]
mod tests;
