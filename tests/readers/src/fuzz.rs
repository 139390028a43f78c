//! libFuzzer's entry, for the reader that the variable `READER` names. `tests/readers/fuzz` runs it.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use readers::{READERS, Reader, damage};

static READER: LazyLock<&Reader> = LazyLock::new(|| {
    let name = std::env::var("READER").unwrap_or_default();
    let named = READERS.iter().find(|reader| reader.name == name);
    let reader = named.expect("READER names a reader");
    // libFuzzer reads this folder once the program has started.
    for seed in reader.seeds() {
        let name = seed.file_name().unwrap_or_default();
        std::fs::copy(&seed, std::path::Path::new("corpus").join(name)).expect("there is a corpus");
    }
    reader
});

fuzz_target!(init: { LazyLock::force(&READER); }, |bytes: &[u8]| drop(READER.read(bytes)));

fuzz_mutator!(|room: &mut [u8], size: usize, most: usize, seed: u32| {
    if seed.is_multiple_of(3) {
        return fuzzer_mutate(room, size, most);
    }
    let mut bytes = room[..size].to_vec();
    damage(&mut bytes, &mut fastrand::Rng::with_seed(seed.into()));
    bytes.truncate(most);
    room[..bytes.len()].copy_from_slice(&bytes);
    bytes.len()
});
