//! The profiles of a saved predictor: the part of that file which a live run reads and updates.

use std::ops::Deref;
use std::path::Path;

use candle_meter_input::Error;
use candle_meter_record::Run;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Profile, predictor_file};

/// The oldest go first.
const MAX_PROFILES: usize = 64;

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
        profiles.iter_mut().for_each(Profile::settle);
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
    /// Those of a saved predictor, or none if the file does not exist yet.
    pub fn open_or_new(path: &Path) -> Result<Self, Error> {
        match predictor_file::is_missing(path) {
            true => Ok(Self::default()),
            false => Ok(predictor_file::read::<Saved>(path)?.profiles),
        }
    }

    /// Merges them into a saved predictor.
    pub fn save(self, path: &Path) -> Result<(), Error> {
        predictor_file::update(path, |saved: &mut Saved| saved.profiles.merge(self))
    }

    /// What earlier runs of the same name have shown on the same device.
    pub fn for_run(&self, run: &Run) -> Vec<Profile> {
        let identity = Profile::identity_of(run);
        self.iter()
            .filter(|profile| profile.identity == identity)
            .cloned()
            .collect()
    }

    /// Takes a profile in place of the one that it grew from.
    pub fn keep(&mut self, mut profile: Profile) {
        profile.is_unsaved = true;
        self.0.retain(|other| !profile.continues(other));
        self.0.push(profile);
        self.trim();
    }

    /// Makes the profile that has learnt this run the newest. Returns whether there is one.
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
            let place = self.0.iter().position(|known| profile.continues(known));
            match (place, profile.is_unsaved) {
                (Some(place), true) => {
                    let saved = self.0.remove(place);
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
    }
}
