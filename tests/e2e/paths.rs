//! Layers are instances, and their paths stay the same.

use candle_core::{Module, Result, Tensor};
use candle_meter::{Detail, Instrumented, Meter, backward, instrument_layer, layer};
use candle_nn::Linear;

use crate::support::{
    Bench, alone, calls, input, nap, on_manual_clock, paths, row, variable, warnings,
};

#[derive(Clone)]
struct Block(Linear);

#[instrument_layer]
impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        activation(&self.0.forward(x)?)
    }
}

#[instrument_layer]
fn activation(x: &Tensor) -> Result<Tensor> {
    x.tanh()
}

#[derive(Clone)]
struct Encoder([Block; 2]);

#[instrument_layer]
impl Module for Encoder {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply(&self.0[0])?.apply(&self.0[1])
    }
}

fn encoder(bench: &Bench) -> Encoder {
    Encoder([0, 1].map(|index| Block(bench.linear(&format!("net.layer.{index}")))))
}

const NAMED: [&str; 5] = [
    "net",
    "net.layer.0",
    "net.layer.0.activation",
    "net.layer.1",
    "net.layer.1.activation",
];

fn step(meter: &Meter, model: &impl Module, train: bool) {
    let _phase = (!train).then(|| meter.phase("validation"));
    let _step = meter.step();
    let output = model.forward(&input()).unwrap();
    if train {
        backward(&output).unwrap();
    }
}

#[test]
fn twelve_blocks_are_twelve_rows_and_one_line() {
    let bench = Bench::new();
    let blocks: Vec<_> = (0..12)
        .map(|index| Block(bench.linear(&format!("h.{index}"))))
        .collect();
    let summary = bench.train(|| {
        blocks
            .iter()
            .try_fold(input(), |x, block| block.forward(&x))
    });
    for index in 0..12 {
        let block = row(&summary, &format!("h.{index}"));
        assert_eq!(
            (block.calls, block.parameters, &*block.kind),
            (1.0, Some(20), "block")
        );
    }
    assert!(summary.to_string().contains("\nh.* ×"));
}

#[test]
fn without_vars_a_path_is_parent_type_and_order() {
    let model = encoder(&Bench::new());
    let summary = Bench::new().train(|| model.forward(&input()));
    let expected = [
        "encoder",
        "encoder.block.0",
        "encoder.block.0.activation",
        "encoder.block.1",
        "encoder.block.1.activation",
    ];
    assert_eq!(paths(&summary.training.layers), expected);
    assert_eq!(row(&summary, "encoder").parameters, Some(40));
}

#[test]
fn paths_are_the_same_for_any_detail_and_in_evaluation() -> Result<()> {
    for detail in [Detail::Auto, Detail::All, Detail::Every(3)] {
        let bench = Bench::new();
        // The model is built after the meter starts, and evaluated before it is trained.
        let meter = bench.builder().detail(detail).start()?;
        let model = encoder(&bench);
        for train in [false, true, true, false, true, true] {
            step(&meter, &model, train);
        }
        let summary = meter.finish()?;
        assert_eq!(paths(&summary.training.layers), NAMED);
        assert_eq!(
            paths(&summary.phase("validation").unwrap().steps.layers),
            NAMED
        );
    }
    Ok(())
}

#[test]
fn a_model_that_moves_or_is_cloned_keeps_its_rows() -> Result<()> {
    let bench = Bench::new();
    let (meter, model) = (bench.meter(), encoder(&bench));
    step(&meter, &model, true);
    let copy = Box::new(model.clone());
    step(&meter, &*copy, false);
    let moved = Box::new(model);
    step(&meter, &*moved, true);
    let summary = meter.finish()?;
    assert_eq!(
        calls(&summary.training.layers),
        NAMED.map(|path| (path, 1.0))
    );
    assert_eq!(
        paths(&summary.phase("validation").unwrap().steps.layers),
        NAMED
    );
    Ok(())
}

