//! The predictor on real candle, and what it costs:
//! `cargo bench -p candle-meter-tests --bench predict [-- shapes|runs|calibration|cost]`.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use bert_trainer::train::Trainer;
use candle_core::Device;
use candle_meter::{Detail, Meter};
use candle_meter_analysis::forecast::Forecaster;
use candle_meter_predict::{Network, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::Record;
use candle_meter_report::{StoredRun, summarize};
use candle_meter_tests::models::{Stack, bert, description};
use candle_meter_tests::paired::timed;
use candle_meter_tests::{judge, median};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

const SEEN_BATCHES: [usize; 3] = [2, 4, 8];
const SEEN_SEQS: [usize; 3] = [16, 24, 32];
const UNSEEN: [(usize, usize); 6] = [(3, 20), (6, 28), (12, 20), (5, 56), (12, 48), (16, 64)];
const ROUNDS: usize = 5;
const TRIALS: u64 = 10;
const RUNS: [&str; 3] = [
    "",
    "--steps 400 --batch 4 --validate-every 25",
    "--steps 1000 --batch 2 --seq 16 --validate-every 100",
];

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    // SAFETY: no other thread has started yet.
    unsafe {
        std::env::set_var("CANDLE_METER_DIR", scratch);
        std::env::set_var("CANDLE_METER_QUIET", "1");
    }
    match std::env::args()
        .skip(1)
        .find(|word| word != "--bench")
        .as_deref()
    {
        None => cost(scratch)
            .and(calibration())
            .and(shapes(scratch))
            .and(runs(scratch)),
        Some("shapes") => shapes(scratch),
        Some("runs") => runs(scratch),
        Some("calibration") => calibration(),
        Some("cost") => cost(scratch),
        Some(other) => bail!("there is no part called {other}"),
    }
}

fn learn(predictor: &mut Predictor, run: &Path) -> Result<()> {
    Ok(predictor.learn_run(&StoredRun::read(run, |_| anyhow::Ok(None))?)?)
}

fn question((batch, seq): (usize, usize)) -> PredictionRequest {
    PredictionRequest {
        batch: Some(batch as u64),
        seq: Some(seq as u64),
        ..PredictionRequest::default()
    }
}

/// Each unseen shape's median step. They take turns, as this machine's speed may drift, and each
/// timed step follows one of its own shape.
fn true_ms(trainer: &mut Trainer) -> Result<Vec<f64>> {
    let mut times = UNSEEN.map(|_| Vec::new());
    let draw = |(batch, seq)| {
        anyhow::Ok(
            bert(&format!("--batch {batch} --seq {seq}"))?
                .batches
                .draw()?,
        )
    };
    let batches = UNSEEN.into_iter().map(draw).collect::<Result<Vec<_>>>()?;
    for _ in 0..ROUNDS {
        for (batch, times) in batches.iter().zip(&mut times) {
            trainer.learn_from(batch)?;
            times.push(1e3 * timed(|| trainer.learn_from(batch).map(drop))?);
        }
    }
    Ok(times.map(median).into())
}

/// Prints each case, and judges their mean error.
struct Errors(Vec<(f64, bool)>);

impl Errors {
    fn add(&mut self, case: &str, predicted: candle_meter::summary::Estimate, truth: f64) {
        let error = 100.0 * (predicted.value / truth - 1.0);
        println!(
            "  {case:<60} {truth:>8.2}, predicted {:>8.2} to {:>8.2}: {error:+.1}%",
            predicted.low, predicted.high
        );
        self.0.push((error.abs(), predicted.covers(truth)));
    }

    fn judge(self, what: &str, target: Option<f64>) {
        let (count, covered) = (
            self.0.len(),
            self.0.iter().filter(|(_, covered)| *covered).count(),
        );
        let mean = self.0.iter().map(|(error, _)| error).sum::<f64>() / count as f64;
        match target {
            Some(target) => judge(what, mean, "%", target),
            None => println!("{what}: {mean:.1}%"),
        }
        println!("  {covered} of {count} were in their intervals");
    }
}

