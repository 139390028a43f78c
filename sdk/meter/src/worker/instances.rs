//! Decides which layer instance each call belongs to.
//!
//! Calls of one name within one parent are [*siblings*](super::siblings). They are told apart by
//! the parameters that they use, the value that they run on, and their *turn*: how many siblings
//! were called before.

use candle_meter_record::{LayerId, RESERVED_KIND};
use heck::ToSnakeCase;
use rustc_hash::{FxHashMap, FxHashSet};

use super::siblings::{Evidence, Siblings};
use super::used_variables::{CallVariables, FirstGraphIds, UsedVariables};
use crate::capture::{CallSite, Identity, Trace};
use crate::graph::CallId;

const MAX_ROWS: usize = 20_000;
pub(super) const ROW_LIMIT: &str = "20,000 different layers";
const MAX_DEPTH: u16 = 64;

/// One layer instance. Its [`LayerId`] is its index.
#[derive(Default)]
pub(super) struct Row {
    pub(super) parent: LayerId,
    pub(super) name: String,
    pub(super) kind: String,
    /// Its index among its siblings, if it has any.
    pub(super) sibling_index: Option<usize>,
    /// Whether it is [inferred](super::inferred), in which case its name is its whole path.
    pub(super) is_inferred: bool,
    /// For a marked row, the inferred row inside `parent` that it runs in.
    pub(super) inferred_parent: Option<LayerId>,
}

/// Maps a trace's calls to the calls that are stored, or *slots*. A call that counts as part of
/// another shares that one's slot.
pub(super) struct Placement {
    pub(super) slots: Vec<Slot>,
    pub(super) slot_of_call: Vec<usize>,
    /// The limit that kept a call from having a row.
    pub(super) limit: Option<&'static str>,
    /// Whether a row that had no sibling has got one, and with it a number.
    pub(super) renumbered: bool,
    /// How many rows there were before this trace.
    pub(super) known_rows: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    pub(super) layer: LayerId,
    pub(super) depth: u16,
}

impl Placement {
    pub(super) fn slot(&self, call: CallId) -> usize {
        self.slot_of_call[call.index()]
    }

    pub(super) fn layer(&self, call: CallId) -> LayerId {
        self.slots[self.slot(call)].layer
    }
}

pub(super) struct Instances {
    rows: Vec<Row>,
    siblings: Vec<Siblings>,
    /// For each row, the index in `siblings` of its children of each name.
    children: Vec<FxHashMap<String, usize>>,
    /// The inferred rows, by their parents and paths.
    inferred: FxHashMap<(LayerId, String), LayerId>,
    type_names: FxHashMap<&'static str, String>,
    first_graphs: FirstGraphIds,
    /// The round in which the next trace starts. Each trace and each backward pass starts a new
    /// one.
    first_round: u64,
}

/// The state of going through one trace's calls.
#[derive(Default)]
struct PlacementState {
    /// How many calls there have been, by the parent's slot and the group of siblings.
    turns: FxHashMap<(usize, usize), usize>,
    /// How many top-level calls each group has had since the model last started over.
    top_turns: FxHashMap<usize, usize>,
    top_rows: FxHashSet<LayerId>,
    passes: u32,
    addresses: FxHashSet<usize>,
    /// For each set of siblings, those whose values seem to have moved, the next one last.
    moved: FxHashMap<usize, Vec<usize>>,
    /// The slots that are of a value at a new address, or inside one.
    moved_slots: FxHashSet<usize>,
}

impl Instances {
    pub(super) fn new() -> Self {
        let unowned = Row {
            kind: RESERVED_KIND.to_owned(),
            ..Row::default()
        };
        Self {
            rows: vec![unowned],
            siblings: Vec::new(),
            children: vec![FxHashMap::default()],
            inferred: FxHashMap::default(),
            type_names: FxHashMap::default(),
            first_graphs: FirstGraphIds::default(),
            first_round: 0,
        }
    }

    pub(super) fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub(super) fn set_inferred_parent(&mut self, row: LayerId, parent: Option<LayerId>) {
        self.rows[row.0 as usize].inferred_parent = parent;
    }

    /// The inferred row of this path, which is added if there is room for it.
    pub(super) fn inferred(
        &mut self,
        parent: LayerId,
        path: String,
        kind: &str,
    ) -> Option<LayerId> {
        let key = (parent, path);
        if self.inferred.contains_key(&key) || self.rows.len() > MAX_ROWS {
            return self.inferred.get(&key).copied();
        }
        let layer = LayerId(self.rows.len() as u32);
        self.children.push(FxHashMap::default());
        self.rows.push(Row {
            parent,
            name: key.1.clone(),
            kind: kind.to_owned(),
            is_inferred: true,
            ..Row::default()
        });
        self.inferred.insert(key, layer);
        Some(layer)
    }

