//! The calls of the driver, cuBLAS and cuRAND that candle and the meter make.
//!
//! Handles and device pointers are plain numbers. Under the C calling conventions of Linux a function
//! may leave out trailing parameters that it does not read, and these do.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use crate::cards;
use crate::device::{
    Event, Failure, INVALID_DEVICE, INVALID_HANDLE, INVALID_VALUE, NOT_READY, NOT_SUPPORTED,
    OUT_OF_MEMORY, PER_THREAD_STREAM, THREAD, device, device_with_room, launch, require_context,
    wait_for, wait_until,
};

// In small kernels.
const MATRIX_PRODUCT: f64 = 3.7;
const COPY: f64 = 0.3;
/// The threads that run at once, and what each further wave of them adds to a kernel.
const WAVE: (u64, Duration) = (96 * 2048, Duration::from_micros(2));
/// Each pass of a block's threads over what it reduces.
const REDUCTION_PASS: Duration = Duration::from_nanos(300);
/// What taking its timestamp holds up the stream.
const TIMING_EVENT: Duration = Duration::from_nanos(2500);

/// The handles of functions. A reduction of candle's has the elements of a block as its second argument.
const KERNEL: usize = 1;
const REDUCTION: usize = 2;

/// A pointer through which a call answers.
type Out<'a, T> = &'a mut MaybeUninit<T>;

macro_rules! calls {
    ($($name:ident($($parameter:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type),*) -> i32 {
            #[allow(clippy::too_many_arguments, reason = "the signatures are NVIDIA's")]
            fn call($($parameter: $type),*) -> Result<(), Failure> {
                $body;
                Ok(())
            }
            call($($parameter),*).err().unwrap_or(0)
        }
    )*};
}

