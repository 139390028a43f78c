//! Plans and caps, against the real peak.

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_meter::{MemoryPolicy, Meter, Recompute, backward, layer};
use candle_meter_analysis::plan::Cap;
use candle_meter_predict::Plan;
use candle_meter_report::StoredRun;
use candle_meter_tests::capped::{Counting, live_bytes, peak_bytes_in, train};
use candle_nn::{Activation, Linear};

use crate::operators::Planted;
use crate::support::{Bench, alone, assert_close, on_manual_clock, paths};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const SHAPE: &str = "--cpu --batch 16 --seq 32";

fn plan(bench: &Bench, cap: Cap, batch: Option<u64>) -> Plan {
    Plan::for_run(
        StoredRun::open(bench.dir.path()).unwrap().first(),
        cap,
        batch,
        None,
    )
    .unwrap()
}

#[test]
fn a_bert_keeps_to_each_cap_with_the_same_gradients_and_the_same_rows() {
    alone(|| {
        let runs = tempfile::tempdir().unwrap();
        let plain = train(SHAPE, "off", 2, runs.path()).unwrap();
        for share in [0.8, 0.6, 0.4] {
            let cap = (share * plain.peak_bytes).floor();
            let capped = train(SHAPE, &cap.to_string(), 2, runs.path()).unwrap();
            assert!(
                capped.peak_bytes <= cap,
                "{} at {share}",
                capped.peak_bytes / cap
            );
            assert_close(
                Some(capped.peak_bytes),
                capped.summary.memory.unwrap().peak_bytes as f64,
                0.1,
            );
            assert_eq!(capped.gradients, plain.gradients);
            assert_eq!(
                paths(&capped.summary.training.layers),
                paths(&plain.summary.training.layers)
            );
        }
    });
}

#[test]
fn a_cap_leaves_room_for_the_meters_work_on_the_step_before() {
    on_manual_clock(|| {
        let x = Var::ones((64, 32), DType::F32, &Device::Cpu).unwrap();
        let body = |x: &[Tensor]| (0..50).try_fold(x[0].clone(), |x, _| x.tanh());
        let blocks: Vec<_> = (0..32).map(|_| Recompute::from_fn("block", body)).collect();
        let (bench, cap) = (Bench::new(), live_bytes() + (14 << 20));
        let meter = bench.builder().memory(MemoryPolicy::Bytes(cap as u64));
        let (meter, before) = (meter.start().unwrap(), live_bytes());
        let ((), peak) = peak_bytes_in(|| {
            // The worker is no longer woken for each step, and so runs in the next one's pause.
            (0..32).for_each(|_| drop(meter.step()));
            for _ in 0..3 {
                let _step = meter.step();
                let call = |x: Tensor, block: &Recompute<_>| block.call(&[&x]);
                let y = blocks.iter().try_fold(x.as_tensor().clone(), call);
                backward(&y.unwrap().apply_op1(Planted("pause", 200, 0)).unwrap()).unwrap();
            }
        });
        assert!(meter.finish().unwrap().finding("over-cap").is_none());
        assert!(before + peak <= cap, "{before} + {peak} of {cap}");
    });
}

#[test]
fn a_deep_model_keeps_to_a_quarter_of_its_peak_with_the_same_gradient() {
    alone(|| {
        let x = Var::rand(0f32, 1.0, (256, 128), &Device::Cpu).unwrap();
        let body = |x: &[Tensor]| (0..10).try_fold(x[0].clone(), |x, _| x.neg()? * 1.001);
        let blocks: Vec<_> = (0..32).map(|_| Recompute::from_fn("block", body)).collect();
        let train = |memory: MemoryPolicy| {
            let (bench, before) = (Bench::new(), live_bytes());
            let meter = bench.builder().memory(memory).start().unwrap();
            let step = |_| {
                let _step = meter.step();
                let y =
                    (blocks.iter()).try_fold(x.as_tensor().clone(), |x, block| block.call(&[&x]));
                let gradients = backward(&y.unwrap()).unwrap();
                gradients.get(&x).unwrap().to_vec2::<f32>().unwrap()
            };
            let (gradients, peak) = peak_bytes_in(|| [0, 1].map(step));
            (gradients, before + peak)
        };
        let (plain, plain_peak) = train(MemoryPolicy::Off);
        let (capped, peak) = train(MemoryPolicy::Bytes(plain_peak as u64 / 4));
        assert!(
            peak <= plain_peak / 4 && capped == plain,
            "{peak} of {plain_peak}"
        );
    });
}

