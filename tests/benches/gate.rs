//! How often the gate is right, on real processes on a busy machine:
//! `cargo bench -p candle-meter-tests --bench gate [-- FOLDER]`.
//!
//! It runs a pool of processes in rounds, and resamples jobs from it. A pair is always of one round.
//! A `FOLDER` keeps the pool, or has one already.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Device;
use candle_meter::{Meter, layer};
use candle_meter_tests::judge;
use candle_meter_tests::models::{Stack, bert};
use candle_meter_trials::gate::{Limits, Measure, Outcome, Rules, Verdict, compare};
use candle_meter_trials::{Runner, Trial};
use candle_nn::Optimizer;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

const ROUNDS: usize = 200;
const STEPS: usize = 23;
const BLOCKS: usize = 6;
const SLOWED: &str = "layers.13";
/// The defaults of the command.
const LIMITS: Limits = Limits {
    pairs: 200,
    time: Duration::from_secs(180),
};
/// The number of a program tells apart two that are the same.
const PROGRAMS: [&str; 8] = [
    "same-1", "same-2", "layer", "uniform", "bert-1", "bert-2", "replaced", "saving",
];

type Pool = Vec<Vec<(Trial, Duration)>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let scratch = tempfile::tempdir()?;
    let folder = match &*arguments {
        [word, program] if word == "program" => return train(program),
        [folder] => folder.as_ref(),
        _ => scratch.path(),
    };
    let pool = pool(folder)?;
    println!("a pool of {} processes", ROUNDS * PROGRAMS.len());

    for (model, pair) in [("24 layers", [0, 1]), ("the tiny BERT", [4, 5])] {
        let outcomes = jobs(&pool, pair, 300, true)?;
        judge(
            &format!("{model}, identical: false alarms"),
            share(&outcomes, |outcome| outcome.verdict == Verdict::Regression),
            "%",
            1.0,
        );
        judge(
            "  not passed",
            share(&outcomes, |outcome| outcome.verdict != Verdict::Pass),
            "%",
            10.0,
        );
    }
    let outcomes = jobs(&pool, [0, 2], 100, false)?;
    let names_it = |outcome: &Outcome| {
        outcome
            .regressions
            .iter()
            .any(|change| change.layer == SLOWED && change.measure == Measure::Forward)
    };
    judge(
        "one layer 10% slower: not found and named",
        share(&outcomes, |outcome| !names_it(outcome)),
        "%",
        5.0,
    );
    println!(
        "  another is named too in {:.0}%",
        share(&outcomes, |outcome| outcome
            .regressions
            .iter()
            .any(|change| change.layer != SLOWED))
    );
    let outcomes = jobs(&pool, [0, 3], 100, false)?;
    judge(
        "all 15% slower: not found",
        share(&outcomes, |outcome| outcome.verdict != Verdict::Regression),
        "%",
        10.0,
    );
    let outcomes = jobs(&pool, [0, 6], 100, false)?;
    let is_missed = |outcome: &Outcome| {
        outcome
            .regressions
            .iter()
            .all(|change| !change.layer.ends_with("gelu"))
    };
    judge(
        "relu replaced by gelu: not found and named",
        share(&outcomes, is_missed),
        "%",
        5.0,
    );
    let outcomes = jobs(&pool, [0, 7], 100, false)?;
    let fails = |outcome: &Outcome| outcome.verdict != Verdict::Pass;
    judge(
        "a block left out, and one layer 10% slower: not passed",
        share(&outcomes, fails),
        "%",
        10.0,
    );
    advice(&pool, [4, 5])
}

/// Whether the pairs that an inconclusive job asks for settle a fresh one.
fn advice(pool: &Pool, programs: [usize; 2]) -> Result<()> {
    let within = |seed, pairs| {
        job(
            pool,
            programs,
            (seed, true),
            Limits {
                pairs,
                time: Duration::MAX,
            },
        )
    };
    let (mut asked, mut reruns) = (Vec::new(), Vec::new());
    for seed in 0..100 {
        if let Some(more) = within(seed, 20)?.more_pairs {
            asked.push(more as f64);
            reruns.push(within(1000 + seed, ROUNDS.min(20 + more))?);
        }
    }
    println!(
        "\nwith 20 pairs {} of 100 jobs are inconclusive and typically ask for {} more, which settle {:.0}%",
        asked.len(),
        candle_meter_tests::median(asked),
        share(&reruns, |outcome| outcome.verdict != Verdict::Inconclusive),
    );
    Ok(())
}

/// Keeps the processor busy for `share` of the time that `work` took.
fn slowed<T>(share: f64, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    let end = start.elapsed().mul_f64(1.0 + share);
    while start.elapsed() < end {}
    result
}