calls! {
    cuInit() {}
    cuGetErrorString(_error: i32, text: Out<*const c_char>) { text.write(c"simulated".as_ptr()) }
    cuDeviceGet(card: Out<i32>, ordinal: i32) {
        card.write((*cards::visible().get(ordinal as usize).ok_or(INVALID_DEVICE)?).into())
    }
    cuDeviceGetAttribute(value: Out<i32>, attribute: u32) {
        let device = device();
        value.write(cards::attribute(attribute, device.is_slice, device.memory.has_pools))
    }
    cuDeviceGetName(name: Out<[u8; 26]>) {
        name.write(match device().is_slice {
            true => *b"Simulated GPU MIG 1g.10gb\0",
            false => *b"Simulated GPU\0\0\0\0\0\0\0\0\0\0\0\0\0",
        })
    }
    cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, card: i32) { uuid.write(cards::uuid(card as u8)) }
    cuDeviceTotalMem_v2(bytes: Out<u64>) { bytes.write(device().memory.capacity) }
    cuDevicePrimaryCtxRetain(context: Out<usize>) { context.write(1) }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxGetCurrent(context: Out<usize>) { context.write(THREAD.with(|thread| thread.context.get())) }
    cuCtxSetCurrent(context: usize) { THREAD.with(|thread| thread.context.set(context)) }
    cuCtxSynchronize() { wait_for(2) }
    cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        *mode = THREAD.with(|thread| thread.capture_mode.replace(*mode))
    }

    cuModuleLoadData(module: Out<usize>) { module.write(1) }
    cuModuleGetFunction(function: Out<usize>, _module: usize, name: *const c_char) {
        // SAFETY: the caller gives a C string.
        let is_reduction = unsafe { CStr::from_ptr(name) }.to_bytes().starts_with(b"fast_");
        function.write(if is_reduction { REDUCTION } else { KERNEL })
    }
    cuModuleUnload() {}
    cuLaunchKernel(
        function: usize, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32,
        _shared_bytes: u32, stream: usize, arguments: *const *const u64
    ) {
        let [blocks, threads] = [[x, y, z], [width, height, depth]]
            .map(|sizes| sizes.into_iter().map(u64::from).product::<u64>());
        if blocks * threads == 0 {
            return Err(INVALID_VALUE);
        }
        let passes = match function {
            // SAFETY: the caller points to each of the kernel's arguments.
            REDUCTION => (unsafe { **arguments.add(1) }) / threads,
            _ => 0,
        };
        let waves = blocks * threads / WAVE.0;
        launch(stream, 1.0, WAVE.1 * waves as u32 + REDUCTION_PASS * passes as u32)
    }

    cuStreamSynchronize(stream: usize) { wait_for(stream) }
    cuStreamWaitEvent() {}
    cuStreamIsCapturing(_stream: usize, status: Out<u32>) { status.write(device().capturing.into()) }

    cuMemAllocAsync(pointer: Out<usize>, bytes: u64) { allocate(pointer, bytes)? }
    cuMemFreeAsync(pointer: usize) { device().memory.free(pointer)? }
    cuMemAlloc_v2(pointer: Out<usize>, bytes: u64) {
        // `cuda.h` says so, of this call alone.
        if bytes == 0 {
            return Err(INVALID_VALUE);
        }
        allocate(pointer, bytes)?
    }
    cuMemFree_v2(pointer: usize) { device().memory.free(pointer)? }
    cuMemsetD8Async(_to: usize, _value: u8, bytes: usize, stream: usize) { copy(bytes, stream) }
    cuMemcpyDtoDAsync_v2(_to: usize, _from: usize, bytes: usize, stream: usize) { copy(bytes, stream) }
    cuMemcpyHtoDAsync_v2(_to: usize, _from: usize, bytes: usize, stream: usize) {
        device().uploads += u64::from(bytes > 0);
        copy(bytes, stream)
    }
    cuMemcpyDtoHAsync_v2(to: *mut u8, _from: usize, bytes: usize, stream: usize) {
        // Despite its name, a copy to pageable memory returns only when it is done.
        wait_for(stream);
        // SAFETY: the caller gives a buffer of that size.
        unsafe { to.write_bytes(0, bytes) }
    }
    cuDeviceGetMemPool(pool: Out<usize>) { pool.write(device().memory.has_pools.then_some(1).ok_or(NOT_SUPPORTED)?) }
    cuMemPoolGetAttribute(_pool: usize, attribute: u32, bytes: Out<u64>) {
        bytes.write(*device().memory.attribute(attribute)?)
    }
    cuMemPoolSetAttribute(_pool: usize, attribute: u32, bytes: &u64) {
        *device().memory.attribute(attribute)? = *bytes
    }

    cuEventCreate(event: Out<usize>, flags: u32) {
        const DISABLE_TIMING: u32 = 2;
        require_context()?;
        let (mut device, can_time) = (device(), flags & DISABLE_TIMING == 0);
        if can_time && device.refuse_timing_events {
            return Err(OUT_OF_MEMORY);
        }
        device.timing_events_created += u64::from(can_time);
        let handle = *event.write(device.new_handle());
        device.events.insert(handle, Event { can_time, completes: None })
    }
    cuEventDestroy_v2(event: usize) { device().events.remove(&event).ok_or(INVALID_HANDLE)? }
    cuEventRecord(event: usize, stream: usize) {
        require_context()?;
        let mut device = device_with_room(stream);
        let can_time = device.event(event)?.can_time;
        let completes = match can_time {
            true => device.enqueue(stream, TIMING_EVENT),
            false => device.end_of(stream),
        };
        device.event(event)?.completes = Some(completes);
        if can_time {
            device.timing_events_recorded += 1;
            device.capture_violations += u64::from(device.capturing);
        }
    }
    cuEventQuery(event: usize) {
        let mut device = device();
        device.allow_query()?;
        if device.event(event)?.completes > Some(Instant::now()) {
            return Err(NOT_READY);
        }
    }
    cuEventSynchronize(event: usize) {
        let completes = device().event(event)?.completes;
        wait_until(completes.unwrap_or_else(Instant::now))
    }
    cuEventElapsedTime_v2(millis: Out<f32>, start: usize, end: usize) {
        let [start, end] = [start, end].map(completion);
        millis.write((end? - start?).as_secs_f32() * 1e3)
    }

    cublasCreate_v2(handle: Out<usize>) { handle.write(1) }
    cublasDestroy_v2() {}
    cublasSetStream_v2() {}
    cublasGemmStridedBatchedEx() { launch(PER_THREAD_STREAM, MATRIX_PRODUCT, Duration::ZERO) }
    cublasDgemmStridedBatched() { launch(PER_THREAD_STREAM, MATRIX_PRODUCT, Duration::ZERO) }

    curandCreateGenerator(generator: Out<usize>) { generator.write(1) }
    curandDestroyGenerator() {}
    curandSetStream() {}
    curandSetPseudoRandomGeneratorSeed() {}
    curandGenerateNormal() { launch(PER_THREAD_STREAM, 1.0, Duration::ZERO) }
    curandGenerateUniform() { launch(PER_THREAD_STREAM, 1.0, Duration::ZERO) }
}

fn allocate(pointer: Out<usize>, bytes: u64) -> Result<(), Failure> {
    let mut device = device();
    let handle = *pointer.write(device.new_handle());
    let mapping = device.memory.allocate(handle, bytes)?;
    drop(device);
    if !mapping.is_zero() {
        std::thread::sleep(mapping);
    }
    Ok(())
}

fn copy(bytes: usize, stream: usize) {
    if bytes > 0 {
        launch(stream, COPY, Duration::ZERO);
    }
}

/// When an event completed, or the error that `cuEventElapsedTime` documents for it.
fn completion(event: usize) -> Result<Instant, Failure> {
    let mut device = device();
    device.allow_query()?;
    let event = device.event(event)?;
    let completes = event
        .completes
        .filter(|_| event.can_time)
        .ok_or(INVALID_HANDLE)?;
    (completes <= Instant::now())
        .then_some(completes)
        .ok_or(NOT_READY)
}
