//! The settings that need no rebuild.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_analysis::allocator_variables;
use candle_meter_record::{POOL_THREADS, RAYON_THREADS, Run};

/// Variables and their values.
pub type Environment = BTreeMap<String, String>;

/// One thread, all that can have a core, a half and a quarter of those, and all for products alone.
pub(super) fn threads(run: &Run) -> Vec<Environment> {
    let usable = run.host.usable_threads().unwrap_or(1);
    let counts = BTreeSet::from([1, usable / 4, usable / 2, usable].map(|count| count.max(1)));
    let pool_is_set = run.host.variables.contains_key(POOL_THREADS);
    let each = counts
        .into_iter()
        .map(|count| (count, pool_is_set.then_some(count)));
    let all = each
        .chain((usable > 1).then_some((usable, Some(1))))
        .map(|(rayon, pool)| {
            let values = [(RAYON_THREADS, Some(rayon)), (POOL_THREADS, pool)].into_iter();
            values
                .filter_map(|(name, count)| Some((name.to_owned(), count?.to_string())))
                .collect()
        });
    all.filter(|own| is_new(own, run)).collect()
}

/// glibc's usual two variables, and those with the two for large tensors and for other threads.
pub(super) fn allocators(run: &Run) -> Vec<Environment> {
    let is_glibc = run.host.os == "linux" && run.build.allocator.as_deref() != Some("custom");
    let all = [false, true].map(|all| allocator_variables(all, all));
    all.into_iter()
        .filter(|own| is_glibc && is_new(own, run))
        .collect()
}

fn is_new(environment: &Environment, run: &Run) -> bool {
    let current = |name| run.host.variables.get(name).map(u64::to_string);
    environment
        .iter()
        .any(|(name, value)| current(name).as_ref() != Some(value))
}
