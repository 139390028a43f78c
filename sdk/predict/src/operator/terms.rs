//! The physical terms of an operator's time. Each is in milliseconds at the spec sheet's rates, so
//! that weights which were fitted on one card mean something on another.

use candle_meter_analysis::{Device, Dtype};

use super::{Family, Operator};
use crate::fit::Point;

/// The first term is this constant, whose weight gives the cost of a call.
pub(crate) const FIXED_TERM: f64 = 0.01;
/// A kernel timed alone hides about this long behind its own launch.
const HIDDEN_MS: f64 = 0.02;
/// Loads are fastest from rows that begin on a sector.
const SECTOR_BYTES: f64 = 32.0;
/// Beyond this a row no longer fits in a warp's registers.
const WIDE_ROW: f64 = 1024.0;
/// The most threads that a multiprocessor holds.
const THREADS_PER_SM: f64 = 2048.0;
/// A load that misses the caches takes about 400 cycles (Jia et al. 2018, on Volta).
const LOAD_LATENCY_MS: f64 = 3e-4;
/// A multiprocessor loads for one warp in a cycle.
const LOADS_PER_CYCLE: f64 = 32.0;

/// An operator on a device.
pub(crate) struct Kernel<'a>(pub(crate) &'a Operator, pub(crate) &'a Device);

impl Kernel<'_> {
    pub(crate) fn point(&self) -> Point {
        let &Operator {
            family, b, m, k, n, ..
        } = self.0;
        let terms = match family.is_product() {
            true => self.product_terms(),
            false => self.traffic_terms(),
        };
        let alignment = |size: f64| {
            let steps = [(4.0, 0.3), (32.0, 0.3), (128.0, 0.2)];
            steps
                .iter()
                .filter(|(unit, _)| size % unit == 0.0)
                .map(|(_, gain)| gain)
                .sum::<f64>()
        };
        let [ln_b, ln_m, ln_k, ln_n] = [b, m, k.max(1.0), n].map(f64::ln);
        let work = (ln_b + ln_m + ln_k + ln_n) / 2.0;
        let place = [
            work,
            ln_b,
            ln_m,
            ln_k,
            ln_n,
            alignment(m) / 2.0,
            alignment(k),
            alignment(n),
        ];
        Point { terms, place }
    }

    /// The least time of candle's CUDA kernel, where the way it is launched keeps it far from the
    /// device's rates.
    pub(crate) fn least_ms_in_candle(&self) -> f64 {
        let (operator, device) = (self.0, self.1);
        match operator.family {
            // A thread for each column goes through the rows one by one, and waits for each load.
            Family::IndexAdd => {
                let waves = (operator.n / (device.sms * THREADS_PER_SM)).ceil();
                waves * operator.b * operator.m * LOAD_LATENCY_MS
            }
            // A thread for each result loads both factors of every product, with no tensor cores.
            Family::ConvTransposed => {
                let share_of_peak = LOADS_PER_CYCLE / 2.0 / device.lanes();
                operator.flops() / (1e9 * device.tflops(Dtype::F32) * share_of_peak)
            }
            _ => 0.0,
        }
    }

    fn millis_to_move(&self, elements: f64) -> f64 {
        elements * self.0.dtype.bytes() / (1e6 * self.1.bw_gbs)
    }

    fn product_terms(&self) -> Vec<f64> {
        let (
            &Operator {
                family,
                dtype,
                b,
                m,
                k,
                n,
            },
            device,
        ) = (self.0, self.1);
        let (b, m) = if family == Family::Bmm {
            (b, m)
        } else {
            (1.0, b * m)
        };
        let millis = |products: f64| 2.0 * products / (1e9 * device.tflops(dtype));
        let up = |size: f64, unit: f64| (size / unit).ceil() * unit;
        let tiled = |rows, columns| millis(b * up(m, rows) * up(n, columns) * up(k, 8.0));
        let in_waves = |side: f64| {
            let tiles = b * (m / side).ceil() * (n / side).ceil();
            millis(up(tiles, device.sms) * side * side * up(k, 8.0))
        };
        let exact = millis(b * m * k * n);
        let [read, written] =
            [m * k + k * n, m * n].map(|elements| self.millis_to_move(b * elements));
        let unaligned = f64::from(k * dtype.bytes() % SECTOR_BYTES != 0.0);
        let [first_quirk, second_quirk] = match family {
            // cuDNN transforms the kernel in each call, and goes through its channels one by one.
            Family::Conv => [self.millis_to_move(k * n), k * FIXED_TERM / 1000.0],
            // Long unaligned rows fall out of the cache before their other half is read.
            _ => [exact, tiled(128.0, 128.0) * k / (k + 2048.0)].map(|ms| unaligned * ms),
        };
        vec![
            FIXED_TERM,
            exact,
            tiled(32.0, 32.0),
            tiled(64.0, 64.0),
            tiled(128.0, 128.0),
            tiled(64.0, 128.0),
            in_waves(128.0),
            in_waves(64.0),
            read,
            written,
            exact.max(read + written),
            // Each tile fills and drains its pipeline.
            millis(b * up(m, 128.0) * up(n, 128.0) * 32.0),
            first_quirk,
            second_quirk,
        ]
    }

    fn traffic_terms(&self) -> Vec<f64> {
        let (
            &Operator {
                family, b, m, n, ..
            },
            device,
        ) = (self.0, self.1);
        let moved = self.millis_to_move(b * m * n * family.passes());
        let cached = device.l2_mb * 1.048_576 / device.bw_gbs;
        let mut terms = vec![FIXED_TERM, moved, (moved - cached).max(0.0)];
        if !device.is_cpu() {
            terms.push((moved - HIDDEN_MS).max(0.0));
        }
        if matches!(family, Family::Softmax | Family::LayerNorm) || family >= Family::Broadcast {
            terms.extend([
                moved * f64::from(n > WIDE_ROW),
                moved * f64::from(n % 4.0 != 0.0),
                // Each row costs as much as a few hundred elements more.
                self.millis_to_move(b * m * 256.0),
            ]);
        }
        terms
    }
}
