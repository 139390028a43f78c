//! Each operator's share of a pass, against a stopwatch around every call in unmetered steps.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use candle_core::{CpuStorage, CustomOp2, DType, Device, Layout, Result, Shape, Tensor, TensorId};
use candle_meter_tests::judge;
use candle_nn::{Init, VarBuilder, VarMap};

const TIME: Duration = Duration::from_secs(20);

thread_local! {
    static LAPS: RefCell<Vec<Instant>> = const { RefCell::new(Vec::new()) };
}

/// Builds a model one operator at a time.
struct Watch {
    vb: VarBuilder<'static>,
    is_running: bool,
    names: HashMap<TensorId, &'static str>,
    /// Each operator's seconds, forward and backward, and forward in the metered steps.
    seconds: BTreeMap<&'static str, [f64; 3]>,
}

/// Times one method of `Tensor`, whose name must be its operator's unless another is given.
macro_rules! op {
    ($watch:ident, $x:ident.$method:ident($($argument:expr),*)) => {
        op!($watch, $x.$method($($argument),*) as stringify!($method))
    };
    ($watch:ident, $x:ident.$method:ident($($argument:expr),*) as $name:expr) => {
        $watch.time($name, || $x.$method($($argument),*))?
    };
}

impl Watch {
    fn time(
        &mut self,
        name: &'static str,
        call: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let start = Instant::now();
        let result = call()?;
        self.seconds.entry(name).or_default()[if self.is_running { 0 } else { 2 }] +=
            start.elapsed().as_secs_f64();
        if self.is_running {
            self.names.insert(result.id(), name);
        }
        Ok(result)
    }

    /// A chain of empty nodes beside the graph takes a lap before each node's backward pass.
    fn backward(&mut self, loss: &Tensor) -> Result<()> {
        let mut nodes = loss.sorted_nodes();
        nodes.retain(|node| !node.is_variable());
        let mut chain = Tensor::zeros(1, DType::F32, &Device::Cpu)?;
        for node in nodes.iter().rev() {
            chain = chain.apply_op2(
                node,
                Lap {
                    starts_pass: node.id() == loss.id(),
                },
            )?;
        }
        let _gradients = chain.backward()?;
        let mut laps = LAPS.take();
        laps.push(Instant::now());
        for (node, lap) in nodes.iter().zip(laps.windows(2)) {
            let seconds = self.seconds.entry(self.names[&node.id()]).or_default();
            seconds[1] += (lap[1] - lap[0]).as_secs_f64();
        }
        self.names.clear();
        Ok(())
    }

    fn weight(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        self.vb.get_with_hints(
            dims,
            name,
            Init::Randn {
                mean: 0.0,
                stdev: 0.05,
            },
        )
    }

    fn add_bias(&mut self, x: &Tensor, name: &str, dims: &[usize]) -> Result<Tensor> {
        let bias = self.weight(&format!("{name}.bias"), dims)?;
        let bias = op!(self, bias.broadcast_as(x.shape()) as "broadcast");
        Ok(op!(self, x.add(&bias)))
    }

    fn linear(&mut self, x: &Tensor, name: &str, outputs: usize) -> Result<Tensor> {
        let weight = self.weight(&format!("{name}.weight"), &[outputs, x.dim(1)?])?;
        let weight = op!(self, weight.t() as "transpose");
        let y = op!(self, x.matmul(&weight));
        self.add_bias(&y, name, &[outputs])
    }

    /// `x` divided by the sums of its rows, as in a softmax or a norm.
    fn divide_by_sums(&mut self, x: &Tensor, of: &Tensor) -> Result<Tensor> {
        let sums = op!(self, of.sum_keepdim(of.rank() - 1) as "sum");
        let sums = op!(self, sums.broadcast_as(x.shape()) as "broadcast");
        Ok(op!(self, x.div(&sums)))
    }

    fn loss(&mut self, x: &Tensor) -> Result<Tensor> {
        let squares = op!(self, x.sqr());
        Ok(op!(self, squares.sum_keepdim((0, 1)) as "sum"))
    }
}

struct Lap {
    starts_pass: bool,
}

impl CustomOp2 for Lap {
    fn name(&self) -> &'static str {
        "lap"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), Shape::from(1)))
    }

    fn bwd(
        &self,
        _: &Tensor,
        node: &Tensor,
        _: &Tensor,
        own: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let seed = self.starts_pass.then(|| node.ones_like()).transpose()?;
        LAPS.with_borrow_mut(|laps| laps.push(Instant::now()));
        Ok((Some(own.clone()), seed))
    }
}

