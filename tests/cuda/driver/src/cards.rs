//! The machine's two cards, and what a process sees of them.

const CARDS: u8 = 2;

pub(crate) fn uuid(card: u8) -> [u8; 16] {
    std::array::from_fn(|byte| if byte < 15 { 0xa0 + byte as u8 } else { card })
}

/// The cards by their ordinal. `CUDA_VISIBLE_DEVICES` lists indices or UUIDs, and an invalid entry
/// hides all after it (CUDA C++ Programming Guide, "CUDA Environment Variables").
pub(crate) fn visible() -> Vec<u8> {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        return (0..CARDS).collect();
    };
    let find = |entry: &str| {
        let spelt = |card| format!("GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadae{card:02x}");
        (0..CARDS).find(|&card| entry == card.to_string() || entry == spelt(card))
    };
    list.split(',').map_while(find).collect()
}

/// A `CUdevice_attribute` of a card that no table has, or of an eighth of it. A MIG slice is a device
/// of its own, with its share of the multiprocessors, the cache and the memory (MIG User Guide).
pub(crate) fn attribute(attribute: u32, is_slice: bool, has_pools: bool) -> i32 {
    let share = if is_slice { 8 } else { 1 };
    match attribute {
        13 => 1_500_000,          // CLOCK_RATE
        16 => 96 / share,         // MULTIPROCESSOR_COUNT
        36 => 2_000_000,          // MEMORY_CLOCK_RATE
        37 => 4096 / share,       // GLOBAL_MEMORY_BUS_WIDTH
        38 => (32 << 20) / share, // L2_CACHE_SIZE
        75 => 9,                  // COMPUTE_CAPABILITY_MAJOR
        76 => 0,                  // COMPUTE_CAPABILITY_MINOR
        115 => has_pools.into(),  // MEMORY_POOLS_SUPPORTED
        _ => 1,
    }
}
