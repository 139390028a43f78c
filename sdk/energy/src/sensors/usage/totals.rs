//! Adds up the descendants' CPU time and memory from scan to scan.
//!
//! When a process is reaped, the kernel adds all its CPU time to its parent's. Only the part that
//! no earlier scan has seen is then counted.

use std::collections::HashMap;

use candle_meter_record::Nanos;

use super::process::Process;

#[derive(Default)]
pub(super) struct DescendantTotals {
    tracked: HashMap<u32, TrackedProcess>,
    cpu: Nanos,
    resident_bytes: u64,
}

struct TrackedProcess {
    process: Process,
    /// Whether it or an ancestor below this process runs a meter.
    has_own_run: bool,
    /// Time of ended children that has not appeared in `reaped_cpu` yet. A scan is not atomic, so
    /// it may appear one scan late. It never appears if the parent ignores `SIGCHLD`.
    pending: EndedChildren,
}

/// The children of one process that have ended.
#[derive(Clone, Copy, Default)]
struct EndedChildren {
    /// Their CPU time when they were last scanned.
    seen: Nanos,
    /// Whether one of them ran a meter, which has then counted the remaining time.
    had_own_run: bool,
}

impl DescendantTotals {
    /// The descendants' CPU time since the first scan. It never decreases.
    pub(super) fn cpu(&self) -> Nanos {
        self.cpu
    }

    /// The descendants' resident memory at the last scan.
    pub(super) fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    /// Records descendants that started after the last scan, and which of them are metered.
    #[cfg(any(test, target_os = "linux"))]
    pub(super) fn add_new(&mut self, processes: &[Process]) {
        for &process in processes {
            let tracked = self.tracked.entry(process.pid).or_insert(TrackedProcess {
                process: Process {
                    cpu: Nanos::ZERO,
                    reaped_cpu: Nanos::ZERO,
                    ..process
                },
                has_own_run: false,
                pending: EndedChildren::default(),
            });
            tracked.has_own_run |= process.is_metered;
            tracked.process.is_metered |= process.is_metered;
        }
    }

