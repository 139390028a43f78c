//! Parsers for the values of settings. Each `EXPECTED_*` text completes an error's "must be".

use candle_meter_record::FindingCode;

use super::detail::Detail;
use crate::error::Error;

pub(crate) const EXPECTED_COUNT: &str = "a whole number, 0 or more";
pub(crate) const EXPECTED_DETAIL: &str = "`auto`, `all`, or a number of steps from 1 up";
pub(super) const EXPECTED_TAGS: &str = "a list such as `team=vision,lr=3e-4`";

pub(super) fn parse_detail(text: &str) -> Option<Detail> {
    match &*text.to_lowercase() {
        "auto" => Some(Detail::Auto),
        "all" => Some(Detail::All),
        number => number.parse().ok().filter(|&n| n > 0).map(Detail::Every),
    }
}

/// The codes of findings that a live run can have. `setting` is named in the error.
pub(crate) fn parse_codes(setting: &str, text: &str) -> Result<Vec<FindingCode>, Error> {
    let (words, mut chosen) = (text.trim().to_lowercase().replace('_', "-"), Vec::new());
    for word in words.split([',', ';', ' ']) {
        match (word, word.parse::<FindingCode>()) {
            ("" | "none", _) => {}
            ("all", _) => chosen.extend(FindingCode::live()),
            (_, Ok(code)) if FindingCode::live().any(|live| live == code) => chosen.push(code),
            (_, Ok(code)) => {
                let expected = format!(
                    "a finding that a live run can have. Only a report on the stored run can find \
                     `{code}`: look for it in the output of `candle-meter report`"
                );
                return Err(Error::expected(setting, text, &expected));
            }
            (_, Err(_)) => {
                let known: Vec<_> = FindingCode::live().map(|code| code.to_string()).collect();
                let expected = format!("`all`, `none`, or some of {}", known.join(", "));
                return Err(Error::expected(setting, text, &expected));
            }
        }
    }
    Ok(chosen)
}

pub(super) fn parse_tags(text: &str) -> Option<Vec<(String, String)>> {
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty());
    pairs
        .map(|pair| {
            let (key, value) = pair.split_once('=')?;
            (!key.trim().is_empty()).then(|| (key.trim().to_owned(), value.trim().to_owned()))
        })
        .collect()
}