#[test]
fn experts_that_come_and_go_keep_their_own_rows() -> Result<()> {
    let bench = Bench::new();
    let experts = ["a", "b", "c"].map(|name| Block(bench.linear(name)));
    let meter = bench.meter();
    for (expert, train) in [(2, true), (0, false), (0, true), (1, true), (2, true)] {
        step(&meter, &experts[expert], train);
    }
    let summary = meter.finish()?;
    for (path, calls) in [("a", 0.25), ("b", 0.25), ("c", 0.5)] {
        assert_eq!(
            (row(&summary, path).calls, row(&summary, path).parameters),
            (calls, Some(20))
        );
    }
    Ok(())
}

#[test]
fn one_instance_called_again_is_one_row() {
    let bench = Bench::new();
    let cell = Block(bench.linear("cell"));
    let summary = bench.train(|| (0..5).try_fold(input(), |x, _| cell.forward(&x)));
    assert_eq!(
        calls(&summary.training.layers),
        [("cell", 5.0), ("cell.activation", 5.0)]
    );
    assert_eq!(row(&summary, "cell").parameters, Some(20));
}

#[test]
fn one_name_is_one_row_unless_its_parameters_differ() {
    let bench = Bench::new();
    let (distinct, shared) = (
        ["h.0", "h.1"].map(|name| bench.linear(name)),
        bench.linear("cell"),
    );
    let summary = bench.train(|| {
        distinct.iter().try_fold(input(), |x, dense| {
            let x = layer("block", || dense.forward(&x))?;
            let x = layer("cell", || shared.forward(&x))?;
            layer("tanh", || x.tanh())
        })
    });
    let expected = [("h.0", 1.0), ("cell", 2.0), ("tanh", 2.0), ("h.1", 1.0)];
    assert_eq!(calls(&summary.training.layers), expected);
}

#[test]
fn one_name_with_other_parameters_in_another_step_is_another_row() -> Result<()> {
    let bench = Bench::new();
    let (heads, experts) = (["cls", "reg"], ["moe.a", "moe.b"]);
    let [heads, experts] = [heads, experts].map(|names| names.map(|name| bench.linear(name)));
    let (router, meter) = (bench.linear("moe.router"), bench.meter());
    for index in [0, 1, 1, 0] {
        let _step = meter.step();
        let x = layer("fresh", || variable().sqr())?;
        let x = layer("mixture", || x.apply(&experts[index])?.apply(&router))?;
        backward(&layer("head", || heads[index].forward(&x))?)?;
    }
    let expected = [
        ("fresh", 1.0),
        ("moe", 1.0),
        ("moe.a", 0.5),
        ("moe.router", 1.0),
        ("cls", 0.5),
        ("moe.b", 0.5),
        ("reg", 0.5),
    ];
    assert_eq!(calls(&meter.finish()?.training.layers), expected);
    Ok(())
}

#[test]
fn a_penalty_on_the_weights_does_not_take_them_from_their_layers() {
    for penalty_first in [true, false] {
        let bench = Bench::new();
        let model = encoder(&bench);
        let summary = bench.train(|| {
            let loss = model.forward(&input())?.sum_all()?;
            let squares = bench
                .vars
                .all_vars()
                .into_iter()
                .map(|weight| weight.sqr()?.sum_all());
            let penalty = squares.reduce(|a, b| a? + b?).unwrap()?;
            if penalty_first {
                penalty + loss
            } else {
                loss + penalty
            }
        });
        assert_eq!(paths(&summary.training.layers), NAMED);
        assert_eq!(row(&summary, "net").parameters, Some(40));
    }
}

#[test]
fn a_teacher_that_was_only_evaluated_is_not_taken_for_its_student() -> Result<()> {
    let bench = Bench::new();
    let [teacher, student] = ["teacher", "student"].map(|name| Block(bench.linear(name)));
    let meter = bench.meter();
    step(&meter, &teacher, false);
    step(&meter, &student, true);
    let summary = meter.finish()?;
    assert_eq!(paths(&summary.training.layers)[0], "student");
    assert_eq!(
        paths(&summary.phase("validation").unwrap().steps.layers)[0],
        "block.0"
    );
    Ok(())
}

