//! candle-transformers' models as they are published, seen through their spans alone.

use candle_core::{DType, Device, Result, Tensor};
use candle_meter::Summary;
use candle_transformers::models::{bert, llama, t5};
use serde_json::json;

use crate::support::{Bench, alone, row, warnings, with_spans};

fn tokens() -> Tensor {
    Tensor::new(&[[1u32, 2, 3, 4, 5]], &Device::Cpu).unwrap()
}

fn train<F: FnMut() -> Result<Tensor>>(build: impl FnOnce(&Bench) -> F) -> Summary {
    with_spans(|| {
        let bench = Bench::new();
        let mut forward = build(&bench);
        bench.train(|| forward()?.sqr()?.mean_all())
    })
}

/// The kinds of the layers in `parent`, each with those inside it, and its calls if they are not 1.
fn tree(summary: &Summary, parent: Option<&str>) -> String {
    let layers = summary.training.layers.iter();
    let inside = layers.filter(|row| row.kind != "reserved" && row.parent.as_deref() == parent);
    let described = inside.map(|row| match (tree(summary, Some(&row.path)), row.calls) {
        (inner, 1.0) if inner.is_empty() => row.kind.clone(),
        (inner, 1.0) => format!("{}({inner})", row.kind),
        (_, calls) => format!("{}*{calls}", row.kind),
    });
    described.collect::<Vec<_>>().join(" ")
}

#[test]
fn bert_has_its_tree_and_is_cut_at_its_last_layer_norm() {
    alone(|| {
        let summary = train(|bench| {
            let config = bert::Config {
                vocab_size: 20,
                hidden_size: 8,
                intermediate_size: 16,
                num_attention_heads: 2,
                num_hidden_layers: 2,
                max_position_embeddings: 10,
                ..Default::default()
            };
            let model = bert::BertModel::load(bench.vb().pp("bert"), &config).unwrap();
            let head = candle_nn::linear(8, 2, bench.vb().pp("head")).unwrap();
            let _unused = candle_nn::linear(8, 3, bench.vb().pp("other_head")).unwrap();
            move || {
                model
                    .forward(&tokens(), &tokens().zeros_like()?, None)?
                    .apply(&head)
            }
        });
        let layer = "layer(attn(self-attn(linear linear linear softmax) self-out(linear layer-norm)) \
                 inter(linear hidden-act) out(linear layer-norm))";
        let expected =
            format!("model(embeddings(layer-norm) encoder({layer} {layer})) linear loss");
        assert_eq!(tree(&summary, None), expected);

        assert_eq!(warnings(&summary), ["gradient-cut"]);
        let cut = &summary.findings[0];
        assert_eq!(
            cut.layer.as_deref(),
            Some("model.encoder.layer.1.out.layer-norm")
        );
        // The embeddings have 272 parameters, and each layer 600.
        for words in ["1472 of 1490 parameters", "`bert`", "layer_norm_slow"] {
            assert!(cut.message.contains(words), "{}", cut.message);
        }
        assert_eq!(summary.gradients.unwrap().unused_names, ["other_head"]);
        assert!(summary.verdict.contains("gradient-cut"));
    });
}

#[test]
fn llama_has_its_tree_and_is_cut_at_its_last_rms_norm() {
    alone(|| {
        let summary = train(|bench| {
            let config = llama::Config {
                vocab_size: 20,
                hidden_size: 8,
                intermediate_size: 16,
                num_attention_heads: 2,
                num_key_value_heads: 1,
                num_hidden_layers: 2,
                max_position_embeddings: 10,
                ..llama::Config::config_7b_v2(false)
            };
            let model = llama::Llama::load(bench.vb(), &config).unwrap();
            let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu).unwrap();
            move || model.forward(&tokens(), 0, &mut cache)
        });
        let block = "block(rms-norm attn(linear linear linear attn-rot*2 linear) rms-norm \
                 mlp(linear linear linear))";
        assert_eq!(
            tree(&summary, None),
            format!("{block} {block} rms-norm linear")
        );
        assert_eq!(row(&summary, "lm_head").parameters, Some(160));
        assert!(row(&summary, "lm_head").backward_ms > Some(0.0));

        assert_eq!(warnings(&summary), ["gradient-cut"]);
        let cut = &summary.findings[0];
        assert_eq!(cut.layer.as_deref(), Some("rms-norm"));
        assert!(cut.message.contains("rms_norm_slow") && cut.message.contains("rope_slow"));
        assert_eq!(summary.gradients.unwrap().unused, 0);
    });
}

#[test]
fn t5_has_its_tree_with_its_parameters_names_and_loses_its_queries_and_keys() {
    alone(|| {
        let summary = train(|bench| {
            let config = json!({
                "vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2,
                "relative_attention_num_buckets": 4, "dropout_rate": 0.0, "layer_norm_epsilon": 1e-6,
                "initializer_factor": 1.0, "is_encoder_decoder": true, "use_cache": false,
                "pad_token_id": 0, "eos_token_id": 1,
            });
            let config = serde_json::from_value(config).unwrap();
            let mut model = t5::T5ForConditionalGeneration::load(bench.vb(), &config).unwrap();
            move || model.forward(&tokens(), &tokens())
        });
        let attention = |bias: &str| {
            format!(
                "(layer-norm attention(linear linear linear attention-mm{bias} attention-sm linear))"
            )
        };
        let (first, plain) = (attention(" embedding"), attention(""));
        let feed = "layer-ff(layer-norm dense-act-dense(linear linear))";
        let stack = |rest: &str| {
            format!(
                "stack(embedding block(self-attn{first} {rest}) block(self-attn{plain} {rest}) layer-norm)"
            )
        };
        let decoder = stack(&format!("cross-attn{plain} {feed}"));
        let expected = format!("{} decode({decoder} decode-head)", stack(feed));
        assert_eq!(tree(&summary, None), expected);
        let dense = row(&summary, "encoder.block.1.layer.1.DenseReluDense.wi");
        assert_eq!(
            (dense.parameters, dense.flops),
            (Some(128), Some(6.0 * 5.0 * 128.0))
        );
        assert!(dense.backward_ms > Some(0.0));

        assert_eq!(warnings(&summary), ["gradient-cut"]);
        let cut = &summary.findings[0];
        assert!(
            cut.layer.as_ref().unwrap().ends_with("attention-sm"),
            "{cut:?}"
        );
        assert!(cut.message.contains("softmax_last_dim"));
        // Six attentions with two matrices each, and two tables of biases.
        assert_eq!(summary.gradients.unwrap().lost, 6 * 2 * 64 + 2 * 8);
    });
}
