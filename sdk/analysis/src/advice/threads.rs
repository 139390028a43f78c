//! Advises on the number of candle's threads.
//!
//! candle has two pools of that size. rayon's computes products. The other computes functions of each
//! element, and its threads spin while they wait, so they must not outnumber the cores.

use candle_meter_record::{MIN_PARALLEL_PRODUCT, Operator, POOL_THREADS, RAYON_THREADS};

use super::evidence::{Cost, Evidence};
use super::optimizer::parallel_update_kernels;
use super::timed_graph::TimedNode;
use crate::{Advice, cell};

/// What a further thread adds to a kernel's speed, as a share of the first's.
const EFFICIENCY: f64 = 0.5;
/// Convolutions gain little from more than this.
const MAX_SPEEDUP: f64 = 4.0;
/// A product of this many FLOPs takes far longer than waking threads.
const LARGE_PRODUCT: f64 = 1e8;
/// One thread must gain this share of the step, as it loses any gain that the estimate misses.
const MARGIN: f64 = 0.05;
/// Large products must take this share of the step for more threads to be worth a trial.
const PRODUCT_SHARE: f64 = 0.3;
pub(super) const CONVOLUTIONS: [&str; 4] =
    ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"];

/// A number of threads, the reason for it, and what it saves apart from the counting of cores.
struct Choice {
    threads: usize,
    reason: String,
    saving_ms: Option<f64>,
}

pub(super) fn advise(evidence: &Evidence<'_>) -> Option<Advice> {
    let host = &evidence.run.host;
    let usable = host.usable_threads()?;
    let counting_ms = evidence.core_counting_ms();
    let same = Choice {
        threads: host.threads,
        reason: String::new(),
        saving_ms: Some(0.0),
    };
    let Choice {
        threads,
        mut reason,
        saving_ms,
    } = (too_many(evidence, usable))
        .or_else(|| one_is_faster(evidence))
        .or_else(|| too_few(evidence, usable))
        .unwrap_or(same);
    if !host.variables.contains_key(RAYON_THREADS) {
        reason += &format!(
            "candle has not been told a number of threads, so it counts the cores for every product, which takes {} ms a step. ",
            cell::millis(Some(counting_ms)),
        );
    }
    let names = [
        Some(RAYON_THREADS),
        host.variables
            .contains_key(POOL_THREADS)
            .then_some(POOL_THREADS),
    ];
    let settings: Vec<_> = names
        .iter()
        .flatten()
        .map(|name| format!("{name}={threads}"))
        .collect();
    let message = format!("{reason}Run with `{}`.", settings.join(" "));
    Some(Advice {
        environment: names
            .into_iter()
            .flatten()
            .map(|name| (name.to_owned(), threads.to_string()))
            .collect(),
        ..evidence.advice("threads", saving_ms.map(|ms| ms + counting_ms), message)
    })
}

fn too_many(evidence: &Evidence<'_>, usable: usize) -> Option<Choice> {
    let host = &evidence.run.host;
    let threads = host
        .variables
        .get(POOL_THREADS)
        .map_or(host.threads, |&pool| host.threads.max(pool as usize));
    let allowed = host
        .cpu_limit()
        .filter(|allowed| threads as f64 > allowed.ceil())?;
    let in_passes: f64 = evidence
        .nodes()
        .map(|node| node.facts().calls * parallel_kernels(node))
        .sum();
    let kernels = in_passes + parallel_update_kernels(evidence);
    let saving_ms =
        (evidence.runtime.costs.parallel).map(|costs| kernels * costs.elementwise_ns / 1e6);
    Some(Choice {
        threads: usable,
        reason: format!(
            "candle has {threads} threads for {allowed} CPUs, so each large operation waits for threads that are not running. "
        ),
        saving_ms: saving_ms.or((kernels == 0.0).then_some(0.0)),
    })
}

