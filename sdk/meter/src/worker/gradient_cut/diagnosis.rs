//! Gives each parameter a [`GradientStatus`], by one rule for each common cause of a cut.

use candle_meter_record::{Gradients, sort};
use rustc_hash::{FxHashMap, FxHashSet};

use super::boundary::GraphBoundary;
use super::fused_op::FusedOp;
use super::names;
use crate::capture::GradientCoverage;
use crate::graph::Parameter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GradientStatus {
    /// It got a gradient.
    Trained,
    /// It lies behind an operation that has no backward pass.
    Lost,
    /// No optimizer has it, or the program detached its result.
    Frozen,
    /// The loss does not depend on it.
    Unused,
}

pub(super) struct Diagnosis<'a> {
    /// The model's parameters, in the order in which they were created.
    parameters: Vec<(&'a Parameter, GradientStatus)>,
    /// Whether the optimizers' variables are known. They show which parameters are meant to train.
    pub(super) intent_is_known: bool,
    /// The modules that look like layer norms or RMS norms.
    norms: FxHashSet<&'a str>,
    /// Whether some of an optimizer's parameters were guessed to be detached on purpose.
    pub(super) is_uncertain: bool,
    /// The fused operations that the parameters' names suggest, each with the module that does.
    pub(super) suspects: Vec<(FusedOp, &'a str)>,
}

impl<'a> Diagnosis<'a> {
    /// Every parameter that lacks a gradient starts as frozen or unused.
    pub(super) fn new(coverage: &'a GradientCoverage) -> Option<Self> {
        // An optimizer that has not stepped yet, as a GAN's generator's, has nothing to train yet.
        let active = coverage.stepped.as_ref().or(coverage.optimized.as_ref());
        let active = active.into_iter().flatten();
        let active_ids: FxHashSet<_> = active.map(|param| param.tensor_id).collect();
        let optimized = coverage.optimized.iter().flatten();
        let mut all: Vec<_> = coverage.mapped.iter().chain(optimized).collect();
        sort::by(&mut all, |a, b| {
            (a.tensor_id, a.name.is_empty(), &a.name).cmp(&(
                b.tensor_id,
                b.name.is_empty(),
                &b.name,
            ))
        });
        all.dedup_by_key(|param| param.tensor_id);
        let norms = names::norms(&all);
        all.retain(|param| !names::is_statistic(&param.name));
        let status = |param: &Parameter| {
            if coverage.optimized.is_some() && !active_ids.contains(&param.tensor_id) {
                GradientStatus::Frozen
            } else if coverage.gradients.contains_key(&param.tensor_id) {
                GradientStatus::Trained
            } else {
                GradientStatus::Unused
            }
        };
        (!all.is_empty()).then(|| Self {
            parameters: all.iter().map(|&param| (param, status(param))).collect(),
            intent_is_known: coverage.optimized.is_some(),
            norms,
            is_uncertain: false,
            suspects: Vec::new(),
        })
    }

    pub(super) fn tensor_ids(&self) -> FxHashSet<usize> {
        let parameters = self.parameters.iter();
        parameters.map(|(param, _)| param.tensor_id).collect()
    }

    /// The parameters that have this status.
    pub(super) fn with(
        &self,
        status: GradientStatus,
    ) -> impl DoubleEndedIterator<Item = &'a Parameter> {
        let parameters = self.parameters.iter();
        parameters.filter_map(move |&(param, own)| (own == status).then_some(param))
    }

    fn change_unused(&mut self, to: GradientStatus, is_chosen: impl Fn(&Parameter) -> bool) {
        for (param, status) in &mut self.parameters {
            if *status == GradientStatus::Unused && is_chosen(param) {
                *status = to;
            }
        }
    }

    /// A fused norm cuts off its own weights, and all before it that have no path around it.
    pub(super) fn check_norms(&mut self, boundary: &GraphBoundary<'_>) {
        let is_norm = |param: &Parameter| self.norms.contains(names::module(&param.name));
        let Some(last) = self
            .with(GradientStatus::Unused)
            .rfind(|last| is_norm(last))
        else {
            return;
        };
        let saw_fused_norm = boundary.fused.iter().any(|(_, op)| op.is_norm());
        let norms_train = boundary.has_slow_norm || self.with(GradientStatus::Trained).any(is_norm);
        let nothing_trains = self.with(GradientStatus::Trained).next().is_none();
        if saw_fused_norm || (!norms_train && (nothing_trains || boundary.has_width(last.dims[0])))
        {
            self.change_unused(GradientStatus::Lost, |param| {
                param.tensor_id <= last.tensor_id
            });
            let module = names::module(&last.name);
            let is_own = |param: &&Parameter| names::module(&param.name) == module;
            let has_bias = self.with(GradientStatus::Lost).filter(is_own).count() > 1;
            let norm = match has_bias {
                true => FusedOp::LayerNorm,
                false => FusedOp::RmsNorm,
            };
            self.suspects.push((norm, module));
        }
    }

    /// With a fused softmax or rotary embedding, attention trains its values but not its queries,
    /// and a mixture of experts trains its experts but not its router.
    pub(super) fn check_attention(&mut self) {
        fn attention(param: &Parameter) -> &str {
            names::module(names::module(&param.name))
        }
        let trained: FxHashSet<_> = self.with(GradientStatus::Trained).map(attention).collect();
        let cut: Vec<_> = self
            .with(GradientStatus::Unused)
            .chain(self.with(GradientStatus::Lost))
            .filter(|param| names::feeds_a_softmax(&param.name))
            .map(attention)
            .filter(|module| trained.contains(module))
            .collect();
        if let Some(module) = cut.last() {
            self.suspects.push((FusedOp::Softmax, module));
        }
        let cut: FxHashSet<_> = cut.into_iter().collect();
        self.change_unused(GradientStatus::Lost, |param| cut.contains(attention(param)));
    }

    /// Looks at the unused parameters before the first that trains. If the graph ends at what looks
    /// like their result, they were cut off inside a layer or detached by the program. Otherwise
    /// they never ran.
    pub(super) fn check_upstream(&mut self, boundary: &GraphBoundary<'_>) {
        let Some(first) = self.with(GradientStatus::Trained).next() else {
            return self.change_unused(GradientStatus::Lost, |_| true);
        };
        let is_upstream = |param: &Parameter| param.tensor_id < first.tensor_id;
        let unused = self.with(GradientStatus::Unused);
        let upstream: Vec<_> = unused.filter(|param| is_upstream(param)).collect();
        let widths: FxHashSet<_> = upstream.iter().copied().filter_map(names::width).collect();
        let mut constants = boundary.with_widths(&widths).peekable();
        if constants.peek().is_some() {
            let is_cut = !boundary.fused.is_empty()
                || upstream.iter().any(|param| names::is_adapter(&param.name))
                || (self.intent_is_known && constants.any(|constant| constant.is_layer_output));
            self.is_uncertain = !is_cut && self.intent_is_known;
            let status = match is_cut {
                true => GradientStatus::Lost,
                false => GradientStatus::Frozen,
            };
            self.change_unused(status, is_upstream);
        }
    }

    pub(super) fn elements(&self, status: GradientStatus) -> u64 {
        self.with(status).map(Parameter::elements).sum()
    }

    /// The first few of the shortest prefixes under which all parameters have this status.
    pub(super) fn prefixes(&self, status: GradientStatus) -> Vec<String> {
        const MAX_PREFIXES: usize = 3;
        let mut is_mixed = FxHashMap::<&str, bool>::default();
        for (param, own) in &self.parameters {
            for prefix in names::prefixes(&param.name) {
                *is_mixed.entry(prefix).or_default() |= *own != status;
            }
        }
        let mut seen = FxHashSet::default();
        self.with(status)
            .filter(|param| !param.name.is_empty())
            .filter_map(|param| names::prefixes(&param.name).find(|prefix| !is_mixed[prefix]))
            .filter(|prefix| seen.insert(*prefix))
            .take(MAX_PREFIXES)
            .map(String::from)
            .collect()
    }

    pub(super) fn totals(&self) -> Gradients {
        let mut gradients = Gradients::default();
        gradients.trained = self.elements(GradientStatus::Trained);
        gradients.lost = self.elements(GradientStatus::Lost);
        gradients.frozen = self.elements(GradientStatus::Frozen);
        gradients.unused = self.elements(GradientStatus::Unused);
        gradients.frozen_names = self.prefixes(GradientStatus::Frozen);
        gradients.unused_names = self.prefixes(GradientStatus::Unused);
        gradients
    }
}
