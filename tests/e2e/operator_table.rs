//! The table of operators against candle itself. Each case runs under a meter, and the tensors that
//! the table gives for its stored graph must be those that the allocator sees without a meter.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_meter::Recompute;
use candle_meter_record::{Graph, NodeWork, Operator, Work};
use candle_meter_tests::allocations::{Tensors, tensors_freed_in};

use crate::support::{Bench, on_backward, variable};

/// Lists the variants of [`Operator`]. It fails to compile if one is missing.
macro_rules! variants {
    ($($name:ident)*) => {
        const VARIANTS: &[&str] = &[$(stringify!($name)),*];

        fn variant(op: &Operator) -> &'static str {
            match op {
                $(Operator::$name { .. } => stringify!($name),)*
            }
        }
    };
}

variants! {
    Variable Constant Add Sub Mul Div Maximum Minimum Exp Log Sin Cos Abs Neg Recip Sqr Sqrt Gelu
    GeluErf Erf Relu Silu Tanh Floor Ceil Round Sign Affine Elu Powf Cmp WhereCond Sum Min Max
    Argmin Argmax Matmul Conv1d Conv2d ConvTranspose1d ConvTranspose2d AvgPool2d MaxPool2d
    UpsampleNearest1d UpsampleNearest2d UpsampleBilinear2d Gather Scatter ScatterAdd IndexSelect
    IndexAdd SliceScatter0 Cat Narrow Copy Broadcast Reshape Transpose Permute ToDtype ToDevice
    Custom Recompute Unknown
}

/// The variants that have no case. candle keeps no operator for the first two, the third needs a
/// second device, the table claims nothing for the next two, and the last is no operator of candle's.
const WITHOUT_A_CASE: [&str; 6] = [
    "Argmin",
    "Argmax",
    "ToDevice",
    "Custom",
    "Recompute",
    "Unknown",
];

/// Checks each expression as a case.
macro_rules! check {
    ($checker:ident: $($case:expr;)*) => {
        $($checker.check(stringify!($case), &|| $case)?;)*
    };
}

struct Checker {
    dtype: DType,
    seen: BTreeSet<&'static str>,
    mismatches: Vec<String>,
}

impl Checker {
    fn new(dtype: DType) -> Self {
        Self {
            dtype,
            seen: BTreeSet::new(),
            mismatches: Vec::new(),
        }
    }

    fn constant(&self, dims: &[usize]) -> Result<Tensor> {
        Tensor::ones(dims, self.dtype, &Device::Cpu)
    }

    fn variable(&self, dims: &[usize]) -> Result<Tensor> {
        Ok(Var::ones(dims, self.dtype, &Device::Cpu)?.into_inner())
    }

    /// The tensors that `case` starts from must outlive it, so that it frees just what it allocates.
    fn check(&mut self, name: &str, case: &dyn Fn() -> Result<Tensor>) -> Result<()> {
        let name = format!("{name} in {:?}", self.dtype);
        let result = case().map_err(|error| error.context(name.clone()))?;
        result
            .backward()
            .map_err(|error| error.context(name.clone()))?;
        let forward = tensors_freed_in(|| drop(case()));
        let mut backward = tensors_freed_in(|| drop(result.backward()));
        // The pass starts from a tensor of ones, which belongs to no operator.
        backward.count -= 1;
        backward.bytes -= result.elem_count() * result.dtype().size_in_bytes();

        let graph = stored_graphs(case).remove(0);
        self.seen
            .extend(graph.nodes.iter().map(|node| variant(&node.op)));
        let mut table = NodeWork::default();
        for work in graph.work() {
            table.forward += work.forward;
            table.backward += work.backward;
        }
        self.compare(&name, "forward", table.forward, forward);
        self.compare(&name, "backward", table.backward, backward);
        Ok(())
    }

    fn compare(&mut self, name: &str, pass: &str, table: Work, real: Tensors) {
        let table = (table.tensors as usize, table.allocated_bytes);
        if table != (real.count, real.bytes as f64) {
            self.mismatches.push(format!(
                "{name}, {pass}: {table:?} in the table, but {real:?}"
            ));
        }
    }

