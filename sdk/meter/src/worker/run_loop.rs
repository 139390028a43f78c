//! The worker thread's loop, from a run's header to its end.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use candle_meter_energy::Sampler;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Clock, Dropped, End, Record, Run};

use super::assembler::Assembler;
use super::output::Output;
use super::peaks::PeakRecorder;
use super::{header, timeline};
use crate::capture::{self, TraceReceiver};
use crate::device::DeviceClock;
use crate::warning::Warning;

/// How often the worker looks for traces and writes. A kill loses about this much.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks once the run has ended but the device is still working. This is real time,
/// even on a test's clock.
const FINAL_TICK: Duration = Duration::from_millis(1);

/// How a run ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Finished,
    Dropped,
    Panic,
}

pub(super) struct RunLoop {
    pub(super) sampler: Option<io::Result<Sampler>>,
    pub(super) queue: TraceReceiver,
    pub(super) final_records: mpsc::Receiver<Record>,
    pub(super) output: Output,
    pub(super) assembler: Assembler,
    pub(super) ending: Arc<OnceLock<Ending>>,
    pub(super) started: Instant,
    pub(super) peaks: PeakRecorder,
    /// Measured before the first step, because it creates tensors and that step's are counted.
    pub(super) debug_build_slowdown: Option<f64>,
    pub(super) strays_before: u64,
}

impl RunLoop {
    pub(super) fn run(mut self, header: Run, clock: Option<DeviceClock>) {
        self.begin(header, clock);
        let ending = loop {
            // Read first: whatever was sent before the end is then sure to be in the queue.
            let ending = self.ending.get().copied();
            self.drain();
            match ending {
                Some(ending) if !self.queue.is_waiting() => break ending,
                Some(_) => thread::sleep(FINAL_TICK),
                None => clock::park_timeout(TICK),
            }
        };
        self.end(ending);
    }

    fn begin(&mut self, mut header: Run, clock: Option<DeviceClock>) {
        header::complete(&mut header);
        let untimed_gpu =
            (header.clock == Clock::Host && header.device != "cpu").then(|| header.device.clone());
        self.output.record(&Record::Run(header.into()));
        if let Some(Err(error)) = self.sampler.take_if(|sampler| sampler.is_err()) {
            self.output.warn(Warning::NoSampler(error));
        }
        if let Some(ratio) = self.debug_build_slowdown {
            self.output.warn(Warning::DebugBuild(ratio));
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
        let mut last_flush = clock::now();
        while let Some(mut trace) = self.queue.next_if(timeline::is_ready) {
            self.assembler.add(&mut trace, &mut self.output);
            self.queue.recycle(trace);
            self.queue.report_device_cost(self.assembler.device_cost);
            if std::mem::take(&mut self.assembler.found_a_slow_step) {
                self.queue.report_slow_step();
            }
            if clock::since(last_flush) > TICK {
                self.flush();
                last_flush = clock::now();
            }
        }
        self.flush();
    }

    fn flush(&mut self) {
        for event in self.sampler.iter().flatten().flat_map(Sampler::events) {
            self.output.add_sensor_event(event);
        }
        let steps = self.queue.take_dropped_steps();
        if steps > 0 {
            self.output.warn(Warning::Overflow);
            self.output.record(&Record::dropped_steps(steps));
        }
        if self.strays() > 0 {
            self.output.warn(Warning::StrayLayers);
        }
        self.assembler.memory.flush(&mut self.output);
        self.peaks.record_if_due(&mut self.output);
        self.output.tick(clock::since(self.started).into());
    }

    fn end(mut self, ending: Ending) {
        let end = End {
            duration_ns: clock::since(self.started).into(),
            finished: ending == Ending::Finished,
        };
        let sampler = self.sampler.take().and_then(Result::ok);
        for event in sampler.into_iter().flat_map(Sampler::stop) {
            self.output.add_sensor_event(event);
        }
        for record in self.final_records.try_iter() {
            self.output.record(&record);
        }
        self.peaks.record(&mut self.output);
        self.assembler
            .finish(ending != Ending::Finished, &mut self.output);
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
