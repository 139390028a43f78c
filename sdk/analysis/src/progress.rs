use std::fmt::{self, Display, Formatter};

use candle_meter_record::{Basis, Estimate};

use crate::text::cell;

/// A run so far. It prints as a few words on its energy and the time left, for a progress line.
///
/// `None` means not yet known.
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// The predicted time to its last step. This and the next two need `total_steps`.
    pub remaining_s: Option<Estimate>,
    /// Its predicted energy by then.
    pub final_energy_j: Option<Estimate>,
    /// Its predicted emissions by then.
    pub final_kg_co2e: Option<Estimate>,
    /// The US dollars so far, if the run was given a price. Of a job, it counts one machine.
    pub usd: Option<f64>,
    /// Those at its end.
    pub final_usd: Option<Estimate>,
}

impl Display for Progress {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(seconds) = self.remaining_s {
            write!(f, "{} left, ", cell::estimate(seconds, cell::duration))?;
        }
        let of_all = |so_far: String, all: Option<String>| match all {
            Some(all) => format!("{so_far} of {all}"),
            None => so_far,
        };
        if self.usd.is_some() {
            write!(
                f,
                "{}, ",
                of_all(
                    cell::usd(self.usd),
                    self.final_usd.map(|all| cell::usd(Some(all.value)))
                )
            )?;
        }
        let Some(basis) = self.energy_basis else {
            return f.write_str("energy unknown");
        };
        let joules = |joules| cell::metric(joules, "J");
        write!(
            f,
            "{}, {}, {} ({})",
            cell::metric(self.power_w, "W"),
            of_all(
                joules(self.energy_j),
                self.final_energy_j.map(|all| joules(Some(all.value)))
            ),
            of_all(
                cell::carbon(self.kg_co2e),
                self.final_kg_co2e.map(|all| cell::carbon(Some(all.value)))
            ),
            cell::standing(basis, self.modelled_j, self.energy_j)
        )
    }
}
