//! Programs with one fault each, and the change that the finding advises.

use candle_core::{DType, Device, Result, Tensor};
use candle_meter::{Recompute, layer};
use candle_nn::{Optimizer, SGD, VarBuilder, ops};

use super::parts::*;
use super::{Broken, Loss, Program, adamw, program, update};

pub(super) fn all() -> Vec<Broken> {
    [cuts(), wrong_gradients(), non_finite(), optimizers()]
        .into_iter()
        .flatten()
        .collect()
}

fn broken(
    program: Program,
    code: &'static str,
    layer: &'static str,
    words: &'static [&'static str],
    last_wrong: &'static str,
) -> Broken {
    let [layer, last_wrong] =
        [layer, last_wrong].map(|name| Some(name).filter(|name| !name.is_empty()));
    Broken {
        program,
        code,
        layer,
        words,
        last_wrong,
    }
}

/// Two linear layers, with a marked one between them.
fn around(
    vb: &VarBuilder<'_>,
    between: impl Fn(&Tensor, usize) -> Result<Tensor> + 'static,
) -> Result<Loss> {
    let ([stem, head], dtype) = (linears(vb, ["stem", "head"]), vb.dtype());
    Ok(Box::new(move |step| {
        let x = layer("dense", || batch(step).to_dtype(dtype)?.apply(&stem))?;
        error(&layer("between", || between(&x, step))?.apply(&head)?)
    }))
}

fn after_conv(
    vb: &VarBuilder<'_>,
    side: usize,
    then: impl Fn(&Tensor) -> Result<Tensor> + 'static,
) -> Result<Loss> {
    let (first, last) = (conv(vb, "first")?, conv(vb, "last")?);
    Ok(Box::new(move |step| {
        let x = images(side, step).apply(&first)?;
        error(&layer("resize", || then(&x))?.apply(&last)?)
    }))
}

fn attention(
    vb: &VarBuilder<'_>,
    matrices: usize,
    change: impl FnOnce(Attention) -> Attention,
) -> Result<Loss> {
    let [stem] = linears(vb, ["stem"]);
    let attention = change(Attention::new(&vb.pp("mix"), matrices)?);
    Ok(Box::new(move |step| {
        let x = sequences(step).apply(&stem)?;
        error(&(layer("block", || x.apply(&attention))? + x)?)
    }))
}

fn softmax(mut attention: Attention, is_slow: bool) -> Attention {
    attention.has_slow_softmax = is_slow;
    attention
}

/// Adapters on a frozen base, with a norm before each and a residual connection around both.
fn lora(vb: &VarBuilder<'_>, norm: Norm, recomputes: bool) -> Result<Loss> {
    let norm = std::sync::Arc::new(norm);
    let blocks = linears(vb, ["h.0.lora", "h.1.lora"]).map(|adapter| {
        let (norm, base) = (norm.clone(), (random((WIDTH, WIDTH), 5) * 0.3).unwrap());
        let block = Recompute::from_fn("block", move |x| {
            let normalised = x[0].apply(&*norm)?;
            (normalised.broadcast_matmul(&base)? + normalised.apply(&adapter)?)? + &x[0]
        });
        if recomputes {
            block.always()
        } else {
            block.never()
        }
    });
    Ok(Box::new(move |step| {
        error(&blocks.iter().try_fold(sequences(step), |x, block| {
            layer("block", || block.call(&[&x]))
        })?)
    }))
}

