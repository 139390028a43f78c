//! The user's thresholds and budgets, from the TOML file of `--config`. [`Rules::for_layer`] finds
//! those that apply to one layer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use bytesize::ByteSize;
use serde::Deserialize;
use wildmatch::WildMatch;

use super::outcome::{Measure, STEP_PATH};
use crate::Error;
use crate::text_file::read_text;
use crate::trial::{Row, UNOWNED, marked_rows};

const DEFAULT_THRESHOLD_PERCENT: f64 = 5.0;
const MAX_RULES: usize = 1000;

/// What counts as a regression.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The increase in time or energy that counts as a regression.
    pub threshold_percent: Option<f64>,
    count_threshold_percent: Option<f64>,
    /// Patterns of new or replaced layers whose cost is intended. They apply to one code change
    /// only, so they are not read from the file.
    #[serde(skip)]
    pub accepted: Vec<String>,
    step: Rule,
    /// Rules by path pattern. For each key, the longest matching pattern that sets it wins.
    layers: BTreeMap<String, Rule>,
}

/// One table of the file: `[step]` or `[layers.PATTERN]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    threshold_percent: Option<f64>,
    count_threshold_percent: Option<f64>,
    ignore: Option<bool>,
    max_ms: Option<f64>,
    max_forward_ms: Option<f64>,
    max_backward_ms: Option<f64>,
    max_joules: Option<f64>,
    max_activation_bytes: Option<ByteSize>,
    max_peak_bytes: Option<ByteSize>,
    max_nodes: Option<u64>,
    min_parameters: Option<u64>,
}

impl Rules {
    /// Reads and validates a TOML file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let rules: Self = toml::from_str(&read_text(path)?).map_err(|error| {
            let mut problem = error.to_string().trim_end().to_owned();
            if error.message().starts_with("unknown field") {
                problem += "\nA path with dots goes in quotes, as in [layers.\"a.b\"]";
            }
            Error::in_file(path, problem)
        })?;
        match rules.problem() {
            Some(problem) => Err(Error::in_file(path, problem)),
            None => Ok(rules),
        }
    }

    /// The first reason why these rules are invalid, if there is one.
    fn problem(&self) -> Option<&'static str> {
        let mut limits = vec![self.threshold_percent];
        let mut count_thresholds = vec![self.count_threshold_percent];
        for rule in self.layers.values().chain([&self.step]) {
            limits.extend([rule.threshold_percent, rule.max_joules]);
            limits.extend([rule.max_ms, rule.max_forward_ms, rule.max_backward_ms]);
            count_thresholds.push(rule.count_threshold_percent);
        }
        let is_positive = |limit: f64| limit > 0.0 && limit.is_finite();
        if self.layers.len() > MAX_RULES {
            Some("it has more than 1000 rules, which is the limit")
        } else if !limits.into_iter().flatten().all(is_positive) {
            Some("a threshold or a budget is not a number above 0")
        } else if !count_thresholds.iter().flatten().all(|&limit| limit >= 0.0) {
            Some("count_threshold_percent must be a number of 0 or more")
        } else if self.layers.values().any(|rule| rule.max_joules.is_some()) {
            Some("max_joules is allowed only in [step], because a layer's energy is not measured")
        } else if self
            .layers
            .values()
            .any(|rule| rule.max_peak_bytes.is_some())
        {
            Some("max_peak_bytes is allowed only in [step]: a layer takes max_activation_bytes")
        } else if self.step.count_threshold_percent.is_some() {
            Some("count_threshold_percent is not allowed in [step]: counts are checked per layer")
        } else {
            None
        }
    }

    /// Fails if a pattern matches none of `rows`. A mistyped path would otherwise always pass.
    pub(super) fn require_matches<'a>(
        &self,
        rows: impl Iterator<Item = &'a Row> + Clone,
    ) -> Result<(), Error> {
        for pattern in self.layers.keys() {
            let matcher = WildMatch::new(pattern);
            if !rows.clone().any(|row| matcher.matches(&row.path)) {
                return Err(Error::UnusedRule(pattern.clone()));
            }
        }
        Ok(())
    }

    /// Whether `--accept` matches this path.
    pub(super) fn accepts(&self, path: &str) -> bool {
        self.accepted.iter().any(|pattern| matches(pattern, path))
    }

    /// Whether a rule names this path without wildcards.
    pub(super) fn has_exact_rule(&self, path: &str) -> bool {
        self.layers.contains_key(path)
    }

    /// The rules that apply to each row. The children of an ignored layer are ignored too.
    pub(super) fn for_rows(&self, rows: &[Row]) -> Vec<LayerRules<'_>> {
        let mut resolved = Vec::<LayerRules<'_>>::new();
        for (row, marked) in rows.iter().zip(marked_rows(rows)) {
            let parent = row.parent.and_then(|parent| resolved.get(parent));
            let mut rules = self.for_layer(&row.path, &rows[marked].path);
            rules.is_parent_ignored = parent.is_some_and(LayerRules::is_ignored);
            resolved.push(rules);
        }
        resolved
    }

    /// The rules whose budgets apply to each row. A pattern that matches a marked layer sets none
    /// for inferred layers, which are often much larger or smaller than the ones it was meant for.
    pub(super) fn for_budgets(&self, rows: &[Row]) -> Vec<LayerRules<'_>> {
        let marked = (rows.iter().skip(UNOWNED + 1)).filter(|row| !row.is_inferred());
        let is_for_marked = |pattern: &&str| marked.clone().any(|row| matches(pattern, &row.path));
        let patterns = self.layers.keys().map(String::as_str);
        let for_marked: HashSet<_> = patterns.filter(is_for_marked).collect();
        let for_row = |row: &Row| {
            self.select(|pattern| {
                matches(pattern, &row.path) && !(row.is_inferred() && for_marked.contains(pattern))
            })
        };
        rows.iter().map(for_row).collect()
    }

    /// The rules that apply to one path. An inferred layer is part of the marked layer at
    /// `marked_path`, so it has that one's rules too.
    pub(super) fn for_layer(&self, path: &str, marked_path: &str) -> LayerRules<'_> {
        if path == STEP_PATH {
            return self.for_step();
        }
        let is_inferred = path != marked_path;
        self.select(|pattern| {
            matches(pattern, path) || (is_inferred && matches(pattern, marked_path))
        })
    }

    pub(super) fn for_step(&self) -> LayerRules<'_> {
        self.with_defaults(vec![&self.step])
    }

    fn select(&self, applies: impl Fn(&str) -> bool) -> LayerRules<'_> {
        let mut layers: Vec<_> = self.layers.iter().collect();
        layers.retain(|(pattern, _)| applies(pattern));
        layers.sort_by_key(|(pattern, _)| Reverse(pattern.len()));
        self.with_defaults(layers.into_iter().map(|(_, rule)| rule).collect())
    }

    fn with_defaults<'a>(&'a self, matching: Vec<&'a Rule>) -> LayerRules<'a> {
        LayerRules {
            defaults: self,
            matching,
            is_parent_ignored: false,
        }
    }
}

