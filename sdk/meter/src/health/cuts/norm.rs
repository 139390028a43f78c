//! Tests whether a constant is the result of a layer norm or an RMS norm.

use candle_core::{Result, Tensor};
use candle_meter_record::Operator;

use super::line_fit::unexplained_share;
use super::live_graph::LiveGraph;
use crate::device::Readback;
use crate::graph::{Role, tensor_id};

const MAX_ROWS: usize = 16;
const MAX_VECTORS: usize = 256;
/// A norm explains all but this share of its result's variance, even in bf16.
const MAX_UNEXPLAINED: f64 = 1e-3;
/// The RMS of a normalised row. The norm's epsilon lowers it.
const UNIT_RMS: std::ops::Range<f64> = 0.97..1.01;
const ZERO_MEAN: f64 = 2e-3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NormKind {
    Layer,
    Rms,
}

/// The first rows of a constant, and of what it may have been made from.
#[derive(Clone)]
pub(crate) struct NormValues {
    width: usize,
    rows: Readback,
    /// The last tracked tensor of its size that a residual connection takes around it.
    residual: Option<Readback>,
    /// The vectors of its width that are not in the graph, with their tensor ids.
    vectors: Option<(Vec<usize>, Readback)>,
}

impl NormValues {
    /// `None` if there is nothing to test the constant at this index against.
    pub(super) fn copy(graph: LiveGraph<'_>, index: usize) -> Result<Option<Self>> {
        let (constant, id) = (graph.tensors[index], graph.view.nodes[index].tensor_id);
        let width = constant.dims().last().copied().unwrap_or(0);
        let sums = graph.view.with_role(Role::Differentiated);
        let later_sums = sums.filter(|node| node.op == Operator::Add && node.tensor_id > id);
        let terms = later_sums.flat_map(|sum| graph.view.input_indices(sum));
        let residual = (terms.map(|&term| graph.tensors[term as usize]))
            .filter(|term| term.track_op() && tensor_id(term) < id)
            .filter(|term| {
                term.elem_count() == constant.elem_count() && term.dims().last() == Some(&width)
            })
            .max_by_key(|term| tensor_id(term));
        let vectors = graph
            .absent
            .iter()
            .filter(|vector| vector.dims() == [width]);
        let mut vectors: Vec<_> = vectors.rev().take(MAX_VECTORS).collect();
        vectors.reverse();
        if width < 2 || (residual.is_none() && vectors.is_empty()) {
            return Ok(None);
        }

        let rows = |tensor: &Tensor| {
            let all = tensor.detach().reshape(((), width))?;
            Readback::new(&all.narrow(0, 0, all.dim(0)?.min(MAX_ROWS))?)
        };
        let ids = vectors.iter().map(|vector| tensor_id(vector)).collect();
        let vectors: Vec<_> = vectors.into_iter().map(Tensor::detach).collect();
        let vectors = Tensor::stack(&vectors, 0).and_then(|all| Readback::new(&all));
        Ok(Some(Self {
            width,
            rows: rows(constant)?,
            residual: residual.map(rows).transpose()?,
            vectors: vectors.ok().map(|vectors| (ids, vectors)),
        }))
    }

    fn read(&self, values: &Readback) -> Option<Vec<Vec<f64>>> {
        let row = |row: &[f32]| row.iter().copied().map(f64::from).collect();
        Some(values.values()?.chunks(self.width).map(row).collect())
    }

    /// The norm that makes the constant from the residual, with any scale and shift of each column.
    pub(crate) fn norm_of_residual(&self) -> Option<NormKind> {
        let (results, inputs) = (self.read(&self.rows)?, self.read(self.residual.as_ref()?)?);
        let unexplained = |kind: Option<NormKind>| {
            let inputs: Vec<_> = inputs.iter().map(|row| normalise(row, kind)).collect();
            // A dropout may have followed.
            let points = |column: usize| {
                let all = inputs
                    .iter()
                    .zip(&results)
                    .map(|(x, y)| [x[column], y[column]]);
                all.filter(|&[_, y]| y != 0.0).collect()
            };
            unexplained_share((0..self.width).map(points))
        };
        let kinds = [NormKind::Rms, NormKind::Layer].map(|kind| (unexplained(Some(kind)), kind));
        let (least, kind) = kinds.into_iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
        // A detached copy of the residual needs no norm to explain it.
        (least < MAX_UNEXPLAINED && 4.0 * least + 1e-12 < unexplained(None)).then_some(kind)
    }

    /// The norm whose scale is one of the absent vectors, with the ids of all that fit.
    pub(crate) fn norm_with_absent_scale(&self) -> Option<(NormKind, Vec<usize>)> {
        let (ids, vectors) = self.vectors.as_ref()?;
        let (rows, vectors) = (self.read(&self.rows)?, self.read(vectors)?);
        let (mut found, no_shift) = (None, vec![0.0; self.width]);
        for (index, scale) in vectors.iter().enumerate() {
            let mut shifts = vectors.get(index + 1).into_iter().chain([&no_shift]);
            if let Some(kind) = shifts.find_map(|shift| kind_of(&rows, scale, shift)) {
                found.get_or_insert((kind, Vec::new())).1.push(ids[index]);
            }
        }
        found
    }
}

fn kind_of(rows: &[Vec<f64>], scale: &[f64], shift: &[f64]) -> Option<NormKind> {
    let mut kind = NormKind::Layer;
    for row in rows {
        let plain = row.iter().zip(scale).zip(shift);
        let plain: Vec<_> = plain
            .map(|((value, scale), shift)| (value - shift) / scale)
            .collect();
        if !UNIT_RMS.contains(&rms(&plain)) {
            return None;
        }
        if mean(&plain).abs() > ZERO_MEAN {
            kind = NormKind::Rms;
        }
    }
    Some(kind)
}

fn normalise(row: &[f64], kind: Option<NormKind>) -> Vec<f64> {
    let centre = if kind == Some(NormKind::Layer) {
        mean(row)
    } else {
        0.0
    };
    let centred: Vec<_> = row.iter().map(|value| value - centre).collect();
    let size = kind.map_or(1.0, |_| rms(&centred).max(f64::MIN_POSITIVE));
    centred.into_iter().map(|value| value / size).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}
