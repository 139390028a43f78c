//! The profiles of a saved predictor: the part of that file which a live run reads and updates.

use std::ops::Deref;
use std::path::Path;

use candle_meter_input::Error;
use candle_meter_record::Run;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Profile, predictor_file};

/// The most profiles that are kept. The oldest are dropped first.
const MAX_PROFILES: usize = 64;
/// Older profiles keep only their totals once the newer ones have so many nodes, of about 100 bytes each.
const MAX_NODES: usize = 200_000;

/// One profile for each model and device, the newest last.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Profile>")]
pub struct Profiles(Vec<Profile>);

/// A saved predictor. Only offline prediction understands its other fields, which pass through.
#[derive(Serialize, Deserialize)]
struct Saved {
    gpus: Box<RawValue>,
    measured: Box<RawValue>,
    profiles: Profiles,
}

impl Default for Saved {
    fn default() -> Self {
        let empty = || RawValue::from_string("[]".into()).unwrap_or_default();
        Self {
            gpus: empty(),
            measured: empty(),
            profiles: Profiles::default(),
        }
    }
}

impl From<Vec<Profile>> for Profiles {
    fn from(mut profiles: Vec<Profile>) -> Self {
        profiles.iter_mut().for_each(Profile::rebuild);
        Self(profiles)
    }
}

impl Deref for Profiles {
    type Target = [Profile];

    fn deref(&self) -> &[Profile] {
        &self.0
    }
}

impl Profiles {
    /// Reads the profiles of a saved predictor, or none if the file does not exist yet.
    pub fn open_or_new(path: &Path) -> Result<Self, Error> {
        match predictor_file::is_missing(path) {
            true => Ok(Self::default()),
            false => Ok(predictor_file::read::<Saved>(path)?.profiles),
        }
    }

    /// Merges these profiles into a saved predictor.
    pub fn save(self, path: &Path) -> Result<(), Error> {
        predictor_file::update(path, |saved: &mut Saved| saved.profiles.merge(self))
    }

    /// The profiles of earlier runs with the same name, on the same device.
    pub fn for_run(&self, run: &Run) -> Vec<Profile> {
        let identity = Profile::key_of(run);
        self.iter()
            .filter(|profile| profile.identity == identity)
            .cloned()
            .collect()
    }

    /// Adds a profile, replacing the one that it was continued from.
    pub fn keep(&mut self, mut profile: Profile) {
        profile.is_unsaved = true;
        self.0.retain(|other| !profile.is_same_setup(other));
        self.0.push(profile);
        self.trim();
    }

    /// Makes the profile that has learnt from this run the newest. Returns whether there is one.
    pub fn promote(&mut self, run_id: &str) -> bool {
        let has_run = |profile: &Profile| profile.runs.iter().any(|id| id == run_id);
        let Some(index) = self.iter().position(has_run).filter(|_| !run_id.is_empty()) else {
            return false;
        };
        self.0[index].is_unsaved = true;
        self.0[index..].rotate_left(1);
        true
    }

    /// Takes what `other` has learnt since it was read, and any profile that this lacks.
    pub fn merge(&mut self, other: Self) {
        let mut oldest = 0;
        for profile in other.0 {
            let index = self.0.iter().position(|known| profile.is_same_setup(known));
            match (index, profile.is_unsaved) {
                (Some(index), true) => {
                    let saved = self.0.remove(index);
                    self.0.push(profile.merged_with(saved));
                }
                (None, true) => self.0.push(profile),
                (Some(_), false) => {}
                (None, false) => {
                    self.0.insert(oldest.min(self.0.len()), profile);
                    oldest += 1;
                }
            }
        }
        self.trim();
    }

    fn trim(&mut self) {
        self.0.drain(..self.len().saturating_sub(MAX_PROFILES));
        let mut nodes = 0;
        for profile in self.0.iter_mut().rev() {
            if nodes > MAX_NODES {
                profile.samples = Default::default();
            }
            nodes += profile.samples.nodes();
        }
    }
}