    pub(super) fn place(&mut self, trace: &Trace) -> Placement {
        let variables = UsedVariables::new(trace, &mut self.first_graphs);
        let mut placement = Placement {
            slots: vec![Slot::default()],
            slot_of_call: vec![0],
            limit: None,
            renumbered: false,
            known_rows: self.rows.len(),
        };
        let mut state = PlacementState::default();
        let mut is_layer: Vec<_> = trace
            .calls
            .iter()
            .map(|call| !call.origin.is_span)
            .collect();
        if is_layer.contains(&false) {
            for (call, _) in trace.calls.tensors_created() {
                is_layer[call.index()] = true;
            }
        }
        for (index, call) in trace.calls.iter().enumerate().skip(1) {
            let parent_slot = placement.slot(call.parent);
            let parent = placement.slots[parent_slot];
            let depth = if parent_slot == 0 {
                0
            } else {
                parent.depth + 1
            };
            let layer = if !is_layer[index] || delegates(&trace.calls[call.parent.index()], call) {
                None
            } else if depth == MAX_DEPTH {
                placement.limit = Some("64 layers inside one another");
                None
            } else {
                let layer = self.identify(
                    trace,
                    call,
                    variables.of_call(index),
                    (parent_slot, parent.layer),
                    placement.slots.len(),
                    &mut state,
                );
                if layer.is_none() {
                    placement.limit = Some(ROW_LIMIT);
                }
                layer
            };
            placement
                .slot_of_call
                .push(layer.map_or(parent_slot, |_| placement.slots.len()));
            placement
                .slots
                .extend(layer.map(|layer| Slot { layer, depth }));
        }
        self.first_round += u64::from(trace.passes) + 1;
        placement.renumbered = self.rows[placement.known_rows..]
            .iter()
            .any(|row| row.sibling_index == Some(1));
        placement
    }

    fn identify(
        &mut self,
        trace: &Trace,
        call: &CallSite,
        variables: CallVariables,
        (parent_slot, parent): (usize, LayerId),
        slot: usize,
        state: &mut PlacementState,
    ) -> Option<LayerId> {
        let origin = &call.origin;
        let has_room = self.rows.len() <= MAX_ROWS;
        let type_name = &*self
            .type_names
            .entry(origin.module)
            .or_insert_with(|| origin.type_name().to_snake_case());
        let name = first_non_empty([trace.calls.name(call), type_name]);

        let by_name = &mut self.children[parent.0 as usize];
        let group = match by_name.get(name) {
            Some(&group) => group,
            None if !has_room => return None,
            None => {
                self.siblings.push(Siblings::default());
                *by_name
                    .entry(name.to_owned())
                    .or_insert(self.siblings.len() - 1)
            }
        };
        let siblings = &mut self.siblings[group];
        let is_scoped = parent_slot > 0 || trace.is_step();
        let evidence = Evidence {
            origin,
            variables,
            turn: state.take_turn(parent_slot, group, call.passes_before),
            round: is_scoped.then(|| self.first_round + u64::from(call.passes_before)),
            is_training: trace.passes > 0,
            parent_has_moved: state.moved_slots.contains(&parent_slot),
        };

        let is_value = origin.identity == Identity::Address;
        let known = match is_value {
            true => (siblings.by_value(&evidence))
                .or_else(|| state.moved_sibling(trace, group, siblings, &evidence)),
            false => siblings.by_turn(&evidence),
        };
        let sibling = match known {
            Some(sibling) => sibling,
            None if !has_room => return None,
            None => {
                let sibling = siblings.add(LayerId(self.rows.len() as u32), origin);
                self.children.push(FxHashMap::default());
                self.rows.push(Row {
                    parent,
                    name: name.to_owned(),
                    kind: first_non_empty([origin.kind, type_name, name]).to_owned(),
                    sibling_index: (sibling > 0).then_some(sibling),
                    ..Row::default()
                });
                self.rows[siblings.layer(0).0 as usize].sibling_index = (sibling > 0).then_some(0);
                sibling
            }
        };
        let has_moved = siblings.remember(sibling, &evidence);
        if has_moved || (!is_value && evidence.parent_has_moved) {
            state.moved_slots.insert(slot);
        }
        let layer = siblings.layer(sibling);
        if parent_slot == 0 && is_value {
            state.note_top_level(layer);
        }
        Some(layer)
    }
}

impl PlacementState {
    fn take_turn(&mut self, parent_slot: usize, group: usize, passes: u32) -> usize {
        if std::mem::replace(&mut self.passes, passes) != passes {
            self.start_over();
        }
        let turn = match parent_slot {
            0 => self.top_turns.entry(group).or_default(),
            _ => self.turns.entry((parent_slot, group)).or_default(),
        };
        *turn += 1;
        *turn - 1
    }

    /// A top-level instance that is called again means that another batch has begun.
    fn note_top_level(&mut self, layer: LayerId) {
        if !self.top_rows.insert(layer) {
            self.start_over();
            self.top_rows.insert(layer);
        }
    }

    fn start_over(&mut self) {
        self.top_turns.clear();
        self.top_rows.clear();
    }

    /// If none of the siblings is at its old address, the model was moved, cloned or rebuilt, and
    /// they are taken to come in their old order. If some are, an unknown address is a new sibling.
    fn moved_sibling(
        &mut self,
        trace: &Trace,
        group: usize,
        siblings: &Siblings,
        call: &Evidence,
    ) -> Option<usize> {
        if self.addresses.is_empty() {
            self.addresses
                .extend(trace.calls.iter().map(|call| call.origin.address));
        }
        let is_here = |sibling: usize| self.addresses.contains(&siblings.address(sibling));
        let moved =
            self.moved
                .entry(group)
                .or_insert_with(|| match (0..siblings.len()).any(is_here) {
                    true => Vec::new(),
                    false => (0..siblings.len()).rev().collect(),
                });
        while moved.pop_if(|sibling| is_here(*sibling)).is_some() {}
        moved.pop_if(|sibling| siblings.may_have_moved(*sibling, call))
    }
}

/// Whether `inner` is one `forward*` method called by another on the same value.
fn delegates(outer: &CallSite, inner: &CallSite) -> bool {
    let (outer, inner) = (&outer.origin, &inner.origin);
    !inner.module.is_empty() && inner.address == outer.address && inner.module == outer.module
}

fn first_non_empty<const N: usize>(names: [&str; N]) -> &str {
    names
        .into_iter()
        .find(|name| !name.is_empty())
        .unwrap_or("layer")
}
