//! Models whose gradient is cut, so that the graph shows only their last layers.

use candle_core::{DType, Device, Result, Tensor};
use candle_meter::{instrument_layer, layer};
use candle_nn::{LayerNorm, Linear, ops};
use candle_transformers::models::mamba;

use super::tokens;
use crate::operators::{Planted, train};
use crate::support::{Bench, alone, assert_close, calls, input, on_manual_clock, paths, row};

/// Only `head` is in the graph, as the fused norm has no backward pass.
struct CutModel(Linear, LayerNorm, Linear);

impl CutModel {
    fn new(bench: &Bench) -> Self {
        let body = bench.linear("body");
        let norm = candle_nn::layer_norm(4, 1e-5, bench.vb().pp("norm")).unwrap();
        Self(body, norm, bench.linear("head"))
    }

    fn unmarked(&self) -> Result<Tensor> {
        let x = input().apply(&self.0)?.apply_op1(Planted("slow", 10, 0))?;
        x.apply(&self.1)?.apply(&self.2)
    }
}

#[instrument_layer]
impl CutModel {
    fn forward(&self) -> Result<Tensor> {
        self.unmarked()
    }
}

#[test]
fn a_model_behind_a_cut_is_not_named_after_its_last_layer() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let model = CutModel::new(&bench);
        let marked = train(&bench, || model.forward());
        assert_eq!(paths(&marked.training.layers), ["cut_model", "head"]);
        assert_close(Some(row(&marked, "cut_model").self_ms), 10.0, 0.03);

        let plain = train(&bench, || model.unmarked());
        assert_eq!(paths(&plain.training.layers), ["no_gradient", "head"]);
        assert_close(Some(row(&plain, "no_gradient").self_ms), 10.0, 0.03);
    });
}

#[test]
fn a_head_on_detached_features_keeps_its_name() {
    alone(|| {
        let bench = Bench::new();
        let (body, head) = (
            ["a", "b", "c"].map(|name| bench.linear(name)),
            bench.linear("classifier"),
        );
        let summary = bench.train(|| {
            let features = body.iter().try_fold(input(), |x, layer| x.apply(layer))?;
            let features = features.detach();
            layer("head", || ops::dropout(&features, 0.5)?.apply(&head))
        });
        assert_eq!(paths(&summary.training.layers), ["classifier"]);
    });
}

#[test]
fn stock_mamba_is_cut_before_its_tied_head() {
    alone(|| {
        let bench = Bench::new();
        let config = mamba::Config {
            d_model: 16,
            n_layer: 2,
            vocab_size: 8,
            pad_vocab_size_multiple: 1,
        };
        let model = mamba::Model::new(&config, bench.vb()).unwrap();
        let forward = || {
            let mut state = mamba::State::new(1, &config, DType::F32, &Device::Cpu)?;
            let mut logits =
                |token| model.forward(&tokens().get(0)?.narrow(0, token, 1)?, &mut state);
            Tensor::stack(&[logits(0)?, logits(1)?], 0)?.sum_all()
        };
        let plain = bench.train(forward);
        assert_eq!(
            calls(&plain.training.layers),
            [("no_gradient", 2.0), ("embedding", 2.0), ("loss", 1.0)]
        );
        let marked = bench.train(|| layer("mamba", forward));
        assert_eq!(paths(&marked.training.layers), ["mamba", "embedding"]);
    });
}
