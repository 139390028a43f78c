//! [`Shape`], a machine that can be rented, and the syntax of its name, such as
//! `gcp:n1-standard-8+2xT4:europe-west4:spot`.

use std::fmt::{self, Display, Formatter};

use candle_meter_input::{Error, invalid, require};
use serde::Serialize;

use crate::names::{gpu_name, provider_name, region_name};

const MAX_GPUS: u32 = 1024;

/// A machine with its GPUs, in a region, on demand or as spot.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Shape {
    pub provider: String,
    pub machine: String,
    pub gpu: Option<String>,
    pub gpus: u32,
    /// Empty if the price applies in every region.
    pub region: String,
    pub spot: bool,
}

impl Shape {
    /// Parses `[PROVIDER:]MACHINE[+COUNTxGPU][:REGION][:spot]`. Omitted parts are left empty.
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
                    "a machine's name must look like gcp:n1-standard-8+2xT4:europe-west4:spot"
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

    /// An on-demand machine with no GPU.
    pub fn new(provider: &str, machine: &str, region: &str) -> Self {
        Self {
            provider: provider_name(provider),
            machine: machine.trim().to_lowercase(),
            region: region_name(region),
            ..Self::default()
        }
    }

    /// Sets its GPUs. `gpu` may be any spelling of their name.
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

    /// The cloud that owns its region: `gcp` for Vertex AI, or else its provider.
    pub fn cloud(&self) -> &str {
        if self.is_google() {
            "gcp"
        } else {
            &self.provider
        }
    }

    pub(crate) fn is_google(&self) -> bool {
        matches!(&*self.provider, "gcp" | "vertex")
    }
}

/// Writes the name that [`Shape::parse`] reads.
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
