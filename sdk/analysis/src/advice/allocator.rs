//! Advises on the time that goes on page faults: glibc returns each freed graph to the kernel, which must
//! map and clear those pages again in the next step.

use std::collections::BTreeMap;

use super::evidence::Evidence;
use crate::{Advice, cell};

/// The most that glibc accepts as its threshold before version 2.35.
const MMAP_THRESHOLD: u64 = 32 << 20;
const TRIM_THRESHOLD: u64 = 1 << 40;
/// The size of the heaps of other threads than the first. With less padding, glibc unmaps an empty one.
const THREAD_HEAP: u64 = 64 << 20;
/// Without a graph, evaluation still faults for its largest tensors.
const GRAPH_SHARE_OF_FAULTS: f64 = 0.8;

/// The settings with which glibc keeps the memory that a program frees. See mallopt(3).
pub fn allocator_variables(
    has_large_tensors: bool,
    is_off_main_thread: bool,
) -> BTreeMap<String, String> {
    let all = [
        Some(("MALLOC_TRIM_THRESHOLD_", TRIM_THRESHOLD)),
        Some(("MALLOC_MMAP_THRESHOLD_", MMAP_THRESHOLD)),
        has_large_tensors.then_some(("MALLOC_MMAP_MAX_", 0)),
        is_off_main_thread.then_some(("MALLOC_TOP_PAD_", THREAD_HEAP)),
    ];
    all.into_iter()
        .flatten()
        .map(|(name, value)| (name.to_owned(), value.to_string()))
        .collect()
}

pub(super) fn advise(evidence: &Evidence<'_>) -> Option<Advice> {
    let runtime = &evidence.summary.runtime;
    let has_large_tensors = evidence
        .nodes()
        .any(|node| node.bytes() >= MMAP_THRESHOLD as f64);
    let environment = allocator_variables(has_large_tensors, evidence.runtime.is_off_main_thread);
    let is_set = |(name, value): (&String, &String)| {
        runtime
            .variables
            .get(name)
            .is_some_and(|own| own.to_string() == *value)
    };
    if runtime.allocator.as_deref() != Some("glibc") || environment.iter().all(is_set) {
        return None;
    }
    let saving_ms = evidence.fault_ms?;
    let settings: Vec<_> = environment
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    let message = format!(
        "The training thread has {} page faults and {} ms of system time a step, because glibc gives freed memory \
         back to the kernel. To make it keep that memory, run with `{}`.",
        cell::count(runtime.page_faults),
        cell::millis(runtime.system_ms),
        settings.join(" "),
    );
    Some(Advice {
        environment,
        ..evidence.advice("allocator", Some(saving_ms), message)
    })
}

/// Its saving is a share of training and evaluation together.
pub(super) fn advise_on_evaluation(evidence: &Evidence<'_>) -> Option<Advice> {
    let (evaluation, training) = (evidence.runtime.evaluation, evidence.runtime.training);
    let whole_ms = (evaluation.duration_ns + training.duration_ns).as_millis();
    let share = GRAPH_SHARE_OF_FAULTS * evidence.faults_cost_ms(evaluation, 0.0)? / whole_ms;
    let message = format!(
        "Evaluation takes {} of the time, and builds a graph of {} that no backward pass uses. Evaluate a copy of \
         the model whose weights are `var.as_detached_tensor()`. Those share their memory with the variables, and \
         build no graph. The saving is a share of training and evaluation together.",
        cell::share(evaluation.duration_ns.as_millis(), whole_ms),
        cell::bytes(Some(evidence.runtime.evaluation_graph_bytes)),
    );
    Some(evidence.advice("evaluation-graph", Some(share * evidence.step_ms), message))
}
