//! `sweep`, on a simulated GPU whose best cap is known. Its trials are this program, run again on
//! the manual clock.

#![cfg(unix)]

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use candle_meter::Meter;
use candle_meter_record::clock;
use candle_meter_tests::manual_clock;
use serde_json::{Value, json};
use simulated_nvml::{DEMAND, SETTINGS, Settings, Simulator, UNPRIVILEGED, uuid};
use tempfile::TempDir;

use crate::wait_until;

const BEFORE: Settings = Settings {
    limit_mw: 390_000,
    clock_mhz: 0,
};

struct Lab(TempDir, Simulator);

/// In a trial, does its work and ends the process. The card would draw 300 W. It is as fast at 130 W,
/// and five times as slow below that.
fn lab() -> Lab {
    if let Ok(behaviour) = std::env::var("TRIAL") {
        manual_clock::install();
        let meter = Meter::builder("trial").gpus([uuid(0)]).start().unwrap();
        let slowness = if Settings::now().limit_mw < 130_000 {
            5
        } else {
            1
        };
        fs::write("began", "").unwrap();
        match &*behaviour {
            "held" => wait_until(|| !fs::exists("hold").unwrap_or(false)),
            "ramps" => wait_until(|| Settings::now().limit_mw == 300_000),
            _ => {}
        }
        let step = meter.step();
        clock::sleep(Duration::from_millis(500) * slowness);
        drop(step);
        meter.finish().unwrap();
        std::process::exit(i32::from(behaviour == "fails"));
    }
    let lab = Lab(tempfile::tempdir().unwrap(), Simulator::new([]).unwrap());
    fs::write(lab.0.path().join("card"), "390000 0\n").unwrap();
    lab
}

impl Lab {
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
        command
            .current_dir(&self.0)
            .arg("sweep")
            .args(arguments.split(' '));
        command
            .env(SETTINGS, self.0.path().join("card"))
            .env("XDG_STATE_HOME", self.0.path());
        command
            .env("CANDLE_METER_NVML_LIB", self.1.library())
            .env("CANDLE_METER_POWERCAP_DIR", self.0.path())
            // The real processor then adds at most a watt to the figures.
            .env("CANDLE_METER_CPU_TDP", "1");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        if arguments != "--restore" {
            let watts = if arguments.contains("watts=") {
                "{watts}"
            } else {
                "300"
            };
            command.args([
                "--format=json",
                "--",
                "env",
                "TRIAL={how}",
                &format!("{DEMAND}={watts}"),
            ]);
            command
                .arg(std::env::current_exe().unwrap())
                .args(["--exact", std::thread::current().name().unwrap()]);
        }
        command
    }

    fn history(&self) -> Vec<Settings> {
        Settings::history(&self.0.path().join("card"))
    }

    /// The files that say how to put a card back.
    fn state_files(&self) -> usize {
        fs::read_dir(self.0.path().join("candle-meter")).map_or(0, Iterator::count)
    }

    #[track_caller]
    fn assert_put_back(&self) {
        assert_eq!(self.history().pop(), Some(BEFORE));
        assert_eq!(self.state_files(), 0);
    }

    /// A sweep whose trial has begun, and goes on until `release`.
    fn held(&self, arguments: &str) -> Child {
        fs::write(self.0.path().join("hold"), "").unwrap();
        let sweep = self.command(arguments).spawn().unwrap();
        wait_until(|| self.0.path().join("began").exists());
        sweep
    }

    fn release(&self) {
        fs::remove_file(self.0.path().join("hold")).unwrap();
    }
}

