//! The run file, and what happens when things go wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use candle_core::Result;
use candle_meter::{Detail, Meter, backward, layer};
use candle_meter_report::summarize;
use tracing_subscriber::prelude::*;

use crate::support::{
    Bench, alone, nap, row, try_alone, try_on_manual_clock, variable, wait_until, warnings,
};

/// The worker writes this often.
const TICK_MS: u64 = 100;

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
    try_alone(|| {
        let bench = Bench::new();
        let not_a_folder = bench.dir.path().join("file");
        std::fs::write(&not_a_folder, "")?;
        let meter = bench.builder().dir(not_a_folder).start()?;
        train(&meter);
        let summary = meter.finish()?;
        assert_eq!((warnings(&summary), summary.dropped), (vec!["run-file"], 3));
        assert_eq!(row(&summary, "model").calls, 1.0);
        Ok(())
    })
}

#[test]
fn a_panic_in_a_layer_that_is_caught_costs_nothing() -> Result<()> {
    try_alone(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        let fails = || {
            let _step = meter.step();
            layer("outer", || layer("inner", || panic!("in a layer")));
        };
        assert!(catch_unwind(AssertUnwindSafe(fails)).is_err());
        train(&meter);
        let summary = meter.finish()?;
        assert_eq!((warnings(&summary), summary.training.steps), (vec![], 3));
        assert_eq!(row(&summary, "model").parent, None);
        Ok(())
    })
}

#[test]
fn a_subscriber_that_panics_on_a_warning_does_not_end_the_run() {
    struct Panics;
    impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Panics {
        fn on_event(&self, _: &tracing::Event<'_>, _: tracing_subscriber::layer::Context<'_, S>) {
            panic!("in a subscriber");
        }
    }
    alone(|| {
        tracing_subscriber::registry().with(Panics).init();
        let bench = Bench::new();
        let meter = bench.meter();
        meter.step().loss(f64::NAN);
        train(&meter);
        let live = meter.finish().unwrap();
        assert_eq!(warnings(&live), ["non-finite-loss", "meter-thread"]);
        let stored = summarize(bench.dir.path()).unwrap();
        assert_eq!((stored.complete, stored.training.steps), (true, 3));
    });
}

#[test]
fn a_run_whose_folder_is_removed_is_written_again_in_full() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        let folder = meter.run_dir().unwrap().to_owned();
        for steps in [3, 6] {
            train(&meter);
            nap(TICK_MS);
            assert_eq!(summarize(&folder).unwrap().training.steps, steps);
            std::fs::remove_dir_all(&folder)?;
        }
        train(&meter);
        let live = meter.finish()?;
        assert_eq!(
            (warnings(&live), live.training.steps),
            (vec!["run-file"], 9)
        );
        assert_eq!(live, summarize(&folder).unwrap());
        Ok(())
    })
}

#[test]
fn a_run_file_that_is_replaced_or_emptied_goes_on() -> Result<()> {
    try_on_manual_clock(|| {
        for (is_emptied, kept) in [(false, 6), (true, 3)] {
            let bench = Bench::new();
            let meter = bench.meter();
            let file = meter.run_dir().unwrap().join("rank-0.jsonl");
            train(&meter);
            nap(TICK_MS);
            assert_eq!(summarize(&file).unwrap().training.steps, 3);
            if is_emptied {
                std::fs::write(&file, "")?;
            } else {
                std::fs::write(file.with_extension("new"), "the user's own")?;
                std::fs::rename(file.with_extension("new"), &file)?;
            }
            wait_until(|| summarize(&file).is_ok());
            train(&meter);
            assert_eq!(meter.finish()?.dropped, 6 - kept);

            let stored = summarize(&file).unwrap();
            assert_eq!((stored.training.steps, stored.dropped), (kept, 6 - kept));
            assert_eq!(
                (warnings(&stored), row(&stored, "model").calls),
                (vec!["run-file"], 1.0)
            );
            let beside = std::fs::read_to_string(file.with_extension("other-1")).ok();
            assert_eq!(beside.as_deref(), (!is_emptied).then_some("the user's own"));
        }
        Ok(())
    })
}

#[test]
fn runs_that_start_at_once_keep_apart() {
    let (bench, together) = (Bench::new(), Barrier::new(8));
    let run = || {
        together.wait();
        let meter = bench.meter();
        train(&meter);
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(run))));
    let steps = |entry: std::io::Result<std::fs::DirEntry>| {
        summarize(&entry.unwrap().path()).unwrap().training.steps
    };
    assert_eq!(
        bench
            .dir
            .path()
            .read_dir()
            .unwrap()
            .map(steps)
            .collect::<Vec<_>>(),
        [3; 8]
    );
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
