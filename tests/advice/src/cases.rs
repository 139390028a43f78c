//! The benchmark's cases: the common [models], and a small program for each rule that those leave out.

use candle_core::{DType, Result, Tensor};
use candle_meter::layer;

use crate::layers::Layer;
use crate::{Layers, Loss, models};

type Model = fn(&Layers, Size) -> Result<Loss>;

/// The size of a step.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// Its samples.
    pub batch: usize,
    /// The tokens in each, or 1 for a model that takes no sequence.
    pub seq: usize,
}

/// A program to advise on.
#[derive(Clone, Copy)]
pub struct Case {
    /// What the command line calls it.
    pub name: &'static str,
    /// Whether it is one of the six common models.
    pub is_common: bool,
    /// The value of `RAYON_NUM_THREADS` that it starts with.
    pub threads: Option<usize>,
    /// Whether it starts with glibc keeping freed memory. Otherwise any change to a small model can move
    /// its heap across the threshold for trimming, which hides what the change itself does.
    pub keeps_memory: bool,
    /// The size of its step.
    pub size: Size,
    /// Builds it for a size.
    pub model: Model,
    /// Whether an evaluation follows each step.
    pub evaluates: bool,
}

impl Case {
    /// The loss for training, and any for evaluation.
    pub fn build(&self, layers: &Layers) -> Result<(Loss, Option<Loss>)> {
        let training = (self.model)(layers, self.size)?;
        let larger = Size {
            batch: 16 * self.size.batch,
            ..self.size
        };
        let evaluation = self
            .evaluates
            .then(|| (self.model)(&layers.for_evaluation(), larger));
        Ok((training, evaluation.transpose()?))
    }
}

/// All cases, the common models first.
pub fn cases() -> Vec<Case> {
    let common = |name, model: Model, batch, seq| Case {
        name,
        is_common: true,
        threads: None,
        keeps_memory: false,
        size: Size { batch, seq },
        model,
        evaluates: false,
    };
    let special = |name, model, batch, threads| Case {
        is_common: false,
        threads: Some(threads),
        keeps_memory: true,
        ..common(name, model, batch, 1)
    };
    vec![
        common("mlp", models::mlp, 64, 1),
        common("convnet", models::convnet, 16, 1),
        common("lstm", models::lstm, 16, 32),
        common("bert", models::bert, 8, 64),
        common("gpt", models::gpt, 4, 64),
        common("lora", models::lora, 4, 64),
        Case {
            size: Size { batch: 4, seq: 64 },
            ..special("many-threads", models::bert, 4, 16)
        },
        special("one-thread", models::convnet, 16, 1),
        special(
            "small-products",
            |layers, size| stack(layers, size.batch, 4, 128, |_, x| x.relu()),
            64,
            2,
        ),
        special(
            "small-variables",
            |layers, size| stack(layers, size.batch, 100, 8, |_, x| x.tanh()),
            4,
            1,
        ),
        special(
            "tanh",
            |layers, size| stack(layers, size.batch, 4, 32, |_, x| x.tanh()),
            256,
            1,
        ),
        special(
            "gelu",
            |layers, size| stack(layers, size.batch, 4, 64, Layers::gelu),
            256,
            1,
        ),
        special(
            "powers",
            |layers, size| stack(layers, size.batch, 4, 32, powers),
            256,
            1,
        ),
        special(
            "copies",
            |layers, size| stack(layers, size.batch, 4, 64, copies),
            256,
            1,
        ),
        special(
            "softmax",
            |layers, size| stack(layers, size.batch, 4, 64, Layers::softmax),
            256,
            1,
        ),
        special("vocabulary", vocabulary, 128, 1),
        special("batched", batched, 32, 1),
        special(
            "frozen",
            |layers, size| frozen(layers, size.batch, false),
            64,
            1,
        ),
        special(
            "constant",
            |layers, size| frozen(layers, size.batch, true),
            64,
            1,
        ),
        Case {
            evaluates: true,
            keeps_memory: false,
            ..special(
                "evaluation",
                |layers, size| stack(layers, size.batch, 12, 64, |_, x| x.relu()),
                64,
                1,
            )
        },
    ]
}

fn error(x: &Tensor) -> Result<Tensor> {
    (x - 0.1)?.sqr()?.mean_all()
}

/// Linear layers, each with a residual connection and this activation.
fn stack(
    layers: &Layers,
    batch: usize,
    depth: usize,
    width: usize,
    activation: fn(&Layers, &Tensor) -> Result<Tensor>,
) -> Result<Loss> {
    let all: Result<Vec<_>> = (0..depth)
        .map(|index| layers.linear(&format!("layer.{index}"), width, width))
        .collect();
    let (all, x, layers) = (all?, layers.noise(&[batch, width], "x")?, layers.clone());
    let block = move |x: Tensor, linear: &Layer| {
        layer("block", || (activation(&layers, &linear(&x)?)? * 0.2)? + &x)
    };
    Ok(Box::new(move || {
        error(&all.iter().try_fold(x.clone(), &block)?)
    }))
}

fn powers(layers: &Layers, x: &Tensor) -> Result<Tensor> {
    match layers.follows("small-power") {
        true => x.sqr()? - (x.sqr()? * x)?,
        false => x.powf(2.0)? - x.powf(3.0)?,
    }
}

fn copies(layers: &Layers, x: &Tensor) -> Result<Tensor> {
    let x = if layers.follows("round-trip") {
        x.clone()
    } else {
        x.to_dtype(DType::F64)?.to_dtype(DType::F32)?
    };
    let transposed = if layers.follows("needless-copy") {
        x.t()?
    } else {
        x.t()?.contiguous()?
    };
    x.narrow(1, 0, 8)?
        .contiguous()?
        .matmul(&transposed.matmul(&x.narrow(1, 8, 8)?)?.t()?)?
        * 0.01
}

fn vocabulary(layers: &Layers, Size { batch, .. }: Size) -> Result<Loss> {
    let (x, y) = (
        layers.noise(&[batch, 16], "x")?,
        layers.labels(batch, 2000)?,
    );
    let (head, layers) = (
        layers.linear_with("head", [2000, 16], false)?,
        layers.clone(),
    );
    Ok(Box::new(move || layers.cross_entropy(&head(&x)?, &y)))
}

fn batched(layers: &Layers, Size { batch, .. }: Size) -> Result<Loss> {
    let (x, linear) = (
        layers.noise(&[16, batch, 64], "x")?,
        layers.linear("mix", 64, 64)?,
    );
    Ok(Box::new(move || error(&linear(&x.transpose(0, 1)?)?)))
}

/// A small adapter before a frozen model, whose weights are variables or plain tensors.
fn frozen(layers: &Layers, batch: usize, is_plain: bool) -> Result<Loss> {
    let base = if is_plain {
        layers.frozen().following("frozen-variables")
    } else {
        layers.frozen()
    };
    let mut all = vec![layers.linear("adapter", 8, 256)?];
    for index in 0..4 {
        all.push(base.linear(&format!("layer.{index}"), 256, 256)?);
    }
    let x = layers.noise(&[batch, 8], "x")?;
    Ok(Box::new(move || {
        error(
            &all.iter()
                .try_fold(x.clone(), |x, linear| linear(&x)?.relu())?,
        )
    }))
}
