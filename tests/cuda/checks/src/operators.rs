//! The predictor's side: its counts on the simulated driver, and its timings on a real GPU.

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use candle_core::{DType, Device, Error, Module, Tensor};
use candle_meter_analysis::Dtype;
use candle_meter_calibrate::{Calls, SweepSize};
use candle_meter_predict::{
    Framework, Network, Operator, Optimizer, Pass, Workload, count, write_timings,
};
use candle_meter_tests::models::{bert, description};
use candle_nn::{
    AdamW, LSTMConfig, Optimizer as _, RNN, VarBuilder, VarMap, loss, ops, rotary_emb,
};

use crate::driver::read;
use crate::pool::Pool;
use crate::table::Table;

const BATCH: usize = 2;
const SEQ: usize = 12;
const WIDTH: usize = 16;

/// What `work` has the device do, less the uploads of sizes and strides that go with a kernel.
fn launches<T>(work: impl FnOnce() -> candle_core::Result<T>) -> Result<(f64, T)> {
    let so_far = || anyhow::Ok(read("launches")? - read("uploads")?);
    let (before, result) = (so_far()?, work()?);
    Ok(((so_far()? - before) as f64, result))
}

fn compare(
    table: &mut Table,
    name: &str,
    (model, dtype): (&Network, Dtype),
    variables: &VarMap,
    loss: impl FnOnce() -> candle_core::Result<Tensor>,
) -> Result<()> {
    let (batch, seq) = (BATCH as f64, SEQ as f64);
    let workload = Workload {
        batch,
        seq,
        dtype,
        framework: Framework::Candle,
        pass: Pass::Step,
        optimizer: Optimizer::AdamW,
    };
    let (counts, mut optimizer) = (
        count(model, &workload)?,
        AdamW::new_lr(variables.all_vars(), 0.1)?,
    );
    let (forward, loss) = launches(loss)?;
    let (backward, gradients) = launches(|| loss.backward())?;
    let (update, ()) = launches(|| optimizer.step(&gradients))?;
    let pairs = [
        (counts.forward_operators, forward),
        (counts.backward_operators, backward),
        (counts.optimizer_operators, update),
    ];
    let what = format!("{name}, {pairs:?} counted and launched");
    table.expect_close(
        &what,
        3.0,
        &pairs.map(|(counted, launched)| (Some(counted), launched)),
    );
    Ok(())
}

pub(crate) fn counts_are_the_launches(table: &mut Table, device: &Device) -> Result<()> {
    for dtype in [Dtype::F32, Dtype::Bf16] {
        let mut trainer = bert(&format!("--batch {BATCH} --seq {SEQ} --dtype {dtype}"))?;
        let (batch, model) = (trainer.batches.draw()?, description("tiny")?);
        compare(
            table,
            &format!("BERT in {dtype}"),
            (&model, dtype),
            &trainer.variables,
            || trainer.model.loss(&batch, true),
        )?;
    }
    llama(table, device)?;
    lstm(table, device)
}

fn cross_entropy(scores: &Tensor) -> candle_core::Result<Tensor> {
    let targets = Tensor::new(&[0_u32; BATCH * SEQ], scores.device())?;
    loss::cross_entropy(&scores.flatten_to(1)?, &targets)
}

