//! Words the finding `out-of-memory`: where memory ran out, what was held, and what would fit.

use candle_meter_record::{
    DEFAULT_PHASE, Finding, FindingCode, LayerId, Memory, MemoryPoint, MemoryResizer, OutOfMemory,
    Part, Shortage,
};

use crate::layer_rows::{Layers, path_of};
use crate::plan::{Cap, Front, Room, largest_batch, name_blocks};
use crate::text::cell;

/// A list names no more layers or blocks than this.
const MAX_LISTED: usize = 3;

pub(crate) fn out_of_memory(
    note: &OutOfMemory,
    was_killed: bool,
    account: Option<&Memory>,
    layers: &Layers,
) -> Finding {
    let (layer, place) = place(note, account, layers);
    let when = when(note);
    let cause = match note.shortage {
        Shortage::Device => format!("The GPU ran out of memory {when}."),
        Shortage::DeviceNearlyFull => format!(
            "The program failed {when}, and the GPU had been nearly full, so it probably ran out of memory."
        ),
        Shortage::Allocation => format!("An allocation failed {when}, which aborted the program."),
        Shortage::NearLimit {
            resident_bytes,
            limit_bytes,
            ..
        } => format!(
            "The run stops with {} of the {} that it could have in use, {}. It was last seen {when}.",
            size(resident_bytes),
            size(limit_bytes),
            if was_killed {
                "and the kernel has killed a process for lack of memory"
            } else {
                "so the kernel may have killed it"
            },
        ),
    };
    let advice = account
        .and_then(|account| what_fits(note, account))
        .unwrap_or_else(|| {
            let samples = match note.size[0].or(account.and_then(Memory::batch)) {
                Some(_) => "",
                None => ", and call `step.samples` in them",
            };
            format!(
                "Run a few steps with a batch that fits{samples}. `candle-meter plan` then gives the largest batch, and the blocks to recompute."
            )
        });
    let sentences = [Some(cause), place, held(note, account), Some(advice)];
    let message = sentences
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    let finding = Finding::new(FindingCode::OutOfMemory, message).in_layer(layer);
    match note.step {
        Some(step) => finding.since(step),
        None => finding,
    }
}

fn size(bytes: u64) -> String {
    cell::bytes(Some(bytes))
}

fn when(note: &OutOfMemory) -> String {
    let phase = (note.phase != DEFAULT_PHASE && !note.phase.is_empty())
        .then(|| format!(", in the phase `{}`", note.phase));
    let part = match note.part {
        Part::Forward => "in the forward pass of ",
        Part::Backward => "in the backward pass of ",
        Part::Optimizer => "in the optimizer's update of ",
        _ => "in ",
    };
    let step = match (note.step, note.part) {
        (_, Part::Data) => "while data was loaded".to_owned(),
        (Some(step), _) => format!("{part}step {step}"),
        (None, _) => "outside steps".to_owned(),
    };
    step + &phase.unwrap_or_default()
}

/// The layer, and a sentence that says how it is known.
fn place(
    note: &OutOfMemory,
    account: Option<&Memory>,
    layers: &Layers,
) -> (Option<String>, Option<String>) {
    let curve = account.and_then(|account| account.curve.as_deref());
    let path = |layer: LayerId| (layer != LayerId::UNOWNED).then(|| path_of(layers, layer));
    let module = (note.variable.as_deref())
        .map(|name| name.rsplit_once('.').map_or(name, |(module, _)| module));
    let by_tensors = curve
        .zip(note.tensors)
        .filter(|_| note.phase == DEFAULT_PHASE || note.layer.is_none())
        .and_then(|(curve, tensors)| {
            let begun = curve
                .layer_starts
                .iter()
                .take_while(|&&(start, _)| start <= tensors);
            path(begun.last()?.1)
        });
    let at_peak = curve
        .and_then(|curve| curve.peak())
        .and_then(|MemoryPoint(_, _, layer, _)| path(layer));
    let (layer, sentence) = match (note.part, note.layer.as_deref(), module, by_tensors) {
        (Part::Forward, Some(name), Some(module), _) => (name.to_owned(), format!("`{name}` was running, after `{module}`.")),
        (Part::Forward, None, Some(module), _) => (module.to_owned(), format!("The last layer to end was `{module}`.")),
        (Part::Backward, Some(name), Some(module), _) => (module.to_owned(), format!("`{name}` was running, at `{module}`.")),
        (Part::Backward, None, Some(module), _) => (module.to_owned(), format!("It had come to `{module}`.")),
        (Part::Forward, Some(name), None, Some(layer)) if name != layer => {
            let sentence = format!("`{name}` was running, and an earlier step was in `{layer}` after as many tensors.");
            (layer, sentence)
        }
        (_, Some(name), ..) => (name.to_owned(), format!("`{name}` was running.")),
        (Part::Forward, .., Some(layer)) => {
            let sentence = format!("An earlier step was in `{layer}` after as many tensors.");
            (layer, sentence)
        }
        (Part::Backward, ..) if let Some(layer) = at_peak => {
            let sentence = format!("That step had no layer detail, but an earlier one had its peak in `{layer}`.");
            (layer, sentence)
        }
        (Part::Forward, ..) => return (None, Some("No marked layer was running: `#[instrument_layer]` on the model's blocks would show which one.".to_owned())),
        _ => return (None, None),
    };
    (Some(layer), Some(sentence))
}

