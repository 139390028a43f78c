//! Programs whose gradient is cut, and the change that the finding advises.

use candle_core::Result;
use candle_meter::{Recompute, layer};
use candle_nn::{VarBuilder, ops};

use super::parts::*;
use super::{Broken, Loss, broken, program};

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

pub(super) fn all() -> Vec<Broken> {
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
            program("a fused softmax after a bare product", |vb, is_fixed| {
                let (stem, [head]) = (
                    vb.get((WIDTH, WIDTH), "stem.weight")?,
                    linears(vb, ["head"]),
                );
                Ok(Box::new(move |step| {
                    let x = layer("dense", || batch(step).matmul(&stem))?;
                    let between = || {
                        if is_fixed {
                            ops::softmax(&x, 1)
                        } else {
                            ops::softmax_last_dim(&x)
                        }
                    };
                    error(&layer("between", between)?.apply(&head)?)
                }))
            }),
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
