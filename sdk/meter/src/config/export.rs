//! The meter's own settings for the OpenTelemetry export. The `OTEL_*` variables say where it goes.

use candle_meter_input::Variables;

use super::parse::EXPECTED_COUNT;
use crate::error::Error;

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
        let spans = &mut self.spans_per_second;
        variables.read("CANDLE_METER_SPANS_PER_SECOND", EXPECTED_COUNT, rate, spans)?;
        Ok(())
    }
}
