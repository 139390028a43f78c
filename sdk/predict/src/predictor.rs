//! All that has been learnt, and the file that keeps it.
//!
//! The file holds measurements and not weights, so that a later release can fit other models to it.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;

use candle_meter_record::Run;
use candle_meter_report::StoredRun;
use serde::{Deserialize, Serialize};

use crate::error::{in_file, invalid, require};
use crate::{
    Case, Device, Error, Forecaster, Framework, Gpus, Operator, Profile, Subject, Timing, file,
};

const FORMAT: &str = "candle-meter predictor";
const FORMAT_VERSION: u32 = 1;
const MAX_MIB: u64 = 256;
/// The oldest go first.
const MAX_TIMINGS_PER_DEVICE: usize = 100_000;
const MAX_PROFILES: usize = 64;

/// Timings and runs that predictions can rest on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Predictor {
    /// With those that the user added.
    pub gpus: Gpus,
    /// This machine's processor and its threads, as [`Host::processor`](candle_meter_record::Host::processor) gives them.
    #[serde(skip)]
    pub processor: Option<String>,
    measured: Vec<Measured>,
    /// The newest last.
    profiles: Vec<Profile>,
}

/// One framework's timings on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Measured {
    pub(crate) device: Device,
    /// Which one, if the device is a processor.
    processor: Option<String>,
    pub(crate) framework: Framework,
    pub(crate) timings: Vec<(Subject, f64)>,
}

#[derive(Serialize, Deserialize)]
struct Stored<Content> {
    format: String,
    format_version: u32,
    content: Content,
}

impl Measured {
    pub(crate) fn operators(&self) -> impl Iterator<Item = (&Operator, f64)> {
        self.timings
            .iter()
            .filter_map(|(subject, ms)| match subject {
                Subject::Operator(operator) => Some((operator, *ms)),
                Subject::Step(..) => None,
            })
    }

    fn check(&self) -> Result<(), Error> {
        self.timings.iter().try_for_each(|(subject, ms)| {
            require!(*ms > 0.0, "it has a time of {ms} ms");
            match subject {
                Subject::Operator(operator) => operator.check(),
                Subject::Step(model, workload) => model.check().and(workload.check()),
            }
        })
    }
}

