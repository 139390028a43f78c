//! Who decides which blocks are recomputed.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use candle_core::Tensor;
use candle_meter_analysis::plan::{Cap, kept_blocks};

use super::name::Name;
use super::{cap, warn};
use crate::Error;
use crate::warning::Warning;

const VARIABLE: &str = "CANDLE_METER_MEMORY";
const A_POLICY: &str = "`off`, `all`, a size such as 8GiB, a share such as 60%, or a plan's file";

/// The policies of the meters that exist, the newest last.
static CHOSEN: RwLock<Vec<Arc<Policy>>> = RwLock::new(Vec::new());

#[derive(Debug)]
pub(crate) enum Policy {
    Off,
    All,
    /// A block that the plan does not know is recomputed, which is the safe side.
    Plan {
        kept: BTreeSet<String>,
        is_checked: AtomicBool,
    },
    Cap(Cap),
}

/// Keeps a policy in force for the whole process.
pub(crate) struct Tenure(Arc<Policy>);

impl Policy {
    /// The variable's, or else what the program has `chosen`.
    pub(crate) fn read(chosen: Option<&str>) -> Result<Option<Self>, Error> {
        let variable = std::env::var_os(VARIABLE).filter(|value| !value.is_empty());
        match variable {
            Some(value) => Some(Self::parse(VARIABLE, &value.to_string_lossy())),
            None => chosen.map(|value| Self::parse("memory", value)),
        }
        .transpose()
    }

    fn parse(setting: &str, value: &str) -> Result<Self, Error> {
        match (&*value.trim().to_lowercase(), value.parse()) {
            ("off" | "none" | "never", _) => Ok(Self::Off),
            ("all" | "on" | "always", _) => Ok(Self::All),
            // A bare `60` is surely meant as a share.
            (_, Ok(Cap::Bytes(..=100))) => Err(Error::expected(setting, value, A_POLICY)),
            (_, Ok(cap)) => Ok(Self::Cap(cap)),
            _ => kept_blocks(Path::new(value))
                .map(|kept| Self::Plan {
                    kept,
                    is_checked: AtomicBool::new(false),
                })
                .map_err(|error| Error::expected(setting, value, &format!("{A_POLICY} ({error})"))),
        }
    }

    pub(crate) fn install(self) -> Tenure {
        let policy = Arc::new(self);
        CHOSEN
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .push(policy.clone());
        Tenure(policy)
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        let mut chosen = CHOSEN.write().unwrap_or_else(PoisonError::into_inner);
        chosen.retain(|policy| !Arc::ptr_eq(policy, &self.0));
    }
}

pub(super) fn recomputes(name: &Name, inputs: &[Tensor]) -> candle_core::Result<bool> {
    static WITHOUT_A_METER: LazyLock<Result<Arc<Policy>, String>> = LazyLock::new(|| {
        let policy = Policy::read(None).map_err(|error| error.to_string())?;
        Ok(policy.unwrap_or(Policy::Off).into())
    });
    let chosen = CHOSEN
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .last()
        .cloned();
    let policy = chosen
        .map_or_else(|| WITHOUT_A_METER.clone(), Ok)
        .map_err(candle_core::Error::msg)?;
    Ok(match &*policy {
        Policy::Off => false,
        Policy::All => true,
        Policy::Plan { kept, is_checked } => {
            // By the first call, the model has made all of its blocks.
            if !is_checked.swap(true, Ordering::Relaxed)
                && let Some(example) = kept.first()
                && !Name::is_any_claimed(kept)
            {
                warn(Warning::UnusedPlan(example.clone()));
            }
            !kept.contains(name.key())
        }
        Policy::Cap(size) => cap::recomputes(*size, name, inputs),
    })
}
