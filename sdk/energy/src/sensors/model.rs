//! Models that estimate CPU and memory energy where there is no counter to read. They cover only
//! this process and its descendants, so the runs on one machine never add up to more than the
//! machine.

use candle_meter_record::clock::Instant;
use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};

use super::choice::SensorChoice;
use super::host::Host;
use super::powercap::Powercap;
use super::reader::{FinishedWindow, SensorReader, rounded_reading};
use super::usage::{own_cpu, watch_new_processes};
use crate::warning::SensorWarning;

/// codecarbon 3.3's figure for a processor that it does not know.
const ASSUMED_WATTS_PER_THREAD: f64 = 4.0;
/// Cloud Carbon Footprint's coefficient.
const WATTS_PER_GB: f64 = 0.392;

/// Estimates CPU energy: each busy hardware thread draws an equal share of the thermal design
/// power.
pub(super) struct CpuModel {
    sensor: Sensor,
    watts_per_thread: f64,
    allowed_threads: f64,
    last_cpu: Option<Nanos>,
    /// This process's CPU time in each tick, without its descendants'.
    ticks_cpu: Vec<Option<Nanos>>,
    /// CPU time above the process's limit in the last window, which counts in the next one.
    carried_seconds: f64,
}

impl CpuModel {
    pub(super) fn new(choice: &SensorChoice, zones: &Powercap, host: &Host) -> Self {
        // The TDP is divided over all the machine's threads, not only those that a container may
        // use.
        let threads = host.threads();
        let (watts_per_thread, origin) = match choice.cpu_tdp_w.or(zones.tdp_w) {
            Some(tdp_w) => (
                tdp_w / threads as f64,
                format!("a TDP of {tdp_w} W over {threads} threads"),
            ),
            None => (ASSUMED_WATTS_PER_THREAD, "an assumed TDP".to_owned()),
        };
        let hint = match &zones.unreadable {
            Some(counter) => format!(
                "For a measurement, let this user read {} and the counters beside it.",
                counter.display()
            ),
            None => format!(
                "A measurement needs working RAPL counters, which are not in {}. \
                 CANDLE_METER_CPU_TDP sets the model's TDP.",
                choice.powercap.display()
            ),
        };
        let method = format!("{watts_per_thread:.1} W per busy thread, from {origin}");
        let mut sensor = modelled_sensor("cpu", Hardware::Cpu, method, choice.period.into());
        sensor.hint = Some(hint);
        Self {
            sensor,
            watts_per_thread,
            allowed_threads: host.allowed_threads,
            last_cpu: None,
            ticks_cpu: Vec::new(),
            carried_seconds: 0.0,
        }
    }

    /// The power in each tick. The descendants' CPU time is known only for the whole window, so it
    /// is spread evenly.
    fn watts(&self, own: &[Nanos], window: &FinishedWindow<'_>) -> Option<Vec<f64>> {
        let descendants = window.process_cpu? - own.iter().copied().sum();
        let descendant_threads = descendants.as_secs() / window.seconds().max(f64::EPSILON);
        let watts = |(cpu, tick): (&Nanos, &Nanos)| {
            // CPU accounting lags, so a tick can appear to exceed the quota.
            let busy_threads = cpu.as_secs() / tick.as_secs() + descendant_threads;
            self.watts_per_thread * busy_threads.min(self.allowed_threads)
        };
        Some(own.iter().zip(window.ticks).map(watts).collect())
    }
}

impl SensorReader for CpuModel {
    fn describe(&self) -> Sensor {
        self.sensor.clone()
    }

    fn start(&mut self, _: Instant) {
        self.last_cpu = own_cpu();
    }

    fn tick(&mut self, _: Nanos) {
        let before = std::mem::replace(&mut self.last_cpu, own_cpu());
        let cpu = self.last_cpu.zip(before).map(|(now, before)| now - before);
        self.ticks_cpu.push(cpu);
        watch_new_processes();
    }

    fn end_window(
        &mut self,
        window: &FinishedWindow<'_>,
        _: &mut Vec<SensorWarning>,
    ) -> Option<Reading> {
        let own: Vec<Nanos> = self.ticks_cpu.drain(..).collect::<Option<_>>()?;
        let watts = self.watts(&own, window)?;
        // The kernel accounts CPU time in steps, so at the limit one window is over and the next
        // under.
        let cpu = window.process_cpu?.as_secs() + self.carried_seconds;
        let max_seconds = self.allowed_threads * window.seconds();
        self.carried_seconds = (cpu - max_seconds).clamp(0.0, max_seconds);
        Some(rounded_reading(
            self.watts_per_thread * cpu.min(max_seconds),
            &watts,
        ))
    }
}

/// Estimates memory energy in proportion to the resident size.
pub(super) struct RamModel {
    pub(super) resolution: Nanos,
}

impl SensorReader for RamModel {
    fn describe(&self) -> Sensor {
        let method = format!("{WATTS_PER_GB} W per resident GB");
        modelled_sensor("ram", Hardware::Ram, method, self.resolution)
    }

    fn end_window(
        &mut self,
        window: &FinishedWindow<'_>,
        _: &mut Vec<SensorWarning>,
    ) -> Option<Reading> {
        let watts = WATTS_PER_GB * window.resident_bytes? as f64 / 1e9;
        Some(rounded_reading(watts * window.seconds(), &[]))
    }
}

fn modelled_sensor(name: &str, hardware: Hardware, method: String, resolution_ns: Nanos) -> Sensor {
    Sensor {
        name: name.to_owned(),
        hardware,
        basis: Basis::Modelled,
        scope: Scope::Process,
        method,
        resolution_ns,
        ..Sensor::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_childs_power_is_in_every_tick_on_top_of_the_processs_own() {
        let host = Host {
            allowed_threads: 4.0,
            ..Host::this()
        };
        let model = CpuModel::new(&SensorChoice::default(), &Powercap::default(), &host);
        let half = Nanos(500_000_000);
        let window = FinishedWindow {
            ticks: &[half, half],
            end: Instant::now(),
            is_last: false,
            process_cpu: Some(Nanos(5 * half.0)),
            resident_bytes: None,
        };
        let watts = model.watts(&[half, Nanos::ZERO], &window);
        assert_eq!(watts, Some(vec![12.0, 8.0]));
    }
}
