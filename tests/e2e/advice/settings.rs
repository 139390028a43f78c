//! The advice on the allocator, on threads, on the build, and on a GPU.

use candle_meter::Summary;
use candle_meter_record::{Finding, FindingCode, GpuSpecs, ParallelCosts, Record, Run, Runtime};

use super::{Recording, case, codes, find, steps_with};
use crate::support::assert_close;

fn settings(summary: &Summary, code: &str) -> Vec<String> {
    let advice = find(summary, code).into_iter();
    let all = advice.flat_map(|advice| {
        advice
            .environment
            .iter()
            .map(move |(name, value)| (advice, format!("{name}={value}")))
    });
    all.map(|(advice, setting)| {
        advice
            .message
            .contains(&setting)
            .then_some(setting)
            .unwrap()
    })
    .collect()
}

fn with_threads(threads: usize) -> impl Fn(&mut Run) {
    move |run| {
        run.host.threads = threads;
        run.host
            .variables
            .insert("RAYON_NUM_THREADS".into(), threads as u64);
    }
}

fn with_waits(runtime: &mut Runtime) {
    runtime.costs.parallel = Some(ParallelCosts {
        elementwise_ns: 2e6,
        serial_flops_per_s: 1e11,
    });
}

#[test]
fn page_faults_ask_for_glibc_to_keep_its_memory() {
    let mlp = Recording::of(case("mlp"), &[]);
    let faults = |runtime: &mut Runtime| runtime.training = steps_with(5000, 20);
    let summary = mlp.summary("", with_threads(1), faults);
    assert_eq!(
        settings(&summary, "allocator"),
        [
            "MALLOC_MMAP_THRESHOLD_=33554432",
            "MALLOC_TRIM_THRESHOLD_=1099511627776"
        ]
    );
    assert_close(summary.advice[0].saving_percent, 23.0, 1e-6);
    let off_main = mlp.summary(
        "",
        |_| (),
        |runtime| (faults(runtime), runtime.is_off_main_thread = true).0,
    );
    assert!(settings(&off_main, "allocator")[1].starts_with("MALLOC_TOP_PAD_"));

    let is_set = |run: &mut Run| {
        let variables = summary.advice[0].environment.iter();
        run.host
            .variables
            .extend(variables.map(|(name, value)| (name.clone(), value.parse().unwrap())));
    };
    let quiet = [
        mlp.summary("", is_set, faults),
        mlp.summary(
            "",
            |run| run.build.allocator = Some("custom".into()),
            faults,
        ),
        // As when the thread reads files.
        mlp.summary("", |_| (), |runtime| runtime.training = steps_with(10, 20)),
    ];
    assert!(quiet.iter().all(|summary| summary.advice.is_empty()));
}

#[test]
fn an_evaluation_is_advised_on_only_if_it_builds_a_graph() {
    let faults = |runtime: &mut Runtime| {
        runtime.evaluation.usage = runtime
            .evaluation
            .usage
            .or((runtime.evaluation.steps > 0).then(|| steps_with(9000, 50).usage.unwrap()))
    };
    let timed = |runtime: &mut Runtime| {
        (
            faults(runtime),
            runtime.evaluation.duration_ns = runtime.training.duration_ns,
        )
            .0
    };
    let [plain, detached] = [&[][..], &["evaluation-graph"]].map(|changes| {
        Recording::of(case("evaluation"), changes).summary("", with_threads(1), timed)
    });
    assert_eq!(
        (codes(&plain), codes(&detached)),
        (vec!["evaluation-graph"], vec![])
    );
    assert_close(plain.advice[0].saving_percent, 23.0, 1e-6);
}

