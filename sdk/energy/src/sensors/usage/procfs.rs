//! Finds this process's descendants in Linux's `/proc`.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;

use candle_meter_record::Nanos;
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::process::{Process, move_descendants};
use crate::sensors::host::TICKS_PER_SECOND;
use crate::sensors::locks::{self, Registration};

/// The kernel's flag for a process that was forked and has not called `exec`.
const PF_FORKNOEXEC: u64 = 0x40;
/// Finding a process's shared memory walks its page tables, so a scan covers this much on average.
const WALKED_BYTES_PER_SCAN: u64 = 32 << 20;
/// Between scans, at most this many of the newest process ids are checked at a time.
const MAX_NEW_IDS: u32 = 256;

pub(super) struct Scanner {
    /// A lock on this process's `stat` file, which tells its ancestors' scanners that it is
    /// metered.
    _registration: Option<Registration>,
    page_bytes: u64,
    /// This process and its descendants, as of the last scan.
    tree: Vec<Process>,
    /// The id and inode of every other process, so that it is not read again. A reused id has a new
    /// inode.
    unrelated: HashSet<(u32, u64)>,
    /// A cache, by process id and start time.
    shared: HashMap<(u32, u64), SharedMemory>,
    scans: u64,
    /// The newest process id at the last check.
    last_id: u32,
    /// The descendants that have appeared since the last scan.
    new: Vec<Process>,
}

/// The part of a process's resident memory that is counted for other processes.
#[derive(Clone, Copy)]
struct SharedMemory {
    bytes: u64,
    is_fork: bool,
    valid_until_scan: u64,
}

impl Scanner {
    pub(super) fn new() -> Self {
        Self {
            _registration: Registration::new(Path::new("/proc/self/stat"), locks::process_key()),
            page_bytes: rustix::param::page_size() as u64,
            tree: Vec::new(),
            unrelated: HashSet::new(),
            shared: HashMap::new(),
            scans: 0,
            last_id: 0,
            new: Vec::new(),
        }
    }

    /// This process and its descendants, each read after its parent.
    pub(super) fn scan(&mut self) -> Vec<Process> {
        self.last_id = last_id().unwrap_or(self.last_id);
        if self.tree.is_empty() {
            self.tree.extend(self.read("self").map(|(own, _)| own));
        }
        if self.may_have_descendants() {
            self.discover();
        }
        self.new.clear();
        let reread = |known: &Process| {
            self.read(known.pid)
                .filter(|(now, _)| now.started == known.started)
        };
        let scan: Vec<_> = self.tree.iter().filter_map(reread).collect();
        let is_this_process = |(first, _): &(Process, bool)| first.pid == self.tree[0].pid;
        if !scan.first().is_some_and(is_this_process) {
            return Vec::new();
        }
        self.tree = scan.iter().map(|&(process, _)| process).collect();
        self.without_shared_memory(scan)
    }

    /// The descendants since the last scan, found without listing `/proc`. Some may be threads.
    pub(super) fn new_processes(&mut self) -> &[Process] {
        let Some(last) = self.may_have_descendants().then(last_id).flatten() else {
            return &[];
        };
        let first = (self.last_id + 1).max(last.saturating_sub(MAX_NEW_IDS));
        self.last_id = last;
        let waiting = std::mem::take(&mut self.new);
        let pids = waiting.iter().map(|process| process.pid);
        for pid in pids.chain(first..=last) {
            let is_descendant = |process: &Process| {
                let mut parents = self.tree.iter().chain(&self.new);
                parents.any(|parent| parent.pid == process.parent)
            };
            let found = self.read(pid).map(|(process, _)| process);
            let found = found.filter(is_descendant);
            self.new.extend(found);
        }
        &self.new
    }

    /// A cheap check that lets a process without children skip the scan of `/proc`. It reaps
    /// nothing.
    fn may_have_descendants(&self) -> bool {
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.tree.len() > 1 || waitid(WaitId::All, flags).err() != Some(Errno::CHILD)
    }

