//! Checks at run time that operators read back as they were built.

use candle_core::op::Op;
use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var};
use candle_meter_record::Operator;

use super::operator::{describe, inputs};

/// A node, with the operator and the inputs that it was built from.
type Case = (Tensor, Operator, Vec<Tensor>);

/// Whether `read` gives the right operator and inputs for each kind of node. Convolutions are left
/// out, as their kernels would start rayon's threads before the program could configure them.
pub(super) fn all_read_back(read: impl Fn(&Tensor) -> Option<&Op>) -> bool {
    let reads_back = |(node, operator, given): &Case| {
        let ids = |op| Some(inputs(op)?.map(Tensor::id).eq(given.iter().map(Tensor::id)));
        read(node).is_some_and(|op| describe(op) == *operator && ids(op) == Some(true))
    };
    cases().is_ok_and(|cases| cases.iter().all(reads_back))
}

fn cases() -> Result<Vec<Case>> {
    use Operator::*;
    let variable = |dims: &[usize]| Var::zeros(dims, DType::F32, &Device::Cpu).map(Var::into_inner);
    let indices = |dims: &[usize]| Tensor::zeros(dims, DType::U32, &Device::Cpu);
    let (x, y) = (&variable(&[2, 2])?, &variable(&[2, 2])?);
    let (row, image) = (&variable(&[1, 1, 2])?, &variable(&[1, 1, 2, 2])?);
    let (ids, list) = (&indices(&[2, 2])?, &indices(&[2])?);
    // An empty product runs no kernel.
    let (tall, wide) = (&variable(&[2, 0])?, &variable(&[0, 2])?);
    let (dim, kernel) = (1, [2, 2]);
    let cases: [(_, _, &[&Tensor]); _] = [
        (x.sub(y), Sub, &[x, y]),
        (x.tanh(), Tanh, &[x]),
        (x.lt(y), Cmp, &[x]),
        (x.max_keepdim(dim), Max, &[x]),
        (tall.matmul(wide), Matmul, &[tall, wide]),
        (x.gather(ids, dim), Gather { dim }, &[x, ids]),
        (x.scatter(ids, y, dim), Scatter { dim }, &[x, ids, y]),
        (x.scatter_add(ids, y, dim), ScatterAdd { dim }, &[x, ids, y]),
        (x.index_select(list, dim), IndexSelect { dim }, &[x, list]),
        (x.index_add(list, y, dim), IndexAdd { dim }, &[x, list, y]),
        (ids.where_cond(x, y), WhereCond, &[ids, x, y]),
        (image.avg_pool2d(2), AvgPool2d { kernel }, &[image]),
        (image.max_pool2d(2), MaxPool2d { kernel }, &[image]),
        (row.upsample_nearest1d(4), UpsampleNearest1d, &[row]),
        (image.upsample_nearest2d(4, 4), UpsampleNearest2d, &[image]),
        (
            image.upsample_bilinear2d(4, 4, true),
            UpsampleBilinear2d,
            &[image],
        ),
        (Tensor::cat(&[x, y], dim), Cat { dim }, &[x, y]),
        (x.affine(2., 1.), Affine, &[x]),
        (x.to_dtype(DType::F64), ToDtype, &[x]),
        (x.copy(), Copy, &[x]),
        (x.broadcast_as(&[3, 2, 2][..]), Broadcast, &[x]),
        (x.narrow(dim, 1, 1), Narrow { dim, start: 1 }, &[x]),
        (x.slice_scatter0(y, 0), SliceScatter0, &[x, y]),
        (x.flatten_all(), Reshape, &[x]),
        (x.t(), Transpose, &[x]),
        (x.permute([1, 0]), Permute, &[x]),
        (x.elu(1.), Elu, &[x]),
        (x.powf(2.), Powf { exponent: Some(2) }, &[x]),
        (x.apply_op1(Named), Custom(Named.name().into()), &[x]),
    ];
    let mut built = Vec::new();
    for (node, operator, given) in cases {
        built.push((node?, operator, given.iter().copied().cloned().collect()));
    }
    Ok(built)
}

struct Named;

impl CustomOp1 for Named {
    fn name(&self) -> &'static str {
        "named"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((x.clone(), layout.shape().clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::operator;

    #[test]
    fn a_reading_that_is_wrong_for_one_operator_fails() {
        assert!(all_read_back(operator));
        assert!(!all_read_back(|node| {
            operator(node).filter(|op| !matches!(op, Op::Permute(..)))
        }));
        assert!(!all_read_back(|node| match operator(node)? {
            Op::Elu(input, _) => operator(input),
            op => Some(op),
        }));
    }
}
