//! The calls that nvml-wrapper makes for the meter.
//!
//! A handle is a card's index plus one, and a slice's has [`SLICE`] added. Under the C calling
//! conventions a function may leave out trailing parameters that it does not read.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use crate::gpu::{Gpu, Machine, Status, lock};
use crate::{DEMAND, SETTINGS, Settings, TWO_CARDS};

const SLICE: usize = 1000;
const IDLE_W: f64 = 50.0;
const POWER_INSTANT: u32 = 186;
const GPU_SCOPE: u32 = 0;
const MODULE_SCOPE: u32 = 1;
/// From the fastest down in steps of 15 MHz, as recent cards list them.
const CLOCKS: u32 = 187;
const UNSIGNED_INT: u32 = 1;
const POWER_CAP: u64 = 4;
const GIB: u64 = 1 << 30;

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    if std::env::var_os(SETTINGS).is_none() {
        return vec![Gpu::new(1, 70.0), Gpu::new(0, 250.0)].into();
    }
    let demand_w = std::env::var(DEMAND)
        .ok()
        .and_then(|watts| watts.parse().ok());
    let (demand_w, limit_w) = (
        demand_w.unwrap_or(IDLE_W),
        f64::from(Settings::now().limit_mw) / 1e3,
    );
    let has_two = std::env::var_os(TWO_CARDS).is_some();
    let mut gpu = Gpu::new(has_two.into(), limit_w.min(demand_w));
    if demand_w <= IDLE_W {
        gpu.utilization_percent = 0;
    }
    gpu.throttle_reasons = if demand_w > limit_w { POWER_CAP } else { 0 };
    // Its steady power then integrates exactly, whichever clock the process that reads it is on.
    gpu.failures
        .insert("TotalEnergyConsumption", Status::NotSupported);
    let mut other = Gpu::new(0, 70.0);
    (other.failures).insert("SetPowerManagementLimit", Status::NoPermission);
    Mutex::new(has_two.then_some(other).into_iter().chain([gpu]).collect())
});

/// A pointer through which a call answers.
type Out<'a, T> = &'a mut MaybeUninit<T>;

#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    timestamp: i64,
    latency: i64,
    value_type: u32,
    status: u32,
    value: u64,
}

#[repr(C)]
struct Process {
    pid: u32,
    memory: u64,
    instances: [u32; 2],
}

