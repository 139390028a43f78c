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

    pub(super) fn flag(self, names: &[&str]) -> Result<Option<bool>, Error> {
        let not_a_flag = || invalid!("its {} must be true or false", names[0]);
        let read = |value: &Value| value.as_bool().ok_or_else(not_a_flag);
        self.get(names).map(read).transpose()
    }

    pub(super) fn name<T: FromStr<Err = Error>>(self, names: &[&str]) -> Result<Option<T>, Error> {
        let not_text = || invalid!("its {} is not text", names[0]);
        let read = |value: &Value| value.as_str().ok_or_else(not_text)?.parse();
        self.get(names).map(read).transpose()
    }
}
