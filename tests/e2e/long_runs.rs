//! Runs that are long or wide enough for their files to be thinned.

use candle_core::Result;
use candle_meter::{backward, layer};
use candle_meter_analysis::Summarizer;
use candle_meter_predict::{PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::{Nanos, Part, Record, RecordSink, RunReader, RunWriter, Step, file_name};
use candle_meter_report::{StoredRun, Visit, summarize};
use candle_meter_tests::invented::long_run;
use candle_meter_trials::Trial;
use candle_meter_trials::gate::{self, Rules};

use crate::support::{Bench, assert_close, try_alone, variable, warnings};

#[test]
fn ten_thousand_calls_a_step_are_folded_into_the_same_summary() -> Result<()> {
    let (bench, weight) = (Bench::new(), variable());
    let meter = bench.meter();
    for _ in 0..9 {
        let _step = meter.step();
        for index in 0..10_000 {
            layer(format!("idle{}", index % 5000), || ());
        }
        backward(&layer("model", || weight.sqr())?)?;
    }
    let live = meter.finish()?;
    assert_eq!(live.layer("idle4999").map(|row| row.calls), Some(2.0));
    assert_eq!(live, summarize(bench.dir.path()).unwrap());
    assert_eq!(bench.stored_steps().len(), 9);
    Ok(())
}

#[test]
fn the_thinned_file_of_half_a_day_has_the_figures_of_the_whole() {
    let (bench, mut whole) = (Bench::new(), Summarizer::default());
    let (mut writer, mut totals) = (RunWriter::new(bench.dir.path(), 0), Vec::new());
    let without_detail = |step: &Step| Step {
        calls: Vec::new(),
        timeline: Vec::new(),
        detail_cost_ns: None,
        ..step.clone()
    };
    long_run(17_000, 12, &mut |record: &Record| {
        writer.record(record);
        whole.record(record);
        if let Record::Step(step) = record {
            totals.push(without_detail(step));
        }
    });
    writer.flush().unwrap();

    let (mut stored_totals, mut windows) = (Vec::new(), 0);
    let reader = RunReader::open(&bench.dir.path().join(file_name(0))).unwrap();
    let mut keep = |record: &Record| match record {
        Record::Step(step) => stored_totals.push(without_detail(step)),
        Record::Window(_) => windows += 1,
        _ => {}
    };
    reader.replay(&mut keep).unwrap();
    assert!(totals.len() >= 17_000 && stored_totals == totals);
    assert!((1..13_000).contains(&windows), "{windows} of 44,000");

    let run = StoredRun::open(bench.dir.path()).unwrap();
    let (stored, whole) = (run.summary(), whole.summary());
    assert_eq!(stored.training.breakdown_ms, whole.training.breakdown_ms);
    assert_eq!(stored.training.detailed_steps, 17_000);
    assert!(!whole.forecast.checks.is_empty());
    assert_eq!(stored.forecast.checks, whole.forecast.checks);
    assert_close(stored.energy.total_j, whole.energy.total_j.unwrap(), 1e-9);
    assert_close(
        stored.energy.power_peak_w,
        whole.energy.power_peak_w.unwrap(),
        1e-6,
    );
    for path in ["train", "validation"] {
        let [stored, whole] = [&stored, &whole].map(|run| run.phase(path).unwrap().usage.energy_j);
        assert_close(stored, whole.unwrap(), 0.002);
    }

    let mut steps_with_energy = 0;
    let count = |visit: Visit<'_>| {
        steps_with_energy += usize::from(matches!(visit, Visit::Step(it) if it.energy().is_some()));
        Ok::<_, candle_meter_record::ReadError>(())
    };
    run.first().visit(count).unwrap();
    assert_eq!(steps_with_energy, 17_000);
}

#[test]
fn a_layer_that_slows_down_late_is_known_to_the_predictor_and_the_gate() {
    let bench = Bench::new();
    let mut writer = RunWriter::new(bench.dir.path(), 0);
    long_run(3000, 100, &mut |record: &Record| {
        let mut record = record.clone();
        if let Record::Step(step @ Step { index: 600.., .. }) = &mut record {
            let more = Nanos(200_000_000);
            step.calls[41].own.forward_ns += more;
            step.parts.add(Part::Forward, more);
        }
        writer.record(&record);
    });
    writer.flush().unwrap();

    let mut predictor = Predictor::default();
    predictor
        .learn_run(&StoredRun::open(bench.dir.path()).unwrap())
        .unwrap();
    let mut time_models = TimeModels::new(&predictor, Prior::built_in());
    let layers = PredictionRequest::default()
        .answer(&mut time_models, None)
        .unwrap()
        .layers;
    let late = layers.iter().find(|layer| layer.path == "encoder.layer.42");
    assert_close(late.map(|layer| layer.forward_ms), 7.7 + 0.8 * 200.0, 0.25);

    let rules = bench.dir.path().join("rules.toml");
    std::fs::write(&rules, "[layers.\"*.42\"]\nmax_forward_ms = 100").unwrap();
    let (trial, rules) = (Trial::read(bench.dir.path()), Rules::read(&rules));
    let outcome = gate::check(&trial.unwrap(), None, &rules.unwrap()).unwrap();
    assert_close(
        outcome.regressions.first().map(|change| change.head),
        207.7,
        0.001,
    );
}

#[test]
fn phases_are_capped_across_threads() -> Result<()> {
    try_alone(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        for thread in 0..3 {
            let visit =
                || (0..400).for_each(|index| drop(meter.phase(format!("{thread}.{index}"))));
            std::thread::scope(|scope| drop(scope.spawn(visit)));
        }
        let summary = meter.finish()?;
        assert_eq!(
            (summary.phases.len(), warnings(&summary)),
            (1001, vec!["limit"])
        );
        assert_eq!(summary.phase("(more phases)").unwrap().visits, 200);
        Ok(())
    })
}
