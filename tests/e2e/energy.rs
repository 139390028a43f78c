//! Energy and emissions on the host.

use std::fs;

use candle_core::{Module, bail};
use candle_meter::summary::{Basis, Scope};
use candle_meter::{Instrumented, MeterBuilder, backward, layer};
use candle_meter_record::Step;
use candle_meter_report::summarize;

use crate::support::{Bench, alone, assert_close, input, nap, on_manual_clock, paths, warnings};

#[test]
fn with_no_sensors_the_figures_are_labelled_as_a_model_of_this_process() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        nap(1000);
        let progress = meter.progress();
        nap(500);
        let summary = meter.finish().unwrap();
        let labels = summary
            .energy
            .components
            .iter()
            .map(|part| (&*part.name, part.basis, part.scope));
        assert_eq!(
            labels.collect::<Vec<_>>(),
            ["cpu", "ram"].map(|name| (name, Basis::Modelled, Scope::Process))
        );
        assert!(
            summary.energy.components[0]
                .hint
                .as_ref()
                .unwrap()
                .contains("RAPL")
        );
        assert!(progress.energy_j < summary.energy.total_j && progress.kg_co2e > Some(0.0));
        assert!(progress.to_string().ends_with("CO2e (modelled)"));
        assert!(summary.to_string().contains("modelled, this process"));
    });
}

#[cfg(unix)]
#[test]
fn rapl_is_read_from_a_powercap_tree() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let zone = bench.dir.path().join("intel-rapl:0");
        fs::create_dir(&zone).unwrap();
        fs::write(zone.join("name"), "package-0\n").unwrap();
        let count = |millijoules: u64| {
            // Renamed into place, so that the sampler never reads half of it.
            fs::write(zone.join("next"), format!("{millijoules}000\n")).unwrap();
            fs::rename(zone.join("next"), zone.join("energy_uj")).unwrap();
        };
        count(5);
        let meter = bench
            .builder()
            .powercap_dir(bench.dir.path())
            .start()
            .unwrap();
        nap(1000);
        count(8);
        nap(100);
        let summary = meter.finish().unwrap();
        let cpu = &summary.energy.components[0];
        assert!(cpu.method.contains("RAPL (package-0)") && cpu.basis != Basis::Modelled);
        // The share goes by what else the real machine is doing.
        assert!(
            cpu.joules
                .is_some_and(|share_j| 0.0 < share_j && share_j <= 0.003)
        );
        assert_eq!(
            warnings(&summary),
            ["energy-gap"],
            "it stood still at first"
        );
    });
}

#[test]
fn layers_add_up_to_the_step_and_phases_to_the_run() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let dense = Instrumented::new("dense", bench.linear("dense"));
        let meter = bench.meter();
        nap(1000);
        for _ in 0..3 {
            let step = meter.step();
            layer("slow", || nap(30));
            backward(&dense.forward(&input()).unwrap()).unwrap();
            step.samples(2);
            // Neither a phase inside a step nor one between steps is the step's.
            let inside = meter.phase("inside");
            nap(10);
            drop(inside);
            nap(5);
            drop(step);
            let _between = meter.phase("between");
            let _nested = meter.phase("nested");
            nap(10);
        }
        let summary = meter.finish().unwrap();
        let (steps, energy) = (&summary.training, &summary.energy);

        let per_step_j = steps.joules_per_step.unwrap();
        assert!(per_step_j > 0.0);
        assert_close(
            steps.layers.iter().map(|row| row.self_energy_j).sum(),
            per_step_j,
            1e-9,
        );
        assert_close(steps.joules_per_sample, per_step_j / 2.0, 1e-9);
        let joules = |path| summary.phase(path).unwrap().usage.energy_j.unwrap();
        assert_close(Some(3.0 * per_step_j), joules("train"), 1e-9);
        let parts =
            joules("train") + joules("inside") + joules("between") + energy.outside_j.unwrap();
        assert_close(energy.total_j, parts, 1e-9);

        let millis = |step: &Step| {
            let ran = step.intervals().map(|ran| ran.duration().as_millis());
            (ran.collect::<Vec<_>>(), step.parts.total().as_millis())
        };
        assert_eq!(
            bench.stored_steps().iter().map(millis).collect::<Vec<_>>(),
            vec![(vec![30.0, 5.0], 35.0); 3]
        );
        assert_close(
            summarize(bench.dir.path()).unwrap().energy.total_j,
            parts,
            1e-9,
        );
    });
}

