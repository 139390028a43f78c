//! Perfetto drops a slice that crosses another on its track.

use std::collections::HashMap;
use std::sync::Barrier;

use candle_core::{DType, Device, Module, Var};
use candle_meter::{backward, layer};
use candle_meter_record::ReadError;
use candle_meter_report::StoredRun;
use candle_meter_tests::models::bert;
use serde_json::Value;

use crate::support::{Bench, input, nap, on_manual_clock};

fn trace_of(bench: &Bench) -> Value {
    let run = StoredRun::read(bench.dir.path(), |_| Ok::<_, ReadError>(None)).unwrap();
    let mut trace = Vec::new();
    candle_meter_formats::perfetto::write(&[run], &mut trace).unwrap();
    serde_json::from_slice(&trace).unwrap()
}

/// Each slice's name, after those of the slices around it.
fn nested_slices(bench: &Bench) -> Vec<Vec<String>> {
    let trace = trace_of(bench);
    let (mut open, mut slices) = (HashMap::<_, (f64, Vec<(f64, String)>)>::new(), Vec::new());
    for event in trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X")
    {
        let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        let (latest, open) = open.entry(event["tid"].as_u64()).or_default();
        assert!(
            std::mem::replace(latest, start) <= start,
            "{event} is out of order"
        );
        while open
            .pop_if(|(end, _)| *end <= start && *end < start + length)
            .is_some()
        {}
        assert!(
            open.iter().all(|(end, _)| start + length <= *end),
            "{event} crosses {open:?}"
        );
        open.push((start + length, event["name"].as_str().unwrap().to_owned()));
        slices.push(open.iter().map(|(_, name)| name.clone()).collect());
    }
    slices
}

#[test]
fn every_layer_and_operator_of_the_bert_is_inside_its_pass_and_its_parent() {
    let mut trainer = bert("--batch 2 --seq 8").unwrap();
    let bench = Bench::new();
    let meter = bench.builder().vars(&trainer.variables).start().unwrap();
    for batch in meter.data(trainer.batches.clone().take(2)) {
        let _step = meter.step();
        trainer.learn_from(&batch.unwrap()).unwrap();
    }
    let (summary, slices) = (meter.finish().unwrap(), nested_slices(&bench));

    let layers: Vec<_> = summary
        .training
        .layers
        .iter()
        .filter(|row| row.kind != "reserved")
        .collect();
    assert!(layers.len() > 50);
    for (row, pass) in layers
        .iter()
        .flat_map(|row| [(row, "forward"), (row, "backward")])
    {
        let around = row.parent.as_deref().unwrap_or(pass);
        let is_it = |names: &Vec<String>| {
            names.get(1).is_some_and(|name| name == pass)
                && names.ends_with(&[around.into(), row.path.clone()])
        };
        assert!(slices.iter().any(is_it), "{} in {pass}", row.path);

        for operator in &row.operators {
            let ms = if pass == "forward" {
                operator.forward_ms
            } else {
                operator.backward_ms
            };
            let is_it = |names: &Vec<String>| {
                names.get(1).is_some_and(|name| name == pass)
                    && names.ends_with(&[row.path.clone(), operator.op.clone()])
            };
            // The trace's times are rounded, so a shorter call may have no length.
            let is_shown = ms < 0.001 || slices.iter().any(is_it);
            assert!(is_shown, "{} in {} in {pass}", operator.op, row.path);
        }
    }
    let is_a_product = |names: &&Vec<String>| names.last().is_some_and(|name| name == "matmul");
    let products = summary.training.operator("matmul").unwrap().calls;
    // Two steps have two passes each.
    assert_eq!(
        slices.iter().filter(is_a_product).count() as f64,
        4.0 * products
    );
}

#[test]
fn the_memory_of_a_step_starts_with_its_first_layer_and_names_its_peak() {
    on_manual_clock(|| {
        let (bench, weight) = (
            Bench::new(),
            Var::ones(1 << 18, DType::F32, &Device::Cpu).unwrap(),
        );
        let meter = bench.meter();
        for _ in meter.data([()].into_iter().inspect(|()| nap(50))) {
            let _step = meter.step();
            let x = layer("first", || weight.sqr().inspect(|_| nap(1))).unwrap();
            backward(&layer("second", || x.gelu_erf()?.sum_all()).unwrap()).unwrap();
        }
        meter.finish().unwrap();

        let trace = trace_of(&bench);
        let events = || trace["traceEvents"].as_array().unwrap().iter();
        let slices: Vec<_> = events().filter(|event| event["cat"] == "memory").collect();
        let names: Vec<_> = slices.iter().map(|slice| &slice["name"]).collect();
        assert_eq!(names, ["first", "second", "second", "first"]);
        let layer = events().find(|event| event["name"] == "first" && event["cat"] != "memory");
        assert_eq!(slices[0]["ts"], layer.unwrap()["ts"]);
        // The temporary tensors of `gelu_erf` live until the gradient of its input is passed on.
        assert_eq!(slices[3]["args"]["peak_operator"], "sqr");
        let counter = events().filter(|event| event["name"] == "allocated in step 0");
        let highest = counter
            .filter_map(|event| event["args"]["MiB"].as_f64())
            .fold(0.0, f64::max);
        assert_eq!(
            slices[3]["args"]["allocated_bytes"],
            (highest * 1_048_576.0) as u64
        );
    });
}

#[test]
fn steps_that_overlap_get_tracks_of_their_own() {
    let bench = Bench::new();
    let (meter, linear) = (bench.meter(), bench.linear("linear"));
    let both_in_a_step = Barrier::new(2);
    let train = || {
        let _epoch = meter.phase("epoch");
        for _ in 0..3 {
            let _step = meter.step();
            let y = layer("linear", || linear.forward(&input())).unwrap();
            let inside = meter.phase("validation");
            let inner_step = meter.step();
            both_in_a_step.wait();
            drop((inner_step, inside));
            backward(&y.sum_all().unwrap()).unwrap();
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(train), scope.spawn(train)]));
    meter.finish().unwrap();

    let slices = nested_slices(&bench);
    let count = |name: &str| slices.iter().filter(|names| *names == &[name]).count();
    assert_eq!(["step", "epoch", "epoch/validation"].map(count), [12, 2, 6]);
}
