//! The FLOPs of products and convolutions against counts worked out by hand, and what counts as
//! attention. A multiply-add is 2, and the backward pass has one product for each of the two inputs.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_meter::{Recompute, Summary, layer};
use candle_meter_record::CallGraph;
use candle_nn::{Linear, ops};

use crate::support::{Bench, row};

/// Two steps of a model that is one layer.
struct Run {
    summary: Summary,
    /// Those of the calls in the last step.
    graphs: Vec<CallGraph>,
}

impl Run {
    fn of(bench: &Bench, model: impl Fn() -> Result<Tensor>) -> Self {
        let summary = bench.train(|| layer("model", &model)?.sum_all());
        let calls = bench.stored_steps().pop().unwrap().calls;
        let graphs = calls.into_iter().filter_map(|call| call.graph).collect();
        Self { summary, graphs }
    }

    fn operator_flops(&self, op: &str) -> Option<f64> {
        self.summary.training.operator(op)?.flops
    }

    /// For a model whose only products are those of `op`.
    #[track_caller]
    fn assert_flops(&self, op: &str, flops: usize) {
        assert_eq!(self.operator_flops(op), Some(flops as f64), "of {op}");
        assert_eq!(row(&self.summary, "model").flops, Some(flops as f64));
    }

    fn products(&self) -> Vec<[f64; 3]> {
        self.graphs
            .iter()
            .flat_map(|graph| graph.products.clone())
            .collect()
    }

    fn attention(&self) -> Vec<[f64; 3]> {
        self.graphs
            .iter()
            .filter_map(|graph| graph.attention)
            .collect()
    }

    fn score_bytes(&self) -> u64 {
        self.graphs.iter().map(|graph| graph.score_bytes).sum()
    }

    #[track_caller]
    fn assert_no_attention(&self) {
        assert_eq!((self.attention(), self.score_bytes()), (vec![], 0));
    }
}

fn data(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap()
}

fn weight(bench: &Bench, name: &str, dims: &[usize]) -> Tensor {
    bench.vb().get(dims, name).unwrap()
}

fn linear(bench: &Bench, name: &str, inputs: usize, outputs: usize) -> Linear {
    candle_nn::linear(inputs, outputs, bench.vb().pp(name)).unwrap()
}

/// A model of one operator on `input` and a weight.
fn run_one(
    input: &[usize],
    kernel: &[usize],
    op: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Run {
    let bench = Bench::new();
    let (input, kernel) = (data(input), weight(&bench, "weight", kernel));
    Run::of(&bench, || op(&input, &kernel))
}

#[test]
fn a_linear_layer_has_six_flops_for_each_term() {
    for input in [&[15, 7][..], &[3, 5, 7]] {
        let bench = Bench::new();
        let dense = linear(&bench, "model", 7, 11);
        let run = Run::of(&bench, || dense.forward(&data(input)));
        run.assert_flops("matmul", 6 * 15 * 7 * 11);
        assert_eq!(run.products(), [[15., 7., 11.]]);
        run.assert_no_attention();
    }
}

#[test]
fn a_batched_product_counts_each_matrix() {
    let run = run_one(&[2, 3, 5, 7], &[2, 3, 7, 11], Tensor::matmul);
    run.assert_flops("matmul", 6 * (2 * 3) * 5 * 7 * 11);
    let shared = run_one(&[3, 5, 7], &[7, 11], |x, w| x.matmul(&w.broadcast_left(3)?));
    shared.assert_flops("matmul", 6 * 3 * 5 * 7 * 11);
    assert_eq!(shared.products(), [[15., 7., 11.]]);
}

#[test]
fn a_convolution_has_six_flops_for_each_tap_of_each_output() {
    let run = run_one(&[2, 3, 12], &[5, 3, 4], |x, w| x.conv1d(w, 0, 1, 1, 1));
    run.assert_flops("conv1d", 6 * (2 * 5 * 9) * (3 * 4));
    assert_eq!(run.products(), [[18., 12., 5.]]);

    let run = run_one(&[2, 3, 8, 10], &[5, 3, 3, 3], |x, w| {
        x.conv2d(w, 1, 1, 1, 1)
    });
    run.assert_flops("conv2d", 6 * (2 * 5 * 8 * 10) * (3 * 3 * 3));
    assert_eq!(run.products(), [[160., 27., 5.]]);

    let dilated = run_one(&[2, 3, 8, 10], &[5, 3, 3, 3], |x, w| {
        x.conv2d(w, 0, 1, 2, 1)
    });
    dilated.assert_flops("conv2d", 6 * (2 * 5 * 4 * 6) * (3 * 3 * 3));

    let grouped = run_one(&[2, 4, 8, 8], &[6, 2, 3, 3], |x, w| x.conv2d(w, 1, 1, 1, 2));
    grouped.assert_flops("conv2d", 6 * (2 * 6 * 8 * 8) * (2 * 3 * 3));
}

#[test]
fn a_strided_convolution_also_counts_the_taps_that_candle_computes_and_discards() {
    let strided = |size| {
        run_one(&[2, 3, size, size], &[5, 3, 3, 3], |x, w| {
            x.conv2d(w, 1, 2, 1, 1)
        })
    };
    let per_tap = 2 * (2 * 5 * 4 * 4) * 3;
    strided(7).assert_flops("conv2d", per_tap * (9 + 9 + 9));
    // The last row and column of padding are never read, so the kernel's gradient comes out 4 by 4.
    strided(8).assert_flops("conv2d", per_tap * (9 + 9 + 16));

    let run = run_one(&[2, 3, 12], &[5, 3, 3], |x, w| x.conv1d(w, 0, 5, 1, 1));
    run.assert_flops("conv1d", 2 * (2 * 5 * 2) * 3 * (3 + 3 + 7));
}

#[test]
fn a_transposed_convolution_has_six_flops_for_each_tap_of_each_input() {
    let spread = |output_padding| {
        run_one(&[2, 3, 4, 4], &[3, 5, 3, 3], |x, w| {
            x.conv_transpose2d(w, 1, output_padding, 2, 1)
        })
    };
    let per_tap = 2 * (2 * 3 * 4 * 4) * 5;
    spread(0).assert_flops("conv_transpose2d", per_tap * (9 + 9 + 9));
    spread(1).assert_flops("conv_transpose2d", per_tap * (9 + 9 + 16));
}

const BATCH: usize = 2;
const LENGTH: usize = 5;
const HEADS: usize = 3;
const WIDTH: usize = 12;

/// Self-attention, with its four projections.
fn attention(bench: &Bench) -> impl Module + Send + Sync + use<> {
    let [query, key, value, output] =
        ["q", "k", "v", "o"].map(|name| linear(bench, name, WIDTH, WIDTH));
    candle_nn::func(move |x| {
        let heads = |projection: &Linear| {
            let split = projection.forward(x)?.reshape((BATCH, LENGTH, HEADS, ()))?;
            split.transpose(1, 2)?.contiguous()
        };
        let scores = (heads(&query)?.matmul(&heads(&key)?.t()?)? * 0.5)?;
        let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&heads(&value)?)?;
        output.forward(&mixed.transpose(1, 2)?.reshape(x.shape())?)
    })
}

