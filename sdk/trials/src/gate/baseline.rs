//! The figures that have no noise, in a small file that is committed with the code.

use std::path::Path;

use candle_meter_record::files;
use serde::{Deserialize, Serialize};

use super::matching::Matching;
use super::outcome::STEP_PATH;
use super::{Change, Measure, Outcome, Rules, size_note};
use crate::file::read_text;
use crate::trial::{Row, UNOWNED};
use crate::{Error, Trial};

const FORMAT: &str = "candle-meter baseline";
const FORMAT_VERSION: u32 = 1;

type Count = fn(&Row) -> u64;
const COUNTS: [(Measure, Count); 3] = [
    (Measure::Parameters, |row| row.parameters),
    (Measure::ActivationBytes, |row| row.activation_bytes),
    (Measure::Nodes, |row| row.nodes),
];

/// Each layer's counts in the first training step.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    #[serde(flatten)]
    header: Header,
    samples: Option<u64>,
    tokens: Option<u64>,
    layers: Vec<Row>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Header {
    format: String,
    format_version: u32,
}

impl Baseline {
    /// A trial's counts.
    pub fn of(trial: &Trial) -> Result<Self, Error> {
        if trial.rows.iter().all(|row| row.nodes == 0) {
            let why =
                "the run shows no graph to count: its backward pass must go through the meter";
            return Err(Error::NothingToJudge(why.into()));
        }
        let [samples, tokens] = trial.size;
        let header = Header {
            format: FORMAT.into(),
            format_version: FORMAT_VERSION,
        };
        Ok(Self {
            header,
            samples,
            tokens,
            layers: trial.rows[UNOWNED..]
                .iter()
                .map(|row| Row {
                    parent: None,
                    ..row.clone()
                })
                .collect(),
        })
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if !path.exists() {
            return Err(Error::in_file(
                path,
                "there is no such baseline. --update-baseline makes it",
            ));
        }
        let text = read_text(path)?;
        let damaged = |error| {
            Error::in_file(
                path,
                format_args!("it is not a baseline, or is damaged: {error}"),
            )
        };
        match serde_json::from_str(&text).map_err(damaged)? {
            Header { format, .. } if format != FORMAT => {
                Err(Error::in_file(path, "it is not a baseline"))
            }
            Header {
                format_version: newer @ 2..,
                ..
            } => Err(Error::in_file(
                path,
                format_args!("it has format version {newer}, which needs a newer candle-meter"),
            )),
            _ => serde_json::from_str(&text).map_err(damaged),
        }
    }

    /// Writes a line for each layer, so that a diff is easy to review. A file of another kind is left
    /// alone, but not a baseline that a merge has damaged.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let old = if path.exists() {
            read_text(path)?
        } else {
            String::new()
        };
        if !old.trim().is_empty() && !old.contains(FORMAT) {
            return Err(Error::in_file(
                path,
                "it is not a baseline, and would be lost",
            ));
        }
        let write = || {
            let json = serde_json::to_string(self)?.replace(r#"{"path":"#, "\n{\"path\":");
            std::fs::create_dir_all(path.parent().unwrap_or(path))?;
            files::replace(path, |output| {
                writeln!(output, "{}\n]}}", json.trim_end_matches("]}"))
            })
        };
        write().map_err(|error: std::io::Error| Error::in_file(path, error))
    }

    pub(super) fn judge(&self, trial: &Trial, rules: &Rules) -> Result<Outcome, Error> {
        let (head, base) = (Self::of(trial)?, &self.layers);
        let matching = Matching::new(base, &head.layers, false);
        let mut outcome = matching.listed([base, &head.layers], |_, _| None);
        let removed: Vec<_> = matching.removed().map(|index| &base[index]).collect();
        // What a layer that is newly marked holds, it has taken from the one around it.
        let mut given_away = vec![0_u64; trial.rows.len()];
        let added = matching.added(&head.layers);
        for index in added.iter().rev().map(|index| index + UNOWNED) {
            let (row, around) = (
                &trial.rows[index],
                trial.rows[index].parent.unwrap_or(UNOWNED),
            );
            given_away[around] = given_away[around]
                .saturating_add(given_away[index])
                .saturating_add(row.parameters);
        }
        let terms = rules.of_each(&trial.rows);
        for (measure, count) in COUNTS {
            let total = |rows: &mut dyn Iterator<Item = &Row>| {
                rows.map(|row| count(row) as f64).sum::<f64>()
            };
            // And one that is no longer marked leaves its part to the one around it.
            let mut left_over = total(&mut removed.iter().copied());
            let mut shrunk = 0.0;
            let pairs = base
                .iter()
                .zip(&matching.0)
                .filter_map(|(row, twin)| Some((row, (*twin)? + UNOWNED)));
            for (old, index) in pairs.filter(|&(_, index)| !terms[index].ignores()) {
                let (was, is) = (count(old) as f64, count(&trial.rows[index]) as f64);
                let change = Change {
                    own: true,
                    ..Change::exact(&trial.rows[index].path, measure, was, is)
                };
                let (worse, has_only_moved) = match measure {
                    Measure::Parameters => (-change.change, was - is <= given_away[index] as f64),
                    _ => (change.change, is - was <= left_over),
                };
                shrunk += (was - is).max(0.0);
                if worse < -terms[index].count_threshold() {
                    outcome.improvements.push(change);
                } else if has_only_moved {
                    left_over -= (is - was).max(0.0);
                } else if worse > terms[index].count_threshold() {
                    outcome.regressions.push(change);
                }
            }
            // Added layers are more than newly marked work if they have more than the others lost.
            let new = (added.iter().map(|index| index + UNOWNED))
                .filter(|&index| measure != Measure::Parameters && !terms[index].ignores());
            let excess =
                total(&mut new.clone().map(|index| &trial.rows[index])) - left_over - shrunk;
            let whole = total(&mut base.iter());
            let counted = new.filter(|&index| excess > terms[index].count_threshold() * whole);
            let rows = counted
                .map(|index| &trial.rows[index])
                .filter(|row| count(row) > 0);
            outcome.regressions.extend(rows.map(|row| Change {
                own: true,
                ..Change::exact(&row.path, measure, 0.0, count(row) as f64)
            }));
            outcome.measurements.push(Change::exact(
                STEP_PATH,
                measure,
                total(&mut base.iter()),
                total(&mut head.layers.iter()),
            ));
        }
        outcome
            .notes
            .extend(size_note([self.samples, self.tokens], trial.size));
        if *base != head.layers {
            outcome.notes.push("The counts differ from the baseline's. If that is meant, --update-baseline accepts them.".into());
        }
        Ok(outcome)
    }
}
