//! Shares a step's energy among its layers.
//!
//! A layer lasts a millisecond and a sensor takes a hundred, so each row gets energy in proportion
//! to its time and its power. That power is the row's calibration or, failing one, what the
//! calibrated rows leave of the mean.

use std::collections::HashMap;

use candle_meter_record::{Basis, RESERVED_KIND};

use crate::LayerSummary;
use crate::rows::DATA_PATH;

const IDLE_PATH: &str = "(idle)";
/// With no idle baseline, no row is taken to draw less than this part of the mean.
const LEAST_OF_MEAN: f64 = 0.2;

/// What is known of one sensor's power.
pub(super) struct Load<'a> {
    pub(super) mean_w: f64,
    pub(super) peak_w: Option<f64>,
    pub(super) idle_w: Option<f64>,
    pub(super) calibrated_w: HashMap<&'a str, f64>,
    /// A GPU does. The host is what loads the data.
    pub(super) idles_during_data: bool,
}

/// It has energy but no time, which is the data row's.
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

/// Gives `rows`, in which parents come before their children, the energy of `seconds`.
pub(super) fn apportion(rows: &mut [LayerSummary], loads: &[Load<'_>], seconds: f64) {
    let whole_ms: f64 = rows.iter().map(|row| row.self_ms).sum();
    if whole_ms <= 0.0 {
        return;
    }
    let times: Vec<_> = rows.iter().map(|row| row.self_ms / whole_ms).collect();
    let parents = parents(rows);
    let find = |path| rows.iter().position(|row| is_reserved(row, path));
    let data_and_idle = find(DATA_PATH).zip(find(IDLE_PATH));

    for load in loads {
        let idling = data_and_idle.filter(|_| load.idles_during_data);
        let mut known_w = Vec::with_capacity(rows.len());
        for (row, parent) in rows.iter().zip(&parents) {
            // A calibration of a block covers the layers inside it.
            let own = load.calibrated_w.get(&*row.kind).copied();
            known_w.push(own.or_else(|| known_w[(*parent)?]));
        }
        if let Some((data, _)) = idling {
            known_w[data] = load.idle_w;
        }
        let mut shares = load.shares(&times, &known_w);
        if let Some((data, idle)) = idling {
            shares.swap(data, idle);
        }
        for (row, share) in rows.iter_mut().zip(shares) {
            *row.self_energy_j.get_or_insert_default() += share * load.mean_w * seconds;
            (row.energy_j, row.energy_basis) = (row.self_energy_j, Some(Basis::Apportioned));
        }
    }
    for (child, parent) in parents.into_iter().enumerate().rev() {
        if let Some((parent, inside_j)) = parent.zip(rows[child].energy_j) {
            *rows[parent].energy_j.get_or_insert_default() += inside_j;
        }
    }
}

impl Load<'_> {
    /// Each row's part of the energy, from its part of the time and its power where that is known.
    pub(super) fn shares(&self, times: &[f64], known_w: &[Option<f64>]) -> Vec<f64> {
        let (mut explained_w, mut unexplained_time) = (0.0, 0.0);
        for (time, watts) in times.iter().zip(known_w) {
            match watts {
                Some(watts) => explained_w += time * watts,
                None => unexplained_time += time,
            }
        }
        // Little time magnifies the error in what is left, so keep it to what the device can draw.
        let rest_w = ((self.mean_w - explained_w) / unexplained_time)
            .min(self.peak_w.unwrap_or(0.0).max(self.mean_w))
            .max(self.idle_w.unwrap_or(LEAST_OF_MEAN * self.mean_w));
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
    let mut earlier = HashMap::new();
    let parent = |(index, row): (usize, &LayerSummary)| {
        let parent = row
            .parent
            .as_ref()
            .and_then(|path| earlier.get(path).copied());
        earlier.insert(row.path.clone(), index);
        parent
    };
    rows.iter().enumerate().map(parent).collect()
}
