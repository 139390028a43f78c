//! Tests whether values lie on straight lines.

/// The share of the variance of `y` that a straight line in `x` leaves unexplained, where each of
/// the `groups` of points `[x, y]` has a line of its own. NaN if `y` never varies.
pub(super) fn unexplained_share(groups: impl Iterator<Item = Vec<[f64; 2]>>) -> f64 {
    /// A line through fewer points fits by chance.
    const MIN_POINTS: usize = 4;
    let (mut unexplained, mut total) = (0.0, 0.0);
    for points in groups.filter(|points| points.len() >= MIN_POINTS) {
        let mean =
            |axis: usize| points.iter().map(|point| point[axis]).sum::<f64>() / points.len() as f64;
        let means = [mean(0), mean(1)];
        let moment = |a: usize, b: usize| -> f64 {
            points
                .iter()
                .map(|point| (point[a] - means[a]) * (point[b] - means[b]))
                .sum()
        };
        let explained = moment(0, 1).powi(2) / moment(0, 0).max(f64::MIN_POSITIVE);
        unexplained += (moment(1, 1) - explained).max(0.0);
        total += moment(1, 1);
    }
    unexplained / total
}