fn cuts() -> Vec<Broken> {
    let cut = |program, layer, words, last_wrong| {
        broken(program, "gradient-cut", layer, words, last_wrong)
    };
    vec![
        cut(
            program("a fused layer norm, with no marks", |vb, is_fixed| {
                let ([stem], norm) = (
                    linears(vb, ["stem"]),
                    Norm::new(&vb.pp("norm"), true, is_fixed)?,
                );
                let [head] = linears(vb, ["head"]);
                Ok(Box::new(move |step| {
                    error(&sequences(step).apply(&stem)?.apply(&norm)?.apply(&head)?)
                }))
            }),
            "head",
            &["layer_norm_slow", "!probably", "!softmax"],
            "norm",
        ),
        cut(
            program("a fused RMS norm, and a mean after it", |vb, is_fixed| {
                let ([stem], norm) = (
                    linears(vb, ["stem"]),
                    Norm::new(&vb.pp("norm"), false, is_fixed)?,
                );
                let [head] = linears(vb, ["head"]);
                Ok(Box::new(move |step| {
                    let x = layer("body", || {
                        batch(step).apply(&stem)?.apply(&norm)?.mean_keepdim(0)
                    })?;
                    error(&x.apply(&head)?)
                }))
            }),
            "body",
            &["rms_norm_slow", "probably"],
            "norm",
        ),
        cut(
            program("a frozen RMS norm", |vb, is_fixed| {
                lora(vb, Norm::frozen(false, is_fixed)?, false)
            }),
            "h.1.lora",
            &["A part of the gradient", "rms_norm_slow"],
            "h.0.lora",
        ),
        cut(
            program(
                "a frozen layer norm in a recomputed block",
                |vb, is_fixed| lora(vb, Norm::frozen(true, is_fixed)?, true),
            ),
            "h.1.lora",
            &["layer_norm_slow"],
            "h.0.lora",
        ),
        cut(
            program("a fused softmax after one matrix", |vb, is_fixed| {
                attention(vb, 1, |own| softmax(own, is_fixed))
            }),
            "mix",
            &["softmax_last_dim", "!rope"],
            "mix.p0",
        ),
        cut(
            program("a fused softmax after three", |vb, is_fixed| {
                attention(vb, 3, |own| softmax(own, is_fixed))
            }),
            "mix",
            &["softmax_last_dim", "!rope", "`mix.p0`, `mix.p1`"],
            "mix.p1",
        ),
        cut(
            program("a fused rope after one matrix", |vb, is_fixed| {
                attention(vb, 1, |own| own.with_rope(is_fixed))
            }),
            "mix",
            &["rope_slow", "!softmax_last_dim"],
            "mix.p0",
        ),
        cut(
            program("a fused rope after three", |vb, is_fixed| {
                attention(vb, 3, |own| own.with_rope(is_fixed))
            }),
            "mix",
            &["rope_slow", "!softmax_last_dim"],
            "mix.p1",
        ),
        cut(
            program("rounding", |vb, is_fixed| {
                around(vb, move |x, _| match is_fixed {
                    true => x + (x.round()? - x)?.detach(),
                    false => x.round(),
                })
            }),
            "between",
            &["`round` has no gradient"],
            "",
        ),
        cut(
            program(
                "an operation of the user's with no backward pass",
                |vb, is_fixed| {
                    around(vb, move |x, _| {
                        let operation = Identity(|gradient| Ok(gradient.clone()));
                        if is_fixed {
                            x.apply_op1(operation)
                        } else {
                            x.apply_op1_no_bwd(&operation)
                        }
                    })
                },
            ),
            "between",
            &["does not show which"],
            "stem",
        ),
        cut(
            program("a router", |vb, is_fixed| {
                let router = candle_nn::linear(WIDTH, 2, vb.pp("moe.router"))?;
                let experts = linears(vb, ["moe.first", "moe.second"]);
                Ok(Box::new(move |step| {
                    error(&layer("moe", || {
                        let (x, scores) = (batch(step), batch(step).apply(&router)?);
                        let shares = if is_fixed {
                            ops::softmax(&scores, 1)
                        } else {
                            ops::softmax_last_dim(&scores)
                        }?;
                        let weighted = |index: usize| {
                            x.apply(&experts[index])?
                                .broadcast_mul(&shares.narrow(1, index, 1)?)
                        };
                        weighted(0)? + weighted(1)?
                    })?)
                }))
            }),
            "moe",
            &["router"],
            "moe.router",
        ),
    ]
}

