//! The layers that the programs are built from.

use candle_core::{D, Device, Module, Result, Shape, Tensor};
use candle_meter::layer;
use candle_nn::{Init, Linear, VarBuilder, ops, rotary_emb};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub(super) const WIDTH: usize = 8;
const HEADS: usize = 2;

/// With a variance of 1.
pub(super) fn random(shape: impl Into<Shape>, seed: u64) -> Tensor {
    let (shape, mut generator) = (shape.into(), StdRng::seed_from_u64(seed));
    let values = (0..shape.elem_count()).map(|_| generator.random_range(-1.73_f32..1.73));
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

pub(super) fn batch(step: usize) -> Tensor {
    random((6, WIDTH), step as u64)
}

pub(super) fn sequences(step: usize) -> Tensor {
    random((2, 5, WIDTH), step as u64)
}

pub(super) fn images(side: usize, step: usize) -> Tensor {
    random((2, 2, side, side), step as u64)
}

/// Against a fixed target, as a norm leaves a plain square nothing to learn.
pub(super) fn error(y: &Tensor) -> Result<Tensor> {
    (y - random(y.shape(), 1000).to_dtype(y.dtype())?)?
        .sqr()?
        .mean_all()
}

pub(super) fn linears<const N: usize>(vb: &VarBuilder<'_>, names: [&str; N]) -> [Linear; N] {
    names.map(|name| candle_nn::linear(WIDTH, WIDTH, vb.pp(name)).unwrap())
}

pub(super) fn conv(vb: &VarBuilder<'_>, name: &str) -> Result<candle_nn::Conv2d> {
    let padded = candle_nn::Conv2dConfig {
        padding: 1,
        ..Default::default()
    };
    candle_nn::conv2d(2, 2, 3, padded, vb.pp(name))
}

/// A layer norm if it has a shift, and else an RMS norm.
pub(super) struct Norm {
    pub(super) scale: Tensor,
    pub(super) shift: Option<Tensor>,
    pub(super) is_slow: bool,
}

impl Norm {
    pub(super) fn new(vb: &VarBuilder<'_>, has_shift: bool, is_slow: bool) -> Result<Self> {
        let scale = vb.get_with_hints(WIDTH, "weight", Init::Const(1.0))?;
        let shift = has_shift.then(|| vb.get(WIDTH, "bias")).transpose()?;
        Ok(Self {
            scale,
            shift,
            is_slow,
        })
    }

    pub(super) fn frozen(has_shift: bool, is_slow: bool) -> Result<Self> {
        let (scale, shift) = (
            (random(WIDTH, 1) + 3.0)?,
            has_shift.then(|| random(WIDTH, 2)),
        );
        Ok(Self {
            scale: (scale / 3.0)?,
            shift,
            is_slow,
        })
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match (&self.shift, self.is_slow) {
            (Some(shift), true) => ops::layer_norm_slow(x, &self.scale, shift, 1e-5),
            (Some(shift), false) => ops::layer_norm(x, &self.scale, shift, 1e-5),
            (None, true) => ops::rms_norm_slow(x, &self.scale, 1e-5),
            (None, false) => ops::rms_norm(x, &self.scale, 1e-5),
        }
    }
}

type Rotation = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Causal attention. Its projections have names that say nothing.
pub(super) struct Attention {
    projections: Vec<Linear>,
    output: Linear,
    pub(super) has_slow_softmax: bool,
    pub(super) rotation: Option<Rotation>,
}

impl Attention {
    /// With one matrix or three.
    pub(super) fn new(vb: &VarBuilder<'_>, matrices: usize) -> Result<Self> {
        let projection =
            |index| candle_nn::linear(WIDTH, 3 * WIDTH / matrices, vb.pp(format!("p{index}")));
        Ok(Self {
            projections: (0..matrices).map(projection).collect::<Result<_>>()?,
            output: candle_nn::linear(WIDTH, WIDTH, vb.pp("out"))?,
            has_slow_softmax: true,
            rotation: None,
        })
    }

    pub(super) fn with_rope(mut self, is_slow: bool) -> Self {
        self.rotation = Some(if is_slow {
            rotary_emb::rope_slow
        } else {
            rotary_emb::rope
        });
        self
    }
}

impl Module for Attention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (samples, length, _) = x.dims3()?;
        let parts = match &self.projections[..] {
            [all] => x.apply(all)?.chunk(3, 2)?,
            each => each.iter().map(|own| x.apply(own)).collect::<Result<_>>()?,
        };
        let heads = |part: usize| {
            parts[part]
                .reshape((samples, length, HEADS, ()))?
                .transpose(1, 2)?
                .contiguous()
        };
        let angles = random((length, WIDTH / HEADS / 2), 3);
        let turn = |x: Tensor| {
            self.rotation.map_or(Ok(x.clone()), |turn| {
                turn(&x, &angles.cos()?, &angles.sin()?)
            })
        };
        let mask = Tensor::tril2(length, x.dtype(), x.device())?.log()?;
        let scores =
            (turn(heads(0)?)?.matmul(&turn(heads(1)?)?.t()?)? * 0.5)?.broadcast_add(&mask)?;
        let weights = match self.has_slow_softmax {
            true => ops::softmax(&scores, D::Minus1)?,
            false => ops::softmax_last_dim(&scores)?,
        };
        weights
            .matmul(&heads(2)?)?
            .transpose(1, 2)?
            .reshape(x.shape())?
            .apply(&self.output)
    }
}

/// The identity, or an operation whose backward pass is `gradient`.
pub(super) struct Identity(pub(super) fn(&Tensor) -> Result<Tensor>);

impl candle_core::CustomOp1 for Identity {
    fn name(&self) -> &'static str {
        "mine"
    }

    fn cpu_fwd(
        &self,
        x: &candle_core::CpuStorage,
        layout: &candle_core::Layout,
    ) -> Result<(candle_core::CpuStorage, Shape)> {
        Ok((x.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.0(gradient).map(Some)
    }
}

/// Two linear layers, with a marked one between them.
pub(super) fn around(
    vb: &VarBuilder<'_>,
    between: impl Fn(&Tensor, usize) -> Result<Tensor> + 'static,
) -> Result<super::Loss> {
    let ([stem, head], dtype) = (linears(vb, ["stem", "head"]), vb.dtype());
    Ok(Box::new(move |step| {
        let x = layer("dense", || batch(step).to_dtype(dtype)?.apply(&stem))?;
        error(&layer("between", || between(&x, step))?.apply(&head)?)
    }))
}
