//! Detects memory that rises steadily with the steps, as it does when the program keeps a tensor
//! and with it the whole graph.

use candle_meter_record::{Finding, FindingCode, Window};

use crate::text::cell;

/// Memory must rise from each period to the next, over this many periods.
const PERIODS: usize = 8;
/// Each rise must be at least this share of the mean rise, so that a jump or a plateau does not
/// count.
const MIN_RELATIVE_SLOPE: f64 = 0.3;
/// The total growth must reach both this size and this share of the first reading.
const MIN_GROWTH_BYTES: u64 = 64 << 20;
const MIN_GROWTH_SHARE: f64 = 0.1;
/// Periods of 2, 4, 8 steps and so on are tracked, so that a slow leak eventually shows through any
/// noise.
const SCALES: usize = 20;

/// The latest periods at each scale.
#[derive(Default)]
pub(super) struct GrowthDetector([Vec<Period>; SCALES]);

#[derive(Clone, Copy)]
struct Period {
    first_step: u64,
    /// The lowest reading. Memory swings within a step, but the minimum is what has been retained.
    min_bytes: u64,
}

impl GrowthDetector {
    /// Takes a reading of the memory of `owner`, made after `steps` steps.
    pub(super) fn add(&mut self, owner: &str, steps: u64, bytes: u64) -> Option<Finding> {
        let mut finding = None;
        for (scale, periods) in self.0.iter_mut().enumerate().filter(|_| steps > 0) {
            match periods.last_mut() {
                Some(last) if steps < last.first_step + (2 << scale) => {
                    last.min_bytes = last.min_bytes.min(bytes);
                }
                _ => {
                    if periods.len() == PERIODS {
                        finding = finding.or_else(|| check(owner, periods));
                        periods.remove(0);
                    }
                    periods.push(Period {
                        first_step: steps,
                        min_bytes: bytes,
                    });
                }
            }
        }
        finding
    }
}

fn check(owner: &str, periods: &[Period]) -> Option<Finding> {
    let (first, last) = (periods.first()?, periods.last()?);
    let rise = |from: &Period, to: &Period| to.min_bytes.saturating_sub(from.min_bytes);
    let slope = |from, to| rise(from, to) as f64 / (to.first_step - from.first_step) as f64;
    let (risen, per_step) = (rise(first, last), slope(first, last));
    let is_even =
        (periods.windows(2)).all(|pair| slope(&pair[0], &pair[1]) >= MIN_RELATIVE_SLOPE * per_step);
    let is_large =
        risen >= MIN_GROWTH_BYTES && risen as f64 >= MIN_GROWTH_SHARE * first.min_bytes as f64;
    (is_even && is_large).then(|| {
        let message = format!(
            "The {owner}'s memory rose steadily from {} to {} in {} steps, by {} a step. A tensor \
             that outlives its step keeps its whole graph alive, as in a running sum of losses. \
             Store the result of `to_scalar()` or `detach()` instead.",
            cell::bytes(Some(first.min_bytes)),
            cell::bytes(Some(last.min_bytes)),
            last.first_step - first.first_step,
            cell::bytes(Some(per_step as u64)),
        );
        Finding::new(FindingCode::GraphGrowth, message)
    })
}

/// The memory in use on the GPUs that no other process uses.
pub(super) fn gpu_memory_bytes(window: &Window) -> Option<u64> {
    let exclusive = window.gpus().filter(|gpu| gpu.shared != Some(true));
    exclusive
        .filter_map(|gpu| gpu.memory_used_bytes)
        .reduce(u64::saturating_add)
}
