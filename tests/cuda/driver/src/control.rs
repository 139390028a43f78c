//! How a test reads the truth and sets the scene.

use std::time::Duration;

use crate::device::{THREAD, device};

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
    simulated_uploads = device().uploads;
    simulated_waits_on_this_thread = THREAD.with(|thread| thread.waits.get());
    simulated_timing_events_created = device().timing_events_created;
    simulated_timing_events_recorded = device().timing_events_recorded;
    simulated_timing_events_alive = device().events.values().filter(|event| event.can_time).count() as u64;
    simulated_capture_violations = device().capture_violations;
}

#[unsafe(no_mangle)]
extern "C" fn simulated_occupy_ms(millis: u64) {
    device().launch_here(Duration::from_millis(millis));
}

#[unsafe(no_mangle)]
extern "C" fn simulated_capture(on: u64) {
    device().capturing = on != 0;
}

#[unsafe(no_mangle)]
extern "C" fn simulated_refuse_timing_events(on: u64) {
    device().refuse_timing_events = on != 0;
}
