//! The meter's handle to its worker thread: it starts the thread, and waits for it at the end.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use candle_core::Device;
use candle_meter_analysis::{Progress, Summary};
use candle_meter_energy::{GpuChoice, Sampler, SensorChoice};
use candle_meter_record::{Record, Run, clock};

use super::assembler::Assembler;
use super::debug_build::debug_build_slowdown;
use super::output::{Output, SharedSummary};
use super::peaks::PeakRecorder;
use super::run_loop::{Ending, RunLoop};
use crate::capture::{self, Instruments, TraceSender};
use crate::config::Settings;
use crate::device::DeviceClock;
use crate::warning::Warning;

/// How long the end of a run waits for a device or a disk that hangs.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Worker {
    thread: JoinHandle<()>,
    ending: Arc<OnceLock<Ending>>,
    /// Nothing is sent on it. It disconnects when the thread ends, which, unlike a join, can be
    /// awaited with a timeout.
    done: Mutex<mpsc::Receiver<()>>,
    summary: SharedSummary,
    final_records: mpsc::Sender<Record>,
}

impl Worker {
    /// Also returns the training threads' end of the queue.
    pub(crate) fn spawn(
        header: Run,
        output: Output,
        Instruments {
            clock,
            id_sampler,
            memory,
        }: Instruments,
        settings: &Settings,
        device: &Device,
        has_variables: bool,
    ) -> io::Result<(Self, TraceSender)> {
        let (mut sender, queue) = capture::trace_queue();
        let (running, done) = mpsc::channel();
        let (summary, ending) = (output.summary(), Arc::<OnceLock<_>>::default());
        let (final_records, final_records_receiver) = mpsc::channel();
        let started = clock::now();
        let sensors = choose_sensors(settings, device, clock.as_ref());
        let run_loop = RunLoop {
            sampler: sensors.map(|sensors| Sampler::start(sensors, started)),
            queue,
            final_records: final_records_receiver,
            output,
            assembler: Assembler::new(
                started,
                settings.warmup_steps,
                has_variables,
                id_sampler,
                memory.sampler,
            ),
            ending: ending.clone(),
            started,
            peaks: PeakRecorder::new(device),
            debug_build_slowdown: debug_build_slowdown(),
            strays_before: capture::stray_layer_calls(),
        };
        let thread = clock::spawn("candle-meter", move || {
            let _running = running;
            run_loop.run(header, clock);
        })?;
        sender.set_worker(thread.thread().clone());
        let worker = Self {
            thread,
            ending,
            done: done.into(),
            summary,
            final_records,
        };
        Ok((worker, sender))
    }

    /// Adds a record that is written when the run ends.
    pub(crate) fn add_final_record(&self, record: Record) {
        // A worker that has died is reported when the run ends.
        let _ = self.final_records.send(record);
    }

    pub(crate) fn progress(&self, has_backlog: bool) -> Progress {
        self.summary.progress(has_backlog)
    }

    pub(crate) fn stop(self, ending: Ending) -> Summary {
        let _ = self.ending.set(ending);
        clock::unpark_to_end(self.thread.thread());
        let waited = (self.done.into_inner()).map(|done| done.recv_timeout(STOP_TIMEOUT));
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
fn choose_sensors(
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
        max_local_ranks: settings.job.max_local_ranks(),
        ..settings.energy.sensors.clone()
    })
}
