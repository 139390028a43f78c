//! Small models in plain candle-nn, each with the description that `predict --model` reads for it.

use candle_core::{D, DType, Module, ModuleT, Result, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::{Conv2dConfig, Init, RNN, VarBuilder, linear, linear_no_bias, ops, rotary_emb};

const WORDS: usize = 256;
const CLASSES: usize = 10;
const HEADS: usize = 4;

/// A model with its data. It returns a batch's loss.
pub type Loss = Box<dyn Fn() -> Result<Tensor>>;
type Layer = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// A model, and its description.
pub struct Described {
    /// What kind it is.
    pub name: &'static str,
    /// A `config.json`, or a list of layers.
    pub description: &'static str,
    /// A batch size and a sequence length, or 1, that give a step of some tens of milliseconds.
    pub shape: [usize; 2],
    /// Builds it for such a shape.
    pub build: fn(&VarBuilder<'_>, [usize; 2]) -> Result<Loss>,
}

/// All of them.
pub const MODELS: [Described; 5] = [
    Described {
        name: "llama",
        description: r#"{"model_type": "llama", "hidden_size": 96, "intermediate_size": 256, "vocab_size": 256,
            "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}"#,
        shape: [6, 48],
        build: llama,
    },
    Described {
        name: "t5",
        description: r#"{"model_type": "t5", "d_model": 64, "d_kv": 16, "d_ff": 192, "num_heads": 4, "num_layers": 1,
            "vocab_size": 256, "dropout_rate": 0}"#,
        shape: [8, 40],
        build: t5,
    },
    Described {
        name: "gru",
        description: r#"[{"kind": "embedding", "vocab": 256, "dim": 48}, {"kind": "gru", "hidden": 80}, {"kind": "dense", "out": 256}]"#,
        shape: [24, 20],
        build: gru,
    },
    Described {
        name: "vit",
        description: r#"{"model_type": "vit", "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4,
            "num_hidden_layers": 2, "image_size": 24, "patch_size": 4, "num_labels": 10}"#,
        shape: [10, 1],
        build: vit,
    },
    Described {
        name: "resnet",
        description: r#"{"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1],
            "layer_type": "basic", "image_size": 48, "num_labels": 10}"#,
        shape: [6, 1],
        build: resnet,
    },
];

fn ids(count: usize, classes: usize, vb: &VarBuilder<'_>) -> Result<Tensor> {
    Tensor::from_iter(
        (0..count).map(|index| (index * 7 % classes) as u32),
        vb.device(),
    )
}

fn norm(width: usize, is_centred: bool, vb: VarBuilder<'_>) -> Result<Layer> {
    let scale = vb.get_with_hints(width, "weight", Init::Const(1.0))?;
    let shift = is_centred.then(|| vb.get(width, "bias")).transpose()?;
    Ok(Box::new(move |x| match &shift {
        Some(shift) => ops::layer_norm_slow(x, &scale, shift, 1e-5),
        None => ops::rms_norm_slow(x, &scale, 1e-5),
    }))
}

fn by_head(x: &Tensor, heads: usize) -> Result<Tensor> {
    x.reshape((x.dim(0)?, x.dim(1)?, heads, ()))?
        .transpose(1, 2)?
        .contiguous()
}

fn attend([query, key, value]: [Tensor; 3], bias: Option<&Tensor>) -> Result<Tensor> {
    let scores = (query.matmul(&key.t()?)? * 0.25)?;
    let scores = bias.map_or(Ok(scores.clone()), |bias| scores.broadcast_add(bias))?;
    ops::softmax(&scores, D::Minus1)?
        .matmul(&value)?
        .transpose(1, 2)?
        .flatten_from(2)
}

/// A sublayer with its norm and its residual connection. Its arguments are its input, what it attends to if not
/// that, and a bias for the scores.
type Attention = Box<dyn Fn(&Tensor, Option<&Tensor>, Option<&Tensor>) -> Result<Tensor>>;

/// ViT's layers have biases and centred norms. T5's have neither.
fn attention(width: usize, is_vit: bool, vb: VarBuilder<'_>) -> Result<Attention> {
    let [query, key, value, output] =
        ["q", "k", "v", "o"].map(|name| candle_nn::linear_b(width, width, is_vit, vb.pp(name)));
    let (parts, output, norm) = (
        [query?, key?, value?],
        output?,
        norm(width, is_vit, vb.pp("norm"))?,
    );
    Ok(Box::new(move |x, other, bias| {
        let own = norm(x)?;
        let [query, key, value] = [0, 1, 2].map(|part| {
            by_head(
                &parts[part].forward(other.filter(|_| part > 0).unwrap_or(&own))?,
                HEADS,
            )
        });
        output.forward(&attend([query?, key?, value?], bias)?)? + x
    }))
}

