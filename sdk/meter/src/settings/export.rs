//! Our own settings of the export. Where it goes is for the `OTEL_*` variables to say.

use candle_meter_input::Variables;

use super::A_COUNT;
use crate::Error;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExportSettings {
    pub(crate) enabled: bool,
    pub(crate) spans_per_second: Option<u32>,
}

impl Default for ExportSettings {
    fn default() -> Self {
        Self {
            enabled: true,
            spans_per_second: None,
        }
    }
}

impl ExportSettings {
    pub(super) fn apply_variables(&mut self, variables: &Variables<'_>) -> Result<(), Error> {
        let rate = |text: &str| text.parse().ok().map(Some);
        variables.switch("CANDLE_METER_EXPORT", &mut self.enabled)?;
        variables.read(
            "CANDLE_METER_SPANS_PER_SECOND",
            A_COUNT,
            rate,
            &mut self.spans_per_second,
        )?;
        Ok(())
    }
}
