//! Reads settings from environment variables, for the meter and for the program.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

/// A setting with a value that it cannot take.
#[derive(Debug, thiserror::Error)]
#[error("{setting} is {value:?}, but {problem}")]
pub struct SettingError {
    /// The method, the variable or the key.
    pub setting: String,
    /// What it was given.
    pub value: String,
    /// What is wrong with that.
    pub problem: String,
}

impl SettingError {
    /// `expected` completes the words "must be".
    pub fn expected(setting: &str, value: impl Display, expected: &str) -> Self {
        Self {
            setting: setting.to_owned(),
            value: value.to_string(),
            problem: format!("must be {expected}"),
        }
    }
}

/// The environment, or a test's replacement for it. An empty variable counts as unset.
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    /// Those of this process.
    pub const PROCESS: Self = Self(&|name| std::env::var_os(name));

    /// A variable as a path.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.0(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    /// A variable as text.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.path(name)?.to_string_lossy().into_owned())
    }

    /// Replaces `into` if the variable is set.
    pub fn read<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
        into: &mut T,
    ) -> Result<(), SettingError> {
        if let Some(value) = self.text(name) {
            let refusal = || SettingError::expected(name, &value, expected);
            *into = parse(value.trim()).ok_or_else(refusal)?;
        }
        Ok(())
    }

    /// The same for `on` or `off`.
    pub fn switch(&self, name: &str, into: &mut bool) -> Result<(), SettingError> {
        let parse = |text: &str| match &*text.to_lowercase() {
            "on" | "true" | "yes" | "1" => Some(true),
            "off" | "false" | "no" | "0" => Some(false),
            _ => None,
        };
        self.read(name, "`on` or `off`", parse, into)
    }
}
