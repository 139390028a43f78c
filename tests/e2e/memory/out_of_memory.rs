//! The three ways of running out of memory. `tests/faults/run` has a real kill by the kernel, and
//! the CUDA checks an error from the simulated driver.

use std::path::Path;
use std::process::Command;

use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
use candle_meter::summary::Finding;
use candle_meter::{Detail, Meter, backward, layer};
use candle_meter_record::{KillCount, OutOfMemory, Part, Shortage, find_run_files};
use candle_meter_report::summarize;
use candle_meter_tests::capped::{limit_heap, live_bytes};
use candle_nn::Linear;

use super::{MIB, WIDTH, ones};
use crate::support::{Bench, alone, variable};

const FOLDER: &str = "TEST_RUN_FOLDER";

/// Six layers, each of which adds three times its input to the graph.
fn model(bench: &Bench) -> Vec<Linear> {
    let linear =
        |index| candle_nn::linear(WIDTH, WIDTH, bench.vb().pp(format!("mlp.{index}"))).unwrap();
    (0..6).map(linear).collect()
}

fn step(meter: &Meter, model: &[Linear], mib: usize, is_marked: bool) -> Result<()> {
    let step = meter.step();
    let mut x = ones(mib);
    step.samples(x.dim(0)?);
    for linear in model {
        let body = || x.apply(linear)?.relu();
        x = if is_marked {
            layer("dense", body)
        } else {
            body()
        }?;
    }
    backward(&x.sum_all()?).map(drop)
}

/// Runs `program` in a process of its own, which must abort. Returns the stored run's finding.
fn finding_after_abort(program: impl FnOnce(&Path)) -> Option<Finding> {
    if let Some(folder) = std::env::var_os(FOLDER) {
        program(folder.as_ref());
        std::process::exit(0);
    }
    let (folder, mut process) = (
        tempfile::tempdir().unwrap(),
        Command::new(std::env::current_exe().unwrap()),
    );
    let process = process
        .args(["--exact", std::thread::current().name().unwrap()])
        .current_dir(&folder);
    let status = process.env(FOLDER, folder.path()).output().unwrap().status;
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::process::ExitStatusExt::signal(&status),
        Some(6)
    );
    assert!(!status.success());
    summarize(folder.path())
        .unwrap()
        .finding("out-of-memory")
        .cloned()
}

#[track_caller]
fn assert_says(finding: &Finding, layer: &str, phrases: &[&str]) {
    assert_eq!(finding.layer.as_deref(), Some(layer), "{finding}");
    for phrase in phrases {
        assert!(finding.message.contains(phrase), "{finding}");
    }
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_env = "gnu")),
    ignore = "it needs Linux and glibc"
)]
fn a_failed_allocation_in_the_first_forward_pass_names_its_layer() {
    let finding = finding_after_abort(|folder| {
        let bench = Bench::new();
        let (model, meter) = (model(&bench), bench.builder().dir(folder).start().unwrap());
        limit_heap(live_bytes() + (46 << 20));
        step(&meter, &model, 4, true).unwrap();
    });
    let phrases = [
        "An allocation failed in the forward pass of step 0",
        "after `mlp.2`",
        "36.0 MiB in `dense` layers",
    ];
    assert_says(&finding.unwrap(), "dense", &phrases);
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_env = "gnu")),
    ignore = "it needs Linux and glibc"
)]
fn a_failed_allocation_in_the_first_backward_pass_names_an_unmarked_layer() {
    let finding = finding_after_abort(|folder| {
        let bench = Bench::new();
        let (model, meter) = (model(&bench), bench.builder().dir(folder).start().unwrap());
        limit_heap(live_bytes() + (90 << 20));
        step(&meter, &model, 4, false).unwrap();
    });
    assert_says(
        &finding.unwrap(),
        "mlp.5",
        &["in the backward pass of step 0"],
    );
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_env = "gnu")),
    ignore = "it needs Linux and glibc"
)]
fn a_failed_allocation_in_a_step_with_no_detail_names_its_layer_and_what_fits() {
    let finding = finding_after_abort(|folder| {
        let bench = Bench::new();
        let builder = bench.builder().dir(folder).detail(Detail::Every(1_000_000));
        let (model, meter) = (model(&bench), builder.start().unwrap());
        limit_heap(live_bytes() + (46 << 20));
        for mib in [1, 1, 4] {
            step(&meter, &model, mib, false).unwrap();
        }
    });
    let finding = finding.unwrap();
    assert_says(
        &finding,
        "mlp.3",
        &["in the forward pass of step 2", "use a batch of at most"],
    );
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_env = "gnu")),
    ignore = "it needs Linux and glibc"
)]
fn allocations_that_fail_on_several_threads_at_once_leave_a_note() {
    let finding = finding_after_abort(|folder| {
        let meter = Bench::new().builder().dir(folder).start().unwrap();
        let (step, all_ready) = (meter.step(), std::sync::Barrier::new(4));
        step.samples(8);
        limit_heap(live_bytes() + (8 << 20));
        let fail = || {
            all_ready.wait();
            ones(16)
        };
        layer("parallel", || {
            std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(fail))))
        });
    });
    assert_says(&finding.unwrap(), "parallel", &["with a batch that fits. "]);
}

