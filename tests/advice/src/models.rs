//! Six common kinds of model.

use candle_core::{Device, Result, Tensor};
use candle_nn::loss::cross_entropy;

use crate::layers::noise;
use crate::{Layers, Loss};

const CLASSES: usize = 10;
const WORDS: usize = 512;
const HEADS: usize = 4;

pub(crate) fn labels(count: usize, classes: usize) -> Result<Tensor> {
    Tensor::from_iter(
        (0..count).map(|index| (index * 7 % classes) as u32),
        &Device::Cpu,
    )
}

pub(crate) fn mlp(layers: &Layers, batch: usize) -> Result<Loss> {
    let (x, y) = (noise(&[batch, 784], "x")?, labels(batch, CLASSES)?);
    let hidden = [
        layers.linear("fc1", 784, 256)?,
        layers.linear("fc2", 256, 256)?,
    ];
    let head = layers.linear("head", 256, CLASSES)?;
    Ok(Box::new(move || {
        let x = hidden
            .iter()
            .try_fold(x.clone(), |x, layer| layer(&x)?.relu())?;
        cross_entropy(&head(&x)?, &y)
    }))
}

pub(crate) fn convnet(layers: &Layers, batch: usize) -> Result<Loss> {
    let (x, y) = (noise(&[batch, 3, 32, 32], "x")?, labels(batch, CLASSES)?);
    let convolutions = [
        layers.conv2d("conv1", 3, 16)?,
        layers.conv2d("conv2", 16, 32)?,
    ];
    let head = layers.linear("head", 32 * 8 * 8, CLASSES)?;
    Ok(Box::new(move || {
        let x = convolutions
            .iter()
            .try_fold(x.clone(), |x, layer| layer(&x)?.relu()?.avg_pool2d(2))?;
        cross_entropy(&head(&x.flatten_from(1)?)?, &y)
    }))
}

pub(crate) fn lstm(layers: &Layers, batch: usize) -> Result<Loss> {
    let (x, y) = (noise(&[batch, 32, 32], "x")?, labels(batch, CLASSES)?);
    let (cell, head) = (layers.lstm(32, 96)?, layers.linear("head", 96, CLASSES)?);
    Ok(Box::new(move || cross_entropy(&head(&cell(&x)?)?, &y)))
}

fn attention(layers: &Layers, parts: [Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
    let (batch, length, width) = parts[0].dims3()?;
    let [query, key, value] = parts.map(|x| {
        x.reshape((batch, length, HEADS, ()))?
            .transpose(1, 2)?
            .contiguous()
    });
    let scores = (query?.matmul(&key?.t()?)? / ((width / HEADS) as f64).sqrt())?;
    let scores = mask.map_or(Ok(scores.clone()), |mask| scores.broadcast_add(mask))?;
    layers
        .softmax(&scores)?
        .matmul(&value?)?
        .transpose(1, 2)?
        .reshape((batch, length, width))
}

pub(crate) fn bert(layers: &Layers, batch: usize) -> Result<Loss> {
    const WIDTH: usize = 64;
    let (ids, y) = (
        labels(batch * 64, WORDS)?.reshape((batch, ()))?,
        labels(batch, CLASSES)?,
    );
    let words = layers.embedding("words", WORDS, WIDTH)?;
    let block = |index| {
        let linear = |name, inputs, outputs| {
            layers.linear(&format!("layer.{index}.{name}"), inputs, outputs)
        };
        let norm = |name| layers.layer_norm(&format!("layer.{index}.{name}"), WIDTH);
        let [query, key, value, output] =
            ["query", "key", "value", "output"].map(|name| linear(name, WIDTH, WIDTH));
        let (query, key, value, output, first) =
            (query?, key?, value?, output?, norm("attention_norm")?);
        let (up, down, second) = (
            linear("up", WIDTH, 4 * WIDTH)?,
            linear("down", 4 * WIDTH, WIDTH)?,
            norm("output_norm")?,
        );
        let layers = layers.clone();
        Ok(move |x: Tensor| {
            let x = first(
                &(output(&attention(
                    &layers,
                    [query(&x)?, key(&x)?, value(&x)?],
                    None,
                )?)? + x)?,
            )?;
            second(&(down(&layers.gelu_erf(&up(&x)?)?)? + x)?)
        })
    };
    let (blocks, head) = (
        (0..2).map(block).collect::<Result<Vec<_>>>()?,
        layers.linear("head", WIDTH, CLASSES)?,
    );
    Ok(Box::new(move || {
        let x = blocks.iter().try_fold(words(&ids)?, |x, block| block(x))?;
        cross_entropy(&head(&x.mean(1)?)?, &y)
    }))
}
