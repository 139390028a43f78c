use candle_meter_record::Basis;

use super::*;

/// Tunes a program on four cores whose step takes `time`, give or take 5%.
fn tuned(
    seed: u64,
    time: impl Fn(&Environment) -> Option<f64>,
    mut loss: impl FnMut(&Environment) -> Option<f64>,
) -> Outcome {
    let mut random = fastrand::Rng::with_seed(seed);
    let trial = |_, environment: &Environment, _| {
        let failed = Error::Command {
            command: String::new(),
            failure: String::new(),
            output: String::new(),
        };
        let step_ms = time(environment).ok_or(failed)? * (0.95 + 0.1 * random.f64());
        let mut trial = Measurement {
            step_ms,
            losses: loss(environment).into_iter().collect(),
            joules_per_step: Some(step_ms / 10.0),
            energy_basis: Some(Basis::Modelled),
            ..Measurement::default()
        };
        (trial.run.host.os, trial.run.host.allowed_cpus) = ("linux".into(), Some(4.0));
        Ok(trial)
    };
    search(trial).unwrap()
}

fn threads(environment: &Environment) -> Option<&str> {
    environment.get("RAYON_NUM_THREADS").map(String::as_str)
}

/// Two threads save a fifth, and keeping freed memory a half.
fn slow(environment: &Environment) -> Option<f64> {
    let by_threads = if threads(environment) == Some("2") {
        80.0
    } else {
        100.0
    };
    Some(
        by_threads
            / if environment.contains_key("MALLOC_TRIM_THRESHOLD_") {
                2.0
            } else {
                1.0
            },
    )
}

#[test]
fn the_best_pair_of_settings_is_found_and_its_interval_has_the_truth() {
    let all: Vec<_> = (0..100)
        .map(|seed| tuned(seed, slow, |_| Some(1.0)))
        .collect();
    assert!(
        all.iter()
            .all(|outcome| slow(&outcome.environment) == Some(40.0))
    );
    assert!(
        all.iter()
            .filter(|outcome| outcome.speedup.covers(2.5))
            .count()
            >= 94
    );
    assert!(all[0].energy_saved_percent.unwrap().covers(60.0));
    let text = all[0].to_string();
    assert!(
        text.contains("export RAYON_NUM_THREADS=2\n") && text.contains("The loss agrees."),
        "{text}"
    );
}

#[test]
fn noise_is_no_gain() {
    let all: Vec<_> = (0..200)
        .map(|seed| tuned(seed, |_| Some(10.0), |_| None))
        .collect();
    assert!(
        all.iter()
            .filter(|outcome| !outcome.environment.is_empty())
            .count()
            <= 1
    );
    assert_eq!(
        (all[0].speedup.value, all[0].loss),
        (1.0, LossCheck::NotRecorded)
    );
    assert!(all[0].to_string().starts_with("No gain"));
}

#[test]
fn a_setting_that_changes_the_loss_or_fails_is_not_chosen() {
    let has_two = |environment: &Environment| threads(environment) == Some("2");
    let changes = tuned(1, slow, |own| Some(if has_two(own) { 1.1 } else { 1.0 }));
    let fails = tuned(1, |own| slow(own).filter(|_| !has_two(own)), |_| Some(1.0));
    for (outcome, problem) in [(changes, "the loss differs"), (fails, "the program failed")] {
        assert_eq!(slow(&outcome.environment), Some(50.0));
        assert!(outcome.to_string().contains(problem));
    }
}

#[test]
fn a_loss_that_differs_anyway_rules_nothing_out() {
    let mut random = fastrand::Rng::with_seed(2);
    let outcome = tuned(1, slow, |_| Some(random.f64()));
    assert_eq!(
        (slow(&outcome.environment), outcome.loss),
        (Some(40.0), LossCheck::NotRepeatable)
    );
}
