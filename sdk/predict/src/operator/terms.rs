//! The physical terms whose weighted sum models an operator's time. Each is in milliseconds at the
//! spec sheet's rates, so that weights fitted on one GPU carry over to another.

use candle_meter_analysis::Device;

use super::{Family, Operator};
use crate::fit::Features;

/// The first term is this constant, whose weight gives the cost of a call.
pub(crate) const FIXED_TERM: f64 = 0.01;
/// When a kernel is timed alone, about this much of it overlaps with its own launch.
const HIDDEN_MS: f64 = 0.02;
/// Loads are fastest from rows that are aligned to a memory sector.
const SECTOR_BYTES: f64 = 32.0;
/// Beyond this a row no longer fits in a warp's registers.
const WIDE_ROW: f64 = 1024.0;

/// An operator on a device.
pub(crate) struct OnDevice<'a> {
    operator: &'a Operator,
    device: &'a Device,
}

impl<'a> OnDevice<'a> {
    pub(crate) fn new(operator: &'a Operator, device: &'a Device) -> Self {
        Self { operator, device }
    }

    /// The inputs of the model of its time.
    pub(crate) fn features(&self) -> Features {
        let [b, m, k, n] = self.operator.sizes();
        let terms = match self.operator.family.is_product() {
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
        let [align_m, align_k, align_n] = [m, k, n].map(alignment);
        let position = [
            work,
            ln_b,
            ln_m,
            ln_k,
            ln_n,
            align_m / 2.0,
            align_k,
            align_n,
        ];
        Features { terms, position }
    }

    fn millis_to_move(&self, elements: f64) -> f64 {
        elements * self.operator.dtype.bytes() / (1e6 * self.device.usable_gbs())
    }

    fn product_terms(&self) -> Vec<f64> {
        let (family, dtype, device) = (self.operator.family, self.operator.dtype, self.device);
        let [b, m, k, n] = self.operator.sizes();
        let (b, m) = if family == Family::Bmm {
            (b, m)
        } else {
            (1.0, b * m)
        };
        let tflops = device.tflops(dtype) / device.throttling();
        let millis = |products: f64| 2.0 * products / (1e9 * tflops);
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
        let [first_special, second_special] = match family {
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
            first_special,
            second_special,
        ]
    }

    fn traffic_terms(&self) -> Vec<f64> {
        let (family, device) = (self.operator.family, self.device);
        let [b, m, _, n] = self.operator.sizes();
        let moved = self.millis_to_move(b * m * n * family.passes());
        let cached = device.l2_mb * 1.048_576 / device.usable_gbs();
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
