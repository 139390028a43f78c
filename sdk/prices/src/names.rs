//! Normalises the names of providers, regions and GPUs, so that a user's spelling matches that of a
//! price file.

use candle_meter_input::{gpu_key, plain};
use candle_meter_record::sort;

/// The canonical name of each GPU that is written in several ways, with the [`gpu_key`]s of those.
const SPELLINGS: [(&str, &[&str]); 10] = [
    ("A100", &["a10040"]),
    ("A100-80GB", &["a10080"]),
    ("H100", &["h10080"]),
    ("H100-MEGA", &["h100mega", "h100mega80"]),
    ("H200", &["h200141"]),
    ("B200", &["b200180"]),
    ("V100", &["v10016"]),
    ("V100-32GB", &["v10032"]),
    ("RTX-PRO-4500", &["pro4500"]),
    ("RTX-PRO-6000", &["pro6000"]),
];

/// A region's name without its cloud or a Google zone's letter: `gcp:us-central1-f` is
/// `us-central1`.
pub fn region_name(name: &str) -> String {
    let mut region = name
        .rsplit(':')
        .next()
        .unwrap_or(name)
        .trim()
        .to_lowercase();
    if let [.., b'0'..=b'9', b'-', b'a'..=b'z'] = region.as_bytes() {
        region.truncate(region.len() - 2);
    }
    region
}

/// The canonical name of a provider, such as `gcp` for `Google Cloud`.
pub fn provider_name(name: &str) -> String {
    match &*plain(name) {
        "google" | "googlecloud" | "gce" => "gcp",
        "vertexai" => "vertex",
        "amazon" | "ec2" => "aws",
        "microsoft" => "azure",
        other => other,
    }
    .to_owned()
}

/// The canonical name of a GPU, from any spelling in the clouds' APIs, bills and catalogs.
pub fn gpu_name(name: &str) -> String {
    let key = gpu_key(name);
    let known = SPELLINGS.iter().find(|(_, keys)| keys.contains(&&*key));
    known.map_or_else(|| key.to_uppercase(), |(name, _)| (*name).to_owned())
}

/// Sorts names and removes duplicates.
pub(crate) fn sorted_unique(mut names: Vec<String>) -> Vec<String> {
    sort::by(&mut names, Ord::cmp);
    names.dedup();
    names
}
