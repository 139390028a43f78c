//! [`TimeModel`], which predicts for one framework on one device. It sums PyTorch's operators from
//! the [`Curve`] of their family, or candle's kernels from the [`CandleModel`]. It then corrects the sum by any whole steps that were timed.

use std::collections::BTreeSet;

use candle_meter_analysis::cost_model::{CostModel, Overlap, Term};
use candle_meter_analysis::{Device, Dtype};
use candle_meter_input::Error;
use candle_meter_record::{Estimate, KernelKind};
use rustc_hash::FxHashMap;

use super::breakdown::TimeBreakdown;
use super::candle::{CandleModel, Evidence};
use super::curve::{Curve, CurveBuilder, DEFAULT_SPREAD, Source};
use crate::case::Subject;
use crate::fit::{Features, Fit, median};
use crate::lower::{LoweredStep, Operators};
use crate::network::{Framework, Transformer, Workload};
use crate::operator::{Family, OnDevice, Operator};
use crate::predictor::DeviceTimings;
use crate::prior::{Prior, power_class};

/// What a launch adds to a step of PyTorch's, where the host queues kernels ahead of the GPU.
const PYTORCH_LAUNCH_MS: f64 = 0.005;
/// The spread of a step on a CPU, after a run of another model there.
const CPU_RUN_SPREAD: f64 = 0.3;
/// That after its operators were timed alone, and so with their data in the caches. It is also assumed for a GPU
/// on which candle was timed in any way.
const TIMED_SPREAD: f64 = 0.35;
/// If measured steps differ from their operators' sum, this share of the log difference is added to
/// the spread, since it may depend on the model.
const CORRECTION_UNCERTAINTY: f64 = 0.25;
/// A prediction that is this many times beyond the timings is reported as an extrapolation.
const EXTRAPOLATION_FACTOR: f64 = 4.0;

pub(crate) struct TimeModel<'a> {
    builder: CurveBuilder<'a>,
    pub(crate) candle: CandleModel<'a>,
    /// The dtypes of candle's products so far.
    dtypes: BTreeSet<Dtype>,
    /// The curves that predictions have needed so far.
    curves: FxHashMap<(Family, Dtype), Curve>,
    step_fit: Option<StepFit>,
    /// Whether an operator was far larger than any that was timed.
    has_extrapolated: bool,
    /// Whether the device has timings, but only of another framework or another processor.
    pub(super) has_unused_timings: bool,
}

/// A fit to the whole steps that were timed on the device.
struct StepFit {
    count: usize,
    fit: Fit,
    held_out_spread: Option<f64>,
}

impl<'a> TimeModel<'a> {
    pub(crate) fn new(
        prior: &'a Prior,
        device: &Device,
        framework: Framework,
        measured: Option<&'a DeviceTimings>,
        candle: Option<CandleModel<'a>>,
    ) -> Result<Self, Error> {
        let mut this = Self {
            builder: CurveBuilder {
                prior,
                device: device.clone(),
                framework,
                measured,
            },
            candle: candle.unwrap_or_else(|| {
                CandleModel::nominal(prior, device, CostModel::new(device, None), None)
            }),
            dtypes: BTreeSet::new(),
            curves: FxHashMap::default(),
            step_fit: None,
            has_extrapolated: false,
            has_unused_timings: false,
        };
        let mut steps = Vec::new();
        for (subject, ms) in measured.iter().flat_map(|measured| &measured.timings) {
            if let Subject::Step(model, workload) = subject {
                steps.push((this.step_features(*model, workload)?, *ms));
            }
        }
        let equal_weights = [1.0; 4];
        this.step_fit = (!steps.is_empty()).then(|| StepFit {
            count: steps.len(),
            fit: Fit::new(&steps, &equal_weights),
            held_out_spread: Fit::held_out_spread(&steps, &equal_weights),
        });
        Ok(this)
    }

