//! Formats single figures and names for a terminal, a spreadsheet or Markdown. An unknown figure is
//! shown as `-`.

pub use candle_meter_input::printable;
use candle_meter_record::{Basis, Estimate};
use unicode_truncate::{Alignment, UnicodeTruncateStr};

const UNKNOWN: &str = "-";

/// A name in exactly `width` columns. A long one is truncated at the start, because its end is what
/// distinguishes it.
pub fn name(text: &str, width: usize) -> String {
    let mut text = printable(text);
    if text.unicode_truncate(width).0.len() < text.len() {
        text = format!(
            "…{}",
            text.unicode_truncate_start(width.saturating_sub(1)).0
        );
    }
    text.unicode_pad(width, Alignment::Left, true).into_owned()
}

/// A number of any size in at most eight columns, plus its sign.
pub fn number(value: Option<f64>) -> String {
    let Some(value) = value else {
        return UNKNOWN.to_owned();
    };
    match value.abs() {
        0.0 => "0".to_owned(),
        0.001..1.0 => format!("{value:.3}"),
        1.0..100.0 => format!("{value:.2}"),
        100.0..1e4 => format!("{value:.1}"),
        1e4..1e8 => format!("{value:.0}"),
        _ => format!("{value:.1e}"),
    }
}

/// A number that the program recorded, with four significant digits and no zeros after them.
pub fn value(value: Option<f64>) -> String {
    let Some(value) = value else {
        return UNKNOWN.to_owned();
    };
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    match rounded.abs() {
        0.0 | 1e-4..1e4 => rounded.to_string(),
        1e4..1e8 => format!("{value:.0}"),
        _ => format!("{rounded:e}"),
    }
}

/// Milliseconds for a table, where anything under a microsecond is noise.
pub fn millis(value: Option<f64>) -> String {
    number(value.map(|value| {
        if value < 0.001 && value > 0.0 {
            0.001
        } else {
            value
        }
    }))
}

/// A count, with k, M or G.
pub fn count(value: Option<f64>) -> String {
    let Some(value) = value else {
        return UNKNOWN.to_owned();
    };
    match value {
        ..1e3 if value.fract() == 0.0 => format!("{value}"),
        ..999.95 => format!("{value:.1}"),
        ..999.95e3 => format!("{:.1}k", value / 1e3),
        ..999.95e6 => format!("{:.1}M", value / 1e6),
        ..999.95e9 => format!("{:.1}G", value / 1e9),
        _ => format!("{value:.0e}"),
    }
}

/// A size in binary units, such as `1.5 GiB`.
pub fn bytes(value: Option<u64>) -> String {
    value.map_or(UNKNOWN.to_owned(), |bytes| {
        bytesize::ByteSize(bytes).to_string()
    })
}

/// `part` as a percentage of `whole`.
pub fn share(part: f64, whole: f64) -> String {
    match part / whole {
        share @ 0.0..10.0 => format!("{:.1}%", 100.0 * share),
        _ => UNKNOWN.to_owned(),
    }
}

/// A predicted percentage, which is not exact enough for decimals.
pub fn percent(percent: Option<f64>) -> String {
    percent.map_or(UNKNOWN.to_owned(), |percent| format!("{percent:.0}%"))
}

/// The relative change, or nothing if `from` is 0.
pub fn change(from: f64, to: f64) -> String {
    match (to - from) / from.abs() {
        rise @ -10.0..10.0 => format!("{:+.1}%", 100.0 * rise),
        rise if rise.is_finite() => format!("×{}", count(Some((to / from).round()))),
        _ => String::new(),
    }
}

/// A duration, in the unit that suits it.
pub fn duration(seconds: f64) -> String {
    match seconds {
        1e-9..0.001 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        ..360_000.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{} days", number(Some(seconds / 86_400.0))),
    }
}

