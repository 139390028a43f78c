//! Gives each layer its path.
//!
//! A layer whose parameters are `encoder.layer.3.query.weight` and `.bias` is
//! `encoder.layer.3.query`. Any other is its parent's path, its name, and its place among siblings.
//! An inferred layer comes with its path, and gives way if a marked one has the same.

use candle_meter_record::{LayerId, UNOWNED_PATH};
use rustc_hash::{FxHashMap, FxHashSet};

use super::instances::Row;
use super::parameters::Parameters;

/// The named parameters in a layer and the layers inside it.
#[derive(Clone, Copy, Default)]
struct Scope<'a> {
    /// The longest dot-separated prefix that they share.
    prefix: &'a str,
    count: usize,
}

impl<'a> Scope<'a> {
    fn include(&mut self, other: Self) {
        if self.count == 0 {
            self.prefix = other.prefix;
        } else if other.count > 0 {
            self.widen_to(other.prefix);
        }
        self.count += other.count;
    }

    fn widen_to(&mut self, path: &str) {
        while !is_within(path, self.prefix) {
            self.prefix = outer(self.prefix);
        }
    }
}

/// Each row's path. They are all different, and none is taken for a reserved row.
pub(super) struct Paths {
    paths: Vec<String>,
    /// How often each path has been asked for.
    taken: FxHashMap<String, usize>,
    inferred: FxHashSet<String>,
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            paths: vec![UNOWNED_PATH.to_owned()],
            taken: FxHashMap::default(),
            inferred: FxHashSet::default(),
        }
    }
}

impl Paths {
    pub(super) fn by_parameters(rows: &[Row], parameters: &Parameters) -> Self {
        let (mut paths, namer) = (Self::default(), ParameterNamer::new(rows, parameters));
        paths.add(rows, |index, parent| namer.by_parameters(index, parent));
        paths
    }

    /// Names the rows that are new, which must have no named parameters. Returns false if one of
    /// them needs the path of an inferred row, so that all must be named again.
    pub(super) fn add_by_structure(&mut self, rows: &[Row]) -> bool {
        self.add(rows, |_, _| None)
    }

    pub(super) fn of(&self, layer: LayerId) -> &str {
        &self.paths[layer.0 as usize]
    }

    fn add(&mut self, rows: &[Row], by_parameters: impl Fn(usize, &str) -> Option<String>) -> bool {
        let new = rows.iter().enumerate().skip(self.paths.len());
        self.paths.resize(rows.len(), String::new());
        let mut are_free = true;
        for (index, row) in new.clone().filter(|(_, row)| !row.is_inferred) {
            let parent = match row.parent {
                LayerId::UNOWNED => "",
                parent => self.of(parent),
            };
            let path = by_parameters(index, parent).unwrap_or_else(|| by_structure(parent, row));
            are_free &= !self.inferred.contains(&path);
            self.paths[index] = self.take(path);
        }
        for (index, row) in new.filter(|(_, row)| row.is_inferred) {
            self.paths[index] = self.take(row.name.clone());
            self.inferred.insert(self.paths[index].clone());
        }
        are_free
    }

    /// Returns the path, changed if it is reserved or in use.
    fn take(&mut self, mut path: String) -> String {
        if path.starts_with('(') {
            path.insert(0, '_');
        }
        while let Some(uses) = self.taken.get_mut(&path) {
            *uses += 1;
            path += &format!("~{uses}");
        }
        self.taken.insert(path.clone(), 1);
        path
    }
}

fn by_structure(parent: &str, row: &Row) -> String {
    let path = join(parent, &row.name);
    match row.sibling_index {
        Some(index) => format!("{path}.{index}"),
        None => path,
    }
}

struct ParameterNamer<'a> {
    rows: &'a [Row],
    scopes: Vec<Scope<'a>>,
    /// For each row, its children that have named parameters.
    children: Vec<Vec<usize>>,
    /// How many parameters there are under each prefix.
    counts: FxHashMap<&'a str, usize>,
}

impl<'a> ParameterNamer<'a> {
    fn new(rows: &'a [Row], parameters: &'a Parameters) -> Self {
        let mut scopes = vec![Scope::default(); rows.len()];
        let mut children = vec![Vec::new(); rows.len()];
        let mut counts = FxHashMap::default();
        for (index, row) in rows.iter().enumerate().rev() {
            let (names, hidden_names) = parameters.names(LayerId(index as u32));
            for name in names {
                let prefix = outer(name);
                scopes[index].include(Scope { prefix, count: 1 });
                for (end, _) in name.match_indices('.') {
                    *counts.entry(&name[..end]).or_default() += 1;
                }
            }
            for name in hidden_names {
                scopes[index].widen_to(outer(name));
            }
            let (scope, parent) = (scopes[index], row.parent.0 as usize);
            if index > 0 && scope.count > 0 {
                scopes[parent].include(scope);
                children[parent].push(index);
            }
        }
        Self {
            rows,
            scopes,
            children,
            counts,
        }
    }

    fn by_parameters(&self, index: usize, parent: &str) -> Option<String> {
        let Scope { mut prefix, count } = self.scopes[index];
        let is_own = |prefix: &str| self.counts.get(prefix) == Some(&count);
        let is_below_parent = |prefix: &str| !is_within(parent, prefix);
        if !is_below_parent(prefix) {
            return None;
        }
        if !is_own(prefix) {
            // Other layers have parameters there too, so the prefix alone does not name this one.
            let row = &self.rows[index];
            let repeats_name = prefix.rsplit('.').next() == Some(&row.name);
            return Some(by_structure(
                if repeats_name { outer(prefix) } else { prefix },
                row,
            ));
        }
        for _ in 0..self.segments_to_leave(index) {
            if is_own(outer(prefix)) && is_below_parent(outer(prefix)) {
                prefix = outer(prefix);
            }
        }
        Some(prefix.to_owned())
    }

    /// How much of the shared prefix belongs to the layers inside: the `dense` of a wrapper around
    /// `intermediate.dense`, or the `layer` of an encoder around `encoder.layer.0` and `.1`.
    fn segments_to_leave(&self, index: usize) -> usize {
        let prefix = self.scopes[index].prefix;
        let is_numbered = |prefix: &str| {
            prefix
                .rsplit('.')
                .next()
                .is_some_and(|last| last.parse::<u64>().is_ok())
        };
        match &*self.children[index] {
            [] => 0,
            &[only] if self.scopes[only].prefix == prefix => {
                1 + usize::from(is_numbered(prefix)).max(self.segments_to_leave(only))
            }
            children => {
                let is_item = |&child: &usize| {
                    let child = self.scopes[child].prefix;
                    outer(child) == prefix && is_numbered(child)
                };
                usize::from(!is_numbered(prefix) && children.iter().all(is_item))
            }
        }
    }
}

/// Whether `path` is `prefix` or lies under it.
fn is_within(path: &str, prefix: &str) -> bool {
    let rest = path.strip_prefix(prefix);
    prefix.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The path without its last segment.
fn outer(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(outer, _)| outer)
}

fn join(parent: &str, name: &str) -> String {
    match parent {
        "" => name.to_owned(),
        _ => format!("{parent}.{name}"),
    }
}
