//! The meter's own thread: it waits for the device, turns traces into records, and feeds the sinks.

mod anchor;
mod assembler;
mod clocks;
mod cut;
mod declarations;
mod evidence;
mod inheritance;
mod instances;
mod output;
mod parameters;
mod paths;
mod peaks;
mod prediction;
mod step_counter;
mod timeline;
mod uses;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use candle_core::Device;
use candle_meter_energy::{GpuChoice, Sampler, SensorChoice};
use candle_meter_record::{Clock, Dropped, End, Record, Run};
use quanta::Instant;

use self::assembler::Assembler;
pub(crate) use self::output::Output;
use self::output::SharedSummary;
use self::peaks::Peaks;
pub(crate) use self::prediction::Prediction;
use crate::device::DeviceClock;
use crate::queue::{self, Inbox, Outbox};
use crate::settings::Settings;
use crate::warning::Warning;
use crate::{Progress, Summary, capture, header, optimisation};

/// How often the worker looks for traces and writes. A kill loses about this much.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks when the run has ended and the device has not.
const LAST_TICKS: Duration = Duration::from_millis(1);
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
        let started = Instant::now();
        let sensors = sensors(settings, &header, clock.as_ref());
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
        let thread = thread::Builder::new()
            .name("candle-meter".into())
            .spawn(move || {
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
        self.thread.thread().unpark();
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
fn sensors(settings: &Settings, header: &Run, clock: Option<&DeviceClock>) -> Option<SensorChoice> {
    let gpus = match &settings.energy.gpus {
        Some(uuids) => GpuChoice::Exactly(uuids.clone()),
        None if header.device == "cpu" => GpuChoice::Exactly(Vec::new()),
        None => GpuChoice::InUse(clock.and_then(DeviceClock::uuid)),
    };
    settings.energy.enabled.then(|| SensorChoice {
        gpus,
        most_local_ranks: settings.job.most_local_ranks(),
        ..settings.energy.sensors.clone()
    })
}

struct Job {
    sampler: Option<io::Result<Sampler>>,
    inbox: Inbox,
    added: mpsc::Receiver<Record>,
    output: Output,
    assembler: Assembler,
    ending: Arc<OnceLock<Ending>>,
    started: Instant,
    peaks: Peaks,
    /// Measured before the first step, whose tensors are counted.
    shortfall: Option<f64>,
    strays_before: u64,
}

impl Job {
    fn run(mut self, header: Run, clock: Option<DeviceClock>) {
        self.begin(header, clock);
        let ending = loop {
            // Read first: whatever was sent before the end is then sure to be in the queue.
            let ending = self.ending.get().copied();
            self.drain();
            match ending {
                Some(ending) if !self.inbox.is_waiting() => break ending,
                Some(_) => thread::sleep(LAST_TICKS),
                None => thread::park_timeout(TICK),
            }
        };
        self.end(ending);
    }

    fn begin(&mut self, mut header: Run, clock: Option<DeviceClock>) {
        header.host = header::host();
        let untimed_gpu =
            (header.clock == Clock::Host && header.device != "cpu").then(|| header.device.clone());
        self.output.record(&Record::Run(header.into()));
        if let Some(Err(error)) = self.sampler.take_if(|sampler| sampler.is_err()) {
            self.output.warn(Warning::NoSampler(error));
        }
        if let Some(copies) = self.shortfall {
            self.output.warn(Warning::DebugBuild(copies));
        }
        if let Some(device) = untimed_gpu {
            let advice = match device.starts_with("cuda") {
                true => "Turn on candle-meter's feature `cuda` for the device's own times.",
                false => "Only CUDA devices can be timed by their own clock.",
            };
            self.output.warn(Warning::HostClock { device, advice });
        }
        if let Some(Err(fault)) = clock.as_ref().map(DeviceClock::prepare_to_read) {
            self.output.warn(Warning::DeviceClock(fault));
        }
    }

    fn drain(&mut self) {
        let mut last_flush = Instant::now();
        while let Some(mut trace) = self.inbox.next_if(timeline::is_ready) {
            self.assembler.add(&mut trace, &mut self.output);
            self.inbox.recycle(trace);
            if std::mem::take(&mut self.assembler.found_a_slow_step) {
                self.inbox.report_slow_step();
            }
            if last_flush.elapsed() > TICK {
                self.flush();
                last_flush = Instant::now();
            }
        }
        self.flush();
    }

    fn flush(&mut self) {
        for event in self.sampler.iter().flatten().flat_map(Sampler::events) {
            self.output.take(event);
        }
        let steps = self.inbox.take_dropped_steps();
        if steps > 0 {
            self.output.warn(Warning::Overflow);
            self.output.record(&Record::dropped_steps(steps));
        }
        if self.strays() > 0 {
            self.output.warn(Warning::StrayLayers);
        }
        self.peaks.now_and_then(&mut self.output);
        self.output.advance(self.started.elapsed().into());
    }

    fn end(mut self, ending: Ending) {
        let end = End {
            duration_ns: self.started.elapsed().into(),
            finished: ending == Ending::Finished,
        };
        for event in self
            .sampler
            .take()
            .into_iter()
            .flatten()
            .flat_map(Sampler::stop)
        {
            self.output.take(event);
        }
        self.added
            .try_iter()
            .for_each(|record| self.output.record(&record));
        self.peaks.now(&mut self.output);
        self.assembler.finish(&mut self.output);
        let layer_calls = self.strays();
        if layer_calls > 0 {
            self.output.record(&Record::Dropped(Dropped {
                layer_calls,
                ..Dropped::default()
            }));
        }
        self.output.close((ending != Ending::Panic).then_some(end));
    }

    fn strays(&self) -> u64 {
        capture::stray_layer_calls() - self.strays_before
    }
}
