//! Which layer instance each call is a call of.
//!
//! Calls of one name within one parent are *siblings*. They are told apart by the best evidence that
//! a call has: the address of its receiver, then the parameters that it uses, then its turn.

use candle_meter_record::{LayerId, RESERVED_KIND};
use heck::ToSnakeCase;
use rustc_hash::{FxHashMap, FxHashSet};

use super::evidence::UsedVariables;
use crate::capture::{CallId, CallSite, Identity, Trace};

const MAX_ROWS: usize = 20_000;
const MAX_DEPTH: u16 = 64;

/// One layer instance. Its [`LayerId`] is its index.
#[derive(Default)]
pub(super) struct Row {
    pub(super) parent: LayerId,
    pub(super) name: String,
    pub(super) kind: String,
    /// Its place among its siblings, if it has any.
    pub(super) ordinal: Option<usize>,
    address: usize,
    /// Whether it got that address for no better reason than that its old one was gone.
    address_is_guessed: bool,
    has_variables: bool,
}

/// A trace's calls as they are recorded: one slot each, or none for a call that is part of another.
pub(super) struct Placement {
    pub(super) slots: Vec<Slot>,
    pub(super) slot_of_call: Vec<usize>,
    /// The limit that kept a call from having a row.
    pub(super) limit: Option<&'static str>,
    /// Whether a row that had no sibling has got one, and with it a number.
    pub(super) renumbered: bool,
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
}

pub(super) struct Instances {
    rows: Vec<Row>,
    siblings: Vec<Siblings>,
    /// For each row, its children's siblings by name.
    children: Vec<FxHashMap<String, usize>>,
    type_names: FxHashMap<&'static str, String>,
    horizon: Option<usize>,
}

#[derive(Default)]
struct Siblings {
    rows: Vec<LayerId>,
    by_address: FxHashMap<usize, LayerId>,
    by_variable: FxHashMap<usize, LayerId>,
}

/// What is known of one call.
struct Evidence<'a> {
    identity: Identity,
    address: usize,
    /// From [`UsedVariables::by`].
    uses: &'a [(usize, usize)],
    /// How many siblings were called before it in the same scope.
    turn: usize,
    /// False at the top of a phase without steps, where nothing says when the model starts over.
    turn_is_reliable: bool,
}

/// What is learnt while going through one trace.
#[derive(Default)]
struct Progress {
    /// Calls so far by the slot of their parent, and their siblings.
    turns: FxHashMap<(usize, usize), usize>,
    /// The same for top-level calls, since the model last started over.
    top_turns: FxHashMap<usize, usize>,
    top_rows: FxHashSet<LayerId>,
    passes: u32,
    addresses: FxHashSet<usize>,
    /// For each set of siblings, the rows whose values seem to have moved, the next one last.
    moved: FxHashMap<usize, Vec<LayerId>>,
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
            type_names: FxHashMap::default(),
            horizon: None,
        }
    }

    pub(super) fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub(super) fn place(&mut self, trace: &Trace) -> Placement {
        let variables = UsedVariables::new(trace, &mut self.horizon);
        let mut placement = Placement {
            slots: vec![Slot::default()],
            slot_of_call: vec![0],
            limit: None,
            renumbered: false,
        };
        let (mut progress, known_rows) = (Progress::default(), self.rows.len());
        let mut is_layer = Vec::from_iter(trace.calls.iter().map(|call| !call.origin.is_span));
        if is_layer.contains(&false) {
            (trace.calls.tensors_made()).for_each(|(call, _)| is_layer[call.index()] = true);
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
                    variables.by(index),
                    (parent_slot, parent.layer),
                    &mut progress,
                );
                if layer.is_none() {
                    placement.limit = Some("20,000 different layers");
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
        placement.renumbered = self.rows[known_rows..]
            .iter()
            .any(|row| row.ordinal == Some(1));
        placement
    }

    fn identify(
        &mut self,
        trace: &Trace,
        call: &CallSite,
        uses: &[(usize, usize)],
        (parent_slot, parent): (usize, LayerId),
        progress: &mut Progress,
    ) -> Option<LayerId> {
        let origin = &call.origin;
        let has_room = self.rows.len() <= MAX_ROWS;
        let type_name = &*self
            .type_names
            .entry(origin.module)
            .or_insert_with(|| origin.type_name().to_snake_case());
        let name = first_of([trace.calls.name(call), type_name]);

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
        let evidence = Evidence {
            identity: origin.identity,
            address: origin.address,
            uses,
            turn: progress.take_turn(parent_slot, group, call.passes_before),
            turn_is_reliable: parent_slot > 0 || trace.is_step(),
        };

        let known = match origin.identity {
            Identity::Address => siblings
                .by_instance(&evidence, &self.rows)
                .or_else(|| progress.moved_row(trace, group, siblings, &self.rows, &evidence)),
            Identity::Order | Identity::Name => siblings.by_turn(&evidence, &self.rows),
        };
        let layer = match known {
            Some(layer) => layer,
            None if !has_room => return None,
            None => {
                let row = Row {
                    parent,
                    name: name.to_owned(),
                    kind: first_of([origin.kind, type_name, name]).to_owned(),
                    ..Row::default()
                };
                self.children.push(FxHashMap::default());
                siblings.add(row, &mut self.rows)
            }
        };
        siblings.remember(layer, &mut self.rows[layer.0 as usize], &evidence);
        if parent_slot == 0 && origin.identity == Identity::Address {
            progress.note_top_level(layer);
        }
        Some(layer)
    }
}

