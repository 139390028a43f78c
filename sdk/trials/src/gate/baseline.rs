//! The baseline: each layer's parameters, activation bytes and graph nodes, in a small file that is
//! committed with the code. These counts have no noise, so one trial is enough to check them.

use std::path::Path;
use std::{fs, io};

use candle_meter_record::files;
use serde::{Deserialize, Serialize};

use super::matching::{BASE, HEAD, Matching};
use super::outcome::{Change, Measure, Outcome, STEP_PATH};
use super::rules::Rules;
use crate::text_file::read_text;
use crate::trial::{Row, UNOWNED};
use crate::{Error, Trial};

const FORMAT: &str = "candle-meter baseline";
const FORMAT_VERSION: u32 = 1;

type Count = fn(&Row) -> f64;
const COUNTS: [(Measure, Count); 3] = [
    (Measure::Parameters, |row| row.parameters as f64),
    (Measure::ActivationBytes, |row| row.activation_bytes as f64),
    (Measure::Nodes, |row| row.nodes as f64),
];

/// Each layer's counts in the first training step.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    #[serde(flatten)]
    header: Header,
    samples: Option<u64>,
    tokens: Option<u64>,
    /// A trial's rows from [`UNOWNED`] on, without their parents.
    layers: Vec<Row>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Header {
    format: String,
    format_version: u32,
}

impl Baseline {
    /// Takes the counts of a trial.
    pub fn of(trial: &Trial) -> Result<Self, Error> {
        if trial.rows.iter().all(|row| row.nodes == 0) {
            return Err(Error::unusable_run(
                "the run recorded no graph: its backward pass must go through `Metered` or `candle_meter::backward`",
            ));
        }
        let [samples, tokens] = trial.step_size;
        let header = Header {
            format: FORMAT.into(),
            format_version: FORMAT_VERSION,
        };
        let mut layers = trial.rows[UNOWNED..].to_vec();
        layers.iter_mut().for_each(|row| row.parent = None);
        Ok(Self {
            header,
            samples,
            tokens,
            layers,
        })
    }

    /// Reads a baseline file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if !path.exists() {
            let problem = "there is no such baseline. --update-baseline makes it";
            return Err(Error::in_file(path, problem));
        }
        let text = read_text(path)?;
        let damaged =
            |error| Error::in_file(path, format!("it is damaged, or not a baseline: {error}"));
        let header: Header = serde_json::from_str(&text).map_err(damaged)?;
        if header.format != FORMAT {
            return Err(Error::in_file(path, "it is not a baseline"));
        }
        if header.format_version > FORMAT_VERSION {
            return Err(Error::NewerFormat(path.into(), header.format_version));
        }
        serde_json::from_str(&text).map_err(damaged)
    }

    /// Writes the file with one line per layer, so that a diff is easy to review. It replaces an
    /// earlier baseline, even one that a merge has damaged, but no other kind of file.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let existing = path.exists().then(|| read_text(path)).transpose()?;
        if existing.is_some_and(|text| !text.trim().is_empty() && !text.contains(FORMAT)) {
            let problem = "it is not a baseline, and would be lost: give --baseline another name";
            return Err(Error::in_file(path, problem));
        }
        let write = || {
            let json = serde_json::to_string(self)?.replace(r#"{"path":"#, "\n{\"path\":");
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            files::replace(path, |output| {
                writeln!(output, "{}\n]}}", json.trim_end_matches("]}"))
            })
        };
        write().map_err(|error: io::Error| Error::in_file(path, error))
    }

    /// Compares a trial's counts with these. More bytes or nodes are a regression, and so are fewer
    /// parameters. A count that has only moved to another layer is not.
    pub(super) fn compare(&self, trial: &Trial, rules: &Rules) -> Result<Outcome, Error> {
        let (base, head) = (&self.layers, &Self::of(trial)?.layers);
        let head_rules = &rules.for_rows(&trial.rows)[UNOWNED..];
        let matching = Matching::new(base, head, false);
        let mut outcome = matching.to_outcome(|_, _| None);
        let (removed, mut added) = (matching.unmatched(BASE), matching.unmatched(HEAD));
        let in_added_children = parameters_in_added_children(trial, &added);
        added.retain(|&index| !head_rules[index].is_ignored());

        for (measure, count) in COUNTS {
            let own_change = |row: &Row, before: f64| Change {
                own: true,
                ..Change::exact(&row.path, measure, before, count(row))
            };
            // A layer that is no longer instrumented leaves its counts to its parent.
            let mut released: f64 = removed.iter().map(|&index| count(&base[index])).sum();
            let mut decrease = 0.0;
            for (base_row, index) in matching.matched() {
                if head_rules[index].is_ignored() {
                    continue;
                }
                let change = own_change(&head[index], count(base_row));
                let increase = change.increase();
                let (worsening, has_only_moved) = match measure {
                    Measure::Parameters => (-change.change, -increase <= in_added_children[index]),
                    _ => (change.change, increase <= released),
                };
                decrease += (-increase).max(0.0);
                if worsening < -head_rules[index].count_threshold() {
                    outcome.improvements.push(change);
                } else if has_only_moved {
                    released -= increase.max(0.0);
                } else if worsening > head_rules[index].count_threshold() {
                    outcome.regressions.push(change);
                }
            }

            // Added layers are new work, and not just newly instrumented, if they have more than
            // the other layers lost.
            let [base_total, head_total]: [f64; 2] =
                [base, head].map(|rows| rows.iter().map(count).sum());
            let added_total: f64 = added.iter().map(|&index| count(&head[index])).sum();
            let excess = added_total - released - decrease;
            for &index in &added {
                let is_over = excess > head_rules[index].count_threshold() * base_total;
                if measure != Measure::Parameters && is_over && count(&head[index]) > 0.0 {
                    outcome.regressions.push(own_change(&head[index], 0.0));
                }
            }
            let total = Change::exact(STEP_PATH, measure, base_total, head_total);
            outcome.measurements.push(total);
        }
        outcome.note_step_sizes([self.samples, self.tokens], trial.step_size);
        if base != head {
            outcome.notes.push("The counts differ from the baseline's. If that is meant, --update-baseline accepts them.".into());
        }
        Ok(outcome)
    }
}

/// For each layer, the parameters of the `added` layers inside it. A newly instrumented layer takes
/// these from its parent. Indices are those of [`Baseline::layers`].
fn parameters_in_added_children(trial: &Trial, added: &[usize]) -> Vec<f64> {
    let mut sums = vec![0_u64; trial.rows.len()];
    for index in added.iter().rev().map(|index| index + UNOWNED) {
        let row = &trial.rows[index];
        let parent = row.parent.unwrap_or(UNOWNED);
        sums[parent] = sums[parent].saturating_add(sums[index].saturating_add(row.parameters));
    }
    sums[UNOWNED..].iter().map(|&sum| sum as f64).collect()
}
