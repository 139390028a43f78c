//! Six common kinds of model.

use candle_core::{DType, Result, Tensor};
use candle_nn::loss::cross_entropy;

use crate::layers::Layer;
use crate::{Layers, Loss, Size};

const CLASSES: usize = 10;
const WORDS: usize = 512;
const HEADS: usize = 4;

pub(crate) fn mlp(layers: &Layers, Size { batch, .. }: Size) -> Result<Loss> {
    let (x, y) = (
        layers.noise(&[batch, 784], "x")?,
        layers.labels(batch, CLASSES)?,
    );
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

pub(crate) fn convnet(layers: &Layers, Size { batch, .. }: Size) -> Result<Loss> {
    let (x, y) = (
        layers.noise(&[batch, 3, 32, 32], "x")?,
        layers.labels(batch, CLASSES)?,
    );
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

pub(crate) fn lstm(layers: &Layers, Size { batch, seq }: Size) -> Result<Loss> {
    let (x, y) = (
        layers.noise(&[batch, seq, 32], "x")?,
        layers.labels(batch, CLASSES)?,
    );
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

pub(crate) fn bert(layers: &Layers, Size { batch, seq }: Size) -> Result<Loss> {
    const WIDTH: usize = 64;
    let (ids, y) = (
        layers.labels(batch * seq, WORDS)?.reshape((batch, ()))?,
        layers.labels(batch, CLASSES)?,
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

pub(crate) fn gpt(layers: &Layers, size: Size) -> Result<Loss> {
    decoder(layers, size, 96, |_, projection| Ok(projection))
}

/// Adapters of rank 8 on the attention of a frozen decoder, which was loaded into the same map.
pub(crate) fn lora(layers: &Layers, size: Size) -> Result<Loss> {
    const WIDTH: usize = 128;
    decoder(&layers.frozen(), size, WIDTH, |name, projection| {
        let down = layers.linear_with(&format!("{name}.lora_a"), [8, WIDTH], false)?;
        let up = layers.linear_with(&format!("{name}.lora_b"), [3 * WIDTH, 8], false)?;
        Ok(Box::new(move |x| projection(x)? + (up(&down(x)?)? * 0.1)?))
    })
}

/// Like GPT-2. `adapt` may wrap each block's projection to queries, keys and values.
fn decoder(
    layers: &Layers,
    Size { batch, seq }: Size,
    width: usize,
    adapt: impl Fn(&str, Layer) -> Result<Layer>,
) -> Result<Loss> {
    let (ids, positions) = (
        layers.labels(batch * seq, WORDS)?.reshape((batch, ()))?,
        layers.labels(seq, seq)?,
    );
    let (words, places) = (
        layers.embedding("wte", WORDS, width)?,
        layers.embedding("wpe", seq, width)?,
    );
    let block = |index| {
        let name = |part| format!("h.{index}.{part}");
        let (first, second) = (
            layers.layer_norm(&name("ln_1"), width)?,
            layers.layer_norm(&name("ln_2"), width)?,
        );
        let all = adapt(
            &name("attn.c_attn"),
            layers.linear(&name("attn.c_attn"), width, 3 * width)?,
        )?;
        let output = layers.linear(&name("attn.c_proj"), width, width)?;
        let (up, down) = (
            layers.linear(&name("mlp.c_fc"), width, 4 * width)?,
            layers.linear(&name("mlp.c_proj"), 4 * width, width)?,
        );
        let (layers, mask) = (
            layers.clone(),
            Tensor::tril2(seq, DType::F32, &layers.device)?.log()?,
        );
        Ok(move |x: Tensor| {
            let all = all(&first(&x)?)?;
            let [query, key, value] = [0, 1, 2].map(|part| all.narrow(2, part * width, width));
            let x = (output(&attention(&layers, [query?, key?, value?], Some(&mask))?)? + x)?;
            down(&layers.gelu(&up(&second(&x)?)?)?)? + x
        })
    };
    let blocks = (0..2).map(block).collect::<Result<Vec<_>>>()?;
    let (norm, head) = (
        layers.layer_norm("ln_f", width)?,
        layers.linear_with("lm_head", [WORDS, width], false)?,
    );
    let layers = layers.clone();
    Ok(Box::new(move || {
        let x = blocks.iter().try_fold(
            words(&ids)?.broadcast_add(&places(&positions)?)?,
            |x, block| block(x),
        )?;
        layers.cross_entropy(
            &head(&norm(&x)?)?.flatten_to(1)?,
            &ids.flatten_all()?.roll(-1, 0)?,
        )
    }))
}
