//! Writes a `Layer` record before each layer's first call, and again when more is known about it.

use candle_meter_record::{Layer, LayerId, Record};

use super::instances::{Placement, Row};
use super::output::Output;
use super::parameters::{ParameterChanges, Parameters};
use super::paths::Paths;

#[derive(Default)]
pub(super) struct Declarations {
    paths: Paths,
    /// The last record of each row.
    declared: Vec<Layer>,
}

impl Declarations {
    pub(super) fn path(&self, row: LayerId) -> Option<&str> {
        (row != LayerId::UNOWNED).then(|| self.paths.of(row))
    }

    /// The id that a row has in the run's records. Inferred rows are found after the marked ones,
    /// but are stored in the order of their calls, and before any marked row inside them.
    pub(super) fn stored_id(&self, row: LayerId) -> LayerId {
        self.declared[row.0 as usize].id
    }

    /// Unless old paths may have changed, this takes time only for the rows that are new or are in
    /// `changes`. That matters because a program may bring a new name in every step.
    pub(super) fn update(
        &mut self,
        rows: &[Row],
        placement: &Placement,
        parameters: &Parameters,
        changes: ParameterChanges,
        output: &mut Output,
    ) {
        let (known, are_renamed) = (
            self.declared.len(),
            changes.has_named() || placement.renumbered,
        );
        let mut changed = changes.layers;
        if are_renamed || !self.paths.add_by_structure(rows) {
            self.paths = Paths::by_parameters(rows, parameters);
            changed = (0..known as u32).map(LayerId).collect();
        }
        changed.retain(|row| (row.0 as usize) < known);
        changed.sort_unstable();
        changed.dedup();

        self.declared.resize(rows.len(), Layer::default());
        let (mut is_numbered, mut next_id) = (vec![false; rows.len() - known], known as u32);
        for row in placement.slots.iter().map(|slot| slot.layer) {
            let new_index = (row.0 as usize).checked_sub(known);
            if new_index.is_some_and(|index| !std::mem::replace(&mut is_numbered[index], true)) {
                self.declared[row.0 as usize].id = LayerId(next_id);
                next_id += 1;
                changed.push(row);
            }
        }

        for row in changed {
            let own = &rows[row.0 as usize];
            let parent = self.stored_id(own.inferred_parent.unwrap_or(own.parent));
            let layer = Layer {
                id: self.stored_id(row),
                parent: Some(parent).filter(|&parent| parent != LayerId::UNOWNED),
                path: self.paths.of(row).to_owned(),
                kind: own.kind.clone(),
                parameters: parameters.count(row),
                parameter_shapes: parameters.shapes(row),
                inferred: own.is_inferred,
            };
            if self.declared[row.0 as usize] != layer {
                output.record(&Record::Layer(layer.clone()));
                self.declared[row.0 as usize] = layer;
            }
        }
    }
}
