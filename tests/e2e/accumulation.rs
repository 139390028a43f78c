//! Gradients that are summed over batches keep nothing else of those batches.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_meter::{Metered, backward};
use candle_meter_tests::capped::peak_bytes_in;
use candle_meter_tests::elements;
use candle_nn::{Optimizer, SGD, linear, ops};

use crate::support::{Bench, alone, input};

fn peak_bytes(batches: usize, is_on: bool, has_optimizer: bool) -> Result<f64> {
    let bench = Bench::new();
    let [first, second] = ["first", "second"].map(|name| linear(64, 64, bench.vb().pp(name)));
    let (first, second) = (first?, second?);
    let meter = bench.builder().enabled(is_on).start()?;
    let optimizer = has_optimizer.then(|| Metered::<SGD>::new(bench.vars.all_vars(), 1e-3));
    let mut optimizer = optimizer.transpose()?;
    let (outcome, peak) = peak_bytes_in(|| -> Result<()> {
        for _ in 0..2 {
            let _step = meter.step();
            let mut sum = GradStore::default();
            for _ in 0..batches {
                let x = Tensor::ones((2048, 64), DType::F32, &Device::Cpu)?;
                let hidden = ops::dropout(&first.forward(&x)?.tanh()?, 0.1)?;
                sum.extend(backward(&second.forward(&hidden)?.sqr()?.mean_all()?)?)?;
            }
            if let Some(optimizer) = &mut optimizer {
                optimizer.step(&sum)?;
            }
        }
        Ok(())
    });
    outcome.map(|()| peak as f64)
}

#[test]
fn the_peak_does_not_grow_with_the_number_of_batches() {
    alone(|| {
        for (is_on, has_optimizer) in [(true, true), (false, true), (true, false), (false, false)] {
            let peak = |batches| peak_bytes(batches, is_on, has_optimizer).unwrap();
            let (few, many) = (peak(2), peak(16));
            println!("meter {is_on}, optimizer {has_optimizer}: {few} and {many} bytes");
            assert!(few > 4e6 && many < 1.1 * few, "{few} and {many}");
        }
    });
}

/// The heap's count does not show the freed tensors that the meter's notes keep from being reused.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn the_process_does_not_grow_by_a_tensor_for_each_batch() {
    alone(|| {
        let resident_mib = |batches| {
            peak_bytes(batches, true, true).unwrap();
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            line.unwrap()
                .trim_end_matches("kB")
                .trim()
                .parse::<f64>()
                .unwrap()
                / 1024.0
        };
        let (few, many) = (resident_mib(2), resident_mib(100));
        // A batch is half a MiB.
        assert!(many - few < 15.0, "{few} and {many}");
    });
}

#[test]
fn the_gradient_of_an_input_can_still_be_penalised() -> Result<()> {
    let bench = Bench::new();
    let critic = bench.linear("critic");
    let x = Var::from_tensor(&input())?;
    let _optimizer = Metered::<SGD>::new(bench.vars.all_vars(), 0.1)?;
    let penalty_gradient = |pass: fn(&Tensor) -> Result<GradStore>| {
        let gradients = pass(&critic.forward(&x)?.sum_all()?)?;
        let penalty = gradients.get(&x).unwrap().sqr()?.sum_all()?;
        elements(pass(&penalty)?.get(critic.weight()).unwrap())
    };
    assert_eq!(
        penalty_gradient(backward)?,
        penalty_gradient(Tensor::backward)?
    );
    Ok(())
}
