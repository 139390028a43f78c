//! Carries a run's power over to a step that keeps the GPU more or less busy.

use candle_meter_analysis::Device;
use candle_meter_record::Estimate;

/// What a GPU draws more when busy, as a share of its TDP. candle's steps added 0.2 to 0.45 on an H100.
const BUSY_SHARE_OF_TDP: f64 = 0.4;
/// About what it draws while it is idle.
pub(crate) const IDLE_SHARE_OF_TDP: f64 = 0.2;
/// This share of the log of a modelled change is its spread.
const CHANGE_UNCERTAINTY: f64 = 0.6;

/// A run's power, and the share of its time in which the device ran kernels.
#[derive(Clone, Copy)]
pub(super) struct Power {
    pub(super) watts: f64,
    /// `None` if the predicted step is taken to be as busy.
    pub(super) busy_share: Option<f64>,
}

impl Power {
    /// The watts at another `busy_share`.
    pub(super) fn at(self, busy_share: f64, device: &Device) -> Estimate {
        let own_share = self.busy_share.unwrap_or(busy_share);
        let tdp_w = device
            .tdp_w
            .unwrap_or(self.watts / (IDLE_SHARE_OF_TDP + BUSY_SHARE_OF_TDP * own_share));
        let change_w = BUSY_SHARE_OF_TDP * tdp_w * (busy_share - own_share);
        let watts = (self.watts + change_w).max(self.watts.min(IDLE_SHARE_OF_TDP * tdp_w));
        let change = (watts / self.watts).ln().abs();
        Estimate::around(
            watts,
            if change.is_finite() {
                CHANGE_UNCERTAINTY * change
            } else {
                0.0
            },
        )
    }
}