#[test]
fn a_plan_from_a_small_batch_holds_at_a_large_one() {
    alone(|| {
        let small = Bench::new();
        train("--cpu --batch 4 --seq 32", "off", 4, small.dir.path()).unwrap();
        let plan = plan(&small, Cap::Percent(50.0), Some(16));
        let file = small.dir.path().join("plan.json");
        std::fs::write(&file, serde_json::to_string(&plan).unwrap()).unwrap();

        let large = train(SHAPE, file.to_str().unwrap(), 2, small.dir.path()).unwrap();
        assert!(
            large.peak_bytes <= plan.mem_cap_bytes as f64,
            "{}: {plan}",
            large.peak_bytes
        );
        assert_close(Some(large.peak_bytes), plan.peak_bytes.unwrap() as f64, 0.1);
        let layers = large.summary.training.layers.iter();
        let recomputed =
            layers.filter(|layer| layer.parent.is_none() && layer.recompute_ms.is_some());
        assert_eq!(
            recomputed
                .map(|layer| layer.path.clone())
                .collect::<Vec<_>>(),
            plan.run.unwrap().recompute
        );
    });
}

#[test]
fn a_plan_for_another_model_is_a_finding() {
    alone(|| {
        let blocks = ["first", "second"].map(|name| Recompute::new(name, Activation::Gelu));
        let x = Var::ones((8, 4), DType::F32, &Device::Cpu).unwrap();
        let warns = |keep: &[&str]| {
            let bench = Bench::new();
            let file = bench.dir.path().join("plan.json");
            let plan = serde_json::json!({"format_version": 1, "keep": keep});
            std::fs::write(&file, plan.to_string()).unwrap();
            let meter = bench
                .builder()
                .memory(file.to_str().unwrap())
                .start()
                .unwrap();
            let step = meter.step();
            backward(&x.apply(&blocks[0]).unwrap().apply(&blocks[1]).unwrap()).unwrap();
            drop(step);
            meter.finish().unwrap().finding("unused-plan").is_some()
        };
        assert!(warns(&["encoder.0", "encoder.1"]));
        assert!(!warns(&["second"]));
        assert!(!warns(&[]));
    });
}

#[test]
fn a_run_with_no_recompute_is_planned_by_its_repeated_layers() {
    let bench = Bench::new();
    let layers = ["a.0", "a.1", "a.2", "head"].map(|name| bench.linear(name));
    let block = |x: Tensor, linear: &Linear| {
        layer("block", || {
            (0..40).try_fold(linear.forward(&x)?, |x, _| x.tanh())
        })
    };
    bench.train(|| {
        let x = layers[..3]
            .iter()
            .try_fold(Tensor::ones((64, 4), DType::F32, &Device::Cpu)?, block)?;
        layer("head", || layers[3].forward(&x))
    });
    let smallest = plan(&bench, Cap::Bytes(1), None);
    assert!(smallest.to_string().starts_with("Nothing fits"));
    let run = plan(&bench, Cap::Bytes(smallest.smallest_cap_bytes), None)
        .run
        .unwrap();
    assert!(!run.is_wrapped);
    assert_eq!(run.recompute, ["a.0", "a.1", "a.2"]);
}

