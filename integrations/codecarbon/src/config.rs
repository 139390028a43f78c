//! Reads codecarbon's settings from its `.codecarbon.config` files and `CODECARBON_*` variables, so
//! that the meter can use the same ones.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use candle_meter_input::read_text;

const FILE_NAME: &str = ".codecarbon.config";
const SECTION: &str = "codecarbon";
/// As in Python's `configparser`, this section gives the defaults of every other.
const DEFAULT_SECTION: &str = "default";
const VARIABLE_PREFIX: &str = "codecarbon_";
const MAX_BYTES: u64 = 1 << 20;

/// codecarbon's settings: the home folder's file, then the working folder's, then the variables,
/// with the last to set a key winning. What cannot be read is skipped, and listed in
/// [`problems`](Self::problems).
///
/// It may hold API keys, so it has no `Debug`, and no problem quotes a line.
#[derive(Default)]
pub struct Config {
    /// Every key and value that was read, in ascending order of precedence.
    values: Vec<(String, Value)>,
    problems: Vec<String>,
}

/// One of codecarbon's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// The variable, or the key and its file.
    pub origin: String,
    /// What it is set to.
    pub text: String,
}

impl Config {
    /// The settings that codecarbon would see in this process.
    pub fn load() -> Self {
        let folders = [std::env::home_dir(), std::env::current_dir().ok()];
        let mut folders: Vec<_> = folders.into_iter().flatten().collect();
        folders.dedup();
        Self::read(folders, std::env::vars_os())
    }

    /// Reads the files in `folders` and then `variables`, in ascending order of precedence.
    pub fn read(
        folders: impl IntoIterator<Item = PathBuf>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Self {
        let mut config = Self::default();
        for path in folders.into_iter().map(|folder| folder.join(FILE_NAME)) {
            match read_file(&path) {
                Ok(text) => config.add_file(&path, &text),
                Err(cause) => config.problems.push(format!("{} {cause}", path.display())),
            }
        }
        for (name, text) in variables {
            let name = name.to_string_lossy();
            if let Some(key) = name.to_lowercase().strip_prefix(VARIABLE_PREFIX) {
                config.set(key, name.to_string(), &text.to_string_lossy());
            }
        }
        config
    }

    /// The values of a key such as `pue`, highest precedence first. An empty value unsets those
    /// below it.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &Value> {
        let all = self.values.iter().rev();
        let values = all.filter_map(move |(known, value)| (known == key).then_some(value));
        values.take_while(|value| !value.text.is_empty())
    }

    /// The files and lines that were skipped, each with its cause.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// Parses one file. An INI library would reject the whole file for one invalid line.
    fn add_file(&mut self, path: &Path, text: &str) {
        let (mut defaults, mut own) = (HashMap::<_, String>::new(), HashMap::new());
        let (mut section, mut wrong_lines) = (DEFAULT_SECTION.to_owned(), Vec::new());
        let lines = text.lines().flat_map(|line| line.split('\r'));
        let mut last_key = String::new();
        for (number, line) in (1..).zip(lines) {
            let (is_indented, line) = (line.starts_with([' ', '\t']), line.trim());
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            if let Some(header) = line.strip_prefix('[') {
                let closed = header.split_once(']').map(|(name, _)| name);
                wrong_lines.extend(closed.is_none().then_some(number));
                section = closed.unwrap_or(header).trim().to_lowercase();
                last_key.clear();
                continue;
            }
            let keys = match &*section {
                SECTION => &mut own,
                DEFAULT_SECTION => &mut defaults,
                _ => continue,
            };
            match (line.split_once(['=', ':']), keys.get_mut(&last_key)) {
                (Some((key, value)), _) if !key.is_empty() => {
                    last_key = key.trim().to_lowercase();
                    keys.insert(last_key.clone(), value.to_owned());
                }
                // As in Python, a value may continue on indented lines.
                (_, Some(value)) if is_indented => value.extend([" ", line]),
                _ => wrong_lines.push(number),
            }
        }
        for (key, value) in defaults.into_iter().chain(own) {
            self.set(&key, format!("{key} in {}", path.display()), &value);
        }
        if let Some((first, others)) = wrong_lines.split_first() {
            let more = match others.len() {
                0 => String::new(),
                count => format!(", and so are {count} more"),
            };
            self.problems.push(format!(
                "line {first} of {} is neither `[section]` nor `key = value`{more}",
                path.display()
            ));
        }
    }

    fn set(&mut self, key: &str, origin: String, text: &str) {
        let text = text.trim().trim_matches(['"', '\'']).to_owned();
        self.values.push((key.to_owned(), Value { origin, text }));
    }
}

/// A missing file reads as empty. An error is worded to follow the file's name.
fn read_file(path: &Path) -> Result<String, String> {
    if path.symlink_metadata().is_err() {
        return Ok(String::new());
    }
    let unreadable = |error| format!("cannot be read: {error}");
    // Opening a FIFO would wait for a writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err("is not a regular file".to_owned());
    }
    let text = read_text(path, MAX_BYTES).map_err(unreadable)?;
    text.ok_or_else(|| "is over the limit of 1 MiB".to_owned())
}
