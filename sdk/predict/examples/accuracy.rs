//! Scores the predictor on measured tables, each GPU with a prior that was fitted without it:
//! `cargo run --release -p candle-meter-predict --example accuracy -- FILE...`.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_analysis::Device;
use candle_meter_input::Error;
use candle_meter_predict::{
    Family, Framework, Predictor, Prior, Subject, Table, TimeModels, Timing,
};

const DRAWS: usize = 3;
/// A family with fewer timings on a GPU cannot spare 200 and still be tested.
const MIN_TIMINGS: usize = 400;
const MAX_TESTED: usize = 400;

/// For each case and each group of its rows: every error, and whether its interval covered the
/// truth.
#[derive(Default)]
struct Scores(BTreeMap<String, BTreeMap<String, Vec<(f64, bool)>>>);

impl Scores {
    fn add<'a>(
        &mut self,
        case: &str,
        prior: &Prior,
        learnt: &[&Timing],
        tested: impl IntoIterator<Item = &'a &'a Timing>,
    ) -> Result<(), Error> {
        let mut predictor = Predictor::default();
        predictor.learn_timings(learnt.iter().copied());
        let mut time_models = TimeModels::new(&predictor, prior);
        for Timing {
            case: row,
            ms,
            is_suspect,
        } in tested
        {
            let (prediction, gpu) = (time_models.predict(row)?, &row.device.name);
            let group = match row.subject {
                Subject::Operator(operator) => {
                    format!("{gpu} {} {}", operator.family, operator.dtype)
                }
                Subject::Step(..) => gpu.clone(),
            };
            let unsuspected = (matches!(row.subject, Subject::Step(..)) && !is_suspect)
                .then(|| format!("{case}, less the suspect"));
            for case in unsuspected.into_iter().chain([case.to_owned()]) {
                let score = ((prediction.value / ms - 1.0).abs(), prediction.covers(*ms));
                self.0
                    .entry(case)
                    .or_default()
                    .entry(group.clone())
                    .or_default()
                    .push(score);
            }
        }
        Ok(())
    }

    fn print(&self) {
        let mean = |errors: &mut dyn Iterator<Item = f64>| {
            let errors: Vec<_> = errors.collect();
            100.0 * errors.iter().sum::<f64>() / errors.len() as f64
        };
        println!(
            "{:<72} {:>6} {:>7} {:>8} {:>8}",
            "", "rows", "by row", "by group", "covered"
        );
        for (case, groups) in &self.0 {
            let rows = || groups.values().flatten();
            let by_group = mean(
                &mut groups
                    .values()
                    .map(|rows| mean(&mut rows.iter().map(|row| row.0)) / 100.0),
            );
            let (by_row, covered) = (
                mean(&mut rows().map(|row| row.0)),
                mean(&mut rows().map(|row| f64::from(row.1))),
            );
            println!(
                "{case:<72} {:>6} {by_row:>6.1}% {by_group:>7.1}% {covered:>7.1}%",
                rows().count()
            );
        }
    }
}

fn main() -> Result<(), Error> {
    let (mut timings, mut scores) = (Vec::new(), Scores::default());
    for path in std::env::args_os().skip(1) {
        timings.extend(
            Table::read(path.as_ref(), &Default::default(), Framework::Pytorch)?.timings()?,
        );
    }
    let mut gpus = Vec::<Arc<Device>>::new();
    for timing in &timings {
        if !gpus
            .iter()
            .any(|gpu| gpu.has_same_speed(&timing.case.device))
        {
            gpus.push(timing.case.device.clone());
        }
    }
    for gpu in gpus {
        let (own, others): (Vec<_>, Vec<_>) = timings
            .iter()
            .partition(|timing| timing.case.device.has_same_speed(&gpu));
        let mut predictor = Predictor::default();
        predictor.learn_timings(others);
        let prior = Prior::fit(&predictor)?;
        let (steps, operators): (Vec<_>, Vec<_>) = own
            .into_iter()
            .partition(|timing| matches!(timing.case.subject, Subject::Step(..)));
        score_steps(&mut scores, &prior, &steps, &operators)?;
        score_operators(&mut scores, &prior, &operators)?;
    }
    scores.print();
    Ok(())
}

fn score_steps(
    scores: &mut Scores,
    prior: &Prior,
    steps: &[&Timing],
    operators: &[&Timing],
) -> Result<(), Error> {
    let step = |timing: &Timing| match timing.case.subject {
        Subject::Step(model, workload) => Some((model, workload.pass)),
        Subject::Operator(_) => None,
    };
    let of_pass = |passes: &[_]| -> Vec<_> {
        steps
            .iter()
            .filter(|timing| step(timing).is_some_and(|(_, pass)| passes.contains(&pass)))
            .copied()
            .collect()
    };
    use candle_meter_predict::Pass::{Gradient, Step};
    scores.add("Steps, unseen GPU", prior, &[], steps)?;
    scores.add(
        "Steps with a backward pass, unseen GPU",
        prior,
        &[],
        &of_pass(&[Gradient, Step]),
    )?;
    scores.add("Steps, from the GPU's operators", prior, operators, steps)?;
    scores.add(
        "Whole steps with an optimizer, unseen GPU",
        prior,
        &[],
        &of_pass(&[Step]),
    )?;
    scores.add(
        "Whole steps with an optimizer, from the GPU's operators",
        prior,
        operators,
        &of_pass(&[Step]),
    )?;
    for tested in steps {
        let is_of_another_model = |other: &&Timing| {
            step(other)
                .zip(step(tested))
                .is_some_and(|(a, b)| !a.0.has_same_blocks(&b.0))
        };
        let others: Vec<_> = steps.iter().copied().filter(is_of_another_model).collect();
        scores.add("Steps, after other models' steps", prior, &others, [tested])?;
        scores.add(
            "Steps, after those and the GPU's operators",
            prior,
            &[&*others, operators].concat(),
            [tested],
        )?;
    }
    Ok(())
}

fn score_operators(scores: &mut Scores, prior: &Prior, operators: &[&Timing]) -> Result<(), Error> {
    let mut families = BTreeMap::<_, Vec<&Timing>>::new();
    for &timing in operators {
        if let Subject::Operator(operator) = timing.case.subject {
            families
                .entry((operator.family, operator.dtype))
                .or_default()
                .push(timing);
        }
    }
    let mut random = fastrand::Rng::with_seed(0);
    for ((family, _), mut timings) in families {
        let what = if family == Family::Conv {
            "Convolutions"
        } else {
            "Operators"
        };
        scores.add(&format!("{what}, unseen GPU"), prior, &[], &timings)?;
        random.shuffle(&mut timings);
        let (tested, learnt) = timings.split_at(timings.len() / 5);
        scores.add(&format!("{what}, same GPU"), prior, learnt, tested)?;
        if timings.len() < MIN_TIMINGS {
            continue;
        }
        for count in [10, 50, 200] {
            for _ in 0..DRAWS {
                random.shuffle(&mut timings);
                // In proportion to the family's rows, as in the other cases.
                let tested = timings[count..]
                    .iter()
                    .take((timings.len() / 20).min(MAX_TESTED));
                scores.add(
                    &format!("{what}, after {count:>3}"),
                    prior,
                    &timings[..count],
                    tested,
                )?;
            }
        }
    }
    Ok(())
}
