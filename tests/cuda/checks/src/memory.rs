//! The account of memory against the peak of the device's pool, and a pool that runs out.

use std::time::Duration;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_meter::summary::Finding;
use candle_meter::{backward, layer};
use candle_meter_report::{StoredRun, summarize};
use candle_meter_tests::memory_cases::{Pause, cases};
use candle_nn::{VarBuilder, VarMap};

use crate::driver::set;
use crate::pool::{MIB, Pool};
use crate::table::Table;

/// The reported peak is the pool's own, so the account is checked by what it leaves unexplained.
pub(crate) fn peaks_are_the_pools(table: &mut Table, device: &Device) -> Result<()> {
    for case in cases() {
        let (pool, runs) = (Pool::of(device)?, tempfile::tempdir()?);
        let builder = table.meter(device).dir(runs.path());
        let summary = case.run(builder, device, case.shape, Pause(Duration::ZERO))?;
        let reported = summary.memory.context("no account")?.peak_bytes;
        let stored = StoredRun::open(runs.path())?;
        let account = stored.first().memory.as_ref().context("no account")?;
        let walked = account.own_peak_bytes() - account.unexplained_bytes;
        let peaks = [Some(reported), case.is_in_graph.then_some(walked)];
        let real_mib = pool.peak_mib()?;
        let pairs = peaks
            .into_iter()
            .flatten()
            .map(|bytes| (Some(bytes as f64 / MIB), real_mib));
        table.expect_close(case.name, 5.0, &pairs.collect::<Vec<_>>());
    }
    Ok(())
}

/// The pool's peak shows only afterwards, and must still count towards the part in which it was set.
pub(crate) fn a_peak_is_in_its_own_part(table: &mut Table, device: &Device) -> Result<()> {
    let weight = Var::ones(64, DType::F32, device)?;
    for is_in_forward in [true, false] {
        let (_pool, runs) = (Pool::of(device)?, tempfile::tempdir()?);
        let spike = |now: bool| Tensor::zeros(usize::from(now) << 24, DType::F32, device).map(drop);
        let meter = table.meter(device).dir(runs.path()).start()?;
        let step = meter.step();
        spike(is_in_forward)?;
        backward(&weight.sqr()?.sum_all()?)?;
        spike(!is_in_forward)?;
        drop((step, meter));
        let stored = StoredRun::open(runs.path())?;
        let account = stored.first().memory.as_ref().context("no account")?;
        let found = [account.unexplained_bytes, account.update_bytes].map(|bytes| bytes > 60 << 20);
        table.expect(
            found == [is_in_forward, !is_in_forward],
            format!("in the forward pass, and in the update: {found:?}"),
        );
    }
    Ok(())
}

/// For the simulated driver, whose memory can be made small.
pub(crate) fn running_out_names_the_layer(table: &mut Table, device: &Device) -> Result<()> {
    // The input takes 4 MiB, and each of six layers adds 12.
    for (room_mib, is_marked, layer, phrase) in [
        (
            47,
            true,
            Some("dense"),
            "in the forward pass of step 0. `dense` was running, after `mlp.2`",
        ),
        (90, false, Some("mlp.5"), "use a batch of at most"),
        (47, false, None, "probably ran out of memory"),
    ] {
        let finding = fail(table, device, room_mib, is_marked)?;
        table.expect(
            finding.layer.as_deref() == layer && finding.message.contains(phrase),
            &finding.message,
        );
    }
    Ok(())
}

fn fail(table: &Table, device: &Device, room_mib: u64, is_marked: bool) -> Result<Finding> {
    let (variables, runs) = (VarMap::new(), tempfile::tempdir()?);
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let linear = |index| candle_nn::linear(64, 64, vb.pp(format!("mlp.{index}")));
    let model = (0..6)
        .map(linear)
        .collect::<candle_core::Result<Vec<_>>>()?;
    set(
        "memory_mib",
        Pool::of(device)?.used_mib()? as u64 + room_mib,
    )?;
    let meter = table
        .meter(device)
        .dir(runs.path())
        .vars(&variables)
        .start()?;
    let train = || {
        let step = meter.step();
        step.samples(16384);
        let mut x = Tensor::ones((16384, 64), DType::F32, device)?;
        for linear in &model {
            let body = || x.apply(linear)?.relu();
            x = if is_marked {
                layer("dense", body)
            } else {
                body()
            }?;
        }
        backward(&x.sum_all()?)
    };
    anyhow::ensure!(train().is_err(), "the step fitted");
    drop(meter);
    set("memory_mib", 80 << 10)?;
    summarize(runs.path())?
        .finding("out-of-memory")
        .cloned()
        .context("no finding")
}
