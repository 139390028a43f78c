//! A benchmark of inference.

mod arrivals;

use std::time::Duration;

use candle_core::{Device, Result};
use candle_meter_record::{
    DECODE_PHASE, FORWARD_PHASE, Inference, MemoryPeaks, PREFILL_PHASE, Record, WAIT_PHASE, clock,
};

use self::arrivals::Arrivals;
use crate::device::HeldPool;
use crate::{Error, Meter, MeterBuilder, Summary, gauge};

const MAX_REQUESTS: usize = 1_000_000;
const MAX_INTERVAL: Duration = Duration::from_secs(86_400);

/// Times a closure as a server would run it: latency, throughput, memory, energy and layers.
///
/// It is a run like any other, whose summary also has `inference`. Unlike a meter, it waits for the device.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_meter::{Benchmark, Meter};
/// # let (x, scratch) = (Tensor::new(&[1f32, -1.], &Device::Cpu)?, tempfile::tempdir()?);
/// # let meter = Meter::builder("gelu").dir(scratch.path());
/// let summary = Benchmark::new(meter).requests(100).forward(|| x.gelu())?;
/// assert_eq!(summary.inference.unwrap().requests, 100);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing runs until `forward` or `generate` is called"]
pub struct Benchmark {
    meter: MeterBuilder,
    warmup: usize,
    requests: usize,
    batch: usize,
    arrivals: Arrivals,
}

/// What [`Benchmark::generate`] asks its closure to do. These are all that there will be, as a
/// closure could not do a turn that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Forget the last request, such as its cache of keys and values. This is not timed.
    Reset,
    /// Run the prompt, which gives the first token.
    Prefill,
    /// Give the next token.
    Decode,
}

impl Benchmark {
    /// With this meter's name, device and settings.
    pub fn new(meter: MeterBuilder) -> Self {
        Self {
            meter,
            warmup: 3,
            requests: 20,
            batch: 1,
            arrivals: Arrivals::BackToBack,
        }
    }

    /// How many requests to run first, unmeasured; 3 by default.
    pub fn warmup(self, warmup: usize) -> Self {
        Self { warmup, ..self }
    }

    /// How many to measure, up to a million; 20 by default.
    pub fn requests(self, requests: usize) -> Self {
        Self { requests, ..self }
    }

    /// How many samples the closure works on; 1 by default.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Has requests arrive at a fixed interval, and not back to back. One that is early waits its turn.
    pub fn every(self, interval: Duration) -> Self {
        self.in_bursts(1, interval)
    }

    /// Has them arrive independently, at this mean interval.
    pub fn at_random(self, mean_interval: Duration) -> Self {
        let arrivals = Arrivals::Random(mean_interval);
        Self { arrivals, ..self }
    }

    /// Has so many arrive at once, at this interval.
    pub fn in_bursts(self, size: usize, interval: Duration) -> Self {
        let arrivals = Arrivals::Bursts(size, interval);
        Self { arrivals, ..self }
    }

    /// Measures requests that are one call of `pass`. It prints the summary, and returns it.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, and the first error of `pass` or of the device.
    pub fn forward<T>(self, mut pass: impl FnMut() -> Result<T>) -> Result<Summary> {
        self.run(None, |turn| match turn {
            Turn::Reset => Ok(()),
            _ => pass().map(|output| drop(std::hint::black_box(output))),
        })
    }

    /// Measures requests that generate so many tokens for each sample: a [`Turn::Reset`], a
    /// [`Turn::Prefill`], and a [`Turn::Decode`] for each token after the first.
    ///
    /// # Errors
    ///
    /// As for [`forward`](Self::forward).
    pub fn generate(
        self,
        new_tokens: usize,
        take: impl FnMut(Turn) -> Result<()>,
    ) -> Result<Summary> {
        self.run(Some(new_tokens), take)
    }

