//! What the meter's thread does, from a run's header to its end.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use candle_meter_energy::Sampler;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Clock, Dropped, End, Record, Run};

use super::assembler::Assembler;
use super::peaks::Peaks;
use super::{Ending, Output, timeline};
use crate::device::DeviceClock;
use crate::queue::Inbox;
use crate::warning::Warning;
use crate::{capture, header};

/// How often the worker looks for traces and writes. A kill loses about this much.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks when the run has ended and the device has not. A device keeps real time.
const LAST_TICKS: Duration = Duration::from_millis(1);

pub(super) struct Job {
    pub(super) sampler: Option<io::Result<Sampler>>,
    pub(super) inbox: Inbox,
    pub(super) added: mpsc::Receiver<Record>,
    pub(super) output: Output,
    pub(super) assembler: Assembler,
    pub(super) ending: Arc<OnceLock<Ending>>,
    pub(super) started: Instant,
    pub(super) peaks: Peaks,
    /// Measured before the first step, whose tensors are counted.
    pub(super) shortfall: Option<f64>,
    pub(super) strays_before: u64,
}

impl Job {
    pub(super) fn run(mut self, header: Run, clock: Option<DeviceClock>) {
        self.begin(header, clock);
        let ending = loop {
            // Read first: whatever was sent before the end is then sure to be in the queue.
            let ending = self.ending.get().copied();
            self.drain();
            match ending {
                Some(ending) if !self.inbox.is_waiting() => break ending,
                Some(_) => thread::sleep(LAST_TICKS),
                None => clock::park_timeout(TICK),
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
        let mut last_flush = clock::now();
        while let Some(mut trace) = self.inbox.next_if(timeline::is_ready) {
            self.assembler.add(&mut trace, &mut self.output);
            self.inbox.recycle(trace);
            self.inbox.report_device_cost(self.assembler.device_cost);
            if std::mem::take(&mut self.assembler.found_a_slow_step) {
                self.inbox.report_slow_step();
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
        self.output.advance(clock::since(self.started).into());
    }

    fn end(mut self, ending: Ending) {
        let end = End {
            duration_ns: clock::since(self.started).into(),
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