impl Siblings {
    fn by_variables(&self, call: &Evidence) -> Option<LayerId> {
        call.uses
            .iter()
            .find_map(|(_, variable)| self.by_variable.get(variable).copied())
    }

    /// A known address outweighs unknown variables: one model may use another head in each call.
    fn by_instance(&self, call: &Evidence, rows: &[Row]) -> Option<LayerId> {
        let at_address = self.by_address.get(&call.address).copied();
        match at_address.filter(|layer| rows[layer.0 as usize].address_is_guessed) {
            Some(guess) => self
                .by_variables(call)
                .or(call.fits(&rows[guess.0 as usize]).then_some(guess)),
            None => at_address.or_else(|| self.by_variables(call)),
        }
    }

    fn by_turn(&self, call: &Evidence, rows: &[Row]) -> Option<LayerId> {
        let in_turn = self
            .rows
            .get(call.turn)
            .copied()
            .filter(|layer| call.fits(&rows[layer.0 as usize]));
        if let Some(layer) = self.by_variables(call).or(in_turn) {
            return Some(layer);
        }
        // A new instance, or the known ones over again. Only the first use of a variable shows, so
        // a call with none, after siblings that had some, shares theirs.
        let shares_variables = rows[self.rows.first()?.0 as usize].has_variables;
        let counts_as_new =
            call.identity == Identity::Order && call.turn_is_reliable && !shares_variables;
        let is_new = !call.uses.is_empty() || counts_as_new;
        (!is_new).then(|| self.rows[call.turn % self.rows.len()])
    }

    fn add(&mut self, mut row: Row, rows: &mut Vec<Row>) -> LayerId {
        if let Some(first) = self.rows.first() {
            rows[first.0 as usize].ordinal = Some(0);
            row.ordinal = Some(self.rows.len());
        }
        let layer = LayerId(rows.len() as u32);
        rows.push(row);
        self.rows.push(layer);
        layer
    }

    fn remember(&mut self, layer: LayerId, row: &mut Row, call: &Evidence) {
        if call.identity == Identity::Address {
            if row.address != call.address {
                row.address_is_guessed = row.address != 0;
                if self.by_address.get(&row.address) == Some(&layer) {
                    self.by_address.remove(&row.address);
                }
                row.address = call.address;
            }
            self.by_address.insert(call.address, layer);
        }
        for &(_, variable) in call.uses {
            (row.has_variables, row.address_is_guessed) = (true, false);
            self.by_variable.entry(variable).or_insert(layer);
        }
    }
}

impl Evidence<'_> {
    /// Whether a call that uses none of a row's variables may still be a call of it.
    fn fits(&self, row: &Row) -> bool {
        self.uses.is_empty() || !row.has_variables
    }
}

impl Progress {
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

    /// A top-level instance that comes again means another batch.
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
    fn moved_row(
        &mut self,
        trace: &Trace,
        group: usize,
        siblings: &Siblings,
        rows: &[Row],
        call: &Evidence,
    ) -> Option<LayerId> {
        if self.addresses.is_empty() {
            self.addresses
                .extend(trace.calls.iter().map(|call| call.origin.address));
        }
        let is_here = |layer: &LayerId| self.addresses.contains(&rows[layer.0 as usize].address);
        let moved =
            self.moved
                .entry(group)
                .or_insert_with(|| match siblings.rows.iter().any(is_here) {
                    true => Vec::new(),
                    false => siblings.rows.iter().rev().copied().collect(),
                });
        while moved.pop_if(|layer| is_here(layer)).is_some() {}
        // A moved layer would have been known by its variables, had it shown any.
        moved.pop_if(|_| call.uses.is_empty())
    }
}

/// Whether `inner` is one `forward*` method called by another on the same value.
fn delegates(outer: &CallSite, inner: &CallSite) -> bool {
    let (outer, inner) = (&outer.origin, &inner.origin);
    !inner.module.is_empty() && inner.address == outer.address && inner.module == outer.module
}

fn first_of<const N: usize>(names: [&str; N]) -> &str {
    names
        .into_iter()
        .find(|name| !name.is_empty())
        .unwrap_or("layer")
}
