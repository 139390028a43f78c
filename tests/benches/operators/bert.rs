//! The trainer's BERT without its marks, against the same BERT with them, in turns.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use bert_trainer::checkpoint::Checkpoint;
use bert_trainer::{text, weights};
use candle_core::{DType, Device};
use candle_meter_tests::judge;
use candle_nn::{VarBuilder, VarMap};
use meter::Summary;

use crate::model::MaskedLm;
use crate::switchable::{MARKS, Marks};

const TIME: Duration = Duration::from_secs(25);
/// Most steps follow one of the same meter, as they do in a real loop.
const STEPS_IN_TURN: usize = 4;

pub(crate) fn run(scratch: &Path) -> Result<()> {
    for (what, marks) in [
        ("all its marks, to show the noise", Marks::All),
        ("no attributes", Marks::NoAttributes),
        ("no marks at all", Marks::None),
    ] {
        println!("\nThe BERT with {what}");
        let [marked, plain] = train(scratch, marks)?;
        compare(&marked, &plain);
    }
    Ok(())
}

fn train(scratch: &Path, marks: Marks) -> Result<[Summary; 2]> {
    let mut config = Checkpoint::open("tiny", &text::built_in())?.config;
    if marks == Marks::None {
        (
            config.hidden_dropout_prob,
            config.attention_probs_dropout_prob,
        ) = (0.0, 0.0);
    }
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let model = MaskedLm::new(&config, DType::F32, 0, vb)?;
    weights::randomize(&variables, config.initializer_range, 0)?;
    let batch = candle_meter_tests::models::bert("")?.batches.draw()?;

    let (first, second) = (
        crate::start(scratch, &variables)?,
        crate::start(scratch, &variables)?,
    );
    let began = Instant::now();
    while began.elapsed() < TIME {
        let mut turns = [(&first, Marks::All), (&second, marks)];
        turns.rotate_left(usize::from(rand::random::<bool>()));
        for (meter, marks) in turns {
            MARKS.set(marks);
            for _ in 0..STEPS_IN_TURN {
                let _step = meter.step();
                meter::backward(&model.loss(&batch, true)?)?;
            }
        }
    }
    Ok([first.finish()?, second.finish()?])
}

fn compare(marked: &Summary, plain: &Summary) {
    let with_parameters = marked
        .training
        .layers
        .iter()
        .filter(|row| row.parameters > Some(0));
    let (mut errors, mut missing) = (Vec::new(), Vec::new());
    for row in with_parameters {
        match plain.layer(&row.path) {
            Some(found) => errors.push((100.0 * (found.total_ms / row.total_ms - 1.0), row)),
            None => missing.push(&row.path),
        }
    }
    errors.sort_by(|a, b| b.0.abs().total_cmp(&a.0.abs()));
    println!(
        "{} steps. {} rows with parameters are found. Missing: {missing:?}",
        plain.training.steps,
        errors.len()
    );
    for (error, row) in errors.iter().take(5) {
        judge(
            &format!("{}, {:.3} ms", row.path, row.total_ms),
            *error,
            "%",
            10.0,
        );
    }
}
