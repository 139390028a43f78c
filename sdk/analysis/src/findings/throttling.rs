//! A GPU whose clocks are held down by power or heat.

use std::collections::VecDeque;

use candle_meter_record::{Finding, FindingCode, GpuState, Window};

/// Half of so many windows, of about a second each, must be throttled. A shorter run has fewer.
const WINDOWS: usize = 10;
/// Clocks that someone has set, or that follow another card's, are meant to be where they are. The
/// board's limit and the reliability policy point to no fault, so only the summary has them.
const CAUSES: [&str; 4] = ["thermal", "power-brake", "hardware", "power-cap"];

/// For each of the latest windows, the cause and the state of a throttled card.
#[derive(Default)]
pub(super) struct Throttling(VecDeque<Option<(&'static str, GpuState)>>);

impl Throttling {
    pub(super) fn add(&mut self, window: &Window) -> Option<Finding> {
        let mut gpus = (window.readings.iter().flatten()).filter_map(|it| it.gpu.as_ref());
        let throttled = gpus.find_map(|gpu| {
            let given = gpu.throttled_by.as_ref()?;
            let cause = CAUSES.into_iter().find(|cause| given.contains(*cause))?;
            Some((cause, gpu.clone()))
        });
        if self.0.len() == WINDOWS {
            self.0.pop_front();
        }
        self.0.push_back(throttled);
        self.judge(WINDOWS)
    }

    pub(super) fn end(&self) -> Option<Finding> {
        self.judge(self.0.len())
    }

    fn judge(&self, out_of: usize) -> Option<Finding> {
        let throttled = self.0.iter().flatten().count();
        let (cause, gpu) = self.0.iter().flatten().next_back()?;
        let state = [
            gpu.sm_clock_mhz.map(|clock| format!(", at {clock} MHz")),
            gpu.temperature_c.map(|degrees| format!(", {degrees} °C")),
            (gpu.power_limit_w).map(|watts| format!(", with a limit of {watts:.0} W")),
        ];
        let advice = match *cause {
            "power-cap" => {
                "A busy card often reaches its limit. If that is below the default which \
                 `nvidia-smi -q -d POWER` shows, raising it buys speed for energy."
            }
            "thermal" => "Check the card's cooling and its airflow.",
            _ => "The hardware itself is braking: check the power supply and the cooling.",
        };
        let message = format!(
            "The GPU's clocks were held down ({cause}) in {throttled} of the last {} readings{}. {advice}",
            self.0.len(),
            state.into_iter().flatten().collect::<String>(),
        );
        (2 * throttled >= out_of).then(|| Finding::new(FindingCode::Throttled, message))
    }
}
