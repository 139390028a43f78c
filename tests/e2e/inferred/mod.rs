//! Layers that the program does not mark.

mod adapters;
mod cuts;
mod repeats;

use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor};
use candle_meter::{Dropout, Recompute, Summary, backward, instrument_layer, layer};
use candle_meter_tests::models::plain_convnet;
use candle_nn::{Embedding, Init, Linear, VarBuilder, loss, ops};
use candle_transformers::models::resnet;

use crate::operators::Planted;
use crate::support::{
    Bench, assert_close, assert_exact, calls, input, on_manual_clock, paths, row,
};

/// The operators of a row's own nodes, with their calls, in alphabetical order.
fn own(summary: &Summary, path: &str) -> String {
    let operators = row(summary, path).operators.iter();
    let tracked = operators.filter(|row| !row.op.starts_with('('));
    let mut names: Vec<_> = tracked
        .map(|row| format!("{}*{}", row.op, row.calls))
        .collect();
    names.sort();
    names
        .join(" ")
        .replace("*1 ", " ")
        .trim_end_matches("*1")
        .to_owned()
}

fn tokens() -> Tensor {
    Tensor::new(&[[1u32, 2, 3], [3, 2, 1]], &Device::Cpu).unwrap()
}

/// A GPT with a tied head, whose layers are marked or not.
struct Gpt {
    vb: VarBuilder<'static>,
    is_marked: bool,
}

impl Gpt {
    fn mark(&self, name: &str, body: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        if self.is_marked {
            layer(name, body)
        } else {
            body()
        }
    }

    fn linear(&self, x: &Tensor, path: &str, outputs: usize) -> Result<Tensor> {
        let linear = candle_nn::linear(x.dim(D::Minus1)?, outputs, self.vb.pp(path))?;
        self.mark("linear", || linear.forward(x))
    }

    fn norm(&self, x: &Tensor, path: &str) -> Result<Tensor> {
        let get = |name| self.vb.pp(path).get_with_hints(4, name, Init::Const(1.0));
        let (weight, bias) = (get("weight")?, get("bias")?);
        self.mark("norm", || ops::layer_norm_slow(x, &weight, &bias, 1e-5))
    }

    fn attention(&self, x: &Tensor, path: &str) -> Result<Tensor> {
        let heads = |name| {
            let y = self.linear(x, &format!("{path}.{name}"), 4)?;
            y.reshape((2, 3, 2, 2))?.transpose(1, 2)?.contiguous()
        };
        let scores = heads("q")?.matmul(&heads("k")?.t()?)?;
        let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&heads("v")?)?;
        self.linear(
            &mixed.transpose(1, 2)?.reshape((2, 3, 4))?,
            &format!("{path}.out"),
            4,
        )
    }

    fn loss(&self) -> Result<Tensor> {
        let table: Embedding = candle_nn::embedding(5, 4, self.vb.pp("wte"))?;
        let mut x = self.mark("embedding", || table.forward(&tokens()))?;
        for block in ["h.0", "h.1"] {
            let path = |name| format!("{block}.{name}");
            x = self.mark("block", || {
                let normed = self.norm(&x, &path("ln1"))?;
                let x = (self.mark("attention", || self.attention(&normed, &path("attn")))? + &x)?;
                let normed = self.norm(&x, &path("ln2"))?;
                let mlp = self.mark("mlp", || {
                    let hidden = self.linear(&normed, &path("mlp.fc"), 8)?.gelu()?;
                    self.linear(&hidden, &path("mlp.proj"), 4)
                })?;
                mlp + x
            })?;
        }
        let head = Linear::new(
            table.embeddings().clone(),
            Some(self.vb.get(5, "head.bias")?),
        );
        let logits = self.mark("linear", || head.forward(&x))?;
        self.mark("loss", || {
            loss::cross_entropy(&logits.flatten_to(1)?, &tokens().flatten_all()?)
        })
    }
}

