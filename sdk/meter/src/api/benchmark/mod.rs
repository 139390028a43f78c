//! [`Benchmark`], which measures inference by running a closure under a meter.

mod arrivals;

use std::time::Duration;

use candle_core::{Device, Result};
use candle_meter_analysis::Summary;
use candle_meter_record::{
    DECODE_PHASE, FORWARD_PHASE, Inference, MemoryPeaks, PREFILL_PHASE, Record, WAIT_PHASE, clock,
};

use self::arrivals::Arrivals;
use super::builder::MeterBuilder;
use super::meter::Meter;
use crate::device::PoolRetention;
use crate::error::Error;
use crate::memory::gauge;

const MAX_REQUESTS: usize = 1_000_000;
const MAX_INTERVAL: Duration = Duration::from_secs(86_400);

/// Times a closure as a server would run it: latency, throughput, memory, energy and layers.
///
/// It is an ordinary run, whose summary also has `inference`. Unlike a meter, it waits for the
/// device.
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

/// What [`Benchmark::generate`] asks its closure to do. No variant will be added, because an
/// existing closure could not handle it.
///
/// ```
/// # use candle_meter::Turn;
/// fn take_turn(turn: Turn, cache: &mut Vec<u32>) {
///     match turn {
///         Turn::Reset => cache.clear(),
///         Turn::Prefill => cache.extend([101, 7592]),
///         Turn::Decode => cache.push(2088),
///     }
/// }
/// ```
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
    /// Creates a benchmark with this meter's name, device and settings.
    ///
    /// ```
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert").quiet(true));
    /// ```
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
    ///
    /// ```
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).warmup(10);
    /// ```
    pub fn warmup(self, warmup: usize) -> Self {
        Self { warmup, ..self }
    }

    /// How many requests to measure, up to a million; 20 by default.
    ///
    /// ```
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).requests(1000);
    /// ```
    pub fn requests(self, requests: usize) -> Self {
        Self { requests, ..self }
    }

    /// How many samples the closure works on; 1 by default.
    ///
    /// ```
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).batch(8);
    /// ```
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Makes requests arrive at a fixed interval instead of back to back. A request that arrives
    /// while another runs waits in a queue.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).every(Duration::from_millis(50));
    /// ```
    pub fn every(self, interval: Duration) -> Self {
        self.in_bursts(1, interval)
    }

    /// Makes requests arrive at random, as a Poisson process with this mean interval.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).at_random(Duration::from_millis(50));
    /// ```
    pub fn at_random(self, mean_interval: Duration) -> Self {
        let arrivals = Arrivals::Random(mean_interval);
        Self { arrivals, ..self }
    }

    /// Makes `size` requests arrive at once, at this interval.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use candle_meter::{Benchmark, Meter};
    /// let benchmark = Benchmark::new(Meter::builder("bert")).in_bursts(16, Duration::from_secs(1));
    /// ```
    pub fn in_bursts(self, size: usize, interval: Duration) -> Self {
        let arrivals = Arrivals::Bursts(size, interval);
        Self { arrivals, ..self }
    }

    /// Measures requests that are one call of `pass`. It prints the summary, and returns it.
    ///
    /// ```
    /// # use candle_core::{Module, Result, Tensor};
    /// # use candle_meter::{Benchmark, Meter};
    /// # fn example(model: candle_nn::Linear, x: Tensor) -> Result<()> {
    /// let summary = Benchmark::new(Meter::builder("dense")).forward(|| model.forward(&x))?;
    /// # Ok(())
    /// # }
    /// ```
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

    /// Measures requests that generate `new_tokens` for each sample: a [`Turn::Reset`], a
    /// [`Turn::Prefill`], and a [`Turn::Decode`] for each token after the first.
    ///
    /// ```
    /// # use candle_core::Result;
    /// # use candle_meter::{Benchmark, Meter, Turn};
    /// # struct Model;
    /// # impl Model {
    /// #     fn clear_cache(&mut self) -> Result<()> { Ok(()) }
    /// #     fn run_prompt(&mut self) -> Result<()> { Ok(()) }
    /// #     fn next_token(&mut self) -> Result<()> { Ok(()) }
    /// # }
    /// # fn example(mut model: Model) -> Result<()> {
    /// let summary = Benchmark::new(Meter::builder("llama")).generate(64, |turn| match turn {
    ///     Turn::Reset => model.clear_cache(),
    ///     Turn::Prefill => model.run_prompt(),
    ///     Turn::Decode => model.next_token(),
    /// })?;
    /// # Ok(())
    /// # }
    /// ```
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
            let interval = format!("{interval:?}");
            return Err(Error::expected("the interval", interval, "at most a day"));
        }
        let counts = [
            ("requests", self.requests),
            ("batch", self.batch),
            ("in_bursts", size),
            ("new_tokens", new_tokens.unwrap_or(1)),
        ];
        for (setting, count) in counts {
            if !(1..=MAX_REQUESTS).contains(&count) {
                return Err(Error::expected(setting, count, "from 1 to a million"));
            }
        }
        Ok(())
    }

    fn run(
        self,
        new_tokens: Option<usize>,
        take: impl FnMut(Turn) -> Result<()>,
    ) -> Result<Summary> {
        self.check(new_tokens)?;
        let (builder, device) = self.meter.for_inference();
        // Otherwise each wait below would release the pool's memory, and mapping it again would be
        // timed.
        let _pool = PoolRetention::new(&device);
        let mut runner = RequestRunner {
            take,
            device,
            batch: self.batch,
            new_tokens,
            first_memory: None,
        };
        // The warm-up runs before the meter starts, so that it is in none of the figures.
        let unmetered = Meter::off(String::new());
        (0..self.warmup).try_for_each(|_| runner.serve(&unmetered).map(drop))?;

        gauge::reset_peaks(&runner.device);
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
            let [reset, first, rest] = runner.serve(&meter)?;
            // The schedule pauses during a reset, which would otherwise count as time in the queue.
            start += reset;
            requests.push([queued, first, rest].map(Into::into));
        }
        meter.add_final_record(Record::Inference(Inference {
            batch: self.batch as u64,
            new_tokens: new_tokens.map(|tokens| tokens as u64),
            arrivals: self.arrivals.describe(),
            requests,
            memory: [
                runner.first_memory.unwrap_or_default(),
                gauge::benchmark_peaks(&runner.device),
            ],
        }));
        Ok(meter.finish()?)
    }
}

struct RequestRunner<F> {
    take: F,
    device: Device,
    batch: usize,
    new_tokens: Option<usize>,
    first_memory: Option<MemoryPeaks>,
}

impl<F: FnMut(Turn) -> Result<()>> RequestRunner<F> {
    /// Serves one request. Returns the times of the reset, of the first pass and of the other
    /// passes.
    fn serve(&mut self, meter: &Meter) -> Result<[Duration; 3]> {
        let start = clock::now();
        (self.take)(Turn::Reset)?;
        self.device.synchronize()?;
        let reset = clock::since(start);
        let phase = self.new_tokens.map_or(FORWARD_PHASE, |_| PREFILL_PHASE);
        let first = self.time(meter, phase, Turn::Prefill, 1)?;
        self.first_memory
            .get_or_insert_with(|| gauge::benchmark_peaks(&self.device));
        let rest = match self.new_tokens {
            Some(tokens @ 2..) => self.time(meter, DECODE_PHASE, Turn::Decode, tokens - 1)?,
            _ => Duration::ZERO,
        };
        Ok([reset, first, rest])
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
