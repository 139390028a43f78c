//! The envelope of a saved predictor: its format name, its version, and safe concurrent updates.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use candle_meter_input::{Error, in_file, invalid, read_file, require};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::locked_file::LockedFile;

const FORMAT: &str = "candle-meter predictor";
const FORMAT_VERSION: u32 = 1;
const MAX_MIB: u64 = 256;
/// How long a save waits for other processes. The end of a run allows 30 s for all of the meter's
/// remaining work.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Envelope<Content> {
    format: String,
    format_version: u32,
    content: Content,
}

/// Whether there is no file yet. Any other failure is for [`read`] to report.
pub fn is_missing(path: &Path) -> bool {
    matches!(path.metadata(), Err(error) if error.kind() == ErrorKind::NotFound)
}

/// Reads the file's content, after checking its format and version.
pub fn read<Content: DeserializeOwned>(path: &Path) -> Result<Content, Error> {
    let text = in_file(path, || read_file(path, MAX_MIB))?;
    let wrong_format = format!("{} is not a saved predictor", path.display());
    let header: Envelope<IgnoredAny> = serde_json::from_str(&text)
        .map_err(|error| invalid!("{wrong_format}, or is damaged: {error}"))?;
    require!(header.format == FORMAT, "{wrong_format}");
    if header.format_version > FORMAT_VERSION {
        return Err(Error::Newer {
            path: path.into(),
            found: header.format_version,
        });
    }
    in_file(path, || {
        Ok(serde_json::from_str::<Envelope<Content>>(&text)?.content)
    })
}

/// Applies `change` to the file as it is now, since other processes may have saved to it meanwhile.
/// A file of any other kind is left alone.
pub fn update<Content>(path: &Path, change: impl FnOnce(&mut Content)) -> Result<(), Error>
where
    Content: Default + Serialize + DeserializeOwned,
{
    let file = in_file(path, || LockedFile::acquire(path, LOCK_TIMEOUT))?;
    let mut content = match is_missing(path) {
        true => Content::default(),
        false => read(path)?,
    };
    change(&mut content);
    let envelope = Envelope {
        format: FORMAT.to_owned(),
        format_version: FORMAT_VERSION,
        content,
    };
    in_file(path, || file.replace(&envelope))
}
