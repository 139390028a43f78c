//! Memory caps, against the peak of the device's pool.

use anyhow::{Context, Result};
use candle_core::Device;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute::{
    self, CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED, CU_MEMPOOL_ATTR_USED_MEM_HIGH as PEAK,
};
use candle_core::cuda::cudarc::driver::sys::CUmemoryPool;
use candle_meter_tests::models::bert;

use crate::table::Table;

const MIB: f64 = 1048576.0;

/// The pool that candle allocates from.
pub(crate) struct Pool<'a>(&'a Device, CUmemoryPool);

impl<'a> Pool<'a> {
    /// Also restarts its peak, which is a statistic of this process's.
    pub(crate) fn of(gpu: &'a Device) -> Result<Self> {
        let stream = gpu.as_cuda_device()?.cuda_stream();
        gpu.synchronize()?;
        // SAFETY: the context keeps its device valid.
        let pool = unsafe { device::get_mem_pool(stream.context().cu_device()) }?;
        // SAFETY: the attribute is a 64-bit number.
        unsafe { mem_pool::set_attribute(pool, PEAK, std::ptr::from_mut(&mut 0_u64).cast()) }?;
        Ok(Self(gpu, pool))
    }

    pub(crate) fn used_mib(&self) -> Result<f64> {
        self.read(USED)
    }

    pub(crate) fn peak_mib(&self) -> Result<f64> {
        self.read(PEAK)
    }

    fn read(&self, attribute: CUmemPool_attribute) -> Result<f64> {
        self.0.synchronize()?;
        let mut bytes = 0_u64;
        // SAFETY: both attributes are 64-bit numbers.
        unsafe { mem_pool::get_attribute(self.1, attribute, (&raw mut bytes).cast()) }?;
        Ok(bytes as f64 / MIB)
    }
}

/// `arguments` are the trainer's. Its first step under a cap recomputes everything.
pub(crate) fn caps_are_kept(table: &mut Table, arguments: &str, shares: &[f64]) -> Result<()> {
    let train = |table: &Table, memory: String| {
        let mut trainer = bert(arguments)?;
        let gpu = trainer.device.clone();
        let pool = Pool::of(&gpu)?;
        let meter = table
            .meter(&gpu)
            .vars(&trainer.variables)
            .memory(memory)
            .start()?;
        let mut loss = 0.0;
        for _ in 0..5 {
            let (_step, batch) = (meter.step(), trainer.batches.draw()?);
            loss = trainer.learn_from(&batch)?;
        }
        let summary = meter.finish()?;
        let predicted_mib = summary.memory.context("no account")?.peak_bytes as f64 / MIB;
        let step_ms = summary.training.step_ms.median.context("no steps")?;
        anyhow::Ok([pool.peak_mib()?, predicted_mib, step_ms, loss])
    };
    let [plain_mib, predicted_mib, plain_ms, plain_loss] = train(table, "off".into())?;
    table.expect_close(
        "the unplanned peak's prediction",
        10.0,
        &[(Some(predicted_mib), plain_mib)],
    );
    for share in shares {
        let cap_mib = share * plain_mib;
        let [peak_mib, predicted_mib, step_ms, loss] =
            train(table, format!("{:.0}", cap_mib * MIB))?;
        table.expect(
            peak_mib <= cap_mib && (peak_mib / predicted_mib - 1.0).abs() <= 0.1 && loss.to_bits() == plain_loss.to_bits(),
            format_args!(
                "{peak_mib:.0} MiB under {cap_mib:.0}, predicted {predicted_mib:.0}; step {:+.0}%; loss {loss} against {plain_loss}",
                100.0 * (step_ms / plain_ms - 1.0)
            ),
        );
    }
    Ok(())
}
