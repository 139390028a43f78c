//! GPUs, through the real nvml-wrapper on a simulated library.
//!
//! The meter and the cards are on the manual clock. A window is a second long, and a tick a tenth.

use std::time::Duration;

use candle_meter::summary::{Basis, Component, Scope};
use candle_meter::{Meter, MeterBuilder, Summary};
use simulated_nvml::{Gpu, Simulator, Status, now, uuid};

use crate::support::{Bench, assert_close, assert_exact, nap, on_manual_clock, warnings};

const COUNTER: &str = "nvmlDeviceGetTotalEnergyConsumption";
const POWER: &str = "nvmlDeviceGetFieldValues";
const STATE: &str = "nvmlDeviceGetTemperature";

struct Rig {
    bench: Bench,
    nvml: Simulator,
}

impl Rig {
    fn new(gpus: impl IntoIterator<Item = Gpu>) -> Self {
        Self::on(Simulator::new(gpus).unwrap())
    }

    fn on(nvml: Simulator) -> Self {
        let bench = Bench::new();
        Self { bench, nvml }
    }

    fn builder(&self) -> MeterBuilder {
        self.bench
            .builder()
            .nvml_lib(self.nvml.library())
            .gpus([uuid(0)])
    }

    /// A run of one window and a half.
    fn run(&self) -> Summary {
        run_a_window(self.builder().start().unwrap())
    }

    /// Has a card at rest draw unevenly for 755 ms, and returns the true energy.
    fn burst(&self) -> f64 {
        let start = now();
        for (watts, millis) in [(380.0, 130), (80.0, 270), (240.0, 55), (0.0, 300)] {
            self.nvml.draw(watts);
            nap(millis);
        }
        self.nvml.with(0, |gpu| gpu.joules_between(start, now()))
    }
}

fn run_a_window(meter: Meter) -> Summary {
    nap(1500);
    meter.finish().unwrap()
}

