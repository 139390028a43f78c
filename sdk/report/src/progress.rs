use std::fmt::{self, Display, Formatter};

use candle_meter_record::Basis;

use crate::text::cell;

/// A run so far. It prints as a few words on its energy, for a progress line.
///
/// `None` means not yet known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The training steps that this run has finished.
    pub steps: u64,
    /// Their rate, after the warm-up.
    pub steps_per_s: Option<f64>,
    /// The energy of the whole run.
    pub energy_j: Option<f64>,
    /// How it is known.
    pub energy_basis: Option<Basis>,
    /// How much of it comes from a model.
    pub modelled_j: Option<f64>,
    /// The mean power of the last second.
    pub power_w: Option<f64>,
    /// The emissions of the whole run.
    pub kg_co2e: Option<f64>,
}

impl Display for Progress {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(basis) = self.energy_basis else {
            return f.write_str("energy unknown");
        };
        write!(
            f,
            "{}, {}, {} ({})",
            cell::metric(self.power_w, "W"),
            cell::metric(self.energy_j, "J"),
            cell::carbon(self.kg_co2e),
            cell::standing(basis, self.modelled_j, self.energy_j)
        )
    }
}