fn mlp([width, inner]: [usize; 2], is_vit: bool, vb: VarBuilder<'_>) -> Result<Layer> {
    let (up, norm) = (
        candle_nn::linear_b(width, inner, is_vit, vb.pp("up"))?,
        norm(width, is_vit, vb.pp("norm"))?,
    );
    let down = candle_nn::linear_b(inner, width, is_vit, vb.pp("down"))?;
    let activation = if is_vit {
        Tensor::gelu_erf
    } else {
        Tensor::relu
    };
    Ok(Box::new(move |x| {
        down.forward(&activation(&up.forward(&norm(x)?)?)?)? + x
    }))
}

fn llama(vb: &VarBuilder<'_>, [batch, seq]: [usize; 2]) -> Result<Loss> {
    const WIDTH: usize = 96;
    const SIZE: usize = WIDTH / HEADS;
    let block = |index| -> Result<Layer> {
        let vb = vb.pp("layers").pp(index);
        let dense = |name, inputs, outputs| linear_no_bias(inputs, outputs, vb.pp(name));
        let (query, output) = (dense("q", WIDTH, WIDTH)?, dense("o", WIDTH, WIDTH)?);
        let (key, value) = (dense("k", WIDTH, WIDTH / 2)?, dense("v", WIDTH, WIDTH / 2)?);
        let (up, gate, down) = (
            dense("up", WIDTH, 256)?,
            dense("gate", WIDTH, 256)?,
            dense("down", 256, WIDTH)?,
        );
        let (first, second) = (
            norm(WIDTH, false, vb.pp("norm1"))?,
            norm(WIDTH, false, vb.pp("norm2"))?,
        );
        let angles = Tensor::rand(0f32, 1.0, (seq, SIZE / 2), vb.device())?;
        let mask = Tensor::tril2(seq, DType::F32, vb.device())?.log()?;
        Ok(Box::new(move |x| {
            let rotated =
                |x: Tensor, heads| rotary_emb::rope_slow(&by_head(&x, heads)?, &angles, &angles);
            let shared = |x: Tensor| Tensor::cat(&[&x, &x], 2)?.reshape((batch, HEADS, seq, SIZE));
            let y = first(x)?;
            let parts = [
                rotated(query.forward(&y)?, HEADS)?,
                shared(rotated(key.forward(&y)?, 2)?)?,
                shared(by_head(&value.forward(&y)?, 2)?)?,
            ];
            let x = (output.forward(&attend(parts, Some(&mask))?)? + x)?;
            let y = second(&x)?;
            down.forward(&(gate.forward(&y)?.silu()? * up.forward(&y)?)?)? + x
        }))
    };
    let (words, blocks) = (
        candle_nn::embedding(WORDS, WIDTH, vb.pp("words"))?,
        [block(0)?, block(1)?],
    );
    let (norm, head) = (
        norm(WIDTH, false, vb.pp("norm"))?,
        linear_no_bias(WIDTH, WORDS, vb.pp("head"))?,
    );
    let ids = ids(batch * seq, WORDS, vb)?;
    Ok(Box::new(move || {
        let x = blocks
            .iter()
            .try_fold(words.forward(&ids.reshape((batch, seq))?)?, |x, block| {
                block(&x)
            })?;
        cross_entropy(&head.forward(&norm(&x)?)?.flatten_to(1)?, &ids)
    }))
}

fn t5(vb: &VarBuilder<'_>, [batch, seq]: [usize; 2]) -> Result<Loss> {
    const WIDTH: usize = 64;
    let half = |name| {
        let vb = vb.pp(name);
        let (own, mlp) = (
            attention(WIDTH, false, vb.pp("self"))?,
            mlp([WIDTH, 192], false, vb.pp("mlp"))?,
        );
        let cross = (name == "decoder")
            .then(|| attention(WIDTH, false, vb.pp("cross")))
            .transpose()?;
        let (biases, norm) = (
            candle_nn::embedding(32, HEADS, vb.pp("distances"))?,
            norm(WIDTH, false, vb.pp("norm"))?,
        );
        let buckets = ids(seq * seq, 32, &vb)?.reshape((seq, seq))?;
        Result::Ok(move |x: &Tensor, encoded: Option<&Tensor>| {
            let x = own(
                x,
                None,
                Some(&biases.forward(&buckets)?.permute((2, 0, 1))?),
            )?;
            norm(&mlp(&cross
                .as_ref()
                .map_or(Ok(x.clone()), |cross| cross(&x, encoded, None))?)?)
        })
    };
    let (encoder, decoder) = (half("encoder")?, half("decoder")?);
    let (words, ids) = (
        candle_nn::embedding(WORDS, WIDTH, vb.pp("words"))?,
        ids(batch * seq, WORDS, vb)?,
    );
    let head = candle_nn::Linear::new(words.embeddings().clone(), None);
    Ok(Box::new(move || {
        let tokens = || words.forward(&ids.reshape((batch, seq))?);
        let encoded = encoder(&tokens()?, None)?;
        cross_entropy(
            &head
                .forward(&decoder(&tokens()?, Some(&encoded))?)?
                .flatten_to(1)?,
            &ids,
        )
    }))
}

