//! [`CandleModel`], the time of candle's kernels on one device. It starts from their nominal cost, and fits
//! the device's rates to the operators that were timed there, alone or in runs of any model.

use candle_meter_analysis::cost_model::{
    Cost, CostModel, Heap, RateFit, Rates, Term, outlasts_launches,
};
use candle_meter_analysis::forecast::{MeasuredStep, Profile, ScalableStep, Shape, StepCost};
use candle_meter_analysis::{Device, Dtype};
use candle_meter_record::{Backend, Kernel, KernelKind};
use rustc_hash::FxHashMap;

use super::curve::{Curve, CurveBuilder};
use crate::lower::optimizer_step;
use crate::network::{Framework, Workload};
use crate::operator::{Family, OnDevice, Operator};
use crate::predictor::{DeviceTimings, Predictor};
use crate::prior::Prior;

/// How much one model's heap tells of another's, from 0 to 1.
const OTHER_MODEL_LIKENESS: f64 = 0.25;

pub(crate) struct CandleModel<'a> {
    nominal: CostModel,
    /// On a GPU, candle's products are cuBLAS's, like PyTorch's. So they have the curves of the prior.
    products: CurveBuilder<'a>,
    curves: FxHashMap<(Family, Dtype), Option<Curve>>,
    pub(crate) rates: Rates,
    pub(crate) heap: Heap,
    /// The real time of the host's launches, divided by their nominal time.
    pub(crate) launch_factor: f64,
    pub(super) evidence: Evidence,
}

/// What the rates were fitted to.
#[derive(Clone, Debug, Default)]
pub(super) struct Evidence {
    /// The names of the models that ran on the device.
    pub(super) runs: Vec<String>,
    /// How many operators were timed on it alone.
    pub(super) timings: usize,
    /// Whether candle was timed on other GPUs.
    pub(super) has_other_gpus: bool,
}

impl<'a> CandleModel<'a> {
    /// `processor` tells one CPU from another.
    pub(super) fn new(
        prior: &'a Prior,
        predictor: &'a Predictor,
        device: &Device,
        processor: Option<&str>,
    ) -> Self {
        let runs = predictor.runs_on(device, processor);
        let cpu = runs
            .iter()
            .rev()
            .find_map(|run| run.cpu.clone())
            .or_else(|| predictor.own_cpu());
        let measured = predictor.measured_on(device, processor, Framework::Candle);
        let mut model = Self::nominal(
            prior,
            device,
            CostModel::new(device, cpu.as_ref()),
            measured,
        );
        model.heap = cpu
            .filter(|_| device.is_cpu())
            .as_ref()
            .map(Heap::expected)
            .unwrap_or_default();

        // Each fit starts from the one before, so the most direct evidence comes last.
        let mut fit = RateFit::new(model.rates);
        let is_other_gpu =
            |other: &Device| !device.is_cpu() && !other.is_cpu() && !other.has_same_speed(device);
        for other in predictor
            .measured()
            .iter()
            .filter(|other| other.framework == Framework::Candle)
        {
            if is_other_gpu(&other.device) {
                let nominal = CostModel::new(&other.device, None);
                model.evidence.has_other_gpus |= Self::nominal(prior, &other.device, nominal, None)
                    .teach_timings(other, &mut fit)
                    > 0;
            }
        }
        for run in predictor
            .profiles()
            .iter()
            .filter(|run| run.samples.main().is_some())
        {
            if let Some(other) = predictor
                .spec_sheet(&run.identity.device)
                .ok()
                .filter(is_other_gpu)
            {
                Self::nominal(prior, &other, CostModel::new(&other, None), None)
                    .teach_run(run, &mut fit);
                model.evidence.has_other_gpus = true;
            }
        }
        let mut fit = RateFit::new(fit.solve());
        model.evidence.timings =
            measured.map_or(0, |measured| model.teach_timings(measured, &mut fit));
        let mut fit = RateFit::new(fit.solve());
        for run in runs.into_iter().filter(|run| run.samples.main().is_some()) {
            let nominal = CostModel::new(device, run.cpu.as_ref());
            let (heap, launch_factor) =
                Self::nominal(prior, device, nominal, measured).teach_run(run, &mut fit);
            (model.heap, model.launch_factor) =
                (heap, launch_factor.unwrap_or(model.launch_factor));
            model.evidence.runs.push(run.identity.name.clone());
        }
        model.rates = fit.solve();
        model
    }