#[test]
fn another_abort_is_not_taken_for_a_lack_of_memory() {
    let finding = finding_after_abort(|folder| {
        let meter = Bench::new().builder().dir(folder).start().unwrap();
        let _step = meter.step();
        crate::support::wait_until(|| summarize(folder).is_ok());
        std::process::abort();
    });
    assert_eq!(finding, None);
}

/// Fails backward, as an operator does on a GPU that is full.
struct Full;

impl CustomOp1 for Full {
    fn name(&self) -> &'static str {
        "full"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((x.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        candle_core::bail!(r#"DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")"#)
    }
}

#[test]
fn only_an_error_about_a_devices_memory_is_a_finding() {
    alone(|| {
        let finding = |body: &dyn Fn() -> Result<Tensor>| {
            let bench = Bench::new();
            let meter = bench.meter();
            let step = meter.step();
            let loss = layer("outer", || layer("inner", body));
            assert!(loss.and_then(|loss| backward(&loss)).is_err());
            drop((step, meter));
            summarize(bench.dir.path())
                .unwrap()
                .finding("out-of-memory")
                .cloned()
        };
        let found = finding(&|| variable().apply_op1(Full)).unwrap();
        assert_says(
            &found,
            "inner",
            &["The GPU ran out of memory in the backward pass of step 0"],
        );
        assert_eq!(finding(&|| variable().matmul(&variable())), None);
    });
}

#[test]
fn a_step_that_fails_before_its_backward_pass_is_not_taken_for_an_unmetered_one() {
    let warns = |steps: usize| {
        let bench = Bench::new();
        let meter = bench.meter();
        for _ in 0..steps {
            let _step = meter.step();
            assert!(layer("dense", || variable().matmul(&variable())).is_err());
        }
        drop(meter);
        summarize(bench.dir.path())
            .unwrap()
            .finding("unmetered-backward")
            .is_some()
    };
    assert_eq!([1, 2].map(warns), [false, true]);
}

#[test]
fn a_run_that_stops_near_its_limit_was_killed_only_if_the_kernel_has_counted_a_kill() {
    let Some(now) = KillCount::now() else {
        return eprintln!("skipped: this system counts no kills");
    };
    let bench = Bench::new();
    bench.train(|| variable().sqr());
    let file = find_run_files(bench.dir.path()).unwrap().remove(0);
    let path = OutOfMemory::file_beside(&file);
    assert!(!path.exists());
    let finding = |kills: KillCount, resident_mib: u64, age_s: u64| {
        let note = OutOfMemory {
            shortage: Shortage::NearLimit {
                resident_bytes: resident_mib * MIB,
                limit_bytes: 100 * MIB,
                kills: Some(kills),
            },
            phase: "train".into(),
            step: Some(7),
            part: Part::Forward,
            layer: Some("attention".into()),
            variable: None,
            tensors: None,
            size: [None; 2],
            allocated_bytes: None,
            initial_bytes: None,
            retained: Vec::new(),
        };
        note.write(&path).unwrap();
        let written = std::time::SystemTime::now() - std::time::Duration::from_secs(age_s);
        std::fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(written)
            .unwrap();
        summarize(bench.dir.path())
            .unwrap()
            .finding("out-of-memory")
            .cloned()
    };
    let elsewhere = KillCount {
        boot: "another".into(),
        count: 0,
    };
    assert_eq!(finding(elsewhere.clone(), 95, 60), None);
    let whole = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, &whole[..whole.rfind("{\"end\"").unwrap()]).unwrap();
    assert_says(
        &finding(elsewhere.clone(), 95, 60).unwrap(),
        "attention",
        &["may have killed it", "step 7"],
    );
    assert_eq!(finding(elsewhere, 95, 0), None);
    assert_eq!(
        finding(
            KillCount {
                count: u64::MAX,
                ..now
            },
            95,
            60
        ),
        None
    );
}
