//! The meter changes no result.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_meter::{backward, layer};
use candle_meter_tests::gradient_bits;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::support::{Bench, alone, input, on_manual_clock, row, seeded, variable, warnings};

#[derive(Clone, Debug)]
enum Program {
    /// An operation, a recent tensor and any tensor.
    Operation(u8, usize, usize),
    Layer(u8, Vec<Program>),
}

fn programs() -> impl Strategy<Value = Vec<Program>> {
    let operation =
        (0..12_u8, 0..4_usize, 0..1000_usize).prop_map(|(op, a, b)| Program::Operation(op, a, b));
    let program = operation.prop_recursive(3, 24, 6, |inner| {
        (0..4_u8, vec(inner, 0..6)).prop_map(|(name, body)| Program::Layer(name, body))
    });
    vec(program, 1..14)
}

fn run(programs: &[Program], pool: &mut Vec<Tensor>) -> Result<()> {
    for program in programs {
        match *program {
            Program::Layer(name, ref body) => layer(format!("l{name}"), || run(body, pool))?,
            Program::Operation(op, a, b) => {
                let (x, y) = (&pool[pool.len() - 1 - a], &pool[b % pool.len()]);
                let result = match op {
                    0 => x + y,
                    1 => y + x,
                    2 => (x * y)?.tanh(),
                    3 => y - x,
                    4 => y.matmul(&x.t()?)?.sin(),
                    5 => Tensor::cat(&[y, x, y], 0)?.narrow(0, 2, 3),
                    6 => x.gt(y)?.where_cond(y, x),
                    7 => y.broadcast_add(&x.mean_keepdim(0)?),
                    8 => x + y.detach(),
                    9 => y.to_dtype(DType::F64)?.cos()?.to_dtype(x.dtype()),
                    10 => x + y.floor()?,
                    _ => x.tanh(),
                };
                pool.push(result?);
            }
        }
    }
    Ok(())
}

fn variables(dtype: DType) -> Vec<Var> {
    let values = |seed| (0..9).map(move |index| f64::from(seed * 9 + index).sin());
    let matrix = |seed| {
        Tensor::from_iter(values(seed), &Device::Cpu)?
            .reshape((3, 3))?
            .to_dtype(dtype)
    };
    (0..4)
        .map(|seed| Var::from_tensor(&matrix(seed).unwrap()).unwrap())
        .collect()
}

/// Several graphs go through each meter, so that nothing of one may be reused for the next.
#[test]
fn random_graphs_get_identical_gradients() {
    let dtypes = prop_oneof![Just(DType::F32), Just(DType::F16), Just(DType::F64)];
    let check = |(graphs, dtype): (Vec<Vec<Program>>, DType)| {
        let (bench, variables) = (Bench::new(), variables(dtype));
        let meter = bench.meter();
        for graph in &graphs {
            let _step = meter.step();
            let mut pool: Vec<_> = variables
                .iter()
                .map(|variable| variable.as_tensor().clone())
                .collect();
            run(graph, &mut pool)?;
            let loss = (&pool[pool.len() - 1] + &pool[pool.len() - 3])?.sum_all()?;
            let (plain, metered) = (loss.backward()?, backward(&loss)?);
            prop_assert_eq!(
                gradient_bits(&plain, &variables)?,
                gradient_bits(&metered, &variables)?
            );
            let reached = variables
                .iter()
                .filter(|variable| plain.get(variable).is_some());
            prop_assert_eq!(metered.get_ids().count(), reached.count());
        }
        let summary = meter.finish()?;
        prop_assert_eq!(warnings(&summary), [""; 0]);
        prop_assert!(row(&summary, "(unowned)").backward_ms.is_some());
        Ok(())
    };
    let cases = (vec(programs(), 10), dtypes);
    on_manual_clock(|| TestRunner::new(seeded(60)).run(&cases, check).unwrap());
}

#[test]
fn any_tensor_will_do_as_a_loss() -> Result<()> {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let (bench, weight) = (Bench::new(), Var::from_tensor(&input().to_dtype(dtype)?)?);
        let weights = std::slice::from_ref(&weight);
        let meter = bench.meter();
        let _step = meter.step();
        let matrix = layer("square", || weight.sqr())?;
        let (integers, constant) = (matrix.to_dtype(DType::U32)?, matrix.detach());
        for loss in [
            &matrix.sum_all()?,
            &matrix.t()?,
            &matrix,
            &weight,
            &integers,
            &constant,
        ] {
            let (plain, metered) = (loss.backward()?, backward(loss)?);
            assert_eq!(
                gradient_bits(&plain, weights)?,
                gradient_bits(&metered, weights)?
            );
        }
        let summary = meter.finish()?;
        assert!(row(&summary, "square").backward_ms > Some(0.0));
        let bytes = 8 * dtype.size_in_bytes() as u64;
        assert_eq!(row(&summary, "square").activation_bytes, Some(bytes));
    }
    Ok(())
}

#[test]
fn candles_own_error_comes_through() -> Result<()> {
    struct NoBackward;
    impl candle_core::CustomOp1 for NoBackward {
        fn name(&self) -> &'static str {
            "no-backward"
        }
        fn cpu_fwd(
            &self,
            x: &candle_core::CpuStorage,
            layout: &candle_core::Layout,
        ) -> Result<(candle_core::CpuStorage, candle_core::Shape)> {
            Ok((x.clone(), layout.shape().clone()))
        }
    }
    let (bench, weight) = (Bench::new(), variable());
    let meter = bench.meter();
    let _step = meter.step();
    let loss = layer("inner", || weight.sqr())?.apply_op1(NoBackward)?;
    assert!(
        backward(&loss)
            .unwrap_err()
            .to_string()
            .contains("no-backward")
    );
    assert!(backward(&layer("next", || weight.sqr())?).is_ok());
    assert!(row(&meter.finish()?, "next").backward_ms > Some(0.0));
    Ok(())
}

#[test]
fn probes_do_not_deepen_a_wide_graph() {
    let wide = || {
        let (bench, weight) = (Bench::new(), variable());
        let summary = bench.train(|| {
            // With a product here, candle's own sum of the gradients would be a deep graph.
            let leaves = (0..10_000).map(|_| layer("leaf", || weight.affine(2.0, 0.0)));
            let mut terms = leaves.collect::<Result<Vec<_>>>()?;
            while terms.len() > 1 {
                let sums = terms.chunks(2).map(|pair| &pair[0] + &pair[pair.len() - 1]);
                terms = sums.collect::<Result<_>>()?;
            }
            terms[0].sum_all()
        });
        (row(&summary, "leaf").calls, row(&summary, "leaf").nodes)
    };
    // Among other tests, glibc may reuse a larger stack.
    alone(|| {
        let thread = std::thread::Builder::new()
            .stack_size(512 << 10)
            .spawn(wide);
        assert_eq!(thread.unwrap().join().unwrap(), (10_000.0, Some(10_000)));
    });
}
