//! [`Predictor`], the store of everything that was learnt from a user's timings and runs, and its
//! file. The file holds measurements and not fitted weights, so that a later release can fit other
//! models.

use std::path::Path;
use std::sync::Arc;

use candle_meter_analysis::cost_model::Cpu;
use candle_meter_analysis::forecast::{Forecaster, Profile, Profiles, predictor_file};
use candle_meter_analysis::{Device, Gpus};
use candle_meter_input::{Error, in_file, invalid, require};
use candle_meter_record::{Host, Run};
use candle_meter_report::{StoredRank, StoredRun};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Subject, Timing};
use crate::network::Framework;
use crate::operator::Operator;

/// Beyond this, the oldest timings are dropped.
const MAX_TIMINGS_PER_DEVICE: usize = 100_000;
/// The driver keeps up to about this much of the total that `nvidia-smi` shows. An L40 has 46,068
/// MiB there, and CUDA reports 44.40 GiB.
const DRIVER_BYTES: f64 = (640 << 20) as f64;

/// The timings and the profiles of runs that predictions are based on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Predictor {
    /// The GPUs' spec sheets, including those that the user added.
    pub gpus: Gpus,
    /// This machine.
    #[serde(skip)]
    pub host: Option<Host>,
    measured: Vec<DeviceTimings>,
    profiles: Profiles,
}

/// One framework's timings on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeviceTimings {
    pub(crate) device: Device,
    /// The processor's name, if the device is a CPU.
    processor: Option<String>,
    pub(crate) framework: Framework,
    /// Each with its time in milliseconds, oldest first.
    pub(crate) timings: Vec<(Subject, f64)>,
    /// How many of the latest timings were added since the file was read.
    #[serde(skip)]
    unsaved: usize,
}

impl DeviceTimings {
    pub(crate) fn operators(&self) -> impl Iterator<Item = (&Operator, f64)> {
        self.timings
            .iter()
            .filter_map(|(subject, ms)| match subject {
                Subject::Operator(operator) => Some((operator, *ms)),
                Subject::Step(..) => None,
            })
    }

    fn matches(&self, device: &Device, processor: Option<&str>, framework: Framework) -> bool {
        self.framework == framework
            && self.device.has_same_speed(device)
            && self.processor.as_deref() == processor
    }

