//! The run file, and what happens when things go wrong.

use std::panic::catch_unwind;

use candle_core::Result;
use candle_meter::{Detail, Meter, backward, layer};
use candle_meter_report::summarize;

use crate::support::{Bench, row, variable, warnings};

fn train(meter: &Meter) {
    let weight = variable();
    for _ in 0..3 {
        let step = meter.step();
        step.loss(0.1).samples(4);
        let gradients = backward(&layer("model", || weight.sqr()).unwrap()).unwrap();
        assert!(gradients.get(&weight).is_some());
    }
}

#[test]
fn the_stored_run_gives_the_live_summary() -> Result<()> {
    let bench = Bench::new();
    let meter = bench.meter();
    let folder = meter.run_dir().unwrap().to_owned();
    train(&meter);
    let _phase = meter.phase("extra");
    layer("loose", || ());
    assert_eq!(meter.finish()?, summarize(&folder).unwrap());
    Ok(())
}

#[test]
fn dropping_the_meter_completes_the_run_unless_it_is_a_panic() {
    for panics in [false, true] {
        let bench = Bench::new();
        let outcome = catch_unwind(|| {
            let meter = bench.meter();
            train(&meter);
            layer("last", || assert!(!panics));
        });
        let summary = summarize(bench.dir.path()).unwrap();
        assert_eq!(
            (outcome.is_err(), summary.complete, summary.training.steps),
            (panics, !panics, 3)
        );
        assert!(!summary.finished);
    }
}

#[test]
fn an_unwritable_folder_costs_one_warning_and_a_counted_gap() -> Result<()> {
    let bench = Bench::new();
    let not_a_folder = bench.dir.path().join("file");
    std::fs::write(&not_a_folder, "")?;
    let meter = bench.builder().dir(not_a_folder).start()?;
    train(&meter);
    let summary = meter.finish()?;
    assert_eq!((warnings(&summary), summary.dropped), (vec!["run-file"], 3));
    assert_eq!(row(&summary, "model").calls, 1.0);
    Ok(())
}

#[test]
fn a_meter_that_is_off_leaves_no_trace() -> Result<()> {
    let bench = Bench::new();
    let meter = bench.builder().enabled(false).start()?;
    train(&meter);
    assert_eq!((meter.run_dir(), meter.data(0..3).len()), (None, 3));
    assert_eq!(meter.finish()?.training.steps, 0);
    assert_eq!(bench.dir.path().read_dir()?.count(), 0);
    Ok(())
}

#[test]
fn a_wrong_setting_is_an_error_at_start() {
    let bench = Bench::new();
    let negative = bench.builder().total_steps(-5).start().unwrap_err();
    assert_eq!(
        negative.to_string(),
        "total_steps is \"-5\", but must be a whole number, 0 or more"
    );
    let never = bench
        .builder()
        .detail(Detail::Every(0))
        .start()
        .unwrap_err();
    assert!(
        candle_core::Error::from(never)
            .to_string()
            .starts_with("detail is \"0\"")
    );
}

#[test]
fn runs_of_any_name_get_their_own_folders_inside_the_directory() -> Result<()> {
    let bench = Bench::new();
    for name in ["../up", "../up", "/", "", "-rf", &"界".repeat(300)] {
        let meter = Meter::builder(name)
            .dir(bench.dir.path())
            .quiet(true)
            .start()?;
        assert_eq!(meter.run_dir().unwrap().parent(), Some(bench.dir.path()));
        drop(meter);
        assert_eq!(summarize(bench.dir.path()).unwrap().name, name);
    }
    assert_eq!(bench.dir.path().read_dir()?.count(), 6);
    Ok(())
}
