//! A block's run in the forward pass, which shows whether it can safely run again.

use candle_core::{Result, Tensor};

use super::block::Body;
use super::fingerprint::Fingerprint;
use super::local::STATE;
use super::mutation::StateCheck;
use super::name::BlockName;
use super::proxies::{InputProxies, Target};
use super::rng::{record_draws, replay_draws};
use crate::capture;

const HAS_STATE: &str = "it changes state when it runs, as a batch norm in training does";
const UNREADABLE: &str = "it uses an operator that this release cannot check";

pub(super) struct FirstRun {
    pub(super) proxies: InputProxies,
    pub(super) output: Tensor,
    pub(super) draws: Vec<Tensor>,
    pub(super) targets: Vec<Target>,
    /// The error says why the block cannot run again. `None` if it has no targets, and so never has
    /// to.
    pub(super) fingerprint: Option<std::result::Result<Fingerprint, &'static str>>,
}

impl FirstRun {
    pub(super) fn new(
        name: &BlockName,
        is_training: bool,
        inputs: &[Tensor],
        body: &Body,
    ) -> Result<Self> {
        let is_first_call = name.note_call(is_training);
        // A frozen batch norm on the input batch leaves no graph to recognise it by, so the first
        // call in training also traces constant inputs.
        let proxies = InputProxies::new(inputs, is_training && is_first_call)?;
        let state_check = StateCheck::begin(name.serial(), is_first_call)?;
        let kept_calls = || STATE.with(|state| state.kept_calls.get());
        let kept_before = kept_calls();
        let (output, draws) = record_draws(&proxies.traced_constants, || body(&proxies.inputs));
        let output = output?;
        let nodes = output.sorted_nodes();
        let targets = proxies.targets(&nodes);

        let mut fingerprint = None;
        if !targets.is_empty() {
            capture::snapshot_dropped_graph(&output, &proxies.tensor_ids());
            fingerprint = if kept_calls() != kept_before || state_check.has_changed(&nodes)? {
                Some(Err(HAS_STATE))
            } else if proxies.traced_constants.is_empty() {
                Some(proxies.fingerprint(&nodes)?.ok_or(UNREADABLE))
            } else {
                drop(output);
                return Self::untraced(inputs, body, draws);
            };
        }
        Ok(Self {
            proxies,
            output,
            draws,
            targets,
            fingerprint,
        })
    }

    /// Runs the block once more without tracing constants. The run in the backward pass does not
    /// trace them either, and is compared with this one.
    fn untraced(inputs: &[Tensor], body: &Body, draws: Vec<Tensor>) -> Result<Self> {
        let _meter = capture::begin_overhead();
        let proxies = InputProxies::new(inputs, false)?;
        let output = replay_draws(&draws, || body(&proxies.inputs))?;
        let nodes = output.sorted_nodes();
        Ok(Self {
            targets: proxies.targets(&nodes),
            fingerprint: Some(proxies.fingerprint(&nodes)?.ok_or(UNREADABLE)),
            proxies,
            output,
            draws,
        })
    }
}
