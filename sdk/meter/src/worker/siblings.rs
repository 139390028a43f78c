//! Tells apart the layers of one name within one parent.
//!
//! Where the evidence is weak, a call gets a row of its own: two rows for one layer mislead less
//! than one layer's time under another's name.

use candle_meter_record::LayerId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::used_variables::CallVariables;
use crate::capture::{Identity, Origin};

/// What is known of one call.
pub(super) struct Evidence<'a> {
    pub(super) origin: &'a Origin,
    pub(super) variables: CallVariables,
    /// How many siblings were called before it in the same scope.
    pub(super) turn: usize,
    /// Identifies one forward pass of the model. `None` at the top level of a phase without steps,
    /// where nothing shows when the model starts over.
    pub(super) round: Option<u64>,
    /// Whether its trace had a backward pass.
    pub(super) is_training: bool,
    /// Whether the value that holds it is at a new address.
    pub(super) parent_has_moved: bool,
}

/// The instances that share a name and a parent. Each is identified by its index.
#[derive(Default)]
pub(super) struct Siblings {
    instances: Vec<Instance>,
    by_address: FxHashMap<usize, usize>,
    by_serial: FxHashMap<u32, usize>,
    by_variable: FxHashMap<usize, Vec<usize>>,
    /// By the number of elements in all their variables.
    by_size: FxHashMap<usize, Vec<usize>>,
}

#[derive(Default)]
struct Instance {
    layer: LayerId,
    address: usize,
    first_address: usize,
    /// Whether it has returned to its first address, which shows that it never moved and that the
    /// call elsewhere was another value's.
    has_fixed_address: bool,
    serial: u32,
    methods: Vec<u16>,
    variables: FxHashSet<usize>,
    size: usize,
    is_named: bool,
    last_round: Option<u64>,
}

/// How a call's lasting variables compare with an instance's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overlap {
    /// The call or the instance has shown no lasting variables.
    Unknown,
    All,
    Some,
    None,
}

impl Instance {
    fn overlap(&self, call: &Evidence) -> Overlap {
        let used = &call.variables.lasting;
        let known = used.iter().filter(|used| self.variables.contains(used));
        match known.count() {
            _ if used.is_empty() || self.variables.is_empty() => Overlap::Unknown,
            0 => Overlap::None,
            all if all == used.len() => Overlap::All,
            _ => Overlap::Some,
        }
    }

    /// False if it has already run at another address in this round. The call is then on another
    /// value, with tied weights.
    fn can_be_at(&self, call: &Evidence) -> bool {
        self.address == call.origin.address || call.round.is_none() || self.last_round != call.round
    }

    /// Whether a call at its address is on the same value, when the variables do not prove that.
    fn is_still_there(&self, call: &Evidence) -> bool {
        let (origin, size) = (call.origin, call.variables.size);
        if origin.serial != self.serial {
            return size == 0 && self.size == 0;
        }
        match self.overlap(call) {
            Overlap::All | Overlap::Some => true,
            // Each method of a model may have a head of its own.
            _ if !self.methods.contains(&origin.method) => true,
            Overlap::None => false,
            Overlap::Unknown => {
                size == 0 || self.size == 0 || (size == self.size && !self.is_named)
            }
        }
    }
}

impl Siblings {
    pub(super) fn len(&self) -> usize {
        self.instances.len()
    }

    pub(super) fn layer(&self, index: usize) -> LayerId {
        self.instances[index].layer
    }

    pub(super) fn address(&self, index: usize) -> usize {
        self.instances[index].address
    }

    pub(super) fn add(&mut self, layer: LayerId, origin: &Origin) -> usize {
        self.instances.push(Instance {
            layer,
            address: origin.address,
            first_address: origin.address,
            ..Instance::default()
        });
        self.instances.len() - 1
    }

    /// Finds the instance for a call of a method on a value.
    pub(super) fn by_value(&self, call: &Evidence) -> Option<usize> {
        let origin = call.origin;
        let is_proven = |known: &Instance| {
            (origin.serial != 0 && known.serial == origin.serial)
                || known.overlap(call) == Overlap::All
        };
        let is_same_wrapper =
            |known: &Instance| known.can_be_at(call) && known.overlap(call) != Overlap::None;
        let at_address = self.by_address.get(&origin.address);
        self.find(at_address, is_proven)
            .or_else(|| self.with_all_variables(call, |known| known.can_be_at(call)))
            .or_else(|| self.find(at_address, |known| known.is_still_there(call)))
            .or_else(|| self.find(self.by_serial.get(&origin.serial), is_same_wrapper))
            .or_else(|| self.rebuilt(call))
    }

