//! Parses what gcloud and Google's REST APIs print, which is JSON by the rules of protocol buffers.
//! Cloud Billing's SKUs and Vertex AI's jobs are both read through it.

use std::path::Path;

use candle_meter_input::{Error, excerpt, invalid, require};
use serde::Deserialize;
use serde_json::{Deserializer, Map, Value};

use crate::pagination::Pagination;

/// The size limit of a file of prices or of jobs.
pub const MAX_FILE_MIB: u64 = 256;
/// The fields in which a page of a list holds its messages.
const LIST_FIELDS: [&str; 6] = [
    "skus",
    "customJobs",
    "hyperparameterTuningJobs",
    "pipelineJobs",
    "trials",
    "timeSeries",
];
/// The only fields that an empty page may have.
const PAGE_FIELDS: [&str; 3] = ["nextPageToken", "unit", "unreachable"];

/// A 64-bit integer. Google writes it as a string, and a number is accepted too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Value")]
pub struct Int64(pub i64);

impl TryFrom<Value> for Int64 {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self, Error> {
        let whole_float = value.as_f64().filter(|float| float.fract() == 0.0);
        value
            .as_i64()
            .or(whole_float.map(|float| float as i64))
            .or_else(|| value.as_str()?.parse().ok())
            .map(Self)
            .ok_or_else(|| invalid!("{} is not a whole number", excerpt(&value.to_string())))
    }
}

/// Receives each page of a list, with the name of the field that holds its messages, if it has any.
type OnPage<'a> = &'a mut dyn FnMut(&Value, Option<&str>);

/// Returns every message in `text`, which may hold one, several in a row, arrays or pages of lists.
/// It notes the pages in `pagination`, as those of the file `path`.
pub fn parse_messages(
    text: &str,
    path: &Path,
    pagination: &mut Pagination,
) -> Result<Vec<Value>, Error> {
    require!(
        text.trim_start().starts_with(['{', '[']),
        "it is not JSON: run gcloud with --format=json"
    );
    let mut messages = Vec::new();
    let on_page: OnPage<'_> = &mut |page, field| pagination.add(page, field, path);
    for value in Deserializer::from_str(text).into_iter() {
        unpack(normalize(value?), on_page, &mut messages);
    }
    Ok(messages)
}

fn unpack(mut value: Value, on_page: OnPage<'_>, messages: &mut Vec<Value>) {
    if let Value::Object(fields) = &value {
        // A tuning job has a field `trials` too, but is a message.
        let is_list =
            |name: &&str| fields.contains_key(*name) && !fields.contains_key("trialJobSpec");
        if let Some(field) = LIST_FIELDS.into_iter().find(is_list) {
            on_page(&value, Some(field));
            value = value[field].take();
        } else if fields.keys().all(|name| PAGE_FIELDS.contains(&&**name)) {
            return on_page(&value, None);
        }
    }
    match value {
        Value::Array(values) => {
            for value in values {
                unpack(value, on_page, messages);
            }
        }
        message => messages.push(message),
    }
}

/// Drops null fields, which count as absent, and renames fields such as `start_time` to
/// `startTime`.
fn normalize(value: Value) -> Value {
    match value {
        Value::Array(values) => values.into_iter().map(normalize).collect(),
        Value::Object(fields) => {
            let mut normalized = Map::new();
            for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
                normalized.insert(camel_case(&name), normalize(value));
            }
            Value::Object(normalized)
        }
        scalar => scalar,
    }
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        camel.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        camel.push_str(letters.as_str());
    }
    camel
}