/// One block, with four heads that share two of keys.
fn llama(table: &mut Table, device: &Device) -> Result<()> {
    let model = Network::parse(
        r#"{"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16,
            "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}"#,
    )?;
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let dense = |name, outputs| candle_nn::linear_no_bias(WIDTH, outputs, vb.pp(name));
    let (query, key, value) = (
        dense("query", WIDTH)?,
        dense("key", WIDTH / 2)?,
        dense("value", WIDTH / 2)?,
    );
    let (output, up, gate) = (
        dense("output", WIDTH)?,
        dense("up", WIDTH)?,
        dense("gate", WIDTH)?,
    );
    let (down, head, words) = (
        dense("down", WIDTH)?,
        dense("head", WIDTH)?,
        candle_nn::embedding(WIDTH, WIDTH, vb.pp("words"))?,
    );
    let scales = [
        vb.get(WIDTH, "a")?,
        vb.get(WIDTH, "b")?,
        vb.get(WIDTH, "c")?,
    ];
    let (tokens, angles) = (
        Tensor::zeros((BATCH, SEQ), DType::U32, device)?,
        Tensor::zeros((SEQ, 2), DType::F32, device)?,
    );
    let mask = Tensor::zeros((SEQ, SEQ), DType::F32, device)?;
    compare(table, "Llama", (&model, Dtype::F32), &variables, || {
        let by_head = |x: Tensor| {
            x.reshape((BATCH, SEQ, (), 4))?
                .transpose(1, 2)?
                .contiguous()
        };
        let rotated = |x| rotary_emb::rope_slow(&by_head(x)?, &angles, &angles);
        let shared = |x: Tensor| Tensor::cat(&[&x, &x], 2)?.reshape((BATCH, 4, SEQ, 4));
        let x = words.forward(&tokens)?;
        let y = ops::rms_norm_slow(&x, &scales[0], 1e-5)?;
        let scores = (rotated(query.forward(&y)?)?
            .matmul(&shared(rotated(key.forward(&y)?)?)?.t()?)?
            / 2.0)?;
        let mixed = ops::softmax(&scores.broadcast_add(&mask)?, 3)?
            .matmul(&shared(by_head(value.forward(&y)?)?)?)?;
        let x = (output.forward(&mixed.transpose(1, 2)?.reshape((BATCH, SEQ, WIDTH))?)? + x)?;
        let y = ops::rms_norm_slow(&x, &scales[1], 1e-5)?;
        let x = (down.forward(&(gate.forward(&y)?.silu()? * up.forward(&y)?)?)? + x)?;
        cross_entropy(&head.forward(&ops::rms_norm_slow(&x, &scales[2], 1e-5)?)?)
    })
}

fn lstm(table: &mut Table, device: &Device) -> Result<()> {
    let model = Network::parse(r#"[{"kind": "lstm", "inputs": 16, "hidden": 16}]"#)?;
    let variables = VarMap::new();
    let lstm = candle_nn::lstm(
        WIDTH,
        WIDTH,
        LSTMConfig::default(),
        VarBuilder::from_varmap(&variables, DType::F32, device),
    )?;
    let input = Tensor::zeros((BATCH, SEQ, WIDTH), DType::F32, device)?;
    compare(table, "LSTM", (&model, Dtype::F32), &variables, || {
        cross_entropy(&lstm.states_to_tensor(&lstm.seq(&input)?)?)
    })
}

/// Times the calls with events, after a round that leaves their memory in the pool.
pub(crate) fn timings_of(
    device: &Device,
    dtype: Dtype,
    reach: SweepSize,
) -> Result<Vec<(Operator, f64)>> {
    let _pool = Pool::of(device).ok().map(Pool::held).transpose()?;
    let stream = device.as_cuda_device()?.cuda_stream();
    let event = || {
        stream
            .record_event(Some(CU_EVENT_DEFAULT))
            .map_err(Error::wrap)
    };
    let time_ms = |calls: Calls<'_>| {
        calls()?;
        device.synchronize()?;
        let (start, _kept, end) = (event()?, calls()?, event()?);
        Ok(start.elapsed_ms(&end).map_err(Error::wrap)?.into())
    };
    Ok(candle_meter_calibrate::sweep(
        device, dtype, reach, time_ms,
    )?)
}

/// Leaves a table for `candle-meter predict --timings`, and for the prior.
pub(crate) fn sweep(table: &mut Table, device: &Device, reach: SweepSize) -> Result<()> {
    let name = device.as_cuda_device()?.cuda_stream().context().name()?;
    let (mut timings, mut text) = (Vec::new(), Vec::new());
    for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
        timings.extend(timings_of(device, dtype, reach)?);
    }
    write_timings(&name, &timings, &mut text)?;
    table.save("candle-operators.csv", str::from_utf8(&text)?)?;
    let slowest = timings
        .iter()
        .map(|(_, ms)| *ms)
        .reduce(f64::max)
        .context("nothing was timed")?;
    table.note(format_args!(
        "{} operators timed on {name}, the slowest in {slowest:.1} ms",
        timings.len()
    ));
    Ok(())
}
