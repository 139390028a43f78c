//! Warnings about sensors. The sampler sends them to the meter, which reports them as findings.

use candle_meter_record::FindingCode;

/// A problem with a sensor. It never stops the other sensors or the run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SensorWarning {
    #[error("A GPU's energy is unknown and is not in the total, because {0}.")]
    NoGpuEnergy(String),
    #[error("Some of the energy of {sensor} is unknown and is not in the total, because {cause}.")]
    Gap { sensor: String, cause: String },
    #[error(
        "The energy counter of {0} was reset or stopped advancing. For that time, its energy was \
         computed from its power readings."
    )]
    CounterFault(String),
    #[error(
        "The energy counter of {sensor} rose by {counted_j:.0} J, but its power readings add up \
         to {integrated_j:.0} J. The report uses the counter. On some GPUs the counter loses energy \
         if another program reads it often."
    )]
    Mismatch {
        sensor: String,
        counted_j: f64,
        integrated_j: f64,
    },
    #[error(
        "{0} is shared with another process or split into MIG slices. Its energy is the whole \
         card's, so do not add it to that of another run on the same card."
    )]
    SharedGpu(String),
}

impl SensorWarning {
    /// The code of the finding that reports this warning.
    pub fn code(&self) -> FindingCode {
        match self {
            Self::NoGpuEnergy(_) => FindingCode::NoGpuEnergy,
            Self::Gap { .. } => FindingCode::EnergyGap,
            Self::CounterFault(_) => FindingCode::EnergyCounter,
            Self::Mismatch { .. } => FindingCode::EnergyMismatch,
            Self::SharedGpu(_) => FindingCode::SharedGpu,
        }
    }
}
