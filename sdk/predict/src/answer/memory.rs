//! A step's predicted memory: from the account of a run of the model, or else from its sizes.

use candle_meter_analysis::Dtype;
use candle_meter_analysis::forecast::Profile;
use candle_meter_record::{self as record, Backend, DtypeChange, MemoryResizer, Pass};
use serde::Serialize;

use super::step::StepEstimate;
use crate::lower::{state_tensors, update_tensors};
use crate::network::Optimizer;

/// A step's peak memory, and its parts.
#[derive(Clone, Copy, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Memory {
    pub parameter_bytes: u64,
    pub gradient_bytes: u64,
    pub optimizer_bytes: u64,
    pub other_bytes: u64,
    pub activation_bytes: u64,
    pub transient_bytes: u64,
    pub peak_bytes: u64,
    pub available_bytes: Option<u64>,
    pub fits: Option<bool>,
}

impl Memory {
    pub(super) fn new(step: &StepEstimate, available_bytes: Option<f64>) -> Self {
        let [weights, gradients, optimizer, other, activations, transient] = match &step.account {
            Some(account) => parts_of(account),
            None => {
                let trains = f64::from(step.workload.trains());
                let weights = step.parameters * step.workload.weight_dtype().bytes();
                let optimizer = state_tensors(step.workload.optimizer) * weights;
                [
                    weights,
                    trains * weights,
                    optimizer,
                    0.0,
                    trains * step.activation_bytes,
                    step.transient_bytes,
                ]
                .map(|bytes| bytes as u64)
            }
        };
        let parts = [weights, gradients, optimizer, other, activations, transient];
        let peak_bytes = parts.into_iter().fold(0, u64::saturating_add);
        Self {
            parameter_bytes: weights,
            gradient_bytes: gradients,
            optimizer_bytes: optimizer,
            other_bytes: other,
            activation_bytes: activations,
            transient_bytes: transient,
            peak_bytes,
            available_bytes: available_bytes.map(|bytes| bytes as u64),
            fits: available_bytes.map(|available| peak_bytes as f64 <= available),
        }
    }
}

fn parts_of(account: &record::Memory) -> [u64; 6] {
    let weights = account.parameter_bytes.saturating_add(account.frozen_bytes);
    let other = (account.other_bytes.unwrap_or(0)).saturating_add(account.unexplained_bytes);
    let [activations, gradients, transient] = account.parts_of_peak();
    [
        weights,
        gradients,
        account.optimizer_bytes.unwrap_or(0),
        other,
        activations,
        transient,
    ]
}

/// How a request differs from a run.
pub(super) struct Changes {
    pub(super) batch: Option<u64>,
    pub(super) seq: Option<u64>,
    /// The type of the run's activations, and the new one.
    pub(super) dtypes: [Dtype; 2],
    pub(super) optimizer: Option<Optimizer>,
    /// The kernels of the target, if that is not the run's own device.
    pub(super) backend: Option<Backend>,
}

/// The latest run's account. If the program did not count its samples, a single pass has the shape that
/// its layers showed.
pub(super) fn sized_account(profile: &Profile) -> Option<record::Memory> {
    let mut account = profile.latest_run.memory.as_deref()?.clone();
    let is_uncounted = account.samples.is_none() && account.passes.unwrap_or(1) == 1;
    if let Some(shape) = profile
        .samples
        .main()
        .filter(|_| is_uncounted)
        .map(|sample| sample.shape)
    {
        account.samples = Some(shape.batch as u64);
        account.tokens = Some((shape.batch * shape.seq) as u64);
    }
    Some(account)
}

/// The account of a run, as it would be with these changes.
pub(super) fn changed_account(
    run: &record::Memory,
    profile: &Profile,
    changes: &Changes,
) -> record::Memory {
    let mut account = run.clone();
    if let Some((backend, pass)) = changes.backend.zip(run.pass.as_deref())
        && (backend == Backend::Gpu) != (pass.backend == Backend::Gpu)
    {
        let pass = Pass {
            backend,
            ..pass.clone()
        };
        pass.measure(&mut account.stages);
        // What else was on the host's heap does not move to a GPU, or the other way.
        account.other_bytes = None;
        account.unexplained_bytes *= u64::from(account.peaks_in_forward);
        account.pass = Some(pass.into());
    }
    let mut account = MemoryResizer::with_second_shape(&account, profile.second_shape(run))
        .resize(changes.batch, changes.seq);
    if let Some(optimizer) = changes.optimizer {
        let times = |tensors: f64, bytes: u64| (tensors * bytes as f64) as u64;
        account.optimizer_bytes = Some(times(state_tensors(optimizer), run.optimized.bytes));
        account.update_bytes = times(update_tensors(optimizer), run.optimized.largest_bytes);
    }
    let [old, new] = changes.dtypes;
    if old != new {
        let weights = (run.pass.as_deref()).and_then(|pass| pass.weight_dtype()?.parse().ok());
        let weights = weights.unwrap_or(old.widened());
        // A run that kept no weights in 32 bits will keep none in another type.
        let new_weights = if weights == weights.widened() {
            new.widened()
        } else {
            new
        };
        account.change_dtype(DtypeChange {
            weights: [weights, new_weights].map(Dtype::candle_name),
            activations: [old, new].map(Dtype::candle_name),
        });
    }
    account
}