fn gru(vb: &VarBuilder<'_>, [batch, seq]: [usize; 2]) -> Result<Loss> {
    let (words, ids) = (
        candle_nn::embedding(WORDS, 48, vb.pp("words"))?,
        ids(batch * seq, WORDS, vb)?,
    );
    let (cell, head) = (
        candle_nn::gru(48, 80, Default::default(), vb.pp("gru"))?,
        linear(80, WORDS, vb.pp("head"))?,
    );
    Ok(Box::new(move || {
        let states = cell.seq(&words.forward(&ids.reshape((batch, seq))?)?)?;
        let states: Vec<_> = states.iter().map(|state| state.h()).collect();
        cross_entropy(
            &head.forward(&Tensor::stack(&states, 1)?)?.flatten_to(1)?,
            &ids,
        )
    }))
}

fn vit(vb: &VarBuilder<'_>, [batch, _]: [usize; 2]) -> Result<Loss> {
    const WIDTH: usize = 64;
    let (images, labels) = (
        Tensor::randn(0f32, 1.0, (batch, 3, 24, 24), vb.device())?,
        ids(batch, CLASSES, vb)?,
    );
    let patches = candle_nn::conv2d(
        3,
        WIDTH,
        4,
        Conv2dConfig {
            stride: 4,
            ..Default::default()
        },
        vb.pp("patches"),
    )?;
    let (class, positions) = (
        vb.get((1, 1, WIDTH), "class")?,
        vb.get((37, WIDTH), "positions")?,
    );
    let block = |index| {
        let vb = vb.pp("layers").pp(index);
        Result::Ok((
            attention(WIDTH, true, vb.pp("attention"))?,
            mlp([WIDTH, 128], true, vb.pp("mlp"))?,
        ))
    };
    let (blocks, norm, head) = (
        [block(0)?, block(1)?],
        norm(WIDTH, true, vb.pp("norm"))?,
        linear(WIDTH, CLASSES, vb.pp("head"))?,
    );
    Ok(Box::new(move || {
        let tokens = [
            class.broadcast_as((batch, 1, WIDTH))?,
            patches.forward(&images)?.flatten_from(2)?.t()?,
        ];
        let x = Tensor::cat(&tokens, 1)?.broadcast_add(&positions)?;
        let x = blocks
            .iter()
            .try_fold(x, |x, (attention, mlp)| mlp(&attention(&x, None, None)?))?;
        // cuBLAS takes no rows with gaps between them.
        let class = norm(&x)?.get_on_dim(1, 0)?.contiguous()?;
        cross_entropy(&head.forward(&class)?, &labels)
    }))
}

fn resnet(vb: &VarBuilder<'_>, [batch, _]: [usize; 2]) -> Result<Loss> {
    let conv = |name: &str, inputs, outputs, kernel: usize, stride| -> Result<Layer> {
        let config = Conv2dConfig {
            padding: kernel / 2,
            stride,
            ..Default::default()
        };
        let conv = candle_nn::conv2d_no_bias(inputs, outputs, kernel, config, vb.pp(name))?;
        // Its running statistics are no parameters, so they stay out of the map.
        let (ones, zeros) = (
            Tensor::ones(outputs, DType::F32, vb.device())?,
            Tensor::zeros(outputs, DType::F32, vb.device())?,
        );
        let vb = vb.pp(format!("{name}_norm"));
        let (scale, shift) = (
            vb.get_with_hints(outputs, "weight", Init::Const(1.0))?,
            vb.get(outputs, "bias")?,
        );
        let norm = candle_nn::BatchNorm::new(outputs, zeros, ones, scale, shift, 1e-5)?;
        Ok(Box::new(move |x| norm.forward_t(&conv.forward(x)?, true)))
    };
    let (stem, shortcut) = (conv("stem", 3, 16, 7, 2)?, conv("shortcut", 16, 32, 1, 2)?);
    let first = [conv("a1", 16, 16, 3, 1)?, conv("a2", 16, 16, 3, 1)?];
    let second = [conv("b1", 16, 32, 3, 2)?, conv("b2", 32, 32, 3, 1)?];
    let (images, labels) = (
        Tensor::randn(0f32, 1.0, (batch, 3, 48, 48), vb.device())?,
        ids(batch, CLASSES, vb)?,
    );
    let head = linear(32, CLASSES, vb.pp("head"))?;
    Ok(Box::new(move || {
        let block =
            |[a, b]: &[Layer; 2], x: &Tensor, kept: &Tensor| (b(&a(x)?.relu()?)? + kept)?.relu();
        let x = stem(&images)?.relu()?.max_pool2d(2)?;
        let x = block(&first, &x, &x)?;
        let x = block(&second, &x, &shortcut(&x)?)?;
        cross_entropy(&head.forward(&x.avg_pool2d(6)?.flatten_from(1)?)?, &labels)
    }))
}
