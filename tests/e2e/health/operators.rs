//! Every operator of candle against central differences. `wrong-gradient` must be raised for exactly
//! those that differ.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Linear, ops};

use super::parts::random;
use crate::support::Bench;

type Case = (&'static str, fn(&Tensor) -> Result<Tensor>);

fn ids(values: &[u32], shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().product();
    Tensor::from_iter(values.iter().copied().cycle().take(count), &Device::Cpu)?.reshape(shape)
}

/// Another tracked tensor of this shape, made from the input.
fn other(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    x.flatten_all()?
        .narrow(0, 7, shape.iter().product())?
        .sin()?
        .reshape(shape)
}

fn constant(shape: &[usize]) -> Result<Tensor> {
    random(shape, 3).to_dtype(DType::F64)
}

const SHAPE: [usize; 4] = [2, 2, 4, 6];

/// Each takes a tensor of [`SHAPE`].
#[rustfmt::skip]
const CASES: &[Case] = &[
    ("add", |x| x + x.sin()?), ("sub", |x| x - x.sin()?), ("mul", |x| x * x.sin()?), ("div", |x| x / x.exp()?),
    ("maximum", |x| x.maximum(&x.cos()?)), ("minimum", |x| x.minimum(&x.cos()?)), ("a tie", |x| x.maximum(x)),
    ("exp", Tensor::exp), ("log", |x| x.abs()?.log()), ("sin", Tensor::sin), ("cos", Tensor::cos), ("abs", Tensor::abs),
    ("neg", Tensor::neg), ("recip", |x| (x + 3.0)?.recip()), ("sqr", Tensor::sqr), ("sqrt", |x| (x + 3.0)?.sqrt()),
    ("gelu", Tensor::gelu), ("gelu_erf", Tensor::gelu_erf), ("erf", Tensor::erf), ("relu", Tensor::relu),
    ("silu", Tensor::silu), ("tanh", Tensor::tanh), ("elu", |x| x.elu(0.7)), ("powf", |x| (x + 3.0)?.powf(1.7)),
    ("floor", |x| x * x.floor()?), ("ceil", |x| x * x.ceil()?), ("round", |x| x * x.round()?), ("sign", |x| x * x.sign()?),
    ("affine", |x| x.affine(2.0, 1.0)), ("where_cond", |x| x.ge(0.0)?.where_cond(x, &x.sin()?)),
    ("sum", |x| x.sum((0, 2))), ("sum_keepdim", |x| x.sum_keepdim(3)), ("min", |x| x.min(2)), ("max", |x| x.max_keepdim(3)),
    ("argmax", |x| x.gather(&x.argmax_keepdim(3)?, 3)), ("argmin", |x| x.gather(&x.argmin_keepdim(2)?, 2)),
    ("matmul", |x| x.matmul(&x.sin()?.t()?)), ("broadcast_matmul", |x| x.broadcast_matmul(&other(x, &[6, 3])?)),
    ("linear of a transposed input", |x| x.t()?.apply(&Linear::new(other(x, &[3, 4])?, None))),
    ("linear of a transposed input in three dimensions", |x| x.flatten_to(1)?.t()?.apply(&Linear::new(constant(&[3, 4])?, None))),
    ("linear of a transposed sample", |x| x.reshape((1, 4, 24))?.t()?.apply(&Linear::new(other(x, &[3, 4])?, None))),
    ("linear of a transposed copy", |x| x.t()?.contiguous()?.apply(&Linear::new(other(x, &[3, 4])?, None))),
    ("linear of swapped samples", |x| x.flatten_to(1)?.transpose(0, 1)?.apply(&Linear::new(other(x, &[3, 6])?, None))),
    ("linear of some columns", |x| x.narrow(3, 1, 4)?.apply(&Linear::new(other(x, &[3, 4])?, None))),
    ("broadcast_matmul of a transposed input", |x| x.t()?.broadcast_matmul(&other(x, &[4, 3])?)),
    ("one matrix times a batch", |x| other(x, &[3, 4])?.broadcast_left((2, 2))?.matmul(x)),
    ("conv1d", |x| x.flatten_from(2)?.conv1d(&other(x, &[3, 2, 3])?, 1, 1, 1, 1)),
    ("conv1d with a stride", |x| x.flatten_from(2)?.conv1d(&other(x, &[3, 2, 3])?, 0, 2, 1, 1)),
    ("conv1d with a dilation", |x| x.flatten_from(2)?.conv1d(&other(x, &[3, 2, 3])?, 2, 3, 2, 1)),
    ("conv1d in groups", |x| x.flatten_from(2)?.conv1d(&other(x, &[4, 1, 3])?, 1, 1, 1, 2)),
    ("conv1d of a transposed input", |x| x.reshape((2, 24, 2))?.t()?.conv1d(&other(x, &[3, 2, 3])?, 1, 1, 1, 1)),
    ("conv1d with a transposed kernel", |x| x.flatten_from(2)?.conv1d(&other(x, &[2, 3, 3])?.transpose(0, 1)?, 1, 1, 1, 1)),
    ("conv1d of one sample", |x| x.reshape((1, 4, 24))?.conv1d(&other(x, &[3, 4, 3])?, 1, 2, 1, 1)),
    ("conv1d of one sample with a transposed kernel", |x| x.reshape((1, 4, 24))?.conv1d(&other(x, &[4, 3, 3])?.transpose(0, 1)?, 1, 1, 1, 1)),
    ("conv1d of each channel", |x| x.flatten_from(2)?.conv1d(&other(x, &[2, 1, 3])?, 1, 1, 1, 2)),
    ("conv1d with a constant kernel", |x| x.flatten_from(2)?.conv1d(&constant(&[3, 2, 3])?, 2, 3, 2, 1)),
    ("conv2d", |x| x.conv2d(&other(x, &[3, 2, 3, 3])?, 1, 1, 1, 1)),
    ("conv2d of 1 x 1", |x| x.conv2d(&other(x, &[3, 2, 1, 1])?, 0, 1, 1, 1)),
    ("conv2d with an oblong kernel", |x| x.conv2d(&other(x, &[3, 2, 1, 3])?, 1, 1, 1, 1)),
    ("conv2d with a stride", |x| x.conv2d(&other(x, &[3, 2, 3, 3])?, 1, 2, 1, 1)),
    ("conv2d with a dilation", |x| x.conv2d(&other(x, &[3, 2, 2, 2])?, 1, 1, 2, 1)),
    ("conv2d in groups", |x| x.conv2d(&other(x, &[4, 1, 3, 3])?, 1, 1, 1, 2)),
    ("conv2d as large as its input", |x| x.conv2d(&other(x, &[1, 2, 4, 6])?, 0, 1, 1, 1)),
    ("conv2d of channels last", |x| x.reshape((2, 4, 6, 2))?.permute((0, 3, 1, 2))?.conv2d(&other(x, &[3, 2, 3, 3])?, 1, 1, 1, 1)),
    ("conv2d of 1 x 1 and channels last", |x| x.reshape((2, 4, 6, 2))?.permute((0, 3, 1, 2))?.conv2d(&other(x, &[3, 2, 1, 1])?, 0, 1, 1, 1)),
    ("conv_transpose2d", |x| x.conv_transpose2d(&other(x, &[2, 3, 3, 3])?, 1, 0, 1, 1)),
    ("conv_transpose2d with a stride", |x| x.conv_transpose2d(&other(x, &[2, 3, 3, 3])?, 1, 1, 2, 1)),
    ("conv_transpose2d with a dilation", |x| x.conv_transpose2d(&other(x, &[2, 3, 2, 2])?, 0, 0, 2, 2)),
    ("avg_pool2d", |x| x.avg_pool2d((2, 3))), ("avg_pool2d with a rest", |x| x.avg_pool2d(3)),
    ("max_pool2d", |x| x.max_pool2d(2)), ("max_pool2d of 1 x 1", |x| x.max_pool2d(1)),
    ("upsample_nearest1d", |x| x.flatten_from(2)?.upsample_nearest1d(48)),
    ("upsample_nearest1d and another use", |x| { let x = x.flatten_from(2)?; x.upsample_nearest1d(24)? + x.sin()? }),
    ("upsample_nearest2d", |x| x.upsample_nearest2d(8, 12)),
    ("upsample_nearest2d and a use before", |x| x.sin()? + x.upsample_nearest2d(4, 6)?),
    ("upsample_nearest2d and a use after", |x| x.upsample_nearest2d(4, 6)? + x.sin()?),
    ("gather", |x| x.gather(&ids(&[0, 3, 3], &[2, 2, 4, 3])?, 3)),
    ("index_select", |x| x.index_select(&ids(&[0, 3, 3], &[3])?, 2)),
    ("index_add", |x| x.index_add(&ids(&[1, 1], &[2])?, &other(x, &[2, 2, 2, 6])?, 2)),
    ("scatter", |x| x.scatter(&ids(&[0, 3], &[2, 2, 4, 2])?, &other(x, &[2, 2, 4, 2])?, 3)),
    ("scatter into a constant", |x| constant(&SHAPE)?.scatter(&ids(&[0, 3], &[2, 2, 4, 2])?, &other(x, &[2, 2, 4, 2])?, 3)),
    ("scatter_add", |x| x.scatter_add(&ids(&[0, 3], &SHAPE)?, &x.sin()?, 3)),
    ("scatter_add into a constant", |x| constant(&SHAPE)?.scatter_add(&ids(&[0, 3], &SHAPE)?, x, 3)),
    ("slice_scatter", |x| x.slice_scatter(&other(x, &[2, 2, 1, 6])?, 2, 1)),
    ("slice_assign", |x| x.slice_assign(&[0..1, 0..2, 1..3, 2..4], &other(x, &[1, 2, 2, 2])?)),
    ("cat", |x| Tensor::cat(&[x, &x.sin()?], 2)), ("cat of views", |x| Tensor::cat(&[x.t()?, x.sin()?.t()?], 3)),
    ("narrow", |x| x.narrow(3, 1, 2)), ("copy", Tensor::copy), ("contiguous", |x| x.t()?.contiguous()),
    ("broadcast", |x| x.narrow(1, 0, 1)?.broadcast_as((3, 2, 5, 4, 6))), ("reshape", |x| x.t()?.reshape((8, 12))),
    ("squeeze", |x| x.t()?.narrow(1, 1, 1)?.squeeze(1)?.unsqueeze(3)), ("permute", |x| x.permute((2, 0, 3, 1))),
    ("unfold", |x| x.unfold(2, 2, 2)), ("unfold of the last dimension", |x| x.t()?.unfold(3, 2, 2)),
    ("to_dtype", |x| x + (x.to_dtype(DType::F32)? * 1e-4)?.to_dtype(DType::F64)?),
    ("cumsum", |x| x.cumsum(2)), ("flip", |x| x.flip(&[2])), ("roll", |x| x.roll(1, 3)), ("var", |x| x.var(3)),
    ("pad_with_same", |x| x.pad_with_same(2, 1, 2)), ("log_sum_exp", |x| x.log_sum_exp(3)), ("clamp", |x| x.clamp(-0.5, 0.5)),
    ("sigmoid", ops::sigmoid), ("softmax", |x| ops::softmax(x, 2)), ("log_softmax", |x| ops::log_softmax(x, 3)),
    ("leaky_relu", |x| ops::leaky_relu(x, 0.1)), ("swiglu", ops::swiglu), ("pixel_unshuffle", |x| ops::pixel_unshuffle(x, 2)),
];

/// The distance between candle's gradient and the differences, relative to their size.
fn gradient_error(x: &Var, loss: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<f64> {
    const STEP: f64 = 1e-6;
    let claimed = loss(x)?
        .backward()?
        .remove(x)
        .unwrap()
        .flatten_all()?
        .to_vec1::<f64>()?;
    let (mut error, mut size) = (0.0, 0.0);
    for (index, claimed) in claimed.into_iter().enumerate() {
        let at = |step: f64| {
            let mut values = x.flatten_all()?.to_vec1::<f64>()?;
            values[index] += step;
            loss(&Tensor::from_vec(values, &SHAPE, &Device::Cpu)?)?.to_scalar::<f64>()
        };
        let slope = (at(STEP)? - at(-STEP)?) / (2.0 * STEP);
        (error, size) = (error + (slope - claimed).powi(2), size + slope.powi(2));
    }
    Ok((error / size).sqrt())
}

#[test]
fn the_finding_is_raised_for_exactly_the_uses_whose_gradients_are_wrong() {
    let x = Var::from_tensor(&constant(&SHAPE).unwrap()).unwrap();
    let mistake = |&(name, operator): &Case| {
        let loss = |x: &Tensor| {
            let y = operator(x)?;
            (&y * random(y.shape(), 1).to_dtype(DType::F64)?)?.sum_all()
        };
        let error = match gradient_error(&x, &loss) {
            Ok(error) => error,
            Err(error) => return Some(format!("{name}: {error}")),
        };
        let is_raised = Bench::new()
            .train(|| loss(&x))
            .finding("wrong-gradient")
            .is_some();
        (is_raised == (error < 1e-4)).then(|| format!("{name} is off by {error}"))
    };
    super::assert_none(CASES.iter().filter_map(mistake));
}

/// These need no finding, as the program stops.
#[test]
fn the_other_operators_have_no_backward_pass() {
    let x = Var::from_tensor(&constant(&SHAPE).unwrap()).unwrap();
    let results = [
        x.flatten_from(2)
            .and_then(|x| x.conv_transpose1d(&constant(&[2, 2, 3])?, 0, 0, 1, 1, 1)),
        x.upsample_bilinear2d(8, 12, false),
        x.max_pool2d_with_stride(3, 2),
        x.unfold(3, 2, 1),
    ];
    for result in results {
        assert!(result.unwrap().backward().is_err());
    }
}