fn matches(pattern: &str, path: &str) -> bool {
    WildMatch::new(pattern).matches(path)
}

/// The rules that apply to one layer, or to the step.
pub(super) struct LayerRules<'a> {
    defaults: &'a Rules,
    /// The longest pattern comes first.
    matching: Vec<&'a Rule>,
    is_parent_ignored: bool,
}

impl LayerRules<'_> {
    pub(super) fn is_ignored(&self) -> bool {
        let ignore = self.lookup(|rule| rule.ignore);
        ignore.unwrap_or(self.is_parent_ignored)
    }

    /// The threshold for time and energy, as a fraction.
    pub(super) fn threshold(&self) -> f64 {
        let own = self.lookup(|rule| rule.threshold_percent);
        let percent = own.or(self.defaults.threshold_percent);
        percent.unwrap_or(DEFAULT_THRESHOLD_PERCENT) / 100.0
    }

    pub(super) fn has_own_threshold(&self) -> bool {
        self.lookup(|rule| rule.threshold_percent).is_some()
    }

    /// The threshold for a baseline's counts, as a fraction.
    pub(super) fn count_threshold(&self) -> f64 {
        let own = self.lookup(|rule| rule.count_threshold_percent);
        own.or(self.defaults.count_threshold_percent).unwrap_or(0.0) / 100.0
    }

    /// The budget is a minimum for parameters, and a maximum for everything else.
    pub(super) fn budget(&self, measure: Measure) -> Option<f64> {
        self.lookup(|rule| match measure {
            Measure::Step => rule.max_ms,
            Measure::MeanStep | Measure::Optimizer | Measure::Data => None,
            Measure::Forward => rule.max_forward_ms,
            Measure::Backward => rule.max_backward_ms,
            Measure::Energy => rule.max_joules,
            Measure::ActivationBytes => rule.max_activation_bytes.map(|bytes| bytes.0 as f64),
            Measure::PeakBytes => rule.max_peak_bytes.map(|bytes| bytes.0 as f64),
            Measure::Nodes => rule.max_nodes.map(|nodes| nodes as f64),
            Measure::Parameters => rule.min_parameters.map(|parameters| parameters as f64),
        })
    }

    fn lookup<T>(&self, key: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        self.matching.iter().find_map(|rule| key(rule))
    }
}
