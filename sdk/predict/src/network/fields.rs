//! Reads typed values from a JSON object whose keys may have several names. Both parsers of
//! descriptions use it.

use std::str::FromStr;

use candle_meter_input::{Error, invalid, plain};
use serde_json::Value;

use super::sizes::check_sizes;

/// A JSON object. Each method takes the accepted names of one key, and reports errors under the
/// first.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub(super) &'a Value);

impl<'a> Fields<'a> {
    pub(super) fn get(self, names: &[&str]) -> Option<&'a Value> {
        let object = self.0.as_object()?;
        let named = |name: &&str| {
            object
                .iter()
                .find(|(key, value)| !value.is_null() && plain(key) == plain(name))
        };
        names.iter().find_map(named).map(|(_, value)| value)
    }

    pub(super) fn number(self, names: &[&str]) -> Result<Option<f64>, Error> {
        let read = |value: &Value| {
            let number = value
                .as_f64()
                .or_else(|| value.as_str()?.trim().parse().ok());
            number.ok_or_else(|| invalid!("its {} is not a number", names[0]))
        };
        self.get(names).map(read).transpose()
    }

    pub(super) fn size(self, names: &[&str]) -> Result<Option<f64>, Error> {
        let checked = |size| check_sizes([(names[0], size)]).map(|()| size);
        self.number(names)?.map(checked).transpose()
    }

    pub(super) fn required_size(self, names: &[&str]) -> Result<f64, Error> {
        self.size(names)?
            .ok_or_else(|| invalid!("it has no {}", names[0]))
    }

    /// A list of sizes. A single one is a list of one.
    pub(super) fn sizes(self, names: &[&str]) -> Result<Option<Vec<f64>>, Error> {
        let Some(list) = self.get(names).and_then(Value::as_array) else {
            return Ok(self.size(names)?.map(|size| vec![size]));
        };
        let read = |value: &Value| {
            let size = value
                .as_f64()
                .ok_or_else(|| invalid!("its {} are not numbers", names[0]))?;
            check_sizes([(names[0], size)]).map(|()| size)
        };
        list.iter().map(read).collect::<Result<_, _>>().map(Some)
    }

    /// A height and a width, or one size for both.
    pub(super) fn pair(self, names: &[&str]) -> Result<Option<[f64; 2]>, Error> {
        let read = |sizes: Vec<f64>| match sizes[..] {
            [side] => Ok([side; 2]),
            [height, width] => Ok([height, width]),
            _ => Err(invalid!("its {} must be one size or two", names[0])),
        };
        self.sizes(names)?.map(read).transpose()
    }

    pub(super) fn is_positive(self, names: &[&str], default: bool) -> Result<bool, Error> {
        Ok(self.number(names)?.map_or(default, |number| number > 0.0))
    }

    /// The class that a `config.json` names, such as `BertForMaskedLM`.
    pub(super) fn class(self) -> Option<&'a str> {
        self.get(&["architectures"])?.get(0)?.as_str()
    }

    /// The number of a classifier's labels.
    pub(super) fn labels(self) -> Result<f64, Error> {
        let named = self.get(&["id2label"]).and_then(Value::as_object);
        Ok(self
            .size(&["num_labels"])?
            .or(named.map(|labels| labels.len().max(1) as f64))
            .unwrap_or(2.0))
    }

    pub(super) fn text(self, names: &[&str]) -> Result<Option<&'a str>, Error> {
        let not_text = || invalid!("its {} is not text", names[0]);
        self.get(names)
            .map(|value| value.as_str().ok_or_else(not_text))
            .transpose()
    }

    pub(super) fn flag(self, names: &[&str]) -> Result<Option<bool>, Error> {
        let not_a_flag = || invalid!("its {} must be true or false", names[0]);
        let read = |value: &Value| value.as_bool().ok_or_else(not_a_flag);
        self.get(names).map(read).transpose()
    }

    pub(super) fn name<T: FromStr<Err = Error>>(self, names: &[&str]) -> Result<Option<T>, Error> {
        self.text(names)?.map(str::parse).transpose()
    }
}
