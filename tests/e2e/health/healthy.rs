//! Programs that train as they are meant to, each with whether its gradients are those of its loss.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_meter::{Dropout, Instrumented, Metered, backward, layer};
use candle_nn::{Optimizer, RNN, SGD, VarBuilder, ops};

use super::parts::*;
use super::{Loss, Program, adamw, program, tokens};

/// Layers that take turns, after a frozen embedding.
fn in_turns(vb: &VarBuilder<'_>, names: [&str; 3], route: fn(usize) -> usize) -> Result<Loss> {
    let layers = linears(vb, names).map(|own| Instrumented::new("dense", own));
    let table = Instrumented::new(
        "embed",
        candle_nn::Embedding::new(random((10, WIDTH), 1), WIDTH),
    );
    Ok(Box::new(move |step| {
        error(
            &tokens()
                .apply(&table)?
                .apply(&layers[route(step)])?
                .tanh()?
                .apply(&layers[2])?,
        )
    }))
}

fn two_layers(
    vb: &VarBuilder<'_>,
    loss: impl Fn(&candle_nn::Linear, &candle_nn::Linear, Tensor) -> Result<Tensor> + 'static,
) -> Result<Loss> {
    let [body, head] = linears(vb, ["body", "head"]);
    Ok(Box::new(move |step| loss(&body, &head, batch(step))))
}

fn normed_body(vb: &VarBuilder<'_>, is_slow: bool) -> Result<Loss> {
    let ([first, second], norm) = (
        linears(vb, ["body.0", "body.1"]),
        Norm::new(&vb.pp("body.norm"), true, is_slow)?,
    );
    let [head] = linears(vb, ["head"]);
    Ok(Box::new(move |step| {
        let features = batch(step)
            .apply(&first)?
            .relu()?
            .apply(&second)?
            .apply(&norm)?;
        error(&features.detach().apply(&head)?)
    }))
}

