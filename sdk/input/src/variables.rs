//! Reads settings from environment variables, for the meter and for the program.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

/// A setting that has an invalid value.
#[derive(Debug, thiserror::Error)]
#[error("{setting} is {value:?}, but {problem}")]
pub struct SettingError {
    /// The builder method, environment variable or key.
    pub setting: String,
    /// The value that it was given.
    pub value: String,
    /// What is wrong with the value.
    pub problem: String,
}

impl SettingError {
    /// An error that says that the setting "must be `expected`".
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
    /// The environment of this process.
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

    /// If the variable is set, parses it into `into`. `expected` describes the valid values.
    pub fn read<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
        into: &mut T,
    ) -> Result<(), SettingError> {
        if let Some(value) = self.text(name) {
            let error = || SettingError::expected(name, &value, expected);
            *into = parse(value.trim()).ok_or_else(error)?;
        }
        Ok(())
    }

    /// Like [`read`](Self::read), for `on` or `off`.
    pub fn switch(&self, name: &str, into: &mut bool) -> Result<(), SettingError> {
        let parse = |text: &str| match &*text.to_lowercase() {
            "on" | "true" | "yes" | "1" => Some(true),
            "off" | "false" | "no" | "0" => Some(false),
            _ => None,
        };
        self.read(name, "`on` or `off`", parse, into)
    }
}
