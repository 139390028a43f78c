//! Reads `OTEL_*` variables as the specification says: an empty one is unset, and a wrong one is
//! reported and then ignored.

use std::time::Duration;

use percent_encoding::percent_decode_str;

/// A variable that could not be used. Its value is never shown, as it may hold a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable} {problem}, {}", if *is_fatal { "so nothing is sent there" } else { "and is ignored" })]
pub struct VariableError {
    pub(super) variable: String,
    pub(super) problem: String,
    pub(super) is_fatal: bool,
}

impl VariableError {
    /// Whether it stops traces or metrics from being sent.
    pub fn is_fatal(&self) -> bool {
        self.is_fatal
    }
}

pub(super) struct Variables<'a> {
    pub(super) lookup: &'a dyn Fn(&str) -> Option<String>,
    pub(super) mistakes: Vec<VariableError>,
}

impl Variables<'_> {
    pub(super) fn text(&self, name: &str) -> Option<String> {
        let value = (self.lookup)(name)?.trim().to_owned();
        Some(value).filter(|value| !value.is_empty())
    }

    pub(super) fn report(&mut self, mistake: VariableError) {
        if !self.mistakes.contains(&mistake) {
            self.mistakes.push(mistake);
        }
    }

    pub(super) fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let parsed = parse(&self.text(name)?);
        if parsed.is_none() {
            self.report(VariableError {
                variable: name.to_owned(),
                problem: format!("must be {expected}"),
                is_fatal: false,
            });
        }
        parsed
    }

    pub(super) fn one_of<T: Copy>(&mut self, name: &str, options: &[(&str, T)]) -> Option<T> {
        let names: Vec<_> = options
            .iter()
            .map(|(name, _)| format!("`{name}`"))
            .collect();
        let find = |text: &str| {
            options
                .iter()
                .find(|(name, _)| text.eq_ignore_ascii_case(name))
        };
        self.read(name, &names.join(" or "), find)
            .map(|(_, option)| *option)
    }

    pub(super) fn is_true(&mut self, name: &str) -> bool {
        self.one_of(name, &[("true", true), ("false", false)]) == Some(true)
    }

    pub(super) fn count(&mut self, name: &str) -> Option<usize> {
        let positive = |text: &str| text.parse().ok().filter(|&count| count > 0);
        self.read(name, "a whole number from 1 up", positive)
    }

    pub(super) fn millis(&mut self, name: &str) -> Option<Duration> {
        let millis = self.read(name, "a whole number of milliseconds", |text| {
            text.parse::<u32>().ok()
        });
        millis.map(|millis| Duration::from_millis(millis.into()))
    }
}

/// Parses a list such as `a=1,b=two%20words`.
pub(super) fn pairs(text: &str) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| {
        let decoded = percent_decode_str(text.trim()).decode_utf8().ok()?;
        Some(decoded.into_owned())
    };
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        decode(key).filter(|key| !key.is_empty()).zip(decode(value))
    };
    text.split(',')
        .filter(|pair| !pair.trim().is_empty())
        .map(pair)
        .collect()
}
