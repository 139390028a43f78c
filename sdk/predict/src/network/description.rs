//! The kinds of model that can be described.

use super::encoder_decoder::EncoderDecoder;
use super::list::LayerList;
use super::transformer::Transformer;
use super::vision::{ResNet, Vit};

#[derive(Clone, Debug)]
pub(super) enum Description {
    Transformer(Transformer),
    EncoderDecoder(Box<EncoderDecoder>),
    Vit(Vit),
    ResNet(ResNet),
    List(LayerList),
}