fn one_is_faster(evidence: &Evidence<'_>) -> Option<Choice> {
    let (costs, threads) = (evidence.runtime.costs.parallel?, evidence.run.host.threads);
    let (mut products_ms, mut serial_ms) = (0.0, 0.0);
    for node in evidence.nodes().filter(|&node| is_parallel_product(node)) {
        let (facts, work) = (node.facts(), node.facts().work);
        let cost = Cost {
            bytes: work.forward.bytes + work.backward.bytes,
            ..Cost::default()
        };
        let counting_ms = 3.0 * evidence.runtime.costs.count_cores_ns / 1e6;
        let arithmetic_ms =
            1e3 * (work.forward.flops + work.backward.flops) / costs.serial_flops_per_s;
        products_ms += node.total_ms();
        // Faults and the counting of cores are no cost of the threads.
        serial_ms += facts.calls * (arithmetic_ms + evidence.estimate_ms(cost) + counting_ms)
            + facts.system_share * node.total_ms();
    }
    let divided = evidence
        .nodes()
        .filter(|&node| parallel_kernels(node) > 0.0 && !node.op.is_product());
    let mut divided_ms =
        divided.map(TimedNode::total_ms).sum::<f64>() + evidence.operators_ms(&CONVOLUTIONS);
    if parallel_update_kernels(evidence) > 0.0 {
        divided_ms += evidence
            .summary
            .training
            .breakdown_ms
            .optimizer
            .unwrap_or(0.0);
    }
    let saving_ms = products_ms - serial_ms - divided_ms * (speedup(threads as f64) - 1.0);
    (saving_ms > MARGIN * evidence.step_ms).then(|| Choice {
        threads: 1,
        reason: format!(
            "Products that are too small to gain from {threads} threads take {} ms a step. ",
            cell::millis(Some(products_ms)),
        ),
        saving_ms: Some(saving_ms),
    })
}

/// The ranks of a job may share their machine's cores on purpose.
fn too_few(evidence: &Evidence<'_>, usable: usize) -> Option<Choice> {
    let threads = evidence.run.host.threads;
    let factor = Some(usable as f64 / threads.max(1) as f64)
        .filter(|&factor| factor >= 2.0 && evidence.run.job.ranks == 1)?;
    let convolutions_ms = evidence.operators_ms(&CONVOLUTIONS);
    let is_large = |node: &TimedNode<'_>| {
        node.op == Operator::Matmul
            && node.facts().work.forward.flops / batch(*node) >= LARGE_PRODUCT
    };
    let products_ms: f64 = evidence
        .nodes()
        .filter(is_large)
        .map(TimedNode::total_ms)
        .sum();
    let choice = |what: &str, ms: f64, hedge: &str, saving_ms| Choice {
        threads: usable,
        reason: format!(
            "candle uses {threads} of {usable} cores, and {what} take {} ms a step. {hedge}",
            cell::millis(Some(ms))
        ),
        saving_ms,
    };
    if products_ms > convolutions_ms.max(PRODUCT_SHARE * evidence.step_ms) {
        let hedge = "What more threads gain there depends on the processor, and `candle-meter tune` measures it. ";
        return Some(choice("large products", products_ms, hedge, None));
    }
    let saving_ms = convolutions_ms * (1.0 - 1.0 / speedup(factor));
    (saving_ms > MARGIN * evidence.step_ms)
        .then(|| choice("convolutions", convolutions_ms, "", Some(saving_ms)))
}

/// That of a divided kernel with so many times the threads.
fn speedup(factor: f64) -> f64 {
    (1.0 + EFFICIENCY * (factor - 1.0)).min(MAX_SPEEDUP)
}

fn parallel_kernels(node: TimedNode<'_>) -> f64 {
    let work = node.facts().work;
    f64::from(work.forward.parallel_kernels) + f64::from(work.backward.parallel_kernels)
}

/// How many matrices a batched product has. candle multiplies one after another.
fn batch(node: TimedNode<'_>) -> f64 {
    node.dims
        .iter()
        .rev()
        .skip(2)
        .map(|&size| size as f64)
        .product()
}

pub(super) fn is_parallel_product(node: TimedNode<'_>) -> bool {
    node.op == Operator::Matmul
        && node.facts().work.forward.flops / batch(node) >= 2.0 * MIN_PARALLEL_PRODUCT as f64
}
