//! How a test reads the truth and sets the scene.

use std::time::Duration;

use crate::device::{PER_THREAD_STREAM, THREAD, device, launch};
use crate::memory::CAPACITY;

macro_rules! readings {
    ($($name:ident = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u64 {
            $value
        }
    )*};
}

readings! {
    simulated_busy_ns = device().busy.as_nanos() as u64;
    simulated_launches = device().launches;
    simulated_blocked_calls = device().blocked_calls;
    simulated_mappings = device().memory.mappings;
    simulated_release_threshold = device().memory.release_threshold;
    simulated_take_longest_launch_us = std::mem::take(&mut device().longest_launch).as_micros() as u64;
    simulated_uploads = device().uploads;
    simulated_waits_on_this_thread = THREAD.with(|thread| thread.waits.get());
    simulated_timing_events_created = device().timing_events_created;
    simulated_timing_events_recorded = device().timing_events_recorded;
    simulated_timing_events_alive = device().events.values().filter(|event| event.can_time).count() as u64;
    simulated_capture_violations = device().capture_violations;
}

macro_rules! controls {
    ($($name:ident($value:tt) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($value: u64) $body
    )*};
}

controls! {
    simulated_occupy_ms(millis) { launch(PER_THREAD_STREAM, 0.0, Duration::from_millis(millis)) }
    simulated_capture(on) { device().capturing = on != 0 }
    simulated_refuse_timing_events(on) { device().refuse_timing_events = on != 0 }
    simulated_kernel_ns(nanos) { device().kernel = Some(Duration::from_nanos(nanos)) }
    simulated_memory_mib(mib) { device().memory.capacity = mib << 20 }
    simulated_pools(on) { device().memory.has_pools = on != 0 }
    simulated_slice(on) { device().is_slice = on != 0 }
    simulated_reset(_) {
        let mut device = device();
        (device.kernel, device.is_slice) = (None, false);
        (device.memory.capacity, device.memory.has_pools) = (CAPACITY, true);
    }
}
