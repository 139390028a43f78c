//! Matches names as people write them, whatever their case and punctuation, and suggests the
//! nearest for a name that is not known.

use candle_meter_record::sort;

use crate::{Error, excerpt, printable};

/// Normalizes a name: lower case, with only its letters and digits.
pub fn plain(name: &str) -> String {
    let kept = name.chars().filter(|c| c.is_alphanumeric());
    kept.flat_map(char::to_lowercase).collect()
}

/// The error for a name that is not known, with the nearest known names.
///
/// `given` is the name as the user wrote it, and `key` is its normalized form. Each item of `known`
/// is a name to suggest and the key to compare with.
pub fn unknown<'a>(
    what: &'static str,
    (given, key): (&str, &str),
    mut known: impl Iterator<Item = (&'a str, String)>,
    advice: &'static str,
) -> Error {
    Error::Unknown {
        what,
        given: excerpt(given),
        nearest: nearest(&excerpt(key), &mut known),
        advice,
    }
}

fn nearest(key: &str, known: &mut dyn Iterator<Item = (&str, String)>) -> String {
    let mut ranked: Vec<_> = known
        .map(|(label, known)| (strsim::jaro_winkler(key, &known), label))
        .collect();
    sort::by(&mut ranked, |a, b| b.0.total_cmp(&a.0));
    let mut nearest = Vec::new();
    for (_, label) in ranked {
        if nearest.len() < 4 && !nearest.contains(&label) {
            nearest.push(label);
        }
    }
    printable(&nearest.join(", "))
}

/// The index of the variant that has `given` among its names. `named!` calls this.
#[doc(hidden)]
pub fn find_variant(what: &'static str, given: &str, variants: &[&[&str]]) -> Result<usize, Error> {
    let key = plain(given);
    let matches = |name: &&str| name.chars().filter(|c| c.is_alphanumeric()).eq(key.chars());
    let index = variants.iter().position(|names| names.iter().any(matches));
    index.ok_or_else(|| {
        let known = variants
            .iter()
            .flat_map(|names| names.iter().map(|name| (names[0], plain(name))));
        unknown(what, (given, &key), known, "")
    })
}

/// Defines an enum whose variants users write by name, with `FromStr`, `Display` and serde support.
/// A variant is written with its first name, and the others are aliases.
#[macro_export]
macro_rules! named {
    (
        $(#[$meta:meta])* $visibility:vis enum $type:ident: $what:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal $(| $alias:literal)*,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        #[allow(missing_docs, reason = "the names say it")]
        $visibility enum $type {
            $($(#[$variant_meta])* #[serde(rename = $name)] $variant,)*
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $name,)* })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(given: &str) -> Result<Self, Self::Err> {
                let index = $crate::find_variant($what, given, &[$(&[$name $(, $alias)*],)*])?;
                Ok([$(Self::$variant,)*][index])
            }
        }

        impl TryFrom<String> for $type {
            type Error = $crate::Error;

            fn try_from(given: String) -> Result<Self, Self::Error> {
                given.parse()
            }
        }
    };
}