#[unsafe(no_mangle)]
extern "C" fn simulated_machine() -> &'static Machine {
    &MACHINE
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(version: Out<[u8; 10]>) -> Status {
    version.write(*b"570.00.00\0");
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) -> Status {
    version.write(12_080);
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Status {
    count.write(lock(&MACHINE).len() as u32);
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<usize>) -> Status {
    match *handle.write(index as usize + 1) <= lock(&MACHINE).len() {
        true => Status::Success,
        false => Status::InvalidArgument,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<usize>) -> Status {
    // SAFETY: the caller gives a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    let gpus = lock(&MACHINE);
    let card = gpus.iter().position(|gpu| gpu.uuid == uuid);
    let slice = gpus
        .iter()
        .position(|gpu| gpu.slice.as_deref() == Some(&uuid));
    card.or(slice.map(|index| index + SLICE))
        .map_or(Status::NotFound, |index| {
            handle.write(index + 1);
            Status::Success
        })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
    slice: usize,
    card: Out<usize>,
) -> Status {
    slice
        .checked_sub(SLICE)
        .map_or(Status::InvalidArgument, |handle| {
            card.write(handle);
            Status::Success
        })
}

/// Calls about one card, which count themselves and fail if the test says so.
macro_rules! card_calls {
    ($($name:ident($gpu:tt $(, $parameter:tt: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: usize, $($parameter: $type),*) -> Status {
            fn call($gpu: &mut Gpu, $($parameter: $type),*) -> Result<(), Status> {
                $body;
                Ok(())
            }
            let mut gpus = lock(&MACHINE);
            // A slice has no sensors of its own.
            let Some(gpu) = gpus.get_mut(handle.wrapping_sub(1)) else {
                return Status::NotSupported;
            };
            *gpu.calls.entry(stringify!($name)).or_default() += 1;
            match gpu.failures.iter().find(|(call, _)| stringify!($name).ends_with(*call)) {
                Some((_, &status)) => status,
                None => call(gpu, $($parameter),*).err().unwrap_or(Status::Success),
            }
        }
    )*};
}

card_calls! {
    nvmlDeviceGetName(_, name: Out<[u8; 14]>) { name.write(*b"Simulated GPU\0") }
    nvmlDeviceGetUUID(gpu, text: &mut [u8; 41]) {
        text.fill(0);
        text[..40].copy_from_slice(gpu.uuid.as_bytes())
    }
    nvmlDeviceGetTotalEnergyConsumption(gpu, millijoules: Out<u64>) {
        millijoules.write((gpu.counter_j() * 1e3).round() as u64)
    }
    nvmlDeviceGetPowerUsage(gpu, milliwatts: Out<u32>) {
        milliwatts.write((gpu.mean_w(Duration::from_secs(1)) * 1e3).round() as u32)
    }
    nvmlDeviceGetFieldValues(gpu, count: i32, field: &mut Field) {
        let added_w = match field.scope {
            GPU_SCOPE => Some(0.0),
            MODULE_SCOPE => gpu.rest_of_module_w,
            _ => None,
        };
        let is_known = count == 1 && field.id == POWER_INSTANT && added_w.is_some();
        field.status = if is_known { Status::Success } else { Status::NotSupported } as u32;
        field.value_type = UNSIGNED_INT;
        field.value = ((gpu.mean_w(gpu.sensor.period) + added_w.unwrap_or(0.0)) * 1e3).round() as u64
    }
    nvmlDeviceGetUtilizationRates(gpu, percents: Out<[u32; 2]>) { percents.write([gpu.utilization_percent, 40]) }
    nvmlDeviceGetMemoryInfo_v2(_, info: &mut [u64; 5]) {
        // After the version: total, reserved, free and used.
        info[1..].copy_from_slice(&[80 * GIB, 0, 68 * GIB, 12 * GIB])
    }
    nvmlDeviceGetTemperature(_, _sensor: u32, degrees: Out<u32>) { degrees.write(61) }
    nvmlDeviceGetClockInfo(_, clock: u32, megahertz: Out<u32>) {
        const MEMORY: u32 = 2;
        megahertz.write(if clock == MEMORY { 1593 } else { 1410 })
    }
    nvmlDeviceGetEnforcedPowerLimit(_, milliwatts: Out<u32>) { milliwatts.write(Settings::now().limit_mw) }
    nvmlDeviceGetPowerManagementLimit(_, milliwatts: Out<u32>) { milliwatts.write(Settings::now().limit_mw) }
    nvmlDeviceGetPowerManagementLimitConstraints(_, least: Out<u32>, most: Out<u32>) {
        (least.write(100_000), most.write(400_000))
    }
    nvmlDeviceGetSupportedMemoryClocks(_, count: &mut u32, clocks: Out<u32>) { (*count = 1, clocks.write(1593)) }
    nvmlDeviceGetSupportedGraphicsClocks(_, _memory: u32, count: &mut u32, clocks: *mut u32) {
        let room = std::mem::replace(count, CLOCKS);
        for index in 0..room.min(CLOCKS) {
            // SAFETY: the caller gives room for that many.
            unsafe { clocks.add(index as usize).write(3000 - 15 * index) };
        }
        if room < CLOCKS {
            return Err(Status::InsufficientSize);
        }
    }
    nvmlDeviceSetPowerManagementLimit(_, limit_mw: u32) { Settings { limit_mw, ..Settings::now() }.apply()? }
    nvmlDeviceSetGpuLockedClocks(_, clock_mhz: u32) { Settings { clock_mhz, ..Settings::now() }.apply()? }
    nvmlDeviceResetGpuLockedClocks(_) { Settings { clock_mhz: 0, ..Settings::now() }.apply()? }
    nvmlDeviceGetCurrentClocksThrottleReasons(gpu, reasons: Out<u64>) { reasons.write(gpu.throttle_reasons) }
    nvmlDeviceGetMigMode(gpu, current: Out<u32>, pending: Out<u32>) {
        pending.write(*current.write(gpu.slice.is_some().into()))
    }
    nvmlDeviceGetComputeRunningProcesses_v3(gpu, count: &mut u32, list: *mut Process) {
        // SAFETY: the caller gives room for that many.
        unsafe { list_processes(&gpu.processes, count, list) }?
    }
    nvmlDeviceGetGraphicsRunningProcesses_v3(gpu, count: &mut u32, list: *mut Process) {
        // SAFETY: likewise.
        unsafe { list_processes(&gpu.graphics_processes, count, list) }?
    }
}

/// # Safety
///
/// `list` must have room for `count` processes.
unsafe fn list_processes(pids: &[u32], count: &mut u32, list: *mut Process) -> Result<(), Status> {
    let room = std::mem::replace(count, pids.len() as u32);
    if room < *count {
        return Err(Status::InsufficientSize);
    }
    for (index, &pid) in pids.iter().enumerate() {
        let process = Process {
            pid,
            memory: GIB,
            instances: [u32::MAX; 2],
        };
        // SAFETY: the index is below the room.
        unsafe { list.add(index).write(process) };
    }
    Ok(())
}