pub(super) fn all() -> Vec<(Program, bool)> {
    let exact = [
        program("experts", |vb, _| {
            in_turns(
                vb,
                ["mlp.experts.0.gate_proj", "mlp.experts.1.gate_proj", "head"],
                |step| (step + 1) % 2,
            )
        }),
        program("adapters for two languages", |vb, _| {
            in_turns(vb, ["adapters.de", "adapters.fr", "head"], |step| {
                (step + 1) % 2
            })
        }),
        program("a task that begins late", |vb, _| {
            in_turns(vb, ["audio", "text", "trunk"], |step| {
                usize::from(step < 20)
            })
        }),
        program("a spare head", |vb, _| {
            in_turns(vb, ["aux_head", "stem", "head"], |_| 1)
        }),
        program("a transformer with dropout", |vb, _| {
            let (norm, attention) = (
                Norm::new(&vb.pp("norm"), true, true)?,
                Attention::new(&vb.pp("attn"), 1)?.with_rope(true),
            );
            let ([stem, head], dropout) = (linears(vb, ["stem", "head"]), Dropout::seeded(0.2, 1));
            Ok(Box::new(move |step| {
                let x = sequences(step).apply(&stem)?;
                error(
                    &(dropout.forward_t(&x.apply(&norm)?.apply(&attention)?, true)? + x)?
                        .gelu()?
                        .apply(&head)?,
                )
            }))
        }),
        program("a convnet with batch norm", |vb, _| {
            let (first, norm, last) = (
                conv(vb, "first")?,
                candle_nn::batch_norm(2, 1e-5, vb.pp("norm"))?,
                conv(vb, "last")?,
            );
            Ok(Box::new(move |step| {
                let x = norm
                    .forward_t(&images(4, step).apply(&first)?, true)?
                    .relu()?;
                error(&x.avg_pool2d(2)?.upsample_nearest2d(4, 4)?.apply(&last)?)
            }))
        }),
        program("padding beside a norm that is switched off", |vb, _| {
            let (first, last) = (conv(vb, "first")?, conv(vb, "last")?);
            candle_nn::group_norm(1, 2, 1e-5, vb.pp("gn"))?;
            Ok(Box::new(move |step| {
                let x = (0..4)
                    .try_fold(images(4, step), |x, _| x * 1.1)?
                    .apply(&first)?;
                error(&x.pad_with_zeros(2, 1, 1)?.apply(&last)?)
            }))
        }),
        program("max pooling of the input", |vb, _| {
            let last = conv(vb, "last")?;
            Ok(Box::new(move |step| {
                error(&images(4, step).max_pool2d(2)?.apply(&last)?)
            }))
        }),
        program("an LSTM", |vb, _| {
            let cell = candle_nn::lstm(WIDTH, 4, Default::default(), vb.pp("lstm"))?;
            Ok(Box::new(move |step| {
                error(&cell.states_to_tensor(&cell.seq(&sequences(step))?)?)
            }))
        }),
        program("a tied embedding", |vb, _| {
            let table = candle_nn::embedding(10, WIDTH, vb.pp("table"))?;
            Ok(Box::new(move |_| {
                let logits = table
                    .forward(&tokens().flatten_all()?)?
                    .matmul(&table.embeddings().t()?)?;
                candle_nn::loss::cross_entropy(&logits, &tokens().flatten_all()?)
            }))
        }),
        program("a graph network with a spare head", |vb, _| {
            let _spare = linears(vb, ["spare", "other"]);
            two_layers(vb, |body, head, x| {
                let features = x.apply(body)?;
                let edges = Tensor::tril2(6, DType::F32, &Device::Cpu)?;
                error(
                    &edges
                        .broadcast_div(&edges.sum_keepdim(1)?)?
                        .matmul(&features)?
                        .apply(head)?,
                )
            })
        }),
        program("a variational autoencoder", |vb, _| {
            two_layers(vb, |body, head, x| {
                let both = x.apply(body)?.chunk(2, 1)?;
                let latent = (&both[0] + (both[1].exp()? * random((6, 4), 7))?)?;
                (latent.repeat((1, 2))?.apply(head)? - x)?.sqr()?.mean_all()
            })
        }),
        program("a fused norm of the input", |vb, _| {
            let norm = Norm::frozen(true, false)?;
            two_layers(vb, move |body, head, x| {
                error(
                    &layer("norm", || x.apply(&norm))?
                        .apply(body)?
                        .relu()?
                        .apply(head)?,
                )
            })
        }),
        program("a fused softmax for a metric", |vb, _| {
            two_layers(vb, |body, head, x| {
                let logits = x.apply(body)?.tanh()?.apply(head)?;
                layer("softmax", || ops::softmax_last_dim(&logits))?.argmax(1)?;
                error(&logits)
            })
        }),
        Program {
            optimizer: |vars, _| adamw(vars, "body"),
            ..program("an adapter before a frozen model of its size", |vb, _| {
                two_layers(vb, |body, head, x| error(&x.apply(body)?.apply(head)?))
            })
        },
        Program {
            optimizer: |vars, _| adamw(vars, "body"),
            ..program("a frozen head with loaded weights", |vb, _| {
                let body = candle_nn::linear(WIDTH, 64, vb.pp("body.0"))?;
                let neck = candle_nn::linear(64, 32, vb.pp("body.1"))?;
                let head = candle_nn::linear(32, WIDTH, vb.pp("head"))?;
                Ok(Box::new(move |step| {
                    error(
                        &batch(step)
                            .apply(&body)?
                            .tanh()?
                            .apply(&neck)?
                            .apply(&head)?,
                    )
                }))
            })
        },
        Program {
            optimizer: |vars, _| {
                let (mut optimizer, mut steps) = (Metered::<SGD>::new(vars.all_vars(), 0.0)?, 0);
                Ok(Box::new(move |loss| {
                    steps += 1;
                    optimizer.set_learning_rate(1e-14 * 3_f64.powi(steps));
                    optimizer.backward_step(loss)
                }))
            },
            ..program("a warm-up from almost 0", |vb, _| {
                two_layers(vb, |body, head, x| error(&x.apply(body)?.apply(head)?))
            })
        },
        Program {
            optimizer: |vars, _| {
                let (mut optimizer, mut scale, all) = (
                    Metered::<SGD>::new(vars.all_vars(), 0.0)?,
                    1e41,
                    vars.all_vars(),
                );
                Ok(Box::new(move |loss| {
                    let gradients = backward(&(loss * scale)?)?;
                    let is_finite = |own| {
                        gradients
                            .get(own)
                            .unwrap()
                            .sum_all()
                            .unwrap()
                            .to_scalar::<f32>()
                            .unwrap()
                            .is_finite()
                    };
                    optimizer.set_learning_rate(0.01 / scale);
                    if all.iter().all(|own| is_finite(own)) {
                        return optimizer.step(&gradients);
                    }
                    scale /= 1e4;
                    Ok(())
                }))
            },
            ..program("loss scaling", |vb, _| {
                two_layers(vb, |body, head, x| error(&x.apply(body)?.apply(head)?))
            })
        },
    ];
    let detached = [
        program("a detached body", |vb, _| {
            two_layers(vb, |body, head, x| {
                error(
                    &layer("body", || x.apply(body)?.relu())?
                        .detach()
                        .apply(head)?,
                )
            })
        }),
        program("a body that is detached in its layer", |vb, _| {
            two_layers(vb, |body, head, x| {
                error(
                    &layer("body", || {
                        Ok::<_, candle_core::Error>(x.apply(body)?.detach())
                    })?
                    .apply(head)?,
                )
            })
        }),
        program("a detached body that ends in a norm", |vb, _| {
            normed_body(vb, true)
        }),
        Program {
            optimizer: |vars, _| adamw(vars, "head"),
            ..program("a linear probe on a fused norm", |vb, _| {
                normed_body(vb, false)
            })
        },
        program("a stopped gradient, as in SimSiam", |vb, _| {
            two_layers(vb, |body, head, x| {
                let features = x.apply(body)?;
                let target = features.detach().apply(&Norm::frozen(false, false)?)?;
                (features.apply(head)? - target)?.sqr()?.mean_all()
            })
        }),
        program("a detached branch beside a residual", |vb, _| {
            two_layers(vb, |body, head, x| {
                let features = x.apply(body)?;
                error(&((features.detach() * 2.0)?.apply(head)? + features)?)
            })
        }),
        program("truncated backpropagation", |vb, _| {
            let ([cell, head], mut state) = (linears(vb, ["cell", "head"]), batch(99));
            Ok(Box::new(move |step| {
                state = (state.detach().apply(&cell)? + batch(step))?.tanh()?;
                error(&state.apply(&head)?)
            }))
        }),
    ];
    (exact
        .map(|own| (own, true))
        .into_iter()
        .chain(detached.map(|own| (own, false))))
    .collect()
}

