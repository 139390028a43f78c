//! The kernel's work, against its own count in `/proc`.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use candle_core::{DType, Device, Var};

use crate::support::{Bench, alone_with, assert_close};

/// The tenth field of proc_pid_stat(5).
fn minor_faults() -> f64 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    stat.rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .nth(7)
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn page_faults_are_counted_for_the_step_and_for_the_operator_that_has_them() {
    // Every large tensor is then mapped anew. Each is too small for a huge page.
    alone_with(
        &[
            ("MALLOC_MMAP_THRESHOLD_", "65536"),
            ("RAYON_NUM_THREADS", "1"),
        ],
        || {
            let bench = Bench::new();
            let weight = Var::ones(1 << 18, DType::F32, &Device::Cpu).unwrap();
            let meter = bench.builder().warmup_steps(2).start().unwrap();
            let mut faults = Vec::new();
            for _ in 0..6 {
                let (before, step) = (minor_faults(), meter.step());
                let x = (0..20)
                    .try_fold(weight.as_tensor().clone(), |x, _| x * 0.9)
                    .unwrap();
                candle_meter::backward(&x.sum_all().unwrap().sin().unwrap()).unwrap();
                drop((x, step));
                faults.push(minor_faults() - before);
            }
            let (summary, truth) = (
                meter.finish().unwrap(),
                faults[2..].iter().sum::<f64>() / 4.0,
            );
            let [affine, sin] =
                ["affine", "sin"].map(|name| summary.training.operator(name).unwrap());
            assert_close(summary.runtime.page_faults, truth, 0.02);
            assert_close(affine.page_faults, truth, 0.1);
            assert!(
                sin.page_faults < Some(0.002 * truth)
                    && affine.system_ms <= summary.runtime.system_ms
            );
            let report = summary.to_string();
            assert!(
                report.contains("1 thread for")
                    && report.contains("glibc allocator, MALLOC_MMAP_THRESHOLD_=65536"),
                "{report}"
            );
        },
    );
}