    #[track_caller]
    fn assert_all_matched(&self) {
        assert!(self.mismatches.is_empty(), "{}", self.mismatches.join("\n"));
    }
}

fn stored_graphs(case: &dyn Fn() -> Result<Tensor>) -> Vec<Graph> {
    let bench = Bench::new();
    bench.train(case);
    bench.stored_graphs()
}

fn indices(dims: &[usize]) -> Result<Tensor> {
    Tensor::zeros(dims, DType::U32, &Device::Cpu)
}

fn elementwise(checker: &mut Checker) -> Result<()> {
    let (x, y) = (&checker.variable(&[6, 10])?, &checker.variable(&[6, 10])?);
    let (tall, row) = (&checker.variable(&[10, 6])?, &checker.variable(&[10])?);
    let (constant, mask) = (&checker.constant(&[6, 10])?, &indices(&[6, 10])?);
    let other_dtype = match checker.dtype {
        DType::F32 => DType::F64,
        _ => DType::F32,
    };
    check! { checker:
        x.add(y); x.sub(y); x.mul(y); x.div(y); x.maximum(y); x.minimum(y);
        x.add(x); x.mul(x); x.div(x); x.maximum(x);
        x.add(constant); constant.mul(x); x.div(constant); constant.minimum(x);
        x.mul(&tall.t()?); x.broadcast_add(row); row.broadcast_div(x);
        x.exp(); x.log(); x.sin(); x.cos(); x.abs(); x.neg(); x.recip(); x.sqr(); x.sqrt();
        x.gelu(); x.gelu_erf(); x.erf(); x.relu(); x.silu(); x.tanh();
        x.affine(2., 1.); x.elu(1.); x.powf(3.);
        x.t()?.gelu(); x.narrow(1, 2, 3)?.relu(); row.broadcast_left(6)?.silu();
        x.to_dtype(other_dtype); x.t()?.to_dtype(other_dtype);
        mask.where_cond(x, y); mask.where_cond(x, x); mask.where_cond(constant, &tall.t()?);
        x.gt(y)?.where_cond(x, y);
        // No gradient passes through these.
        x.floor()? + y; x.ceil()? + y; x.round()? + y; x.sign()? + y; x.affine(0., 1.)? + y;
        x.eq(constant)?.to_dtype(y.dtype())? * y;
        // The sum of a tensor's gradients starts from zeros only once.
        x.exp().and_then(|shared| (shared.sin()? * &shared)? + x);
    }
    Ok(())
}

fn reductions_and_layouts(checker: &mut Checker) -> Result<()> {
    let (x, y) = (
        &checker.variable(&[4, 6, 10])?,
        &checker.variable(&[4, 6, 10])?,
    );
    let (column, constant) = (&checker.variable(&[6, 1])?, &checker.constant(&[4, 6, 10])?);
    let (slab, swapped) = (
        &checker.variable(&[2, 6, 10])?,
        &checker.variable(&[4, 10, 6])?,
    );
    check! { checker:
        x.sum_keepdim(1); x.sum(2); x.sum((0, 2)); x.sum_all(); x.t()?.sum(1); x.mean(0);
        x.max_keepdim(1); x.max(2); x.min_keepdim(0); x.t()?.min(1);
        x.t(); x.transpose(0, 2); x.permute((2, 0, 1));
        x.reshape((24, 10)); x.t()?.reshape((40, 6)); x.t()?.unsqueeze(1); column.squeeze(1);
        column.broadcast_as((6, 10)); column.broadcast_as((4, 6, 10)); x.broadcast_as(x.shape());
        column.broadcast_as((6, 10))?.flatten_all();
        x.narrow(0, 0, 1); x.narrow(0, 1, 2); x.narrow(0, 3, 1);
        x.narrow(2, 0, 3); x.narrow(2, 3, 3); x.narrow(2, 7, 3); x.t()?.narrow(1, 3, 3);
        Tensor::cat(&[x, slab], 0); Tensor::cat(&[x, y], 1); Tensor::cat(&[x, constant, x], 2);
        Tensor::cat(&[x, &swapped.t()?], 0); Tensor::cat(&[x, &swapped.t()?], 2);
        Tensor::stack(&[x, y], 1);
        x.slice_scatter0(slab, 1); constant.slice_scatter0(slab, 2);
        x.slice_scatter(&y.narrow(2, 0, 3)?, 2, 4);
        x.t()?.contiguous(); x.narrow(2, 3, 3)?.contiguous(); x.force_contiguous();
        column.broadcast_as((6, 10))?.contiguous();
        // `copy` clones the whole storage, however much of it the tensor shows.
        x.copy(); x.t()?.copy(); x.narrow(0, 1, 2)?.copy(); x.narrow(2, 3, 3)?.copy()?.copy();
        column.broadcast_as((6, 10))?.copy();
    }
    Ok(())
}

