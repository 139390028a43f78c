//! Each operator's time on the simulated driver, against the time that the device was busy for it.

use anyhow::Result;
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Shape, Tensor, Var};
use candle_meter::{backward, layer};
use candle_nn::{Init, VarBuilder, VarMap};

use crate::chain::{Call, Chain};
use crate::driver::{busy_ms, set};
use crate::simulated::HEAD_START_MS;
use crate::table::Table;

const PLANTED_MS: [u64; 2] = [3, 2];

/// Occupies the device for [`PLANTED_MS`], forward and backward.
struct Planted(&'static str);

impl CustomOp1 for Planted {
    fn name(&self) -> &'static str {
        self.0
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        candle_core::bail!("it runs only on a GPU")
    }

    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        set("occupy_ms", PLANTED_MS[0]).map_err(candle_core::Error::msg)?;
        Ok((x.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        set("occupy_ms", PLANTED_MS[1]).map_err(candle_core::Error::msg)?;
        Ok(Some(gradient.clone()))
    }
}

pub(crate) fn are_the_devices(table: &mut Table, device: &Device) -> Result<()> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let weight = |name, dims: &[usize]| vb.get_with_hints(dims, name, Init::Const(1.0));
    let (kernel, first, second) = (
        weight("conv.weight", &[4, 2, 3, 3])?,
        weight("fc1.weight", &[64, 8])?,
        weight("fc2.weight", &[8, 8])?,
    );
    let labels = Tensor::zeros(2, DType::U32, device)?;
    let calls: [(&str, Call<'_>); _] = [
        ("conv2d", Box::new(|x| x.conv2d(&kernel, 1, 1, 1, 1))),
        ("relu", Box::new(Tensor::relu)),
        ("max_pool2d", Box::new(|x| x.max_pool2d(2))),
        ("reshape", Box::new(|x| x.flatten_from(1))),
        ("matmul", Box::new(|x| x.matmul(&first))),
        ("gelu_erf", Box::new(Tensor::gelu_erf)),
        ("planted", Box::new(|x| x.apply_op1(Planted("planted")))),
        ("matmul", Box::new(|x| x.matmul(&second))),
        ("exp", Box::new(Tensor::exp)),
        ("gather", Box::new(|x| x.gather(&labels.unsqueeze(1)?, 1))),
        ("sum", Box::new(|x| x.sum_keepdim(0))),
    ];
    let input = Tensor::ones((2, 2, 8, 8), DType::F32, device)?;

    let chain = Chain {
        input,
        calls: &calls,
    };
    let truth = chain.times_alone(|work| busy_ms(work))?;

    let meter = table.meter(device).vars(&variables).start()?;
    set("occupy_ms", HEAD_START_MS)?;
    chain.train(&meter, 8)?;
    let summary = meter.finish()?;
    for (pass, what) in ["each operator, forward", "each operator, backward"]
        .into_iter()
        .enumerate()
    {
        let found = |name| {
            (summary.training.operator(name)).map(|row| [row.forward_ms, row.backward_ms][pass])
        };
        let launching = truth.iter().filter(|(_, ms)| ms[pass] > 0.0);
        let pairs: Vec<_> = launching
            .map(|(name, ms)| (found(name), ms[pass]))
            .collect();
        table.expect_close(what, 2.0, &pairs);
    }
    let conv = (
        summary.layer("conv").map(|row| row.total_ms),
        truth["conv2d"].iter().sum(),
    );
    table.expect_close("an inferred layer", 2.0, &[conv]);
    table.expect(
        summary
            .device_limits
            .is_some_and(|limits| limits.flops_per_s > Some(0.0)),
        "the device's limits come from its driver",
    );
    Ok(())
}

/// Only the sum of two custom operations in one layer is known, and the report must not divide it.
pub(crate) fn of_custom_operations_are_not_guessed(
    table: &mut Table,
    device: &Device,
) -> Result<()> {
    let (small, large) = (
        Var::ones(4, DType::F32, device)?,
        Var::ones(4096, DType::F32, device)?,
    );
    let meter = table.meter(device).start()?;
    set("occupy_ms", HEAD_START_MS)?;
    for _ in 0..4 {
        let _step = meter.step();
        let (a, b) = layer("both", || {
            (small.apply_op1(Planted("a")), large.apply_op1(Planted("b")))
        });
        let sum = (a?.sum_all()? + b?.sum_all()?)?;
        backward(&layer("alone", || sum.apply_op1(Planted("c")))?)?;
    }
    let steps = meter.finish()?.training;
    let busy = |x: &Tensor| busy_ms(|| x.apply_op1(Planted("alone")));
    let forward_ms = |name| steps.operator(name).map(|row| row.forward_ms);
    let pairs = [
        (forward_ms("a+b"), busy(&small)? + busy(&large)?),
        (forward_ms("c"), busy(&small.sum_all()?)?),
    ];
    table.expect(
        forward_ms("a") == Some(0.0),
        "one of several has no forward time of its own",
    );
    table.expect_close("custom operations in one layer", 2.0, &pairs);
    Ok(())
}