fn failing(calls: &[&'static str], status: Status) -> Gpu {
    let mut gpu = Gpu::new(0, 200.0);
    gpu.failures
        .extend(calls.iter().map(|&call| (call, status)));
    gpu
}

fn components(summary: &Summary) -> Vec<&str> {
    let components = summary.energy.components.iter();
    components.map(|part| &*part.name).collect()
}

#[track_caller]
fn gpu(summary: &Summary) -> &Component {
    let gpus: Vec<_> = summary
        .energy
        .components
        .iter()
        .filter(|part| part.gpu.is_some())
        .collect();
    assert_eq!(gpus.len(), 1);
    gpus[0]
}

#[test]
fn the_total_is_the_counters_and_the_power_is_energy_over_time() {
    on_manual_clock(|| {
        let rig = Rig::new([Gpu::new(0, 0.0)]);
        rig.nvml.with(0, |gpu| {
            (gpu.sensor.lag, gpu.throttle_reasons) = (Duration::from_millis(60), 0x645)
        });
        let meter = rig.builder().start().unwrap();
        nap(200);
        let truth_j = rig.burst() + rig.burst();
        let summary = meter.finish().unwrap();

        let card = gpu(&summary);
        assert_exact(card.joules, truth_j);
        assert_exact(card.power_avg_w, truth_j / 1.71);
        assert_exact(card.coverage, 1.0);
        assert_eq!(
            (card.basis, card.scope, card.shared),
            (Basis::Measured, Scope::Device, false)
        );
        let state = card.gpu.as_ref().unwrap();
        assert_eq!(
            (state.uuid.clone(), state.model.as_deref()),
            (Some(uuid(0)), Some("Simulated GPU"))
        );
        assert_eq!(
            (state.memory_peak_bytes, state.temperature_peak_c),
            (Some(12 << 30), Some(61))
        );
        assert_exact(state.utilization_percent, 90.0);
        assert_exact(state.sm_clock_mhz, 1410.0);
        assert_exact(state.memory_clock_mhz, 1593.0);
        assert_eq!(
            state
                .throttled_s
                .as_ref()
                .unwrap()
                .keys()
                .collect::<Vec<_>>(),
            ["board-limit", "power-cap", "reliability", "thermal"]
        );
        assert_eq!(warnings(&summary), ["throttled"]);
        let throttled = &summary.findings[0].message;
        assert!(throttled.contains("(thermal)") && throttled.contains("1410 MHz, 61 °C"));
    });
}

#[test]
fn with_no_counter_power_is_integrated_and_the_summary_says_so() {
    on_manual_clock(|| {
        let summary = Rig::new([failing(&[COUNTER], Status::NotSupported)]).run();
        assert_exact(gpu(&summary).power_avg_w, 200.0);
        assert!(gpu(&summary).method.contains("integrated"));
        assert_eq!(warnings(&summary), [""; 0]);
    });
}

/// A GH200's counter covers its processor and memory too (zeus, pull request 172).
#[test]
fn a_modules_counter_is_not_billed_to_its_gpu() {
    on_manual_clock(|| {
        let mut card = Gpu::new(0, 200.0);
        card.rest_of_module_w = Some(120.0);
        let summary = Rig::new([card]).run();
        assert_exact(gpu(&summary).joules, 300.0);
        assert_eq!(warnings(&summary), [""; 0]);
    });
}

#[test]
fn sensors_that_are_unsupported_or_not_ready_cost_only_their_own_figures() {
    on_manual_clock(|| {
        for status in [Status::NotSupported, Status::NotReady] {
            let calls = [
                COUNTER,
                POWER,
                STATE,
                "Rates",
                "ClockInfo",
                "Reasons",
                "_v2",
                "_v3",
                "Name",
            ];
            let summary = Rig::new([failing(&calls, status)]).run();
            let state = gpu(&summary).gpu.as_ref().unwrap();
            assert_exact(gpu(&summary).power_avg_w, 200.0);
            assert_eq!(
                (state.temperature_peak_c, state.utilization_percent),
                (None, None)
            );
            assert_eq!(state.throttled_s, None);

            let summary = Rig::new([failing(&[""], status)]).run();
            assert_eq!(
                (gpu(&summary).joules, warnings(&summary)),
                (None, vec!["energy-gap"])
            );
            assert!(summary.energy.total_j > Some(0.0));
            let names_a_jetson = summary.findings[0].message.contains("Jetson");
            assert_eq!(names_a_jetson, status == Status::NotSupported);
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn an_old_driver_that_lacks_functions_still_gives_energy() {
    on_manual_clock(|| {
        let missing = [COUNTER, POWER, "nvmlDeviceGetMemoryInfo_v2", "nvmlShutdown"];
        let rig = Rig::on(Simulator::without(&missing, [Gpu::new(0, 200.0)]).unwrap());
        let summary = rig.run();
        assert_eq!(rig.nvml.calls(0, COUNTER) + rig.nvml.calls(0, POWER), 0);
        assert_exact(gpu(&summary).power_avg_w, 200.0);
        assert_eq!(gpu(&summary).gpu.as_ref().unwrap().memory_peak_bytes, None);

        let summary = Rig::on(Simulator::without(&["nvmlInit_v2"], []).unwrap()).run();
        assert_eq!(warnings(&summary), ["no-gpu-energy"]);
    });
}

#[test]
fn a_missing_library_or_card_is_one_warning() {
    on_manual_clock(|| {
        let rig = Rig::new([Gpu::new(7, 200.0)]);
        for builder in [rig.builder(), rig.builder().nvml_lib("absent")] {
            let summary = builder.start().unwrap().finish().unwrap();
            assert_eq!(warnings(&summary), ["no-gpu-energy"]);
            assert_eq!(components(&summary), ["cpu", "ram"]);
        }
    });
}

#[test]
fn one_card_of_eight_is_billed_and_by_its_uuid_not_its_index() {
    on_manual_clock(|| {
        let rig = Rig::new((0..8).rev().map(|ordinal| {
            let mut gpu = Gpu::new(ordinal, 100.0 + 10.0 * f64::from(ordinal));
            gpu.failures.insert(COUNTER, Status::NotSupported);
            gpu
        }));
        let summary = run_a_window(
            rig.builder()
                .gpus([uuid(2).to_uppercase()])
                .start()
                .unwrap(),
        );
        assert_exact(gpu(&summary).power_avg_w, 120.0);
        let read: Vec<_> = (0..8)
            .filter(|&index| rig.nvml.calls(index, POWER) > 0)
            .collect();
        assert_eq!(read, [5]);

        let on_the_cpu = rig
            .bench
            .builder()
            .nvml_lib(rig.nvml.library())
            .start()
            .unwrap();
        assert_eq!(components(&on_the_cpu.finish().unwrap()), ["cpu", "ram"]);
    });
}

#[test]
fn a_card_with_other_processes_or_slices_is_flagged() {
    on_manual_clock(|| {
        let (mut crowded, mut sliced) = (Gpu::new(0, 200.0), Gpu::new(5, 200.0));
        crowded.processes = vec![41, 42];
        sliced.slice = Some(uuid(0).replace("GPU", "MIG"));
        let (mut desktop, mut alone) = (Gpu::new(0, 200.0), Gpu::new(0, 200.0));
        (desktop.processes, desktop.graphics_processes) = (vec![41], vec![42]);
        (alone.processes, alone.graphics_processes) = (vec![41], vec![41]);
        assert!(!gpu(&Rig::new([alone]).run()).shared);
        for card in [crowded, sliced, desktop] {
            let summary = Rig::new([card]).run();
            assert!(gpu(&summary).shared);
            assert_exact(gpu(&summary).joules, 300.0);
            assert_eq!(warnings(&summary), ["shared-gpu"]);
        }
    });
}

#[test]
fn a_counter_that_starts_again_loses_nothing() {
    on_manual_clock(|| {
        let rig = Rig::new([Gpu::new(0, 0.0)]);
        let meter = rig.builder().start().unwrap();
        nap(200);
        let mut truth_j = rig.burst();
        nap(2000);
        rig.nvml.with(0, Gpu::reset_counter);
        nap(2000);
        truth_j += rig.burst();
        let summary = meter.finish().unwrap();
        assert_exact(gpu(&summary).joules, truth_j);
        assert_eq!(warnings(&summary), ["energy-counter"]);
    });
}

#[test]
fn a_lost_card_keeps_what_it_drew_and_leaves_a_gap() {
    on_manual_clock(|| {
        let rig = Rig::new([Gpu::new(0, 0.0)]);
        let meter = rig.builder().start().unwrap();
        nap(200);
        let truth_j = rig.burst();
        nap(1045);
        rig.nvml
            .with(0, |gpu| gpu.failures.insert("", Status::GpuIsLost));
        nap(2000);
        let summary = meter.finish().unwrap();
        assert_exact(gpu(&summary).joules, truth_j);
        assert_exact(gpu(&summary).coverage, 0.5);
        assert_eq!(warnings(&summary), ["energy-gap"]);
        assert!(summary.findings[0].message.contains("fell off the bus"));
    });
}

#[test]
fn polling_has_a_floor_spares_the_counter_and_reports_its_cost() {
    on_manual_clock(|| {
        let rig = Rig::new([Gpu::new(0, 200.0)]);
        let error = rig
            .builder()
            .sample_period(Duration::ZERO)
            .start()
            .unwrap_err();
        assert!(error.to_string().contains("from 10 to 1000 milliseconds"));

        let meter = rig
            .builder()
            .sample_period(Duration::from_millis(10))
            .start()
            .unwrap();
        let calls = || [COUNTER, POWER].map(|call| rig.nvml.calls(0, call));
        nap(1000);
        let [counter, power] = calls();
        nap(1000);
        assert_eq!(calls(), [counter + 1, power + 100]);
        assert!(meter.finish().unwrap().energy.sampler_cpu_percent > Some(0.0));
    });
}

#[test]
fn phases_have_their_own_power_above_an_idle_baseline() {
    on_manual_clock(|| {
        let mut card = failing(&[COUNTER], Status::NotSupported);
        card.sensor.period = Duration::ZERO;
        let rig = Rig::new([card]);
        let meter = rig
            .builder()
            .idle_baseline(Duration::from_secs(2))
            .start()
            .unwrap();
        nap(200);
        rig.nvml.draw(300.0);
        nap(200);
        let phase = meter.phase("work");
        nap(600);
        drop(phase);
        let summary = meter.finish().unwrap();

        let watts_of = |path| {
            let phase = summary.phase(path).unwrap();
            Some(phase.usage.component_energy_j["gpu0"] / phase.duration_s)
        };
        assert_exact(watts_of("idle"), 200.0);
        assert_exact(watts_of("work"), 300.0);
        assert_exact(summary.phase("idle").unwrap().duration_s, 2.0);
        let (work, idle_w) = (
            summary.phase("work").unwrap(),
            summary.energy.idle_w.unwrap(),
        );
        // The host's part comes from the real process.
        assert!(idle_w >= 200.0 && work.usage.power_peak_w >= Some(300.0));
        let above_idle_j = work.usage.energy_j.unwrap() - idle_w * work.duration_s;
        assert_close(work.usage.energy_above_idle_j, above_idle_j, 1e-6);
    });
}
