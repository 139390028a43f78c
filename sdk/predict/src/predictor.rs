//! All that has been learnt, and the file that keeps it.
//!
//! The file holds measurements and not weights, so that a later release can fit other models to it.

use std::path::Path;
use std::sync::Arc;

use candle_meter_analysis::forecast::{Forecaster, Profile, Profiles, predictor_file};
use candle_meter_analysis::{Device, Gpus};
use candle_meter_input::{Error, in_file, invalid, require};
use candle_meter_record::Run;
use candle_meter_report::StoredRun;
use serde::{Deserialize, Serialize};

use crate::{Case, Framework, Operator, Subject, Timing};

/// The oldest go first.
const MAX_TIMINGS_PER_DEVICE: usize = 100_000;
/// The driver keeps up to about this much of the total that `nvidia-smi` shows. An L40 has 46,068 MiB
/// there, and CUDA reports 44.40 GiB.
const DRIVER_BYTES: f64 = (640 << 20) as f64;
/// Timings and runs that predictions can rest on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Predictor {
    /// With those that the user added.
    pub gpus: Gpus,
    /// This machine's processor and its threads, as [`Host::processor`](candle_meter_record::Host::processor) gives them.
    #[serde(skip)]
    pub processor: Option<String>,
    measured: Vec<Measured>,
    profiles: Profiles,
}

/// One framework's timings on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Measured {
    pub(crate) device: Device,
    /// Which one, if the device is a processor.
    processor: Option<String>,
    pub(crate) framework: Framework,
    pub(crate) timings: Vec<(Subject, f64)>,
    /// How many of the last were learnt since the file was read.
    #[serde(skip)]
    unsaved: usize,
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

    fn is_of(&self, device: &Device, processor: &Option<String>, framework: Framework) -> bool {
        self.framework == framework
            && self.device.is_twin_of(device)
            && self.processor == *processor
    }

    fn trim(&mut self) {
        self.timings
            .drain(..self.timings.len().saturating_sub(MAX_TIMINGS_PER_DEVICE));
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
        let predictor: Self = predictor_file::read(path)?;
        in_file(path, || {
            predictor.measured.iter().try_for_each(Measured::check)
        })?;
        Ok(predictor)
    }

    /// The same, but with no file there it is empty.
    pub fn open_or_new(path: &Path) -> Result<Self, Error> {
        match predictor_file::is_missing(path) {
            true => Ok(Self::default()),
            false => Self::open(path),
        }
    }

    /// Adds what this has learnt to the file.
    pub fn save(self, path: &Path) -> Result<(), Error> {
        predictor_file::update(path, |saved: &mut Self| saved.merge(self))
    }

    /// Takes what `other` has learnt since it was read, and whatever else this lacks.
    fn merge(&mut self, mut other: Self) {
        other.gpus.add_missing(std::mem::take(&mut self.gpus));
        self.gpus = other.gpus;
        for measured in other.measured {
            let is_alike = |known: &&mut Measured| {
                known.is_of(&measured.device, &measured.processor, measured.framework)
            };
            match self.measured.iter_mut().find(is_alike) {
                Some(known) => {
                    let saved = measured.timings.len().saturating_sub(measured.unsaved);
                    known.timings.extend(&measured.timings[saved..]);
                    known.trim();
                }
                None => self.measured.push(measured),
            }
        }
        self.profiles.merge(other.profiles);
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
                    unsaved: 0,
                });
                self.measured.len() - 1
            });
            self.measured[index].timings.push((case.subject, *ms));
            self.measured[index].unsaved += 1;
        }
        self.measured.iter_mut().for_each(Measured::trim);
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
        self.learn_timings(&timings.iter().map(timing).collect::<Vec<_>>());
    }

    /// Learns from the first rank of a stored run.
    pub fn learn_run(&mut self, stored: &StoredRun) -> Result<(), Error> {
        let rank = stored.first();
        if rank.summary.complete && self.profiles.promote(&rank.run.id) {
            return Ok(());
        }
        let mut forecaster = Forecaster::new(&rank.run, self.profiles.for_run(&rank.run));
        rank.replay(&mut |record: &_| drop(forecaster.take(record)))?;
        let profile = forecaster.into_profile();
        let label = rank.run.label();
        self.profiles.keep(profile.ok_or_else(|| {
            invalid!("the run {label:?} has no detailed training step after its warm-up")
        })?);
        Ok(())
    }

    /// The card of this name: from the table, or else as the driver described it to a run.
    pub(crate) fn card(&self, name: &str) -> Result<Device, Error> {
        self.gpus.find(name).or_else(|unknown| {
            let mut cards = self
                .profiles
                .iter()
                .filter_map(|profile| profile.card.as_ref());
            cards
                .rfind(|card| card.name == name)
                .cloned()
                .ok_or(unknown)
        })
    }

    /// The memory that programs can have on `device`, which was asked for by `name`. The driver's
    /// word counts first, as cards of one name come in several sizes.
    pub(crate) fn usable_bytes(&self, name: &str, device: &Device) -> Option<f64> {
        let mut cards = self
            .profiles
            .iter()
            .filter_map(|profile| profile.card.as_ref());
        match cards.rfind(|card| card.name.eq_ignore_ascii_case(name)) {
            Some(card) => card.usable_bytes(),
            None => Some(device.usable_bytes()? - DRIVER_BYTES),
        }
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

    /// Takes what a run has shown.
    pub fn keep(&mut self, profile: Profile) {
        self.profiles.keep(profile);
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
        let processor = self.processor.clone().filter(|_| device.is_cpu());
        self.measured
            .iter()
            .position(|measured| measured.is_of(device, &processor, framework))
    }
}