    fn drop_oldest(&mut self) {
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
            predictor.measured.iter().try_for_each(DeviceTimings::check)
        })?;
        Ok(predictor)
    }

    /// Like [`Self::open`], but returns an empty predictor if the file does not exist.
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

    /// Adds what `other` has learnt since its file was read, and anything else that `self` lacks.
    fn merge(&mut self, mut other: Self) {
        other.gpus.add_missing(std::mem::take(&mut self.gpus));
        self.gpus = other.gpus;
        for measured in other.measured {
            let matches = |known: &&mut DeviceTimings| {
                known.matches(
                    &measured.device,
                    measured.processor.as_deref(),
                    measured.framework,
                )
            };
            match self.measured.iter_mut().find(matches) {
                Some(known) => {
                    let saved = measured.timings.len().saturating_sub(measured.unsaved);
                    known.timings.extend(&measured.timings[saved..]);
                    known.drop_oldest();
                }
                None => self.measured.push(measured),
            }
        }
        self.profiles.merge(other.profiles);
    }

    /// Learns from a table's measured rows.
    pub fn learn_timings<'a>(&mut self, timings: impl IntoIterator<Item = &'a Timing>) {
        let here = self.processor();
        for Timing { case, ms, .. } in timings.into_iter().filter(|timing| !timing.is_suspect) {
            let processor = here.as_deref().filter(|_| case.device.is_cpu());
            let known = self
                .measured
                .iter()
                .position(|measured| measured.matches(&case.device, processor, case.framework));
            let index = known.unwrap_or_else(|| {
                let (device, framework) = (Device::clone(&case.device), case.framework);
                let processor = processor.map(String::from);
                self.measured.push(DeviceTimings {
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
        self.measured
            .iter_mut()
            .for_each(DeviceTimings::drop_oldest);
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
        let timings: Vec<_> = timings.iter().map(timing).collect();
        self.learn_timings(&timings);
    }

    /// Learns from the first rank of a stored run.
    pub fn learn_run(&mut self, stored: &StoredRun) -> Result<(), Error> {
        self.learn_rank(stored.first())
    }

    pub(crate) fn learn_rank(&mut self, rank: &StoredRank) -> Result<(), Error> {
        if rank.summary.complete && self.profiles.promote(&rank.run.id) {
            return Ok(());
        }
        let mut forecaster = Forecaster::new(&rank.run, self.profiles.for_run(&rank.run));
        rank.replay(&mut |record: &_| drop(forecaster.add(record)))?;
        let profile = forecaster.into_profile();
        let label = rank.run.label();
        self.profiles.keep(profile.ok_or_else(|| {
            invalid!("the run {label:?} has no detailed training step after its warm-up")
        })?);
        Ok(())
    }

    /// The spec sheet of a device: from the table, or else as the driver described it to a run.
    pub(crate) fn spec_sheet(&self, name: &str) -> Result<Device, Error> {
        self.gpus.find(name).or_else(|unknown| {
            let recorded = self.recorded_gpus().rfind(|gpu| gpu.name == name);
            recorded.cloned().ok_or(unknown)
        })
    }

    /// The memory that programs can use on `device`, which the user called `name`.
    ///
    /// GPUs of one model come in several sizes. The driver's name for a run's GPU means that very
    /// GPU. Any other name may mean that one or the table's, so the smaller counts.
    pub(crate) fn usable_bytes(&self, name: &str, device: &Device) -> Option<f64> {
        let is_named = |gpu: &&Device| gpu.name.eq_ignore_ascii_case(name);
        if let Some(gpu) = self.recorded_gpus().rfind(is_named) {
            return gpu.usable_bytes();
        }
        let is_same_model =
            |gpu: &&Device| self.gpus.find(&gpu.name).is_ok_and(|row| row == *device);
        let recorded = self.recorded_gpus().rfind(is_same_model);
        let in_table = device.usable_bytes().map(|total| total - DRIVER_BYTES);
        let sizes = [recorded.and_then(Device::usable_bytes), in_table];
        sizes.into_iter().flatten().reduce(f64::min)
    }

    /// The GPUs as the driver described them to runs, oldest first.
    fn recorded_gpus(&self) -> impl DoubleEndedIterator<Item = &Device> {
        self.profiles
            .iter()
            .filter_map(|profile| profile.gpu.as_ref())
    }

    /// Whether `run` has the same model and dtype as the run that was learnt last.
    pub(crate) fn is_run_of_latest_model(&self, run: &Run) -> bool {
        let mut profiles = self.profiles.iter();
        let own = profiles.rfind(|profile| profile.runs.contains(&run.id));
        own.zip(self.profiles.last())
            .is_some_and(|(own, latest)| own.dtype == latest.dtype && own.is_same_model(latest))
    }

    /// What the runs have taught, the latest last.
    pub fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    pub(crate) fn measured(&self) -> &[DeviceTimings] {
        &self.measured
    }

    /// `processor` tells one CPU from another.
    pub(crate) fn measured_on(
        &self,
        device: &Device,
        processor: Option<&str>,
        framework: Framework,
    ) -> Option<&DeviceTimings> {
        self.measured
            .iter()
            .find(|measured| measured.matches(device, processor, framework))
    }

    /// The profiles of the runs on a device, oldest first.
    pub(crate) fn runs_on(&self, device: &Device, processor: Option<&str>) -> Vec<&Profile> {
        let is_on_it = |run: &&Profile| {
            let name = &run.identity.device;
            run.identity.processor.as_deref() == processor
                && (*name == device.name
                    || self
                        .spec_sheet(name)
                        .is_ok_and(|own| own.has_same_speed(device)))
        };
        self.profiles.iter().filter(is_on_it).collect()
    }

    /// This machine's processor and its threads.
    pub(crate) fn processor(&self) -> Option<String> {
        self.host.as_ref().map(Host::processor)
    }

    /// Whether a run's `processor` is this machine's, with any number of threads.
    pub(crate) fn is_here(&self, processor: &str) -> bool {
        let model = |name: &str| name.rsplit_once(',').map(|(model, _)| model.to_owned());
        self.processor()
            .is_none_or(|own| model(&own) == model(processor))
    }

    pub(crate) fn own_cpu(&self) -> Option<Cpu> {
        self.host.as_ref().map(Cpu::of_host)
    }
}
