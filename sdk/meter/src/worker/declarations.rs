//! Writes a `Layer` record before each layer's first call, and again when more is known about it.

use candle_meter_record::{Layer, LayerId, Record};

use super::instances::Row;
use super::output::Output;
use super::parameters::{ParameterChanges, Parameters};
use super::paths::Paths;

#[derive(Default)]
pub(super) struct Declarations {
    paths: Paths,
    declared: Vec<Layer>,
}

impl Declarations {
    pub(super) fn path(&self, layer: LayerId) -> Option<&str> {
        (layer != LayerId::UNOWNED).then(|| self.paths.of(layer))
    }

    /// Unless old paths may have changed, this takes time only for the rows that are new or are in
    /// `changes`. That matters because a program may bring a new name in every step.
    pub(super) fn update(
        &mut self,
        rows: &[Row],
        parameters: &Parameters,
        mut changes: ParameterChanges,
        renumbered: bool,
        output: &mut Output,
    ) {
        let mut first_unnamed = self.declared.len();
        if changes.has_named() || renumbered || !self.paths.add_by_structure(rows) {
            self.paths = Paths::by_parameters(rows, parameters);
            first_unnamed = 0;
        }

        let new_or_renamed = (first_unnamed..rows.len()).map(|index| LayerId(index as u32));
        changes.layers.sort_unstable();
        changes.layers.dedup();
        for id in new_or_renamed.chain(changes.layers) {
            let index = id.0 as usize;
            let layer = Layer {
                id,
                parent: Some(rows[index].parent).filter(|&parent| parent != LayerId::UNOWNED),
                path: self.paths.of(id).to_owned(),
                kind: rows[index].kind.clone(),
                parameters: parameters.count(id),
                parameter_shapes: parameters.shapes(id),
                inferred: rows[index].is_inferred,
            };
            if self.declared.get(index) == Some(&layer) {
                continue;
            }
            output.record(&Record::Layer(layer.clone()));
            match self.declared.get_mut(index) {
                Some(declared) => *declared = layer,
                None => self.declared.push(layer),
            }
        }
    }
}