    /// Adds a scan to the totals. It lists this process first and each parent before its children,
    /// in the order in which they were read. A scan that failed is empty.
    pub(super) fn update(&mut self, scan: Vec<Process>) {
        let Some(root) = scan.first().map(|root| root.pid) else {
            return;
        };
        let before = std::mem::take(&mut self.tracked);
        let live: HashMap<_, _> = scan.iter().map(|now| (now.pid, now.started)).collect();
        let is_live = |process: &Process| live.get(&process.pid) == Some(&process.started);
        let live_ancestor = |process: &Process| {
            let parent = |child: &Process| Some(before.get(&child.parent)?.process);
            let ancestors = std::iter::successors(parent(process), parent);
            let found = ancestors.take(before.len()).find(is_live);
            found.map_or(root, |ancestor| ancestor.pid)
        };
        let mut ended = HashMap::<u32, EndedChildren>::new();
        for exited in before.values().filter(|tracked| !is_live(&tracked.process)) {
            let sum = ended.entry(live_ancestor(&exited.process)).or_default();
            sum.seen += exited.process.cpu + exited.process.reaped_cpu + exited.pending.seen;
            sum.had_own_run |= exited.has_own_run || exited.pending.had_own_run;
        }

        self.resident_bytes = 0;
        for mut process in scan {
            let earlier = before.get(&process.pid);
            let earlier = earlier.filter(|tracked| is_live(&tracked.process));
            let (previous, pending) = earlier.map_or_else(Default::default, |tracked| {
                (tracked.process, tracked.pending)
            });
            let is_root = process.pid == root;
            if !is_root && !live.contains_key(&process.parent) {
                // An orphan stays with the run that it belonged to.
                process.parent = live_ancestor(&previous);
            }
            let parent = self.tracked.get(&process.parent);
            // A run that has ended since the last scan has counted a part of that time.
            let is_metered = process.is_metered || previous.is_metered;
            let has_own_run =
                !is_root && (is_metered || parent.is_some_and(|parent| parent.has_own_run));

            let ended = ended.remove(&process.pid).unwrap_or_default();
            let reaped = process.reaped_cpu - previous.reaped_cpu;
            if !has_own_run && !before.is_empty() {
                if !is_root {
                    self.cpu += process.cpu - previous.cpu;
                }
                if !ended.had_own_run && !pending.had_own_run {
                    self.cpu += reaped - pending.seen - ended.seen;
                }
            }
            if !has_own_run && !is_root {
                self.resident_bytes += process.resident_bytes;
            }
            let arrived = reaped - pending.seen;
            let pending = match arrived > Nanos::ZERO && arrived >= ended.seen {
                true => EndedChildren::default(),
                false => EndedChildren {
                    seen: ended.seen - arrived,
                    ..ended
                },
            };
            let tracked = TrackedProcess {
                process,
                has_own_run,
                pending,
            };
            self.tracked.insert(process.pid, tracked);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const METERED: u32 = 50;

    /// A process as its id, its parent's, its own time and what it has reaped.
    type Row = (u32, u32, u64, u64);

    /// Process 1 and those from `METERED` up run a meter. Each holds 10 bytes.
    fn processes(rows: &[Row]) -> Vec<Process> {
        let process = |&(pid, parent, cpu, reaped): &Row| Process {
            pid,
            started: 0,
            parent,
            cpu: Nanos(cpu),
            reaped_cpu: Nanos(reaped),
            resident_bytes: 10,
            is_metered: pid == 1 || pid >= METERED,
        };
        rows.iter().map(process).collect()
    }

    /// The time so far, after each scan.
    fn cpu_after_each(scans: &[&[Row]]) -> Vec<u64> {
        let mut totals = DescendantTotals::default();
        let total = |rows: &&[Row]| {
            totals.update(processes(rows));
            totals.cpu().0
        };
        scans.iter().map(total).collect()
    }

    #[test]
    fn live_and_reaped_time_counts_once_from_the_first_scan() {
        let scans: [&[Row]; 6] = [
            &[(1, 0, 900, 500), (2, 1, 70, 0)],
            &[(1, 0, 950, 500), (2, 1, 80, 0), (3, 2, 25, 0)],
            &[],
            // 3 used 5 more, and another child of 2 lived for 7 between the scans.
            &[(1, 0, 990, 500), (2, 1, 80, 37), (4, 2, 3, 0)],
            // 4 and 2 used 1 more each.
            &[(1, 0, 990, 622)],
            &[(1, 0, 990, 630)],
        ];
        assert_eq!(cpu_after_each(&scans), [0, 35, 35, 50, 52, 60]);
    }

    #[test]
    fn a_child_that_is_reaped_during_a_scan_counts_once() {
        let scans: [&[Row]; 4] = [
            &[(1, 0, 0, 0)],
            &[(1, 0, 0, 0), (2, 1, 40, 0)],
            &[(1, 0, 0, 0)],
            &[(1, 0, 0, 45)],
        ];
        assert_eq!(cpu_after_each(&scans), [0, 40, 40, 45]);
    }

    #[test]
    fn a_child_that_nobody_reaps_and_an_orphan_keep_their_time() {
        let scans: [&[Row]; 5] = [
            &[(1, 0, 0, 0)],
            &[(1, 0, 0, 0), (2, 1, 40, 0), (3, 2, 5, 0)],
            &[(1, 0, 0, 0), (3, 9, 8, 0)],
            &[(1, 0, 0, 0), (3, 9, 9, 0)],
            &[(1, 0, 0, 6), (3, 9, 9, 0)],
        ];
        assert_eq!(cpu_after_each(&scans), [0, 45, 48, 49, 55]);
    }

    #[test]
    fn a_reused_id_is_another_process() {
        let mut totals = DescendantTotals::default();
        totals.update(processes(&[(1, 0, 0, 0), (2, 1, 40, 0)]));
        let mut scan = processes(&[(1, 0, 0, 42), (2, 1, 5, 0)]);
        scan[1].started = 1;
        totals.update(scan);
        assert_eq!(totals.cpu(), Nanos(7));
    }

    #[test]
    fn a_metered_descendant_and_its_children_are_left_to_its_own_run() {
        let with_rank: &[Row] = &[(1, 0, 0, 0), (2, 1, 4, 0), (50, 2, 60, 5), (3, 50, 20, 0)];
        let scans: [&[Row]; 4] = [
            &[(1, 0, 0, 0)],
            with_rank,
            &[(1, 0, 0, 0), (2, 1, 6, 130)],
            &[(1, 0, 0, 139)],
        ];
        assert_eq!(cpu_after_each(&scans), [0, 4, 6, 9]);

        let mut totals = DescendantTotals::default();
        totals.update(processes(with_rank));
        assert_eq!(totals.resident_bytes(), 10);
    }

    #[test]
    fn a_run_that_begins_and_ends_between_scans_is_left_out_too() {
        let after = |child| {
            let mut totals = DescendantTotals::default();
            totals.update(processes(&[(1, 0, 0, 0)]));
            totals.add_new(&processes(&[(child, 1, 10, 0)]));
            totals.update(processes(&[(1, 0, 0, 30)]));
            totals.cpu().0
        };
        assert_eq!([2, METERED].map(after), [30, 0]);
    }
}
