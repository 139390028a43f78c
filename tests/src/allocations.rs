//! What the [counting allocator](crate::capped::Counting) can tell of one thread: the tensors that
//! it frees, and how deep its stack goes.

use std::alloc::Layout;
use std::cell::Cell;

use candle_core::{DType, Device, Tensor};

thread_local! {
    /// The layout of the last block that was freed.
    static LAST_FREED: Cell<Layout> = const { Cell::new(Layout::new::<()>()) };
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
    /// The lowest address on the stack from which the allocator was called.
    static LOWEST: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Some tensors that each have a storage of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tensors {
    /// How many there are.
    pub count: usize,
    /// The size of their buffers.
    pub bytes: usize,
}

#[derive(Clone, Copy)]
enum Watch {
    /// For the block that is freed after a buffer of this size.
    Learning(usize),
    /// For blocks of this layout, each of which ends a tensor.
    Counting(Layout, Tensors),
}

pub(crate) fn note_allocation() {
    LOWEST.set(LOWEST.get().min(stack_address()));
}

pub(crate) fn note_free(layout: Layout) {
    note_allocation();
    let before = LAST_FREED.replace(layout).size();
    match WATCH.get() {
        Some(Watch::Learning(size)) if before == size => {
            WATCH.set(Some(Watch::Counting(layout, Tensors::default())));
        }
        Some(Watch::Counting(storage, mut freed)) if layout == storage => {
            freed.count += 1;
            freed.bytes += before;
            WATCH.set(Some(Watch::Counting(storage, freed)));
        }
        _ => {}
    }
}

/// The tensors on the CPU that `work` frees on this thread. None of them may be empty.
///
/// A tensor's buffer is owned by an `Arc` of candle's `Storage`, whose own block is freed right
/// after it. That tells it from a shape, and from a kernel's scratch buffer, which has no such owner.
pub fn tensors_freed_in(work: impl FnOnce()) -> Tensors {
    const ODD_SIZE: usize = 12_347;
    let sample = Tensor::zeros(ODD_SIZE, DType::U8, &Device::Cpu);
    WATCH.set(Some(Watch::Learning(ODD_SIZE)));
    drop(sample);
    work();
    match WATCH.take() {
        Some(Watch::Counting(_, freed)) => freed,
        _ => panic!("the program's allocator is not the counting one"),
    }
}

/// The most stack that `work` is using when it allocates or frees. A recursive walk of a graph
/// allocates at its first leaf, and a recursive drop frees there.
pub fn stack_bytes_in(work: impl FnOnce()) -> usize {
    let start = stack_address();
    LOWEST.set(start);
    work();
    start - LOWEST.get()
}

#[inline(never)]
fn stack_address() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}