#[test]
fn threads_are_set_to_what_the_model_and_the_cores_can_use() {
    let [mlp, convnet, small] =
        ["mlp", "convnet", "small-products"].map(|name| Recording::of(case(name), &[]));
    let unset = |run: &mut Run| run.host.variables.clear();
    let counting = mlp.summary("", unset, |runtime| runtime.costs.count_cores_ns = 1e6);
    // Three products in the forward pass, and six in the backward pass.
    assert_close(counting.advice[0].saving_percent, 9.0, 1e-6);

    let advised = [
        (counting, Some(2)),
        (mlp.summary("", with_threads(16), with_waits), Some(2)),
        (small.summary("matmul", |_| (), with_waits), Some(1)),
        (convnet.summary("conv2d", with_threads(1), |_| ()), Some(2)),
        (mlp.summary("", unset, |_| ()), None),
        (small.summary("", with_threads(16), with_waits), None),
        (small.summary("matmul", with_threads(1), |_| ()), None),
        (convnet.summary("conv2d", |_| (), with_waits), None),
        (
            convnet.summary(
                "conv2d",
                |run| (with_threads(1)(run), run.job.ranks = 2).0,
                |_| (),
            ),
            None,
        ),
    ];
    for (index, (summary, threads)) in advised.into_iter().enumerate() {
        let expected: Vec<_> = threads
            .map(|count: u8| format!("RAYON_NUM_THREADS={count}"))
            .into_iter()
            .collect();
        assert_eq!(settings(&summary, "threads"), expected, "{index}");
    }
}

#[test]
fn a_build_is_advised_on_only_where_it_would_help() {
    let [convnet, tanh] = ["convnet", "tanh"].map(|name| Recording::of(case(name), &[]));
    let built = |features: &'static [&str], is_native| {
        move |run: &mut Run| {
            run.build.candle_features = features.iter().map(|&name| name.to_owned()).collect();
            run.build.targets_avx2 = Some(is_native);
        }
    };
    let has = |recording: &Recording, slow, header: &dyn Fn(&mut Run), code| {
        find(&recording.summary(slow, header, |_| ()), code).is_some()
    };
    assert!(has(
        &convnet,
        "conv2d",
        &built(&["avx"], false),
        "target-cpu"
    ));
    assert!(!has(
        &convnet,
        "conv2d",
        &built(&["avx"], true),
        "target-cpu"
    ));
    assert!(!has(&convnet, "conv2d", &built(&[], false), "target-cpu"));
    assert!(!has(&tanh, "tanh", &built(&["avx"], false), "target-cpu"));
    assert!(has(&tanh, "tanh", &built(&["avx"], true), "mkl"));
    assert!(!has(&tanh, "tanh", &built(&["avx", "mkl"], true), "mkl"));
    assert!(!has(&tanh, "matmul", &|_| (), "accelerate"));
    let mac = tanh.summary("matmul", |run| run.host.os = "macos".into(), |_| ());
    assert_eq!(
        (codes(&mac), mac.advice[0].saving_percent),
        (vec!["accelerate"], None)
    );
}

#[test]
fn advice_for_a_gpu_has_no_figure_and_says_why() {
    let card = |major| {
        move |run: &mut Run| {
            run.device = "cuda:0".into();
            run.device_specs = Some(GpuSpecs {
                capability: [major, 0],
                sms: 1,
                clock_khz: 1,
                memory_clock_khz: 1,
                bus_bits: 1,
                l2_bytes: 1,
                memory_bytes: 1,
            });
        }
    };
    let [mlp, deep] = ["mlp", "small-variables"].map(|name| Recording::of(case(name), &[]));
    let all = [
        (
            mlp.summary("matmul", card(8), |_| ()),
            &["tf32", "bf16"][..],
        ),
        (
            mlp.summary("matmul", card(8), |runtime| runtime.allows_tf32 = true),
            &["bf16"],
        ),
        (mlp.summary("matmul", card(7), |_| ()), &[]),
        (mlp.summary("broadcast", card(8), |_| ()), &[]),
        (
            mlp.summary("transpose", card(8), |_| ()),
            &["transposed-weight"],
        ),
        (mlp.summary("optimizer", card(8), |_| ()), &[]),
        (
            deep.summary("optimizer", card(8), |_| ()),
            &["small-variables"],
        ),
    ];
    let mut waits = mlp;
    waits.0.push(Record::Finding(Finding::new(
        FindingCode::LaunchBound,
        "added",
    )));
    for (summary, expected) in all.into_iter().chain([(
        waits.summary("matmul", card(8), |_| ()),
        &["host-waits"][..],
    )]) {
        assert_eq!(codes(&summary), expected);
        assert!(!summary.verdict.contains("saved"));
        assert!(
            summary
                .advice
                .iter()
                .all(|advice| advice.saving_percent.is_none()
                    && advice.message.contains("on a GPU is not predicted"))
        );
    }
}