/// The multiply-adds in the forward pass of [`attention`].
const ATTENTION_TERMS: usize =
    4 * BATCH * LENGTH * WIDTH * WIDTH + 2 * BATCH * LENGTH * LENGTH * WIDTH;

#[track_caller]
fn assert_attention_is_found(run: &Run) {
    let rows = (BATCH * LENGTH) as f64;
    assert_eq!(run.attention(), [[rows, LENGTH as f64, WIDTH as f64]]);
    let projected: f64 = run.products().iter().map(|product| product[0]).sum();
    assert_eq!(projected, 4.0 * rows);
    assert!(
        run.products()
            .iter()
            .all(|product| product[1..] == [WIDTH as f64; 2])
    );
    // The product, its scaling, and the softmax's `sub`, `exp` and `div`.
    assert_eq!(
        run.score_bytes(),
        5 * 4 * (BATCH * HEADS * LENGTH * LENGTH) as u64
    );
}

#[test]
fn attention_counts_both_of_its_products() {
    let bench = Bench::new();
    let model = attention(&bench);
    let run = Run::of(&bench, || model.forward(&data(&[BATCH, LENGTH, WIDTH])));
    run.assert_flops("matmul", 6 * ATTENTION_TERMS);
    assert_attention_is_found(&run);
}

#[test]
fn a_recomputed_blocks_second_run_counts_for_its_operators_and_not_for_the_layer() {
    let bench = Bench::new();
    let block = Recompute::new("block", attention(&bench)).always();
    let run = Run::of(&bench, || block.forward(&data(&[BATCH, LENGTH, WIDTH])));
    assert_eq!(
        run.operator_flops("matmul"),
        Some(8.0 * ATTENTION_TERMS as f64)
    );
    assert_eq!(run.summary.training.operator("matmul").unwrap().calls, 6.0);
    assert_eq!(
        row(&run.summary, "model").flops,
        Some(6.0 * ATTENTION_TERMS as f64)
    );
    assert_attention_is_found(&run);
}

#[test]
fn attention_needs_no_batch_or_heads() {
    let bench = Bench::new();
    let [query, key, value] = ["q", "k", "v"].map(|name| linear(&bench, name, 7, 11));
    let x = data(&[5, 7]);
    let run = Run::of(&bench, || {
        let scores = query.forward(&x)?.matmul(&key.forward(&x)?.t()?)?;
        ops::softmax(&scores, 1)?.matmul(&value.forward(&x)?)
    });
    run.assert_flops("matmul", 6 * (3 * 5 * 7 * 11 + 2 * 5 * 5 * 11));
    assert_eq!(run.attention(), [[5., 5., 11.]]);
}

#[test]
fn square_images_are_not_attention_scores() {
    let bench = Bench::new();
    let kernels = ["first", "second"].map(|name| weight(&bench, name, &[8, 8, 3, 3]));
    let head = linear(&bench, "head", 8 * 4 * 4, 10);
    let run = Run::of(&bench, || {
        let convolve = |x: Tensor, kernel| x.conv2d(kernel, 1, 1, 1, 1)?.relu();
        let maps = kernels.iter().try_fold(data(&[2, 8, 8, 8]), convolve)?;
        head.forward(&maps.max_pool2d(2)?.flatten_from(1)?)
    });
    run.assert_no_attention();
    let flops = 2 * 6 * (2 * 8 * 8 * 8) * (8 * 3 * 3) + 6 * 2 * 128 * 10;
    assert_eq!(row(&run.summary, "model").flops, Some(f64::from(flops)));
}

#[test]
fn products_with_frozen_or_computed_weights_are_not_attention() {
    let bench = Bench::new();
    let first = linear(&bench, "first", 8, 8);
    let [direction, gain] = ["direction", "gain"].map(|name| weight(&bench, name, &[8, 8]));
    let two_products = |weight: &dyn Fn() -> Result<Tensor>| {
        let hidden = first.forward(&data(&[8, 8]))?.matmul(&weight()?)?;
        hidden.relu()?.matmul(&weight()?)
    };
    let run = Run::of(&bench, || {
        two_products(&|| Ok(data(&[8, 8])))? + two_products(&|| &direction * &gain)?
    });
    run.assert_no_attention();
    run.assert_flops("matmul", 6 * 6 * 8 * 8 * 8);
}
