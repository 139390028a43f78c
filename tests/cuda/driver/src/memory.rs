//! The device's memory, and the pool that `cuMemAllocAsync` takes it from.

use std::collections::HashMap;
use std::time::Duration;

use crate::device::{Failure, INVALID_VALUE, OUT_OF_MEMORY};

pub(crate) const CAPACITY: u64 = 80 << 30;
const PAGE: u64 = 2 << 20;
const MAPPING_A_PAGE: Duration = Duration::from_micros(10);

// Of `CUmemPool_attribute`.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_MEM_HIGH: u32 = 6;
const USED_MEM_CURRENT: u32 = 7;
const USED_MEM_HIGH: u32 = 8;

pub(crate) struct Memory {
    pub(crate) capacity: u64,
    pub(crate) has_pools: bool,
    pub(crate) release_threshold: u64,
    /// How many pages have been mapped, counting each time.
    pub(crate) mappings: u64,
    allocations: HashMap<usize, u64>,
    used: u64,
    used_peak: u64,
    reserved: u64,
    reserved_peak: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            capacity: CAPACITY,
            has_pools: true,
            release_threshold: 0,
            mappings: 0,
            allocations: HashMap::new(),
            used: 0,
            used_peak: 0,
            reserved: 0,
            reserved_peak: 0,
        }
    }
}

impl Memory {
    /// Returns how long the host waits for what the pool lacked to be mapped.
    pub(crate) fn allocate(&mut self, pointer: usize, bytes: u64) -> Result<Duration, Failure> {
        if self.used + bytes > self.capacity {
            return Err(OUT_OF_MEMORY);
        }
        self.allocations.insert(pointer, bytes);
        self.used += bytes;
        let pages = self.used.saturating_sub(self.reserved).div_ceil(PAGE);
        self.reserved += pages * PAGE;
        self.mappings += pages;
        self.used_peak = self.used_peak.max(self.used);
        self.reserved_peak = self.reserved_peak.max(self.reserved);
        Ok(MAPPING_A_PAGE * pages as u32)
    }

    pub(crate) fn free(&mut self, pointer: usize) -> Result<(), Failure> {
        self.used -= self.allocations.remove(&pointer).ok_or(INVALID_VALUE)?;
        Ok(())
    }

    /// Every synchronisation gives back what is above the threshold (`cuda.h`, `cuMemPoolSetAttribute`).
    pub(crate) fn release(&mut self) {
        let kept = self.used.next_multiple_of(PAGE).max(self.release_threshold);
        self.reserved = self.reserved.min(kept);
    }

    pub(crate) fn attribute(&mut self, attribute: u32) -> Result<&mut u64, Failure> {
        match attribute {
            RELEASE_THRESHOLD => Ok(&mut self.release_threshold),
            RESERVED_MEM_HIGH => Ok(&mut self.reserved_peak),
            USED_MEM_CURRENT => Ok(&mut self.used),
            USED_MEM_HIGH => Ok(&mut self.used_peak),
            _ => Err(INVALID_VALUE),
        }
    }
}
