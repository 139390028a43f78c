//! Names as people write them.

use crate::{Error, excerpt, printable};

/// Without its case, spaces and punctuation.
pub fn plain(name: &str) -> String {
    let kept = name.chars().filter(|c| c.is_alphanumeric());
    kept.flat_map(char::to_lowercase).collect()
}

/// The error for a name that is not known. Each of `known` is a label and what to compare `key` with.
pub fn unknown<'a>(
    what: &'static str,
    (given, key): (&str, &str),
    known: impl Iterator<Item = (&'a str, String)>,
    advice: &'static str,
) -> Error {
    let key = excerpt(key);
    let likeness = |(label, known): (&'a str, String)| (strsim::jaro_winkler(&key, &known), label);
    let mut ranked: Vec<_> = known.map(likeness).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut nearest = Vec::new();
    for (_, label) in ranked {
        if nearest.len() < 4 && !nearest.contains(&label) {
            nearest.push(label);
        }
    }
    Error::Unknown {
        what,
        given: excerpt(given),
        nearest: printable(&nearest.join(", ")),
        advice,
    }
}

/// An enum that users name. The first name of a variant is the one that is written.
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
                use $crate::{plain, unknown};
                const ALL: &[($type, &[&str])] = &[$(($type::$variant, &[$name $(, $alias)*]),)*];
                let key = plain(given);
                let letters = |name: &'static str| name.chars().filter(|c| c.is_alphanumeric());
                let is_meant = |names: &[&'static str]| names.iter().any(|name| letters(name).eq(key.chars()));
                let found = ALL.iter().find(|(_, names)| is_meant(names));
                found.map(|(variant, _)| *variant).ok_or_else(|| {
                    let known = ALL.iter().flat_map(|(_, names)| names.iter().map(|name| (names[0], plain(name))));
                    unknown($what, (given, &key), known, "")
                })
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
