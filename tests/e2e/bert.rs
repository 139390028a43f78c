//! The meter on the trainer's BERT.

use anyhow::Result;
use bert_trainer::weights::by_name;
use candle_meter::backward;
use candle_meter_tests::models::bert;
use candle_meter_tests::{elements, gradient_bits};

use crate::support::{Bench, paths, row, try_alone, warnings};

const SMALL: &str = "--cpu --batch 2 --seq 12";
const VARIABLES: usize = 5 + 4 * 16 + 5;

#[test]
fn every_parameter_gets_a_gradient() -> Result<()> {
    for dtype in ["f32", "f16", "bf16", "f64"] {
        let mut trainer = bert(&format!("{SMALL} --dtype {dtype}"))?;
        let gradients = trainer
            .model
            .loss(&trainer.batches.draw()?, true)?
            .backward()?;
        let variables = by_name(&trainer.variables);
        assert_eq!(variables.len(), VARIABLES);
        for (name, variable) in variables {
            let gradient = elements(gradients.get(&variable).unwrap_or_else(|| panic!("{name}")))?;
            assert!(
                gradient.iter().all(|value| value.is_finite()),
                "{name} in {dtype}"
            );
            // Softmax ignores a shift of all its inputs, which is what the keys' bias causes.
            assert!(
                name.ends_with("key.bias") || gradient.iter().any(|&value| value != 0.0),
                "{name} in {dtype}"
            );
        }
    }
    Ok(())
}

#[test]
fn dropout_is_real_and_only_in_training() -> Result<()> {
    let mut trainer = bert(SMALL)?;
    let batch = trainer.batches.draw()?;
    let hidden = |train| elements(&trainer.model.hidden_states(&batch.tokens, train)?);
    assert_ne!(hidden(true)?, hidden(true)?);
    assert_eq!(hidden(false)?, hidden(false)?);
    Ok(())
}

#[test]
fn losses_and_gradients_are_identical_with_and_without_the_meter() -> Result<()> {
    try_alone(|| {
        for seed in 0..3 {
            let history = |metered: bool| -> Result<_> {
                let (bench, mut trainer) = (Bench::new(), bert(&format!("{SMALL} --seed {seed}"))?);
                let variables: Vec<_> = by_name(&trainer.variables).into_values().collect();
                let meter = bench.builder().enabled(metered).start()?;
                let _step = meter.step();
                let batch = trainer.batches.draw()?;
                let first_loss = trainer.learn_from(&batch)?;
                let loss = trainer.model.loss(&batch, true)?;
                let gradients = if metered {
                    backward(&loss)?
                } else {
                    loss.backward()?
                };
                assert_eq!(warnings(&meter.finish()?), [""; 0]);
                Ok((
                    first_loss,
                    elements(&loss)?,
                    gradient_bits(&gradients, &variables)?,
                ))
            };
            assert!(history(true)? == history(false)?);
        }
        Ok(())
    })
}

#[test]
fn layers_have_the_checkpoints_names_and_own_the_step() -> Result<()> {
    let (mut bench, mut trainer) = (Bench::new(), bert("--cpu --batch 4")?);
    bench.vars = trainer.variables.clone();
    let meter = bench.meter();
    for batch in meter.data(trainer.batches.clone().take(2)) {
        let _step = meter.step();
        trainer.learn_from(&batch?)?;
    }
    let summary = meter.finish()?;
    let rows = &summary.training.layers;

    let variables = by_name(&trainer.variables);
    assert_eq!(variables.len(), VARIABLES);
    for (name, variable) in variables {
        let (path, _) = name.rsplit_once('.').unwrap();
        assert!(row(&summary, path).parameters >= Some(variable.elem_count() as u64));
    }
    let top_level = rows.iter().filter(|row| row.parent.is_none());
    let all: usize = trainer
        .variables
        .all_vars()
        .iter()
        .map(|variable| variable.elem_count())
        .sum();
    assert_eq!(
        top_level.filter_map(|row| row.parameters).sum::<u64>(),
        all as u64
    );
    assert!(paths(rows).contains(&"cls.predictions.decoder"));
    let text = summary.to_string();
    let widest = text.lines().map(|line| line.chars().count()).max();
    assert!(widest.unwrap() <= 100, "{text}");

    // Every operation is in a layer, so no backward work is left without one.
    assert_eq!(row(&summary, "(unowned)").nodes, Some(0));
    Ok(())
}
