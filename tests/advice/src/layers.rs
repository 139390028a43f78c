//! Layers from candle-nn, each of which becomes what the advice says once that advice is followed.

use std::collections::BTreeSet;
use std::rc::Rc;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_meter::Metered;
use candle_nn::{
    AdamW, Conv2d, Conv2dConfig, Linear, Optimizer, ParamsAdamW, RNN, VarBuilder, VarMap, ops,
};

use crate::recipes;

/// The codes of the advice that is followed.
pub type Changes = BTreeSet<String>;
pub(crate) type Layer = Box<dyn Fn(&Tensor) -> Result<Tensor>>;
type Update = Box<dyn FnMut(&Tensor) -> Result<()>>;

/// Makes layers. Their weights depend only on their names, so that any changes leave the loss the same.
#[derive(Clone)]
pub struct Layers {
    /// The model's variables.
    pub variables: VarMap,
    pub(crate) device: Device,
    changes: Rc<Changes>,
    is_frozen: bool,
    is_detached: bool,
}

impl Layers {
    /// Layers that follow these changes.
    pub fn new(changes: Changes) -> Self {
        Self {
            changes: changes.into(),
            variables: VarMap::new(),
            device: Device::Cpu,
            is_frozen: false,
            is_detached: false,
        }
    }

    /// The same on a device other than the CPU.
    pub fn on(self, device: &Device) -> Self {
        Self {
            device: device.clone(),
            ..self
        }
    }

