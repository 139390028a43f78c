//! GPUs, through the real nvml-wrapper on a simulated library.
//!
//! No outcome depends on timing: a test waits for what the meter has done, and compares either a
//! steady power or the energy of a burst that lies wholly within the run.

use std::time::{Duration, Instant};

use candle_meter::summary::{Basis, Component, Scope};
use candle_meter::{Meter, MeterBuilder, Summary};
use simulated_nvml::{Gpu, Simulator, Status, uuid};

use crate::support::{Bench, assert_close, nap, wait_until, warnings};

const COUNTER: &str = "nvmlDeviceGetTotalEnergyConsumption";
const POWER: &str = "nvmlDeviceGetFieldValues";
/// Asked once at the end of each window in which the card was read.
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

    fn wait_for(&self, call: &str, more: u64) {
        let enough = self.nvml.calls(0, call) + more;
        wait_until(|| self.nvml.calls(0, call) >= enough);
    }

    /// A run of at least one whole window.
    fn run(&self) -> Summary {
        run_a_window(self.builder().start().unwrap())
    }

    /// Has a card at rest draw unevenly for a while, and returns the true energy.
    fn burst(&self) -> f64 {
        let start = Instant::now();
        for (watts, millis) in [(380.0, 130), (80.0, 270), (240.0, 55), (0.0, 300)] {
            self.nvml.draw(watts);
            nap(millis);
        }
        self.nvml
            .with(0, |gpu| gpu.joules_between(start, Instant::now()))
    }
}

fn run_a_window(meter: Meter) -> Summary {
    wait_until(|| meter.progress().energy_j.is_some());
    meter.finish().unwrap()
}

