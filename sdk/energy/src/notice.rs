use candle_meter_record::FindingCode;

/// What can go wrong with a sensor. None of it stops the others, or the run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Notice {
    #[error("A GPU's energy is unknown and is not in the total, because {0}.")]
    NoGpuEnergy(String),
    #[error("Some of the energy of {sensor} is unknown and is not in the total, because {cause}.")]
    Gap { sensor: String, cause: String },
    #[error(
        "The energy counter of {0} started again or stood still. For that time its energy is the \
         integral of its power."
    )]
    CounterFault(String),
    #[error(
        "The energy counter of {sensor} rose by {counted_j:.0} J while its power came to \
         {integrated_j:.0} J. The figures follow the counter, which loses energy on some cards if \
         another program reads it often."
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

impl Notice {
    /// A stable name for it.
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