    /// Values between -1 and 1.
    pub(crate) fn noise(&self, dims: &[usize], seed: &str) -> Result<Tensor> {
        let mut state = seed.bytes().fold(1_u64, |state, byte| {
            state.wrapping_mul(31) ^ u64::from(byte)
        });
        let mut next = || {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 40) as f32 / (1 << 23) as f32 - 1.0
        };
        Tensor::from_iter(
            (0..dims.iter().product()).map(|_: usize| next()),
            &self.device,
        )?
        .reshape(dims)
    }

    pub(crate) fn labels(&self, count: usize, classes: usize) -> Result<Tensor> {
        Tensor::from_iter(
            (0..count).map(|index| (index * 7 % classes) as u32),
            &self.device,
        )
    }

    pub(crate) fn follows(&self, code: &str) -> bool {
        self.changes.contains(code)
    }

    pub(crate) fn following(mut self, code: &str) -> Self {
        Rc::make_mut(&mut self.changes).insert(code.to_owned());
        self
    }

    /// Layers whose weights no optimizer gets.
    pub(crate) fn frozen(&self) -> Self {
        Self {
            is_frozen: true,
            ..self.clone()
        }
    }

    /// Layers on the same weights as those of the same name, for evaluation.
    pub(crate) fn for_evaluation(&self) -> Self {
        Self {
            is_detached: self.follows("evaluation-graph"),
            ..self.clone()
        }
    }

    pub(crate) fn weight(&self, name: &str, values: Tensor) -> Result<Tensor> {
        if self.is_frozen && self.follows("frozen-variables") {
            return Ok(values);
        }
        let name = format!("{}{name}", if self.is_frozen { "base." } else { "" });
        let variable = Var::from_tensor(&values)?;
        let mut all = self
            .variables
            .data()
            .lock()
            .map_err(candle_core::Error::msg)?;
        let variable = all.entry(name).or_insert(variable);
        Ok(if self.is_detached {
            variable.as_detached_tensor()
        } else {
            variable.as_tensor().clone()
        })
    }

    fn random(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        self.noise(dims, name)? / (dims[1..].iter().product::<usize>() as f64).sqrt()
    }

    pub(crate) fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Layer> {
        self.linear_with(name, [outputs, inputs], true)
    }

    pub(crate) fn linear_with(
        &self,
        name: &str,
        dims: [usize; 2],
        has_bias: bool,
    ) -> Result<Layer> {
        let (values, path) = (self.random(name, &dims)?, format!("{name}.weight"));
        let is_transposed = self.follows("transposed-weight") && !self.is_frozen;
        let weight = self.weight(
            &path,
            if is_transposed {
                values.t()?.contiguous()?
            } else {
                values
            },
        )?;
        let bias = has_bias
            .then(|| {
                self.weight(
                    &format!("{name}.bias"),
                    (self.noise(&dims[..1], name)? * 0.1)?,
                )
            })
            .transpose()?;
        let is_constant = self.follows("constant-weight") && !weight.is_variable();
        let (repeats, is_contiguous) = (
            self.follows("broadcast-bias"),
            self.follows("batched-weight"),
        );
        Ok(Box::new(move |x| {
            let x = &if is_contiguous {
                x.contiguous()?
            } else {
                x.clone()
            };
            let y = if is_transposed {
                x.broadcast_matmul(&weight)?
            } else if is_constant {
                let shape = [&x.dims()[..x.rank() - 1], &dims[..1]].concat();
                recipes::TIMES(&x.flatten_to(x.rank() - 2)?, &weight.t()?)?.reshape(shape)?
            } else {
                Linear::new(weight.clone(), None).forward(x)?
            };
            match &bias {
                Some(bias) if repeats && bias.is_variable() => &y + recipes::REPEAT_LIKE(bias, &y)?,
                Some(bias) => y.broadcast_add(bias),
                None => Ok(y),
            }
        }))
    }

    pub(crate) fn embedding(&self, name: &str, entries: usize, width: usize) -> Result<Layer> {
        let table = self.weight(
            &format!("{name}.weight"),
            self.noise(&[entries, width], name)?,
        )?;
        Ok(Box::new(move |ids| {
            candle_nn::Embedding::new(table.clone(), width).forward(ids)
        }))
    }

    /// With a 3 x 3 kernel.
    pub(crate) fn conv2d(&self, name: &str, inputs: usize, outputs: usize) -> Result<Layer> {
        let kernel = self.weight(
            &format!("{name}.weight"),
            self.random(name, &[outputs, inputs, 3, 3])?,
        )?;
        let bias = self.weight(
            &format!("{name}.bias"),
            (self.noise(&[outputs], name)? * 0.1)?,
        )?;
        let plain = Conv2d::new(
            kernel.clone(),
            None,
            Conv2dConfig {
                padding: 1,
                ..Default::default()
            },
        );
        let (is_product, sums_twice) = (self.follows("conv2d"), self.follows("channel-bias"));
        Ok(Box::new(move |x| {
            let y = if is_product {
                recipes::CONV2D(x, &kernel, 1)
            } else {
                plain.forward(x)
            }?;
            match sums_twice {
                true => &y + recipes::PER_CHANNEL(&bias, &y)?,
                false => y.broadcast_add(&bias.reshape((1, outputs, 1, 1))?),
            }
        }))
    }

    pub(crate) fn layer_norm(&self, name: &str, width: usize) -> Result<Layer> {
        let scale = self.weight(
            &format!("{name}.weight"),
            Tensor::ones(width, DType::F32, &self.device)?,
        )?;
        let shift = self.weight(&format!("{name}.bias"), scale.zeros_like()?)?;
        let repeats = self.follows("broadcast-bias") && scale.is_variable();
        Ok(Box::new(move |x| match repeats {
            true => ops::layer_norm_slow(
                x,
                &recipes::REPEAT_LIKE(&scale, x)?,
                &recipes::REPEAT_LIKE(&shift, x)?,
                1e-5,
            ),
            false => ops::layer_norm_slow(x, &scale, &shift, 1e-5),
        }))
    }

    /// It returns the last hidden state. Advice on its weights means writing the cell by hand.
    pub(crate) fn lstm(&self, inputs: usize, width: usize) -> Result<Layer> {
        let parts = [("ih", inputs), ("hh", width)];
        if !(self.follows("broadcast-bias") || self.follows("transposed-weight")) {
            let mut tensors = std::collections::HashMap::new();
            for (name, size) in parts {
                let weight = self.weight(
                    &format!("{name}.weight"),
                    self.random(name, &[4 * width, size])?,
                )?;
                let bias = self.weight(
                    &format!("{name}.bias"),
                    (self.noise(&[4 * width], name)? * 0.1)?,
                )?;
                tensors.extend([
                    (format!("weight_{name}_l0"), weight),
                    (format!("bias_{name}_l0"), bias),
                ]);
            }
            let vb = VarBuilder::from_tensors(tensors, DType::F32, &self.device);
            let cell = candle_nn::lstm(inputs, width, Default::default(), vb)?;
            return Ok(Box::new(move |x| Ok(cell.seq(x)?.remove(x.dim(1)? - 1).h)));
        }
        let [of_input, of_state] = parts.map(|(name, size)| self.linear(name, size, 4 * width));
        let (of_input, of_state) = (of_input?, of_state?);
        Ok(Box::new(move |x| {
            let mut h = Tensor::zeros((x.dim(0)?, width), x.dtype(), x.device())?;
            let mut c = h.clone();
            for time in 0..x.dim(1)? {
                let gates = (of_input(&x.get_on_dim(1, time)?.contiguous()?)? + of_state(&h)?)?
                    .chunk(4, 1)?;
                c = ((ops::sigmoid(&gates[1])? * c)?
                    + (ops::sigmoid(&gates[0])? * gates[2].tanh()?)?)?;
                h = (ops::sigmoid(&gates[3])? * c.tanh()?)?;
            }
            Ok(h)
        }))
    }

    pub(crate) fn gelu(&self, x: &Tensor) -> Result<Tensor> {
        if self.follows("gelu") {
            recipes::GELU(x)
        } else {
            x.gelu()
        }
    }

    pub(crate) fn gelu_erf(&self, x: &Tensor) -> Result<Tensor> {
        if self.follows("gelu-erf") {
            recipes::GELU_ERF(x)
        } else {
            x.gelu_erf()
        }
    }

    /// Over the last dimension.
    pub(crate) fn softmax(&self, x: &Tensor) -> Result<Tensor> {
        let softmax = if self.follows("softmax") {
            recipes::SOFTMAX
        } else {
            ops::softmax::<usize>
        };
        softmax(x, x.rank() - 1)
    }

    pub(crate) fn cross_entropy(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        match self.follows("log-softmax") {
            true => candle_nn::loss::nll(&recipes::LOG_SOFTMAX(logits)?, labels),
            false => candle_nn::loss::cross_entropy(logits, labels),
        }
    }

    /// `AdamW` on the variables that are not frozen.
    pub fn optimizer(&self) -> Result<Update> {
        let mut all = self
            .variables
            .data()
            .lock()
            .map_err(candle_core::Error::msg)?
            .clone();
        all.retain(|name, _| !name.starts_with("base."));
        let (variables, params) = (all.into_values().collect(), ParamsAdamW::default());
        Ok(if self.follows("optimizer") {
            let mut optimizer = recipes::fused_adamw(variables, params)?;
            Box::new(move |loss| optimizer.backward_step(loss))
        } else {
            let mut optimizer = Metered::<AdamW>::new(variables, params)?;
            Box::new(move |loss| optimizer.backward_step(loss))
        })
    }
}
