//! Arranges a layer table for reading: repeated blocks as one line, the costliest first.

use std::collections::{BTreeMap, HashMap};

use crate::LayerSummary;

/// Deeper layers are still in their ancestors' totals, and in the JSON.
const MAX_DEPTH: usize = 10;
/// A block stays out of the fold if it takes this many times as long as the typical one,
const OUTLIER_RATIO: f64 = 1.5;
/// and the excess is this much of the whole.
const OUTLIER_SHARE: f64 = 0.02;

/// One layer, or several that are alike.
pub(super) struct Line<'a> {
    pub(super) depth: usize,
    pub(super) label: String,
    /// How many it stands for within each of its parents.
    pub(super) repeats: usize,
    pub(super) layers: Vec<&'a LayerSummary>,
}

impl Line<'_> {
    /// The sum of a figure over the layers that know it.
    pub(super) fn sum(&self, figure: impl Fn(&LayerSummary) -> Option<f64>) -> Option<f64> {
        let known = self.layers.iter().filter_map(|layer| figure(layer));
        known.reduce(|a, b| a + b)
    }

    pub(super) fn total_ms(&self) -> f64 {
        self.layers.iter().map(|layer| layer.total_ms).sum()
    }
}

pub(super) fn fold(layers: &[LayerSummary], whole_ms: f64) -> Vec<Line<'_>> {
    let mut tree = Tree {
        children: HashMap::new(),
        whole_ms,
        lines: Vec::new(),
    };
    for layer in layers {
        let siblings = tree.children.entry(layer.parent.as_deref());
        siblings.or_default().push(layer);
    }
    tree.descend(&[None], 0);
    tree.lines
}

struct Tree<'a> {
    children: HashMap<Option<&'a str>, Vec<&'a LayerSummary>>,
    whole_ms: f64,
    lines: Vec<Line<'a>>,
}

impl<'a> Tree<'a> {
    fn descend(&mut self, parents: &[Option<&'a str>], depth: usize) {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        let children = parents
            .iter()
            .filter_map(|parent| self.children.remove(parent));
        for layer in children.flatten() {
            let key = (pattern(label(layer)), &layer.kind, layer.parameters);
            alike.entry(key).or_default().push(layer);
        }

        let mut level = Vec::new();
        for ((pattern, ..), mut layers) in alike {
            let line = |layers: Vec<&'a LayerSummary>| Line {
                depth,
                label: match layers.iter().all(|layer| label(layer) == label(layers[0])) {
                    true => label(layers[0]).to_owned(),
                    false => pattern.clone(),
                },
                repeats: layers.len().div_ceil(parents.len()),
                layers,
            };
            if parents.len() == 1 {
                level.extend(
                    self.take_outliers(&mut layers)
                        .into_iter()
                        .map(|slow| line(vec![slow])),
                );
            }
            level.push(line(layers));
        }
        level.sort_by(|a, b| b.total_ms().total_cmp(&a.total_ms()));

        for line in level {
            let paths: Vec<_> = line.layers.iter().map(|layer| Some(&*layer.path)).collect();
            self.lines.push(line);
            if depth < MAX_DEPTH {
                self.descend(&paths, depth + 1);
            }
        }
    }

    /// Always leaves the typical layer.
    fn take_outliers(&self, layers: &mut Vec<&'a LayerSummary>) -> Vec<&'a LayerSummary> {
        layers.sort_by(|a, b| a.total_ms.total_cmp(&b.total_ms));
        let typical_ms = layers[(layers.len() - 1) / 2].total_ms;
        let limit_ms = (OUTLIER_RATIO * typical_ms).max(typical_ms + OUTLIER_SHARE * self.whole_ms);
        layers.split_off(layers.partition_point(|layer| layer.total_ms <= limit_ms))
    }
}

/// The path, less the parent's where it starts with that.
fn label(layer: &LayerSummary) -> &str {
    let below_parent = |parent| layer.path.strip_prefix(parent)?.strip_prefix('.');
    layer
        .parent
        .as_deref()
        .and_then(below_parent)
        .unwrap_or(&layer.path)
}

/// The label with a `*` for each number.
fn pattern(label: &str) -> String {
    let mut pattern: Vec<char> = label
        .replace(|c: char| c.is_ascii_digit(), "*")
        .chars()
        .collect();
    pattern.dedup_by(|a, b| *a == '*' && *b == '*');
    pattern.into_iter().collect()
}
