//! Puts two runs on equal terms: finds the settings that differ, and scales B's steps to the work of A's.

use candle_meter_analysis::{OperatorSummary, Summary, cell};
use serde::Serialize;

use crate::settings::{differing, settings, work_per_step};

/// Steps whose work differs by less than this share are compared as they are.
const SAME_WORK: f64 = 0.01;

/// A setting that is not the same in both runs.
#[derive(Serialize)]
pub(crate) struct Difference {
    pub(crate) setting: String,
    pub(crate) a: Option<String>,
    pub(crate) b: Option<String>,
}

impl Difference {
    pub(crate) fn between(runs: [&Summary; 2]) -> Vec<Self> {
        let both = runs.map(settings);
        let difference = |name: &str| {
            let [a, b] = both.each_ref().map(|settings| settings.get(name).cloned());
            Self {
                setting: name.to_owned(),
                a,
                b,
            }
        };
        differing(both.iter()).into_iter().map(difference).collect()
    }

    pub(crate) fn values(&self) -> [String; 2] {
        [&self.a, &self.b].map(|value| value.clone().unwrap_or_else(|| "unset".to_owned()))
    }
}

/// What the runs are compared per.
#[derive(Clone, Copy)]
pub(crate) struct Basis {
    /// `step`, `sample` or `token`.
    pub(crate) unit: &'static str,
    /// How many of those a step of each run has.
    pub(crate) work: [f64; 2],
}

impl Basis {
    /// Samples of different lengths are different work, so tokens then count.
    pub(crate) fn of(runs: [&Summary; 2]) -> Self {
        let [a, b] = runs.map(|run| work_per_step(&run.training));
        let [samples, tokens] = [0, 1].map(|index| Some([a[index]?, b[index]?]));
        let ratio = |[a, b]: [f64; 2]| b / a;
        let differs = |ratio: f64| (ratio - 1.0).abs() > SAME_WORK;
        match (samples, tokens) {
            (_, Some(work)) if !differs(ratio(work)) => Self::STEP,
            (_, Some(work)) if differs(ratio(work) / samples.map_or(1.0, ratio)) => Self {
                unit: "token",
                work,
            },
            (Some(work), _) if differs(ratio(work)) => Self {
                unit: "sample",
                work,
            },
            _ => Self::STEP,
        }
    }

    const STEP: Self = Self {
        unit: "step",
        work: [1.0; 2],
    };

    pub(crate) fn is_step(self) -> bool {
        self.unit == Self::STEP.unit
    }

    /// The work of one of A's steps, such as `16 samples`.
    pub(crate) fn work_of_a(self) -> String {
        match self.work[0].round() {
            1.0 => self.unit.to_owned(),
            work => format!("{} {}s", cell::count(Some(work)), self.unit),
        }
    }

    /// Run B, with its layers and operators as they are for the work of one of A's steps.
    pub(crate) fn scaled(self, b: &Summary) -> Summary {
        let (factor, mut b) = (self.work[0] / self.work[1], b.clone());
        let scale = |figure: &mut f64| *figure *= factor;
        let scale_operator = |row: &mut OperatorSummary| {
            [&mut row.forward_ms, &mut row.backward_ms]
                .into_iter()
                .chain(&mut row.flops)
                .for_each(scale);
            for shape in &mut row.shapes {
                [&mut shape.forward_ms, &mut shape.backward_ms]
                    .into_iter()
                    .chain(&mut shape.flops)
                    .for_each(scale);
            }
        };
        b.training.operators.iter_mut().for_each(scale_operator);
        for row in &mut b.training.layers {
            let optional = [&mut row.self_backward_ms, &mut row.self_energy_j]
                .into_iter()
                .flatten();
            [&mut row.self_ms, &mut row.self_forward_ms]
                .into_iter()
                .chain(optional)
                .for_each(scale);
            row.activation_bytes = row
                .activation_bytes
                .map(|bytes| (bytes as f64 * factor).round() as u64);
            row.operators.iter_mut().for_each(scale_operator);
        }
        b
    }
}