fn indexing(checker: &mut Checker) -> Result<()> {
    let (x, y) = (&checker.variable(&[6, 10])?, &checker.variable(&[6, 10])?);
    let (rows, columns) = (&checker.variable(&[3, 10])?, &checker.variable(&[6, 3])?);
    let (list, pairs) = (&indices(&[3])?, &indices(&[6, 3])?);
    let (all, constant) = (&indices(&[6, 10])?, &checker.constant(&[6, 10])?);
    let strided = &pairs.narrow(1, 0, 1)?.squeeze(1)?;
    check! { checker:
        x.gather(pairs, 1); x.gather(all, 0);
        x.index_select(list, 0); x.index_select(list, 1); x.index_select(strided, 0);
        x.index_select(list, 0)? + x.index_select(list, 0)?;
        x.scatter(pairs, columns, 1); constant.scatter(all, y, 0);
        x.scatter_add(all, y, 1); x.scatter_add(all, x, 0);
        x.index_add(list, rows, 0); constant.index_add(list, columns, 1);
    }
    Ok(())
}

fn products(checker: &mut Checker) -> Result<()> {
    let (x, w) = (&checker.variable(&[6, 10])?, &checker.variable(&[10, 3])?);
    let (batch, constant) = (
        &checker.variable(&[4, 6, 10])?,
        &checker.constant(&[6, 10])?,
    );
    let (row, taps) = (
        &checker.variable(&[2, 4, 12])?,
        &checker.variable(&[6, 4, 3])?,
    );
    let (image, kernel) = (
        &checker.variable(&[2, 4, 12, 12])?,
        &checker.variable(&[6, 4, 3, 3])?,
    );
    let (point, oblong) = (
        &checker.variable(&[6, 4, 1, 1])?,
        &checker.variable(&[6, 4, 3, 5])?,
    );
    let (grouped, spread) = (
        &checker.variable(&[6, 2, 3, 3])?,
        &checker.variable(&[4, 6, 3, 3])?,
    );
    let (pixels, scalar) = (&checker.constant(&[2, 4, 12, 12])?, &checker.variable(&[])?);
    // The arguments are the padding, any output padding, the stride, the dilation and any groups.
    check! { checker:
        x.matmul(w); constant.matmul(w); x.matmul(&x.t()?); batch.matmul(&batch.t()?);
        batch.matmul(&w.broadcast_left(4)?); batch.broadcast_matmul(w);
        row.conv1d(taps, 0, 1, 1, 1); row.conv1d(taps, 1, 2, 1, 1); row.conv1d(taps, 2, 1, 2, 1);
        row.conv1d(taps, 0, 5, 1, 1); row.conv1d(&taps.narrow(1, 0, 2)?, 1, 1, 1, 2);
        image.conv2d(kernel, 0, 1, 1, 1); image.conv2d(kernel, 1, 2, 1, 1);
        image.conv2d(kernel, 2, 1, 2, 1); image.conv2d(kernel, 1, 3, 2, 1);
        image.conv2d(kernel, 0, 5, 1, 1); image.conv2d(oblong, 1, 2, 1, 1);
        image.conv2d(point, 0, 1, 1, 1); image.conv2d(point, 0, 2, 1, 1);
        image.conv2d(grouped, 1, 1, 1, 2); pixels.conv2d(kernel, 1, 1, 1, 1);
        image.t()?.conv2d(kernel, 1, 1, 1, 1);
        image.conv_transpose2d(spread, 0, 0, 1, 1); image.conv_transpose2d(spread, 1, 1, 2, 1);
        image.conv_transpose2d(spread, 1, 0, 2, 2); image.conv_transpose2d(spread, 0, 2, 3, 1);
        image.avg_pool2d(2); image.avg_pool2d((3, 2)); image.avg_pool2d(5);
        image.max_pool2d(2); image.max_pool2d((2, 3)); image.t()?.max_pool2d(5);
        row.upsample_nearest1d(36); row.narrow(1, 0, 1)?.upsample_nearest1d(24);
        image.upsample_nearest2d(24, 24); image.narrow(1, 0, 1)?.upsample_nearest2d(36, 36);
        // candle has no backward pass for these, so they can only be where no gradient goes.
        row.conv_transpose1d(&taps.transpose(0, 1)?, 1, 1, 2, 1, 1)?.floor()?.broadcast_add(scalar);
        image.upsample_bilinear2d(18, 20, false)?.floor()?.broadcast_add(scalar);
    }
    Ok(())
}

