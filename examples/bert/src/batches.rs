//! Masked sequences, drawn at random from one stream of tokens.

use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::index;
use rand::{Rng, SeedableRng};

use crate::vocabulary::{SpecialIds, Vocabulary};
use crate::{Error, Result};

/// The share of tokens to predict.
const MASKED_SHARE: f64 = 0.15;

/// Sequences of one length, so none needs padding.
pub struct Batch {
    /// `[batch, seq]` token ids, some of them hidden.
    pub tokens: Tensor,
    /// The positions to predict, as indices into the flattened batch.
    pub masked: Tensor,
    /// The original ids at those positions.
    pub targets: Tensor,
}

/// An endless iterator of batches.
#[derive(Clone)]
pub struct Batches {
    text: Vec<u32>,
    vocabulary_size: u32,
    special: SpecialIds,
    shape: (usize, usize),
    device: Device,
    rng: StdRng,
}

impl Batches {
    /// Training batches of `(batch, seq)` tokens, and validation batches from the last tenth of the
    /// text, which training never sees.
    pub fn split(
        text: &str,
        vocabulary: &Vocabulary,
        shape: (usize, usize),
        seed: u64,
        device: &Device,
    ) -> Result<(Self, Self)> {
        let mut training = vocabulary.encode(text)?;
        let (tokens, words) = (training.len(), shape.1 - 2);
        if tokens < 2 * words {
            return Err(Error::TextTooShort {
                tokens,
                needed: 2 * words,
            });
        }
        let validation = training.split_off(tokens - words.max(tokens / 10));
        let mut seeds = StdRng::seed_from_u64(seed);
        let mut batches = |text| Self {
            text,
            vocabulary_size: vocabulary.pieces().len() as u32,
            special: vocabulary.special,
            shape,
            device: device.clone(),
            rng: StdRng::from_rng(&mut seeds),
        };
        Ok((batches(training), batches(validation)))
    }

    /// The next batch.
    pub fn draw(&mut self) -> candle_core::Result<Batch> {
        let (sequences, words) = (self.shape.0, self.shape.1 - 2);
        let to_mask = (words as f64 * MASKED_SHARE).ceil() as usize;
        let (mut tokens, mut masked, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..sequences {
            let from = self.rng.random_range(0..=self.text.len() - words);
            tokens.push(self.special.start);
            let first_word = tokens.len();
            tokens.extend_from_slice(&self.text[from..from + words]);
            tokens.push(self.special.end);
            for word in index::sample(&mut self.rng, words, to_mask) {
                let token = &mut tokens[first_word + word];
                masked.push((first_word + word) as u32);
                targets.push(*token);
                // As in BERT, 10% are kept and 10% are random, as real text has no [MASK].
                match self.rng.random_range(0..10) {
                    0 => {}
                    1 => *token = self.rng.random_range(0..self.vocabulary_size),
                    _ => *token = self.special.mask,
                }
            }
        }
        Ok(Batch {
            tokens: Tensor::from_vec(tokens, self.shape, &self.device)?,
            masked: Tensor::new(masked, &self.device)?,
            targets: Tensor::new(targets, &self.device)?,
        })
    }
}

impl Iterator for Batches {
    type Item = candle_core::Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.draw())
    }
}
