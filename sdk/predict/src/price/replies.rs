//! What Google's programs and APIs print: JSON by the rules of protocol buffers.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Deserializer, Value};

use crate::error::{in_file, invalid, require};
use crate::{Error, file};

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
                crate::names::excerpt(&value.to_string())
            )
        })
    }
}

/// Each message in a file: one alone, several in a row, an array, or the pages of a list.
pub fn read_replies(path: &Path) -> Result<Vec<Value>, Error> {
    in_file(path, || parse(&file::read(path, super::MAX_MIB)?))
}

pub(super) fn parse(text: &str) -> Result<Vec<Value>, Error> {
    require!(
        text.trim_start().starts_with(['{', '[']),
        "it is not JSON. gcloud prints that with --format=json"
    );
    let mut messages = Vec::new();
    for value in Deserializer::from_str(text).into_iter() {
        unpack(tidy(value?), &mut messages);
    }
    Ok(messages)
}

fn unpack(mut value: Value, messages: &mut Vec<Value>) {
    let list = LISTS
        .into_iter()
        .find(|list| value.get(list).is_some() && value.get("trialJobSpec").is_none());
    match list.map(|list| value[list].take()).unwrap_or(value) {
        Value::Array(values) => values.into_iter().for_each(|value| unpack(value, messages)),
        // The reply for a list with nothing in it.
        Value::Object(fields) if fields.is_empty() => {}
        message => messages.push(message),
    }
}

/// A field may go by its name in the schema, such as `start_time`, and null means that it is absent.
fn tidy(value: Value) -> Value {
    let camel_case = |name: String| {
        let mut words = name.split('_');
        let first = words.next().unwrap_or_default().to_owned();
        words.fold(first, |name, word| {
            let mut letters = word.chars();
            name + &String::from_iter(letters.next().map(|it| it.to_ascii_uppercase()))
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
