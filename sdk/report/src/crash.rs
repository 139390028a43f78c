//! Reads the note that a process leaves beside its run file when it may die for lack of memory, and
//! decides whether it did.

use std::path::Path;
use std::time::Duration;

use candle_meter_record::{KillCount, OutOfMemory, Shortage};

/// A process that lives renews its note several times in this time.
const SILENCE: Duration = Duration::from_secs(5);
/// The kernel's count includes other processes. So a kill is taken for this one's only if it needed
/// this share of its limit.
const AT_LIMIT: f64 = 0.9;

/// Also returns whether the process was at its limit, and the kernel has killed one since.
pub(crate) fn read(run_file: &Path) -> Option<(OutOfMemory, bool)> {
    let path = OutOfMemory::file_beside(run_file);
    let note = OutOfMemory::read(&path)?;
    let Shortage::NearLimit {
        resident_bytes,
        limit_bytes,
        kills,
    } = &note.shortage
    else {
        return Some((note, false));
    };
    let needed_bytes = note.allocated_bytes.unwrap_or(0).max(*resident_bytes);
    let was_at_limit = needed_bytes as f64 >= AT_LIMIT * *limit_bytes as f64;
    match kills
        .as_ref()
        .zip(KillCount::now())
        .filter(|(then, now)| then.boot == now.boot)
    {
        Some((then, now)) => (now.count > then.count).then_some((note, was_at_limit)),
        None => {
            let age = path.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            (age > SILENCE && was_at_limit).then_some((note, false))
        }
    }
}
