//! A float that survives JSON even when it is not finite.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A number from the user's program. JSON has no NaN or infinity, and a diverged loss is worth
/// keeping, so those are stored as the strings `"NaN"`, `"inf"` and `"-inf"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() {
            serializer.serialize_f64(self.0)
        } else {
            serializer.collect_str(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Finite(f64),
            Spelled(String),
        }
        match Stored::deserialize(deserializer)? {
            Stored::Finite(number) => Ok(Self(number)),
            Stored::Spelled(text) => text.parse().map(Self).map_err(D::Error::custom),
        }
    }
}
