//! The host's sensors, on a simulated powercap tree and in simulated time.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use candle_meter_record::clock::Instant;
use candle_meter_record::{Basis, Reading, Scope};
use tempfile::TempDir;

use super::*;

const SECOND: Nanos = Nanos(1_000_000_000);
const RANGE_J: f64 = 262_143.0;

/// A machine of eight threads.
struct Machine {
    folder: TempDir,
    /// Each zone's folder, its count in joules, and its watts.
    zones: Vec<(PathBuf, f64, f64)>,
    busy_seconds: f64,
    ranks: u32,
    /// Each set of readers stands for another process.
    next_process: Cell<u64>,
}

impl Machine {
    /// Zones as their folder, name, first count and watts.
    fn new(zones: &[(&str, &str, f64, f64)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let zone = |&(place, name, joules, watts): &(&str, &str, f64, f64)| {
            let zone = folder.path().join(place);
            fs::create_dir(&zone).unwrap();
            fs::write(zone.join("name"), format!("{name}\n")).unwrap();
            fs::write(
                zone.join("max_energy_range_uj"),
                format!("{}\n", RANGE_J * 1e6),
            )
            .unwrap();
            fs::write(zone.join("constraint_0_max_power_uw"), "80000000\n").unwrap();
            (zone, joules, watts)
        };
        let zones = zones.iter().map(zone).collect();
        let mut machine = Self {
            folder,
            zones,
            busy_seconds: 0.0,
            ranks: 1,
            next_process: Cell::new(0),
        };
        machine.run(0.0, 0.0);
        machine
    }

    fn run(&mut self, seconds: f64, busy_threads: f64) {
        for (zone, joules, watts) in &mut self.zones {
            *joules = (*joules + *watts * seconds) % RANGE_J;
            fs::write(zone.join("energy_uj"), format!("{:.0}\n", *joules * 1e6)).unwrap();
        }
        self.busy_seconds += busy_threads * seconds;
        let sum = format!(
            "cpu  {:.0} 0 0 99999 0 0 0 0 0 0\n",
            100.0 * self.busy_seconds
        );
        fs::write(
            self.folder.path().join("stat"),
            sum + &"cpu0 0\n".repeat(8) + "intr 0\n",
        )
        .unwrap();
    }

    fn readers(
        &self,
        allowed_threads: impl Into<f64>,
        cpu_tdp_w: Option<f64>,
    ) -> Vec<Box<dyn SensorReader>> {
        let (powercap, stat) = (
            self.folder.path().to_owned(),
            self.folder.path().join("stat"),
        );
        let choice = SensorChoice {
            powercap,
            cpu_tdp_w,
            max_local_ranks: self.ranks,
            ..SensorChoice::default()
        };
        let mut readers = host_readers(
            &choice,
            Powercap::scan(&choice.powercap),
            Host {
                allowed_threads: allowed_threads.into(),
                process_key: self.next_process.replace(self.next_process.get() + 1),
                stat,
            },
        );
        readers
            .iter_mut()
            .for_each(|reader| reader.start(Instant::now()));
        readers
    }

    /// Each sensor's method, and its joules in the next second.
    fn measure(&mut self) -> Vec<(String, f64)> {
        let mut readers = self.readers(8, None);
        self.run(1.0, 1.0);
        let figures = |reader: &mut Box<dyn SensorReader>| {
            (
                reader.describe().method,
                read(reader, SECOND, 1.0).unwrap().joules,
            )
        };
        readers.iter_mut().map(figures).collect()
    }
}

/// A window of one tick, in which the process kept this many threads busy and held 1 GB.
fn read(reader: &mut Box<dyn SensorReader>, length: Nanos, own_threads: f64) -> Option<Reading> {
    reader.tick(length);
    let window = FinishedWindow {
        ticks: &[length],
        end: Instant::now(),
        is_last: false,
        process_cpu: Some(Nanos((length.0 as f64 * own_threads) as u64)),
        resident_bytes: Some(1_000_000_000),
    };
    let mut warnings = Vec::new();
    let reading = reader.end_window(&window, &mut warnings);
    assert_eq!(
        reading.is_none(),
        matches!(warnings[..], [SensorWarning::Gap { .. }])
    );
    reading
}

#[test]
fn overlapping_zones_are_counted_once_and_dram_replaces_the_model() {
    let mut server = Machine::new(&[
        ("intel-rapl:0", "package-0", 100.0, 60.0),
        ("intel-rapl:0:0", "core", 200.0, 40.0),
        ("intel-rapl:0:1", "uncore", 300.0, 5.0),
        ("intel-rapl:0:2", "dram", 400.0, 7.0),
        ("intel-rapl:1", "package-1", 100.0, 50.0),
        ("intel-rapl:1:0", "dram", 600.0, 6.0),
        ("intel-rapl:2", "psys", 700.0, 200.0),
        ("intel-rapl-mmio:0", "package-0", 900.0, 60.0),
    ]);
    let expected = [
        ("RAPL (package-0, package-1)".into(), 110.0),
        ("RAPL (dram, dram)".into(), 13.0),
    ];
    assert_eq!(server.measure(), expected);
}

#[test]
fn dies_that_mirror_one_counter_count_once_and_others_each() {
    let dies = |second_count| {
        let first = ("intel-rapl:0", "package-0-die-0", 5000.0, 90.0);
        Machine::new(&[
            first,
            ("intel-rapl:1", "package-0-die-1", second_count, 90.0),
        ])
        .measure()[0]
            .1
    };
    assert_eq!((dies(5000.01), dies(7000.0)), (90.0, 180.0));
}

#[test]
fn memory_is_modelled_beside_a_package_and_not_beside_the_platform() {
    let mut laptop = Machine::new(&[("intel-rapl-mmio:0", "package-0", 0.0, 20.0)]);
    assert_eq!(
        laptop.measure()[1],
        ("0.392 W per resident GB".into(), 0.392)
    );
    let mut tablet = Machine::new(&[("intel-rapl:1", "psys", 0.0, 30.0)]);
    assert_eq!(tablet.measure(), [("RAPL (psys)".into(), 30.0)]);
}

#[test]
fn a_wrap_adds_the_range_and_what_cannot_be_known_is_a_gap() {
    let mut machine = Machine::new(&[("intel-rapl:0", "package-0", RANGE_J - 30.0, 100.0)]);
    let cpu = &mut machine.readers(8, None)[0];
    let mut joules_in = |seconds: u64, count: Option<f64>| {
        machine.zones[0].1 = count.unwrap_or(machine.zones[0].1);
        machine.run(seconds as f64, 1.0);
        read(cpu, Nanos(seconds * SECOND.0), 1.0).map(|reading| reading.joules)
    };
    assert_eq!(joules_in(1, None), Some(100.0), "across the wrap");
    assert_eq!(joules_in(60, None), Some(6000.0));
    assert_eq!(joules_in(1, Some(0.0)), None, "the counter started again");
    assert_eq!(joules_in(3000, None), None, "time enough for a whole lap");
    assert_eq!(joules_in(1, None), Some(100.0));
}

#[test]
fn a_counter_that_stands_still_is_a_gap_and_not_zero() {
    let machine = Machine::new(&[("intel-rapl:0", "package-0", 5.0, 0.0)]);
    assert_eq!(read(&mut machine.readers(8, None)[0], SECOND, 1.0), None);
}

#[test]
fn the_processes_on_a_host_count_it_once() {
    let mut machine = Machine::new(&[("intel-rapl:0", "package-0", 0.0, 100.0)]);
    let (one, other) = (machine.readers(8, None), machine.readers(8, None));
    machine.run(1.0, 4.0);
    let [one, other] = [(one, 3.0), (other, 1.0)]
        .map(|(mut readers, own)| read(&mut readers[0], SECOND, own).unwrap());
    assert_eq!(
        (one.joules, one.share, other.joules),
        (75.0, Some(0.75), 25.0)
    );

    let mut alone = machine.readers(8, None);
    machine.run(1.0, 0.1);
    let at_rest = read(&mut alone[0], SECOND, 0.0).unwrap();
    assert_eq!((at_rest.joules, at_rest.share), (100.0, None));
}

#[test]
fn a_container_gets_no_more_of_the_machine_than_its_limit() {
    let mut machine = Machine::new(&[("intel-rapl:0", "package-0", 0.0, 100.0)]);
    let mut measured = machine.readers(2, None);
    machine.run(1.0, 2.0);
    assert_eq!(read(&mut measured[0], SECOND, 2.0).unwrap().joules, 25.0);

    let mut modelled = Machine::new(&[]).readers(2, Some(200.0));
    let mut joules = |own_threads| read(&mut modelled[0], SECOND, own_threads).unwrap().joules;
    assert_eq!(
        [0.0, 1.0, 2.0, 2.5].map(&mut joules),
        [0.0, 25.0, 50.0, 50.0]
    );
}

#[test]
fn counters_that_cannot_be_read_leave_a_labelled_model_and_a_hint() {
    let machine = Machine::new(&[
        ("intel-rapl:0", "package-0", 0.0, 1.0),
        ("intel-rapl:1", "package-1", 9.0, 1.0),
    ]);
    // Permissions would not stop a test that runs as root.
    let counter = machine.zones[1].0.join("energy_uj");
    fs::remove_file(&counter).unwrap();
    let cpu = machine.readers(8, None)[0].describe();
    assert_eq!((cpu.basis, cpu.scope), (Basis::Modelled, Scope::Process));
    assert_eq!(
        cpu.method,
        "20.0 W per busy thread, from a TDP of 160 W over 8 threads"
    );
    assert!(cpu.hint.unwrap().contains(counter.to_str().unwrap()));
}

#[test]
fn the_parts_of_a_jobs_ranks_add_up_to_their_processor() {
    for threads in [[3.0, 1.0], [0.05, 0.05], [0.0, 0.0], [2.0, 0.0]] {
        let mut machine = Machine::new(&[("intel-rapl:0", "package-0", 0.0, 100.0)]);
        machine.ranks = 2;
        let mut ranks = threads.map(|own| (own, machine.readers(8, None)));
        machine.run(1.0, threads.iter().sum());
        let joules = ranks
            .each_mut()
            .map(|(own, readers)| read(&mut readers[0], SECOND, *own).unwrap().joules);
        assert!((joules[0] + joules[1] - 100.0).abs() < 1e-3, "{joules:?}");
        assert_eq!(joules[0] > joules[1], threads[0] > threads[1]);
    }
}

#[test]
fn a_quota_counts_with_its_fraction() {
    for (quota, expected_j) in [(1.5, 18.75), (0.5, 6.25)] {
        let mut machine = Machine::new(&[("intel-rapl:0", "package-0", 0.0, 100.0)]);
        let measured = machine.readers(quota, None);
        machine.run(1.0, quota);
        for mut readers in [measured, Machine::new(&[]).readers(quota, Some(100.0))] {
            let reading = read(&mut readers[0], SECOND, quota).unwrap();
            assert_eq!(reading.joules, expected_j);
        }
    }
}

#[test]
fn time_that_is_booked_late_at_the_limit_is_not_lost() {
    let mut modelled = Machine::new(&[]).readers(1.5, Some(80.0));
    let joules = |own_threads| read(&mut modelled[0], SECOND, own_threads).unwrap().joules;
    assert_eq!([1.6, 1.4, 1.0].map(joules), [15.0, 15.0, 10.0]);
}

#[test]
fn counters_that_have_never_moved_give_way_to_the_model() {
    let machine = Machine::new(&[
        ("intel-rapl:0", "package-0", 7.0, 1.0),
        ("intel-rapl:0:0", "dram", 0.0, 0.0),
    ]);
    let mut zones = Powercap::scan(machine.folder.path());
    zones.drop_unused();
    let readers = host_readers(&SensorChoice::default(), zones, Host::this());
    let bases: Vec<_> = readers
        .iter()
        .map(|reader| reader.describe().basis)
        .collect();
    assert_eq!(bases, [Basis::Measured, Basis::Modelled]);
}

/// Runs that know of each other only by their locks.
#[cfg(target_os = "linux")]
mod separate_runs {
    use super::*;

