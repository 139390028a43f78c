//! The calls of the driver, cuBLAS and cuRAND that candle and the meter make.
//!
//! Handles and device pointers are plain numbers. Under the C calling conventions of Linux a function
//! may leave out trailing parameters that it does not read, and these do.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use crate::device::{
    Event, Failure, INVALID_HANDLE, INVALID_VALUE, NOT_READY, OUT_OF_MEMORY, THREAD, device,
    require_context, wait_for, wait_until,
};

// Many times what a launch costs the host, so that the host runs ahead.
const KERNEL: Duration = Duration::from_micros(100);
const MATRIX_PRODUCT: Duration = Duration::from_micros(370);
const COPY: Duration = Duration::from_micros(30);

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
    cuDeviceGet(device: Out<i32>, ordinal: i32) { device.write(ordinal) }
    cuDeviceGetAttribute(value: Out<i32>) { value.write(1) }
    cuDeviceGetName(name: Out<[u8; 14]>) { name.write(*b"Simulated GPU\0") }
    cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        uuid.write(std::array::from_fn(|byte| if byte < 15 { 0xa0 + byte as u8 } else { device as u8 }))
    }
    cuDevicePrimaryCtxRetain(context: Out<usize>) { context.write(1) }
    cuDevicePrimaryCtxRelease_v2() {}
    cuCtxGetCurrent(context: Out<usize>) { context.write(THREAD.with(|thread| thread.context.get())) }
    cuCtxSetCurrent(context: usize) { THREAD.with(|thread| thread.context.set(context)) }
    cuCtxSynchronize() { wait_for(2) }
    cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        *mode = THREAD.with(|thread| thread.capture_mode.replace(*mode))
    }

    cuModuleLoadData(module: Out<usize>) { module.write(1) }
    cuModuleGetFunction(function: Out<usize>) { function.write(1) }
    cuModuleUnload() {}
    cuLaunchKernel(
        _function: usize, x: u32, y: u32, z: u32, _width: u32, _height: u32, _depth: u32,
        _shared_bytes: u32, stream: usize
    ) {
        if [x, y, z].contains(&0) {
            return Err(INVALID_VALUE);
        }
        device().launch(stream, KERNEL)
    }

    cuStreamSynchronize(stream: usize) { wait_for(stream) }
    cuStreamWaitEvent() {}
    cuStreamIsCapturing(_stream: usize, status: Out<u32>) { status.write(device().capturing.into()) }

    cuMemAllocAsync(pointer: Out<usize>, bytes: u64) {
        let mut device = device();
        let handle = *pointer.write(device.new_handle());
        device.allocations.insert(handle, bytes);
        device.used_bytes += bytes;
        device.peak_bytes = device.peak_bytes.max(device.used_bytes)
    }
    cuMemFreeAsync(pointer: usize) {
        let mut device = device();
        device.used_bytes -= device.allocations.remove(&pointer).ok_or(INVALID_VALUE)?
    }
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
    cuDeviceGetMemPool(pool: Out<usize>) { pool.write(1) }
    cuMemPoolGetAttribute(_pool: usize, attribute: u32, bytes: Out<u64>) {
        const USED_MEM_CURRENT: u32 = 7;
        let device = device();
        bytes.write(if attribute == USED_MEM_CURRENT { device.used_bytes } else { device.peak_bytes })
    }
    cuMemPoolSetAttribute() { device().peak_bytes = 0 }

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
        let mut device = device();
        let completes = Some(*device.end_of(stream));
        let event = device.event(event)?;
        event.completes = completes;
        if event.can_time {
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
    cublasGemmStridedBatchedEx() { device().launch_here(MATRIX_PRODUCT) }
    cublasDgemmStridedBatched() { device().launch_here(MATRIX_PRODUCT) }

    curandCreateGenerator(generator: Out<usize>) { generator.write(1) }
    curandDestroyGenerator() {}
    curandSetStream() {}
    curandSetPseudoRandomGeneratorSeed() {}
    curandGenerateNormal() { device().launch_here(KERNEL) }
    curandGenerateUniform() { device().launch_here(KERNEL) }
}

fn copy(bytes: usize, stream: usize) {
    if bytes > 0 {
        device().launch(stream, COPY);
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
