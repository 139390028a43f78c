//! Reads the note that a process leaves beside its run file when it may die for lack of memory, and
//! decides whether it did.

use std::path::Path;
use std::time::Duration;

use candle_meter_record::{KillCount, OutOfMemory, Shortage};

/// A process that lives renews its note several times in this time.
const SILENCE: Duration = Duration::from_secs(5);

/// Also returns whether the kernel has killed a process since.
pub(crate) fn read(run_file: &Path) -> Option<(OutOfMemory, bool)> {
    let path = OutOfMemory::file_beside(run_file);
    let note = OutOfMemory::read(&path)?;
    let Shortage::NearLimit { kills, .. } = &note.shortage else {
        return Some((note, false));
    };
    match kills
        .as_ref()
        .zip(KillCount::now())
        .filter(|(then, now)| then.boot == now.boot)
    {
        Some((then, now)) => (now.count > then.count).then_some((note, true)),
        None => {
            let age = path.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            (age > SILENCE).then_some((note, false))
        }
    }
}