    fn machine() -> Machine {
        Machine::new(&[
            ("intel-rapl:0", "package-0", 0.0, 120.0),
            ("intel-rapl:0:0", "dram", 0.0, 12.0),
        ])
    }

    /// Each run's joules of the package and the memory, in a second with these busy threads.
    fn joules<const N: usize>(own: [f64; N], others: f64) -> [[f64; 2]; N] {
        let mut machine = machine();
        let mut runs = own.map(|own| (own, machine.readers(8, None)));
        machine.run(1.0, own.iter().sum::<f64>() + others);
        runs.each_mut().map(|(own, readers)| {
            [0, 1].map(|sensor| read(&mut readers[sensor], SECOND, *own).unwrap().joules)
        })
    }

    #[test]
    fn split_an_idle_machine_evenly_and_a_busy_one_by_time() {
        assert_eq!(joules([0.0, 0.02, 0.1], 0.05), [[40.0, 4.0]; 3]);
        assert_eq!(joules([1.9, 0.1], 0.0), [[114.0, 11.4], [6.0, 0.6]]);
        assert_eq!(joules([1.0, 0.0], 3.0), [[30.0, 3.0], [0.0, 0.0]]);
    }

    #[test]
    fn add_up_to_the_machine_at_most_under_any_load() {
        let loads = [0.0, 0.1, 0.2, 0.3, 2.0];
        for (a, b) in loads.into_iter().flat_map(|a| loads.map(|b| (a, b))) {
            let sum = |others| {
                joules([a, b, 0.01], others)
                    .iter()
                    .map(|run| run[0])
                    .sum::<f64>()
            };
            assert!((sum(0.0) - 120.0).abs() < 1e-3, "{a} {b}");
            assert!(sum(0.2) <= 120.001, "{a} {b}");
        }
    }

