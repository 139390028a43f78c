//! Runs with child processes, runs side by side, and the files that a process finds around it.
//!
//! Each process is this program again. Its processor time by its own clock is the truth.

use std::fs;
use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use candle_meter::{Meter, Summary};
use cpu_time::ProcessTime;
use serde_json::{Value, json};

use crate::support::{Bench, alone, assert_close, wait_until};

const IS_HELPER: &str = "TEST_IS_HELPER";
const ANSWER: &str = "answer: ";
/// The model's figure where the TDP is unknown.
const WATTS_PER_THREAD: f64 = 4.0;
const MIB: u64 = 1 << 20;

/// A process that takes one order a line, and answers each.
struct Helper {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Helper {
    /// With `folder` as its home, its working folder and its tree of RAPL zones.
    fn start(folder: &Path) -> Self {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "processes::helper", "--ignored", "--nocapture"])
            .env(IS_HELPER, "1")
            .env("HOME", folder)
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        Self { process, answers }
    }

    fn ask(&mut self, order: &str) -> Value {
        writeln!(self.process.stdin.as_ref().unwrap(), "{order}").unwrap();
        let mut lines = (&mut self.answers).lines().map(Result::unwrap);
        let answer = lines.find_map(|line| line.split_once(ANSWER)?.1.parse().ok());
        answer.expect("the helper has died")
    }

    /// Has it use 0.3 s of processor time, and returns all that it has used.
    fn burn(&mut self) -> f64 {
        self.ask("burn").as_f64().unwrap()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

#[test]
#[ignore = "the other tests run it as their child process"]
fn helper() {
    if std::env::var_os(IS_HELPER).is_none() {
        return;
    }
    let bench = Bench::new();
    let (mut meter, mut memory, mut child) = (None, Vec::new(), None);
    for order in std::io::stdin().lines().map(Result::unwrap) {
        let answer = match &*order {
            "burn" => {
                let start = ProcessTime::now();
                while start.elapsed() < Duration::from_millis(300) {}
                json!(ProcessTime::now().as_duration().as_secs_f64())
            }
            "burn in a child" => json!(child.insert(Helper::start(".".as_ref())).burn()),
            "hold 64 MiB" => {
                memory.resize(64 * MIB as usize, 1_u8);
                json!(black_box(&memory).len())
            }
            "start" => json!(meter.replace(start(&bench, ".".as_ref())).is_none()),
            "wait for a window" => {
                wait_for_a_window(meter.as_ref().unwrap());
                Value::Null
            }
            "finish" => json!(meter.take().unwrap().finish().unwrap()),
            _ => panic!("{order} is no order"),
        };
        println!("{ANSWER}{answer}");
    }
}

fn start(bench: &Bench, powercap: &Path) -> Meter {
    bench.builder().powercap_dir(powercap).start().unwrap()
}

fn wait_for_a_window(meter: &Meter) {
    let before = meter.progress().energy_j;
    wait_until(|| meter.progress().energy_j > before);
}

/// The processor time that a modelled run around `work` was charged beyond this process's own.
fn charged_for_children(work: impl FnOnce(&Meter, &Path)) -> (f64, Summary) {
    let bench = Bench::new();
    let meter = start(&bench, bench.dir.path());
    wait_for_a_window(&meter);
    let (before_j, own) = (meter.progress().energy_j.unwrap(), ProcessTime::now());
    work(&meter, bench.dir.path());
    let summary = meter.finish().unwrap();
    let cpu_j = summary.energy.components[0].joules.unwrap() - before_j;
    let seconds = cpu_j / WATTS_PER_THREAD - own.elapsed().as_secs_f64();
    (seconds, summary)
}

#[test]
fn descendants_count_once_whether_they_live_or_have_ended() {
    alone(|| {
        let (mut truth, mut lives) = (0.0, None);
        let (charged, _) = charged_for_children(|meter, folder| {
            truth += Helper::start(folder).burn();
            let mut ends = Helper::start(folder);
            truth += ends.ask("burn in a child").as_f64().unwrap();
            ends.burn();
            wait_for_a_window(meter);
            truth += ends.burn();
            drop(ends);
            truth += lives.insert(Helper::start(folder)).burn();
            // The last window must be long enough to have held that time.
            wait_for_a_window(meter);
        });
        assert!(truth >= 1.5);
        assert_close(Some(charged), truth, 0.1);
    });
}

#[test]
fn a_childs_memory_counts() {
    alone(|| {
        let bench = Bench::new();
        let resident = || {
            let summary = start(&bench, bench.dir.path()).finish().unwrap();
            summary.energy.resident_bytes.unwrap() / MIB
        };
        let mut child = Helper::start(bench.dir.path());
        child.ask("start");
        child.ask("finish");
        let before = [resident(), resident()][1];
        child.ask("hold 64 MiB");
        assert_close(Some((resident() - before) as f64), 64.0, 0.1);
    });
}

#[test]
fn a_child_with_a_run_of_its_own_is_left_to_that_run() {
    alone(|| {
        let mut its_own = Value::Null;
        let (charged, summary) = charged_for_children(|_, folder| {
            let mut rank = Helper::start(folder);
            rank.ask("start");
            rank.ask("hold 64 MiB");
            rank.burn();
            rank.ask("wait for a window");
            rank.ask("burn in a child");
            rank.burn();
            its_own = rank.ask("finish")["energy"].take();
        });
        let its_own_j = its_own["components"][0]["joules"].as_f64().unwrap();
        assert!(its_own_j / WATTS_PER_THREAD > 0.8, "{its_own_j}");
        assert!(charged.abs() < 0.15, "{charged}");
        let own_bytes = memory_stats::memory_stats().unwrap().physical_mem as u64;
        assert!(summary.energy.resident_bytes.unwrap() < own_bytes + 8 * MIB);
    });
}

#[test]
fn a_childs_run_that_is_shorter_than_a_window_is_left_to_it_too() {
    alone(|| {
        let (charged, _) = charged_for_children(|_, folder| {
            let mut child = Helper::start(folder);
            child.ask("start");
            child.burn();
            child.burn();
        });
        assert!(charged.abs() < 0.15, "{charged}");
    });
}

#[test]
fn separate_runs_on_one_machine_count_its_energy_once() {
    let folder = tempfile::tempdir().unwrap();
    let zone = folder.path().join("intel-rapl:0");
    fs::create_dir(&zone).unwrap();
    fs::write(zone.join("name"), "package-0\n").unwrap();
    fs::write(zone.join("energy_uj"), "1000000\n").unwrap();
    let mut runs = [(); 3].map(|()| Helper::start(folder.path()));
    for order in ["start", "wait for a window"] {
        runs.iter_mut().for_each(|run| drop(run.ask(order)));
    }
    // Renamed into place, so that no sampler reads half of it.
    fs::write(zone.join("next"), "4000000\n").unwrap();
    fs::rename(zone.join("next"), zone.join("energy_uj")).unwrap();
    let joules = runs.each_mut().map(|run| {
        let cpu = run.ask("finish")["energy"]["components"][0].take();
        assert_eq!(cpu["basis"], "apportioned");
        cpu["joules"].as_f64().unwrap()
    });
    let sum: f64 = joules.iter().sum();
    assert!(0.0 < sum && sum <= 3.0 * 1.05, "{joules:?}");
}

#[test]
fn no_file_of_codecarbons_stops_a_run() {
    let good = "[codecarbon]\ncountry_iso_code = FRA\n";
    let fifo = |path: &Path| assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
    type MakeFile<'a> = &'a dyn Fn(&Path);
    let cases: [(MakeFile<'_>, &str, bool); 6] = [
        (&fifo, "is not a regular file", false),
        (
            &|path| fs::create_dir(path).unwrap(),
            "is not a regular file",
            false,
        ),
        // Permissions would not stop a test that runs as root.
        (
            &|path| std::os::unix::fs::symlink(path, path).unwrap(),
            "cannot be read",
            false,
        ),
        (
            &|path| fs::File::create(path).unwrap().set_len(1 << 30).unwrap(),
            "1 MiB",
            false,
        ),
        (
            &|path| fs::write(path, [0xff, 0, 0x1b, b'\n']).unwrap(),
            "line 1 of",
            false,
        ),
        (
            &|path| fs::write(path, format!("{good}pue = 0.5\n[x")).unwrap(),
            "`key = value`; pue in",
            true,
        ),
    ];
    for (make, cause, has_place) in cases {
        let folder = tempfile::tempdir().unwrap();
        make(&folder.path().join(".codecarbon.config"));
        let mut run = Helper::start(folder.path());
        run.ask("start");
        let summary = run.ask("finish");
        let mut findings = summary["findings"].as_array().unwrap().iter();
        let warning = findings.find(|finding| finding["code"] == "codecarbon-setting");
        let message = warning.unwrap()["message"].as_str().unwrap();
        assert_eq!(message.matches(cause).count(), 1, "{message}");
        assert_eq!(summary["emissions"]["g_per_kwh"] == 41.44, has_place);
        assert_eq!(summary["emissions"]["pue"], 1.0);
    }
}
