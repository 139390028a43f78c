//! Programs with one fault each, and the change that the finding advises.

use candle_core::{DType, Device, Result, Tensor};
use candle_meter::layer;
use candle_nn::{Optimizer, SGD, VarBuilder, ops};

use super::parts::*;
use super::{Broken, Loss, Program, adamw, broken, program, update};

pub(super) fn all() -> Vec<Broken> {
    [
        super::cuts::all(),
        wrong_gradients(),
        non_finite(),
        optimizers(),
    ]
    .into_iter()
    .flatten()
    .collect()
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
            program("mixing tokens", |vb, is_fixed| {
                let mix = candle_nn::linear(5, 5, vb.pp("mix"))?;
                Ok(Box::new(move |step| {
                    let x = sequences(step).t()?;
                    error(&if is_fixed { x.contiguous()? } else { x }.apply(&mix)?)
                }))
            }),
            "mix",
            &["forward pass of `matmul`", "contiguous"],
            "mix",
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
            program("dead activations", |vb, is_fixed| {
                around(vb, move |x, _| {
                    (x - if is_fixed { 0.0 } else { 100.0 })?.relu()
                })
            }),
            "not-training",
            "head",
            &["exactly 0", "activation"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, is_fixed| {
                    let (mut update, all) = (adamw(vars, "")?, vars.all_vars());
                    let saved: Vec<_> = all
                        .iter()
                        .map(|own| own.detach().copy())
                        .collect::<Result<_>>()?;
                    Ok(Box::new(move |loss| {
                        update(loss)?;
                        let mut restored = all.iter().zip(&saved).filter(|_| !is_fixed);
                        restored.try_for_each(|(own, saved)| own.set(saved))
                    }))
                },
                ..plain("a checkpoint that is loaded in each step")
            },
            "not-training",
            "head",
            &["loads or sets", "!round away"],
            "",
        ),
        broken(
            Program {
                optimizer: |vars, is_fixed| adamw(vars, if is_fixed { "" } else { "body" }),
                ..program("a list of variables from before the head", |vb, _| {
                    let layers = linears(vb, ["body_in", "body_out", "new_head"]);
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
            "new_head",
            &["before `new_head.weight`", "initial values"],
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
            program(
                "a model that each step builds on a new map",
                |vb, is_fixed| {
                    let [kept] = linears(vb, ["head"]);
                    Ok(Box::new(move |step| {
                        let other = VarBuilder::from_varmap(
                            &candle_nn::VarMap::new(),
                            DType::F32,
                            &Device::Cpu,
                        );
                        let [rebuilt] = linears(&other, ["head"]);
                        error(&batch(step).apply(if is_fixed { &kept } else { &rebuilt })?)
                    }))
                },
            ),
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
