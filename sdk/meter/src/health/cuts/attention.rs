//! Tests whether a constant holds attention's weights, and whether those come straight from the
//! product of the queries and the keys.

use candle_core::{D, DType, Result, Tensor};
use candle_meter_record::Operator;

use super::line_fit::unexplained_share;
use super::live_graph::LiveGraph;
use crate::device::Readback;
use crate::graph::{Role, tensor_id};

/// So many samples and positions of the first head are copied.
const SAMPLES: usize = 2;
const POSITIONS: usize = 8;
/// A dropout changes the sum of a row.
const MEAN_ROW_SUM: std::ops::Range<f64> = 0.75..1.25;
const MAX_UNEXPLAINED: f64 = 0.01;

/// Where the gradient of attention's weights is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttentionCut {
    /// The weights are the softmax of the plain scores, so nothing else can be at fault.
    AtSoftmax,
    /// They are not, so something changes the queries or the keys first.
    BeforeScores,
    Unknown,
}

#[derive(Clone)]
pub(crate) struct AttentionValues {
    /// The first rows of the weights, as samples × positions × `length`.
    weights: Readback,
    length: usize,
    dtype: DType,
    /// Two projections for those rows, of which one should be the queries and the other the keys.
    projections: Option<[Readback; 2]>,
    head_width: usize,
    /// Whether the graph alone shows that the weights should have passed on a gradient.
    pub(crate) loses_gradient: bool,
    /// The tensor ids of the matrices of those projections, if they are variables of their own.
    pub(crate) matrices: Vec<usize>,
}

/// The linear layer that makes attention's values, by the indices of its nodes.
struct Projection {
    input: usize,
    weight: usize,
    output: usize,
    /// Whether the values are a slice of its output, of which no other part reaches the loss.
    has_unread_part: bool,
}

impl AttentionValues {
    /// `None` unless the nodes at these indices have the shapes and the sources that attention gives.
    pub(super) fn copy(
        graph: LiveGraph<'_>,
        weights: usize,
        values: usize,
    ) -> Result<Option<Self>> {
        let (all, head_width) = (
            graph.tensors[weights],
            graph.tensors[values].dim(D::Minus1)?,
        );
        let (queries, length) = (all.dim(D::Minus2)?, all.dim(D::Minus1)?);
        let Some(projection) = Projection::find(graph, values).filter(|_| length > 1) else {
            return Ok(None);
        };
        let (input, output) = (
            graph.tensors[projection.input],
            graph.tensors[projection.output],
        );
        let samples = output.elem_count() / (length * output.dim(D::Minus1)?).max(1);
        let heads = all.elem_count() / (samples * queries * length).max(1);
        let first_rows = |tensor: Tensor| {
            let tensor = tensor.narrow(0, 0, samples.min(SAMPLES))?;
            tensor.narrow(1, 0, queries.min(POSITIONS))
        };
        let of_tokens =
            |tensor: &Tensor| first_rows(tensor.detach().reshape((samples, queries, ()))?);
        let first_head = |projected: Tensor| Readback::new(&projected.narrow(2, 0, head_width)?);

        let linears = projection.absent_siblings(graph);
        let projections = || -> Result<Option<_>> {
            let both = match &linears[..] {
                _ if queries != length => return Ok(None),
                _ if projection.has_unread_part => {
                    let (fused, start) = (of_tokens(output)?, heads * head_width);
                    [fused.clone(), fused.narrow(2, start, head_width)?]
                }
                [first, second] => [
                    project(&of_tokens(input)?, first)?,
                    project(&of_tokens(input)?, second)?,
                ],
                _ => return Ok(None),
            };
            let [first, second] = both.map(first_head);
            Ok(Some([first?, second?]))
        };
        let by_head = all.reshape((samples, heads, queries, length))?;
        Ok(Some(Self {
            weights: Readback::new(&first_rows(by_head.narrow(1, 0, 1)?.squeeze(1)?)?)?,
            length,
            dtype: all.dtype(),
            projections: projections().unwrap_or_default(),
            head_width,
            loses_gradient: projection.has_unread_part || (all.rank() == 4 && input.track_op()),
            matrices: linears
                .iter()
                .map(|(matrix, _)| tensor_id(matrix))
                .collect(),
        }))
    }

    /// `None` if the constant is not the result of a softmax.
    pub(crate) fn test(&self) -> Option<AttentionCut> {
        let weights: Vec<_> = self.weights.values()?.into_iter().map(f64::from).collect();
        let mean_sum = weights.iter().sum::<f64>() * self.length as f64 / weights.len() as f64;
        // A mean over neighbours gives all in a row the same weight.
        let varies = weights.chunks(self.length).any(|row| {
            let mut positive = row.iter().filter(|&&weight| weight > 0.0);
            positive
                .next()
                .is_some_and(|first| positive.any(|weight| weight != first))
        });
        let is_softmax = varies
            && MEAN_ROW_SUM.contains(&mean_sum)
            && weights.iter().all(|&weight| weight >= 0.0);
        is_softmax.then(|| self.locate(&weights).unwrap_or(AttentionCut::Unknown))
    }

