//! Why some parameters got no gradient.
//!
//! Nothing of the graph beyond its ends can be seen, and a `detach` leaves the same end as an
//! operation with no backward pass. So this weighs what can be seen: the optimizers' variables, the
//! layers that left nothing in the graph, the names of parameters, and the order in which they were
//! made, which is nearly always that of the forward pass.

mod ends;
mod message;
mod names;
mod operation;

use candle_meter_record::{Finding, Gradients};
use rustc_hash::{FxHashMap, FxHashSet};

use self::ends::Ends;
use self::operation::Operation;
use crate::capture::{CallId, Census, Parameter, Trace};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Trained,
    Lost,
    Frozen,
    Unused,
}

/// The model's parameters, in the order in which they were made.
struct Model<'a> {
    parameters: Vec<(&'a Parameter, Fate)>,
    /// Whether the optimizers were given those that are not frozen, so that they are meant to train.
    intent_is_known: bool,
    /// The modules that are layer norms or RMS norms, by the look of them.
    norms: FxHashSet<&'a str>,
    /// Whether some that should train were taken to be detached, which is a guess.
    has_doubt: bool,
    /// The operations that the parameters' names alone point to, each with one of those names.
    suspects: Vec<(Operation, &'a str)>,
}

/// `path` gives the layer of a call. Returns nothing if no variable is known.
pub(super) fn examine<'a>(
    trace: &Trace,
    census: &Census,
    path: impl Fn(CallId) -> Option<&'a str>,
) -> Option<(Gradients, Option<Finding>)> {
    let mut model = Model::new(census)?;
    let ends = Ends::new(trace, census, &model);
    model.blame_norms(&ends);
    model.blame_attention();
    model.blame_upstream(&ends);

    let gradients = model.tally();
    let finding = (gradients.lost > 0).then(|| message::write(&model, &ends, path));
    let finding = finding.or_else(|| model.has_doubt.then(|| message::doubt(&model)));
    Some((gradients, finding))
}

impl<'a> Model<'a> {
    /// Every parameter that lacks a gradient starts as frozen or unused.
    fn new(census: &'a Census) -> Option<Self> {
        let optimized = census.optimized.iter().flatten();
        // An optimizer whose turn has not come, as a GAN's generator's, has nothing to train yet.
        let active = census
            .stepped
            .as_ref()
            .or(census.optimized.as_ref())
            .into_iter()
            .flatten();
        let is_optimized: FxHashSet<_> = active.map(|it| it.ordinal).collect();
        let mut all: Vec<_> = census.mapped.iter().chain(optimized).collect();
        all.sort_by_key(|it| (it.ordinal, it.name.is_empty(), &it.name));
        all.dedup_by_key(|it| it.ordinal);
        let norms = names::norms(&all);
        all.retain(|it| !names::is_statistic(&it.name));
        let fate = |it: &Parameter| {
            if census.optimized.is_some() && !is_optimized.contains(&it.ordinal) {
                Fate::Frozen
            } else if census.gradients.contains_key(&it.ordinal) {
                Fate::Trained
            } else {
                Fate::Unused
            }
        };
        (!all.is_empty()).then(|| Self {
            parameters: all.into_iter().map(|it| (it, fate(it))).collect(),
            intent_is_known: census.optimized.is_some(),
            norms,
            has_doubt: false,
            suspects: Vec::new(),
        })
    }

