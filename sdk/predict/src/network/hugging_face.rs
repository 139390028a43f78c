//! Parses a Hugging Face `config.json`. A missing key has the default of the model's class in `transformers`.

use candle_meter_input::{Error, invalid, named, require};

use super::description::Description;
use super::encoder_decoder::EncoderDecoder;
use super::fields::Fields;
use super::layer::{Activation, Architecture};
use super::transformer::{Head, Transformer};
use super::vision::{ResNet, Vit};

named! {
    /// The models that are not one stack of blocks over tokens.
    enum ModelType: "architecture" {
        T5 = "t5" | "mt5",
        Whisper = "whisper",
        Vit = "vit",
        ResNet = "resnet",
    }
}

pub(super) fn parse(config: Fields<'_>) -> Result<Description, Error> {
    let experts = config.number(&["num_local_experts", "num_experts"])?;
    require!(
        experts.is_none_or(|experts| experts <= 1.0),
        "a mixture of experts cannot be predicted"
    );

    require!(
        config.get(&["quantization_config"]).is_none(),
        "a quantized model cannot be predicted"
    );

    // Old files name only a class, and those of the first BERTs name neither.
    let of_class = config
        .class()
        .and_then(|class| class.split("For").next()?.split("LMHead").next());
    let name = (config.text(&["model_type"])?)
        .or(of_class.map(|stem| stem.trim_end_matches("Model")))
        .or(config.get(&["type_vocab_size"]).map(|_| "bert"))
        .ok_or_else(|| invalid!("it has neither a model_type nor a list of layers"))?;
    Ok(match name.parse() {
        Ok(ModelType::T5) => Description::EncoderDecoder(EncoderDecoder::t5(config)?.into()),
        Ok(ModelType::Whisper) => {
            Description::EncoderDecoder(EncoderDecoder::whisper(config)?.into())
        }
        Ok(ModelType::Vit) => Description::Vit(Vit::parse(config)?),
        Ok(ModelType::ResNet) => Description::ResNet(ResNet::parse(config)?),
        Err(_) => {
            let advice = "The others are t5, whisper, vit and resnet. For any model, record one small step and predict from that run";
            let architecture = name
                .parse()
                .map_err(|unknown| invalid!("{unknown}. {advice}"))?;
            Description::Transformer(transformer(config, architecture)?)
        }
    })
}

fn transformer(config: Fields<'_>, architecture: Architecture) -> Result<Transformer, Error> {
    let (dropout, attention_dropout) = match architecture {
        Architecture::Bert | Architecture::Gpt2 => (true, true),
        Architecture::Opt | Architecture::TorchMha => (true, false),
        Architecture::Llama => (false, false),
    };
    let hidden = config.required_size(&["hidden_size", "n_embd", "dim"])?;
    let heads = config.required_size(&["num_attention_heads", "n_head", "n_heads"])?;
    let is_gemma = config
        .get(&["model_type"])
        .is_some_and(|name| name == "gemma");
    let has_class = |end| config.class().is_some_and(|class| class.ends_with(end));
    let is_tied = config
        .flag(&["tie_word_embeddings"])?
        .unwrap_or(architecture != Architecture::Llama || is_gemma);
    let model = Transformer {
        architecture,
        layers: config.required_size(&["num_hidden_layers", "n_layer", "n_layers"])?,
        hidden,
        heads,
        key_heads: config.size(&["num_key_value_heads"])?.unwrap_or(heads),
        head_size: config.size(&["head_dim"])?,
        word_size: config
            .size(&["word_embed_proj_dim"])?
            .filter(|&size| size != hidden),
        ffn: config
            .size(&["intermediate_size", "n_inner", "ffn_dim", "hidden_dim"])?
            .unwrap_or(4.0 * hidden),
        vocab: config.required_size(&["vocab_size"])?,
        positions: config.size(&["max_position_embeddings", "n_positions"])?,
        activation: config
            .name(&["hidden_act", "activation_function", "activation"])?
            .unwrap_or(Activation::default_for(architecture)),
        dropout: config.is_positive(&["hidden_dropout_prob", "resid_pdrop", "dropout"], dropout)?,
        attention_dropout: config.is_positive(
            &[
                "attention_probs_dropout_prob",
                "attn_pdrop",
                "attention_dropout",
            ],
            attention_dropout,
        )?,
        head: match architecture {
            _ if has_class("SequenceClassification") => Head::Classifier,
            _ if has_class("TokenClassification") || has_class("QuestionAnswering") => {
                Head::TokenClassifier
            }
            Architecture::Bert => Head::MaskedLm,
            _ if is_tied => Head::Lm,
            _ => Head::UntiedLm,
        },
        labels: config.labels()?,
    };
    model.check().map(|()| model)
}