    pub(crate) fn predict(&mut self, subject: &Subject) -> Result<Estimate, Error> {
        match subject {
            Subject::Operator(operator) => self.predict_operator(operator),
            Subject::Step(model, workload) => {
                let features = self.step_features(*model, workload)?;
                Ok(self.predict_step(&features))
            }
        }
    }

    /// The milliseconds of one operator that is run alone, with its launch.
    pub(crate) fn predict_operator(&mut self, operator: &Operator) -> Result<Estimate, Error> {
        let is_timed = self
            .builder
            .timings_of(operator.family, operator.dtype)
            .next()
            .is_some();
        if let Some(kernel) = operator
            .kernel()
            .filter(|_| self.is_candle() && !is_timed && self.can_model_candle())
        {
            self.note_dtype(operator.dtype);
            let cost = self.candle.cost(&kernel, operator.dtype);
            return Ok(Estimate::around(
                1e3 * Overlap::total(
                    self.candle.launches_s(&cost),
                    self.candle.rates.seconds(&cost),
                ),
                DEFAULT_SPREAD,
            ));
        }
        let (curve, features) = self.curve(operator)?;
        Ok(Estimate::around(
            curve.standalone_ms(&features),
            curve.spread,
        ))
    }

    fn is_candle(&self) -> bool {
        self.builder.framework == Framework::Candle
    }

    /// A CPU's nominal speeds are another machine's, so they are no prediction until something is timed.
    fn can_model_candle(&self) -> bool {
        let Evidence { runs, timings, .. } = &self.candle.evidence;
        !self.builder.device.is_cpu() || !runs.is_empty() || *timings > 0
    }

    /// The time of these operators inside a step in `dtype`, before the step is corrected as a whole.
    pub(crate) fn breakdown(
        &mut self,
        operators: &Operators,
        dtype: Dtype,
    ) -> Result<TimeBreakdown, Error> {
        let (mut breakdown, is_cpu) = (TimeBreakdown::default(), self.builder.device.is_cpu());
        for (operator, count) in &operators.pytorch {
            let (curve, features) = self.curve(operator)?;
            let part_ms = match operator.family {
                Family::Bmm => &mut breakdown.batched_ms,
                family if family.is_product() => &mut breakdown.dense_ms,
                _ => &mut breakdown.other_ms,
            };
            if is_cpu {
                *part_ms += count * curve.standalone_ms(&features);
            } else {
                *part_ms += count * curve.kernel_ms(&features);
                breakdown.launch_ms += count * PYTORCH_LAUNCH_MS;
            }
        }
        self.note_dtype(dtype);
        for (kernel, count) in &operators.candle {
            let (cost, rates) = (self.candle.cost(kernel, dtype), &self.candle.rates);
            let calls_s = f64::from(is_cpu) * rates.seconds_of(&cost, Term::Call);
            *match kernel.kind {
                KernelKind::Matmul([b, ..]) if b > 1.0 => &mut breakdown.batched_ms,
                KernelKind::Matmul(_)
                | KernelKind::Convolution(_)
                | KernelKind::TransposedConvolution(_) => &mut breakdown.dense_ms,
                _ => &mut breakdown.other_ms,
            } += count * 1e3 * (rates.seconds(&cost) - calls_s);
            breakdown.launch_ms += count * 1e3 * (calls_s + self.candle.launches_s(&cost));
            breakdown.allocations.add(cost.allocations, *count);
        }
        Ok(breakdown)
    }

    /// How the launches and the kernels of a whole step add up.
    pub(crate) fn overlap(&self, step: TimeBreakdown) -> Overlap {
        match self.is_candle() && !self.builder.device.is_cpu() {
            true => Overlap::new(step.launch_ms, step.kernels_ms()),
            false => Overlap::NONE,
        }
    }

    /// Notes that a step of candle's in this dtype was predicted.
    pub(crate) fn note_dtype(&mut self, dtype: Dtype) {
        if self.is_candle() {
            self.dtypes.insert(dtype);
        }
    }