fn wrong_gradients() -> Vec<Broken> {
    let wrong = |program, layer, words, last_wrong| {
        broken(program, "wrong-gradient", layer, words, last_wrong)
    };
    vec![
        wrong(
            program("a convolution over time", |vb, is_fixed| {
                let kernel = vb.get((3, 5, 3), "conv.weight")?;
                Ok(Box::new(move |step| {
                    error(&match is_fixed {
                        true => {
                            let x = sequences(step)
                                .pad_with_zeros(2, 1, 1)?
                                .narrow(2, 0, 9)?
                                .unsqueeze(2)?;
                            x.conv2d(&kernel.unsqueeze(2)?, 0, 2, 1, 1)?.squeeze(2)?
                        }
                        false => sequences(step).conv1d(&kernel, 1, 2, 1, 1)?,
                    })
                }))
            }),
            "conv",
            &["`conv1d`"],
            "conv",
        ),
        wrong(
            program("max pooling", |vb, is_fixed| {
                after_conv(vb, 4, move |x| match is_fixed {
                    true => x.reshape((2, 2, 2, 2, 2, 2))?.max(5)?.max(3),
                    false => x.max_pool2d(2),
                })
            }),
            "resize",
            &["max_pool2d"],
            "first",
        ),
        wrong(
            program("mean pooling of an odd size", |vb, is_fixed| {
                after_conv(vb, 5, move |x| match is_fixed {
                    true => x.narrow(2, 0, 4)?.narrow(3, 0, 4)?.avg_pool2d(2),
                    false => x.avg_pool2d(2),
                })
            }),
            "resize",
            &["avg_pool2d"],
            "first",
        ),
        wrong(
            program("upsampling a tensor that is used again", |vb, is_fixed| {
                after_conv(vb, 2, move |x| {
                    let source = if is_fixed { x.copy()? } else { x.clone() };
                    source.upsample_nearest2d(4, 4)? + x.repeat((1, 1, 2, 2))?
                })
            }),
            "resize",
            &["upsample_nearest"],
            "first",
        ),
        wrong(
            program("patches by unfolding", |vb, is_fixed| {
                after_conv(vb, 4, move |x| {
                    match is_fixed {
                        true => x.reshape((2, 2, 2, 2, 4))?.permute((0, 1, 2, 4, 3))?,
                        false => x.unfold(2, 2, 2)?,
                    }
                    .reshape((2, 2, 4, 4))
                })
            }),
            "resize",
            &["unfold"],
            "first",
        ),
        wrong(
            program("overwriting", |vb, is_fixed| {
                around(vb, move |x, _| {
                    let (ids, source) = (
                        Tensor::ones((6, 1), DType::U32, &Device::Cpu)?,
                        random((6, 1), 1),
                    );
                    match is_fixed {
                        true => {
                            (x * x.ones_like()?.scatter(&ids, &source.zeros_like()?, 1)?)?
                                + x.zeros_like()?.scatter(&ids, &source, 1)?
                        }
                        false => x.scatter(&ids, &source, 1),
                    }
                })
            }),
            "between",
            &["`scatter`"],
            "stem",
        ),
        wrong(
            program("adding messages", |vb, is_fixed| {
                around(vb, move |x, _| {
                    let (ids, source) = (x.ge(0.0)?.zeros_like()?.to_dtype(DType::U32)?, x.tanh()?);
                    match is_fixed {
                        true => x + x.zeros_like()?.scatter_add(&ids, &source, 1)?,
                        false => x.scatter_add(&ids, &source, 1),
                    }
                })
            }),
            "between",
            &["`scatter_add`"],
            "stem",
        ),
    ]
}

/// 1 in all steps but the tenth, which is not detailed.
fn outlier(step: usize, value: f64) -> f64 {
    if step == 9 { value } else { 1.0 }
}

