//! The range that every size in a model or a workload must be in.

use candle_meter_input::{Error, require};

/// The limit of any one size, so that no product of sizes overflows.
pub(super) const MAX_SIZE: f64 = 1e9;

/// Checks that each named size is a whole number from 1 to [`MAX_SIZE`].
pub(super) fn check_sizes<const N: usize>(sizes: [(&str, f64); N]) -> Result<(), Error> {
    for (name, size) in sizes {
        let is_valid = size.fract() == 0.0 && (1.0..=MAX_SIZE).contains(&size);
        require!(
            is_valid,
            "the {name} is {size}, but must be a whole number from 1 to a billion"
        );
    }
    Ok(())
}
