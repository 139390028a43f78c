//! What Google's programs and APIs print: JSON by the rules of protocol buffers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_meter_input::{Error, in_file, invalid, read_file, require};
use serde::Deserialize;
use serde_json::{Deserializer, Value};

/// The size limit of a file of prices or of jobs.
pub(crate) const MAX_MIB: u64 = 256;
/// The fields in which a reply lists messages.
const LISTS: [&str; 6] = [
    "skus",
    "customJobs",
    "hyperparameterTuningJobs",
    "pipelineJobs",
    "trials",
    "timeSeries",
];

/// A 64-bit integer, which is written as a string and may be read as a number too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Value")]
pub struct Whole(pub i64);

impl TryFrom<Value> for Whole {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self, Error> {
        let float = || {
            value
                .as_f64()
                .filter(|it| it.fract() == 0.0)
                .map(|it| it as i64)
        };
        let whole = value
            .as_i64()
            .or_else(float)
            .or_else(|| value.as_str()?.parse().ok());
        whole.map(Self).ok_or_else(|| {
            invalid!(
                "{} is not a whole number",
                candle_meter_input::excerpt(&value.to_string())
            )
        })
    }
}

/// What a page that lists nothing may still have.
const PAGE_FIELDS: [&str; 3] = ["nextPageToken", "unit", "unreachable"];

/// What some files hold: messages alone, several in a row, arrays, or the pages of lists.
#[derive(Default)]
pub struct Replies {
    /// By the kind and the parent of their items, where pages show those.
    lists: BTreeMap<String, List>,
    empty_last_pages: usize,
}

#[derive(Default)]
struct List {
    /// A file with a page that is not the last.
    continued_in: Option<PathBuf>,
    has_last_page: bool,
}

impl Replies {
    /// Each message in one more file.
    pub fn read(&mut self, path: &Path) -> Result<Vec<Value>, Error> {
        in_file(path, || self.parse(&read_file(path, MAX_MIB)?, path))
    }

    /// Fails if a list goes on past the pages that were read.
    pub fn check_whole(&self) -> Result<(), Error> {
        // A page with no items is of any list, so it needs an end only if it is all that there is.
        let mut unended = (self.lists.iter())
            .filter(|(name, list)| {
                !list.has_last_page && (!name.is_empty() || self.lists.len() == 1)
            })
            .filter_map(|(_, list)| list.continued_in.as_ref());
        match unended.nth(self.empty_last_pages) {
            Some(path) => Err(invalid!(
                "{}: it has a nextPageToken, and the list's last page is missing. Add the other \
                 pages, or save the whole list with gcloud",
                path.display()
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn parse(&mut self, text: &str, path: &Path) -> Result<Vec<Value>, Error> {
        require!(
            text.trim_start().starts_with(['{', '[']),
            "it is not JSON. gcloud prints that with --format=json"
        );
        let mut messages = Vec::new();
        for value in Deserializer::from_str(text).into_iter() {
            self.unpack(tidy(value?), path, &mut messages);
        }
        Ok(messages)
    }

    fn unpack(&mut self, mut value: Value, path: &Path, messages: &mut Vec<Value>) {
        let kind = (LISTS.into_iter())
            .find(|kind| value.get(kind).is_some() && value.get("trialJobSpec").is_none());
        let is_an_empty_page = (value.as_object())
            .is_some_and(|fields| fields.keys().all(|name| PAGE_FIELDS.contains(&&**name)));
        if kind.is_some() || is_an_empty_page {
            let goes_on = value["nextPageToken"]
                .as_str()
                .is_some_and(|token| !token.is_empty());
            let is_of_monitoring = value.get("unit").is_some();
            value = kind.map_or(Value::Array(Vec::new()), |kind| value[kind].take());
            let name = kind.zip(value.get(0)).map(|(kind, first)| {
                let name = first["name"].as_str().unwrap_or_default();
                format!("{kind} {}", name.rsplit_once('/').unwrap_or_default().0)
            });
            let name = name.or(is_of_monitoring.then(|| "timeSeries ".to_owned()));
            self.empty_last_pages += usize::from(name.is_none() && !goes_on);
            let is_listed = name.is_some() || goes_on;
            if let Some(list) =
                is_listed.then(|| self.lists.entry(name.unwrap_or_default()).or_default())
            {
                list.has_last_page |= !goes_on;
                list.continued_in = list
                    .continued_in
                    .take()
                    .or(goes_on.then(|| path.to_owned()));
            }
        }
        match value {
            Value::Array(values) => {
                (values.into_iter()).for_each(|value| self.unpack(value, path, messages))
            }
            message => messages.push(message),
        }
    }
}

/// A field may go by its name in the schema, such as `start_time`, and null means that it is absent.
fn tidy(value: Value) -> Value {
    let camel_case = |name: String| {
        let mut words = name.split('_');
        let first = words.next().unwrap_or_default().to_owned();
        words.fold(first, |name, word| {
            let mut letters = word.chars();
            name + &letters
                .next()
                .map(|it| it.to_ascii_uppercase())
                .into_iter()
                .collect::<String>()
                + letters.as_str()
        })
    };
    match value {
        Value::Array(values) => values.into_iter().map(tidy).collect(),
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, value)| !value.is_null());
            present
                .map(|(name, value)| (camel_case(name), tidy(value)))
                .collect()
        }
        plain => plain,
    }
}
