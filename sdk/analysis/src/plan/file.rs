//! Reads the file that `candle-meter plan` writes.

use std::collections::BTreeSet;
use std::path::Path;

use candle_meter_input::{Error, in_file, read_file};
use serde::Deserialize;

/// The format version of a plan's JSON.
pub const FORMAT_VERSION: u32 = 1;
const MAX_MIB: u64 = 16;

/// The blocks whose activations a stored plan keeps. All others are recomputed.
pub fn kept_blocks(path: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Version {
        format_version: u32,
    }
    #[derive(Deserialize)]
    struct Stored {
        keep: Option<BTreeSet<String>>,
    }
    let text = in_file(path, || read_file(path, MAX_MIB))?;
    let Version {
        format_version: found,
    } = in_file(path, || Ok(serde_json::from_str(&text)?))?;
    if found > FORMAT_VERSION {
        let path = path.to_owned();
        return Err(Error::Newer { path, found });
    }
    in_file(path, || {
        let unusable = "it is not a plan for a run, or nothing fitted its cap";
        serde_json::from_str::<Stored>(&text)?
            .keep
            .ok_or(Error::Invalid(unusable.into()))
    })
}
