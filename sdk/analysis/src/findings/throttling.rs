//! Detects a GPU whose clocks are throttled by power or heat.

use std::collections::VecDeque;

use candle_meter_record::{Finding, FindingCode, GpuState, Window};

/// How many one-second windows are checked. Half must be throttled. A shorter run is checked
/// at its end.
const WINDOWS: usize = 10;
/// The causes that count. Clocks that the user locked, or that are synced to another GPU, do not count. The
/// board limit and the reliability policy are no fault, so only the summary lists them.
const CAUSES: [&str; 4] = ["thermal", "power-brake", "hardware", "power-cap"];

/// For each of the latest windows, the cause and the GPU's state if it was throttled.
#[derive(Default)]
pub(super) struct ThrottlingDetector(VecDeque<Option<(&'static str, GpuState)>>);

impl ThrottlingDetector {
    pub(super) fn add(&mut self, window: &Window) -> Option<Finding> {
        let throttled = window.gpus().find_map(|gpu| {
            let given = gpu.throttled_by.as_ref()?;
            let cause = CAUSES.into_iter().find(|cause| given.contains(*cause))?;
            Some((cause, gpu.clone()))
        });
        if self.0.len() == WINDOWS {
            self.0.pop_front();
        }
        self.0.push_back(throttled);
        self.check(WINDOWS)
    }

    pub(super) fn end(&self) -> Option<Finding> {
        self.check(self.0.len())
    }

    fn check(&self, window_count: usize) -> Option<Finding> {
        let throttled = self.0.iter().flatten().count();
        let (cause, gpu) = self.0.iter().flatten().next_back()?;
        let state = [
            gpu.sm_clock_mhz.map(|clock| format!(", at {clock} MHz")),
            gpu.temperature_c.map(|degrees| format!(", {degrees} °C")),
            (gpu.power_limit_w).map(|watts| format!(", with a limit of {watts:.0} W")),
        ];
        let advice = match *cause {
            "power-cap" => {
                "A busy GPU often reaches its power limit. If the limit is below the default that \
                 `nvidia-smi -q -d POWER` shows, raising it gives more speed for more energy."
            }
            "thermal" => "Check the GPU's cooling and airflow.",
            _ => "The hardware is protecting itself: check the power supply and the cooling.",
        };
        let message = format!(
            "The GPU's clocks were throttled ({cause}) in {throttled} of the last {} readings{}. {advice}",
            self.0.len(),
            state.into_iter().flatten().collect::<String>(),
        );
        (2 * throttled >= window_count).then(|| Finding::new(FindingCode::Throttled, message))
    }
}
