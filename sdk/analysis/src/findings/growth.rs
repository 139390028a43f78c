//! Memory that rises steadily with the steps.

use candle_meter_record::{Finding, FindingCode};

use crate::text::cell;

/// Memory must have risen from each of so many stretches to the next.
const STRETCHES: usize = 8;
/// No rise may be less than this part of the mean one, so that a jump or a plateau does not count.
const EVENNESS: f64 = 0.3;
/// Together they must come to both of these.
const LEAST_BYTES: u64 = 64 << 20;
const LEAST_SHARE: f64 = 0.1;
/// Stretches of 2, 4, 8 steps and so on, so that a slow leak shows through any noise in the end.
const SCALES: usize = 20;

#[derive(Default)]
pub(super) struct Growth([Vec<Stretch>; SCALES]);

#[derive(Clone, Copy)]
struct Stretch {
    first_step: u64,
    /// Memory swings within a step, but what is left at its lowest has been kept.
    least_bytes: u64,
}

impl Growth {
    /// Takes a reading of `whose` memory after so many steps.
    pub(super) fn add(&mut self, whose: &str, steps: u64, bytes: u64) -> Option<Finding> {
        let mut finding = None;
        for (scale, stretches) in self.0.iter_mut().enumerate().filter(|_| steps > 0) {
            match stretches.last_mut() {
                Some(last) if steps < last.first_step + (2 << scale) => {
                    last.least_bytes = last.least_bytes.min(bytes);
                }
                _ => {
                    if stretches.len() == STRETCHES {
                        finding = finding.or_else(|| judge(whose, stretches));
                        stretches.remove(0);
                    }
                    stretches.push(Stretch {
                        first_step: steps,
                        least_bytes: bytes,
                    });
                }
            }
        }
        finding
    }
}

fn judge(whose: &str, stretches: &[Stretch]) -> Option<Finding> {
    let (first, last) = (stretches.first()?, stretches.last()?);
    let rise = |from: &Stretch, to: &Stretch| to.least_bytes.saturating_sub(from.least_bytes);
    let slope = |from, to| rise(from, to) as f64 / (to.first_step - from.first_step) as f64;
    let (risen, per_step) = (rise(first, last), slope(first, last));
    let is_even =
        (stretches.windows(2)).all(|pair| slope(&pair[0], &pair[1]) >= EVENNESS * per_step);
    let is_large = risen >= LEAST_BYTES && risen as f64 >= LEAST_SHARE * first.least_bytes as f64;
    (is_even && is_large).then(|| {
        let message = format!(
            "The {whose}'s memory rose steadily from {} to {} in {} steps, by {} a step. A tensor \
             that outlives its step keeps its whole graph alive, as in a running sum of losses. \
             Keep `to_scalar()` or `detach()` of it instead.",
            cell::bytes(Some(first.least_bytes)),
            cell::bytes(Some(last.least_bytes)),
            last.first_step - first.first_step,
            cell::bytes(Some(per_step as u64)),
        );
        Finding::new(FindingCode::GraphGrowth, message)
    })
}