fn check_all(dtype: DType) -> Result<Checker> {
    let mut checker = Checker::new(dtype);
    elementwise(&mut checker)?;
    reductions_and_layouts(&mut checker)?;
    indexing(&mut checker)?;
    // The CPU has no convolution in this type, and multiplies copies in f32, which the table does not list.
    if dtype != DType::BF16 {
        products(&mut checker)?;
    }
    Ok(checker)
}

#[test]
fn every_operator_allocates_what_the_table_says() -> Result<()> {
    let checker = check_all(DType::F32)?;
    checker.assert_all_matched();
    let unseen = VARIANTS.iter().filter(|name| !checker.seen.contains(*name));
    assert_eq!(unseen.copied().collect::<Vec<_>>(), WITHOUT_A_CASE);
    assert!(!variable().argmin(0)?.track_op() && !variable().argmax(0)?.track_op());
    Ok(())
}

#[test]
fn the_table_holds_for_the_other_float_types() -> Result<()> {
    for dtype in [DType::F64, DType::F16, DType::BF16] {
        check_all(dtype)?.assert_all_matched();
    }
    Ok(())
}

#[test]
fn the_table_claims_no_work_for_a_custom_operation_or_a_recomputed_blocks_own_nodes() {
    let (x, block) = (
        variable(),
        Recompute::new("block", candle_nn::func(Tensor::tanh)).always(),
    );
    let mut seen = BTreeSet::new();
    for graph in stored_graphs(&|| block.forward(&on_backward(&x, || ())?)) {
        for (node, work) in graph.nodes.iter().zip(graph.work()) {
            if matches!(node.op, Operator::Custom(_) | Operator::Recompute) {
                assert_eq!(work, NodeWork::default());
                seen.insert(variant(&node.op));
            }
        }
    }
    assert_eq!(seen, ["Custom", "Recompute"].into());
}

#[test]
fn the_allocator_counts_tensors_and_not_views_or_scratch_buffers() {
    let freed = tensors_freed_in(|| {
        let image = Tensor::zeros((1, 2, 8, 8), DType::F32, &Device::Cpu).unwrap();
        let kernel = image
            .narrow(2, 0, 3)
            .and_then(|rows| rows.narrow(3, 0, 3))
            .unwrap();
        image.conv2d(&kernel, 0, 1, 1, 1).unwrap();
    });
    assert_eq!((freed.count, freed.bytes), (2, 4 * (2 * 8 * 8 + 6 * 6)));
}
