//! The tree of *modules* that the variables' names spell out: `encoder.0.query.weight` is in the
//! module `encoder.0.query`, which is in `encoder.0`.

use candle_meter_record::{LayerId, sort};
use rustc_hash::FxHashMap;

use crate::graph::VariableNames;
use crate::worker::instances::Row;
use crate::worker::parameters::Parameters;

pub(super) const ROOT: usize = 0;
/// The parts of a name beyond this many make no further modules.
const MAX_DEPTH: usize = 32;

#[derive(Default)]
struct Module {
    path: String,
    parent: usize,
    depth: usize,
    children: usize,
    /// How many of those have a number as their name.
    numbered_children: usize,
    has_variables: bool,
    /// Whether it is a variable whose name has no dot.
    is_bare: bool,
    /// The marked layers that use its variables and those below it.
    users: Users,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Users {
    #[default]
    None,
    One(LayerId),
    Several,
}

pub(super) struct Modules {
    modules: Vec<Module>,
    by_variable: FxHashMap<usize, usize>,
    /// For each row, the innermost module that has all the variables in it. Only the modules inside
    /// that one can be rows of their own.
    bases: Vec<Option<usize>>,
    /// How many modules have variables that no gradient has reached.
    pub(super) unreached: usize,
}

impl Modules {
    pub(super) fn new(names: &VariableNames, rows: &[Row], parameters: &Parameters) -> Self {
        let mut tree = Self {
            modules: vec![Module::default()],
            by_variable: FxHashMap::default(),
            bases: vec![None; rows.len()],
            unreached: 0,
        };
        let mut named: Vec<_> = names.iter().filter(|(_, name)| !name.is_empty()).collect();
        sort::by(&mut named, Ord::cmp);
        let mut by_path = FxHashMap::default();
        for (&variable, name) in named {
            let module = tree.add(name, &mut by_path);
            tree.by_variable.insert(variable, module);
            if let Some(user) = parameters.user(variable) {
                tree.note_user(module, user);
                tree.widen_base(user, module);
            }
        }
        for &(layer, variable) in parameters.hidden() {
            if let Some(&module) = tree.by_variable.get(&variable) {
                tree.widen_base(layer, module);
            }
        }
        for (index, row) in rows.iter().enumerate().rev() {
            if let Some(base) = tree.bases[index] {
                tree.widen_base(row.parent, base);
            }
        }
        tree.bases[LayerId::UNOWNED.0 as usize] = Some(ROOT);
        let is_unreached = |module: &&Module| module.has_variables && module.users == Users::None;
        tree.unreached = tree.modules.iter().filter(is_unreached).count();
        tree
    }

    /// Returns the module of a variable of this name.
    fn add<'a>(&mut self, name: &'a str, by_path: &mut FxHashMap<&'a str, usize>) -> usize {
        let is_bare = !name.contains('.');
        let dots = name.match_indices('.').map(|(dot, _)| dot);
        let mut module = ROOT;
        for end in dots.take(MAX_DEPTH).chain(is_bare.then_some(name.len())) {
            let (path, parent) = (&name[..end], module);
            module = *by_path.entry(path).or_insert_with(|| {
                let last = path.rsplit('.').next().unwrap_or_default();
                let outer = &mut self.modules[parent];
                outer.children += 1;
                outer.numbered_children += usize::from(last.parse::<u64>().is_ok());
                let depth = outer.depth + 1;
                self.modules.push(Module {
                    path: path.to_owned(),
                    parent,
                    depth,
                    is_bare,
                    ..Module::default()
                });
                self.modules.len() - 1
            });
        }
        self.modules[module].has_variables = true;
        module
    }

    fn note_user(&mut self, mut module: usize, user: LayerId) {
        while module != ROOT {
            let own = &mut self.modules[module];
            own.users = match own.users {
                Users::None => Users::One(user),
                Users::One(only) if only == user => Users::One(user),
                _ => Users::Several,
            };
            module = own.parent;
        }
    }

    fn widen_base(&mut self, layer: LayerId, module: usize) {
        let known = self.bases[layer.0 as usize];
        self.bases[layer.0 as usize] = Some(known.map_or(module, |base| self.common(base, module)));
    }

    /// The innermost module that has both.
    fn common(&self, mut a: usize, mut b: usize) -> usize {
        while a != b {
            match self.modules[a].depth < self.modules[b].depth {
                true => b = self.modules[b].parent,
                false => a = self.modules[a].parent,
            }
        }
        a
    }

    /// The modules as seen from inside a marked layer, if it has any named variables.
    pub(super) fn inside(&self, layer: LayerId) -> Option<Scope<'_>> {
        let base = (*self.bases.get(layer.0 as usize)?)?;
        Some(Scope {
            tree: self,
            layer,
            base,
        })
    }
}

/// The modules that are rows inside one marked layer. Its methods return only those, or `base`,
/// which stands for that layer itself.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    tree: &'a Modules,
    pub(super) layer: LayerId,
    pub(super) base: usize,
}

impl<'a> Scope<'a> {
    pub(super) fn has_modules(self) -> bool {
        !self.is_leaf(self.base)
    }

    /// The row of a variable that this layer uses first.
    pub(super) fn of_variable(self, variable: usize) -> Option<usize> {
        Some(self.row(*self.tree.by_variable.get(&variable)?))
    }

    pub(super) fn common(self, a: usize, b: usize) -> usize {
        self.row(self.tree.common(a, b))
    }

    /// The row around a row.
    pub(super) fn outer(self, row: usize) -> usize {
        self.row(self.tree.modules[row].parent)
    }

    pub(super) fn depth(self, row: usize) -> usize {
        self.tree.modules[row].depth
    }

    pub(super) fn is_leaf(self, row: usize) -> bool {
        self.tree.modules[row].children == 0
    }

    /// The list `encoder.layer` is called `encoder` if that has nothing else.
    pub(super) fn path(self, row: usize) -> &'a str {
        let module = &self.tree.modules[row];
        let parent = &self.tree.modules[module.parent];
        let is_list = !module.has_variables && module.numbered_children == module.children;
        let is_alone = parent.children == 1 && !parent.has_variables;
        match is_list && is_alone && parent.depth > self.depth(self.base) {
            true => &parent.path,
            false => &module.path,
        }
    }

    /// The innermost row that has the module. One that only wraps another is no row, and nor is
    /// one that marked layers share.
    pub(super) fn row(self, mut module: usize) -> usize {
        while self.depth(module) > self.depth(self.base) {
            let own = &self.tree.modules[module];
            let is_row = match own.has_variables {
                true => !own.is_bare || self.layer == LayerId::UNOWNED,
                false => own.children > 1 && own.users == Users::One(self.layer),
            };
            if is_row {
                return module;
            }
            module = own.parent;
        }
        self.base
    }
}
