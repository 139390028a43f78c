//! Stand-ins for the sensors that a machine lacks. They cover this process alone, so any number of
//! processes on one machine add up to no more than the machine.

use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};
use quanta::Instant;

use super::host::{Host, process_cpu};
use super::powercap::Powercap;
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
    watts: Vec<Option<f64>>,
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
                "A measurement needs Linux's RAPL counters, which are not in {}. \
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
            allowed_threads: host.allowed_threads as f64,
            last_cpu: None,
            watts: Vec::new(),
        }
    }

    fn watts(&self, cpu: Nanos, during: Nanos) -> f64 {
        // A quota is enforced late, and a short tick can be charged for time before it.
        let busy_threads = (cpu.as_secs() / during.as_secs()).min(self.allowed_threads);
        self.watts_per_thread * busy_threads
    }
}

impl Source for CpuModel {
    fn sensor(&self) -> Sensor {
        self.sensor.clone()
    }

    fn begin(&mut self, _: Instant) {
        self.last_cpu = process_cpu();
    }

    fn tick(&mut self, length: Nanos) {
        let before = std::mem::replace(&mut self.last_cpu, process_cpu());
        let cpu = self.last_cpu.zip(before).map(|(now, before)| now - before);
        self.watts.push(cpu.map(|cpu| self.watts(cpu, length)));
    }

    fn close(&mut self, window: &Elapsed<'_>, _: &mut Vec<Notice>) -> Option<Reading> {
        let watts: Vec<f64> = self.watts.drain(..).collect::<Option<_>>()?;
        // The total is not capped as a tick is: what a tick was spared was used in another.
        let cpu = window.process_cpu?.as_secs();
        let busy_seconds = cpu.min(self.allowed_threads * window.seconds());
        Some(reading(self.watts_per_thread * busy_seconds, &watts))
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
