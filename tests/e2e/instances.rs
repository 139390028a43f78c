//! No row has another layer's name or parameters.

use candle_core::{Module, Result, Tensor, Var};
use candle_meter::{Instrumented, Meter, backward, instrument_layer};
use candle_nn::Linear;

use crate::support::{Bench, calls, input, paths, row};

#[derive(Clone)]
struct Model(Linear);

#[instrument_layer]
impl Model {
    #[inline(never)]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

fn frozen() -> Model {
    Model(Linear::new(input().repeat((2, 1)).unwrap(), None))
}

fn evaluate(meter: &Meter, phase: &str, models: &[&Model]) {
    let _phase = meter.phase(phase);
    for model in models {
        let _step = meter.step();
        model.forward(&input()).unwrap();
    }
}

#[test]
fn a_second_model_of_a_type_never_gets_the_rows_of_the_first() -> Result<()> {
    let (bench, elsewhere) = (Bench::new(), Bench::new());
    let (student, named) = (
        Model(bench.linear("student")),
        Model(bench.linear("teacher")),
    );
    let (unnamed, frozen) = (Model(elsewhere.linear("teacher")), frozen());
    let meter = bench.meter();
    let step = meter.step();
    backward(&student.forward(&input())?)?;
    drop(step);
    let late = Model(Bench::new().linear("teacher"));
    let teachers = [
        ("named", &named),
        ("unnamed", &unnamed),
        ("frozen", &frozen),
        ("late", &late),
    ];
    for (phase, model) in teachers.into_iter().chain([("copy", &student.clone())]) {
        evaluate(&meter, phase, &[model, model]);
    }
    let summary = meter.finish()?;
    let rows = |phase| &summary.phase(phase).unwrap().steps.layers;
    assert_eq!(paths(rows("copy")), ["student"]);
    for (index, (phase, _)) in teachers.into_iter().enumerate() {
        assert_eq!(paths(rows(phase)), [format!("model.{}", index + 1)]);
        assert_eq!(
            rows(phase)
                .iter()
                .find(|row| row.kind == "model")
                .unwrap()
                .parameters,
            None
        );
    }
    Ok(())
}

#[test]
fn models_that_swap_places_are_known_whatever_they_return() -> anyhow::Result<()> {
    struct Net(Linear);
    #[forbid(unreachable_code)]
    #[instrument_layer]
    impl Net {
        fn forward(&self, x: &Tensor, stops_early: bool) -> anyhow::Result<(Tensor, usize)> {
            if stops_early {
                return Ok((self.0.forward(x)?, 0));
            }
            Ok((self.0.forward(x)?.tanh()?, 1))
        }
    }
    let bench = Bench::new();
    let (mut first, mut second) = (Net(bench.linear("student")), Net(bench.linear("average")));
    let meter = bench.meter();
    let step = meter.step();
    backward(&first.forward(&input(), false)?.0)?;
    drop(step);
    std::mem::swap(&mut first, &mut second);
    for (name, net) in [("average", &first), ("student", &second)] {
        let _open = (meter.phase(name), meter.step());
        net.forward(&input(), true)?;
    }
    let summary = meter.finish()?;
    let rows = |phase| paths(&summary.phase(phase).unwrap().steps.layers);
    assert_eq!([rows("average"), rows("student")], [["net.1"], ["student"]]);
    Ok(())
}

#[test]
fn a_detached_teacher_at_the_students_address_has_a_row_of_its_own() -> Result<()> {
    #[inline(never)]
    fn run(model: &Model) -> Result<Tensor> {
        Model(model.0.clone()).forward(&input())
    }
    let bench = Bench::new();
    let [teacher, student] = ["teacher", "student"].map(|name| Model(bench.linear(name)));
    let meter = bench.meter();
    for _ in 0..5 {
        let _step = meter.step();
        backward(&(run(&teacher)?.detach() - run(&student)?)?)?;
    }
    let rows = meter.finish()?.training.layers;
    assert_eq!(calls(&rows), [("model.0", 1.0), ("student", 1.0)]);
    Ok(())
}

#[test]
fn models_with_no_variables_that_take_turns_are_told_apart() -> Result<()> {
    let (bench, models) = (Bench::new(), [frozen(), frozen()]);
    let meter = bench.meter();
    evaluate(&meter, "turns", &[&models[0], &models[1]].repeat(50));
    let summary = meter.finish()?;
    let rows = calls(&summary.phase("turns").unwrap().steps.layers);
    // The second is taken for the first, moved, until the first comes back.
    assert_eq!(rows, [("model.0", 0.51), ("model.1", 0.49)]);
    Ok(())
}

#[test]
fn short_lived_values_at_one_address_go_by_their_parameters() {
    #[inline(never)]
    fn wrapped(dense: &Linear, x: &Tensor) -> Result<Tensor> {
        Instrumented::new("dense", dense.clone()).forward(x)
    }
    #[inline(never)]
    fn annotated(dense: &Linear, x: &Tensor) -> Result<Tensor> {
        Model(dense.clone()).forward(x)
    }
    for call in [wrapped, annotated] {
        let bench = Bench::new();
        let layers = ["a", "b", "c"].map(|name| bench.linear(name));
        let summary = bench.train(|| {
            [0, 1, 2, 1]
                .iter()
                .try_fold(input(), |x, &index| call(&layers[index], &x))
        });
        assert_eq!(
            calls(&summary.training.layers),
            [("a", 1.0), ("b", 2.0), ("c", 1.0)]
        );
        assert_eq!(
            ["a", "b", "c"].map(|path| row(&summary, path).parameters),
            [Some(20); 3]
        );
    }
}

#[test]
fn a_model_that_is_built_for_each_step_keeps_one_row() -> Result<()> {
    let (bench, mut models) = (Bench::new(), Vec::new());
    let meter = bench.meter();
    for _ in 0..20 {
        let weight = Var::from_tensor(&input().repeat((2, 1))?)?.into_inner();
        models.push(Box::new(Instrumented::new(
            "fast",
            Linear::new(weight, None),
        )));
        let _step = meter.step();
        backward(&models.last().unwrap().forward(&input())?)?;
    }
    assert_eq!(calls(&meter.finish()?.training.layers), [("fast", 1.0)]);
    Ok(())
}

#[test]
fn two_values_with_tied_weights_are_two_rows() {
    let bench = Bench::new();
    let first = Model(bench.linear("tied"));
    let second = first.clone();
    let summary = bench.train(|| second.forward(&first.forward(&input())?));
    assert_eq!(
        calls(&summary.training.layers),
        [("tied", 1.0), ("model.1", 1.0)]
    );
}
