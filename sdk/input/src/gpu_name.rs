//! Reduces the many spellings of a GPU's name to one key.

use candle_meter_record::sort;

/// Words that do not distinguish one GPU model from another.
#[rustfmt::skip]
const FILLERS: [&str; 12] = [
    "nvidia", "tesla", "geforce", "quadro", "rtx", "gtx", "gpu", "generation", "gb", "hbm2e",
    "hbm3", "hbm3e",
];

/// The key of a GPU's name: its model, form factor and memory size, in that order and with no
/// separators.
pub fn gpu_key(name: &str) -> String {
    let name = name.to_lowercase().replace("pci-e", "pcie");
    let words = name.split(|c: char| !c.is_alphanumeric());
    let words = words.filter(|word| !FILLERS.contains(word)).map(|word| {
        let word = word.trim_start_matches("rtx").trim_start_matches("gtx");
        let size = word.strip_suffix("gb").or(word.strip_suffix('g'));
        match size.filter(|size| size.parse::<u8>().is_ok()) {
            _ if word.starts_with("sxm") => "sxm",
            Some(size) => size,
            None => word,
        }
    });
    let mut words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    if let [_, rest @ ..] = &mut *words {
        let is_size = |word: &str| word.parse::<u8>().is_ok();
        sort::by(rest, |a, b| is_size(a).cmp(&is_size(b)));
    }
    words.concat()
}