fn failing(calls: &[&'static str], status: Status) -> Gpu {
    let mut gpu = Gpu::new(0, 200.0);
    gpu.failures
        .extend(calls.iter().map(|&call| (call, status)));
    gpu
}

#[track_caller]
fn gpu(summary: &Summary) -> &Component {
    let gpus = Vec::from_iter(
        summary
            .energy
            .components
            .iter()
            .filter(|part| part.gpu.is_some()),
    );
    assert_eq!(gpus.len(), 1);
    gpus[0]
}

#[test]
fn the_total_is_the_counters_and_the_power_is_energy_over_time() {
    let rig = Rig::new([Gpu::new(0, 0.0)]);
    rig.nvml.with(0, |gpu| {
        (gpu.sensor.lag, gpu.throttle_reasons) = (Duration::from_millis(60), 0x45)
    });
    let meter = rig.builder().start().unwrap();
    rig.wait_for(POWER, 2);
    let truth_j = rig.burst() + rig.burst();
    let summary = meter.finish().unwrap();

    let card = gpu(&summary);
    assert_close(card.joules, truth_j, 0.005);
    // The last reading was 0 W.
    assert_close(
        card.power_avg_w,
        truth_j / (card.coverage * summary.duration_s),
        0.005,
    );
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
    assert_close(state.utilization_percent, 90.0, 1e-9);
    assert_close(state.sm_clock_mhz, 1410.0, 1e-9);
    assert_close(state.memory_clock_mhz, 1593.0, 1e-9);
    assert_eq!(
        Vec::from_iter(state.throttled_s.as_ref().unwrap().keys()),
        ["power-cap", "thermal"]
    );
    let throttled = &summary.finding("throttled").unwrap().message;
    assert!(throttled.contains("(thermal)") && throttled.contains("1410 MHz, 61 °C"));
}

#[test]
fn with_no_counter_power_is_integrated_and_the_summary_says_so() {
    let summary = Rig::new([failing(&[COUNTER], Status::NotSupported)]).run();
    assert_close(gpu(&summary).power_avg_w, 200.0, 0.005);
    assert!(gpu(&summary).method.contains("integrated"));
    assert_eq!(warnings(&summary), [""; 0]);
}

#[test]
fn sensors_that_are_unsupported_or_not_ready_cost_only_their_own_figures() {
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
        assert_close(gpu(&summary).power_avg_w, 200.0, 0.005);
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
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_old_driver_that_lacks_functions_still_gives_energy() {
    let missing = [COUNTER, POWER, "nvmlDeviceGetMemoryInfo_v2", "nvmlShutdown"];
    let rig = Rig::on(Simulator::without(&missing, [Gpu::new(0, 200.0)]).unwrap());
    let summary = rig.run();
    assert_eq!(rig.nvml.calls(0, COUNTER) + rig.nvml.calls(0, POWER), 0);
    assert_close(gpu(&summary).power_avg_w, 200.0, 0.005);
    assert_eq!(gpu(&summary).gpu.as_ref().unwrap().memory_peak_bytes, None);

    let summary = Rig::on(Simulator::without(&["nvmlInit_v2"], []).unwrap()).run();
    assert_eq!(warnings(&summary), ["no-gpu-energy"]);
}

#[test]
fn a_missing_library_or_card_is_one_warning() {
    let rig = Rig::new([Gpu::new(7, 200.0)]);
    for builder in [rig.builder(), rig.builder().nvml_lib("absent")] {
        let summary = builder.start().unwrap().finish().unwrap();
        assert_eq!(warnings(&summary), ["no-gpu-energy"]);
        assert!(
            summary
                .energy
                .components
                .iter()
                .all(|part| part.gpu.is_none())
        );
    }
}

#[test]
fn one_card_of_eight_is_billed_and_by_its_uuid_not_its_index() {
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
    assert_close(gpu(&summary).power_avg_w, 120.0, 0.005);
    let read = Vec::from_iter((0..8).filter(|&index| rig.nvml.calls(index, POWER) > 0));
    assert_eq!(read, [5]);

    let on_the_cpu = rig
        .bench
        .builder()
        .nvml_lib(rig.nvml.library())
        .start()
        .unwrap();
    assert!(
        on_the_cpu
            .finish()
            .unwrap()
            .energy
            .components
            .iter()
            .all(|part| part.gpu.is_none())
    );
}

#[test]
fn a_card_with_other_processes_or_slices_is_flagged() {
    let (mut crowded, mut sliced) = (Gpu::new(0, 200.0), Gpu::new(5, 200.0));
    crowded.processes = vec![41, 42];
    sliced.slice = Some(uuid(0).replace("GPU", "MIG"));
    for card in [crowded, sliced] {
        let summary = Rig::new([card]).run();
        assert!(gpu(&summary).shared && gpu(&summary).joules > Some(0.0));
        assert_eq!(warnings(&summary), ["shared-gpu"]);
    }
}

#[test]
fn a_counter_that_starts_again_loses_nothing() {
    let rig = Rig::new([Gpu::new(0, 0.0)]);
    let meter = rig.builder().start().unwrap();
    rig.wait_for(POWER, 2);
    let mut truth_j = rig.burst();
    rig.wait_for(STATE, 2);
    rig.nvml.with(0, Gpu::reset_counter);
    rig.wait_for(STATE, 2);
    truth_j += rig.burst();
    let summary = meter.finish().unwrap();
    assert_close(gpu(&summary).joules, truth_j, 0.005);
    assert!(warnings(&summary).contains(&"energy-counter"));
}

#[test]
fn a_lost_card_keeps_what_it_drew_and_leaves_a_gap() {
    let rig = Rig::new([Gpu::new(0, 0.0)]);
    let meter = rig.builder().start().unwrap();
    rig.wait_for(POWER, 2);
    let truth_j = rig.burst();
    rig.wait_for(STATE, 2);
    rig.nvml
        .with(0, |gpu| gpu.failures.insert("", Status::GpuIsLost));
    rig.wait_for(COUNTER, 2);
    let summary = meter.finish().unwrap();
    assert_close(gpu(&summary).joules, truth_j, 0.005);
    assert!(gpu(&summary).coverage < 1.0);
    let gap = summary
        .findings
        .iter()
        .find(|finding| finding.code == "energy-gap");
    assert!(gap.unwrap().message.contains("fell off the bus"));
}

#[test]
fn polling_has_a_floor_spares_the_counter_and_reports_its_cost() {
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
    rig.wait_for(STATE, 1);
    let (start, counter_before, power_before) = (
        Instant::now(),
        rig.nvml.calls(0, COUNTER),
        rig.nvml.calls(0, POWER),
    );
    rig.wait_for(STATE, 1);
    let (counter, power) = (
        rig.nvml.calls(0, COUNTER) - counter_before,
        rig.nvml.calls(0, POWER) - power_before,
    );
    let seconds = start.elapsed().as_secs_f64();
    assert!(counter as f64 <= 2.0 + seconds && power as f64 <= 2.0 + 100.0 * seconds);
    assert!(meter.finish().unwrap().energy.sampler_cpu_percent > Some(0.0));
}

#[test]
fn phases_have_their_own_power_above_an_idle_baseline() {
    let mut card = failing(&[COUNTER], Status::NotSupported);
    card.sensor.period = Duration::ZERO;
    let rig = Rig::new([card]);
    let meter = rig
        .builder()
        .idle_baseline(Duration::from_secs(2))
        .start()
        .unwrap();
    rig.wait_for(POWER, 2);
    rig.nvml.draw(300.0);
    rig.wait_for(POWER, 2);
    let phase = meter.phase("work");
    rig.wait_for(POWER, 6);
    drop(phase);
    let summary = meter.finish().unwrap();

    let watts_of = |path| {
        let phase = summary.phase(path).unwrap();
        Some(phase.usage.component_energy_j["gpu0"] / phase.duration_s)
    };
    assert_close(watts_of("work"), 300.0, 0.005);
    let (work, idle_w) = (
        summary.phase("work").unwrap(),
        summary.energy.idle_w.unwrap(),
    );
    assert!(idle_w >= 200.0 && work.usage.power_peak_w >= Some(300.0));
    let above_idle_j = work.usage.energy_j.unwrap() - idle_w * work.duration_s;
    assert_close(work.usage.energy_above_idle_j, above_idle_j, 1e-6);
}
