//! Gives each parameter a [`GradientStatus`], and picks the signs that explain those that are lost.

use candle_meter_record::{Gradients, LayerId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::evidence::{Constant, Evidence, Sign, Source};
use super::names;
use super::operation::Operation;
use crate::graph::{Parameter, is_statistic};
use crate::worker::model::Model;

/// The tensors that candle-nn's `rms_norm_slow` and `layer_norm_slow` make.
const SLOW_NORM_TENSORS: [usize; 2] = [9, 15];
/// About the fewest and the most tensors that any other layer makes for each of its variables.
const TENSORS_PER_VARIABLE: [usize; 2] = [2, 5];
/// Those that make a batch.
const INPUT_TENSORS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GradientStatus {
    /// It has had a gradient.
    Trained,
    /// It lies behind an operation that has no backward pass.
    Lost,
    /// No optimizer has it, or the program detached its result.
    Frozen,
    /// The loss has not depended on it.
    Unused,
}

pub(super) struct Diagnosis<'a> {
    /// The model's parameters, in the order in which they were created.
    parameters: Vec<(&'a Parameter, GradientStatus)>,
    evidence: &'a Evidence,
    /// The signs of the cuts.
    pub(super) signs: Vec<&'a Sign>,
    /// The operations that only the lost parameters' shapes and names suggest.
    pub(super) guesses: Vec<Operation>,
    /// Where the graph begins after those parameters.
    pub(super) guessed_layer: Option<LayerId>,
    /// Whether an optimizer has parameters that ran and are taken to be detached on purpose.
    pub(super) has_detached: bool,
}

impl<'a> Diagnosis<'a> {
    /// Until the model `is_settled`, only firm evidence counts.
    pub(super) fn new(model: &'a Model, evidence: &'a Evidence, is_settled: bool) -> Self {
        let status = |parameter: &Parameter| match parameter.tensor_id {
            id if !model.is_meant_to_train(id) => GradientStatus::Frozen,
            id if model.is_reached(id) => GradientStatus::Trained,
            _ => GradientStatus::Unused,
        };
        let trainable = model
            .parameters()
            .iter()
            .filter(|parameter| !is_statistic(&parameter.name));
        let mut diagnosis = Self {
            parameters: trainable
                .map(|parameter| (parameter, status(parameter)))
                .collect(),
            evidence,
            signs: (evidence.signs.iter())
                .filter(|sign| matches!(sign.source, Source::Bypassed(_)))
                .collect(),
            guesses: Vec::new(),
            guessed_layer: None,
            has_detached: false,
        };
        diagnosis.check_norms(&names::norms(model.parameters()), is_settled);
        diagnosis.check_signs();
        diagnosis.check_attention(is_settled);
        diagnosis.check_upstream(is_settled);
        if is_settled && !model.has_gradients {
            diagnosis.change_unused(GradientStatus::Lost, |_| true);
        }
        if diagnosis.is_cut() {
            diagnosis.signs.extend(diagnosis.marked());
        }
        diagnosis
    }

    pub(super) fn is_cut(&self) -> bool {
        !self.signs.is_empty() || self.with(GradientStatus::Lost).next().is_some()
    }

    /// The parameters that have this status.
    pub(super) fn with(
        &self,
        status: GradientStatus,
    ) -> impl DoubleEndedIterator<Item = &'a Parameter> + Clone {
        let parameters = self.parameters.iter();
        parameters.filter_map(move |&(parameter, own)| (own == status).then_some(parameter))
    }

    fn marked(&self) -> impl Iterator<Item = &'a Sign> + use<'a> {
        (self.evidence.signs.iter()).filter(|sign| matches!(sign.source, Source::Marked))
    }

    /// Returns whether it changed any.
    fn change_unused(
        &mut self,
        to: GradientStatus,
        is_chosen: impl Fn(&Parameter) -> bool,
    ) -> bool {
        let mut has_changed = false;
        for (parameter, status) in &mut self.parameters {
            if *status == GradientStatus::Unused && is_chosen(parameter) {
                (*status, has_changed) = (to, true);
            }
        }
        has_changed
    }

    /// The last constant that could be the result of a layer of one of these widths.
    fn last_constant(&self, widths: &FxHashSet<usize>) -> Option<&'a Constant> {
        let fits = |constant: &&Constant| {
            constant
                .dims
                .iter()
                .skip(1)
                .any(|size| widths.contains(size))
        };
        self.evidence
            .constants
            .iter()
            .filter(fits)
            .max_by_key(|constant| (constant.is_input, constant.untracked_before))
    }

    /// A fused norm cuts off its own weights, and all before it that have no path around it.
    fn check_norms(&mut self, norms: &FxHashSet<&str>, is_settled: bool) {
        let is_norm = |parameter: &Parameter| norms.contains(names::module(&parameter.name));
        let Some(last) = self
            .with(GradientStatus::Unused)
            .rfind(|last| is_norm(last))
        else {
            return;
        };
        let is_before = |parameter: &Parameter| parameter.tensor_id <= last.tensor_id;
        let before: Vec<_> = self
            .with(GradientStatus::Unused)
            .filter(|own| is_before(own))
            .collect();
        let constant = self.last_constant(&last.dims.iter().copied().collect());
        let is_detached = self.evidence.has_slow_norm
            || constant
                .is_some_and(|constant| could_be_slow(&before, is_norm, constant.untracked_before));
        let has_its_scale = |sign: &&Sign| match &sign.source {
            Source::After(scales) => {
                sign.operation.is_norm() && before.iter().any(|own| scales.contains(&own.tensor_id))
            }
            _ => false,
        };
        let tested = self.evidence.signs.iter().filter(has_its_scale);
        self.signs.extend(tested.filter(|_| !is_detached));

        if !self
            .signs
            .iter()
            .copied()
            .chain(self.marked())
            .any(|sign| sign.operation.is_norm())
        {
            // A layer after the norm would train, so with no other evidence the norm must come last.
            let mut later = self.parameters.iter().skip_while(|(own, _)| is_before(own));
            let is_last = later
                .next()
                .is_none_or(|&(_, status)| status != GradientStatus::Unused);
            let has_run =
                constant.is_some_and(|constant| constant.untracked_before >= before.len());
            // With every other layer before it trained, the norm may just be switched off.
            let is_spare = before.iter().all(|own| is_norm(own))
                && self.with(GradientStatus::Trained).any(is_before);
            if !(is_settled && is_last && has_run)
                || is_spare
                || is_detached
                || self.with(GradientStatus::Trained).any(is_norm)
            {
                return;
            }
            let module = names::module(&last.name);
            self.guesses.push(
                match before
                    .iter()
                    .filter(|own| names::module(&own.name) == module)
                    .count()
                {
                    1 => Operation::RmsNorm,
                    _ => Operation::LayerNorm,
                },
            );
            self.guessed_layer = constant.map(|constant| constant.layer);
        }
        self.change_unused(GradientStatus::Lost, is_before);
    }

    fn check_signs(&mut self) {
        for sign in self
            .evidence
            .signs
            .iter()
            .filter(|sign| !sign.operation.is_norm())
        {
            let (Source::After(ids) | Source::Bypassed(ids)) = &sign.source else {
                continue;
            };
            let is_behind = |parameter: &&Parameter| ids.contains(&parameter.tensor_id);
            let parameters = self.parameters.iter();
            let missing = parameters.filter(|(own, status)| {
                is_behind(own) && matches!(status, GradientStatus::Unused | GradientStatus::Lost)
            });
            let missing: Vec<_> = missing.map(|&(parameter, _)| parameter).collect();
            let modules: FxHashSet<_> =
                missing.iter().map(|own| names::module(&own.name)).collect();
            self.signs.extend(missing.first().and(Some(sign)));
            self.change_unused(GradientStatus::Lost, |own| {
                let module = names::module(&own.name);
                is_behind(&own) || (!module.is_empty() && modules.contains(module))
            });
        }
    }

    /// Attention that trains its values but not its queries has a cut, as has a mixture of experts that
    /// trains its experts but not its router.
    fn check_attention(&mut self, is_settled: bool) {
        fn outer(parameter: &Parameter) -> &str {
            names::module(names::module(&parameter.name))
        }
        let is_known = self
            .signs
            .iter()
            .copied()
            .chain(self.marked())
            .any(|sign| sign.operation.is_in_attention());
        let trained: FxHashSet<_> = self.with(GradientStatus::Trained).map(outer).collect();
        let has_experts = |module: &str| {
            let mut inner = trained.iter().filter_map(|own| own.strip_prefix(module));
            inner.any(|rest| rest.contains("expert") || (rest.is_empty() && !module.is_empty()))
        };
        let guesses = (self.with(GradientStatus::Unused))
            .filter_map(|own| Some((outer(own), Operation::after(&own.name)?)))
            .filter(|&(module, guess)| match guess {
                Operation::Routing => has_experts(module),
                _ => trained.contains(module),
            });
        let cut: FxHashMap<_, _> = guesses.filter(|_| is_known || is_settled).collect();
        self.guesses.extend(
            cut.values()
                .filter(|guess| !(is_known && guess.is_in_attention())),
        );
        // Experts that have yet to be chosen are further down.
        self.change_unused(GradientStatus::Lost, |own| cut.contains_key(outer(own)));
    }

    /// Looks at the unused parameters before the first that trains. If the graph begins at what looks
    /// like their result, they were cut off or detached. Otherwise they never ran.
    fn check_upstream(&mut self, is_settled: bool) {
        let first = self
            .with(GradientStatus::Trained)
            .next()
            .map_or(usize::MAX, |first| first.tensor_id);
        let is_upstream = |parameter: &Parameter| parameter.tensor_id < first;
        let upstream: Vec<_> = self
            .with(GradientStatus::Unused)
            .filter(|own| is_upstream(own))
            .collect();
        let constant =
            self.last_constant(&upstream.iter().copied().filter_map(names::width).collect());
        let dead_result =
            (self.evidence.signs.iter()).rfind(|sign| matches!(sign.source, Source::DeadResult));
        // A bare `matmul` makes only one, which is enough if its result is known to have been cut off.
        let tensors_each = dead_result.map_or(TENSORS_PER_VARIABLE[0], |_| 1);
        let Some(constant) =
            constant.filter(|constant| constant.untracked_before >= tensors_each * upstream.len())
        else {
            return;
        };
        // Nobody adds an adapter in order to freeze it.
        let has_lost_adapters = upstream.iter().any(|own| names::is_adapter(&own.name))
            && !self
                .with(GradientStatus::Trained)
                .any(|own| names::is_adapter(&own.name));
        let is_cut = self.is_cut()
            || (is_settled
                && (self.marked().next().or(dead_result).is_some() || has_lost_adapters));
        self.has_detached = !is_cut;
        if is_cut && !self.is_cut() {
            self.signs
                .extend(dead_result.filter(|_| self.marked().next().is_none()));
            self.guessed_layer = Some(constant.layer);
        }
        self.change_unused(
            if is_cut {
                GradientStatus::Lost
            } else {
                GradientStatus::Frozen
            },
            is_upstream,
        );
    }

    pub(super) fn elements(&self, status: GradientStatus) -> u64 {
        self.with(status).map(Parameter::elements).sum()
    }

    /// The first few of the shortest prefixes under which all parameters have this status.
    pub(super) fn prefixes(&self, status: GradientStatus) -> Vec<String> {
        const MAX_PREFIXES: usize = 3;
        let mut is_mixed = FxHashMap::<&str, bool>::default();
        for (parameter, own) in &self.parameters {
            for prefix in names::prefixes(&parameter.name) {
                *is_mixed.entry(prefix).or_default() |= *own != status;
            }
        }
        let mut seen = FxHashSet::default();
        self.with(status)
            .filter(|parameter| !parameter.name.is_empty())
            .filter_map(|parameter| {
                names::prefixes(&parameter.name).find(|prefix| !is_mixed[prefix])
            })
            .filter(|prefix| seen.insert(*prefix))
            .take(MAX_PREFIXES)
            .map(String::from)
            .collect()
    }

    /// `None` if no variable is known.
    pub(super) fn totals(&self) -> Option<Gradients> {
        self.parameters.first()?;
        let mut gradients = Gradients::default();
        gradients.trained = self.elements(GradientStatus::Trained);
        gradients.lost = self.elements(GradientStatus::Lost);
        gradients.frozen = self.elements(GradientStatus::Frozen);
        gradients.unused = self.elements(GradientStatus::Unused);
        gradients.frozen_names = self.prefixes(GradientStatus::Frozen);
        gradients.unused_names = self.prefixes(GradientStatus::Unused);
        Some(gradients)
    }
}

/// Whether the layers of these `parameters` made as many `tensors` as they would with norms that have a
/// backward pass. That can be told only for plain layers, as attention and the like make many more.
fn could_be_slow(
    parameters: &[&Parameter],
    is_norm: impl Fn(&Parameter) -> bool,
    tensors: usize,
) -> bool {
    let (norms, others): (Vec<&Parameter>, Vec<_>) =
        parameters.iter().partition(|own| is_norm(own));
    let modules = norms.chunk_by(|a, b| names::module(&a.name) == names::module(&b.name));
    let in_norms: usize = modules
        .map(|own| SLOW_NORM_TENSORS[usize::from(own.len() > 1)])
        .sum();
    let [fewest, most] = TENSORS_PER_VARIABLE.map(|each| in_norms + each * others.len());
    (fewest..=most + INPUT_TENSORS).contains(&tensors)
        && others.iter().all(|own| names::is_of_plain_layer(&own.name))
}