#[test]
fn a_calibration_has_its_own_phase_and_leaves_no_layers() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let dense = Instrumented::new("dense", bench.linear("dense"));
        let meter = bench.meter();
        let mut calls = 0;
        let mut work = || {
            calls += 1;
            nap(10);
            backward(&dense.forward(&input())?)
        };
        meter.calibrate("dense", &mut work).unwrap();
        drop((meter.step(), work()));
        let failed = meter.calibrate("typo", || -> candle_core::Result<()> { bail!("broken") });
        let summary = meter.finish().unwrap();

        assert_eq!(calls, 200 + 1);
        assert!(failed.unwrap_err().to_string().starts_with("broken"));
        let phase = summary.phase("calibrate dense").unwrap();
        assert_eq!(
            (phase.duration_s, phase.layers_outside_steps.len()),
            (2.0, 0)
        );
        assert_eq!(
            summary.energy.calibrated_w.keys().collect::<Vec<_>>(),
            ["dense"]
        );
        assert_eq!(paths(&summary.training.layers), ["dense"]);
        assert_eq!(warnings(&summary), ["unused-calibration"]);
    });
}

#[test]
fn with_energy_off_nothing_is_read_or_repeated() {
    let bench = Bench::new();
    let meter = bench
        .builder()
        .energy(false)
        .country("Atlantis")
        .start()
        .unwrap();
    meter
        .calibrate("dense", || -> candle_core::Result<()> { panic!("it ran") })
        .unwrap();
    let summary = meter.finish().unwrap();
    assert_eq!(
        (summary.energy.total_j, summary.emissions.kg_co2e),
        (None, None)
    );
    assert!(summary.energy.components.is_empty() && summary.phases.is_empty());
}

#[test]
fn a_place_is_resolved_flagged_or_refused_at_the_start() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let finish_a_second = |builder: MeterBuilder| {
            let meter = builder.start().unwrap();
            nap(1000);
            meter.finish().unwrap()
        };
        let summary = finish_a_second(bench.builder().country("FR").pue(1.2));
        let kwh = summary.energy.total_j.unwrap() / 3.6e6;
        assert!(kwh > 0.0);
        assert_close(summary.emissions.kg_co2e, kwh * 1.2 * 0.04144, 1e-9);
        assert!(
            summary
                .to_string()
                .contains("× PUE 1.2 × 41.4 g/kWh (France: Ember")
        );

        let nowhere = finish_a_second(bench.builder());
        assert!(nowhere.emissions.assumed && nowhere.to_string().contains("world average"));

        for (builder, message) in [
            (
                bench.builder().pue(0.5),
                "pue is \"0.5\", but must be a number from 1",
            ),
            (bench.builder().region("aws:paris"), "The nearest are"),
            (
                bench.builder().intensity_file("absent.csv"),
                "a CSV file that exists",
            ),
            (bench.builder().gpus(["0"]), "must be GPU UUIDs"),
        ] {
            let error = builder.start().unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    });
}

#[test]
fn each_run_adds_one_row_to_the_emissions_file_or_warns() {
    alone(|| {
        let bench = Bench::new();
        let file = bench.dir.path().join("emissions.csv");
        let meter = || {
            bench
                .builder()
                .project("shared")
                .emissions_csv(&file)
                .start()
                .unwrap()
        };
        let summary = meter().finish().unwrap();
        drop(meter());
        let table = fs::read_to_string(&file).unwrap();
        let rows: Vec<_> = table
            .lines()
            .skip(1)
            .map(|line| line.split(',').collect::<Vec<_>>())
            .collect();
        assert_eq!((rows.len(), rows[0][1]), (2, "shared"));
        assert_eq!(rows[0][5].parse(), Ok(summary.emissions.kg_co2e.unwrap()));

        fs::write(&file, "a diary").unwrap();
        assert_eq!(warnings(&meter().finish().unwrap()), ["emissions-file"]);
        assert_eq!(fs::read_to_string(&file).unwrap(), "a diary");
    });
}
