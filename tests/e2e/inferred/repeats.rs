//! Layers that are called again with no other in between.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Conv1dConfig, Linear, RNN};

use super::{own, tokens};
use crate::support::{Bench, calls, input, row};

#[test]
fn a_recurrent_layer_has_a_call_for_each_position_and_all_its_gates() -> Result<()> {
    let bench = Bench::new();
    let lstm = candle_nn::lstm(4, 4, Default::default(), bench.vb().pp("lstm"))?;
    let head = bench.linear("head");
    let sequence = Tensor::ones((2, 10, 4), DType::F32, &Device::Cpu)?;

    let summary = bench.train(|| lstm.seq(&sequence)?[9].h().apply(&head)?.sum_all());
    let expected = [("lstm", 10.0), ("head", 1.0), ("loss", 1.0)];
    assert_eq!(calls(&summary.training.layers), expected);
    assert_eq!(row(&summary, "lstm").kind, "module");
    assert!(summary.to_string().contains("Some layers are inferred"));

    let bench = Bench::new();
    let gru = candle_nn::gru(4, 4, Default::default(), bench.vb().pp("gru"))?;
    let head = bench.linear("head");
    let summary = bench.train(|| gru.seq(&sequence)?[9].h().relu()?.apply(&head)?.sum_all());
    assert_eq!(row(&summary, "gru").calls, 10.0);
    assert_eq!(own(&summary, "after_gru"), "relu");
    Ok(())
}

#[test]
fn a_shared_block_counts_each_call() {
    let bench = Bench::new();
    let [norm, up, down, head] = [
        "net.block.norm",
        "net.block.up",
        "net.block.down",
        "net.head",
    ]
    .map(|name| bench.linear(name));
    let block = |x: Tensor, _| x.apply(&norm)?.apply(&up)?.apply(&norm)?.apply(&down);
    let summary = bench.train(|| (0..3).try_fold(input(), block)?.apply(&head)?.sum_all());
    let paths = ["net", "net.block", "net.block.norm", "net.block.down"];
    assert_eq!(
        paths.map(|path| row(&summary, path).calls),
        [1.0, 3.0, 6.0, 3.0]
    );
}

#[test]
fn a_linear_layer_in_a_loop_does_not_take_the_work_between_its_calls() -> Result<()> {
    let bench = Bench::new();
    let linear = candle_nn::linear_no_bias(4, 4, bench.vb().pp("linear"))?;
    let (head, start) = (bench.linear("head"), input().unsqueeze(0)?);
    let summary = bench.train(|| {
        let x = (0..3).try_fold(start.clone(), |x, _| x.apply(&linear)?.tanh())?;
        x.apply(&head)?.sum_all()
    });
    assert_eq!(row(&summary, "linear").calls, 3.0);
    assert_eq!(own(&summary, "linear"), "matmul*3 reshape*5 transpose*3");
    assert_eq!(own(&summary, "after_linear"), "tanh*3");
    Ok(())
}

#[test]
fn a_tied_or_a_grouped_weight_is_no_second_call() -> Result<()> {
    let bench = Bench::new();
    let table = candle_nn::embedding(5, 4, bench.vb().pp("net.table"))?;
    let groups = Conv1dConfig {
        groups: 3,
        ..Default::default()
    };
    let conv = candle_nn::conv1d_no_bias(3, 3, 1, groups, bench.vb().pp("net.conv"))?;
    let head = Linear::new(table.embeddings().clone(), None);
    let summary = bench.train(|| {
        table
            .forward(&tokens())?
            .apply(&conv)?
            .apply(&head)?
            .sum_all()
    });
    let paths = ["net", "net.table", "net.conv"];
    assert_eq!(paths.map(|path| row(&summary, path).calls), [1.0, 2.0, 1.0]);
    Ok(())
}
