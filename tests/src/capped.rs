//! A BERT under a memory cap, with its real peak from a counting allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};
use bert_trainer::checkpoint::Checkpoint;
use bert_trainer::options::Options;
use bert_trainer::text;
use bert_trainer::train::Trainer;
use candle_meter::{Detail, Meter, Metered, Summary};
use candle_nn::{AdamW, Optimizer};
use clap::Parser;

use crate::{allocations, elements, median};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The system's allocator, counted. A program that calls [`train`] makes it its own.
pub struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged, or fails.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= 1 << 20 && live_bytes() + layout.size() > LIMIT.load(Relaxed) {
            return std::ptr::null_mut();
        }
        allocations::note_allocation();
        PEAK.fetch_max(
            LIVE.fetch_add(layout.size(), Relaxed) + layout.size(),
            Relaxed,
        );
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        allocations::note_free(layout);
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// From now on, an allocation of a MiB or more fails if it would make the total exceed `bytes`.
pub fn limit_heap(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// The bytes that are allocated now.
pub fn live_bytes() -> usize {
    LIVE.load(Relaxed)
}

/// Returns what `work` returns, and the most bytes that it had allocated at once.
pub fn peak_bytes_in<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    (work(), PEAK.load(Relaxed) - before)
}

/// What a short run came to.
pub struct Outcome {
    /// The most bytes that the whole process had allocated at once.
    pub peak_bytes: f64,
    /// A hash of every bit of every gradient in every step.
    pub gradients: u64,
    /// The median time of a step.
    pub step_s: f64,
    /// The meter's summary.
    pub summary: Summary,
}

/// Trains a BERT of 12 layers with dropout, from the same weights and on the same batches each time.
pub fn train(arguments: &str, memory: &str, steps: usize, runs: &Path) -> Result<Outcome> {
    let text = text::built_in();
    let mut checkpoint = Checkpoint::open("tiny", &text)?;
    checkpoint.config.num_hidden_layers = 12;
    let options = Options::parse_from(["bert-trainer"].into_iter().chain(arguments.split(' ')));
    let (batch, seq) = (options.batch, options.seq);
    let mut trainer = Trainer::from_checkpoint(checkpoint, &text, options)?;
    let mut variables: Vec<_> = trainer
        .variables
        .data()
        .lock()
        .ok()
        .context("poisoned")?
        .clone()
        .into_iter()
        .collect();
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    let mut optimizer = Metered::<AdamW>::new(trainer.variables.all_vars(), Default::default())?;

    let meter = Meter::builder("capped")
        .dir(runs)
        .quiet(true)
        .vars(&trainer.variables);
    let meter = meter
        .detail(Detail::All)
        .warmup_steps(1)
        .memory(memory)
        .start()?;
    let (mut hash, mut seconds) = (DefaultHasher::new(), Vec::new());
    PEAK.store(0, Relaxed);
    for _ in 0..steps {
        let (step, start) = (meter.step(), std::time::Instant::now());
        step.samples(batch).tokens(batch * seq);
        let loss = trainer.model.loss(&trainer.batches.draw()?, true)?;
        let gradients = candle_meter::backward(&loss)?;
        optimizer.step(&gradients)?;
        drop((loss, step));
        seconds.push(start.elapsed().as_secs_f64());
        for (name, variable) in &variables {
            let gradient = gradients
                .get(variable)
                .with_context(|| format!("{name} has no gradient"))?;
            elements(gradient)?
                .into_iter()
                .for_each(|value| value.to_bits().hash(&mut hash));
        }
    }
    Ok(Outcome {
        peak_bytes: PEAK.load(Relaxed) as f64,
        gradients: hash.finish(),
        step_s: median(seconds.into_iter().skip(1)),
        summary: meter.finish()?,
    })
}
