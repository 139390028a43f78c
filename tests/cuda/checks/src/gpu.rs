//! Checks for a real GPU. They only run work on it, and change none of its settings.

use anyhow::{Context, Result};
use bert_trainer::train::Trainer;
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_meter::{Detail, backward};
use candle_meter_analysis::headline;
use candle_meter_tests::elements;
use candle_meter_tests::models::{Stack, bert};
use candle_meter_tests::paired::measure;

use crate::caps::caps_are_kept;
use crate::pool::{MIB, Pool};
use crate::sizes::Sizes;
use crate::table::Table;
use crate::{advice, health, operators, predictions, stopwatch};

type Check = fn(&mut Table, &Device, &Sizes) -> Result<()>;

pub(crate) fn run(table: &mut Table, rehearse: bool) {
    let checks: [(_, Check); _] = [
        ("operators", |table, device, sizes| {
            operators::sweep(table, device, sizes.operators)
        }),
        ("gradients", |table, _, _| gradients_are_unchanged(table)),
        ("layer times", stopwatch::layers),
        ("operator times", stopwatch::operators),
        ("memory", accounting_matches_the_pool),
        ("account", |table, device, _| {
            crate::memory::peaks_are_the_pools(table, device)
        }),
        ("caps", |table, _, sizes| {
            caps_are_kept(table, &sizes.bert, sizes.caps)
        }),
        ("health", |table, device, _| health::run(table, device)),
        ("inference", stopwatch::requests),
        ("advice", advice::run),
        ("predictions", predictions::run),
        ("overhead", overhead),
        ("sweep", |table, _, sizes| sweep(table, sizes)),
    ];
    for (name, check) in checks {
        table.check(name, |table, device| match rehearse {
            true => check(table, device, &Sizes::rehearsal()),
            false => check(table, device, &Sizes::for_memory_of(device)?),
        });
    }
}

/// Some kernels add in an order of their own, so unmetered passes set the bar.
fn gradients_are_unchanged(table: &mut Table) -> Result<()> {
    let mut trainer = bert("")?;
    let meter = table
        .meter(&trainer.device)
        .vars(&trainer.variables)
        .start()?;
    let step = meter.step();
    let loss = trainer.model.loss(&trainer.batches.draw()?, true)?;
    let variables = trainer.variables.all_vars();
    let (reference, metered) = (
        flatten(&loss.backward()?, &variables)?,
        flatten(&backward(&loss)?, &variables)?,
    );
    let distance = |other: &[f64]| {
        let differences = reference.iter().zip(other).map(|(a, b)| (a - b).abs());
        differences.max_by(f64::total_cmp).unwrap_or(f64::NAN)
    };
    let mut spread = 0.0_f64;
    for _ in 0..4 {
        spread = spread.max(distance(&flatten(&loss.backward()?, &variables)?));
    }
    drop(step);
    let summary = meter.finish()?;
    table.note(
        summary
            .device_name
            .as_deref()
            .unwrap_or("an unnamed device"),
    );
    table.expect(
        summary
            .findings
            .iter()
            .all(|finding| headline(&finding.code).is_some() || finding.code == "shared-gpu")
            && summary.layer("loss").and_then(|row| row.backward_ms) > Some(0.0),
        format_args!("the empty probes ran; warnings: {:?}", summary.findings),
    );
    let metered = distance(&metered);
    table.expect(
        metered <= 2.0 * spread && reference.iter().any(|&value| value != 0.0),
        format_args!("they differ by {metered:e} metered, and by {spread:e} unmetered"),
    );
    Ok(())
}

fn flatten(gradients: &GradStore, variables: &[Var]) -> Result<Vec<f64>> {
    let mut all = Vec::new();
    for variable in variables {
        all.extend(elements(
            gradients.get(variable).context("a gradient is missing")?,
        )?);
    }
    Ok(all)
}

fn accounting_matches_the_pool(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let stack = Stack::new(6, sizes.heavy, device)?;
    let [graph, held, _] = memory_mib(table, device, || stack.loss())?;
    table.expect_close(
        &format!("dense layers, against {held:.1} MiB in the pool"),
        5.0,
        &[(Some(graph), held)],
    );

    let mut trainer = bert(&sizes.bert)?;
    let batch = trainer.batches.draw()?;
    let [graph, held, peak] = memory_mib(table, device, || trainer.model.loss(&batch, true))?;
    table.note(format_args!(
        "BERT: the graph has {graph:.0} MiB, the pool {held:.0}, its peak {peak:.0}"
    ));
    Ok(())
}

/// What the graph accounts for, and how far the pool rose: after the forward pass, and at its peak.
fn memory_mib(
    table: &Table,
    device: &Device,
    loss: impl FnOnce() -> candle_core::Result<Tensor>,
) -> Result<[f64; 3]> {
    let pool = Pool::of(device)?;
    let before = pool.used_mib()?;
    let meter = table.meter(device).start()?;
    let _step = meter.step();
    let loss = loss()?;
    let held = pool.used_mib()? - before;
    backward(&loss)?;
    let rows = meter.finish()?.training.layers;
    let top_level = rows.iter().filter(|row| row.parent.is_none());
    let graph: u64 = top_level.filter_map(|row| row.activation_bytes).sum();
    Ok([graph as f64 / MIB, held, pool.peak_mib()? - before])
}

fn overhead(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let mut on = |model: &str, step: &mut dyn FnMut() -> Result<()>| {
        for (setting, detail) in [("auto", Detail::Auto), ("all", Detail::All)] {
            let meter = table
                .meter(device)
                .detail(detail)
                .tag("model", model)
                .start()?;
            let overhead = measure(meter, sizes.overhead_time, || {
                step()?;
                Ok(device.synchronize()?)
            })?;
            let figure = format!(
                "{model}, {setting}: {:.2}% {}",
                overhead.percent(),
                overhead.describe()
            );
            match detail {
                Detail::Auto => table.expect(overhead.percent() <= 1.0, figure),
                _ => table.note(figure),
            }
        }
        anyhow::Ok(())
    };
    let mut stack = Stack::new(sizes.light_depth, (4, 8), device)?;
    on("launch-bound", &mut || Ok(stack.train()?))?;
    let mut trainer = bert(&sizes.bert)?;
    let batch = trainer.batches.draw()?;
    on("BERT", &mut || Ok(trainer.learn_from(&batch).map(drop)?))
}

/// Short runs over shapes and types, for their run files.
fn sweep(table: &mut Table, sizes: &Sizes) -> Result<()> {
    for dtype in ["f32", "bf16", "f16"] {
        for shape in &sizes.sweep {
            let arguments = format!("{shape} --dtype {dtype}");
            let mut trainer = bert(&arguments)?;
            let Trainer {
                device, variables, ..
            } = &trainer;
            let meter = table
                .meter(device)
                .vars(variables)
                .tag("arguments", &arguments)
                .start()?;
            for batch in meter.data(trainer.batches.clone().take(8)) {
                let step = meter.step();
                step.loss(trainer.learn_from(&batch?)?);
            }
            let steps = meter.finish()?.training;
            let (median_ms, loss) = steps
                .step_ms
                .median
                .zip(steps.loss.last)
                .context("no steps")?;
            table.expect(
                loss.is_finite(),
                format_args!("{arguments}: {median_ms:.1} ms, loss {loss:.2}"),
            );
        }
    }
    Ok(())
}
