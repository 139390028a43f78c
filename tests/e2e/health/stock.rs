//! candle-transformers' models as they are published, with no marks and no spans.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::stable_diffusion::resnet::{ResnetBlock2D, ResnetBlock2DConfig};
use candle_transformers::models::{bert, llama, mamba, t5, vit};
use serde_json::json;

use super::parts::{WIDTH, error, images, linears, random};
use super::{Broken, Loss, Program, adamw, program, tokens};

fn bert(vb: &VarBuilder<'static>, pool: fn(&Tensor) -> Result<Tensor>) -> Result<Loss> {
    let config = bert::Config {
        vocab_size: 10,
        hidden_size: WIDTH,
        intermediate_size: 16,
        num_attention_heads: 2,
        num_hidden_layers: 1,
        max_position_embeddings: 10,
        ..Default::default()
    };
    let model = bert::BertModel::load(vb.pp("bert"), &config)?;
    let [head] = linears(vb, ["head"]);
    Ok(Box::new(move |_| {
        error(&pool(&model.forward(&tokens(), &tokens().zeros_like()?, None)?)?.apply(&head)?)
    }))
}

fn llama(vb: &VarBuilder<'static>, _: bool) -> Result<Loss> {
    let config = llama::Config {
        vocab_size: 10,
        hidden_size: WIDTH,
        intermediate_size: 16,
        num_attention_heads: 2,
        num_key_value_heads: 1,
        num_hidden_layers: 1,
        max_position_embeddings: 10,
        ..llama::Config::config_7b_v2(false)
    };
    let model = llama::Llama::load(vb.clone(), &config)?;
    let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?;
    Ok(Box::new(move |_| {
        error(&model.forward(&tokens(), 0, &mut cache)?)
    }))
}

fn t5(vb: &VarBuilder<'static>, _: bool) -> Result<Loss> {
    let config = json!({
        "vocab_size": 10, "d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2,
        "relative_attention_num_buckets": 8, "dropout_rate": 0.0, "layer_norm_epsilon": 1e-6,
        "initializer_factor": 1.0, "is_encoder_decoder": false, "use_cache": false,
        "pad_token_id": 0, "eos_token_id": 1,
    });
    let mut model = t5::T5EncoderModel::load(vb.clone(), &serde_json::from_value(config).unwrap())?;
    Ok(Box::new(move |_| error(&model.forward(&tokens())?)))
}

fn vit(vb: &VarBuilder<'static>, _: bool) -> Result<Loss> {
    let config = vit::Config {
        hidden_size: WIDTH,
        num_hidden_layers: 1,
        num_attention_heads: 2,
        intermediate_size: 16,
        image_size: 4,
        patch_size: 2,
        num_channels: 2,
        ..vit::Config::vit_base_patch16_224()
    };
    let model = vit::Model::new(&config, 3, vb.clone())?;
    Ok(Box::new(move |step| {
        error(&model.forward(&images(4, step))?)
    }))
}

fn mamba(vb: &VarBuilder<'static>, _: bool) -> Result<Loss> {
    let config = mamba::Config {
        d_model: WIDTH,
        n_layer: 1,
        vocab_size: 10,
        pad_vocab_size_multiple: 1,
    };
    let model = mamba::Model::new(&config, vb.clone())?;
    Ok(Box::new(move |_| {
        let mut state = mamba::State::new(1, &config, DType::F32, &Device::Cpu)?;
        error(&model.forward(&tokens().get(0)?.narrow(0, 0, 1)?, &mut state)?)
    }))
}

pub(super) fn broken() -> Vec<Broken> {
    let cut = |program, layer, words, last_wrong| Broken {
        program,
        code: "gradient-cut",
        layer: Some(layer),
        words,
        last_wrong: Some(last_wrong),
    };
    let last_norm = "bert.encoder.layer.0.output.LayerNorm";
    vec![
        cut(
            program("BERT", |vb, _| {
                bert(vb, |x| x.get_on_dim(1, 0)?.contiguous())
            }),
            "head",
            &["layer_norm_slow"],
            last_norm,
        ),
        cut(
            program("BERT with a mean", |vb, _| bert(vb, |x| x.mean(1))),
            "head",
            &["layer_norm_slow"],
            last_norm,
        ),
        cut(
            program("Llama", llama),
            "lm_head",
            &["rms_norm_slow"],
            "model.layers.0.post_attention_layernorm",
        ),
        cut(
            program("T5", t5),
            "encoder.block.0.layer.0.SelfAttention",
            &["softmax_last_dim", "!rope"],
            "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
        ),
        cut(
            program("ViT", vit),
            "vit.encoder.layer.0.intermediate.dense",
            &["layer_norm_slow"],
            "vit.encoder.layer.0.layernorm_after",
        ),
        cut(
            program("Mamba", mamba),
            "embedding",
            &["rms_norm_slow"],
            "norm_f",
        ),
    ]
}

pub(super) fn healthy() -> Vec<(Program, bool)> {
    let block = program("Stable Diffusion's residual block", |vb, _| {
        let config = ResnetBlock2DConfig {
            groups: 1,
            temb_channels: Some(4),
            ..Default::default()
        };
        let block = ResnetBlock2D::new(vb.pp("block"), 2, config)?;
        Ok(Box::new(move |step| {
            error(&block.forward(&images(4, step), Some(&random((2, 4), 1)))?)
        }))
    });
    let probe = Program {
        optimizer: |vars, _| adamw(vars, "head"),
        ..program("a head on a frozen BERT", |vb, _| bert(vb, |x| x.mean(1)))
    };
    vec![(block, true), (probe, false)]
}