#[test]
fn a_transformer_has_the_same_rows_and_nodes_with_its_marks_and_without() {
    let [marked, plain] = [true, false].map(|is_marked| {
        let bench = Bench::new();
        let model = Gpt {
            vb: bench.vb(),
            is_marked,
        };
        model.loss().unwrap();
        bench.train(|| model.loss())
    });
    let mut found = paths(&plain.training.layers);
    found.retain(|&path| path != "h");
    assert_eq!(found, paths(&marked.training.layers));
    for path in found {
        let figures = |summary| {
            let row = row(summary, path);
            (
                row.calls,
                row.parameters,
                row.nodes,
                row.activation_bytes,
                row.flops,
            )
        };
        assert_eq!(figures(&plain), figures(&marked), "{path}");
        assert_eq!(own(&plain, path), own(&marked, path), "{path}");
        assert!(row(&plain, path).inferred && !row(&marked, path).inferred);
    }
    let kinds = ["wte", "h.0", "h.0.ln1", "h.0.attn.q", "head"].map(|path| &row(&plain, path).kind);
    assert_eq!(kinds, ["embedding", "module", "norm", "linear", "linear"]);
    assert_eq!(own(&plain, "(unowned)"), "");
}

#[test]
fn inferred_layers_have_their_planted_times_and_a_share_of_the_energy() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let [first, second] = ["net.first", "net.second"].map(|name| bench.linear(name));
        let slow = |layer: &Linear, x: &Tensor, planted| {
            let y = x.matmul(&layer.weight().t()?)?.apply_op1(planted)?;
            y.broadcast_add(layer.bias().unwrap())
        };
        let meter = bench.meter();
        for _ in 0..20 {
            let _step = meter.step();
            let x = slow(&first, &input(), Planted("slow", 20, 7)).unwrap();
            let x = x.apply_op1(Planted("slow", 10, 3)).unwrap();
            backward(&slow(&second, &x, Planted("slow", 30, 11)).unwrap()).unwrap();
        }
        let summary = meter.finish().unwrap();
        for (path, forward_ms, backward_ms) in [
            ("net.first", 20., 7.),
            ("net.second", 30., 11.),
            ("net", 60., 21.),
        ] {
            let row = row(&summary, path);
            assert_close(Some(row.forward_ms), forward_ms, 0.02);
            assert_exact(row.backward_ms, backward_ms);
            let share = row.total_ms / 81.0;
            assert_close(
                row.energy_j,
                share * summary.training.joules_per_step.unwrap(),
                1e-6,
            );
        }
    });
}

#[test]
fn the_work_between_outermost_layers_has_rows_of_its_own() -> Result<()> {
    let bench = Bench::new();
    let model = plain_convnet(&bench.vb())?;
    let images = Tensor::ones((1, 1, 28, 28), DType::F32, &Device::Cpu)?;
    let summary = bench.train(|| model(&images)?.sqr()?.mean_all());
    let expected = [
        "c1",
        "after_c1",
        "c2",
        "after_c2",
        "fc1",
        "after_fc1",
        "fc2",
        "loss",
    ];
    assert_eq!(paths(&summary.training.layers), expected);
    assert_eq!(own(&summary, "c1"), "add broadcast conv2d reshape");
    assert_eq!(own(&summary, "after_c2"), "max_pool2d reshape");
    assert_eq!(own(&summary, "after_fc1"), "mul relu");
    assert_eq!(
        (&*row(&summary, "c2").kind, row(&summary, "c2").parameters),
        ("conv2d", Some(3216))
    );
    assert_eq!(row(&summary, "(unowned)").nodes, Some(0));
    Ok(())
}

#[test]
fn a_stock_resnet_has_its_tree_and_nothing_unowned() -> Result<()> {
    let bench = Bench::new();
    let model = resnet::resnet18(2, bench.vb())?;
    let image = Tensor::ones((1, 3, 8, 8), DType::F32, &Device::Cpu)?;
    let meter = bench.meter();
    let step = meter.step();
    // candle cannot differentiate the stem's pooling, so this fails there, after all other layers.
    assert!(backward(&model.forward(&image)?.sum_all()?).is_err());
    drop(step);
    let summary = meter.finish()?;
    for (path, parent) in [
        ("layer2.0.downsample.1", "layer2.0.downsample"),
        ("layer4.1.bn2", "layer4.1"),
        ("layer4.1", "layer4"),
    ] {
        assert_eq!(row(&summary, path).parent.as_deref(), Some(parent));
    }
    assert_eq!(own(&summary, "layer1.0"), "add relu*2");
    assert_eq!(row(&summary, "(unowned)").nodes, Some(0));
    Ok(())
}

struct Block(candle_nn::Conv2d, candle_nn::BatchNorm, Dropout);

#[instrument_layer]
impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let x = x.apply(&self.0)?.apply_t(&self.1, train)?.relu()?;
        x.apply_t(&self.2, train)
    }
}