fn non_finite() -> Vec<Broken> {
    vec![
        broken(
            program("cross entropy of large logits", |vb, is_fixed| {
                let [head] = linears(vb, ["head"]);
                Ok(Box::new(move |step| {
                    let x = (batch(step) * outlier(step, 300.0))?.apply(&head)?;
                    let y = x.ones_like()?;
                    match is_fixed {
                        true => ((x.relu()? - (&x * y)?)?
                            + (x.abs()?.neg()?.exp()? + 1.0)?.log()?)?
                        .mean_all(),
                        false => candle_nn::loss::binary_cross_entropy_with_logit(&x, &y),
                    }
                }))
            }),
            "non-finite-loss",
            "loss",
            &["at step 9", "`log` made an infinity", "is step 8"],
            "",
        ),
        broken(
            program("a sigmoid written by hand", |vb, is_fixed| {
                around(vb, move |x, step| {
                    let x = (x * outlier(step, 300.0))?;
                    if is_fixed {
                        ops::sigmoid(&x)
                    } else {
                        (x.neg()?.exp()? + 1.0)?.recip()
                    }
                })
            }),
            "non-finite-gradient",
            "between",
            &["At step 9", "backward pass of `exp`", "is step 8"],
            "",
        ),
        broken(
            program("a distance of zero", |vb, is_fixed| {
                around(vb, move |x, step| {
                    let squares = (x - random(x.shape(), 1))?
                        .sqr()?
                        .broadcast_mul(&Tensor::new(f32::from(step != 9), x.device())?)?;
                    (squares + if is_fixed { 1e-8 } else { 0.0 })?.sqrt()
                })
            }),
            "non-finite-gradient",
            "between",
            &["At step 9", "backward pass of `sqrt`"],
            "",
        ),
        broken(
            program("a row that is wholly masked", |vb, is_fixed| {
                around(vb, move |x, step| {
                    let masked = if is_fixed { -1e4 } else { f32::NEG_INFINITY };
                    let mask = Tensor::new(if step == 9 { masked } else { 0.0 }, x.device())?;
                    ops::softmax(&x.broadcast_add(&mask)?, 1)
                })
            }),
            "non-finite-loss",
            "between",
            &["at step 9", "came into `add`", "`sub` turned into NaN"],
            "",
        ),
        broken(
            Program {
                dtypes: [DType::F16, DType::F32],
                ..program("AdamW in f16", |vb, _| {
                    around(vb, |x, _| x.relu()?.affine(0.01, 0.0))
                })
            },
            "non-finite-gradient",
            "stem",
            &["At step 0", "update", "`eps`"],
            "",
        ),
    ]
}

fn optimizers() -> Vec<Broken> {
    let plain = |name| program(name, |vb, _| around(vb, |x, _| x.tanh()));
    let linear = |name| program(name, |vb, _| around(vb, |x, _| Ok(x.clone())));
    vec![
        broken(
            Program {
                optimizer: |vars, is_fixed| adamw(vars, if is_fixed { "" } else { "nothing" }),
                ..plain("an empty optimizer")
            },
            "not-training",
            "",
            &["no variables"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, is_fixed| adamw(vars, if is_fixed { "" } else { "body" }),
                ..program("a list of variables from before the head", |vb, _| {
                    let layers = linears(vb, ["body_in", "body_out", "head"]);
                    Ok(Box::new(move |step| {
                        error(
                            &layers
                                .iter()
                                .try_fold(batch(step), |x, own| x.apply(own)?.tanh())?,
                        )
                    }))
                })
            },
            "not-training",
            "head",
            &["before `head.weight`"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, is_fixed| {
                    let other = candle_nn::VarMap::new();
                    linears(
                        &VarBuilder::from_varmap(&other, DType::F32, &Device::Cpu),
                        ["stem"],
                    );
                    adamw(if is_fixed { vars } else { &other }, "")
                },
                ..plain("an optimizer of another model")
            },
            "not-training",
            "",
            &["holds none"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, _| update::<SGD>(vars.all_vars(), 1e-4),
                dtypes: [DType::F16, DType::F32],
                ..program("updates that round away", |vb, _| {
                    around(vb, |x, _| x.tanh()?.affine(0.1, 0.0))
                })
            },
            "not-training",
            "head",
            &["f16", "round away"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, is_fixed| {
                    let mut optimizer = candle_meter::Metered::<SGD>::new(vars.all_vars(), 0.05)?;
                    Ok(Box::new(move |loss| {
                        let gradients = candle_meter::backward(loss)?;
                        optimizer.set_learning_rate(if is_fixed {
                            0.05
                        } else {
                            -0.3 / f64::from(loss.to_scalar::<f32>()?).sqrt()
                        });
                        optimizer.step(&gradients)
                    }))
                },
                ..linear("climbing the gradient")
            },
            "diverging",
            "",
            &["has risen"],
            "",
        ),
    ]
}