impl Predictor {
    /// Reads a saved predictor.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let text = in_file(path, || file::read(path, MAX_MIB))?;
        let foreign = format!("{} is not a saved predictor", path.display());
        let header = serde_json::from_str::<Stored<serde::de::IgnoredAny>>(&text)
            .map_err(|error| invalid!("{foreign}, or is damaged: {error}"))?;
        require!(header.format == FORMAT, "{foreign}");
        if header.format_version > FORMAT_VERSION {
            return Err(Error::Newer {
                path: path.into(),
                found: header.format_version,
            });
        }
        in_file(path, || {
            let mut predictor = serde_json::from_str::<Stored<Self>>(&text)?.content;
            predictor.measured.iter().try_for_each(Measured::check)?;
            predictor.profiles.iter_mut().for_each(Profile::settle);
            Ok(predictor)
        })
    }

    /// The same, but with no file there it is empty.
    pub fn open_or_new(path: &Path) -> Result<Self, Error> {
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            _ => Self::open(path),
        }
    }

    /// Replaces the file at once, so that no reader sees half of it. Any other kind of file is left alone.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        Self::open_or_new(path)?;
        in_file(path, || {
            let path = std::path::absolute(path)?;
            let folder = path.parent().unwrap_or(&path);
            std::fs::create_dir_all(folder)?;
            // Opened as any file is, so that it gets the usual permissions.
            let draft =
                tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
            let mut writer = BufWriter::new(draft.as_file());
            let stored = Stored {
                format: FORMAT.to_owned(),
                format_version: FORMAT_VERSION,
                content: self,
            };
            serde_json::to_writer(&mut writer, &stored)?;
            writer.flush()?;
            drop(writer);
            draft.persist(&path).map_err(|error| error.error)?;
            Ok(())
        })
    }

    /// Learns from a table's measured rows.
    pub fn learn_timings<'a>(&mut self, timings: impl IntoIterator<Item = &'a Timing>) {
        for Timing { case, ms, .. } in timings.into_iter().filter(|timing| !timing.is_suspect) {
            let known = self.place_of(&case.device, case.framework);
            let index = known.unwrap_or_else(|| {
                let (device, framework) = (Device::clone(&case.device), case.framework);
                let processor = self.processor.clone().filter(|_| device.is_cpu());
                self.measured.push(Measured {
                    device,
                    processor,
                    framework,
                    timings: Vec::new(),
                });
                self.measured.len() - 1
            });
            self.measured[index].timings.push((case.subject, *ms));
        }
        for Measured { timings, .. } in &mut self.measured {
            timings.drain(..timings.len().saturating_sub(MAX_TIMINGS_PER_DEVICE));
        }
    }

    /// Learns from timings of candle's operators on this machine's processor.
    pub fn learn_calibration(&mut self, timings: &[(Operator, f64)]) {
        let (device, framework) = (Arc::new(Device::cpu()), Framework::Candle);
        let timing = |&(operator, ms): &(Operator, f64)| Timing {
            case: Case {
                device: device.clone(),
                framework,
                subject: Subject::Operator(operator),
            },
            ms,
            is_suspect: false,
        };
        self.learn_timings(&Vec::from_iter(timings.iter().map(timing)));
    }

    /// Learns from the first rank of a stored run.
    pub fn learn_run(&mut self, stored: &StoredRun) -> Result<(), Error> {
        let rank = stored.first();
        let known = self
            .profiles
            .iter()
            .position(|profile| profile.runs.contains(&rank.run.id));
        if let Some(index) = known.filter(|_| !rank.run.id.is_empty() && rank.summary.complete) {
            self.profiles[index..].rotate_left(1);
            return Ok(());
        }
        let mut forecaster = Forecaster::new(&rank.run, self.profiles_for(&rank.run));
        rank.replay(&mut |record: &_| drop(forecaster.take(record)))?;
        let profile = forecaster.into_profile();
        let label = rank.run.label();
        self.keep(profile.ok_or_else(|| {
            invalid!("the run {label:?} has no detailed training step after its warm-up")
        })?);
        Ok(())
    }

    /// What earlier runs of the same name have shown on the same device.
    pub fn profiles_for(&self, run: &Run) -> Vec<Profile> {
        let identity = Profile::identity_of(run);
        self.profiles
            .iter()
            .filter(|profile| profile.identity == identity)
            .cloned()
            .collect()
    }

    /// Takes a profile in place of the one that it grew from.
    pub fn keep(&mut self, profile: Profile) {
        self.profiles.retain(|other| !profile.continues(other));
        self.profiles.push(profile);
        self.profiles
            .drain(..self.profiles.len().saturating_sub(MAX_PROFILES));
    }

    pub(crate) fn is_of_the_latest_model(&self, run: &Run) -> bool {
        let own = self
            .profiles
            .iter()
            .rfind(|profile| profile.runs.contains(&run.id));
        own.zip(self.profiles.last()).is_some_and(|(own, latest)| {
            own.dtype == latest.dtype && own.is_of_the_model_of(latest)
        })
    }

    pub(crate) fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    pub(crate) fn measured(&self) -> &[Measured] {
        &self.measured
    }

    pub(crate) fn measured_on(&self, device: &Device, framework: Framework) -> Option<&Measured> {
        self.measured.get(self.place_of(device, framework)?)
    }

    fn place_of(&self, device: &Device, framework: Framework) -> Option<usize> {
        let processor = self.processor.as_ref().filter(|_| device.is_cpu());
        let is_it = |it: &Measured| {
            it.framework == framework
                && it.device.is_twin_of(device)
                && it.processor.as_ref() == processor
        };
        self.measured.iter().position(is_it)
    }
}
