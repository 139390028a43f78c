//! Sorting and sorted maps that are cheap to compile.
//!
//! Every use of `slice::sort_by` and every `BTreeMap` type instantiates thousands of lines of
//! generic code, which each user's release build then optimises. These functions avoid that.

use std::cmp::Ordering;

/// A stable sort, like `slice::sort_by`. All callers share one instance of the algorithm.
pub fn by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let swaps = sorting_swaps(items.len(), &|a, b| compare(&items[a], &items[b]));
    for (index, other) in swaps.into_iter().enumerate() {
        items.swap(index, other);
    }
}

/// For each index in turn, the index to swap it with.
fn sorting_swaps(length: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut sources: Vec<_> = (0..length).collect();
    sources.sort_by(|&a, &b| compare(a, b));
    for index in 0..length {
        // An item that started before `index` has been swapped away since, so follow it.
        while sources[index] < index {
            sources[index] = sources[sources[index]];
        }
    }
    sources
}

/// The value for `key` in a small map that is sorted by key. Inserts a default if there is none.
pub fn entry<K: Ord, V: Default>(map: &mut Vec<(K, V)>, key: K) -> &mut V {
    let index = map.partition_point(|(known, _)| *known < key);
    if map.get(index).is_none_or(|(known, _)| *known != key) {
        map.insert(index, (key, V::default()));
    }
    &mut map[index].1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_the_standard_stable_sort() {
        for length in 0..100 {
            let mut items: Vec<_> = (0..length)
                .map(|index| (index * 7919 % 13, index))
                .collect();
            let mut expected = items.clone();
            expected.sort_by_key(|item| item.0);
            by(&mut items, |a, b| a.0.cmp(&b.0));
            assert_eq!(items, expected);
        }
    }

    #[test]
    fn entries_stay_sorted_and_unique() {
        let mut counts = Vec::<(char, u32)>::new();
        for letter in "banana".chars() {
            *entry(&mut counts, letter) += 1;
        }
        assert_eq!(counts, [('a', 3), ('b', 1), ('n', 2)]);
    }
}
