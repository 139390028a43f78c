//! Parsers for the values of settings. Each `EXPECTED_*` text completes an error's "must be".

use candle_meter_record::FindingCode;

use super::detail::Detail;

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

pub(crate) fn expected_codes() -> String {
    let known: Vec<_> = FindingCode::live().map(|code| code.to_string()).collect();
    format!("`all`, `none`, or some of {}", known.join(", "))
}

pub(crate) fn parse_codes(text: &str) -> Option<Vec<FindingCode>> {
    let (text, mut chosen) = (text.to_lowercase().replace('_', "-"), Vec::new());
    for word in text.split([',', ';', ' ']) {
        let mut known = FindingCode::live();
        match word {
            "" | "none" => {}
            "all" => chosen.extend(known),
            _ => chosen.push(known.find(|code| code.as_ref() == word)?),
        }
    }
    Some(chosen)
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
