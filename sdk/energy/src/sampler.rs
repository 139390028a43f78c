//! The thread that reads the sensors. It is its own, as a driver may take long to answer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Nanos, Sensor, Window};
use cpu_time::ThreadTime;

use crate::Notice;
use crate::sensors::{self, Elapsed, SensorChoice, Source, Usage};

/// Some cards lose energy from a counter that is read much more often than this.
const WINDOW: Duration = Duration::from_secs(1);
/// An hour of windows, for a reader that is held up. What does not fit is a gap.
const BACKLOG: usize = 3600;
/// How long the end of a run waits for a driver that hangs.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the sampler has to tell.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's type says what it is")]
pub enum Event {
    Sensor(Sensor),
    Window(Window),
    Notice(Notice),
}

/// Reads the sensors until it is stopped or dropped.
pub struct Sampler {
    events: Receiver<Event>,
    running: Running,
}

/// Dropping it wakes the thread and ends it.
struct Running {
    thread: Thread,
    stopped: Arc<AtomicBool>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        clock::unpark_to_end(&self.thread);
    }
}

impl Sampler {
    /// Starts the thread and returns at once. Times count from `origin`.
    pub fn start(choice: SensorChoice, origin: Instant) -> io::Result<Self> {
        let (outbox, events) = mpsc::sync_channel(BACKLOG);
        let stopped = Arc::<AtomicBool>::default();
        let job = Job {
            period: choice.period,
            origin,
            outbox,
            stopped: stopped.clone(),
        };
        let handle = clock::spawn("candle-meter-power", move || {
            sensors::with_sources(&choice, |sources, notices| job.run(sources, notices));
        })?;
        let thread = handle.thread().clone();
        let running = Running { thread, stopped };
        Ok(Self { events, running })
    }

    /// What has come since the last call.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        self.events.try_iter()
    }

    /// Ends the last window now, and returns what is left.
    pub fn stop(self) -> Vec<Event> {
        drop(self.running);
        let mut events = Vec::new();
        loop {
            match self.events.recv_timeout(PATIENCE) {
                Ok(event) => events.push(event),
                Err(RecvTimeoutError::Disconnected) => return events,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        events.push(Event::Notice(Notice::Gap {
            sensor: "the run".into(),
            cause: "a sensor did not answer in time".into(),
        }));
        events
    }
}

struct Job {
    period: Duration,
    origin: Instant,
    outbox: SyncSender<Event>,
    stopped: Arc<AtomicBool>,
}

impl Job {
    fn run(&self, sources: &mut [Box<dyn Source + '_>], mut notices: Vec<Notice>) {
        for source in &*sources {
            self.send(Event::Sensor(source.sensor()));
        }
        let (mut start, mut usage) = (clock::now(), Usage::now());
        let mut own_time = ThreadTime::try_now().ok();
        for source in &mut *sources {
            source.begin(start);
        }
        loop {
            notices
                .drain(..)
                .for_each(|notice| self.send(Event::Notice(notice)));
            let (ticks, end, is_last) = self.tick_through_window(sources, start);
            let before = std::mem::replace(&mut usage, Usage::now());
            let elapsed = Elapsed {
                ticks: &ticks,
                end,
                is_last,
                process_cpu: usage.cpu_since(&before),
                resident_bytes: usage.resident_bytes,
            };
            let readings = sources
                .iter_mut()
                .map(|source| source.close(&elapsed, &mut notices));
            let readings = readings.collect();
            let own_before = std::mem::replace(&mut own_time, ThreadTime::try_now().ok());
            self.send(Event::Window(Window {
                start_ns: (start - self.origin).into(),
                readings,
                process_cpu_ns: elapsed.process_cpu,
                sampler_cpu_ns: (own_time.zip(own_before)).map(|(now, before)| {
                    now.as_duration()
                        .saturating_sub(before.as_duration())
                        .into()
                }),
                resident_bytes: usage.resident_bytes,
                ticks_ns: ticks,
            }));
            if is_last {
                return notices
                    .into_iter()
                    .for_each(|notice| self.send(Event::Notice(notice)));
            }
            start = end;
        }
    }

    /// Returns the ticks' lengths, when the last one ended, and whether the run ended with it.
    fn tick_through_window(
        &self,
        sources: &mut [Box<dyn Source + '_>],
        start: Instant,
    ) -> (Vec<Nanos>, Instant, bool) {
        let (mut ticks, mut last) = (Vec::new(), start);
        loop {
            let is_last = self.wait_for_tick();
            let now = clock::now();
            let tick = Nanos::from(now - std::mem::replace(&mut last, now));
            sources.iter_mut().for_each(|source| source.tick(tick));
            ticks.push(tick);
            if is_last || now - start + self.period / 2 >= WINDOW {
                return (ticks, now, is_last);
            }
        }
    }

    /// Returns whether the run ended first.
    fn wait_for_tick(&self) -> bool {
        // Ticks keep to one grid. Drifting, they would skip some of a sensor's readings.
        let now = clock::now();
        let into_period = (now - self.origin).as_nanos() % self.period.as_nanos();
        let deadline = now + (self.period - Duration::from_nanos(into_period as u64));
        while !self.stopped.load(Relaxed) {
            match deadline.saturating_duration_since(clock::now()) {
                Duration::ZERO => return false,
                wait => clock::park_timeout(wait),
            }
        }
        true
    }

    fn send(&self, event: Event) {
        let _ = self.outbox.try_send(event);
    }
}