fn mlp(watch: &mut Watch, input: &Tensor) -> Result<Tensor> {
    let mut x = input.clone();
    for index in 0..4 {
        let y = watch.linear(&x, &format!("layer{index}"), 256)?;
        x = if index % 2 == 0 {
            op!(watch, y.tanh())
        } else {
            op!(watch, y.silu())
        };
    }
    watch.loss(&x)
}

fn convnet(watch: &mut Watch, input: &Tensor) -> Result<Tensor> {
    let mut x = input.clone();
    for (name, channels) in [("conv1", 8), ("conv2", 16)] {
        let kernel = watch.weight(&format!("{name}.weight"), &[channels, x.dim(1)?, 3, 3])?;
        let y = op!(watch, x.conv2d(&kernel, 1, 1, 1, 1));
        let y = watch.add_bias(&y, name, &[channels, 1, 1])?;
        let y = op!(watch, y.relu());
        x = op!(watch, y.max_pool2d(2));
    }
    let x = op!(watch, x.flatten_from(1) as "reshape");
    let x = watch.linear(&x, "head", 10)?;
    watch.loss(&x)
}

fn transformer(watch: &mut Watch, input: &Tensor) -> Result<Tensor> {
    let mut x = input.clone();
    for block in 0..3 {
        let mut heads = |name| {
            let y = watch.linear(&x, &format!("h.{block}.{name}"), 64)?;
            let y = op!(watch, y.reshape((8, 64, 4, 16)));
            let y = op!(watch, y.transpose(1, 2));
            Ok::<_, candle_core::Error>(op!(watch, y.contiguous() as "copy"))
        };
        let (query, key, value) = (heads("q")?, heads("k")?, heads("v")?);
        let key = op!(watch, key.t() as "transpose");
        let scores = op!(watch, query.matmul(&key));
        let scores = op!(watch, scores.exp());
        let weights = watch.divide_by_sums(&scores, &scores)?;
        let mixed = op!(watch, weights.matmul(&value));
        let mixed = op!(watch, mixed.transpose(1, 2));
        let mixed = op!(watch, mixed.reshape((512, 64)));
        let hidden = watch.linear(&mixed, &format!("h.{block}.up"), 256)?;
        let hidden = op!(watch, hidden.gelu_erf());
        let y = watch.linear(&hidden, &format!("h.{block}.down"), 64)?;
        let y = op!(watch, y.add(&x));
        let squares = op!(watch, y.sqr());
        x = watch.divide_by_sums(&y, &squares)?;
    }
    watch.loss(&x)
}

pub(crate) fn run(scratch: &Path) -> anyhow::Result<()> {
    type Model = fn(&mut Watch, &Tensor) -> Result<Tensor>;
    let models: [(_, Model, &[usize]); 3] = [
        ("MLP", mlp, &[128, 256]),
        ("convnet", convnet, &[16, 3, 32, 32]),
        ("transformer", transformer, &[512, 64]),
    ];
    for (name, model, dims) in models {
        let (variables, input) = (VarMap::new(), Tensor::randn(0f32, 1.0, dims, &Device::Cpu)?);
        let mut watch = Watch {
            vb: VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu),
            is_running: false,
            names: HashMap::new(),
            seconds: BTreeMap::new(),
        };
        model(&mut watch, &input)?;
        let (meter, began) = (crate::start(scratch, &variables)?, Instant::now());
        while began.elapsed() < TIME {
            watch.is_running = rand::random();
            if watch.is_running {
                let loss = model(&mut watch, &input)?;
                watch.backward(&loss)?;
            } else {
                let _step = meter.step();
                meter::backward(&model(&mut watch, &input)?)?;
            }
        }
        let steps = meter.finish()?.training;
        println!(
            "\n{name}, {} steps: the error of each share over 5%",
            steps.steps
        );
        for (pass, direction) in ["forward", "backward", "forward, same steps"]
            .into_iter()
            .enumerate()
        {
            let whole_s: f64 = watch.seconds.values().map(|seconds| seconds[pass]).sum();
            let whole_ms = [steps.breakdown_ms.forward, steps.breakdown_ms.backward][pass % 2];
            for (op, seconds) in &watch.seconds {
                let truth = 100.0 * seconds[pass] / whole_s;
                let found = steps
                    .operator(op)
                    .map(|row| [row.forward_ms, row.backward_ms][pass % 2]);
                let found = found
                    .zip(whole_ms)
                    .map_or(f64::NAN, |(ms, whole)| 100.0 * ms / whole);
                if truth > 5.0 {
                    let what = format!("{op} {direction}: {found:.1}% for {truth:.1}%");
                    judge(&what, 100.0 * (found / truth - 1.0), "%", 10.0);
                }
            }
        }
    }
    Ok(())
}
