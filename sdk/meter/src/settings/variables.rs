use std::ffi::OsString;
use std::path::PathBuf;

use crate::Error;

pub(super) const A_SWITCH: &str = "`on` or `off`";

/// The environment. A variable that is empty counts as unset.
pub(super) struct Variables<'a>(pub(super) &'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.0(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        Some(self.path(name)?.to_string_lossy().into_owned())
    }

    /// Replaces `into` if the variable is set.
    pub(super) fn read<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
        into: &mut T,
    ) -> Result<(), Error> {
        if let Some(value) = self.text(name) {
            *into = parse(value.trim()).ok_or_else(|| Error::expected(name, &value, expected))?;
        }
        Ok(())
    }
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "on" | "true" | "yes" | "1" => Some(true),
        "off" | "false" | "no" | "0" => Some(false),
        _ => None,
    }
}