    fn check(&self, new_tokens: Option<usize>) -> std::result::Result<(), Error> {
        let (size, interval) = match self.arrivals {
            Arrivals::BackToBack => (1, Duration::ZERO),
            Arrivals::Bursts(size, interval) => (size, interval),
            Arrivals::Random(interval) => (1, interval),
        };
        if interval > MAX_INTERVAL {
            return Err(Error::expected(
                "the interval",
                format_args!("{interval:?}"),
                "at most a day",
            ));
        }
        let counts = [
            ("requests", self.requests),
            ("batch", self.batch),
            ("in_bursts", size),
            ("new_tokens", new_tokens.unwrap_or(1)),
        ];
        match counts
            .into_iter()
            .find(|(_, count)| !(1..=MAX_REQUESTS).contains(count))
        {
            Some((setting, count)) => Err(Error::expected(setting, count, "from 1 to a million")),
            None => Ok(()),
        }
    }

    fn run(
        self,
        new_tokens: Option<usize>,
        take: impl FnMut(Turn) -> Result<()>,
    ) -> Result<Summary> {
        self.check(new_tokens)?;
        let (builder, device) = self.meter.for_inference();
        // The waits below would otherwise put the mapping of memory into every timed part.
        let _pool = HeldPool::new(&device);
        let mut server = Server {
            take,
            device,
            batch: self.batch,
            new_tokens,
            first_memory: None,
        };
        // Before the meter starts, so that it is in none of the figures.
        let unmetered = Meter::off(String::new());
        (0..self.warmup).try_for_each(|_| server.serve(&unmetered).map(drop))?;

        gauge::forget_peaks(&server.device);
        let (meter, mut requests) = (builder.start()?, Vec::with_capacity(self.requests));
        let mut start = clock::now();
        for arrival in self.arrivals.times().take(self.requests) {
            if let Some(wait) = arrival.and_then(|arrival| arrival.checked_sub(clock::since(start)))
            {
                let _phase = meter.phase(WAIT_PHASE);
                clock::sleep(wait);
            }
            let queued = arrival.map_or(Duration::ZERO, |arrival| {
                clock::since(start).saturating_sub(arrival)
            });
            let [reset, first, rest] = server.serve(&meter)?;
            // Requests do not arrive during a reset, or it would be in their waits.
            start += reset;
            requests.push([queued, first, rest].map(Into::into));
        }
        meter.add_record(Record::Inference(Inference {
            batch: self.batch as u64,
            new_tokens: new_tokens.map(|tokens| tokens as u64),
            arrivals: self.arrivals.describe(),
            requests,
            memory: [
                server.first_memory.unwrap_or_default(),
                gauge::peaks(&server.device),
            ],
        }));
        Ok(meter.finish()?)
    }
}

struct Server<F> {
    take: F,
    device: Device,
    batch: usize,
    new_tokens: Option<usize>,
    first_memory: Option<MemoryPeaks>,
}

impl<F: FnMut(Turn) -> Result<()>> Server<F> {
    /// The times of the reset, of the first pass and of the rest.
    fn serve(&mut self, meter: &Meter) -> Result<[Duration; 3]> {
        let start = clock::now();
        (self.take)(Turn::Reset)?;
        self.device.synchronize()?;
        let reset = clock::since(start);
        let first = self.time(
            meter,
            self.new_tokens.map_or(FORWARD_PHASE, |_| PREFILL_PHASE),
            Turn::Prefill,
            1,
        )?;
        self.first_memory
            .get_or_insert_with(|| gauge::peaks(&self.device));
        match self.new_tokens {
            Some(tokens @ 2..) => Ok([
                reset,
                first,
                self.time(meter, DECODE_PHASE, Turn::Decode, tokens - 1)?,
            ]),
            _ => Ok([reset, first, Duration::ZERO]),
        }
    }

    fn time(&mut self, meter: &Meter, phase: &str, turn: Turn, passes: usize) -> Result<Duration> {
        let (_phase, start) = (meter.phase(phase), clock::now());
        for _ in 0..passes {
            let step = meter.step();
            match turn {
                Turn::Decode => step.tokens(self.batch),
                _ => step.samples(self.batch),
            };
            (self.take)(turn)?;
        }
        self.device.synchronize()?;
        Ok(clock::since(start))
    }
}
