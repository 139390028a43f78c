//! The findings on broken training, whose values only a real GPU computes.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_meter::{Metered, Summary, check_gradients, layer};
use candle_meter_analysis::headline;
use candle_meter_tests::elements;
use candle_nn::{Init, Optimizer, SGD, VarBuilder, VarMap, ops};

use crate::table::Table;

const WIDTH: usize = 256;
const RATE: f64 = 0.01;

type Middle = fn(&Tensor) -> candle_core::Result<Tensor>;

/// Two dense layers, and the layer `middle` between them, with a residual connection around it.
struct Model {
    variables: VarMap,
    loss: Box<dyn Fn() -> candle_core::Result<Tensor>>,
}

impl Model {
    fn new(device: &Device, middle: Middle) -> Result<Self> {
        let variables = VarMap::new();
        let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
        let init = Init::Randn {
            mean: 0.0,
            stdev: 0.06,
        };
        let [first, second] = ["first", "second"]
            .map(|name| vb.pp(name).get_with_hints((WIDTH, WIDTH), "weight", init));
        let (first, second, x) = (
            first?,
            second?,
            Tensor::randn(0f32, 1.0, (64, WIDTH), device)?,
        );
        let loss = Box::new(move || {
            let hidden = layer("dense", || x.matmul(&first))?;
            let changed = layer("middle", || middle(&hidden))?;
            let output = (layer("dense", || changed.matmul(&second))? + hidden)?;
            (output - &x)?.sqr()?.mean_all()
        });
        Ok(Self { variables, loss })
    }

    fn train(&self, table: &Table, device: &Device, steps: usize) -> Result<Summary> {
        let mut optimizer = Metered::<SGD>::new(self.variables.all_vars(), RATE)?;
        let meter = table.meter(device).vars(&self.variables).start()?;
        for _ in 0..steps {
            let (step, loss) = (meter.step(), (self.loss)()?);
            optimizer.backward_step(&loss)?;
            step.loss(loss.to_scalar::<f32>()?);
        }
        Ok(meter.finish()?)
    }
}

pub(crate) fn run(table: &mut Table, device: &Device) -> Result<()> {
    norms_are_the_hosts(table, device)?;
    let cases: [(Middle, _); _] = [
        (Tensor::tanh, None),
        (
            |x| ops::rms_norm(x, &x.get(0)?.ones_like()?, 1e-5),
            Some(("gradient-cut", "middle")),
        ),
        (Tensor::log, Some(("non-finite-loss", "middle"))),
        // Only on a CPU is the backward pass searched for the operator.
        (|x| x.relu()?.sqrt(), Some(("non-finite-gradient", "first"))),
    ];
    for (middle, planted) in cases {
        let findings = Model::new(device, middle)?
            .train(table, device, 24)?
            .findings;
        let mut problems = findings
            .iter()
            .filter(|finding| headline(&finding.code).is_some());
        let found = problems.find_map(|finding| Some((&*finding.code, finding.layer.as_deref()?)));
        table.expect(
            found == planted,
            format_args!("{found:?}, where {planted:?} was planted"),
        );
    }
    Ok(())
}

fn norms_are_the_hosts(table: &mut Table, device: &Device) -> Result<()> {
    let model = Model::new(device, Tensor::tanh)?;
    let norm =
        |tensor: &Tensor| anyhow::Ok(elements(tensor)?.iter().map(|x| x * x).sum::<f64>().sqrt());
    let weight = model
        .variables
        .data()
        .lock()
        .ok()
        .context("the map is poisoned")?["first.weight"]
        .clone();
    let gradient_norm = norm(
        (model.loss)()?
            .backward()?
            .get(&weight)
            .context("no gradient")?,
    )?;
    let weight_norm = norm(&weight)?;
    let summary = model.train(table, device, 1)?;
    let row = summary.layer("first").context("no layer")?;
    let norms = [
        (row.gradient_norm, gradient_norm),
        (row.weight_norm, weight_norm),
    ];
    table.expect_close("norms, against the host's sums", 0.1, &norms);
    let ratio = (row.update_ratio, RATE * gradient_norm / weight_norm);
    table.expect_close("the update ratio, which is sampled", 10.0, &[ratio]);
    let passed = check_gradients(&model.variables, &model.loss).is_ok_and(|check| check.passed());
    table.expect(passed, "gradients, against finite differences");
    Ok(())
}
