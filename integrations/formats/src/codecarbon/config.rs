use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use candle_meter_record::read_text;
use configparser::ini::Ini;

const FILE_NAME: &str = ".codecarbon.config";
const SECTION: &str = "codecarbon";
const VARIABLE_PREFIX: &str = "codecarbon_";
const MAX_BYTES: u64 = 1 << 20;

/// codecarbon's settings: the home folder's file, then the working folder's, then the variables,
/// with the last to set a key winning.
///
/// It may hold API keys, so it has no `Debug`.
#[derive(Default)]
pub struct Config(HashMap<String, Value>);

/// One of codecarbon's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// The variable, or the key and its file.
    pub origin: String,
    /// What it is set to.
    pub text: String,
}

/// A file of settings that is there and makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("{} is not an INI file of at most 1 MiB: {cause}", path.display())]
pub struct ConfigError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: String,
}

impl Config {
    /// The settings that codecarbon would see in this process.
    pub fn load() -> Result<Self, ConfigError> {
        let folders = [std::env::home_dir(), std::env::current_dir().ok()];
        Self::read(folders.into_iter().flatten(), std::env::vars_os())
    }

    /// The settings of the files in `folders` and of `variables`, in rising order of rank.
    pub fn read(
        folders: impl IntoIterator<Item = PathBuf>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        for folder in folders {
            config.add_file(&folder.join(FILE_NAME))?;
        }
        for (name, text) in variables {
            let name = name.to_string_lossy();
            if let Some(key) = name.to_lowercase().strip_prefix(VARIABLE_PREFIX) {
                config.set(key, name.to_string(), &text.to_string_lossy());
            }
        }
        Ok(config)
    }

    /// The setting with this key, such as `pue`, unless it is empty.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.text.is_empty())
    }

    /// Like codecarbon, this passes over a file that cannot be read.
    fn add_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let Ok(text) = read_text(path, MAX_BYTES) else {
            return Ok(());
        };
        let refuse = |cause| ConfigError {
            path: path.to_owned(),
            cause,
        };
        let text = text.ok_or_else(|| refuse("it is larger".into()))?;
        // As in Python, only a whole line is a comment, and [DEFAULT] stands behind every section.
        let mut ini = Ini::new();
        ini.set_inline_comment_symbols(Some(&[]));
        let mut sections = ini.read(text).map_err(refuse)?;
        let keys = ["default", SECTION].map(|section| sections.remove(section));
        for (key, text) in keys.into_iter().flatten().flatten() {
            let origin = format!("{key} in {}", path.display());
            self.set(&key, origin, &text.unwrap_or_default());
        }
        Ok(())
    }

    fn set(&mut self, key: &str, origin: String, text: &str) {
        let text = text.trim().trim_matches(['"', '\'']).to_owned();
        self.0.insert(key.to_owned(), Value { origin, text });
    }
}
