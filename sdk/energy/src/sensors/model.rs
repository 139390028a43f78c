//! Stand-ins for the sensors that a machine lacks. They cover this process and its descendants
//! alone, so any number of processes on one machine add up to no more than the machine.

use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};
use quanta::Instant;

use super::host::Host;
use super::powercap::Powercap;
use super::usage::{own_cpu, watch_new_processes};
use super::{Elapsed, SensorChoice, Source, reading};
use crate::Notice;

/// codecarbon 3.3's figure for a processor that it does not know.
const ASSUMED_WATTS_PER_THREAD: f64 = 4.0;
/// Cloud Carbon Footprint's coefficient.
const WATTS_PER_GB: f64 = 0.392;

/// Each busy hardware thread draws its part of the thermal design power.
pub(super) struct CpuModel {
    sensor: Sensor,
    watts_per_thread: f64,
    allowed_threads: f64,
    last_cpu: Option<Nanos>,
    /// This process's own time in each tick.
    ticks_cpu: Vec<Option<Nanos>>,
    /// What the last window was charged beyond the limit.
    carried_seconds: f64,
}

impl CpuModel {
    pub(super) fn new(choice: &SensorChoice, zones: &Powercap, host: &Host) -> Self {
        // A container's few threads have their part of the machine's power, not all of it.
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
        Self {
            sensor: Sensor {
                hint: Some(hint),
                ..modelled(
                    "cpu",
                    Hardware::Cpu,
                    format!("{watts_per_thread:.1} W per busy thread, from {origin}"),
                    choice.period.into(),
                )
            },
            watts_per_thread,
            allowed_threads: host.allowed_threads,
            last_cpu: None,
            ticks_cpu: Vec::new(),
            carried_seconds: 0.0,
        }
    }

    /// The descendants' time is only known for the whole window, so it is spread evenly.
    fn watts(&self, own: &[Nanos], window: &Elapsed<'_>) -> Option<Vec<f64>> {
        let descendants = window.process_cpu? - own.iter().copied().sum();
        let their_threads = descendants.as_secs() / window.seconds().max(f64::EPSILON);
        let watts = |(cpu, tick): (&Nanos, &Nanos)| {
            // A quota is enforced late, and a short tick can be charged for time before it.
            let busy_threads = cpu.as_secs() / tick.as_secs() + their_threads;
            self.watts_per_thread * busy_threads.min(self.allowed_threads)
        };
        Some(own.iter().zip(window.ticks).map(watts).collect())
    }
}

impl Source for CpuModel {
    fn sensor(&self) -> Sensor {
        self.sensor.clone()
    }

    fn begin(&mut self, _: Instant) {
        self.last_cpu = own_cpu();
    }

    fn tick(&mut self, _: Nanos) {
        let before = std::mem::replace(&mut self.last_cpu, own_cpu());
        let cpu = self.last_cpu.zip(before).map(|(now, before)| now - before);
        self.ticks_cpu.push(cpu);
        watch_new_processes();
    }

    fn close(&mut self, window: &Elapsed<'_>, _: &mut Vec<Notice>) -> Option<Reading> {
        let own: Vec<Nanos> = self.ticks_cpu.drain(..).collect::<Option<_>>()?;
        let watts = self.watts(&own, window)?;
        // Time is booked in steps, so at the limit one window is over it and the next one under.
        let cpu = window.process_cpu?.as_secs() + self.carried_seconds;
        let most = self.allowed_threads * window.seconds();
        self.carried_seconds = (cpu - most).clamp(0.0, most);
        Some(reading(self.watts_per_thread * cpu.min(most), &watts))
    }
}

/// Resident memory draws in proportion to its size.
pub(super) struct RamModel {
    resolution: Nanos,
}

impl RamModel {
    pub(super) fn new(resolution: Nanos) -> Self {
        Self { resolution }
    }
}

impl Source for RamModel {
    fn sensor(&self) -> Sensor {
        let method = format!("{WATTS_PER_GB} W per resident GB");
        modelled("ram", Hardware::Ram, method, self.resolution)
    }

    fn begin(&mut self, _: Instant) {}

    fn tick(&mut self, _: Nanos) {}

    fn close(&mut self, window: &Elapsed<'_>, _: &mut Vec<Notice>) -> Option<Reading> {
        let watts = WATTS_PER_GB * window.resident_bytes? as f64 / 1e9;
        Some(reading(watts * window.seconds(), &[]))
    }
}

fn modelled(name: &str, hardware: Hardware, method: String, resolution_ns: Nanos) -> Sensor {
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
        let window = Elapsed {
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