    pub(super) fn nominal(
        prior: &'a Prior,
        device: &Device,
        nominal: CostModel,
        measured: Option<&'a DeviceTimings>,
    ) -> Self {
        Self {
            nominal,
            products: CurveBuilder {
                prior,
                device: device.clone(),
                framework: Framework::Candle,
                measured,
            },
            curves: FxHashMap::default(),
            rates: Rates::default(),
            heap: Heap::default(),
            launch_factor: 1.0,
            evidence: Evidence::default(),
        }
    }

    pub(crate) fn backend(&self) -> Backend {
        self.nominal.backend()
    }

    /// `dtype` is the step's. It tells whether a product of 32-bit floats is in TF32.
    pub(crate) fn cost(&mut self, kernel: &Kernel, dtype: Dtype) -> Cost {
        let mut cost = self.nominal.cost(kernel, dtype);
        if self.products.device.is_cpu() {
            return cost;
        }
        let (family, sizes) = match kernel.kind {
            KernelKind::Matmul(sizes @ [b, ..]) if b > 1.0 => (Family::Bmm, sizes),
            KernelKind::Matmul(sizes) | KernelKind::Convolution(sizes) => (Family::Linear, sizes),
            _ => return cost,
        };
        let dtype = match kernel.element_bytes {
            bytes if bytes == dtype.bytes() => dtype,
            ..4.0 => Dtype::F16,
            8.0.. => Dtype::F64,
            _ => Dtype::F32,
        };
        let curve = (self.curves.entry((family, dtype)))
            .or_insert_with(|| self.products.build(family, dtype).ok());
        let product = Operator::product(family, dtype, sizes);
        if let Some(curve) = curve.as_ref().filter(|_| product.check().is_ok()) {
            cost[Term::Products] =
                curve.kernel_ms(&OnDevice::new(&product, &self.products.device).features()) / 1e3;
        }
        cost
    }

    /// The host's time to launch the kernels of this `cost` on a GPU.
    pub(crate) fn launches_s(&self, cost: &Cost) -> f64 {
        self.launch_factor * cost.launches_s
    }

    /// The cost of updating these variables: each a size, and how many have it.
    pub(crate) fn optimizer_cost(&mut self, variables: &[(f64, f64)], workload: &Workload) -> Cost {
        let mut cost = Cost::default();
        for (kernel, times) in optimizer_step(variables, workload).candle {
            cost.add(&self.cost(&kernel, workload.dtype), times);
        }
        cost
    }

    /// The cost of a recorded step in this shape. `dtypes` are its own and the one to give it.
    pub(crate) fn step_cost(
        &mut self,
        step: &ScalableStep<'_>,
        shape: Shape,
        [own, new]: [Dtype; 2],
    ) -> StepCost {
        step.cost(shape, self.backend(), |kernel| {
            match kernel.element_bytes == own.bytes() {
                true => self.cost(&kernel.with_element_bytes(new.bytes()), new),
                false => self.cost(&kernel, new),
            }
        })
    }

    /// The share of a run's operators' time in which the device ran their kernels.
    pub(crate) fn busy_share(&mut self, run: &Profile) -> f64 {
        let step = ScalableStep::new(run);
        MeasuredStep::new(run, &self.step_cost(&step, step.shape, [run.dtype; 2])).busy_share
    }

    /// Returns the page faults that the run shows, and any factor on the time of launches.
    fn teach_run(&mut self, run: &Profile, fit: &mut RateFit) -> (Heap, Option<f64>) {
        let step = ScalableStep::new(run);
        let cost = self.step_cost(&step, step.shape, [run.dtype; 2]);
        let measured = MeasuredStep::new(run, &cost);
        measured.teach(fit);
        // Timing each operator slows the host, so the mean step tells its usual speed.
        let launch_factor = measured
            .launch_factor
            .map(|factor| factor * run.latest_run.time_factor);
        (
            measured.heap.for_other_step(OTHER_MODEL_LIKENESS),
            launch_factor,
        )
    }

    /// Each family has the same weight, however slow it is. Returns how many timings there were.
    fn teach_timings(&mut self, measured: &DeviceTimings, fit: &mut RateFit) -> usize {
        let mut total_ms = FxHashMap::<_, f64>::default();
        for (operator, ms) in measured.operators() {
            *total_ms
                .entry((operator.family, operator.dtype))
                .or_default() += ms;
        }
        let mut count = 0;
        for (operator, ms) in measured.operators() {
            if let Some(kernel) = operator.kernel() {
                let weight = 1.0 / total_ms[&(operator.family, operator.dtype)];
                let cost = self.cost(&kernel, operator.dtype);
                if outlasts_launches(self.rates.seconds(&cost), cost.launches_s) {
                    fit.observe(&cost, ms / 1e3, weight);
                }
                count += 1;
            }
        }
        count
    }
}
