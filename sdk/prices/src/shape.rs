//! What can be rented, and its name.

use std::fmt::{self, Display, Formatter};

use candle_meter_input::{Error, gpu_key, invalid, require};
use serde::Serialize;

const MAX_GPUS: u32 = 1024;
/// GPUs whose names are written in several ways, by their keys.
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

/// A machine with its GPUs, in a place and on some terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Shape {
    pub provider: String,
    pub machine: String,
    pub gpu: Option<String>,
    pub gpus: u32,
    /// Empty for a price that names none.
    pub region: String,
    pub spot: bool,
}

impl Shape {
    /// Reads `[PROVIDER:]MACHINE[+COUNTxGPU][:REGION][:spot]`. What it leaves out is empty.
    pub fn parse(name: &str, is_provider: impl Fn(&str) -> bool) -> Result<Self, Error> {
        let name = name.to_lowercase();
        let mut words: Vec<_> = name.split(':').map(str::trim).collect();
        let count = words.len();
        words.retain(|word| !matches!(*word, "spot" | "preemptible"));
        let spot = words.len() < count;
        let (provider, machine, region) = match words[..] {
            [machine] => ("", machine, ""),
            [provider, machine] if is_provider(&provider_name(provider)) => (provider, machine, ""),
            [machine, region] if machine.contains(['-', '.', '_']) => ("", machine, region),
            [provider, machine] => (provider, machine, ""),
            [provider, machine, region] => (provider, machine, region),
            _ => {
                return Err(invalid!(
                    "a machine is named as in gcp:n1-standard-8+2xT4:europe-west4:spot"
                ));
            }
        };
        let (machine, gpu) = machine.split_once('+').unwrap_or((machine, ""));
        let counted = gpu
            .split_once('x')
            .and_then(|(count, gpu)| Some((count.trim().parse().ok()?, gpu)));
        let (gpus, gpu) = counted.unwrap_or((1, gpu));
        let mut shape = Self::new(provider, machine, region);
        shape.spot = spot;
        shape.with_gpus(Some(gpu), gpus.into())
    }

    /// With no GPU, on demand.
    pub fn new(provider: &str, machine: &str, region: &str) -> Self {
        let (provider, region) = (provider_name(provider), region_name(region));
        Self {
            provider,
            machine: machine.trim().to_lowercase(),
            region,
            ..Self::default()
        }
    }

    /// With so many GPUs, by any spelling of their name.
    pub fn with_gpus(mut self, gpu: Option<&str>, count: f64) -> Result<Self, Error> {
        require!(
            count <= f64::from(MAX_GPUS),
            "{count} GPUs are more than a machine has"
        );
        self.gpu = gpu
            .map(gpu_name)
            .filter(|gpu| !gpu.is_empty() && count >= 1.0);
        self.gpus = self.gpu.as_ref().map_or(0, |_| count as u32);
        Ok(self)
    }

    /// Whose regions it is in.
    pub fn cloud(&self) -> &str {
        if self.is_googles() {
            "gcp"
        } else {
            &self.provider
        }
    }

    pub(crate) fn is_googles(&self) -> bool {
        matches!(&*self.provider, "gcp" | "vertex")
    }
}

/// As it is read.
impl Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.provider, self.machine)?;
        if let Some(gpu) = &self.gpu {
            write!(f, "+{}x{gpu}", self.gpus)?;
        }
        if !self.region.is_empty() {
            write!(f, ":{}", self.region)?;
        }
        f.write_str(if self.spot { ":spot" } else { "" })
    }
}

/// Without its cloud, and without the letter that makes one of Google's a zone.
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

/// The one spelling of a cloud's name, such as `gcp` for `Google Cloud`.
pub fn provider_name(name: &str) -> String {
    match &*candle_meter_input::plain(name) {
        "google" | "googlecloud" | "gce" => "gcp",
        "vertexai" => "vertex",
        "amazon" | "ec2" => "aws",
        "microsoft" => "azure",
        other => other,
    }
    .to_owned()
}

/// One spelling for each GPU, from those of the clouds' APIs, bills and catalogs.
pub fn gpu_name(name: &str) -> String {
    let key = gpu_key(name);
    let usual = SPELLINGS.iter().find(|(_, keys)| keys.contains(&&*key));
    usual.map_or_else(|| key.to_uppercase(), |(name, _)| (*name).to_owned())
}
