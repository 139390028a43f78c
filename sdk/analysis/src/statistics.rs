//! Quantiles of small samples.

/// The quantile at `share`, from 0 to 1, interpolated linearly between the two nearest values.
pub fn quantile(mut values: Vec<f64>, share: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let place = share * values.len().checked_sub(1)? as f64;
    let (below, above) = (
        values[place.floor() as usize],
        values[place.ceil() as usize],
    );
    Some(below + place.fract() * (above - below))
}

/// The bound that the next absolute log error stays under with 90% probability, given earlier
/// `errors`. It needs at least nine of them.
pub fn spread(errors: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sizes: Vec<_> = errors.into_iter().map(f64::abs).collect();
    sizes.sort_by(f64::total_cmp);
    sizes.get((9 * (sizes.len() + 1)).div_ceil(10) - 1).copied()
}
