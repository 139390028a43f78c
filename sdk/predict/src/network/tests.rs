//! Tests of the parsers of model descriptions.

use candle_meter_analysis::Dtype;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::{PredictionRequest, Predictor, Prior, TimeModels, count};

const STEP: Workload = Workload {
    batch: 2.0,
    seq: 16.0,
    dtype: Dtype::F32,
    framework: Framework::Candle,
    pass: Pass::Step,
    optimizer: Optimizer::AdamW,
};

fn parameters(json: &str, workload: Workload) -> Result<f64, Error> {
    Ok(count(&Network::parse(json)?, &workload)?.parameters)
}

#[test]
fn well_known_models_have_their_published_sizes() {
    for (config, expected) in [
        (
            r#""architectures": ["BertForMaskedLM"], "hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12, "vocab_size": 30522, "max_position_embeddings": 512"#,
            109_514_298,
        ),
        (
            r#""model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": null, "n_positions": 1024, "vocab_size": 50257"#,
            124_439_808,
        ),
        // OPT's table has two positions more than it takes.
        (
            r#""model_type": "opt", "hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12, "ffn_dim": 3072, "max_position_embeddings": 2048, "vocab_size": 50272"#,
            125_239_296 - 2 * 768,
        ),
        (
            r#""model_type": "gemma", "hidden_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "num_hidden_layers": 18, "intermediate_size": 16384, "vocab_size": 256000"#,
            2_506_172_416,
        ),
        (
            r#""model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256"#,
            8_030_261_248_u64,
        ),
        (
            r#""model_type": "t5", "d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6, "vocab_size": 32128"#,
            60_506_624,
        ),
        (
            r#""architectures": ["T5ForConditionalGeneration"], "d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8, "vocab_size": 32128, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false"#,
            76_961_152,
        ),
        (
            r#""model_type": "whisper", "d_model": 384, "encoder_layers": 4, "decoder_layers": 4, "encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 1536, "decoder_ffn_dim": 1536, "vocab_size": 51865"#,
            37_760_640,
        ),
    ] {
        assert_eq!(
            parameters(&format!("{{{config}}}"), STEP).unwrap(),
            expected as f64,
            "{config}"
        );
    }
}

#[test]
fn well_known_models_of_images_have_their_published_sizes() {
    for (config, expected) in [
        (
            r#""vit", "hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12"#,
            86_567_656,
        ),
        (r#""resnet""#, 25_557_032),
        (
            r#""resnet", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic""#,
            11_689_512,
        ),
    ] {
        let json = format!(r#"{{"model_type": {config}, "num_labels": 1000}}"#);
        assert_eq!(
            parameters(&json, Workload { seq: 1.0, ..STEP }).unwrap(),
            f64::from(expected)
        );
        assert!(
            parameters(&json, STEP)
                .unwrap_err()
                .to_string()
                .contains("--seq does not apply")
        );
    }
}

#[test]
fn a_list_passes_each_layers_shape_to_the_next() {
    let images = r#"{"input": [1, 28, 28], "layers": [
        {"kind": "conv2d", "out": 32, "kernel": 5, "activation": "relu"}, {"kind": "pool", "size": 2},
        {"Type": "Convolution", "filters": 64, "kernel_size": 3, "padding": "same"}, {"kind": "relu"},
        {"kind": "dense", "units": 10}]}"#;
    let expected = 32 * 26 + 64 * (32 * 9 + 1) + 10 * (64 * 12 * 12 + 1);
    assert_eq!(
        parameters(images, Workload { seq: 1.0, ..STEP }).unwrap(),
        f64::from(expected)
    );

    let tokens = r#"[{"kind": "embedding", "vocab": 100, "dim": 8},
        {"repeat": 3, "layers": [{"kind": "attention", "heads": 2}, {"kind": "residual"}, {"kind": "LayerNorm"}]},
        {"kind": "gru", "hidden": 4}]"#;
    assert_eq!(
        parameters(tokens, STEP).unwrap(),
        f64::from(800 + 3 * (4 * 72 + 16) + 12 * (8 + 4 + 2))
    );
}