#[test]
fn candles_layers_get_rows_inside_a_marked_block() -> Result<()> {
    let bench = Bench::new();
    let vb = bench.vb().pp("stem");
    let conv = candle_nn::conv2d(1, 2, 3, Default::default(), vb.pp("conv"))?;
    let block = Block(
        conv,
        candle_nn::batch_norm(2, 1e-5, vb.pp("norm"))?,
        Dropout::new(0.5),
    );
    let images = Tensor::ones((2, 1, 4, 4), DType::F32, &Device::Cpu)?;
    let summary = bench.train(|| block.forward_t(&images, true)?.sum_all());
    let expected = ["stem", "stem.conv", "stem.norm", "stem.dropout"];
    assert_eq!(paths(&summary.training.layers), expected);
    assert_eq!(own(&summary, "stem"), "relu");
    assert_eq!(
        expected.map(|path| row(&summary, path).parameters.unwrap()),
        [24, 20, 4, 0]
    );
    Ok(())
}

#[test]
fn a_mark_with_no_weights_is_shown_in_the_layer_that_it_runs_in() -> Result<()> {
    let bench = Bench::new();
    let blocks = ["a", "b"].map(|block| {
        let [up, down] = ["up", "down"].map(|name| bench.linear(&format!("{block}.{name}")));
        (up, Dropout::new(0.5), down)
    });
    let forward = || {
        blocks.iter().try_fold(input(), |x, (up, dropout, down)| {
            let x = x.apply(up)?.apply_t(dropout, true)?;
            layer("shared", || x.relu())?.apply(down)
        })
    };
    let meter = bench.meter();
    let step = meter.step();
    backward(&forward()?)?;
    drop(step);
    let (_phase, _step) = (meter.phase("validation"), meter.step());
    layer("model", || ());
    forward()?;
    let summary = meter.finish()?;
    let parents =
        ["dropout.0", "dropout.1", "shared"].map(|path| row(&summary, path).parent.as_deref());
    assert_eq!(parents, [Some("a"), Some("b"), None]);
    let inside = ["a.up", "dropout.0", "a.down"].map(|path| row(&summary, path).total_ms);
    assert_exact(
        row(&summary, "a").total_ms - row(&summary, "a").self_ms,
        inside.iter().sum(),
    );
    let evaluated = &summary.phase("validation").unwrap().steps;
    assert_eq!(evaluated.layer("dropout.0").unwrap().parent, None);
    Ok(())
}

#[test]
fn accumulation_recomputation_and_a_penalty_change_no_row() -> Result<()> {
    let bench = Bench::new();
    let [up, down, head] = ["block.up", "block.down", "head"].map(|name| bench.linear(name));
    let block = Recompute::new("block", move |x: &Tensor| {
        x.apply(&up)?.tanh()?.apply(&down)
    })
    .always();
    let meter = bench.meter();
    for _ in 0..2 {
        let _step = meter.step();
        for _ in 0..3 {
            let loss = input().apply(&block)?.apply(&head)?.sum_all()?;
            let mut weights = bench.vars.all_vars().into_iter();
            backward(&weights.try_fold(loss, |loss, weight| loss + weight.sqr()?.sum_all()?)?)?;
        }
    }
    let summary = meter.finish()?;
    let expected = ["block", "block.up", "block.down", "head", "loss"].map(|path| (path, 3.0));
    assert_eq!(calls(&summary.training.layers), expected);
    assert!(row(&summary, "block.up").recompute_ms > Some(0.0));
    assert_eq!(
        own(&summary, "head"),
        "add*3 broadcast*3 matmul*3 transpose*3"
    );
    Ok(())
}

#[test]
fn a_view_from_before_the_step_goes_to_its_layer_but_not_into_a_marked_one() -> Result<()> {
    let bench = Bench::new();
    let [up, down] = ["block.up", "block.down"].map(|name| bench.linear(name));
    let turned = up.weight().t()?;
    let forward = || {
        let hidden = input().matmul(&turned)?.broadcast_add(up.bias().unwrap())?;
        hidden.apply(&down)
    };
    let unowned = |summary: Summary| row(&summary, "(unowned)").nodes;
    assert_eq!(unowned(bench.train(forward)), Some(0));
    assert_eq!(unowned(bench.train(|| layer("block", forward))), Some(1));
    Ok(())
}
