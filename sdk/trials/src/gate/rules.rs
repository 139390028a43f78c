//! Thresholds and budgets, from a TOML file.

use std::collections::BTreeMap;
use std::path::Path;

use bytesize::ByteSize;
use serde::Deserialize;
use wildmatch::WildMatch;

use super::Measure;
use super::outcome::STEP_PATH;
use crate::Error;
use crate::file::read_text;
use crate::trial::Row;

const DEFAULT_THRESHOLD_PERCENT: f64 = 5.0;
const MAX_RULES: usize = 1000;

/// What counts as a regression.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// For times and energy.
    pub threshold_percent: Option<f64>,
    count_threshold_percent: Option<f64>,
    /// Patterns of new or replaced layers whose time is meant. They hold for one change, so no file has them.
    #[serde(skip)]
    pub accepted: Vec<String>,
    step: Rule,
    /// By a pattern of paths. The longest that fits and has a key decides it.
    layers: BTreeMap<String, Rule>,
}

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
    max_nodes: Option<u64>,
    min_parameters: Option<u64>,
}

impl Rule {
    fn budget(&self, measure: Measure) -> Option<f64> {
        match measure {
            Measure::Step => self.max_ms,
            Measure::MeanStep | Measure::Optimizer | Measure::Data => None,
            Measure::Forward => self.max_forward_ms,
            Measure::Backward => self.max_backward_ms,
            Measure::Energy => self.max_joules,
            Measure::ActivationBytes => self.max_activation_bytes.map(|bytes| bytes.0 as f64),
            Measure::Nodes => self.max_nodes.map(|nodes| nodes as f64),
            Measure::Parameters => self.min_parameters.map(|parameters| parameters as f64),
        }
    }
}

impl Rules {
    /// Reads a file of them.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let refused = |error: toml::de::Error| {
            let is_unknown = error.message().starts_with("unknown field");
            let advice = if is_unknown {
                "\nA path with dots goes in quotes, as in [layers.\"a.b\"]"
            } else {
                ""
            };
            Error::in_file(
                path,
                format_args!("{}{advice}", error.to_string().trim_end()),
            )
        };
        let rules: Self = toml::from_str(&read_text(path)?).map_err(refused)?;
        rules
            .problem()
            .map_or(Ok(rules), |problem| Err(Error::in_file(path, problem)))
    }

    fn problem(&self) -> Option<&'static str> {
        let each = || self.layers.values().chain([&self.step]);
        let mut positive = each()
            .flat_map(|it| {
                [
                    it.threshold_percent,
                    it.max_ms,
                    it.max_forward_ms,
                    it.max_backward_ms,
                    it.max_joules,
                ]
            })
            .chain([self.threshold_percent])
            .flatten();
        let mut counts = each()
            .map(|it| it.count_threshold_percent)
            .chain([self.count_threshold_percent])
            .flatten();
        Some(match () {
            () if self.layers.len() > MAX_RULES => "it is over the limit of 1000 rules",
            () if !positive.all(|figure| figure > 0.0 && figure.is_finite()) => {
                "a threshold or a budget is not a number above 0"
            }
            () if !counts.all(|figure| figure >= 0.0) => {
                "a count_threshold_percent is not a number from 0 up"
            }
            () if self.layers.values().any(|rule| rule.max_joules.is_some()) => {
                "max_joules is only for [step], as a layer's energy is not measured"
            }
            () if self.step.count_threshold_percent.is_some() => {
                "count_threshold_percent is not for [step], as counts are judged by layer"
            }
            () => return None,
        })
    }

    /// A rule with a mistyped path would otherwise pass for ever.
    pub(super) fn check_against<'a>(
        &self,
        rows: impl Iterator<Item = &'a Row> + Clone,
    ) -> Result<(), Error> {
        let is_idle = |pattern: &&String| {
            let pattern = WildMatch::new(pattern);
            !rows.clone().any(|row| pattern.matches(&row.path))
        };
        self.layers
            .keys()
            .find(is_idle)
            .map_or(Ok(()), |pattern| Err(Error::IdleRule(pattern.clone())))
    }

    pub(super) fn accepts(&self, path: &str) -> bool {
        (self.accepted.iter()).any(|pattern| WildMatch::new(pattern).matches(path))
    }

    pub(super) fn names_exactly(&self, path: &str) -> bool {
        self.layers.contains_key(path)
    }

    /// The rules that hold for each row. What lies inside a layer that is ignored is ignored too.
    pub(super) fn of_each(&self, rows: &[Row]) -> Vec<Terms<'_>> {
        let mut all = Vec::<Terms<'_>>::new();
        for row in rows {
            let is_inside_ignored = row
                .parent
                .and_then(|parent| all.get(parent))
                .is_some_and(Terms::ignores);
            all.push(Terms {
                is_inside_ignored,
                ..self.of(&row.path)
            });
        }
        all
    }

    /// The rules that hold for one path.
    pub(super) fn of(&self, path: &str) -> Terms<'_> {
        let mut fitting: Vec<_> = self
            .layers
            .iter()
            .filter(|(pattern, _)| WildMatch::new(pattern).matches(path))
            .collect();
        fitting.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.len()));
        let rules = if path == STEP_PATH {
            vec![&self.step]
        } else {
            fitting.into_iter().map(|(_, rule)| rule).collect()
        };
        Terms {
            all: self,
            rules,
            is_inside_ignored: false,
        }
    }
}

pub(super) struct Terms<'a> {
    all: &'a Rules,
    rules: Vec<&'a Rule>,
    is_inside_ignored: bool,
}

impl Terms<'_> {
    pub(super) fn ignores(&self) -> bool {
        self.first(|rule| rule.ignore)
            .unwrap_or(self.is_inside_ignored)
    }

    pub(super) fn threshold(&self) -> f64 {
        self.first(|rule| rule.threshold_percent)
            .or(self.all.threshold_percent)
            .unwrap_or(DEFAULT_THRESHOLD_PERCENT)
            / 100.0
    }

    pub(super) fn has_its_own_threshold(&self) -> bool {
        self.first(|rule| rule.threshold_percent).is_some()
    }

    pub(super) fn count_threshold(&self) -> f64 {
        self.first(|rule| rule.count_threshold_percent)
            .or(self.all.count_threshold_percent)
            .unwrap_or(0.0)
            / 100.0
    }

    pub(super) fn budget(&self, measure: Measure) -> Option<f64> {
        self.first(|rule| rule.budget(measure))
    }

    fn first<T>(&self, key: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        self.rules.iter().find_map(|rule| key(rule))
    }
}