    #[test]
    fn share_only_the_time_in_which_both_run() {
        let mut machine = machine();
        let mut first = machine.readers(8, None);
        let mut next_second = |machine: &mut Machine| {
            machine.run(1.0, 0.0);
            let reading = read(&mut first[0], SECOND, 0.0).unwrap();
            (reading.joules, reading.share)
        };
        assert_eq!(next_second(&mut machine), (120.0, None));
        let second = machine.readers(8, None);
        assert_eq!(next_second(&mut machine), (60.0, Some(0.5)));
        drop(second);
        assert_eq!(
            next_second(&mut machine),
            (60.0, Some(0.5)),
            "its last tick"
        );
        assert_eq!(next_second(&mut machine), (120.0, None));
    }

    #[test]
    fn in_one_process_split_its_part() {
        let mut machine = machine();
        let mut runs = [(); 2].map(|()| {
            machine.next_process.set(7);
            machine.readers(8, None)
        });
        machine.run(1.0, 4.0);
        let joules = |readers: &mut Vec<_>| read(&mut readers[0], SECOND, 2.0).unwrap().joules;
        assert_eq!(runs.each_mut().map(joules), [30.0; 2]);
    }
}

#[test]
fn a_macs_gpu_is_said_to_be_left_out_without_a_word_of_nvml() {
    let choice = SensorChoice {
        gpus: GpuChoice::Apple,
        ..SensorChoice::default()
    };
    let mut warnings_seen = Vec::new();
    with_sensors(&choice, |_, warnings| warnings_seen = warnings);
    let cause = "candle-meter has no sensor for Apple's GPUs";
    assert_eq!(warnings_seen, [SensorWarning::NoGpuEnergy(cause.into())]);
}