fn train(program: &str) -> Result<()> {
    if program.starts_with("bert") {
        let mut trainer = bert("--batch 2 --seq 16")?;
        let meter = Meter::builder("bert").vars(&trainer.variables).start()?;
        for batch in meter.data(trainer.batches.clone().take(STEPS / 2)) {
            let _step = meter.step();
            trainer.learn_from(&batch?)?;
        }
        return Ok(meter.finish().map(drop)?);
    }
    let mut stack = Stack::new(4 * BLOCKS, (64, 64), &Device::Cpu)?;
    let meter = Meter::builder("stack").vars(&stack.variables).start()?;
    let uniform = if program == "uniform" { 0.15 } else { 0.0 };
    for _ in 0..STEPS {
        let _step = meter.step();
        let mut x = stack.input.clone();
        for block in 0..BLOCKS - usize::from(program == "saving") {
            x = layer(format!("block{block}"), || {
                (4 * block..4 * block + 4).try_fold(x, |x, index| {
                    let is_slowed = matches!(program, "layer" | "saving")
                        && SLOWED == format!("layers.{index}");
                    layer(index.to_string(), || {
                        slowed(if is_slowed { 0.1 } else { uniform }, || {
                            stack.layers[index].unmarked(&x)
                        })
                    })
                })
            })?;
        }
        x = match program {
            "replaced" => layer("gelu", || x.gelu_erf())?,
            _ => layer("relu", || slowed(uniform, || x.relu()))?,
        };
        slowed(uniform, || {
            stack.optimizer.backward_step(&x.sqr()?.mean_all()?)
        })?;
    }
    Ok(meter.finish().map(drop)?)
}

/// Streams through memory in bursts of up to a second, as another job on the runner would.
fn disturb(seed: u64, is_done: &AtomicBool) {
    let (mut random, mut memory) = (StdRng::seed_from_u64(seed), vec![1_u64; 1 << 22]);
    while !is_done.load(Ordering::Relaxed) {
        let end = Instant::now() + Duration::from_millis(random.random_range(20..1000));
        while Instant::now() < end {
            black_box(&mut memory)
                .iter_mut()
                .for_each(|word| *word = word.wrapping_mul(3));
        }
        std::thread::sleep(Duration::from_millis(random.random_range(20..500)));
    }
}

fn pool(folder: &Path) -> Result<Pool> {
    let (is_done, this) = (AtomicBool::new(false), std::env::current_exe()?);
    let runner = Runner {
        timeout: Duration::from_secs(60),
        interrupted: &is_done,
    };
    let mut random = StdRng::seed_from_u64(0);
    let round = |round: usize| {
        let place = |program: &str| folder.join(format!("{program}/{round:03}"));
        let mut order = PROGRAMS;
        order.shuffle(&mut random);
        for program in order.into_iter().filter(|program| !place(program).exists()) {
            let start = Instant::now();
            runner.run(
                &format!("'{}' program {program}", this.display()),
                Some(&place(program)),
            )?;
            fs::write(
                place(program).join("seconds"),
                start.elapsed().as_secs_f64().to_string(),
            )?;
        }
        let read = |program| {
            let seconds = fs::read_to_string(place(program).join("seconds"))?.parse()?;
            Ok((
                Trial::read(&place(program))?,
                Duration::from_secs_f64(seconds),
            ))
        };
        PROGRAMS.into_iter().map(read).collect()
    };
    std::thread::scope(|scope| {
        for seed in 0..std::thread::available_parallelism().map_or(2, usize::from) {
            let is_done = &is_done;
            scope.spawn(move || disturb(seed as u64, is_done));
        }
        let pool = (0..ROUNDS).map(round).collect();
        is_done.store(true, Ordering::Relaxed);
        pool
    })
}

/// It draws rounds without repeating one. Programs that are alike change sides at random.
fn job(
    pool: &Pool,
    programs: [usize; 2],
    (seed, are_alike): (u64, bool),
    limits: Limits,
) -> Result<Outcome> {
    let (mut random, mut rounds) = (StdRng::seed_from_u64(seed), pool.iter().collect::<Vec<_>>());
    rounds.shuffle(&mut random);
    let mut index = 0;
    Ok(compare(&Rules::default(), limits, || {
        let mut pair = programs.map(|program| &rounds[index][program]);
        pair.swap(0, usize::from(are_alike && random.random()));
        index += 1;
        Ok((pair.map(|(trial, _)| trial.clone()), pair[0].1 + pair[1].1))
    })?)
}

fn jobs(pool: &Pool, programs: [usize; 2], count: u64, are_alike: bool) -> Result<Vec<Outcome>> {
    let outcomes = (0..count).map(|seed| job(pool, programs, (seed, are_alike), LIMITS));
    let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
    let seconds = || outcomes.iter().filter_map(|outcome| outcome.seconds);
    let pairs = candle_meter_tests::median(outcomes.iter().map(|outcome| outcome.pairs as f64));
    let (usual, longest) = (
        candle_meter_tests::median(seconds()),
        seconds().fold(0.0, f64::max),
    );
    println!(
        "\n{count} jobs, typically of {pairs} pairs in {usual:.0} s, and {longest:.0} s at most"
    );
    Ok(outcomes)
}

fn share(outcomes: &[Outcome], holds: impl Fn(&Outcome) -> bool) -> f64 {
    100.0 * outcomes.iter().filter(|outcome| holds(outcome)).count() as f64 / outcomes.len() as f64
}