    /// Lists `/proc`, and adds new descendants to the tree.
    fn discover(&mut self) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let listed: HashSet<(u32, u64)> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
            .collect();
        let tree: HashSet<u32> = self.tree.iter().map(|process| process.pid).collect();
        let mut candidates: Vec<Process> = (listed.difference(&self.unrelated))
            .filter(|(pid, _)| !tree.contains(pid))
            .filter_map(|(pid, _)| Some(self.read(pid)?.0))
            .collect();
        move_descendants(&mut self.tree, &mut candidates);
        let rest: HashSet<u32> = candidates.iter().map(|process| process.pid).collect();
        let is_unrelated = |id: &(u32, u64)| self.unrelated.contains(id) || rest.contains(&id.0);
        self.unrelated = listed.into_iter().filter(is_unrelated).collect();
    }

    /// Reads a process's `stat` file. Also returns whether it is a fork that has not called `exec`.
    fn read(&self, pid: impl Display) -> Option<(Process, bool)> {
        let mut file = File::open(format!("/proc/{pid}/stat")).ok()?;
        let mut line = [0; 1024];
        let length = file.read(&mut line).ok()?;
        let (mut process, is_fork) =
            parse(&String::from_utf8_lossy(&line[..length]), self.page_bytes)?;
        process.is_metered = locks::is_registered(&file);
        Some((process, is_fork))
    }

    /// Subtracts shared pages, so that they count once. Forked workers share most of their memory.
    fn without_shared_memory(&mut self, mut scan: Vec<(Process, bool)>) -> Vec<Process> {
        self.scans += 1;
        let descendants = &mut scan[1..];
        let all_bytes: u64 = descendants
            .iter()
            .map(|(process, _)| process.resident_bytes)
            .sum();
        let before = std::mem::take(&mut self.shared);
        let mut own_program = HashSet::from([self.tree[0].pid]);
        for (process, is_fork) in descendants {
            let is_own_fork = *is_fork && own_program.contains(&process.parent);
            own_program.extend(is_own_fork.then_some(process.pid));
            let id = (process.pid, process.started);
            let is_valid = |known: &SharedMemory| {
                known.is_fork == *is_fork && self.scans <= known.valid_until_scan
            };
            let shared = before.get(&id).copied().filter(is_valid);
            let shared = shared.unwrap_or_else(|| SharedMemory {
                bytes: (fs::read_to_string(format!("/proc/{}/smaps_rollup", process.pid)))
                    .map_or(0, |rollup| shared_bytes(&rollup, is_own_fork)),
                is_fork: *is_fork,
                valid_until_scan: self.scans + all_bytes / WALKED_BYTES_PER_SCAN,
            });
            process.resident_bytes = process.resident_bytes.saturating_sub(shared.bytes);
            self.shared.insert(id, shared);
        }
        scan.into_iter().map(|(process, _)| process).collect()
    }
}

/// Parses a `stat` file. The field numbers are those of proc_pid_stat(5).
fn parse(line: &str, page_bytes: u64) -> Option<(Process, bool)> {
    // The name between the brackets may hold anything.
    let (pid, rest) = (line.split_once(' ')?.0, line.rsplit_once(") ")?.1);
    let fields: Vec<&str> = rest.split(' ').take(22).collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let time = |user, system| {
        let ticks = field(user)? + field(system)?;
        Some(Nanos(ticks * (1_000_000_000 / TICKS_PER_SECOND)))
    };
    let process = Process {
        pid: pid.parse().ok()?,
        started: field(22)?,
        parent: field(4)?.try_into().ok()?,
        cpu: time(14, 15)?,
        reaped_cpu: time(16, 17)?,
        resident_bytes: field(24)? * page_bytes,
        is_metered: false,
    };
    // A process in state X is being reaped, and its time may already be counted in its parent's.
    (fields[0] != "X").then_some((process, field(9)? & PF_FORKNOEXEC != 0))
}

/// How much of a descendant's resident memory to leave out. This process's memory counts in full,
/// so a fork of it adds only its private pages. Any other process adds its proportional set size.
fn shared_bytes(rollup: &str, is_own_fork: bool) -> u64 {
    let kib = |key: &str| {
        let line = rollup.lines().find_map(|line| line.strip_prefix(key));
        line.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok())
            .unwrap_or(0)
    };
    1024 * match is_own_fork {
        true => kib("Shared_Clean:") + kib("Shared_Dirty:"),
        false => kib("Rss:").saturating_sub(kib("Pss:")),
    }
}

/// The id of the newest process or thread.
fn last_id() -> Option<u32> {
    let line = fs::read_to_string("/proc/loadavg").ok()?;
    line.split_whitespace().nth(4)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_and_spaces_moves_no_field() {
        let line =
            "42 (a) S 1 (b) R 7 42 8 0 -1 4194368 99 0 0 0 150 50 30 4 20 0 1 0 4120 313 397 1";
        let (process, is_fork) = parse(line, 4096).unwrap();
        assert_eq!(
            (process.pid, process.parent, process.started),
            (42, 7, 4120)
        );
        assert_eq!(process.cpu, Nanos(2_000_000_000));
        assert_eq!(process.reaped_cpu, Nanos(340_000_000));
        assert_eq!((process.resident_bytes, is_fork), (397 * 4096, true));
        assert!(parse(&line.replace(") R", ") X"), 4096).is_none());
    }

    #[test]
    fn a_page_that_processes_share_counts_once() {
        // 100 KiB of its own, and 900 that three processes have.
        let rollup = "Rss:  1000 kB\nPss:  400 kB\nPss_Dirty:  1 kB\nShared_Clean:  300 kB\n\
                      Shared_Dirty:  600 kB\nPrivate_Dirty:  100 kB\n";
        let shared = [true, false].map(|is_own_fork| shared_bytes(rollup, is_own_fork));
        assert_eq!(shared, [900 << 10, 600 << 10]);
    }
}