    /// The spread of a step of candle's that has not run on the device.
    pub(crate) fn candle_spread(&self) -> f64 {
        let Evidence { runs, timings, .. } = &self.candle.evidence;
        match (runs.is_empty(), timings) {
            (false, _) if self.builder.device.is_cpu() => CPU_RUN_SPREAD,
            (true, 0) => DEFAULT_SPREAD,
            _ => TIMED_SPREAD,
        }
    }

    fn step_features(
        &mut self,
        model: Transformer,
        workload: &Workload,
    ) -> Result<Features, Error> {
        let step = LoweredStep::new(&model.into(), workload, self.candle.backend())?;
        let mut total = self.breakdown(&step.optimizer, workload.dtype)?;
        for (layer, cost) in &step.layers {
            total.add(
                self.breakdown(&cost.forward, workload.dtype)?,
                layer.repeats,
            );
            total.add(
                self.breakdown(&cost.backward, workload.dtype)?,
                layer.repeats,
            );
        }
        Ok(total
            .overlapped(self.overlap(total))
            .step_features(step.parameters(), workload))
    }

    /// The milliseconds of a whole step, from [`TimeBreakdown::step_features`].
    pub(crate) fn predict_step(&self, features: &Features) -> Estimate {
        let CurveBuilder { prior, device, .. } = &self.builder;
        let sum: f64 = features.terms.iter().sum();
        let class = power_class(device);
        let or_default = |spread: Option<f64>| spread.unwrap_or(DEFAULT_SPREAD);
        if let Some(steps) = &self.step_fit {
            let ms = steps.fit.predict(features);
            // The held-out errors are mostly on models that the fit has seen, and so are too small.
            let widening = (1.0 + 1.0 / steps.count as f64).sqrt();
            let spread = (or_default(prior.learnt_step_spread[class]) * widening)
                .max(steps.held_out_spread.unwrap_or(0.0))
                .hypot(CORRECTION_UNCERTAINTY * (ms / sum).ln());
            return Estimate::around(ms, spread);
        }
        let unseen_spread = or_default(prior.unseen_step_spread);
        let in_prior = prior.gpu(device, self.builder.framework);
        let (scale, spread) = match (self.weakest_source(), in_prior) {
            _ if self.is_candle() => (1.0, self.candle_spread()),
            (Source::Timings, _) if device.is_cpu() => (1.0, TIMED_SPREAD),
            (Source::Timings, _) => (1.0, unseen_spread),
            (Source::OtherFramework, _) => (1.0, DEFAULT_SPREAD),
            // A scale of exactly 1 means that the prior has no whole steps of this GPU.
            (_, Some(gpu)) if gpu.step_scale != 1.0 => {
                (gpu.step_scale, or_default(prior.known_step_spread[class]))
            }
            _ => (1.0, unseen_spread * self.builder.new_design_factor()),
        };
        Estimate::around(scale * sum, spread)
    }

    /// Says what the predictions so far are based on.
    pub(crate) fn basis(&self) -> Vec<String> {
        let (name, framework) = (&self.builder.device.name, self.builder.framework);
        let describe = |source| match source {
            Source::Timings => {
                let count = self.builder.timed_operators().count();
                format!("{name}: timings of {framework}'s operators on it ({count})")
            }
            Source::SameGpu => format!("{name}: built-in timings of {framework}'s operators on it"),
            Source::OtherGpus => format!(
                "{name}: its spec sheet, and timings of {framework}'s operators on other GPUs"
            ),
            Source::OtherFramework => format!(
                "{name}: timings of PyTorch's fused operators, as none of candle's are known"
            ),
        };
        let sources: BTreeSet<_> = self.curves.values().map(|curve| curve.source).collect();
        let mut basis: Vec<_> = sources.into_iter().map(describe).collect();
        if !self.dtypes.is_empty() {
            basis.extend(
                self.candle_basis()
                    .into_iter()
                    .map(|source| format!("{name}: {source}")),
            );
            basis.dedup();
        }
        if let Some(StepFit { count, .. }) = self.step_fit {
            basis.push(format!("{name}: timings of whole steps on it ({count})"));
        }
        basis
    }