    fn locate(&self, weights: &[f64]) -> Option<AttentionCut> {
        let [first, second] = self.projections.as_ref()?.each_ref().map(Readback::values);
        let (first, second) = (first?, second?);
        let orders = [(&first, &second), (&second, &first)]
            .map(|(queries, keys)| self.scores(weights, queries, keys));
        let fits =
            |points: Vec<[f64; 2]>| unexplained_share(std::iter::once(points)) < MAX_UNEXPLAINED;
        let mut has_evidence = false;
        for samples in orders {
            // A bias or a mask that is added to the scores is the same for all samples.
            let differences = match &samples[..] {
                [a, b] => (a.iter().zip(b))
                    .filter_map(|(a, b)| a.zip(*b).map(|(a, b)| [a[0] - b[0], a[1] - b[1]]))
                    .collect(),
                _ => Vec::new(),
            };
            let rounding = if self.dtype.size_in_bytes() < 4 {
                0.1
            } else {
                1e-4
            };
            has_evidence |= differences
                .iter()
                .filter(|[_, logit]| logit.abs() > rounding)
                .count()
                >= POSITIONS;
            if fits(samples.into_iter().flatten().flatten().collect()) || fits(differences) {
                return Some(AttentionCut::AtSoftmax);
            }
        }
        has_evidence.then_some(AttentionCut::BeforeScores)
    }

    /// For each sample and each pair of positions, the plain score and the logarithm of the weight.
    /// Both are relative to the first in their row, as a softmax ignores what is common to a row.
    fn scores(&self, weights: &[f64], queries: &[f32], keys: &[f32]) -> Vec<Vec<Option<[f64; 2]>>> {
        let (positions, width) = (self.length.min(POSITIONS), self.head_width);
        let samples = (weights.chunks(positions * self.length)).zip(
            queries
                .chunks(positions * width)
                .zip(keys.chunks(positions * width)),
        );
        let of_sample = |(weights, (queries, keys)): (&[f64], (&[f32], &[f32]))| {
            let mut all = Vec::new();
            for (row, query) in weights.chunks(self.length).zip(queries.chunks(width)) {
                let score = |key: &[f32]| {
                    query
                        .iter()
                        .zip(key)
                        .map(|(a, b)| f64::from(a * b))
                        .sum::<f64>()
                };
                let point = |(&weight, key): (&f64, &[f32])| {
                    (weight > 1e-30).then(|| [score(key), weight.ln()])
                };
                let mut points = row.iter().zip(keys.chunks(width)).map(point);
                let first = points.next().flatten();
                all.extend(
                    points.map(|point| point.zip(first).map(|(a, b)| [a[0] - b[0], a[1] - b[1]])),
                );
            }
            all
        };
        samples.map(of_sample).collect()
    }
}

/// A matrix, and perhaps its bias.
type Linear<'a> = (&'a Tensor, Option<&'a Tensor>);

fn project(input: &Tensor, &(matrix, bias): &Linear<'_>) -> Result<Tensor> {
    let cast = |weight: &Tensor| weight.detach().to_dtype(input.dtype());
    let product = input.contiguous()?.broadcast_matmul(&cast(matrix)?.t()?)?;
    bias.map_or(Ok(product.clone()), |bias| {
        product.broadcast_add(&cast(bias)?)
    })
}

impl Projection {
    /// Goes back from the values through whatever only rearranges them, and through a bias.
    fn find(graph: LiveGraph<'_>, mut index: usize) -> Option<Self> {
        let (view, mut output, mut has_unread_part) = (graph.view, None, false);
        loop {
            let node = &view.nodes[index];
            let input = |position: usize| Some(*view.input_indices(node).get(position)? as usize);
            index = match node.op {
                Operator::Matmul if graph.is_weight[input(1)?] && !graph.is_weight[index] => {
                    return Some(Self {
                        input: input(0)?,
                        weight: input(1)?,
                        output: output.unwrap_or(index),
                        has_unread_part,
                    });
                }
                Operator::Add if graph.is_weight[input(1)?] => {
                    output = Some(index);
                    input(0)?
                }
                Operator::Narrow { .. } => {
                    let whole = input(0)? as u32;
                    let readers = view.with_role(Role::Differentiated);
                    let readers =
                        readers.filter(|reader| view.input_indices(reader).contains(&whole));
                    has_unread_part |= readers.count() == 1;
                    input(0)?
                }
                Operator::Reshape
                | Operator::Transpose
                | Operator::Permute
                | Operator::Broadcast
                | Operator::Copy
                | Operator::ToDtype
                | Operator::Cat { .. } => input(0)?,
                _ => return None,
            };
        }
    }

    /// The two matrices for the same input that are not in the graph, and were created nearest to its own.
    fn absent_siblings<'a>(&self, graph: LiveGraph<'a>) -> Vec<Linear<'a>> {
        let (view, mut variable) = (graph.view, &graph.view.nodes[self.weight]);
        while let Some(input) = view.inputs(variable).next() {
            variable = input;
        }
        let width = graph.tensors[self.input].dims().last();
        let linear = |(index, matrix): (usize, &'a Tensor)| {
            let bias = graph
                .absent
                .get(index + 1)
                .filter(|bias| Some(bias.dims()) == matrix.dims().get(..1));
            (matrix.rank() == 2 && matrix.dims().last() == width).then_some((matrix, bias))
        };
        let mut all: Vec<_> = graph.absent.iter().enumerate().filter_map(linear).collect();
        all.sort_by_key(|(matrix, _)| tensor_id(matrix).abs_diff(variable.tensor_id));
        all.truncate(2);
        all
    }
}
