//! What a scan finds out about one process, on any operating system.

use candle_meter_record::Nanos;

/// One process, as a scan found it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Process {
    pub(super) pid: u32,
    /// The start time, which distinguishes it from a later process with the same id.
    pub(super) started: u64,
    pub(super) parent: u32,
    pub(super) cpu: Nanos,
    /// The CPU time of the children that it has waited for, and of their children.
    pub(super) reaped_cpu: Nanos,
    pub(super) resident_bytes: u64,
    /// Whether it runs a meter.
    pub(super) is_metered: bool,
}

/// Moves the `candidates` that descend from a process in `tree` to its end, each after its parent.
pub(super) fn move_descendants(tree: &mut Vec<Process>, candidates: &mut Vec<Process>) {
    let mut next = 0;
    while let Some(&parent) = tree.get(next) {
        // Windows keeps the id of a parent that has ended, and may give it to another process.
        let is_child =
            |child: &mut Process| child.parent == parent.pid && child.started >= parent.started;
        tree.extend(candidates.extract_if(.., is_child));
        next += 1;
    }
}
