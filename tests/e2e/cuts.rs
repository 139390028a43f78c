//! Parameters that get no gradient, by accident and on purpose.

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor};
use candle_meter::{Metered, Summary, layer};
use candle_nn::{Optimizer, SGD, ops};

use crate::support::{Bench, alone, input, wait_until, warnings};

/// One step, in which an optimizer has the variables whose names start with `trained`.
fn train(bench: &Bench, trained: &str, output: impl Fn() -> Result<Tensor>) -> Summary {
    let mut variables = bench.vars.data().lock().unwrap().clone();
    variables.retain(|name, _| name.starts_with(trained));
    let mut optimizer = Metered::<SGD>::new(variables.into_values().collect(), 0.1).unwrap();
    let meter = bench.meter();
    let step = meter.step();
    optimizer
        .backward_step(&output().unwrap().sum_all().unwrap())
        .unwrap();
    drop(step);
    meter.finish().unwrap()
}

/// Trained, lost, frozen and unused parameters, and where the graph is said to end.
fn fates(summary: &Summary) -> ([u64; 4], Option<&str>) {
    let it = summary.gradients.as_ref().unwrap();
    let cut = summary.finding("gradient-cut");
    assert_eq!(cut.is_some(), it.lost > 0);
    let layer = cut.and_then(|cut| cut.layer.as_deref());
    ([it.trained, it.lost, it.frozen, it.unused], layer)
}

#[test]
fn a_fused_norm_is_named_with_no_layers_at_all_and_before_the_second_step() {
    alone(|| {
        let bench = Bench::new();
        let first = bench.linear("first");
        let norm = candle_nn::layer_norm(4, 1e-5, bench.vb().pp("ln_f")).unwrap();
        let (head, _spare) = (bench.linear("head"), bench.linear("spare"));
        let meter = bench.meter();
        let step = meter.step();
        let output = input()
            .apply(&first)
            .and_then(|x| x.apply(&norm)?.apply(&head));
        candle_meter::backward(&output.unwrap()).unwrap();
        drop(step);
        let file = meter.run_dir().unwrap().join("rank-0.jsonl");
        wait_until(|| std::fs::read_to_string(&file).is_ok_and(|run| run.contains("gradient-cut")));

        let summary = meter.finish().unwrap();
        assert_eq!(fates(&summary), ([20, 28, 0, 20], Some("head")));
        assert!(
            summary
                .findings
                .iter()
                .any(|finding| finding.message.contains("layer_norm_slow"))
        );
    });
}

#[test]
fn a_fused_softmax_in_attention_loses_only_the_queries_and_keys() {
    let bench = Bench::new();
    let [q, k, v] =
        ["q_proj", "k_proj", "v_proj"].map(|name| bench.linear(&format!("attn.{name}")));
    let summary = train(&bench, "", || {
        let scores = q.forward(&input())?.matmul(&k.forward(&input())?.t()?)?;
        ops::softmax_last_dim(&scores)?.matmul(&v.forward(&input())?)
    });
    assert_eq!(fates(&summary), ([20, 40, 0, 0], Some("attn")));
}

#[test]
fn any_other_operation_with_no_backward_pass_is_placed_by_its_layer() {
    let bench = Bench::new();
    let (body, head) = (bench.linear("body"), bench.linear("head"));
    let summary = train(&bench, "", || {
        layer("quantize", || body.forward(&input())?.round())?.apply(&head)
    });
    assert_eq!(fates(&summary), ([20, 20, 0, 0], Some("quantize")));
    let nothing = train(&bench, "", || {
        ops::softmax_last_dim(&input().apply(&body)?.apply(&head)?)
    });
    assert_eq!(fates(&nothing), ([0, 40, 0, 0], None));
}