    fn with(&self, fate: Fate) -> impl DoubleEndedIterator<Item = &'a Parameter> {
        let chosen = self.parameters.iter().filter(move |it| it.1 == fate);
        chosen.map(|it| it.0)
    }

    fn change_unused(&mut self, to: Fate, chosen: impl Fn(&Parameter) -> bool) {
        for (parameter, fate) in &mut self.parameters {
            if *fate == Fate::Unused && chosen(parameter) {
                *fate = to;
            }
        }
    }

    /// A fused norm loses its own weights, and whatever came before it and has no way around it.
    fn blame_norms(&mut self, ends: &Ends<'_>) {
        let is_norm = |it: &&Parameter| self.norms.contains(names::module(&it.name));
        let Some(last) = self.with(Fate::Unused).rfind(is_norm) else {
            return;
        };
        let is_seen = ends.fused.iter().any(|(_, operation)| operation.is_norm());
        let norms_train = ends.has_slow_norm || self.with(Fate::Trained).any(|it| is_norm(&it));
        let nothing_trains = self.with(Fate::Trained).next().is_none();
        if is_seen || (!norms_train && (nothing_trains || ends.has_width(last.dims[0]))) {
            self.change_unused(Fate::Lost, |it| it.ordinal <= last.ordinal);
            let module = names::module(&last.name);
            let own = self
                .with(Fate::Lost)
                .filter(|it| names::module(&it.name) == module);
            let has_bias = own.count() > 1;
            let norm = if has_bias {
                Operation::LayerNorm
            } else {
                Operation::RmsNorm
            };
            self.suspects.push((norm, module));
        }
    }

    /// With a fused softmax or rotation, attention trains its values but not its queries, and a
    /// mixture its experts but not its router.
    fn blame_attention(&mut self) {
        let attention = |it: &'a Parameter| names::module(names::module(&it.name));
        let trains: FxHashSet<_> = self.with(Fate::Trained).map(attention).collect();
        let lacking = self.with(Fate::Unused).chain(self.with(Fate::Lost));
        let queries = lacking.filter(|it| names::feeds_a_softmax(&it.name));
        let cut: Vec<_> = queries
            .map(attention)
            .filter(|it| trains.contains(it))
            .collect();
        self.suspects
            .extend(cut.last().map(|&module| (Operation::Softmax, module)));
        let cut: FxHashSet<_> = cut.into_iter().collect();
        self.change_unused(Fate::Lost, |it| {
            cut.contains(names::module(names::module(&it.name)))
        });
    }

    /// What is left from before the first parameter that trains was cut off inside a layer, or else
    /// detached by the program. Unless the graph ends at what looks like its result, it never ran.
    fn blame_upstream(&mut self, ends: &Ends<'_>) {
        let Some(first) = self.with(Fate::Trained).next().map(|it| it.ordinal) else {
            return self.change_unused(Fate::Lost, |_| true);
        };
        let upstream: Vec<_> = self
            .with(Fate::Unused)
            .filter(|it| it.ordinal < first)
            .collect();
        let widths: FxHashSet<_> = upstream.iter().filter_map(|it| names::width(it)).collect();
        let mut fitting = ends.fitting(&widths).peekable();
        if fitting.peek().is_some() {
            let is_cut = !ends.fused.is_empty()
                || upstream.iter().any(|it| names::is_adapter(&it.name))
                || (self.intent_is_known && fitting.any(|end| end.is_a_layers_result));
            self.has_doubt = !is_cut && self.intent_is_known;
            let fate = if is_cut { Fate::Lost } else { Fate::Frozen };
            self.change_unused(fate, |it| it.ordinal < first);
        }
    }

    fn elements(&self, fate: Fate) -> u64 {
        self.with(fate).map(Parameter::elements).sum()
    }

    /// The first few of the shortest prefixes under which all parameters have this fate.
    fn prefixes(&self, fate: Fate) -> Vec<String> {
        const MOST: usize = 3;
        let mut is_mixed = FxHashMap::<&str, bool>::default();
        for (parameter, own) in &self.parameters {
            for prefix in names::prefixes(&parameter.name) {
                *is_mixed.entry(prefix).or_default() |= *own != fate;
            }
        }
        let named = self.with(fate).filter(|it| !it.name.is_empty());
        let mut seen = FxHashSet::default();
        let prefixes = named.filter_map(|it| names::prefixes(&it.name).find(|it| !is_mixed[it]));
        let distinct = prefixes.filter(|prefix| seen.insert(*prefix));
        distinct.take(MOST).map(String::from).collect()
    }

    fn tally(&self) -> Gradients {
        let mut gradients = Gradients::default();
        gradients.trained = self.elements(Fate::Trained);
        gradients.lost = self.elements(Fate::Lost);
        gradients.frozen = self.elements(Fate::Frozen);
        gradients.unused = self.elements(Fate::Unused);
        gradients.frozen_names = self.prefixes(Fate::Frozen);
        gradients.unused_names = self.prefixes(Fate::Unused);
        gradients
    }
}
