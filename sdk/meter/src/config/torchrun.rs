//! Tells the attempts of a torchrun job apart.
//!
//! Each machine has an agent, which counts only the restarts that its own ranks have caused. Just
//! before it starts a rank, it makes a folder `<its own>/attempt_<count>/<local rank>` for an error
//! file.

use std::path::{Path, PathBuf};

use candle_meter_input::Variables;
use candle_meter_record::Restart;

const RESTART_COUNT: &str = "TORCHELASTIC_RESTART_COUNT";

/// Values that all ranks share in this attempt only. There are none unless the job has a single
/// agent.
pub(super) fn attempt_keys(variables: &Variables<'_>) -> Vec<String> {
    if variables.text("GROUP_WORLD_SIZE").as_deref() != Some("1") {
        return Vec::new();
    }
    let folder = rank_folder(variables).and_then(|own| Some(own.parent()?.display().to_string()));
    folder
        .into_iter()
        .chain(variables.text(RESTART_COUNT))
        .collect()
}

/// The restart's time is taken from the folder, so it does not depend on how long a script takes to
/// start the program.
pub(super) fn restart(variables: &Variables<'_>) -> Option<Restart> {
    let count = variables.text(RESTART_COUNT)?.parse().ok();
    Some(Restart {
        count: count.filter(|&count| count > 0)?,
        at: rank_folder(variables)?.metadata().ok()?.modified().ok()?,
    })
}

fn rank_folder(variables: &Variables<'_>) -> Option<PathBuf> {
    let file = variables.text("TORCHELASTIC_ERROR_FILE")?;
    Path::new(&file).parent().map(Path::to_owned)
}
