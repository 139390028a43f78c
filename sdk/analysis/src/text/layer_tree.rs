//! Arranges a layer table for reading: as a tree with the slowest layers first, and with repeated
//! blocks collapsed into one line.

use candle_meter_record::sort;
use rustc_hash::FxHashMap;

use crate::LayerSummary;

/// Deeper layers are still in their ancestors' totals, and in the JSON.
const MAX_DEPTH: usize = 10;
/// A block gets a line of its own if it takes this many times as long as the median block.
const OUTLIER_RATIO: f64 = 1.5;
/// Its excess over the median must also be this share of the whole step.
const OUTLIER_SHARE: f64 = 0.02;

/// One layer, or several that are alike.
pub(super) struct Line<'a> {
    pub(super) depth: usize,
    pub(super) label: String,
    /// How many layers it represents within each of its parents.
    pub(super) repeats: usize,
    pub(super) layers: Vec<&'a LayerSummary>,
}

impl Line<'_> {
    /// The sum of a figure over the layers for which it is known.
    pub(super) fn sum(&self, figure: impl Fn(&LayerSummary) -> Option<f64>) -> Option<f64> {
        let known = self.layers.iter().filter_map(|layer| figure(layer));
        known.reduce(|a, b| a + b)
    }

    pub(super) fn total_ms(&self) -> f64 {
        self.layers.iter().map(|layer| layer.total_ms).sum()
    }
}

pub(super) fn lines(layers: &[LayerSummary], whole_ms: f64) -> Vec<Line<'_>> {
    let mut tree = Tree {
        children: FxHashMap::default(),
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
    children: FxHashMap<Option<&'a str>, Vec<&'a LayerSummary>>,
    whole_ms: f64,
    lines: Vec<Line<'a>>,
}

impl<'a> Tree<'a> {
    fn descend(&mut self, parents: &[Option<&'a str>], depth: usize) {
        let children = parents
            .iter()
            .filter_map(|parent| self.children.remove(parent));
        let key = |layer: &'a LayerSummary| (pattern(layer), &layer.kind, layer.parameters);
        let mut keyed: Vec<_> = children
            .flatten()
            .map(|layer| (key(layer), layer))
            .collect();
        sort::by(&mut keyed, |a, b| a.0.cmp(&b.0));

        let mut level = Vec::new();
        for alike in keyed.chunk_by(|a, b| a.0 == b.0) {
            let ((pattern, ..), _) = &alike[0];
            let mut layers: Vec<_> = alike.iter().map(|&(_, layer)| layer).collect();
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
        sort::by(&mut level, |a, b| b.total_ms().total_cmp(&a.total_ms()));

        for line in level {
            let paths: Vec<_> = line.layers.iter().map(|layer| Some(&*layer.path)).collect();
            self.lines.push(line);
            if depth < MAX_DEPTH {
                self.descend(&paths, depth + 1);
            }
        }
    }

    /// Removes and returns the layers that are much slower than the median, which always stays.
    fn take_outliers(&self, layers: &mut Vec<&'a LayerSummary>) -> Vec<&'a LayerSummary> {
        sort::by(layers, |a, b| a.total_ms.total_cmp(&b.total_ms));
        let median = (layers.len() - 1) / 2;
        let typical_ms = layers[median].total_ms;
        let limit_ms = (OUTLIER_RATIO * typical_ms).max(typical_ms + OUTLIER_SHARE * self.whole_ms);
        // In a summary from JSON, the limit may be NaN or below the median.
        let above_median = layers[median + 1..].iter().rev();
        let outliers = above_median
            .take_while(|layer| layer.total_ms > limit_ms)
            .count();
        layers.split_off(layers.len() - outliers)
    }
}

/// The layer's path, without its parent's as a prefix.
fn label(layer: &LayerSummary) -> &str {
    let below_parent = |parent| layer.path.strip_prefix(parent)?.strip_prefix('.');
    layer
        .parent
        .as_deref()
        .and_then(below_parent)
        .unwrap_or(&layer.path)
}

/// The label with a `*` for each number. One that is only a number, as in a `Sequential`, gets the
/// layer's kind too.
fn pattern(layer: &LayerSummary) -> String {
    let label = label(layer);
    if label.parse::<u64>().is_ok() {
        return format!("* ({})", layer.kind);
    }
    let mut pattern: Vec<char> = label
        .replace(|c: char| c.is_ascii_digit(), "*")
        .chars()
        .collect();
    pattern.dedup_by(|a, b| *a == '*' && *b == '*');
    pattern.into_iter().collect()
}