#[test]
fn a_larger_input_is_counted_afresh_and_a_cap_that_cannot_be_kept_is_a_finding() {
    alone(|| {
        let (bench, block) = (Bench::new(), Recompute::new("block", Activation::Gelu));
        let linear = bench.linear("linear");
        let run = |cap: &str| {
            let meter = bench.builder().memory(cap).start().unwrap();
            for rows in [8, 8, 4, 16, 16] {
                let _step = meter.step();
                let x = Tensor::ones((rows, 4), DType::F32, &Device::Cpu).unwrap();
                backward(&x.apply(&linear).unwrap().apply(&block).unwrap()).unwrap();
            }
            meter.finish().unwrap()
        };
        assert!(run("1GiB").finding("over-cap").is_none());
        let replays = |step: &candle_meter_record::Step| {
            step.calls
                .iter()
                .any(|call| call.own.recompute_ns.is_some())
        };
        assert_eq!(
            bench.stored_steps().iter().map(replays).collect::<Vec<_>>(),
            [true, false, false, true, false]
        );
        // A later run on the same thread is told too.
        for cap in ["1KiB", "2KiB"] {
            assert!(run(cap).finding("over-cap").is_some());
        }
    });
}

#[test]
fn a_model_is_not_held_to_the_count_of_an_earlier_one_of_its_name() {
    alone(|| {
        let x = Var::ones((64, 4), DType::F32, &Device::Cpu).unwrap();
        let recomputed = |width: usize| {
            let bench = Bench::new();
            let meter = bench.builder().memory("100MiB").start().unwrap();
            let blocks = [(); 8].map(|()| {
                Recompute::from_fn("block", move |x| {
                    let wide = x[0].unsqueeze(2)?.broadcast_as((64, 4, width))?;
                    (0..20).try_fold(wide, |x, _| x.tanh())?.sum(2)
                })
            });
            for _ in 0..2 {
                let _step = meter.step();
                let y = blocks
                    .iter()
                    .try_fold(x.as_tensor().clone(), |x, block| block.call(&[&x]));
                backward(&y.unwrap()).unwrap();
            }
            meter.finish().unwrap().memory.unwrap().recomputed_blocks
        };
        assert_eq!(recomputed(2), 0);
        assert!(recomputed(1024) > 0);
    });
}

#[test]
fn the_account_is_of_the_step_with_the_highest_peak() {
    let bench = Bench::new();
    let (linear, meter) = (bench.linear("linear"), bench.builder().start().unwrap());
    let block = || Recompute::from_fn("block", |x| (0..20).try_fold(x[0].clone(), |x, _| x.tanh()));
    for block in [block().always(), block().never(), block().always()] {
        let _step = meter.step();
        let x = Tensor::ones((64, 4), DType::F32, &Device::Cpu).unwrap();
        backward(&block.call(&[&x.apply(&linear).unwrap()]).unwrap()).unwrap();
    }
    assert_eq!(meter.finish().unwrap().memory.unwrap().recomputed_blocks, 0);
}

#[test]
fn the_setting_holds_with_the_meter_off_and_a_wrong_one_is_refused() {
    alone(|| {
        let (bench, block) = (
            Bench::new(),
            Recompute::from_fn("block", |x| x[0].sqr()?.tanh()?.exp()),
        );
        let x = crate::support::variable();
        let nodes = || block.call(&[&x]).unwrap().sorted_nodes().len();
        let meter = bench
            .builder()
            .enabled(false)
            .memory("all")
            .start()
            .unwrap();
        assert_eq!(nodes(), 3);
        drop(meter);
        assert_eq!(nodes(), 4);
        let error = Meter::builder("typo").memory("8 gigs").start().unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with(r#"memory is "8 gigs", but must be `off`"#)
        );
    });
}

#[test]
fn a_typed_cap_that_is_too_small_is_refused_with_its_own_limit() {
    let error = |policy: MemoryPolicy| {
        let outcome = Meter::builder("cap").memory(policy).start();
        outcome.unwrap_err().to_string()
    };
    for percent in [0.6, 0.0, -5.0, f64::NAN, f64::INFINITY] {
        assert!(error(MemoryPolicy::Percent(percent)).ends_with("write 60.0 for 60%"));
    }
    assert_eq!(
        error(MemoryPolicy::Bytes(60)),
        r#"memory is "Bytes(60)", but must be more than 100 bytes: write `8 << 30` for 8 GiB"#
    );
}
