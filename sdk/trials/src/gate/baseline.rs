//! The figures that have no noise, in a small file that is committed with the code.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::matching::Matching;
use super::outcome::STEP_PATH;
use super::{Change, Measure, Outcome, Rules, read_text};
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
            layers: trial.rows[UNOWNED..].to_vec(),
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
            writeln!(
                std::fs::File::create(path)?,
                "{}\n]}}",
                json.trim_end_matches("]}")
            )
        };
        write().map_err(|error: std::io::Error| Error::in_file(path, error))
    }

    pub(super) fn judge(&self, trial: &Trial, rules: &Rules) -> Result<Outcome, Error> {
        let head = Self::of(trial)?;
        for (what, base, head) in [
            ("first step's number of samples", self.samples, head.samples),
            ("first step's number of tokens", self.tokens, head.tokens),
        ] {
            if let Some((base, head)) = base.zip(head).filter(|(base, head)| base != head) {
                return Err(Error::Incomparable {
                    what,
                    base: base.to_string(),
                    head: head.to_string(),
                });
            }
        }
        let matching = Matching::new(&self.layers, &head.layers);
        let mut outcome = matching.listed(&self.layers, &head.layers);
        let pairs = self
            .layers
            .iter()
            .zip(&matching.0)
            .filter_map(|(base, index)| Some((base, &head.layers[(*index)?])));
        let pairs = Vec::from_iter(
            pairs
                .map(|(base, head)| (base, head, rules.of(&head.path)))
                .filter(|(.., terms)| !terms.ignores()),
        );
        // A layer that is no longer marked leaves its part to the one around it.
        let may_inherit = !outcome.removed.is_empty();
        let may_bequeath = !outcome.added.is_empty();
        for (measure, count) in COUNTS {
            let total = |rows: &[Row]| rows.iter().map(|row| count(row) as f64).sum::<f64>();
            let whole = Change::exact(STEP_PATH, measure, total(&self.layers), total(&head.layers));
            let worse = |change: &Change| {
                if measure == Measure::Parameters {
                    -change.change
                } else {
                    change.change
                }
            };
            let has_only_moved = (may_inherit || may_bequeath) && worse(&whole) <= 0.0;
            for (base, head, terms) in pairs.iter().filter(|_| !has_only_moved) {
                let change = Change {
                    own: true,
                    ..Change::exact(&head.path, measure, count(base) as f64, count(head) as f64)
                };
                if worse(&change) > terms.count_threshold() {
                    outcome.regressions.push(change);
                } else if worse(&change) < -terms.count_threshold() {
                    outcome.improvements.push(change);
                }
            }
            outcome.measurements.push(whole);
        }
        if self.layers
            != Vec::from_iter(head.layers.iter().map(|row| Row {
                parent: None,
                ..row.clone()
            }))
        {
            outcome.notes.push("The counts differ from the baseline's. If that is meant, --update-baseline accepts them.".into());
        }
        Ok(outcome)
    }
}
