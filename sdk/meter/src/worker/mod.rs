//! The meter's own thread: it waits for the device, turns traces into records, and feeds the sinks.

mod anchor;
mod assembler;
mod carried;
mod clocks;
mod cut;
mod declarations;
mod evidence;
mod inheritance;
mod instances;
mod job;
mod output;
mod parameters;
mod paths;
mod peaks;
mod prediction;
mod siblings;
mod step_counter;
mod timeline;
mod uses;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use candle_core::Device;
use candle_meter_energy::{GpuChoice, Sampler, SensorChoice};
use candle_meter_record::{Record, Run, clock};

use self::assembler::Assembler;
use self::job::Job;
pub(crate) use self::output::Output;
use self::output::SharedSummary;
use self::peaks::Peaks;
pub(crate) use self::prediction::Prediction;
use crate::device::DeviceClock;
use crate::queue::{self, Outbox};
use crate::settings::Settings;
use crate::warning::Warning;
use crate::{Progress, Summary, capture, optimisation};

/// How long the end of a run waits for a device or a disk that hangs.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Finished,
    Dropped,
    Panic,
}

pub(crate) struct Worker {
    thread: JoinHandle<()>,
    ending: Arc<OnceLock<Ending>>,
    /// Nothing is sent: it disconnects when the thread is done, which can be awaited with a timeout.
    done: std::sync::Mutex<mpsc::Receiver<()>>,
    summary: SharedSummary,
    last_records: mpsc::Sender<Record>,
}

impl Worker {
    pub(crate) fn spawn(
        header: Run,
        output: Output,
        clock: Option<DeviceClock>,
        settings: &Settings,
        (device, has_variables): (&Device, bool),
    ) -> io::Result<(Self, Outbox)> {
        let (sender, inbox) = queue::channel();
        let (running, done) = mpsc::channel();
        let (summary, ending) = (output.summary(), Arc::<OnceLock<_>>::default());
        let (last_records, added) = mpsc::channel();
        let started = clock::now();
        let sensors = sensors(settings, device, clock.as_ref());
        let job = Job {
            sampler: sensors.map(|sensors| Sampler::start(sensors, started)),
            inbox,
            added,
            output,
            assembler: Assembler::new(started, settings.warmup_steps, has_variables),
            ending: ending.clone(),
            started,
            peaks: Peaks::new(device),
            shortfall: optimisation::shortfall(),
            strays_before: capture::stray_layer_calls(),
        };
        let thread = clock::spawn("candle-meter", move || {
            let _running = running;
            job.run(header, clock);
        })?;
        let outbox = sender.waking(thread.thread().clone());
        let worker = Self {
            thread,
            ending,
            done: done.into(),
            summary,
            last_records,
        };
        Ok((worker, outbox))
    }

    pub(crate) fn add_record(&self, record: Record) {
        // A worker that has died is reported when the run ends.
        let _ = self.last_records.send(record);
    }

    pub(crate) fn progress(&self) -> Progress {
        self.summary.progress()
    }

    pub(crate) fn stop(self, ending: Ending) -> Summary {
        let _ = self.ending.set(ending);
        clock::unpark_to_end(self.thread.thread());
        let waited = self
            .done
            .into_inner()
            .map(|done| done.recv_timeout(PATIENCE));
        let finished =
            matches!(waited, Ok(Err(RecvTimeoutError::Disconnected))) && self.thread.join().is_ok();
        let mut summary = self.summary.get();
        if !finished {
            summary.findings.push(Warning::Unfinished.finding());
        }
        summary
    }
}

/// `None` if energy is off.
fn sensors(
    settings: &Settings,
    device: &Device,
    clock: Option<&DeviceClock>,
) -> Option<SensorChoice> {
    let gpus = match (&settings.energy.sensors.gpus, device) {
        (GpuChoice::InUse, Device::Cpu) => GpuChoice::Exactly(Vec::new()),
        (GpuChoice::InUse, Device::Metal(_)) => GpuChoice::Apple,
        (chosen, _) => chosen.clone(),
    };
    settings.energy.enabled.then(|| SensorChoice {
        gpus,
        training_gpu: clock.and_then(DeviceClock::uuid),
        most_local_ranks: settings.job.most_local_ranks(),
        ..settings.energy.sensors.clone()
    })
}