/// A value with three digits and a metric prefix. It takes at most seven columns with a one-letter
/// unit.
pub fn metric(value: Option<f64>, unit: &str) -> String {
    const PREFIXES: [(f64, &str); 9] = [
        (1e15, "P"),
        (1e12, "T"),
        (1e9, "G"),
        (1e6, "M"),
        (1e3, "k"),
        (1.0, ""),
        (1e-3, "m"),
        (1e-6, "µ"),
        (1e-9, "n"),
    ];
    let Some(value) = value else {
        return UNKNOWN.to_owned();
    };
    // What would round up to a thousand takes the next prefix.
    let fitting = PREFIXES
        .into_iter()
        .find(|(scale, _)| value.abs() >= 0.9995 * scale);
    let Some((scale, prefix)) = fitting else {
        return format!("0 {unit}");
    };
    let value = value / scale;
    match value.abs() {
        ..9.995 => format!("{value:.2} {prefix}{unit}"),
        ..99.95 => format!("{value:.1} {prefix}{unit}"),
        ..999.5 => format!("{value:.0} {prefix}{unit}"),
        _ => format!("{:.0e} {unit}", value * scale),
    }
}

/// Kilograms of CO2e, in the unit that suits them.
pub fn carbon(kg_co2e: Option<f64>) -> String {
    match kg_co2e {
        Some(kg @ 999.5..) => format!("{:.2} t CO2e", kg / 1e3),
        _ => metric(kg_co2e.map(|kg| kg * 1e3), "g CO2e"),
    }
}

/// US dollars, to the cent or to three digits.
pub fn usd(value: Option<f64>) -> String {
    match value {
        None => UNKNOWN.to_owned(),
        Some(0.0) => "$0".to_owned(),
        Some(usd @ 1e-6..1.0) => format!("${usd:.*}", 2 + -usd.log10().floor() as usize),
        Some(usd @ 1.0..1e4) => format!("${usd:.2}"),
        Some(usd @ 1e4..1e9) => format!("${usd:.0}"),
        Some(usd) => format!("${usd:.1e}"),
    }
}

/// The basis of a total energy, or its modelled share if only a part is modelled.
pub fn basis(weakest: Basis, modelled_j: Option<f64>, total_j: Option<f64>) -> String {
    match modelled_j.zip(total_j) {
        Some((part, whole)) if weakest == Basis::Modelled && part < whole => {
            format!("{} modelled", share(part, whole))
        }
        _ => weakest.name().to_owned(),
    }
}

/// An estimate, followed by its interval in parentheses.
pub fn estimate(estimate: Estimate, show: impl Fn(f64) -> String) -> String {
    let [value, low, high] = [estimate.value, estimate.low, estimate.high].map(show);
    format!("{value} ({low} to {high})")
}

/// Escapes a cell, so that a spreadsheet shows it as text and does not run it as a formula.
pub fn spreadsheet(text: &str) -> String {
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}"),
        false => text.to_owned(),
    }
}

/// A sentence in Markdown. Text between backticks becomes [`code`], and everything else is escaped.
pub fn markdown(text: &str) -> String {
    let parts = text.split('`').enumerate();
    parts
        .map(|(index, part)| match index % 2 {
            0 => escape_markdown(part),
            _ => code(part),
        })
        .collect()
}

/// A name as Markdown code, in which GitHub makes no mentions or emoji.
pub fn code(name: &str) -> String {
    let name = &name[..name.floor_char_boundary(1000)];
    format!("<code>{}</code>", escape_markdown(name))
}

/// Replaces punctuation with HTML entities, except where it cannot be markup.
fn escape_markdown(text: &str) -> String {
    let text = printable(text);
    let mut escaped = String::with_capacity(text.len());
    for (at, c) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + c.len_utf8()..]);
        let is_harmless = match c {
            '_' => {
                before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)
            }
            ':' => after.is_empty() || after.starts_with(' '),
            '.' => !before.ends_with("www"),
            '-' | '+' => at > 0 || !after.starts_with(' '),
            _ => !c.is_ascii_punctuation() || ",;%/=()'?".contains(c),
        };
        match is_harmless {
            true => escaped.push(c),
            false => escaped += &format!("&#{};", u32::from(c)),
        }
    }
    escaped
}