fn held(note: &OutOfMemory, account: Option<&Memory>) -> Option<String> {
    let mut text = format!("{} was allocated", size(note.allocated_bytes?));
    if let Some(bytes) = note.initial_bytes {
        text += &format!(", against {} before the first step", size(bytes));
    }
    let mut retained: Vec<_> = note
        .retained
        .iter()
        .filter(|(_, bytes)| *bytes > 0)
        .collect();
    retained.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let retained = retained
        .iter()
        .take(MAX_LISTED)
        .map(|(name, bytes)| format!("{} in `{name}` layers", size(*bytes)));
    let retained = retained.collect::<Vec<_>>().join(", ");
    Some(match account {
        _ if !retained.is_empty() => format!("{text}. The graph held {retained}."),
        Some(account) => format!(
            "{text}. The largest step with an account needs {}, of which {} are activations.",
            size(account.own_peak_bytes()),
            size(account.level(|stage| stage.recomputed).retained_bytes),
        ),
        None => text + ".",
    })
}

/// Only what was allocated is known to fit.
fn what_fits(note: &OutOfMemory, account: &Memory) -> Option<String> {
    let mut room_bytes = note.allocated_bytes?;
    if let Shortage::NearLimit { resident_bytes, .. } = note.shortage {
        room_bytes = room_bytes.min(resident_bytes);
    }
    let has_completed = account
        .curve
        .as_ref()
        .is_some_and(|curve| Some(curve.step) != note.step);
    if has_completed {
        room_bytes = room_bytes.max(account.own_peak_bytes());
    }
    let mut account = account.clone();
    let is_wrapped = name_blocks(&mut account);
    // An accumulating step reports the sum of its passes.
    let [samples, tokens] = note
        .size
        .map(|size| size.filter(|_| has_completed && account.passes <= Some(1)));
    let sequence = tokens
        .zip(samples)
        .and_then(|(tokens, samples)| tokens.checked_div(samples));
    let resizer = MemoryResizer::new(&account);
    let failed = resizer.resize(samples, sequence);
    if failed.own_peak_bytes() <= room_bytes {
        return Some("A step of the size that is known fits in that, so look for a larger batch, or for tensors that are kept from step to step.".to_owned());
    }

    let room = Room::new(Cap::Bytes(room_bytes), &failed, failed.fixed_bytes());
    let batch = failed
        .batch()
        .map(|_| largest_batch(&resizer, sequence, room, |stage| stage.recomputed));
    let batch = batch
        .filter(|&batch| batch > 0)
        .map(|batch| format!("use a batch of at most {batch}"));
    let front = Front::new(&failed, |stage| stage.footprint.saved_bytes as f64);
    let blocks = room.best(&front).map(|choice| {
        let names: Vec<_> = choice
            .recomputed
            .iter()
            .take(MAX_LISTED)
            .map(|name| format!("`{name}`"))
            .collect();
        let more = (choice.recomputed.len() > MAX_LISTED)
            .then(|| format!(" and {} more", choice.recomputed.len() - MAX_LISTED));
        let how = if is_wrapped {
            "a memory cap"
        } else {
            "`Recompute`"
        };
        format!(
            "recompute {}{} with {how}",
            names.join(", "),
            more.unwrap_or_default()
        )
    });
    let ways: Vec<_> = batch.into_iter().chain(blocks).collect();
    (!ways.is_empty()).then(|| {
        format!(
            "This step needs {}. To keep within {}, {}.",
            size(failed.own_peak_bytes()),
            size(room_bytes),
            ways.join(", or ")
        )
    })
}
