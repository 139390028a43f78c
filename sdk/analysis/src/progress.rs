//! [`Progress`], the figures of a live run that are cheap enough to read at every step.

use std::fmt::{self, Display, Formatter};

use candle_meter_record::{Basis, Estimate};

use crate::text::cell;

/// The state of a run so far. `None` means not yet known.
///
/// `Display` prints the time left, the cost and the energy in a few words, for a progress line.
///
/// ```
/// # use candle_meter_analysis::Progress;
/// # let progress = Progress::default();
/// println!("step {}: {progress}", progress.steps);
/// if let Some(left) = progress.remaining_s {
///     println!("{:.0} s left, and at most {:.0} s", left.value, left.high);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The training steps that this run has finished.
    pub steps: u64,
    /// Steps per second, after the warm-up.
    pub steps_per_s: Option<f64>,
    /// The energy used so far.
    pub energy_j: Option<f64>,
    /// How `energy_j` is known.
    pub energy_basis: Option<Basis>,
    /// The part of `energy_j` that is modelled, not measured.
    pub modelled_j: Option<f64>,
    /// The mean power of the last second.
    pub power_w: Option<f64>,
    /// The emissions so far.
    pub kg_co2e: Option<f64>,
    /// The predicted time until the last step. All predictions need `total_steps` to be set.
    pub remaining_s: Option<Estimate>,
    /// The predicted energy of the whole run.
    pub final_energy_j: Option<Estimate>,
    /// The predicted emissions of the whole run.
    pub final_kg_co2e: Option<Estimate>,
    /// The cost so far in US dollars, if the run was given a price. In a job with several machines,
    /// it covers one.
    pub usd: Option<f64>,
    /// The predicted cost of the whole run.
    pub final_usd: Option<Estimate>,
}

impl Display for Progress {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let of_total =
            |so_far, total: Option<Estimate>, show: fn(Option<f64>) -> String| match total {
                Some(total) => format!("{} of {}", show(so_far), show(Some(total.value))),
                None => show(so_far),
            };
        if let Some(seconds) = self.remaining_s {
            write!(f, "{} left, ", cell::estimate(seconds, cell::duration))?;
        }
        if self.usd.is_some() {
            write!(f, "{}, ", of_total(self.usd, self.final_usd, cell::usd))?;
        }
        let Some(basis) = self.energy_basis else {
            return f.write_str("energy unknown");
        };
        let power = cell::metric(self.power_w, "W");
        let joules = |joules| cell::metric(joules, "J");
        let energy = of_total(self.energy_j, self.final_energy_j, joules);
        let carbon = of_total(self.kg_co2e, self.final_kg_co2e, cell::carbon);
        let basis = cell::basis(basis, self.modelled_j, self.energy_j);
        write!(f, "{power}, {energy}, {carbon} ({basis})")
    }
}
