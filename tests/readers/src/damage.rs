//! Changes to a file that mostly leave it well formed, and so reach what lies behind its parser.

use std::ops::Range;

use fastrand::Rng;

#[rustfmt::skip]
const NUMBERS: [&str; 16] = [
    "0", "1", "2", "-1", "0.5", "1e-300", "1e15", "1e308", "999999999", "4294967295", "65535",
    "9223372036854775807", "18446744073709551615", "null", "\"NaN\"", "1,000",
];
#[rustfmt::skip]
const WORDS: [&str; 12] = [
    "", "\\u001b[2J", "\u{1b}[2J", "<img src=x>", "`<img", "=1+1", "\u{202e}", "İ界", "a.b/c", "(data)",
    "true", "false",
];

/// Makes one such change, or one of any sort.
pub fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    let is_in_word = |byte: u8| byte.is_ascii_alphabetic() || b"_-".contains(&byte);
    let numbers = runs(bytes, |byte| byte.is_ascii_digit() || byte == b'.');
    let (words, lines) = (runs(bytes, is_in_word), runs(bytes, |byte| byte != b'\n'));
    let somewhere = random.usize(..=bytes.len());
    let another = |ranges: &[Range<usize>], random: &mut Rng| {
        let range = random.choice(ranges).cloned().unwrap_or_default();
        bytes[range].to_vec()
    };
    let any = |texts: &[&str], random: &mut Rng| texts[random.usize(..texts.len())].into();
    let (new, places): (Vec<u8>, _) = match random.u8(..20) {
        0..8 => (any(&NUMBERS, random), numbers),
        8..10 => (another(&numbers, random), numbers),
        10..13 => (any(&WORDS, random), words),
        13..15 => (another(&words, random), words),
        15 | 16 => (another(&lines, random), lines),
        17 => (Vec::new(), lines),
        18 => (vec![random.u8(..)], Vec::new()),
        _ => return bytes.truncate(somewhere),
    };
    bytes.splice(random.choice(places).unwrap_or(somewhere..somewhere), new);
}

/// The longest stretches of bytes that are all `inside`.
fn runs(bytes: &[u8], inside: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let (mut start, mut runs) = (0, Vec::new());
    for chunk in bytes.chunk_by(|&a, &b| inside(a) == inside(b)) {
        runs.extend(inside(chunk[0]).then(|| start..start + chunk.len()));
        start += chunk.len();
    }
    runs
}