#[track_caller]
fn rows(output: &Output) -> Value {
    assert!(output.status.success(), "{}", said(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn said(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn the_best_cap_is_found_and_one_that_never_binds_is_called_so() {
    let lab = lab();
    let arguments =
        "--vary how=works --repeats 2 --change-hardware --power-cap 100,130W,350 --idle 0.02";
    let rows = rows(&lab.command(arguments).output().unwrap());
    let column = |name: &str| json!([rows[0][name], rows[1][name], rows[2][name]]);
    assert_eq!(column("power_cap"), json!([100, 130, 350]));
    assert_eq!(column("duration_s"), json!([2.5, 0.5, 0.5]));
    assert_eq!(column("is_best"), json!([false, true, false]));
    assert_eq!(column("cap_bound"), json!([true, true, false]));
    assert!(
        rows[2]["notes"]
            .as_str()
            .unwrap()
            .contains("the power cap was never reached")
    );
    for (field, watts) in [
        ("train_power_avg_w", 130.0),
        ("idle_pre_power_avg_w", 50.0),
        ("idle_post_power_avg_w", 50.0),
    ] {
        assert!(
            (rows[1][field].as_f64().unwrap() - watts).abs() < 1.1,
            "{}",
            rows[1]
        );
    }
    lab.assert_put_back();
}

#[test]
fn the_range_of_clocks_is_whole_though_the_card_lists_over_128() {
    let arguments = "--vary how=works --change-hardware --clock-lock 100";
    let output = lab().command(arguments).output().unwrap();
    assert!(
        said(&output).contains("210 to 3000 MHz"),
        "{}",
        said(&output)
    );
}

#[test]
fn a_trial_that_fails_is_counted_and_the_others_go_on_under_their_lock_and_ramp() {
    let lab = lab();
    let arguments = "--vary how=fails,ramps --repeats 1 --change-hardware --clock-lock 900 --power-ramp 200..300 --ramp-time 0.05";
    let output = lab.command(arguments).output().unwrap();
    let rows = rows(&output);
    assert_eq!(
        [
            &rows[0]["failed_trials"],
            &rows[0]["energy_j"],
            &rows[1]["is_best"]
        ],
        [&json!(1), &json!(null), &json!(true)]
    );
    assert!(rows[1]["energy_j"].is_number());
    assert!(said(&output).contains("failed, with exit status: 1"));
    for limit_mw in [200_000, 300_000] {
        assert!(lab.history().contains(&Settings {
            limit_mw,
            clock_mhz: 900
        }));
    }
    lab.assert_put_back();

    let output = lab
        .command("--vary how=fails --repeats 1 --change-hardware --power-cap 200")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    lab.assert_put_back();
}

#[test]
fn an_interrupted_sweep_puts_the_card_back_and_goes_on_where_it_stopped() {
    let lab = lab();
    let arguments = "--vary how=held --repeats 1 --change-hardware --power-cap 200,250 --dir kept";
    let sweep = lab.held(arguments);
    assert_ne!(lab.history().pop(), Some(BEFORE));
    assert_eq!(lab.state_files(), 1);
    assert!(said(&lab.command(arguments).output().unwrap()).contains("another sweep is changing"));
    Command::new("kill")
        .args(["-INT", &sweep.id().to_string()])
        .status()
        .unwrap();
    assert!(said(&sweep.wait_with_output().unwrap()).ends_with("interrupted\n"));
    lab.assert_put_back();

    lab.release();
    rows(&lab.command(arguments).output().unwrap());
    let more = lab
        .command(&arguments.replace("--repeats 1", "--repeats 2"))
        .output()
        .unwrap();
    assert!(said(&more).starts_with("2 of 4 trials are done") && rows(&more)[0]["trials"] == 2);
    assert!(
        said(
            &lab.command(&arguments.replace("250", "260"))
                .output()
                .unwrap()
        )
        .contains("another sweep or other files")
    );
}

#[test]
fn after_a_kill_a_restore_or_the_next_sweep_puts_the_card_back() {
    let lab = lab();
    for next in ["--restore", "--vary how=works --repeats 1"] {
        let _ = fs::remove_file(lab.0.path().join("began"));
        let mut sweep =
            lab.held("--vary how=held --change-hardware --power-cap 200 --clock-lock 900");
        sweep.kill().and_then(|()| sweep.wait()).unwrap();
        lab.release();
        assert_eq!(
            lab.history().pop(),
            Some(Settings {
                limit_mw: 200_000,
                clock_mhz: 900
            })
        );
        assert!(said(&lab.command(next).output().unwrap()).contains("restored the settings of"));
        lab.assert_put_back();
    }
}

#[test]
fn nothing_runs_or_changes_without_the_flag_the_permission_or_a_value_in_range() {
    let lab = lab();
    for (arguments, cause) in [
        ("--power-cap 200", "--change-hardware"),
        ("--gpu 1", "must be one GPU's UUID"),
        (
            "--change-hardware --power-cap 200,450",
            "450 W is outside this GPU's range, which is 100 to 400 W",
        ),
        ("--change-hardware --clock-lock 5000", "210 to 3000 MHz"),
        (
            "--change-hardware --power-cap 200",
            "no permission to set the power limit",
        ),
    ] {
        let output = lab
            .command(&format!("--vary how=works {arguments}"))
            .env(UNPRIVILEGED, "1")
            .output()
            .unwrap();
        assert!(
            output.status.code() == Some(2) && said(&output).contains(cause),
            "{}",
            said(&output)
        );
    }
    assert!(lab.history() == [BEFORE] && !lab.0.path().join("began").exists());
    lab.assert_put_back();
}

#[test]
fn a_sweep_keeps_to_one_card_that_the_job_may_use() {
    let lab = lab();
    let on = |card| {
        lab.command(&format!(
            "--vary how=works --repeats 1 --dir kept --gpu {}",
            uuid(card)
        ))
    };
    let among = |visible: &str| on(0).env("CUDA_VISIBLE_DEVICES", visible).output().unwrap();
    for visible in [&uuid(1), "1", "1,2,", "-1"] {
        let hidden = among(visible);
        assert!(said(&hidden).contains("allows only"), "{}", said(&hidden));
    }
    for visible in [&uuid(0), "1, 0"] {
        assert!(among(visible).status.success());
    }
    assert!(said(&on(1).output().unwrap()).contains("on another GPU"));
}

#[test]
fn caps_are_not_compared_on_a_gpu_that_the_trials_leave_idle() {
    let lab = lab();
    let arguments =
        "--vary how=works --vary watts=50 --repeats 1 --change-hardware --power-cap 200,300";
    let output = lab.command(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(said(&output).contains("GPU idle"), "{}", said(&output));
    lab.assert_put_back();
}

#[test]
fn a_finished_sweep_is_judged_again_from_all_its_trials() {
    for repeats in [2, 5] {
        let folder = tempfile::tempdir().unwrap();
        crate::store(folder.path(), "run", crate::JOULES);
        let trials = |options: &[&str]| {
            let command = [
                "--dir=kept",
                "--format=json",
                "--",
                "sh",
                "-c",
                r#"cp -r run "$CANDLE_METER_DIR""#,
            ];
            let rows = crate::run(folder.path(), "sweep", &[options, &command].concat());
            rows.unwrap().parse::<Value>().unwrap()[0]["trials"].clone()
        };
        assert_eq!(trials(&["--repeats", &repeats.to_string()]), repeats);
        assert_eq!(trials(&["--slowdown", "10%"]), repeats);
        assert_eq!(trials(&["--repeats", "1"]), repeats);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_trial_and_its_children_die_with_a_sweep_that_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let script = "echo HF_TOKEN=s3cret; sleep 600 & echo $$ $! >ids.new; mv ids.new ids; wait";
    let mut sweep = Command::new(env!("CARGO_BIN_EXE_candle-meter"));
    sweep.current_dir(&folder).stderr(Stdio::null());
    let mut sweep = sweep
        .args(["sweep", "--", "sh", "-c", script])
        .spawn()
        .unwrap();
    wait_until(|| folder.path().join("ids").exists());
    let log = folder
        .path()
        .join("meter-sweeps/001/setting-1-trial-1/output.txt");
    wait_until(|| fs::read_to_string(&log).unwrap() == "HF_TOKEN=***\n");
    sweep.kill().and_then(|()| sweep.wait()).unwrap();
    for id in fs::read_to_string(folder.path().join("ids"))
        .unwrap()
        .split_whitespace()
    {
        let state = || fs::read_to_string(format!("/proc/{id}/stat")).ok();
        wait_until(|| state().is_none_or(|state| state.contains(") Z")));
    }
}