#[test]
fn names_that_two_maps_share_name_nothing() -> Result<()> {
    let (bench, other) = (Bench::new(), Bench::new());
    let (generator, critic) = (Block(bench.linear("fc")), Block(other.linear("fc")));
    let meter = bench.builder().vars(&other.vars).start()?;
    let _step = meter.step();
    let fake = layer("generator", || generator.forward(&input()))?;
    backward(&layer("critic", || critic.forward(&fake))?)?;
    let summary = meter.finish()?;
    for path in ["generator.block", "critic.block"] {
        assert_eq!(row(&summary, path).parameters, Some(20));
    }
    Ok(())
}

#[test]
fn functions_are_told_apart_by_order() {
    let (bench, weight) = (Bench::new(), variable());
    let summary = bench.train(|| activation(&activation(&weight.sqr()?)?));
    assert_eq!(
        paths(&summary.training.layers),
        ["activation.0", "activation.1"]
    );
}

#[test]
fn a_prefix_goes_to_the_layer_that_it_describes() {
    let bench = Bench::new();
    let wrapped = Instrumented::new("dense", bench.linear("intermediate.dense"));
    let only = Instrumented::new("only", bench.linear("encoder.layer.0"));
    let [scale, shift] =
        ["scale", "shift"].map(|name| bench.vb().pp("norm").get((2, 4), name).unwrap());
    let summary = bench.train(|| {
        let x = layer("wrapper", || wrapped.forward(&input()))?;
        let x = layer("stack", || only.forward(&x))?;
        let x = layer("times", || x * &scale)?;
        layer("plus", || x + &shift)
    });
    let expected = [
        "intermediate",
        "intermediate.dense",
        "encoder",
        "encoder.layer.0",
        "norm.times",
        "norm.plus",
    ];
    assert_eq!(paths(&summary.training.layers), expected);
}

#[test]
fn paths_are_unique_and_never_reserved() {
    let (bench, weight) = (Bench::new(), variable());
    let summary = bench.train(|| {
        layer("a", || layer("b", || ()));
        for name in ["a.b", "(data)", "", &"é".repeat(500)] {
            layer(name, || ());
        }
        weight.sqr()
    });
    let expected = ["a", "a.b", "a.b~2", "_(data)", "layer", &"é".repeat(100)];
    assert_eq!(paths(&summary.training.layers), expected);
}

#[test]
fn a_new_name_in_every_step_leaves_the_others_as_they_are() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let (meter, model) = (bench.meter(), encoder(&bench));
        step(&meter, &model, true);
        for index in 0..3000 {
            let _step = meter.step();
            backward(&layer(format!("n{index}"), || input().exp()).unwrap()).unwrap();
            // The meter's thread keeps up, however busy the machine is.
            nap(1);
        }
        let summary = meter.finish().unwrap();
        let paths = paths(&summary.training.layers);
        assert_eq!((&paths[..5], paths[3004]), (&NAMED[..], "n2999"));
        assert_eq!(row(&summary, "n2999").parameters, Some(0));
    });
}

#[test]
fn endless_names_and_depths_are_capped_with_a_warning() {
    alone(|| {
        fn recurse(depth: usize) {
            if depth > 0 {
                layer("deeper", || recurse(depth - 1));
            }
        }
        let weight = variable();
        let deep = Bench::new().train(|| {
            recurse(100);
            weight.sqr()
        });
        assert_eq!(
            (paths(&deep.training.layers).len(), warnings(&deep)),
            (64, vec!["limit"])
        );

        let mut names = 0..;
        let wide = Bench::new().train(|| {
            names
                .by_ref()
                .take(10_500)
                .for_each(|name| layer(name.to_string(), || ()));
            weight.sqr()
        });
        assert_eq!(
            (paths(&wide.training.layers).len(), warnings(&wide)),
            (20_000, vec!["limit"])
        );
    });
}
