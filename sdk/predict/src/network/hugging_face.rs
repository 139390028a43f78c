//! Parses a Hugging Face `config.json` into a [`Transformer`]. A missing key has the default of the
//! model's class in `transformers`.

use candle_meter_input::{Error, invalid, require};
use serde_json::Value;

use super::fields::Fields;
use super::layer::{Activation, Architecture};
use super::transformer::{Head, Transformer};

pub(super) fn parse(config: Fields<'_>) -> Result<Transformer, Error> {
    let class = config
        .get(&["architectures"])
        .and_then(|list| list.get(0)?.as_str());
    let architecture = match config.name(&["model_type"])? {
        Some(architecture) => architecture,
        // Old files name only a class, and those of the first BERTs name neither.
        None => match class.and_then(|class| class.split("For").next()?.split("LMHead").next()) {
            Some(stem) => stem.trim_end_matches("Model").parse()?,
            None if config.get(&["type_vocab_size"]).is_some() => Architecture::Bert,
            None => return Err(invalid!("it has neither a model_type nor a list of layers")),
        },
    };
    let experts = config.number(&["num_local_experts", "num_experts"])?;
    require!(
        experts.is_none_or(|experts| experts <= 1.0),
        "a mixture of experts cannot be predicted"
    );

    require!(
        config.get(&["quantization_config"]).is_none(),
        "a quantized model cannot be predicted"
    );

    let (dropout, attention_dropout) = match architecture {
        Architecture::Bert | Architecture::Gpt2 => (0.1, 0.1),
        Architecture::Opt | Architecture::TorchMha => (0.1, 0.0),
        Architecture::Llama => (0.0, 0.0),
    };
    let is_on = |names, default| Ok::<_, Error>(config.number(names)?.unwrap_or(default) > 0.0);
    let hidden = config.required_size(&["hidden_size", "n_embd", "dim"])?;
    let heads = config.required_size(&["num_attention_heads", "n_head", "n_heads"])?;
    let is_gemma = config
        .get(&["model_type"])
        .is_some_and(|name| name == "gemma");
    let has_class = |end| class.is_some_and(|class| class.ends_with(end));
    let is_tied = config
        .flag(&["tie_word_embeddings"])?
        .unwrap_or(architecture != Architecture::Llama || is_gemma);
    let labels = config
        .get(&["id2label"])
        .and_then(Value::as_object)
        .map(|labels| labels.len().max(1) as f64);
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
        dropout: is_on(&["hidden_dropout_prob", "resid_pdrop", "dropout"], dropout)?,
        attention_dropout: is_on(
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
        labels: config.size(&["num_labels"])?.or(labels).unwrap_or(2.0),
    };
    model.check().map(|()| model)
}
