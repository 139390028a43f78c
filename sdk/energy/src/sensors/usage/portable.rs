//! Finds this process's descendants through sysinfo, on systems without `/proc`. It cannot see
//! processes that have already exited.

use std::fs::{self, File};
use std::path::PathBuf;

use candle_meter_record::Nanos;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::process::{Process, move_descendants};

const MARKER_PREFIX: &str = "candle-meter-process-";

pub(super) struct Scanner {
    system: System,
    /// The folder of the marker files.
    folder: PathBuf,
    /// The file that tells the scanners of ancestor processes that this process is metered.
    marker: Option<PathBuf>,
}

impl Scanner {
    pub(super) fn new() -> Self {
        Self {
            system: System::new(),
            folder: std::env::temp_dir(),
            marker: None,
        }
    }

    /// This process and its descendants, each after its parent.
    pub(super) fn scan(&mut self) -> Vec<Process> {
        let names = ProcessRefreshKind::nothing().without_tasks();
        (self.system).refresh_processes_specifics(ProcessesToUpdate::All, true, names);
        let all = self.system.processes().values().map(describe);
        let (mut tree, mut others): (Vec<_>, _) =
            all.partition(|process| process.pid == std::process::id());
        if self.marker.is_none() {
            self.remove_stale_markers();
        }
        self.marker = tree.first().map(|own| self.marker_of(own));
        // Created on every scan, as another run in this process may have ended and removed it.
        let _ = self.marker.as_ref().map(File::create_new);
        move_descendants(&mut tree, &mut others);

        let pids: Vec<Pid> = tree
            .iter()
            .map(|process| Pid::from_u32(process.pid))
            .collect();
        let with_usage = names.with_cpu().with_memory();
        (self.system).refresh_processes_specifics(
            ProcessesToUpdate::Some(&pids),
            false,
            with_usage,
        );
        let read = |pid| {
            let process = describe(self.system.process(pid)?);
            Some(Process {
                is_metered: self.marker_of(&process).exists(),
                ..process
            })
        };
        pids.into_iter().filter_map(read).collect()
    }

    /// The name includes the start time, so that a killed run's marker never matches a later
    /// process.
    fn marker_of(&self, process: &Process) -> PathBuf {
        let Process { pid, started, .. } = process;
        self.folder.join(format!("{MARKER_PREFIX}{pid}-{started}"))
    }

    /// Removes the markers that killed runs left behind.
    fn remove_stale_markers(&self) {
        let owner = |name: &str| {
            let (pid, _started) = name.strip_prefix(MARKER_PREFIX)?.split_once('-')?;
            pid.parse().ok()
        };
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let pid = entry.file_name().to_str().and_then(owner);
            if pid.is_some_and(|pid| self.system.process(Pid::from_u32(pid)).is_none()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for Scanner {
    fn drop(&mut self) {
        let _ = self.marker.as_ref().map(fs::remove_file);
    }
}

fn describe(process: &sysinfo::Process) -> Process {
    Process {
        pid: process.pid().as_u32(),
        started: process.start_time(),
        parent: process.parent().map_or(0, Pid::as_u32),
        cpu: Nanos(process.accumulated_cpu_time().saturating_mul(1_000_000)),
        resident_bytes: process.memory(),
        ..Process::default()
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_is_found_with_its_time_and_memory_and_no_marker_is_left() {
        let script = "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done; echo; read line";
        let mut child = Command::new("sh")
            .args(["-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let (mut scanner, folder) = (Scanner::new(), tempfile::tempdir().unwrap());
        scanner.folder = folder.path().to_owned();
        let killed = Process {
            pid: u32::MAX,
            ..Process::default()
        };
        File::create(scanner.marker_of(&killed)).unwrap();
        let [own, found] = scanner.scan()[..] else {
            panic!("there is one child");
        };
        assert_eq!((own.pid, found.pid), (std::process::id(), child.id()));
        assert!(found.cpu > Nanos::ZERO && found.resident_bytes > 0);
        assert!(own.is_metered && !found.is_metered);
        drop(scanner);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        child.wait().unwrap();
    }
}