#[test]
fn a_gan_has_no_finding_unless_its_generator_is_cut_off() {
    crate::support::on_manual_clock(|| {
        for (is_detached, expected) in [(false, &[][..]), (true, &["no-gradient"])] {
            let bench = crate::support::Bench::new();
            let [generator, critic] = linears(&bench.vb(), ["generator", "critic"]);
            let [mut generates, mut judges] =
                ["generator", "critic"].map(|part| adamw(&bench.vars, part).unwrap());
            let meter = bench.meter();
            for index in 0..40 {
                let _step = meter.step();
                let fake = batch(index).apply(&generator).unwrap();
                judges(&error(&fake.detach().apply(&critic).unwrap()).unwrap()).unwrap();
                if index % 5 == 4 {
                    let fake = if is_detached { fake.detach() } else { fake };
                    generates(
                        &fake
                            .apply(&critic)
                            .unwrap()
                            .sqr()
                            .unwrap()
                            .mean_all()
                            .unwrap(),
                    )
                    .unwrap();
                }
            }
            assert_eq!(crate::support::warnings(&meter.finish().unwrap()), expected);
        }
    });
}

#[test]
fn rewards_that_begin_are_no_divergence_and_a_huge_learning_rate_is() {
    crate::support::on_manual_clock(|| {
        let train = |rate: f64, reward: f64| {
            let bench = crate::support::Bench::new();
            let network = program("", |vb, _| around(vb, |x, _| x.relu()));
            let mut loss = network.build(&bench, false);
            let params = candle_nn::ParamsAdamW {
                lr: rate,
                ..Default::default()
            };
            let mut update =
                super::update::<candle_nn::AdamW>(bench.vars.all_vars(), params).unwrap();
            let meter = bench.meter();
            for index in 0..120 {
                let _step = meter.step();
                let noise = if index < 60 { 0.0 } else { reward };
                update(&(loss(index).unwrap() + noise).unwrap()).unwrap();
            }
            meter.finish().unwrap()
        };
        let rewarded = train(3e-3, 20.0);
        assert_eq!(crate::support::warnings(&rewarded), [""; 0]);
        assert!(
            rewarded.verdict.contains("the jump of the loss at step 60"),
            "{}",
            rewarded.verdict
        );
        assert_eq!(crate::support::warnings(&train(10.0, 0.0)), ["diverging"]);
    });
}
