//! The baseline: each layer's parameters, activation bytes and graph nodes, in a small file that is
//! committed with the code. These counts have no noise, so one trial is enough to check them.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use candle_meter_record::files;
use serde::{Deserialize, Serialize};

use super::counts;
use super::matching::Matching;
use super::outcome::Outcome;
use super::rules::Rules;
use crate::text_file::read_text;
use crate::trial::{PassPeak, Row, UNOWNED, marked_rows};
use crate::{Error, Trial};

const FORMAT: &str = "candle-meter baseline";
const FORMAT_VERSION: u32 = 1;

/// Each layer's counts in the first training step.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    #[serde(flatten)]
    header: Header,
    samples: Option<u64>,
    tokens: Option<u64>,
    /// Whether its activation bytes are those retained at one time, and not all results.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_constants: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    peak: Option<PassPeak>,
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
        require_graph(trial)?;
        let [samples, tokens] = trial.step_size;
        let header = Header {
            format: FORMAT.into(),
            format_version: FORMAT_VERSION,
        };
        let mut layers = trial.rows[UNOWNED..].to_vec();
        let differs = |row: &Row| row.activation_bytes != row.result_bytes;
        let has_constants = trial.has_operators() || layers.iter().any(differs);
        layers
            .iter_mut()
            .for_each(|row| (row.parent, row.result_bytes) = (None, 0));
        Ok(Self {
            header,
            samples,
            tokens,
            has_constants,
            peak: trial.pass_peak,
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
        require_graph(trial)?;
        let stored = self.to_trial();
        let is_comparable = stored.infers_like(trial);
        let [base, mut head] =
            [&stored, trial].map(|side| side.keeping_inferred(|_| is_comparable));
        if !self.has_constants {
            head.to_mut()
                .rows
                .iter_mut()
                .for_each(|row| row.activation_bytes = row.result_bytes);
        }
        let mut matching = Matching::new(&base.rows, &head.rows, false);
        if !stored.has_operators() {
            let inferred = (trial.rows.iter().zip(marked_rows(&trial.rows)))
                .filter(|(row, _)| row.is_inferred())
                .map(|(row, marked)| (&*row.path, &*trial.rows[marked].path));
            matching.match_outer_layers(&inferred.collect());
        }

        let mut outcome = counts::compare(&matching, rules);
        if let (Some(base), Some(head)) = (self.peak, trial.pass_peak) {
            counts::compare_peak([base, head], &matching, rules, &mut outcome);
        }
        outcome.note_step_sizes(stored.step_size, trial.step_size);
        if base.rows.len() + head.rows.len() < stored.rows.len() + trial.rows.len() {
            outcome.note_merged_layers();
        }
        let has_operators = stored.has_operators() && trial.has_operators();
        let is_same = |(base, head): (&Row, &Row)| {
            (base.identity(), base.nodes, base.activation_bytes)
                == (head.identity(), head.nodes, head.activation_bytes)
                && (!has_operators || base.nodes_by_operator == head.nodes_by_operator)
        };
        if base.rows.len() != head.rows.len() || !base.rows.iter().zip(&head.rows).all(is_same) {
            outcome.notes.push("The counts differ from the baseline's. If that is meant, --update-baseline accepts them.".into());
        }
        Ok(outcome)
    }

    /// A trial with no times, in which only inferred layers know their parents.
    fn to_trial(&self) -> Trial {
        let mut rows = Row::reserved();
        rows.truncate(UNOWNED);
        let mut indices = HashMap::new();
        for layer in &self.layers {
            let parent = (layer.inferred_in.as_ref()).and_then(|path| indices.get(path).copied());
            indices.insert(&layer.path, rows.len());
            rows.push(Row {
                parent,
                ..layer.clone()
            });
        }
        Trial {
            rows,
            step_size: [self.samples, self.tokens],
            ..Trial::default()
        }
    }
}

fn require_graph(trial: &Trial) -> Result<(), Error> {
    match trial.rows.iter().any(|row| row.nodes > 0) {
        true => Ok(()),
        false => Err(Error::unusable_run(
            "the run recorded no graph: its backward pass must go through `Metered` or `candle_meter::backward`",
        )),
    }
}
