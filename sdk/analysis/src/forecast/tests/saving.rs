//! Runs that save to one file at once.

use super::*;

/// Saves each profile from a thread of its own, all at once.
fn save_together(file: &std::path::Path, profiles: Vec<Profile>) -> Profiles {
    let barrier = &std::sync::Barrier::new(profiles.len());
    std::thread::scope(|scope| {
        for profile in profiles {
            scope.spawn(move || {
                let mut predictor = Profiles::default();
                predictor.keep(profile);
                barrier.wait();
                predictor.save(file).unwrap();
            });
        }
    });
    Profiles::open_or_new(file).unwrap()
}

fn profile_of(
    id: &str,
    shape: (usize, usize),
    earlier: Option<Profile>,
    parameters: u64,
) -> Profile {
    let mut run = SimulatedRun::resumed(0, 100, 0.0, earlier, parameters);
    run.forecaster.run.id = id.into();
    run.train(WARM_UP + 10, shape);
    run.forecaster.into_profile().unwrap()
}

#[test]
fn runs_of_24_models_that_save_at_once_are_all_kept() {
    let folder = tempfile::tempdir().unwrap();
    let profiles = (1..=24).map(|model| profile_of("run", (8, 32), None, model));
    let saved = save_together(&folder.path().join("saved.json"), profiles.collect());
    let mut models: Vec<_> = saved.iter().map(Profile::parameters).collect();
    models.sort();
    assert_eq!(models, (1..=24).collect::<Vec<_>>());
}

#[test]
fn runs_of_one_model_that_save_at_once_are_merged() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("saved.json");
    let first = save_together(&file, vec![profile_of("first", (8, 32), None, 4096)]);
    let run = |index: usize| {
        let (shape, earlier) = ((2 << (index % 4), 16 * (1 + index / 4)), &first);
        profile_of(&index.to_string(), shape, earlier.last().cloned(), 4096)
    };
    // The same run, saved twice, counts once.
    let saved = save_together(&file, (0..24).chain([7]).map(run).collect());
    let [profile] = &*saved else {
        panic!("{} profiles", saved.len())
    };
    assert_eq!((profile.runs.len(), profile.steps_seen), (25, 250));
    for shape @ (batch, seq) in [(2, 16), (16, 16), (2, 96), (16, 96)] {
        let (batch, seq) = (batch as f64, seq as f64);
        let sizes = Shape { batch, seq }.sizes();
        let seconds = profile.seconds(&sizes).unwrap() * profile.latest_run.time_factor;
        let error = seconds / step_seconds(shape) - 1.0;
        assert!(error.abs() < 0.02, "{shape:?}: {error}");
        assert_eq!(profile.range.unwrap().distance(&sizes), 0.0);
    }
}
