//! Finds where a module is called again with no other in between, as a recurrent cell or a shared
//! block is. It starts over with its first variable, and each call uses all of them.

use candle_meter_record::Operator;
use rustc_hash::{FxHashMap, FxHashSet};

use super::modules::Scope;
use super::pass::Pass;

/// A call that directly follows another of the same module. All are positions in the pass.
pub(super) struct Repeat {
    pub(super) module: usize,
    /// The last use of a variable in the call before.
    pub(super) previous_use: usize,
    /// Its first node.
    pub(super) start: usize,
    pub(super) last_use: usize,
}

struct Use {
    position: usize,
    variable: usize,
    module: usize,
}

/// A pass, with the module of each node that is sure to be in one.
struct Assigned<'a> {
    pass: Pass<'a>,
    scope: Scope<'a>,
    modules: &'a [Option<usize>],
}

pub(super) fn find(pass: Pass<'_>, scope: Scope<'_>, modules: &[Option<usize>]) -> Vec<Repeat> {
    let assigned = &Assigned {
        pass,
        scope,
        modules,
    };
    let used = |(position, module): (usize, &Option<usize>)| {
        let variable = pass.variables(position).next()?;
        (!uses_later_slice(pass, position)).then_some(Use {
            position,
            variable,
            module: (*module)?,
        })
    };
    let modules = assigned.modules.iter().enumerate();
    let (uses, mut repeats): (Vec<_>, _) = (modules.filter_map(used).collect(), Vec::new());
    find_among(assigned, &uses, &mut repeats);
    repeats
}

/// Finds the repeats of the innermost module that has all the `uses`, and then of those inside it.
fn find_among(assigned: &Assigned<'_>, uses: &[Use], repeats: &mut Vec<Repeat>) {
    let common = |a, b| assigned.scope.common(a, b);
    let modules = uses.iter().map(|used| used.module);
    let Some(module) = modules.reduce(common).filter(|_| uses.len() > 1) else {
        return;
    };
    let mut previous_use = None;
    for call in calls(uses) {
        let last_use = call[call.len() - 1].position;
        if let Some(previous_use) = previous_use.replace(last_use)
            && module != assigned.scope.base
        {
            repeats.push(Repeat {
                module,
                previous_use,
                start: first_node(assigned, previous_use, &call[0]),
                last_use,
            });
        }
        for inner in call.chunk_by(|a, b| common(a.module, b.module) != module) {
            find_among(assigned, inner, repeats);
        }
    }
}

/// None of the calls is empty, if there are any `uses`.
fn calls(uses: &[Use]) -> Vec<&[Use]> {
    let last_uses: FxHashMap<_, usize> = uses.iter().map(|used| used.variable).zip(0..).collect();
    let latest_start = last_uses.values().copied().min().unwrap_or(0);
    let (mut calls, mut start, mut seen) = (Vec::new(), 0, FxHashSet::default());
    for (index, used) in uses.iter().enumerate().take(latest_start + 1) {
        if used.variable == uses[0].variable && seen.len() == last_uses.len() {
            calls.push(&uses[start..index]);
            start = index;
            seen.clear();
        }
        seen.insert(used.variable);
    }
    calls.push(&uses[start..]);
    calls
}

/// The first node of the layer that has the `first` use, after the last of the layer before.
fn first_node(assigned: &Assigned<'_>, previous_use: usize, first: &Use) -> usize {
    let (modules, pass) = (&assigned.modules, assigned.pass);
    let ends_previous = |&position: &usize| {
        modules[position] == modules[previous_use]
            && pass.graph.nodes[pass.nodes[position]].variable.is_none()
    };
    let mut between = (previous_use..first.position).skip_while(ends_previous);
    (between.find(|&position| modules[position] == Some(first.module))).unwrap_or(first.position)
}

/// A grouped convolution uses its weight one slice at a time, all in one call.
fn uses_later_slice(pass: Pass<'_>, position: usize) -> bool {
    let graph = pass.graph;
    let weights = pass.inputs(position).iter();
    weights
        .filter(|&&input| graph.nodes[input].variable.is_some())
        .flat_map(|&weight| graph.with_sole_inputs(weight))
        .any(|view| matches!(graph.nodes[view].op, Operator::Narrow { start: 1.., .. }))
}
