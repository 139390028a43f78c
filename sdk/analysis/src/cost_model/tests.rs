//! Tests of the cost model.

use candle_meter_record::{
    Function, Host, KernelKind, Layout, Reduction, Runtime, Stride, ThreadUsage,
};

use super::*;
use crate::Gpus;

const MILLION: f64 = 1e6;

fn seconds(model: &CostModel, kernel: Kernel) -> f64 {
    Rates::default().seconds(&model.cost(&kernel, Dtype::F32))
}

fn sum(elements: f64, length: f64, is_contiguous: bool) -> Kernel {
    let reduction = Reduction {
        is_sum: true,
        length,
        rank: 2,
        dims: 1,
        is_contiguous,
    };
    Kernel {
        written_bytes: 4.0 * elements / length,
        ..Kernel::new(KernelKind::Reduce(reduction), elements, 4.0, 1.0)
    }
}

#[test]
fn a_gpu_runs_candles_kernels_as_their_launch_shapes_allow() {
    let [a100, t4] =
        ["A100", "T4"].map(|name| CostModel::new(&Gpus::default().find(name).unwrap(), None));
    let elements = 16.0 * MILLION;
    let copy = |layout| Kernel::new(KernelKind::Map(Function::Copy, layout), elements, 4.0, 1.0);
    let plain_s = seconds(&a100, copy(Layout::default()));
    assert!(
        (1.0..1.3).contains(&(plain_s / (8.0 * elements / 1555e9))),
        "{plain_s}"
    );
    let transposed = copy(Layout {
        rank: 4,
        width: 64.0,
        stride: Stride::Far,
    });
    assert!(seconds(&a100, transposed) > 1.5 * plain_s);

    // One block sums everything, so more multiprocessors do not help.
    let [by_rows, all] = [1024.0, elements].map(|length| sum(elements, length, true));
    assert!(seconds(&a100, all) > 10.0 * seconds(&a100, by_rows));
    assert!(seconds(&a100, all) > seconds(&t4, all));

    // A thread for each column goes through all the rows.
    let index_add =
        |slices, width| Kernel::new(KernelKind::IndexAdd { slices, width }, 0.0, 4.0, 0.0);
    let [narrow, wide, long] = [(8192.0, 64.0), (8192.0, 768.0), (16384.0, 64.0)]
        .map(|(rows, width)| seconds(&a100, index_add(rows, width)));
    assert!(wide < 1.5 * narrow && long > 1.9 * narrow);
}

#[test]
fn on_a_cpu_an_element_costs_more_beyond_the_caches() {
    let cpu = CostModel::Cpu(Cpu::default());
    let each = [0.02, 1.0, 30.0]
        .map(|size| seconds(&cpu, Kernel::map(Function::Binary, size * MILLION, 4.0)) / size);
    assert!(
        each[1] > 1.2 * each[0] && each[2] > 1.2 * each[1],
        "{each:?}"
    );
}

#[test]
fn on_a_cpu_16_bits_slow_down_arithmetic_but_not_a_relu() {
    let cpu = CostModel::Cpu(Cpu::default());
    let slowdown =
        |kernel: Kernel| seconds(&cpu, kernel.with_element_bytes(2.0)) / seconds(&cpu, kernel);
    let [add, relu] = [Function::Binary, Function::Sign]
        .map(|function| slowdown(Kernel::map(function, 65_536.0, 4.0)));
    // Measured on 256 x 256 elements: 30 to 50 times as long for arithmetic, and over 100 for a sum of rows.
    assert!(
        add > 10.0 && slowdown(sum(65_536.0, 256.0, true)) > 20.0 && relu < 1.0,
        "{add} {relu}"
    );
}

#[test]
fn bf16_is_cheaper_than_f16_except_in_a_sum_of_rows() {
    let cpu = CostModel::Cpu(Cpu::default());
    let share = |kernel: Kernel| {
        let [f16, bf16] = [Dtype::F16, Dtype::Bf16]
            .map(|dtype| cpu.cost(&kernel.with_element_bytes(2.0), dtype)[Term::Halves]);
        bf16 / f16
    };
    let sizes = [9.0, 1024.0, 16.0, 16.0];
    let transposed = Kernel::product(KernelKind::TransposedConvolution(sizes), sizes, 4.0);
    assert!(share(Kernel::map(Function::Binary, MILLION, 4.0)) < 0.3 && share(transposed) < 0.4);
    assert!(share(sum(MILLION, 256.0, true)) > 0.9);
}

#[test]
fn a_fit_finds_each_terms_rate_and_scales_those_that_did_not_run() {
    let cpu = CostModel::Cpu(Cpu::default());
    let product = Kernel::product(
        KernelKind::Matmul([1.0, 512.0, 512.0, 512.0]),
        [1.0, 512.0, 512.0, 512.0],
        4.0,
    );
    let (tanh, columns) = (
        Kernel::map(Function::Tanh, 0.2 * MILLION, 4.0),
        sum(MILLION, 1000.0, false),
    );
    let mut fit = RateFit::new(Rates::default());
    for (kernel, factor) in [(product, 1.0), (tanh, 3.0)] {
        fit.observe(
            &cpu.cost(&kernel, Dtype::F32),
            factor * seconds(&cpu, kernel),
            1.0,
        );
    }
    let rates = fit.solve();
    for (kernel, factor) in [(product, 1.0), (tanh, 3.0), (columns, 2.0)] {
        let fitted = rates.seconds(&cpu.cost(&kernel, Dtype::F32)) / seconds(&cpu, kernel);
        assert!(
            (fitted / factor - 1.0).abs() < 0.12,
            "{fitted} for {factor}"
        );
    }
    assert_eq!(RateFit::new(rates).solve(), rates);
}

#[test]
fn a_heap_that_keeps_its_pages_still_maps_very_large_tensors() {
    let cpu = Cpu::of_host(&Host {
        os: "linux".into(),
        threads: 1,
        ..Host::default()
    });
    let cost = |elements| cpu.cost(&Kernel::map(Function::Copy, elements, 4.0), Dtype::F32);
    let heap_after = |page_faults| {
        let mut runtime = Runtime::default();
        runtime.training.add(
            Default::default(),
            Some(ThreadUsage {
                page_faults,
                ..Default::default()
            }),
        );
        Heap::expected(&cpu).fitted(
            PageFaults::of(&runtime).unwrap(),
            &cost(4.0 * MILLION),
            16.0 * MILLION,
        )
    };
    let pages = |heap: Heap, elements: f64| {
        let all = cost(elements).allocations;
        heap.seconds(all, all, 4.0 * elements) / heap.fault_s / (4.0 * elements / 4096.0)
    };
    let [keeping, trimming] = [0, 2000].map(heap_after);
    assert!(pages(keeping, 6.0 * MILLION) < 0.02 && pages(trimming, 1000.0) == 0.0);
    assert!((pages(trimming, 6.0 * MILLION) - 0.51).abs() < 0.02);
    assert!((pages(keeping, 10.0 * MILLION) - 1.0).abs() < 1e-9);
}
