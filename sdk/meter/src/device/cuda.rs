//! The device clock: CUDA events on candle's stream.
//!
//! This uses cudarc's thin wrappers rather than its `CudaEvent`, for two reasons: `elapsed_ms`
//! synchronises, and every safe call first takes the context's stored error, which is candle's to
//! report.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use candle_core::Device;
use candle_core::cuda::cudarc::driver::{CudaStream, DriverError, result, sys};
use candle_meter_record::{GpuSpecs, Nanos};

use super::Fault;

/// Well above what the queue to the worker can hold before it turns layer detail off.
const MAX_EVENTS: usize = 1 << 19;
/// A call that takes over this many times the quickest one was waiting for room in the launch
/// queue.
const MAX_RECORD_SLOWDOWN: u32 = 4;

#[derive(Clone)]
pub(crate) struct DeviceClock(Arc<Pool>);

/// A recorded event. It returns to the pool when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Event(Arc<Lease>);

struct Pool {
    /// Also keeps the context alive, and with it every event.
    stream: Arc<CudaStream>,
    events: Mutex<Events>,
    quickest_record_ns: AtomicU64,
}

#[derive(Default)]
struct Events {
    idle: Vec<Handle>,
    created: usize,
}

struct Lease {
    handle: Handle,
    pool: Arc<Pool>,
}

/// A live event of the pool's context: only the pool makes one, and only its drop destroys one.
#[derive(Clone, Copy)]
struct Handle(sys::CUevent);

// SAFETY: an event is an opaque handle that the driver lets any thread use.
unsafe impl Send for Handle {}
// SAFETY: the driver's event calls are thread-safe.
unsafe impl Sync for Handle {}

impl DeviceClock {
    pub(crate) fn new(device: &Device) -> Option<Self> {
        let Device::Cuda(device) = device else {
            return None;
        };
        Some(Self(Arc::new(Pool {
            stream: device.cuda_stream(),
            events: Mutex::default(),
            quickest_record_ns: u64::MAX.into(),
        })))
    }

    pub(crate) fn device_name(&self) -> Option<String> {
        result::device::get_name(self.0.stream.context().cu_device()).ok()
    }

    /// The GPU's UUID, in NVML's format.
    pub(crate) fn uuid(&self) -> Option<String> {
        let uuid = result::device::get_uuid(self.0.stream.context().cu_device()).ok()?;
        let bytes = uuid.bytes.map(|byte| u8::from_ne_bytes(byte.to_ne_bytes()));
        Some(format!("GPU-{}", uuid::Uuid::from_bytes(bytes)))
    }

    pub(crate) fn specs(&self) -> Option<GpuSpecs> {
        use sys::CUdevice_attribute::*;
        let device = self.0.stream.context().cu_device();
        let read = |attribute| {
            // SAFETY: the stream's context keeps its device valid.
            let value = unsafe { result::device::get_attribute(device, attribute) };
            u32::try_from(value.ok()?).ok()
        };
        Some(GpuSpecs {
            capability: [
                read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ],
            sms: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clock_khz: read(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            memory_clock_khz: read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
            bus_bits: read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
            l2_bytes: read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            // SAFETY: as above.
            memory_bytes: unsafe { result::device::total_mem(device) }.ok()? as u64,
        })
    }

    /// What an event costs the host, given the time that recording it `took`. Time in which a full
    /// queue blocked the host is not a cost: the next launch would have waited instead.
    pub(crate) fn cost_of_event(&self, took: Duration) -> Duration {
        let took_ns = Nanos::from(took).0;
        let quickest_ns = self.0.quickest_record_ns.fetch_min(took_ns, Relaxed);
        took.min(Duration::from_nanos(quickest_ns) * MAX_RECORD_SLOWDOWN)
    }

    /// Queues an event behind the work so far, unless the stream is capturing a graph. It must be
    /// called on the training thread, as candle's default stream is a different one on each thread.
    pub(crate) fn record(&self) -> Result<Option<Event>, Fault> {
        let stream = self.0.stream.cu_stream();
        self.0.bind().map_err(fault)?;
        // SAFETY: the pool keeps the stream alive.
        let capture = unsafe { result::stream::is_capturing(stream) }.map_err(fault)?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Ok(None);
        }
        let lease = Lease {
            handle: self.0.take()?,
            pool: self.0.clone(),
        };
        // SAFETY: the event and the stream are alive, and belong to one context.
        unsafe { result::event::record(lease.handle.0, stream) }.map_err(fault)?;
        Ok(Some(Event(Arc::new(lease))))
    }

    /// Readies the calling thread for [`Event::is_pending`] and [`Event::since`].
    pub(crate) fn prepare_to_read(&self) -> Result<(), Fault> {
        self.0.bind().map_err(fault)?;
        // In the default mode, a query from this thread would spoil another thread's graph capture.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live local.
        let status = unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) };
        status.result().map_err(fault)
    }
}

impl Event {
    /// Whether the device has yet to reach it. Any other fault shows in [`since`](Self::since).
    pub(crate) fn is_pending(&self) -> bool {
        // SAFETY: the lease keeps the event alive.
        let status = unsafe { result::event::query(self.0.handle.0) };
        status == Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY))
    }

    /// The device's time from `earlier` to this event, which must not be pending.
    pub(crate) fn since(&self, earlier: &Self) -> Result<Nanos, Fault> {
        if Arc::ptr_eq(&self.0, &earlier.0) {
            return Ok(Nanos::ZERO);
        }
        // SAFETY: the leases keep both events alive.
        let millis = unsafe { result::event::elapsed(earlier.0.handle.0, self.0.handle.0) };
        Ok(Nanos(
            (f64::from(millis.map_err(fault)?) * 1e6).round() as u64
        ))
    }
}

impl Pool {
    fn bind(&self) -> Result<(), DriverError> {
        let context = self.stream.context().cu_ctx();
        if result::ctx::get_current()? == Some(context) {
            return Ok(());
        }
        // SAFETY: the stream keeps its context alive.
        unsafe { result::ctx::set_current(context) }
    }

    fn events(&self) -> MutexGuard<'_, Events> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self) -> Result<Handle, Fault> {
        let mut events = self.events();
        if let Some(handle) = events.idle.pop() {
            return Ok(handle);
        }
        if events.created == MAX_EVENTS {
            return Err(format!("{MAX_EVENTS} events are waiting to be read"));
        }
        // cudarc's own default is an event that cannot time.
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).map_err(fault)?;
        events.created += 1;
        Ok(Handle(event))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.events().idle.push(self.handle);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Failures here mean that the context is lost, and its events with it.
        let _ = self.bind();
        for handle in self.events().idle.drain(..) {
            // SAFETY: every lease holds the pool, so none is left, and each event is here once.
            let _ = unsafe { result::event::destroy(handle.0) };
        }
    }
}

fn fault(error: DriverError) -> Fault {
    format!("{:?}", error.0)
}