fn shapes(scratch: &Path) -> Result<()> {
    let (mut errors, mut from_one_shape) = (Errors(Vec::new()), Errors(Vec::new()));
    for trial in 0..TRIALS {
        let (mut trainer, mut random) = (bert("")?, StdRng::seed_from_u64(trial));
        let mut train = |shapes: Vec<(usize, usize)>| {
            let meter = Meter::builder("shapes").vars(&trainer.variables).start()?;
            let draw = |&(batch, seq): &_| {
                anyhow::Ok(
                    bert(&format!("--batch {batch} --seq {seq}"))?
                        .batches
                        .draw()?,
                )
            };
            for (batch, (samples, seq)) in meter
                .data(shapes.iter().map(draw).collect::<Result<Vec<_>>>()?)
                .zip(shapes)
            {
                let step = meter.step();
                step.samples(samples)
                    .tokens(samples * seq)
                    .loss(trainer.learn_from(&batch)?);
            }
            let mut predictor = Predictor::default();
            meter.finish()?;
            learn(&mut predictor, scratch).map(|()| predictor)
        };
        let mixed = (0..30).map(|_| {
            SEEN_BATCHES
                .choose(&mut random)
                .copied()
                .zip(SEEN_SEQS.choose(&mut random).copied())
        });
        let (alike, mixed) = (train(vec![(8, 32); 15])?, train(mixed.flatten().collect())?);
        for (shape, truth) in UNSEEN.into_iter().zip(true_ms(&mut trainer)?) {
            for (errors, predictor, case) in [
                (&mut errors, &mixed, "mixed shapes"),
                (&mut from_one_shape, &alike, "one shape"),
            ] {
                let prediction = question(shape)
                    .answer(&mut TimeModels::new(predictor, Prior::built_in()), None)?;
                errors.add(
                    &format!("{shape:?} from {case}, ms"),
                    prediction.step_ms,
                    truth,
                );
            }
        }
    }
    errors.judge("a shape never seen, after 30 mixed steps", Some(10.0));
    from_one_shape.judge("the same after steps of one shape", None);
    Ok(())
}

fn runs(scratch: &Path) -> Result<()> {
    let mut errors = Errors(Vec::new());
    for arguments in RUNS.repeat(3) {
        let output = scratch.join("model");
        bert(&format!("{arguments} --output {}", output.display()))?
            .run(&AtomicBool::new(false))?;
        let summary = summarize(scratch)?;
        let (forecast, total) = (&summary.forecast, summary.total_steps.unwrap_or(0));
        let check = forecast
            .checks
            .iter()
            .find(|check| 10 * check.steps_done >= total)
            .context("no forecast")?;
        errors.add(
            &format!("bert-trainer {arguments}, s"),
            check.duration_s,
            summary.duration_s,
        );
        let [energy, step, covered] = [
            check.energy_error_percent,
            forecast.step_error_percent,
            forecast.step_coverage_percent,
        ]
        .map(|figure| figure.unwrap_or(f64::NAN));
        println!("    its energy {energy:+.1}%; single steps {step:.1}%, {covered:.0}% covered");
    }
    errors.judge("a run's time, at a tenth of it", Some(5.0));
    Ok(())
}

/// With no run at all.
fn calibration() -> Result<()> {
    let (mut errors, mut trainer, mut predictor) =
        (Errors(Vec::new()), bert("")?, Predictor::default());
    let start = Instant::now();
    predictor.learn_calibration(&candle_meter_calibrate::sweep_cpu(
        candle_meter_analysis::Dtype::F32,
    )?);
    println!(
        "the calibration took {:.1} s",
        start.elapsed().as_secs_f64()
    );
    for (shape, truth) in UNSEEN.into_iter().zip(true_ms(&mut trainer)?) {
        let question = PredictionRequest {
            model: Some(description("tiny")?),
            ..question(shape)
        };
        let prediction =
            question.answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)?;
        errors.add(&format!("{shape:?}, ms"), prediction.step_ms, truth);
    }
    errors.judge("a step, from the calibration alone", None);
    Ok(())
}

fn cost(scratch: &Path) -> Result<()> {
    let mut stack = Stack::new(200, (4, 8), &Device::Cpu)?;
    let meter = Meter::builder("cost")
        .vars(&stack.variables)
        .detail(Detail::All)
        .total_steps(300)
        .start()?;
    for _ in 0..300 {
        let _step = meter.step();
        stack.train()?;
    }
    meter.finish()?;
    let stored = StoredRun::read(scratch, |_| anyhow::Ok(None))?;
    let (mut forecaster, mut refits_ms) =
        (Forecaster::new(&stored.first().run, Vec::new()), Vec::new());
    stored.first().replay(&mut |record: &Record| {
        let start = Instant::now();
        forecaster.add(record);
        refits_ms
            .extend(matches!(record, Record::Step(_)).then(|| 1e3 * start.elapsed().as_secs_f64()));
    })?;
    judge("a refit, for 200 layers", median(refits_ms), "ms", 1.0);

    let mut predictor = Predictor::default();
    learn(&mut predictor, scratch)?;
    let llama = r#"{"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32000}"#;
    let on_a_gpu = PredictionRequest {
        device: Some("H100".into()),
        ..PredictionRequest::default()
    };
    let described = PredictionRequest {
        model: Some(Network::parse(llama)?),
        device: on_a_gpu.device.clone(),
        ..question((4, 1024))
    };
    let other_batch = PredictionRequest {
        batch: Some(64),
        ..PredictionRequest::default()
    };
    for (case, question) in [
        ("another batch", other_batch),
        ("another GPU", on_a_gpu),
        ("a described Llama", described),
    ] {
        let answer = |_| {
            timed(|| {
                question
                    .answer(&mut TimeModels::new(&predictor, Prior::built_in()), None)
                    .map(drop)
            })
        };
        judge(
            &format!("a prediction for {case}"),
            1e3 * median((0..51).map(answer).collect::<Result<Vec<_>, _>>()?),
            "ms",
            1.0,
        );
    }
    Ok(())
}