#[test]
fn an_impossible_model_is_refused_with_its_cause() {
    let bert =
        r#""model_type": "bert", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 9"#;
    for (json, cause) in [
        (
            r#"{"model_type": "lama"}"#,
            r#""lama" is not a known architecture. The nearest are llama"#,
        ),
        (r#"{"hidden_size": 8}"#, "neither a model_type nor"),
        (
            &format!(r#"{{{bert}, "num_attention_heads": 5}}"#),
            "64 cannot be split among 5 heads",
        ),
        (
            &format!(r#"{{{bert}, "num_attention_heads": 0}}"#),
            "num_attention_heads is 0",
        ),
        (
            &format!(r#"{{{bert}, "n_head": 2, "max_position_embeddings": 8}}"#),
            "16 is longer than the model's 8",
        ),
        (
            r#"[{"kind": "dense", "in": 4, "out": 8}, {"kind": "dense", "in": 4, "out": 8}]"#,
            r#"layer "1": it takes a width of 4, but is given 8"#,
        ),
        (
            r#"[{"kind": "dense", "in": 4, "out": 8, "bais": false}]"#,
            "The nearest are bias",
        ),
        (
            r#"[{"kind": "dense", "in": 4, "out": 8, "repeat": 2}]"#,
            "does not have the shape of its input",
        ),
        (
            r#"[{"kind": "conv", "out": 8, "kernel": 3}]"#,
            "it needs an image",
        ),
        (
            r#"{"input": [3, 2, 2], "layers": [{"kind": "conv", "out": 8, "kernel": 3}]}"#,
            "does not fit",
        ),
        ("[]", "no layers"),
        (r#"{"model_type": "mamba"}"#, "record one small step"),
        (
            r#"{"model_type": "resnet", "depths": [2, 2]}"#,
            "must be as many",
        ),
        (
            r#"{"model_type": "vit", "hidden_size": 8, "num_attention_heads": 3}"#,
            "cannot be split among 3",
        ),
    ] {
        let message = parameters(json, STEP).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_list_is_refused_or_takes_longer_with_a_larger_batch(
        layers in prop::collection::vec((0..14_usize, prop::sample::select(&[1, 2, 4, 96, 1_000_000_000][..])), 1..5),
        is_an_image: bool,
        is_candle: bool,
        gpu in prop::sample::select(&["P4", "T4", "V100", "H100", "RTX 4090"][..]),
        dtype in prop::sample::select(&[Dtype::F32, Dtype::F16, Dtype::F64][..]),
    ) {
        let kinds = [
            r#""dense", "out": N"#, r#""attention", "heads": N"#, r#""layer_norm""#, r#""rms_norm""#, r#""gelu""#,
            r#""embedding", "vocab": N, "dim": 8"#, r#""conv", "out": N, "kernel": 3"#, r#""lstm", "hidden": N"#,
            r#""pool", "size": N"#, r#""softmax""#, r#""dropout""#, r#""residual""#,
            r#""batch_norm""#, r#""avg_pool", "size": N"#,
        ];
        let layer = |&(kind, size): &(usize, u32)| format!(r#"{{"kind": {}}}"#, kinds[kind].replace('N', &size.to_string()));
        let (input, layers) = (if is_an_image { "[4, 8, 8]" } else { "8" }, layers.iter().map(layer).collect::<Vec<_>>().join(","));
        let time = |batch| {
            let request = PredictionRequest {
                model: Some(Network::parse(&format!(r#"{{"input": {input}, "layers": [{layers}]}}"#))?),
                device: Some(gpu.into()),
                framework: Some(if is_candle { Framework::Candle } else { Framework::Pytorch }),
                batch: Some(batch),
                seq: Some(8),
                dtype: Some(dtype),
                ..PredictionRequest::default()
            };
            request.answer(&mut TimeModels::new(&Predictor::default(), Prior::built_in()), None).map(|prediction| prediction.step_ms)
        };
        if let (Ok(small), Ok(large)) = (time(1), time(4096)) {
            prop_assert!(0.0 < small.low && small.covers(small.value) && small.value < large.value);
        }
    }
}