#[test]
fn a_backbone_that_is_detached_or_left_out_of_the_optimizer_is_frozen() {
    let bench = Bench::new();
    let body = bench.linear("body.dense");
    let norm = candle_nn::layer_norm(4, 1e-5, bench.vb().pp("body.norm")).unwrap();
    let head = bench.linear("head");
    let left_out = train(&bench, "head", || {
        layer("norm", || input().apply(&body)?.apply(&norm))?.apply(&head)
    });
    let detached = train(&bench, "", || {
        let (x, bias) = (input().apply(&body)?, norm.bias().unwrap());
        let x = layer("norm", || {
            ops::layer_norm_slow(&x, norm.weight(), bias, 1e-5)
        })?;
        x.detach().apply(&head)
    });
    for summary in [left_out, detached] {
        assert_eq!(fates(&summary), ([20, 0, 28, 0], None));
        assert!(
            summary
                .to_string()
                .contains("20 trained, 28 frozen (`body`)")
        );
    }
}

#[test]
fn a_head_that_is_never_called_or_not_in_the_loss_is_unused() {
    let bench = Bench::new();
    let _early = candle_nn::linear(4, 3, bench.vb().pp("early")).unwrap();
    let (body, idle, head) = (
        bench.linear("body"),
        bench.linear("idle"),
        bench.linear("head"),
    );
    let statistics = candle_nn::batch_norm(4, 1e-5, bench.vb().pp("norm")).unwrap();
    let summary = train(&bench, "", || {
        let x = layer("body", || {
            statistics.forward_t(&body.forward(&input())?, true)
        })?;
        let x = layer("dropout", || ops::dropout(&x, 0.5))?;
        layer("softmax", || ops::softmax_last_dim(&idle.forward(&x)?))?.argmax(D::Minus1)?;
        head.forward(&x)
    });
    assert_eq!(fates(&summary), ([48, 0, 0, 35], None));
}

#[test]
fn a_pretrained_backbone_of_plain_tensors_is_no_cut() {
    let bench = Bench::new();
    let ones = Tensor::ones(4, DType::F32, &Device::Cpu).unwrap();
    let norm = candle_nn::LayerNorm::new(ones.clone(), ones, 1e-5);
    let _other = candle_nn::linear(4, 3, bench.vb().pp("other_head")).unwrap();
    let head = bench.linear("head");
    let summary = train(&bench, "", || {
        layer("norm", || input().apply(&norm))?.apply(&head)
    });
    assert_eq!(fates(&summary), ([20, 0, 0, 15], None));
}

#[test]
fn a_norm_is_known_by_its_shape_and_adapters_by_their_name() {
    alone(|| {
        let bench = Bench::new();
        let (head, first) = (bench.linear("head"), bench.linear("net.0"));
        let norm = candle_nn::layer_norm(4, 1e-5, bench.vb().pp("net.1")).unwrap();
        let summary = train(&bench, "", || {
            input().apply(&first)?.apply(&norm)?.apply(&head)
        });
        assert_eq!(fates(&summary), ([20, 28, 0, 0], Some("head")));

        for (name, codes) in [("lora_b", &["gradient-cut"][..]), ("body", &[])] {
            let bench = Bench::new();
            let (first, head) = (bench.linear(name), bench.linear("head"));
            let summary = train(&bench, "", || {
                ops::softmax_last_dim(&input().apply(&first)?)?.apply(&head)
            });
            assert_eq!(warnings(&summary), codes);
        }
    });
}

#[test]
fn a_generator_whose_turn_has_not_come_is_no_finding() {
    alone(|| {
        let bench = Bench::new();
        let generator = bench.linear("g.dense");
        let norm = candle_nn::batch_norm(4, 1e-5, bench.vb().pp("g.norm")).unwrap();
        let _waiting = Metered::<SGD>::new(bench.vars.all_vars(), 0.1).unwrap();
        let critic = bench.linear("critic");
        let summary = train(&bench, "critic", || {
            norm.forward_t(&input().apply(&generator)?, true)?
                .detach()
                .apply(&critic)
        });
        assert_eq!(warnings(&summary), [""; 0]);
    });
}
