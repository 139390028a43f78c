//! Decides which blocks are recomputed, by the [`MemoryPolicy`] that is in force in the process.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use candle_core::Tensor;
use candle_meter_analysis::plan::{Cap, kept_blocks};
use candle_meter_input::Variables;

use super::local::STATE;
use super::name::BlockName;
use crate::capture;
use crate::config::MemoryPolicy;
use crate::error::Error;
use crate::warning::Warning;

const VARIABLE: &str = "CANDLE_METER_MEMORY";
const EXPECTED_POLICY: &str =
    "`off`, `all`, a size such as 8GiB, a share such as 60%, or a file from `candle-meter plan`";
const EXPECTED_BYTES: &str = "more than 100 bytes: write `8 << 30` for 8 GiB";
const EXPECTED_PERCENT: &str = "a percentage from 1 to 1,000,000: write 60.0 for 60%";

/// The policies of the meters that exist. The last is in force.
static INSTALLED: RwLock<Vec<Arc<Policy>>> = RwLock::new(Vec::new());

/// A [`MemoryPolicy`] that has been checked, and whose plan file has been read.
#[derive(Debug)]
pub(crate) enum Policy {
    Off,
    All,
    /// A block that the plan does not name is recomputed, which is the safe side.
    Plan {
        kept: BTreeSet<String>,
        /// Whether the plan has been compared with the model's blocks.
        is_checked: AtomicBool,
    },
    Cap(Cap),
}

/// Keeps a policy in force for the whole process, until it is dropped.
pub(crate) struct PolicyGuard(Arc<Policy>);

impl Policy {
    /// The policy in the environment variable, or else the one that the program has `chosen`.
    pub(crate) fn resolve(chosen: Option<&MemoryPolicy>) -> Result<Option<Self>, Error> {
        const SETTING: &str = "memory";
        let refuse =
            |wrong, expected| Err(Error::expected(SETTING, format!("{wrong:?}"), expected));
        let policy = match (Variables::PROCESS.text(VARIABLE), chosen) {
            (Some(text), _) => Self::parse(VARIABLE, &text)?,
            (_, None) => return Ok(None),
            (_, Some(MemoryPolicy::Off)) => Self::Off,
            (_, Some(MemoryPolicy::All)) => Self::All,
            (_, Some(&MemoryPolicy::Bytes(bytes @ 101..))) => Self::Cap(Cap::Bytes(bytes)),
            (_, Some(&MemoryPolicy::Percent(percent @ 1.0..=1e6))) => {
                Self::Cap(Cap::Percent(percent))
            }
            (_, Some(wrong @ MemoryPolicy::Bytes(_))) => return refuse(wrong, EXPECTED_BYTES),
            (_, Some(wrong @ MemoryPolicy::Percent(_))) => return refuse(wrong, EXPECTED_PERCENT),
            (_, Some(MemoryPolicy::Plan(file))) => Self::plan(SETTING, file)?,
            (_, Some(MemoryPolicy::Text(text))) => Self::parse(SETTING, text)?,
        };
        Ok(Some(policy))
    }

    fn parse(setting: &str, text: &str) -> Result<Self, Error> {
        match &*text.trim().to_lowercase() {
            "off" | "none" | "never" => Ok(Self::Off),
            "all" | "on" | "always" => Ok(Self::All),
            _ => match text.parse() {
                // A bare `60` is surely meant as a percentage.
                Ok(Cap::Bytes(..=100)) => Err(Error::expected(setting, text, EXPECTED_POLICY)),
                Ok(cap) => Ok(Self::Cap(cap)),
                Err(_) => Self::plan(setting, Path::new(text)),
            },
        }
    }

    fn plan(setting: &str, file: &Path) -> Result<Self, Error> {
        let kept = kept_blocks(file).map_err(|error| {
            Error::expected(
                setting,
                file.display(),
                &format!("{EXPECTED_POLICY} ({error})"),
            )
        })?;
        let is_checked = AtomicBool::new(false);
        Ok(Self::Plan { kept, is_checked })
    }

    pub(crate) fn install(self) -> PolicyGuard {
        let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
        let policy = Arc::new(self);
        installed.push(policy.clone());
        PolicyGuard(policy)
    }
}

impl Drop for PolicyGuard {
    fn drop(&mut self) {
        let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
        installed.retain(|policy| !Arc::ptr_eq(policy, &self.0));
    }
}

/// The newest meter's policy, or else the one in the environment variable.
fn current() -> Result<Arc<Policy>, String> {
    static FROM_VARIABLE: LazyLock<Result<Arc<Policy>, String>> = LazyLock::new(|| {
        let policy = Policy::resolve(None).map_err(|error| error.to_string())?;
        Ok(policy.unwrap_or(Policy::Off).into())
    });
    let installed = INSTALLED.read().unwrap_or_else(PoisonError::into_inner);
    (installed.last().cloned()).map_or_else(|| FROM_VARIABLE.clone(), Ok)
}

pub(super) fn should_recompute(name: &BlockName, inputs: &[Tensor]) -> candle_core::Result<bool> {
    Ok(match &*current().map_err(candle_core::Error::msg)? {
        Policy::Off => false,
        Policy::All => true,
        Policy::Plan { kept, is_checked } => {
            // By the first call, the model has created all of its blocks.
            if !is_checked.swap(true, Relaxed)
                && let Some(example) = kept.first()
                && !BlockName::any_exists(kept)
            {
                capture::warn(Warning::UnusedPlan(example.clone()));
            }
            !kept.contains(name.key())
        }
        Policy::Cap(cap) => STATE.with(|state| {
            state
                .planner
                .borrow_mut()
                .should_recompute(*cap, name, inputs)
        }),
    })
}
