//! Divides a step's energy among its layers.
//!
//! A layer lasts about a millisecond and a sensor needs about a hundred, so layers cannot be
//! measured. Each row gets energy in proportion to its time × its power. A calibrated kind of layer
//! has a measured power, and the other rows share what is left of the step's mean power.

use candle_meter_record::{Basis, RESERVED_KIND};
use rustc_hash::FxHashMap;

use crate::LayerSummary;
use crate::layer_rows::DATA_PATH;

const IDLE_PATH: &str = "(idle)";
/// Without an idle baseline, no row is assumed to draw less than this share of the mean power.
const MIN_SHARE_OF_MEAN: f64 = 0.2;

/// What is known of one sensor's power.
pub(super) struct SensorPower<'a> {
    pub(super) mean_w: f64,
    pub(super) peak_w: Option<f64>,
    pub(super) idle_w: Option<f64>,
    pub(super) calibrated_w: FxHashMap<&'a str, f64>,
    /// Whether the hardware idles while the step waits for data. A GPU does, but the host loads
    /// that data.
    pub(super) idles_during_data: bool,
}

/// Adds the row for a GPU's energy during the wait for data. It has no time, because that is the
/// data row's.
pub(super) fn add_idle_row(rows: &mut Vec<LayerSummary>) {
    if let Some(data) = rows.iter().find(|row| is_reserved(row, DATA_PATH)) {
        rows.push(LayerSummary {
            path: IDLE_PATH.to_owned(),
            total_ms: 0.0,
            self_ms: 0.0,
            ..data.clone()
        });
    }
}

/// Divides the energy of `seconds` among `rows`, in which parents come before their children.
pub(super) fn apportion(rows: &mut [LayerSummary], sensors: &[SensorPower<'_>], seconds: f64) {
    let whole_ms: f64 = rows.iter().map(|row| row.self_ms).sum();
    if whole_ms <= 0.0 {
        return;
    }
    let times: Vec<_> = rows.iter().map(|row| row.self_ms / whole_ms).collect();
    let parents = parents(rows);
    let find = |path| rows.iter().position(|row| is_reserved(row, path));
    let data_and_idle = find(DATA_PATH).zip(find(IDLE_PATH));

    for sensor in sensors {
        let idling = data_and_idle.filter(|_| sensor.idles_during_data);
        let mut known_w = Vec::with_capacity(rows.len());
        for (row, parent) in rows.iter().zip(&parents) {
            // A calibration of a block covers the layers inside it.
            let own = sensor.calibrated_w.get(&*row.kind).copied();
            known_w.push(own.or_else(|| known_w[(*parent)?]));
        }
        if let Some((data, _)) = idling {
            known_w[data] = sensor.idle_w;
        }
        let mut shares = sensor.shares(&times, &known_w);
        if let Some((data, idle)) = idling {
            shares.swap(data, idle);
        }
        for (row, share) in rows.iter_mut().zip(shares) {
            *row.self_energy_j.get_or_insert_default() += share * sensor.mean_w * seconds;
            (row.energy_j, row.energy_basis) = (row.self_energy_j, Some(Basis::Apportioned));
        }
    }
    for (child, parent) in parents.into_iter().enumerate().rev() {
        if let Some((parent, inside_j)) = parent.zip(rows[child].energy_j) {
            *rows[parent].energy_j.get_or_insert_default() += inside_j;
        }
    }
}

impl SensorPower<'_> {
    /// Each row's share of the energy, from its share of the time and, where it is known, its
    /// power.
    pub(super) fn shares(&self, times: &[f64], known_w: &[Option<f64>]) -> Vec<f64> {
        let (mut explained_w, mut unexplained_time) = (0.0, 0.0);
        for (time, watts) in times.iter().zip(known_w) {
            match watts {
                Some(watts) => explained_w += time * watts,
                None => unexplained_time += time,
            }
        }
        // Dividing by a small time magnifies any error, so clamp the result to what the device can
        // draw.
        let rest_w = ((self.mean_w - explained_w) / unexplained_time)
            .min(self.peak_w.unwrap_or(0.0).max(self.mean_w))
            .max(self.idle_w.unwrap_or(MIN_SHARE_OF_MEAN * self.mean_w));
        let weigh = |(time, watts): (&f64, &Option<f64>)| time * watts.unwrap_or(rest_w);
        let weights: Vec<_> = times.iter().zip(known_w).map(weigh).collect();
        match weights.iter().sum::<f64>() {
            sum if sum > 0.0 => weights.iter().map(|weight| weight / sum).collect(),
            _ => times.to_vec(),
        }
    }
}

fn is_reserved(row: &LayerSummary, path: &str) -> bool {
    row.kind == RESERVED_KIND && row.path == path
}

/// The index of each row's parent.
fn parents(rows: &[LayerSummary]) -> Vec<Option<usize>> {
    let (mut indices, mut parents) = (FxHashMap::default(), Vec::new());
    for (index, row) in rows.iter().enumerate() {
        let parent = row.parent.as_deref();
        parents.push(parent.and_then(|path| indices.get(path).copied()));
        indices.insert(&*row.path, index);
    }
    parents
}