    /// Whether a call that shows no variable may be of this instance, which is gone from its
    /// address.
    pub(super) fn may_have_moved(&self, index: usize, call: &Evidence) -> bool {
        let instance = &self.instances[index];
        let has_no_variables = instance.size == 0 && !instance.has_fixed_address;
        call.variables.size == 0 && (call.parent_has_moved || has_no_variables)
    }

    /// Finds the instance for a call of a function or an expression.
    pub(super) fn by_turn(&self, call: &Evidence) -> Option<usize> {
        let in_turn = (call.turn < self.len()).then_some(&call.turn);
        let known = self
            .find(in_turn, |known| known.overlap(call) == Overlap::All)
            .or_else(|| self.with_all_variables(call, |_| true))
            .or_else(|| self.find(in_turn, |known| known.overlap(call) != Overlap::None));
        // The call is either of a new instance, or starts over with the known ones.
        let counts_as_new = call.origin.identity == Identity::Order && call.round.is_some();
        let is_new = counts_as_new || !call.variables.lasting.is_empty();
        known.or_else(|| call.turn.checked_rem(self.len()).filter(|_| !is_new))
    }

    /// Adds what the call shows to the instance. Returns whether the instance is at a new address.
    pub(super) fn remember(&mut self, index: usize, call: &Evidence) -> bool {
        let (instance, origin) = (&mut self.instances[index], call.origin);
        let is_value = origin.identity == Identity::Address;
        let has_moved = is_value && instance.address != origin.address;
        if is_value {
            instance.has_fixed_address |= has_moved && origin.address == instance.first_address;
            rekey(
                &mut self.by_address,
                &mut instance.address,
                origin.address,
                index,
            );
            rekey(
                &mut self.by_serial,
                &mut instance.serial,
                origin.serial,
                index,
            );
        }
        if !instance.methods.contains(&origin.method) {
            instance.methods.push(origin.method);
        }
        instance.last_round = call.round;
        instance.is_named |= call.variables.any_is_named;
        if instance.size == 0 && call.variables.size > 0 {
            instance.size = call.variables.size;
            self.by_size.entry(instance.size).or_default().push(index);
        }
        for &variable in &call.variables.lasting {
            if instance.variables.insert(variable) {
                self.by_variable.entry(variable).or_default().push(index);
            }
        }
        has_moved
    }

    fn with_all_variables(
        &self,
        call: &Evidence,
        fits: impl Fn(&Instance) -> bool,
    ) -> Option<usize> {
        // The rarest variable has the fewest instances to try.
        let users = (call.variables.lasting.iter())
            .map(|variable| {
                self.by_variable
                    .get(variable)
                    .map_or(&[][..], Vec::as_slice)
            })
            .min_by_key(|users| users.len())?;
        self.find(users, |known| {
            fits(known) && known.overlap(call) == Overlap::All
        })
    }

    /// Matches by size alone, for a model that is rebuilt in each step and so has new variables
    /// each time.
    fn rebuilt(&self, call: &Evidence) -> Option<usize> {
        let same_size = self.by_size.get(&call.variables.size)?;
        let fits = |known: &Instance| {
            let is_plausible = call.is_training || known.variables.is_empty();
            is_plausible && !known.is_named && known.can_be_at(call)
        };
        self.find(same_size, fits)
            .filter(|_| call.variables.lasting.is_empty())
    }

    fn find<'a>(
        &self,
        indices: impl IntoIterator<Item = &'a usize>,
        fits: impl Fn(&Instance) -> bool,
    ) -> Option<usize> {
        let mut indices = indices.into_iter().copied();
        indices.find(|&index| fits(&self.instances[index]))
    }
}

/// Moves an instance from its old key to a new one. The default key means that it has none.
fn rekey<K>(map: &mut FxHashMap<K, usize>, key: &mut K, new_key: K, index: usize)
where
    K: Copy + Default + Eq + std::hash::Hash,
{
    if *key != new_key && map.get(key) == Some(&index) {
        map.remove(key);
    }
    *key = new_key;
    if new_key != K::default() {
        map.insert(new_key, index);
    }
}
