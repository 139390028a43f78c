//! A block's run in the forward pass, which shows whether it can run again.

use candle_core::{Result, Tensor};

use super::block::Body;
use super::draws::{record, replay};
use super::fingerprint::Fingerprint;
use super::name::Name;
use super::stand_ins::{StandIns, Target};
use super::state::Snapshot;
use crate::capture::{self, Activity};

const HAS_STATE: &str = "it changes state when it runs, as a batch norm in training does";
const UNREADABLE: &str = "it uses an operator that this release cannot check";

pub(super) struct FirstRun {
    pub(super) stand_ins: StandIns,
    pub(super) output: Tensor,
    pub(super) draws: Vec<Tensor>,
    pub(super) targets: Vec<Target>,
    /// Or why it cannot run again. `None` if it has no targets, and so never has to.
    pub(super) fingerprint: Option<std::result::Result<Fingerprint, &'static str>>,
}

impl FirstRun {
    pub(super) fn new(
        (name, trains): (&Name, bool),
        inputs: &[Tensor],
        body: &Body,
    ) -> Result<Self> {
        let is_first_call = name.note_call(trains);
        // A frozen batch norm on the input batch leaves no graph to be known by, unless that is traced.
        let stand_ins = StandIns::new(inputs, trains && is_first_call)?;
        let snapshot = Snapshot::take(name.serial(), is_first_call)?;
        let kept_calls = Name::kept_calls();
        let (output, draws) = record(&stand_ins.traced_constants, || body(&stand_ins.inputs));
        let output = output?;
        let nodes = output.sorted_nodes();
        let targets = stand_ins.targets(&nodes);

        let mut fingerprint = None;
        if !targets.is_empty() {
            capture::with_active_trace(|trace| {
                trace.survey_dropped(&output, &stand_ins.ordinals())
            });
            fingerprint = if Name::kept_calls() != kept_calls || snapshot.has_changed(&nodes)? {
                Some(Err(HAS_STATE))
            } else if stand_ins.traced_constants.is_empty() {
                Some(stand_ins.fingerprint(&nodes)?.ok_or(UNREADABLE))
            } else {
                drop(output);
                return Self::untraced(inputs, body, draws);
            };
        }
        Ok(Self {
            stand_ins,
            output,
            draws,
            targets,
            fingerprint,
        })
    }

    /// The run in the backward pass does not trace constants, and is compared with this one.
    fn untraced(inputs: &[Tensor], body: &Body, draws: Vec<Tensor>) -> Result<Self> {
        let _meter = capture::with_active_lane(|lane| lane.begin(Activity::Meter));
        let stand_ins = StandIns::new(inputs, false)?;
        let output = replay(&draws, || body(&stand_ins.inputs))?;
        let nodes = output.sorted_nodes();
        Ok(Self {
            targets: stand_ins.targets(&nodes),
            fingerprint: Some(stand_ins.fingerprint(&nodes)?.ok_or(UNREADABLE)),
            stand_ins,
            output,
            draws,
        })
    }
}