    fn candle_basis(&self) -> Vec<String> {
        let Evidence {
            runs,
            timings,
            has_other_gpus,
        } = &self.candle.evidence;
        let mut basis = Vec::new();
        if let [.., latest] = &runs[..] {
            let others = if runs.len() > 1 {
                " and of earlier models"
            } else {
                ""
            };
            basis.push(format!(
                "the times of the operators in the run of {latest:?}{others}"
            ));
        }
        if *timings > 0 {
            basis.push(format!("timings of candle's operators on it ({timings})"));
        }
        if basis.is_empty() {
            basis.push(match (self.builder.device.is_cpu(), has_other_gpus) {
                (true, _) => "the speeds of another processor, as no operator was timed on this one",
                (false, true) => "its spec sheet, and the times of candle's operators on other GPUs",
                (false, false) => "cuBLAS's products as timed under PyTorch, and candle's other kernels from their launch shapes and their speeds on an H100",
            }.to_owned());
        }
        basis
    }

    /// Says where the predictions so far go beyond what was measured.
    pub(crate) fn extrapolations(&self) -> Vec<String> {
        let CurveBuilder { prior, device, .. } = &self.builder;
        let (name, framework, factor) =
            (&device.name, self.builder.framework, EXTRAPOLATION_FACTOR);
        let mut notes = Vec::new();
        let is_untimed =
            !self.dtypes.is_empty() && !device.is_cpu() && self.candle_spread() == DEFAULT_SPREAD;
        let uses_other_gpus =
            (is_untimed || self.weakest_source() >= Source::OtherGpus) && self.step_fit.is_none();
        if uses_other_gpus && prior.predates(device) {
            notes.push(format!(
                "{name} is newer than the GPUs of the built-in timings"
            ));
        }
        if self.has_extrapolated {
            notes.push(format!(
                "some operators are over {factor} times as large as any that was timed on {name}"
            ));
        }
        if let Some(StepFit { fit, .. }) = &self.step_fit
            && !(1.0 / factor..factor).contains(&median(fit.weights.iter().copied()))
        {
            notes.push(format!(
                "the steps that were timed on {name} differ from the sum of their operators by a factor of over {factor}: check that their times are in ms"
            ));
        }
        if self.has_unused_timings {
            notes.push(format!(
                "the timings of {name} were not used, as they are not of {framework} on this device"
            ));
        }
        let products = self.curves.keys().filter(|(family, _)| family.is_product());
        let mut dtypes = products.map(|(_, dtype)| dtype).chain(&self.dtypes);
        let lacks_rate = |&dtype: &Dtype| {
            !matches!(dtype, Dtype::F32 | Dtype::F64) && !device.has_tensor_cores_for(dtype)
        };
        if !device.is_cpu() && dtypes.any(lacks_rate) {
            notes.push(format!(
                "no tensor-core rate is known for this dtype on {name}, so the rate of f32 is used. --gpus FILE.csv can give one"
            ));
        }
        notes
    }

    fn weakest_source(&self) -> Source {
        let sources = self.curves.values().map(|curve| curve.source);
        sources.max().unwrap_or(Source::Timings)
    }

    /// The curve of an operator's family, built on first use, and the operator's features.
    fn curve(&mut self, operator: &Operator) -> Result<(&Curve, Features), Error> {
        let key @ (family, dtype) = (operator.family, operator.dtype);
        if !self.curves.contains_key(&key) {
            self.curves.insert(key, self.builder.build(family, dtype)?);
        }
        let curve = &self.curves[&key];
        let features = OnDevice::new(operator, &self.builder.device).features();
        let is_far_beyond = |largest| features.peak_rate_ms() > EXTRAPOLATION_FACTOR * largest;
        self.has_extrapolated |= curve.largest_timed.is_some_and(is_far_beyond);
        Ok((curve, features))
    }
}
